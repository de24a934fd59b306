"""`convsmith bench`: a suite's cases, one after another in a child process."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..artifacts.manifest import Artifact
from ..core.backends import Backend
from ..core.child import Child
from ..core.targets import Target, require_runnable
from .goals import Case, verdict, verdicts
from .workloads import Workload

SWEPT_AXES = ("channels", "tokens")
# Otherwise page faults on temporaries can triple PyTorch's time, which would flatter convsmith.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(10**9)}
_ENVIRONMENT = _ALLOCATOR | {"ORT_DISABLE_TELEMETRY": "1"}

# Gets each case as soon as it is finished.
Keep = Callable[[Case], None]


# Only the child process imports PyTorch.
def _hardware(backend: Backend) -> dict[str, Any]:
    from .measure import hardware

    return hardware(backend)


def _measure(workload: Workload, threads: int, target: Target, tvm_trials: int) -> Case:
    from .measure import measure

    return measure(workload, threads, target, tvm_trials)


def _series(workload: Workload, axis: str, threads: int, target: Target) -> Case:
    from .sweep import series

    return series(workload, axis, threads, target)


def _races(suite: str, seed: int, number: int, threads: int, backend: Backend) -> list[Case]:
    """The cases of one of a suite's groups. After the last group there are none."""
    from . import awkward, races, watched

    groups = {"awkward": awkward.groups, "watched": watched.groups}[suite](seed, backend.name)
    group = groups[number]() if number < len(groups) else ()
    return [races.timed(race, threads, backend) for race in group]


def _report(
    timed: Callable[[Child, int], Iterator[Case]],
    target: Target,
    thread_counts: Sequence[int],
    artifact: Artifact | None,
    keep: Keep,
) -> dict[str, Any]:
    """`timed` gives the cases on so many threads. An `artifact`'s kernels come before others."""
    require_runnable(target)
    environment, cases = dict(_ENVIRONMENT), []
    if artifact:
        environment["CONVSMITH_ARTIFACTS"] = os.fspath(artifact.folder)
    for threads in thread_counts:
        # Halide reads this once.
        with Child(**environment, HL_NUM_THREADS=str(threads)) as child:
            machine = child.call(_hardware, target.backend)
            for case in timed(child, threads):
                cases.append(case)
                keep(case | {"missing_peers": machine["missing_peers"]})
    header = {"ok": all(case["ok"] for case in cases), "target": target.name, **machine}
    return header | {"threads": max(thread_counts), "cases": cases, "goals": []}


def bench(
    workloads: Sequence[Workload],
    target: Target,
    thread_counts: Sequence[int],
    artifact: Artifact,
    keep: Keep,
    tvm_trials: int = 0,
) -> dict[str, Any]:
    """`tvm_trials` adds the definitions under TVM's own schedules, after a search so long."""

    def timed(child: Child, threads: int) -> Iterator[Case]:
        for workload in workloads:
            yield child.call(_measure, workload, threads, target, tvm_trials)

    report = _report(timed, target, thread_counts, artifact, keep)
    return report | {"goals": verdicts(report["cases"], target.backend)}


def race(
    suite: str, seed: int, target: Target, thread_counts: Sequence[int], keep: Keep
) -> dict[str, Any]:
    """The suites whose calls are a user's own, and build their kernels as a user's do."""

    def timed(child: Child, threads: int) -> Iterator[Case]:
        numbers = itertools.count()
        while cases := child.call(_races, suite, seed, next(numbers), threads, target.backend):
            yield from cases

    return _report(timed, target, thread_counts, None, keep)


def sweep(
    workloads: Sequence[Workload],
    target: Target,
    thread_counts: Sequence[int],
    artifact: Artifact,
    keep: Keep,
) -> dict[str, Any]:
    def timed(child: Child, threads: int) -> Iterator[Case]:
        for workload, axis in itertools.product(workloads, SWEPT_AXES):
            yield child.call(_series, workload, axis, threads, target)

    report = _report(timed, target, thread_counts, artifact, keep)
    found = report["cases"]
    cliffs = [max(each["ns"]) / min(each["ns"]) for each in found if each["axis"] == "channels"]
    goal = verdict("slowest channel count / fastest", cliffs, 1.25, is_speed_up=False)
    return report | {"cases": [], "sweep": found, "goals": [goal]}

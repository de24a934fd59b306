"""`convsmith bench`: the workloads, one after another in one child process."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from ..artifacts.manifest import Artifact
from ..core.backends import Backend
from ..core.child import Child
from ..core.targets import Target, require_runnable
from .goals import verdict, verdicts
from .workloads import Workload

# Otherwise page faults on temporaries can triple PyTorch's time, which would flatter convsmith.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(10**9)}
_ENVIRONMENT = _ALLOCATOR | {"ORT_DISABLE_TELEMETRY": "1"}


# Only the child process imports PyTorch.
def _hardware(backend: Backend) -> dict[str, Any]:
    from .measure import hardware

    return hardware(backend)


def _measure(workload: Workload, threads: int, target: Target, tvm_trials: int) -> dict[str, Any]:
    from .measure import measure

    return measure(workload, threads, target, tvm_trials)


def bench(
    workloads: Sequence[Workload],
    target: Target,
    thread_counts: Sequence[int],
    artifact: Artifact | None = None,
    done: Callable[[Workload], None] = lambda workload: None,
    keep: Callable[[dict[str, Any]], None] = lambda case: None,
    tvm_trials: int = 0,
) -> dict[str, Any]:
    """With an `artifact`, its kernels come first. `keep` gets each finished case.

    `tvm_trials` adds the definitions under TVM's own schedules, after a search of that length.
    """
    require_runnable(target)
    environment = dict(_ENVIRONMENT)
    if artifact:
        environment["CONVSMITH_ARTIFACTS"] = os.fspath(artifact.folder)
    cases, backend = [], target.backend
    for threads in thread_counts:
        # Halide reads this once.
        with Child(**environment, HL_NUM_THREADS=str(threads)) as child:
            machine = child.call(_hardware, backend)
            for workload in workloads:
                cases.append(child.call(_measure, workload, threads, target, tvm_trials))
                keep(cases[-1] | {"missing_peers": machine["missing_peers"]})
                done(workload)
    ok = all(case["ok"] for case in cases)
    header = {"ok": ok, "target": target.name, **machine, "threads": max(thread_counts)}
    return header | {"cases": cases, "goals": verdicts(cases, backend)}


def _races(
    suite: str, seed: int, number: int, threads: int, backend: Backend
) -> list[dict[str, Any]] | None:
    """The cases of one of a suite's groups, or None after the last."""
    from . import awkward, races, watched

    groups = {"awkward": awkward.groups, "watched": watched.groups}[suite](seed, backend.name)
    return (
        [races.timed(race, threads, backend) for race in groups[number]()]
        if number < len(groups)
        else None
    )


def race(
    suite: str, seed: int, target: Target, thread_counts: Sequence[int], done: Callable[[str], None]
) -> dict[str, Any]:
    """The suites whose calls are a user's own, and build their kernels as a user's do."""
    cases: list[dict[str, Any]] = []
    with Child(**_ENVIRONMENT) as child:
        machine = child.call(_hardware, target.backend)
        for threads in thread_counts:
            for number in itertools.count():
                if (
                    found := child.call(_races, suite, seed, number, threads, target.backend)
                ) is None:
                    break
                cases += found
                done(found[0]["name"])
    header = {"ok": all(case["ok"] for case in cases), "target": target.name, **machine}
    return header | {"threads": max(thread_counts), "cases": cases, "goals": []}


def _series(workload: Workload, axis: str, threads: int, target: Target) -> dict[str, Any]:
    from .sweep import series

    return series(workload, axis, threads, target)


def sweep(
    workloads: Sequence[Workload],
    target: Target,
    thread_counts: Sequence[int],
    artifact: Artifact,
    done: Callable[[Workload], None],
) -> dict[str, Any]:
    found = []
    with Child(**_ENVIRONMENT, CONVSMITH_ARTIFACTS=os.fspath(artifact.folder)) as child:
        machine = child.call(_hardware, target.backend)
        for threads in thread_counts:
            for workload in workloads:
                for axis in ("channels", "tokens"):
                    found.append(child.call(_series, workload, axis, threads, target))
                done(workload)
    cliffs = [max(each["ns"]) / min(each["ns"]) for each in found if each["axis"] == "channels"]
    goal = verdict("slowest channel count / fastest", cliffs, 1.25, is_speed_up=False)
    header = {"ok": all(each["ok"] for each in found), "target": target.name, **machine}
    return header | {"threads": max(thread_counts), "cases": [], "sweep": found, "goals": [goal]}

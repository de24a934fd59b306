"""`convsmith bench`: the workloads, one after another in one child process."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..artifacts.manifest import Artifact
from ..core.backends import Backend
from ..core.child import Child
from ..core.targets import Target, require_runnable
from .goals import verdict, verdicts
from .workloads import Workload

# Otherwise page faults on temporaries can triple PyTorch's time, which would flatter convsmith.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(10**9)}


# Only the child process imports PyTorch.
def _hardware(backend: Backend) -> dict[str, Any]:
    from .measure import hardware

    return hardware(backend)


def _measure(
    workload: Workload, threads: int, target: Target, may_build: bool, tvm_trials: int
) -> dict[str, Any]:
    from .measure import measure

    return measure(workload, threads, target, may_build, tvm_trials)


def bench(
    workloads: Sequence[Workload],
    target: Target,
    thread_counts: Sequence[int],
    artifact: Artifact | None = None,
    done: Callable[[Workload], None] = lambda workload: None,
    keep: Callable[[dict[str, Any]], None] = lambda case: None,
    tvm_trials: int = 0,
) -> dict[str, Any]:
    """With an `artifact`, its kernels are the only ones used. `keep` gets each finished case.

    `tvm_trials` adds the definitions under TVM's own schedules, after a search of that length.
    """
    require_runnable(target)
    environment = dict(_ALLOCATOR)
    if artifact:
        environment["CONVSMITH_ARTIFACTS"] = os.fspath(artifact.folder)
    cases, backend = [], target.backend
    with Child(**environment) as child:
        machine = child.call(_hardware, backend)
        for threads in thread_counts:
            for workload in workloads:
                alone = artifact is not None and not _has_partner(artifact, workload)
                cases.append(child.call(_measure, workload, threads, target, not alone, tvm_trials))
                keep(cases[-1] | {"missing_peers": machine["missing_peers"]})
                done(workload)
    ok = all(case["ok"] for case in cases)
    header = {"ok": ok, "target": target.name, **machine, "threads": max(thread_counts)}
    return header | {"cases": cases, "goals": verdicts(cases, backend)}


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
    with Child(**_ALLOCATOR, CONVSMITH_ARTIFACTS=os.fspath(artifact.folder)) as child:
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


def _has_partner(artifact: Artifact, workload: Workload) -> bool:
    """Whether the artifact has the forward kernel that the workload's other contenders need."""
    spec = workload.spec
    if spec.fuse:
        return replace(spec, op="forward") in (entry.spec for entry in artifact.kernels)
    wanted = ("forward", "float32" if spec.op == "forward" else spec.dtype, spec.width, spec.layout)
    return any(
        (e.spec.op, e.spec.dtype, e.spec.width, e.spec.layout) == wanted
        for e in artifact.kernels
        if not e.spec.fuse
    )

"""`convsmith bench`: the workloads, one after another in one child process."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..artifacts.manifest import Artifact
from ..core.child import Child
from ..core.targets import Target, require_runnable
from .goals import verdicts
from .workloads import Workload

# Otherwise page faults on temporaries can triple PyTorch's time, which would flatter convsmith.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(10**9)}


def bench(
    workloads: Sequence[Workload],
    target: Target,
    thread_counts: Sequence[int],
    artifact: Artifact | None = None,
    done: Callable[[Workload], None] = lambda workload: None,
    keep: Callable[[dict[str, Any]], None] = lambda case: None,
    tvm: bool = False,
) -> dict[str, Any]:
    """With an `artifact`, its kernels are the only ones used. `keep` gets each finished case.

    `tvm` adds the definitions under TVM's own schedules, which take a while to compile.
    """
    require_runnable(target)
    environment = dict(_ALLOCATOR)
    if artifact:
        environment["CONVSMITH_ARTIFACTS"] = os.fspath(artifact.folder)
    cases, backend = [], target.backend
    with Child(**environment) as child:
        machine = child.call("bench.measure:hardware", backend)
        for threads in thread_counts:
            for workload in workloads:
                alone = artifact is not None and not _has_partner(artifact, workload)
                cases.append(
                    child.call(
                        "bench.measure:measure",
                        workload,
                        threads,
                        backend,
                        not alone,
                        target if tvm else None,
                    )
                )
                keep(cases[-1])
                done(workload)
    ok = all(case["ok"] for case in cases)
    header = {"ok": ok, "target": target.name, **machine, "threads": max(thread_counts)}
    return header | {"cases": cases, "goals": verdicts(cases, backend)}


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

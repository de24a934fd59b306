"""What `kit measure --full` does: check, time the headline, try PyTorch, tune, time, sanitize."""

from __future__ import annotations

import importlib.metadata
import itertools
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..artifacts.manifest import Artifact, Entry, digest, open_artifact, stem
from ..bench.goals import verdicts
from ..bench.run import bench
from ..bench.workloads import Workload, for_spec
from ..core.backends import CUDA
from ..core.child import Child, LightChild
from ..core.errors import Error
from ..core.presets import PRESETS
from ..core.spec import DTYPES, LAST, Spec
from ..core.targets import Target
from ..tuning.measure import describe
from ..verify.cases import edge_cases
from ..verify.check import Subject, check
from ..verify.compare import compare
from . import contents, winners
from .stages import Result, Run, Stage, failure, overall, read_report, run_stages, write_report

_SANITIZERS = ("memcheck", "racecheck")
_PYTORCH_MODES = (
    "compile",
    "eager",
    "backend",
    "reduce-overhead",
    "side-stream",
    "graph",
    "first-in-graph",
    "cupy",
)
# With this, the default budget keeps a whole run under nine minutes.
_OTHER_SECONDS = 150


def compare_kernel(artifact: Artifact, entry: Entry) -> Result:
    """On a GPU the cases include a call that is captured in a graph and replayed."""
    results = compare(artifact, [entry])
    failures = [result.to_json() for result in results if not result.ok]
    return {"ok": not failures, "cases": len(results), "failures": failures}


def compare_stage(run: Run) -> None:
    artifact = run.exported
    run.side_by_side({stem(e.spec): partial(compare_kernel, artifact, e) for e in artifact.kernels})


def _compared(steps: dict[str, Result]) -> dict[str, Any]:
    return {
        "cases": sum(step.get("cases", 0) for step in steps.values()),
        "failures": [case for step in steps.values() for case in step.get("failures", [])],
    }


def _has_pytorch() -> bool:
    return any(importlib.metadata.distributions(name="torch"))


def try_pytorch(spec: Spec, mode: str, device: str) -> Result:
    # Only the child processes import PyTorch.
    from .pytorch_checks import attempt

    if mode == "first-in-graph" and device == "cuda":
        # This process may have loaded the kernel already.
        with Child() as child:
            return child.call(attempt, spec, mode, device)
    return attempt(spec, mode, device)


def pytorch_stage(run: Run) -> str | None:
    if not _has_pytorch():
        return "it needs PyTorch"
    artifact = run.exported
    specs = dict.fromkeys(entry.spec.tuned_as for entry in artifact.kernels)
    device, steps = artifact.target.backend.name, dict[str, Callable[[], Result]]()
    for mode, spec in itertools.product(_PYTORCH_MODES, specs):
        name = f"{stem(spec)} {mode}"
        if spec.op == "backward" and replace(spec, op="forward") not in specs:
            steps[name] = partial(dict, skipped="it needs the forward kernel too")
        else:
            steps[name] = partial(try_pytorch, spec, mode, device)
    # The processes already fill the cores.
    alone = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    only = {"CONVSMITH_ARTIFACTS": str(artifact.folder), "CONVSMITH_JIT": "0"}
    run.side_by_side(steps, partial(Child, **alone, **only))
    return None


def _workloads(artifact: Artifact) -> list[Workload]:
    backend, found = artifact.target.backend, list[Workload]()
    for entry in artifact.kernels:
        # A GPU needs a wide model to be kept busy.
        is_wide = backend == CUDA and entry.spec.width == 4 and not entry.spec.fuse
        found += for_spec(entry.spec, PRESETS["nemotron-h"] if is_wide else None, backend)
    # Compiling PyTorch's forms takes longest, so it comes last.
    return sorted(dict.fromkeys(found), key=lambda workload: workload.compiled)


def _headline(artifact: Artifact) -> list[Workload]:
    """The largest call of the first formula, then of a plain forward, backward and step."""
    usual = [w for w in _workloads(artifact) if not w.call and w.spec.layout == LAST]
    usual.sort(
        key=lambda w: (w.spec.dtype == "bfloat16", w.batch * math.prod(w.size)), reverse=True
    )
    kinds = [("forward", True), ("forward", False), ("backward", False), ("update", False)]
    found = (next((w for w in usual if (w.spec.op, bool(w.spec.fuse)) == k), None) for k in kinds)
    return [replace(workload, compiled=True) for workload in found if workload]


def bench_stage(run: Run) -> str | None:
    if not _has_pytorch():
        return "it needs PyTorch"
    # A kit has no compiler, even on a machine that has TVM.
    os.environ["CONVSMITH_JIT"] = "0"
    exported, chosen = run.exported, winners.chosen(run)
    by_class: dict[int, list[tuple[str, Workload, Any]]] = {}
    # What the headline has timed is timed again only if tuning has given it other knobs.
    settled = run.steps("headline") | run.settled()
    for w in _headline(exported) if run.stage == "headline" else _workloads(exported):
        size = w.batch * w.model.channels * math.prod(w.size) * DTYPES[w.spec.dtype].itemsize
        reached = [s["knobs"] for s in chosen.get(w.spec, []) if s["min_bytes"] <= size] or [None]
        name = f"{stem(w.spec)} {w.name}"
        if not settled.get(name, {}).get("ok") or settled[name]["knobs"] != reached[-1]:
            by_class.setdefault(len(reached) - 1, []).append((name, w, reached[-1]))
    for rank, waiting in sorted(by_class.items()):
        artifact = winners.winners(run, rank)

        def keep(result: Result, waiting: list[Any] = waiting) -> None:
            name, _, knobs = waiting.pop(0)
            run.save(name, result | {"knobs": knobs})

        while waiting:
            try:
                bench([w for _, w, _ in waiting], exported.target, [1], artifact, keep=keep)
            except (Error, RuntimeError) as error:
                if "PyTorch has no CUDA" in str(error):
                    return str(error)
                keep(failure(error))
    return None


def _timed(target: Target, steps: dict[str, Result]) -> dict[str, Any]:
    """The fields of `bench --json`. A case's `knobs` are null where the kernel was not tuned."""
    cases = [step for step in steps.values() if "us" in step]
    return {
        "target": target.name,
        "device": target.backend.device_name(),
        "torch": importlib.metadata.version("torch") if cases else None,
        "threads": 1,
        "missing_peers": cases[0].get("missing_peers", []) if cases else [],
        "cases": cases,
        "goals": verdicts(cases, target.backend),
    }


def exercise(folder: str, number: str) -> None:
    """One kernel's edge cases, in this process, for the sanitizer to watch."""
    artifact = open_artifact(Path(folder))
    entry = artifact.kernels[int(number)]
    subject = Subject(entry.spec, artifact.path(entry), artifact.target.backend)
    for case in filter(subject.takes, edge_cases(entry.spec, entry.schedules[0].knobs)):
        check(subject, case)


def sanitize_kernel(tool: str, folder: Path, number: int) -> Result:
    program = f"{LightChild.PRELUDE}from {__name__} import exercise; exercise(*sys.argv[1:])"
    # A GPU newer than the target refuses the cubin, which is no fault.
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    done = subprocess.run(
        ["compute-sanitizer", *flags, sys.executable, "-c", program, folder, str(number)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if "Device not supported" in done.stdout:
        return {"skipped": "compute-sanitizer does not support this device"}
    # The first reports say most, and the last line counts them.
    output = done.stdout if len(done.stdout) < 2000 else done.stdout[:1500] + done.stdout[-500:]
    return {"ok": done.returncode == 0, "tool": tool, "output": output}


def sanitizer_stage(run: Run) -> str | None:
    if run.exported.target.backend != CUDA or not shutil.which("compute-sanitizer"):
        return "it needs a GPU, and compute-sanitizer on PATH"
    classes = max(map(len, winners.chosen(run).values()), default=1)
    artifacts = [winners.winners(run, rank) for rank in range(classes)]
    steps = {
        f"{entry.files['library']} {tool}": partial(sanitize_kernel, tool, artifact.folder, number)
        for tool in _SANITIZERS
        for artifact in artifacts
        for number, entry in enumerate(artifact.kernels)
    }
    # Each sanitizer takes one of a few ports to talk to its program.
    run.side_by_side(steps, most=8)
    return None


def _sanitized(steps: dict[str, Result]) -> dict[str, Any]:
    """For each tool, the output of a kernel that failed, or else of any."""
    ranked = sorted((s for s in steps.values() if "tool" in s), key=lambda step: not step["ok"])
    return {step["tool"]: {"ok": step["ok"], "output": step["output"]} for step in ranked}


def _stages(target: Target, budget: float) -> list[Stage]:
    return [
        Stage("compare", compare_stage, 90, _compared),
        Stage("headline", bench_stage, 300, partial(_timed, target)),
        Stage("pytorch", pytorch_stage, 120),
        Stage("tune", winners.tune, max(budget / 2, 120), budget=budget),
        Stage("bench", bench_stage, 420, partial(_timed, target)),
        Stage("sanitizer", sanitizer_stage, 90, _sanitized),
    ]


def measure(
    folder: Path,
    results: Path,
    path: Path,
    names: Sequence[str] | None,
    budget: float,
    limit: float | None,
    restart: bool,
    done: Callable[[Stage, Result], None],
) -> dict[str, Any]:
    """Run the stages `names`, or all, and return the report, which is kept at `path`."""
    target = contents.verify(folder).target
    with LightChild() as child:
        device = child.call(describe, target)["device"]
    identity = {"kit": digest((folder / contents.INDEX).read_bytes())[:16], "device": device}
    earlier = read_report(path) if path.exists() else {}
    stages = _stages(target, budget)
    if restart or any(earlier.get(key) != value for key, value in identity.items()):
        earlier = identity
    elif not results.exists():
        earlier.pop("tune", None)
    wanted = [stage for stage in stages if names is None or stage.name in names]
    if (names is None or "tune" in names) and not earlier.get("tune", {}).get("ok"):
        # There may be new winners to time and to sanitize.
        for name in earlier.keys() & {"bench", "sanitizer"}:
            earlier[name] |= {"ok": None, "finished": False}
    write_report(path, earlier | {"ok": None})
    limit = limit or budget + _OTHER_SECONDS
    run_stages(wanted, folder.absolute(), results.absolute(), path.absolute(), limit, done)
    report = read_report(path)
    report |= overall([report[stage.name] for stage in stages if stage.name in report])
    write_report(path, report)
    return report

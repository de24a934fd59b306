"""What `kit measure --full` does besides tuning: correctness, the sanitizer and the benchmark."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.manifest import Artifact, open_artifact
from ..bench.run import bench
from ..bench.workloads import for_spec
from ..core.backends import CUDA
from ..core.presets import PRESETS
from ..verify.cases import edge_cases
from ..verify.check import Subject, check
from ..verify.compare import compare


def exercise(folder: Path) -> None:
    """Every kernel's edge cases, in this process, for the sanitizer to watch."""
    artifact = open_artifact(folder)
    for entry in artifact.kernels:
        for case in edge_cases(entry.spec, entry.schedules[0].knobs):
            check(Subject(entry.spec, artifact.path(entry), artifact.target.backend), case)


def _sanitize(artifact: Artifact) -> dict[str, Any]:
    if artifact.target.backend != CUDA or not shutil.which("compute-sanitizer"):
        return {"skipped": "it needs a GPU, and compute-sanitizer on PATH"}
    program = (
        f"import pathlib, sys; from {__name__} import exercise; exercise(pathlib.Path(sys.argv[1]))"
    )
    tools = {}
    for tool in ("memcheck", "racecheck"):
        command = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            sys.executable,
            "-c",
            program,
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [*command, artifact.folder],
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        tools[tool] = {"ok": done.returncode == 0, "output": (done.stdout + done.stderr)[-2000:]}
    return {"ok": all(result["ok"] for result in tools.values()), **tools}


def _bench(artifact: Artifact) -> dict[str, Any]:
    if not importlib.util.find_spec("torch"):
        return {"skipped": "it needs PyTorch"}
    on_gpu, found = artifact.target.backend == CUDA, []
    for entry in artifact.kernels:
        # A GPU needs a wide model to be kept busy.
        model = PRESETS["nemotron-h"] if on_gpu and entry.spec.width == 4 else None
        found += [replace(workload, compiled=on_gpu) for workload in for_spec(entry.spec, model)]
    return bench(list(dict.fromkeys(found)), artifact.target, [1], artifact)


def accept(folder: Path) -> dict[str, Any]:
    """On a GPU the comparison includes a call that is captured in a graph and replayed."""
    artifact = open_artifact(folder)
    results = compare(artifact, artifact.kernels)
    failures = [result.to_json() for result in results if not result.ok]
    report = {"compare": {"ok": not failures, "cases": len(results), "failures": failures}}
    return report | {"sanitizer": _sanitize(artifact), "bench": _bench(artifact)}

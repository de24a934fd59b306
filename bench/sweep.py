"""`bench --suite sweep`: a kernel's time for each element, over sizes. It runs in a child."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..core.targets import Target
from .contests import contest
from .measure import wrong_contenders
from .timing import clocks, interleave
from .workloads import Workload

# Models' own, and others that are no multiple of a page.
CHANNELS = (1536, 2048, 3328, 4096, 5376, 6144, 8192, 10240, 12288)
LENGTHS = (16, 128, 509, 2048, 4096)
_CHANNELS_FOR_LENGTHS = 2048


def _resized(workload: Workload, channels: int, tokens: int) -> Workload:
    model = replace(workload.model, channels=channels, row=None)
    if workload.spec.op == "update":
        return replace(workload, model=model, batch=tokens)
    return replace(workload, model=model, size=(max(tokens // workload.batch, 1),))


def _points(workload: Workload, axis: str) -> dict[int, Workload]:
    """Every channel count gets the same number of elements, so that no cache favours one."""
    if axis == "tokens":
        return {n: _resized(workload, _CHANNELS_FOR_LENGTHS, n) for n in LENGTHS}
    elements = CHANNELS[-1] * (128 if workload.spec.op == "update" else 1024)
    return {n: _resized(workload, n, elements // n // 32 * 32) for n in CHANNELS}


def series(workload: Workload, axis: str, threads: int, target: Target) -> dict[str, Any]:
    """All sizes along `axis`, which is channels or tokens, in one interleaved run."""
    torch.set_num_threads(threads)
    calls, elements, ok = {}, {}, True
    for size, point in _points(workload, axis).items():
        found = contest(point, torch.device(target.backend.name))
        found.calls = {"kernel": found.calls["kernel"]}
        ok &= not wrong_contenders(point, found)
        calls[str(size)] = found.calls["kernel"]
        elements[str(size)] = found.arguments["x"].numel()
    sample, seconds = clocks(target.backend)["us"]
    times = interleave(calls, sample, 2 * seconds)
    spec = workload.spec
    return {
        "name": f"{spec.op} {spec.dtype} {spec.layout}",
        "axis": axis,
        "threads": threads,
        "sizes": list(map(int, calls)),
        "ns": [1000 * times[size][0] / elements[size] for size in calls],
        "ok": ok,
    }

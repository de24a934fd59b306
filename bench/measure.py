"""Check one workload's contenders, then time them. This runs in a child process."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch._functorch.config
from torch import Tensor

from ..core.backends import CUDA, Backend
from ..core.errors import MachineError
from ..verify.accuracy import judge
from ..verify.reference import expected
from .contests import Contest, contest
from .timing import interleave
from .workloads import Workload

_OURS = ("convsmith", "kernel")
# Channels are independent, so the float64 reference is computed for this many of them.
_CHECKED_CHANNELS = 48
_SECONDS_EACH = 0.25


def _array(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu()
    return (
        tensor.view(torch.int16).numpy().view("bfloat16")
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
    )


def _wrong(workload: Workload, found: Contest) -> list[str]:
    """Ours must meet the accuracy rule. Every contender must be close to ours on every element."""
    results = {}
    for name, call in found.calls.items():
        found.reset()
        result = call()
        assert isinstance(result, Tensor)
        results[name] = result.detach().clone()
    picks = torch.linspace(0, workload.model.channels - 1, _CHECKED_CHANNELS).long()

    def sampled(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point() and not workload.spec.geometry:
            value = value.index_select(
                0 if name in ("weight", "bias") else 1, picks.to(value.device)
            )
        return _array(value)

    ours = next(results[name] for name in _OURS if name in results)
    arguments = {name: sampled(name, value) for name, value in found.arguments.items()}
    arguments.pop(
        {"dx": "x", "dweight": "weight", "out": "dout"}[found.result]
        if workload.spec.geometry
        else "",
        None,
    )
    arguments[found.result] = np.zeros_like(sampled(found.result, ours))
    want = expected(workload.spec, arguments)[found.result]
    tolerance = (0.1 if ours.itemsize == 2 else 1e-3) * float(ours.float().abs().max())
    return [
        name
        for name, result in results.items()
        if not float((result.float() - ours.float()).abs().max()) <= tolerance
        or (name in _OURS and judge(name, sampled(found.result, result), want).error_to_bound > 1)
    ]


def measure(workload: Workload, threads: int, backend: Backend, may_build: bool) -> dict[str, Any]:
    torch.set_num_threads(threads)
    # Each backward graph is run many times.
    torch._functorch.config.donated_buffer = False
    found = contest(workload, torch.device(backend.name), may_build)
    wrong = _wrong(workload, found)
    calls = {
        name: call for name, call in found.calls.items() if name not in wrong
    } | found.unchecked
    best: dict[str, tuple[float, float, str]] = {}
    for name, (us, spread) in interleave(calls, backend, _SECONDS_EACH).items():
        peer, _, form = name.partition("/")
        best[peer] = min(best.get(peer, (us, spread, form)), (us, spread, form))
    spec = workload.spec
    return {
        "name": workload.name,
        **{key: getattr(spec, key) for key in ("op", "dtype", "width", "layout")},
        "model": workload.model.name,
        "shape": [workload.batch, workload.model.channels, *workload.size],
        "silu": workload.model.silu,
        "variant": workload.variant,
        "threads": threads,
        "us": {peer: us for peer, (us, _, _) in best.items()},
        "spread": {peer: spread for peer, (_, spread, _) in best.items()},
        "forms": {peer: form for peer, (_, _, form) in best.items() if form},
        "bytes_to_baseline": found.bytes_to_baseline,
        "wrong": wrong,
        "ok": not set(wrong) & set(_OURS),
    }


def hardware(backend: Backend) -> dict[str, str]:
    if backend == CUDA and not torch.cuda.is_available():
        raise MachineError("This PyTorch has no CUDA; bench needs one that has, for a GPU target.")
    return {
        "device": backend.device_name(),
        "torch": torch.__version__,
    }

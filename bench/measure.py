"""Check one workload's contenders, then time them. This runs in a child process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.backends import CUDA, Backend
from ..core.errors import MachineError, MissingKernelError
from ..core.signatures import signature
from ..core.spec import Spec
from ..core.targets import Target
from ..ops import internals
from ..verify.accuracy import judge
from ..verify.reference import expected
from . import peers, stock
from .contests import contest
from .goals import PEERS
from .tensors import Contest, listed
from .timing import best_forms, clocks
from .workloads import Workload

_OURS = ("convsmith", "kernel", "library")
_MAY_FAIL = {"compile", "unfused", *(name for name, peer in PEERS.items() if peer.package)}
# Channels are independent, so the float64 reference is computed for this many of them.
_CHECKED_CHANNELS = 48
# Where a formula mixes them, it is computed for this many tokens instead.
_CHECKED_TOKENS = 64
# The first two axes of each dense tensor. The result's are sampled, and the third is summed over.
_DENSE_AXES = {
    **dict.fromkeys(("x", "dx"), ("batch", "in_channels")),
    **dict.fromkeys(("weight", "dweight"), ("out_channels", "in_channels")),
    **dict.fromkeys(("out", "dout"), ("batch", "out_channels")),
}
_CHECKED_DENSE = 4


def _array(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view("bfloat16")
    return tensor.numpy()


def _spaced(tensor: Tensor, axis: int, count: int) -> Tensor:
    size = tensor.shape[axis]
    picks = torch.linspace(0, size - 1, min(count, size), device=tensor.device).long()
    return tensor.index_select(axis, picks)


def _sampler(spec: Spec, result: str) -> tuple[Spec, Callable[[str, Any], Any]]:
    """A smaller problem with some of the same results, and what cuts a tensor down to it."""
    geometry = spec.geometry
    axes = {argument.name: argument.axes for argument in signature(spec)}
    free = _DENSE_AXES[result] if geometry and geometry.groups == 1 else ()

    def sampled(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if geometry:
            for axis in (a for a in range(2) if _DENSE_AXES[name][a] in free):
                value = _spaced(value, axis, _CHECKED_DENSE)
        elif not spec.formula.mixes_channels and "D" in axes[name]:
            value = _spaced(value, axes[name].index("D"), _CHECKED_CHANNELS)
        elif _cuts_tokens(spec) and "L" in axes[name]:
            axis = axes[name].index("L")
            value = value.narrow(
                axis, 0, min(_CHECKED_TOKENS + 2 * spec.history, value.shape[axis])
            )
        return _array(value)

    if not geometry:
        return spec, sampled
    counts: Any = {a: min(getattr(geometry, a), _CHECKED_DENSE) for a in free if a != "batch"}
    return replace(spec, geometry=replace(geometry, **counts)), sampled


def _cuts_tokens(spec: Spec) -> bool:
    return spec.op in ("forward", "backward") and spec.formula.mixes_channels


def drop_refusing_peers(found: Contest) -> dict[str, str]:
    """Other projects' kernels take only some widths, layouts and GPUs. Returns what each said.

    `unfused` needs torch.compile, so its failure too is reported and stops no other. A contender
    that needs a further kernel of ours, which cannot be had here, goes without a word.
    """
    refusals, has_kernel = {}, "kernel" in found.calls
    for calls in (found.calls, found.unchecked):
        for name, call in [*calls.items()]:
            peer = name.partition("/")[0]
            try:
                call()
            except MissingKernelError:
                if name == "kernel" or not has_kernel:
                    raise
                del calls[name]
            except Exception as error:
                if peer not in _MAY_FAIL:
                    raise
                refusals[peer] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                del calls[name]
    return refusals


def wrong_contenders(workload: Workload, found: Contest) -> list[str]:
    """Ours must meet the accuracy rule. Every contender must be close to ours on every element."""
    names = (
        [r.name for r in workload.spec.formula.results] if found.result == "out" else [found.result]
    )
    results: dict[str, dict[str, Tensor]] = {}
    for contender, call in found.calls.items():
        found.reset()
        tensors = zip(names, listed(call()), strict=False)
        results[contender] = {name: tensor.detach().clone() for name, tensor in tensors}

    spec, sampled = _sampler(workload.spec, found.result)
    ours = next(results[name] for name in _OURS if name in results)
    arguments = {name: sampled(name, value) for name, value in found.arguments.items()}
    if spec.geometry:
        del arguments[{"dx": "x", "dweight": "weight", "out": "dout"}[found.result]]
    arguments |= {name: np.zeros_like(sampled(name, value)) for name, value in ours.items()}
    wanted = expected(spec, arguments)

    def is_right(contender: str, name: str, result: Tensor) -> bool:
        tolerance = (0.1 if result.itemsize == 2 else 1e-3) * float(ours[name].float().abs().max())
        if not float((result.float() - ours[name].float()).abs().max()) <= tolerance:
            return False
        if contender not in _OURS:
            return True
        got = sampled(name, result)
        if _cuts_tokens(spec):
            # The last tokens of the smaller problem lack what follows them.
            got = got.copy()
            got[..., _CHECKED_TOKENS:] = wanted[name].want[..., _CHECKED_TOKENS:]
        return judge(contender, got, wanted[name]).error_to_bound <= 1

    return [
        contender
        for contender, tensors in results.items()
        if not all(is_right(contender, name, result) for name, result in tensors.items())
    ]


def measure(
    workload: Workload, threads: int, target: Target, tvm_trials: int = 0
) -> dict[str, Any]:
    """With `tvm_trials`, the plain workloads get the contender `tvm`."""
    spec, backend = workload.spec, target.backend
    torch.set_num_threads(threads)
    # Each backward graph is run many times.
    internals.keep_saved_tensors()
    # cuDNN gets to pick its fastest algorithm, among those that keep float32's precision.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    found = contest(workload, torch.device(backend.name))
    is_plain = not (spec.fuse or workload.variant or workload.call)
    if tvm_trials and is_plain and spec.op in stock.OUTPUTS:
        found.calls |= stock.contenders(
            spec, target, found.arguments, found.result, threads, tvm_trials
        )
    refusals = drop_refusing_peers(found)
    wrong = wrong_contenders(workload, found)
    calls = {name: call for name, call in found.calls.items() if name not in wrong}
    timed = {
        field: best_forms(calls | found.unchecked, *clock)
        for field, clock in clocks(backend).items()
    }
    return {
        "name": workload.name,
        **{key: getattr(spec, key) for key in ("op", "dtype", "width", "layout", "fuse")},
        "model": workload.model.name,
        "shape": [*workload.shape],
        "silu": workload.model.silu,
        "variant": workload.variant,
        "threads": threads,
        **timed["us"],
        **{field: times["us"] for field, times in timed.items()},
        "bytes_to_baseline": found.bytes_to_baseline,
        "call": workload.call,
        "refused": refusals,
        "wrong": wrong,
        "ok": not set(wrong) & set(_OURS),
    }


def hardware(backend: Backend) -> dict[str, Any]:
    if backend == CUDA and not torch.cuda.is_available():
        raise MachineError("This PyTorch has no CUDA; bench needs one that has, for a GPU target.")
    return {
        "device": backend.device_name(),
        "torch": str(torch.__version__),
        "missing_peers": peers.missing(backend == CUDA),
    }

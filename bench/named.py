"""The contenders in one of the named calls, on the tensors that the search and `inspect` use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.signatures import signature
from ..core.spec import DTYPES, LAST
from ..ops.causal import causal_conv1d_fn
from ..runtime.kernels import kernels
from ..verify.cases import named_case
from ..verify.inputs import make_arguments
from ..verify.placement import axis_order
from . import peers
from .tensors import Contest, Tensors
from .timing import Call


def _arguments(t: Tensors) -> dict[str, Any]:
    spec, case = t.spec, named_case(t.workload.call)
    arrays, found = make_arguments(spec, case), {}
    for argument in signature(spec):
        name, array = argument.name, arrays.get(argument.name)
        if isinstance(array, np.ndarray):
            is_float = array.dtype.name in DTYPES
            dtype = getattr(torch, array.dtype.name) if is_float else torch.int32
            order = axis_order(spec, case, argument, array.ndim)
            tensor = torch.empty_permuted(array.shape, order, dtype=dtype, device=t.device)
            found[name] = tensor.copy_(torch.from_numpy(array.astype(np.float32)))
        elif array is not None:
            found[name] = array
    if case.pitch and spec.layout == LAST:
        found["x"] = F.pad(found["x"].mT, (0, case.pitch - case.channels))[..., : case.channels].mT
    return found


def _serving(arguments: dict[str, Any]) -> Contest:
    options: dict[str, Any] = {**arguments, "activation": "silu"}
    x, start, weight, bias, out, _ = map(
        options.pop, ("x", "conv_states", "weight", "bias", "out", "silu")
    )
    pool = start.clone()
    call = partial(kernels.serving, x, pool, weight, bias, **options)
    calls: dict[str, Call] = {"convsmith": call, "kernel": partial(call, out=out)}
    calls |= peers.engines(x, pool, weight, bias, **options)
    moved = x.numel() + len(options["cache_indices"]) * start[0].numel()
    unchecked = peers.copies(moved * x.itemsize, 2, x.device)
    return Contest(calls, arguments, reset=lambda: pool.copy_(start), unchecked=unchecked)


def _forms(arguments: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """Functions of x, the weight and the bias. With a state, they give the final one too."""
    options = {name: v for name, v in arguments.items() if name in ("seq_idx", "initial_states")}
    if "initial_states" in options:
        options["return_final_states"] = True
    ours = partial(causal_conv1d_fn, activation="silu", **options)
    return {"convsmith": ours} | peers.whole_sequences(arguments["x"].is_cuda, "silu", **options)


def _picked(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: arguments.get(name) for name in names}


def _forward(arguments: dict[str, Any]) -> Contest:
    inputs = x, _, _ = arguments["x"], arguments["weight"], arguments["bias"]

    def output(form: Callable[..., Any]) -> Any:
        results = form(*inputs)
        return results[0] if isinstance(results, tuple) else results

    options = _picked(arguments, "seq_idx", "initial_states", "final_states_out", "out")
    calls: dict[str, Call] = {name: partial(output, f) for name, f in _forms(arguments).items()}
    calls["kernel"] = partial(output, partial(kernels.forward, activation="silu", **options))
    return Contest(calls, arguments, unchecked=peers.copies(x.nbytes, 2, x.device))


def _backward(arguments: dict[str, Any]) -> Contest:
    inputs = x, _, _ = arguments["x"], arguments["weight"], arguments["bias"]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    incoming = [arguments[name] for name in ("dout", "dfinal_states") if name in arguments]
    forward = functools.cache(lambda form: form(*leaves))

    def gradients(form: Callable[..., Any]) -> Tensor:
        return torch.autograd.grad(forward(form), leaves, incoming, retain_graph=True)[0]

    forms = _forms(arguments)
    options = _picked(arguments, "dout", "seq_idx", "initial_states", "dfinal_states")
    backward = partial(kernels.backward, *inputs, activation="silu", out=arguments["dx"], **options)
    calls: dict[str, Call] = {name: partial(gradients, form) for name, form in forms.items()}
    calls["kernel"] = lambda: backward().dx
    return Contest(calls, arguments, "dx", unchecked=peers.copies(x.nbytes, 3, x.device))


def named(t: Tensors) -> Contest:
    make = {"serving": _serving, "forward": _forward, "backward": _backward}[t.spec.op]
    return make(_arguments(t))

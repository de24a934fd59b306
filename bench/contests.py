"""Each workload's tensors and contenders.

`convsmith` is the public call, allocation included; `kernel` is the runtime's, with `out=` given.
`library` is the shared library's entry point alone, and `adapter` is vLLM's signature.
`baseline` is convsmith on the workload that this one is compared with.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import tvm_ffi
from torch import Tensor

from ..compat import vllm
from ..core.spec import LAST, Spec
from ..ops.update import causal_conv1d_update
from ..runtime.kernels import kernels
from ..runtime.requests import Need
from ..runtime.sources import ENVIRONMENT
from . import cpu_peers, peers
from .dense import dense
from .fused import fused
from .named import named
from .tensors import Contest, Tensors
from .timing import Call
from .workloads import OPTIONS, Workload

# Tokens in each packed sequence, where an option divides the row.
_PIECE = 256


def _forward(t: Tensors) -> Contest:
    spec, x = t.spec, t.tokens(sliced=True)
    calls: dict[str, Call] = {
        name: partial(form, x, t.weight, t.bias) for name, form in t.forms().items()
    }
    calls["kernel"] = t.forward(x)
    if spec == spec.plain and spec.layout == LAST:
        calls |= cpu_peers.runtimes(x, None, t.weight, t.bias, t.model.silu)
        forms = (
            cpu_peers.halide_forms(x, t.weight, t.bias, t.model.silu) if t.workload.compiled else {}
        )
        dense = x.mT.contiguous().mT if forms else x
        calls |= {name: partial(form, dense) for name, form in forms.items()}
    if len(spec.dtypes) == 1 and x.is_cpu:
        calls |= peers.onednn(x, t.weight, t.bias, t.model.silu, spec.dilation)
    unchecked = peers.copies(x.numel() * x.itemsize, 2, t.device)
    if x.itemsize == 2 and t.model.silu and x.is_cpu:
        single = Tensors(
            replace(t.workload, spec=Spec.of("forward", "float32", spec.width, spec.layout)),
            t.device,
        )
        unchecked["baseline"] = single.forward(single.tokens(sliced=True))
    return Contest(calls, t.arguments | {"x": x}, unchecked=unchecked)


def _library(t: Tensors, x: Tensor) -> Call:
    spec, out = t.spec, torch.empty_like(x)
    kernel = ENVIRONMENT.provide(
        Need("forward", x.device.index, spec.dtype, spec.width, spec.layout, 1, spec.dtype)
    )
    tensors = {"x": x, "weight": t.weight, "bias": t.bias, "out": out}
    arrays = {name: tvm_ffi.from_dlpack(v) for name, v in tensors.items() if v is not None}
    given = {**arrays, "silu": int(t.model.silu)}
    values = [given.get(argument.name) for argument in kernel.arguments[: kernel.workspace_at]]
    return lambda: kernel.run_brief(*values) or out


def _short(t: Tensors) -> Contest:
    found = _forward(t)
    # Its yardstick is the other layout, and not float32.
    found.unchecked.pop("baseline", None)
    found.calls["library"] = _library(t, found.arguments["x"])
    if t.spec.layout != LAST:
        last = Tensors(replace(t.workload, spec=replace(t.spec, layout=LAST)), t.device)
        found.unchecked["baseline"] = _library(last, last.tokens())
    return found


def _with_option(t: Tensors) -> Contest:
    x, variant, (length,) = t.tokens(sliced=True), t.workload.variant, t.workload.size
    positions, state = (
        torch.arange(length + 1, device=t.device),
        (1, t.model.channels, t.spec.history),
    )
    choices: dict[str, Callable[[], dict[str, Tensor]]] = {
        "seq_idx": lambda: {"seq_idx": (positions[None, :-1] // _PIECE).int()},
        "cu_seqlens": lambda: {"cu_seqlens": positions[::_PIECE].int()},
        "states": lambda: {
            name: t.random(t.spec.dtype, *state) for name in ("initial_states", "final_states_out")
        },
        "residual": lambda: {"residual": t.tokens()},
        "long": dict,
    }
    options = choices[variant]()
    added = sum(tensor.numel() * tensor.itemsize for tensor in options.values()) / (
        2 * x.numel() * x.itemsize
    )
    baseline = t.forward(t.tokens(sliced=True, length=length // 10) if variant == "long" else x)
    unchecked = {"baseline": baseline} | (
        peers.copies(x.numel() * x.itemsize, 2, t.device) if variant == "long" else {}
    )
    ratio = 10.0 if variant == "long" else 1 + added
    return Contest(
        {"kernel": t.forward(x, **options)},
        t.arguments | options | {"x": x},
        bytes_to_baseline=ratio,
        unchecked=unchecked,
    )


def _backward(t: Tensors) -> Contest:
    x, dout = t.tokens(sliced=True), t.tokens()
    leaves: list[Any] = [
        None if leaf is None else leaf.detach().requires_grad_() for leaf in (x, t.weight, t.bias)
    ]
    wanted = [leaf for leaf in leaves if leaf is not None]

    forward = functools.cache(lambda form: form(*leaves))

    def gradients(form: peers.Form) -> Tensor:
        return torch.autograd.grad(forward(form), wanted, dout, retain_graph=True)[0]

    calls: dict[str, Call] = {name: partial(gradients, form) for name, form in t.forms().items()}
    options = {"activation": t.activation, "dilation": t.spec.dilation, "out": torch.empty_like(x)}
    calls["kernel"] = lambda: kernels.backward(x, t.weight, t.bias, dout, **options).dx  # type: ignore[arg-type]
    unchecked = peers.copies(x.numel() * x.itemsize, 3, t.device)
    return Contest(calls, t.arguments | {"x": x, "dout": dout}, "dx", unchecked=unchecked)


def _multiply_and_sum(t: Tensors, window: Tensor) -> Tensor:
    z = (window * t.weight).sum(-1, keepdim=True)
    z = z if t.bias is None else z + t.bias[:, None]
    return F.silu(z) if t.model.silu else z


def _update(t: Tensors) -> Contest:
    x, spec = t.tokens(sliced=True), t.spec
    start = t.random(spec.state_dtype, len(x), t.model.channels, spec.history + 1)
    state, weight, bias, activation, dilation = (
        start.clone(),
        t.weight,
        t.bias,
        t.activation,
        spec.dilation,
    )

    def shifted() -> Tensor:
        window = torch.cat([state[..., 1:], x], dim=-1)
        state.copy_(window)
        return window

    def conv1d() -> Tensor:
        z = F.conv1d(shifted(), weight[:, None], bias, groups=len(weight))
        return F.silu(z) if activation else z

    calls: dict[str, Call] = {
        "convsmith": lambda: causal_conv1d_update(
            x, state, weight, bias, activation, dilation=dilation
        ),
        "kernel": partial(
            kernels.update,
            x,
            state,
            weight,
            bias,
            activation=activation,
            dilation=dilation,
            out=torch.empty_like(x),
        ),
    }
    unchecked = peers.copies(x.numel() * x.itemsize + state.nbytes, 2, t.device)
    if t.workload.variant == "engine":
        # Slot 0 is vLLM's null block, and its states hold only the history, channels innermost.
        pool = start[..., 1:].repeat(2, 1, 1).mT.contiguous().mT
        token, slots = x[..., 0].clone(), torch.arange(len(x), 2 * len(x), dtype=torch.int32)
        unchecked["adapter"] = lambda: vllm.causal_conv1d_update(
            token, pool, weight, bias, activation, conv_state_indices=slots
        )
    if spec == spec.plain:
        calls |= {"torch": lambda: _multiply_and_sum(t, shifted()), "torch-conv1d": conv1d}
        calls |= cpu_peers.runtimes(x, start[..., 1:], weight, bias, t.model.silu)
        if t.workload.compiled:
            torch.compiler.reset()
            calls["compile"] = torch.compile(calls["torch"], dynamic=False)
        for name, step in peers.steps(x.is_cuda).items():
            calls[name] = partial(step, x, state, weight, bias, activation)
    return Contest(
        calls,
        t.arguments | {"x": x, "conv_state": start},
        reset=lambda: state.copy_(start),
        unchecked=unchecked,
    )


def _serving(t: Tensors) -> Contest:
    count, (length,), channels = t.workload.batch, t.workload.size, t.model.channels
    start, options = t.requests()
    pool, slots = start.clone(), options["cache_indices"]
    x, unchecked = t.tokens(sliced=True), {}
    if t.workload.variant == "ragged":
        x = t.tokens(sliced=True, batch=1, length=count * length)
        unchecked = {"baseline": t.forward(x)}
    call = partial(kernels.serving, x, pool, t.weight, t.bias, activation=t.activation, **options)
    calls: dict[str, Call] = {"convsmith": call, "kernel": partial(call, out=torch.empty_like(x))}

    def gather_and_scatter() -> Tensor:
        """With the channels innermost throughout, which is PyTorch's fastest form."""
        window = torch.cat([pool.mT[slots], x.mT], dim=1)
        pool.mT[slots] = window[:, 1:]
        z = (window * taps).sum(1, keepdim=True)
        z = z if t.bias is None else z + t.bias
        return (F.silu(z) if t.model.silu else z).mT

    taps = t.weight.T.contiguous()
    if t.workload.variant == "decode" and len(t.spec.dtypes) == 1:
        calls["torch"] = gather_and_scatter
    calls |= peers.engines(x, pool, t.weight, t.bias, activation=t.activation, **options)
    unchecked |= peers.copies(
        (x.numel() + count * channels * t.spec.history) * x.itemsize, 2, t.device
    )
    arguments = (
        t.arguments
        | options
        | {"x": x, "conv_states": start, "pad_slot_id": -1, "null_block_id": -1}
    )
    return Contest(calls, arguments, reset=lambda: pool.copy_(start), unchecked=unchecked)


def contest(workload: Workload, device: torch.device) -> Contest:
    torch.manual_seed(0)
    by_op = {"forward": _forward, "backward": _backward, "update": _update, "serving": _serving}
    by_variant = dict.fromkeys((*OPTIONS, "long"), _with_option) | {"short": _short}
    make = by_variant.get(workload.variant) or by_op.get(workload.spec.op, dense)
    make = named if workload.call else fused if workload.spec.fuse else make
    return make(Tensors(workload, device))

"""The contenders for a fused formula. Its backward workload is a forward and a backward pass,
except for `kernel` and `copy`, which are the backward pass alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.formula import POSITIONS, TOKENS
from ..core.spec import LAST, Spec
from ..ops.causal import causal_conv1d_fn
from ..ops.fused import Results, fuse
from ..runtime.kernels import kernels
from . import cpu_peers, peers
from .tensors import Contest, Tensors
from .timing import Call
from .torch_formula import TorchFormula, token_taps
from .workloads import HEAD_CHANNELS, simpler_formula


class _Layer:
    """x and the operands that are shaped like it are slices of one projection."""

    def __init__(self, t: Tensors) -> None:
        assert t.spec.fuse
        self.t = t
        self.formula = t.spec.formula
        self.public = fuse(t.spec.fuse)
        self.kernels = kernels.fuse(t.spec.fuse)
        self.streams = 1 + sum(operand.axes == TOKENS for operand in self.formula.operands)
        (length,), batch, channels = t.workload.size, t.workload.batch, t.model.channels
        if t.workload.variant == "ragged":
            batch, length = 1, batch * length
        whole = t.random(t.spec.dtype, batch, length, self.streams * channels).mT
        slices = iter((whole if t.spec.layout == LAST else whole.contiguous()).split(channels, 1))

        sizes = {"B": batch, "D": channels, "L": length, "W": t.spec.width}
        sizes["heads"] = channels // HEAD_CHANNELS

        def make(axes: tuple[str, ...], dtype: str) -> Tensor:
            if axes not in (TOKENS, POSITIONS):
                return t.random(dtype, *(sizes[axis] for axis in axes))
            mask = torch.rand(batch, length, device=t.device) < 0.9
            return (next(slices) if axes == TOKENS else mask).to(getattr(torch, dtype))

        self.x = next(slices)
        kinds = zip(self.formula.operands, t.spec.operand_dtypes, strict=True)
        self.operands = {operand.label: make(operand.axes, dtype) for operand, dtype in kinds}
        self.arguments = {"x": self.x, "weight": t.weight, "bias": t.bias} | {
            operand.name: self.operands[operand.label] for operand in self.formula.operands
        }
        self.options: dict[str, Any] = {"dilation": t.spec.dilation, **self.operands}

    def like_results(self, make: Callable[[Tensor], Tensor]) -> Results:
        ranges = (result.channels or range(self.x.shape[1]) for result in self.formula.results)
        made = tuple(make(self.x[:, channels.start : channels.stop]) for channels in ranges)
        return made if self.formula.is_tuple else made[0]

    def unfused(self, conv: peers.Form, state: Tensor | None = None) -> Callable[..., Results]:
        """With a `state`, `conv` is a step that leaves its window there."""
        evaluate, spec = TorchFormula(self.formula), self.t.spec
        taps = self.formula.taps.label if self.formula.taps else None
        newest_first, is_tuple = self.formula.newest_tap_first, self.formula.is_tuple
        dilation, history = spec.dilation, spec.history
        ahead = self.formula.ahead * dilation

        def run(x: Tensor, weight: Tensor, bias: Tensor | None, **operands: Tensor) -> Results:
            def convolve(u: Tensor) -> Tensor:
                z = (
                    conv(F.pad(u, (0, ahead)), weight, bias)[..., ahead:]
                    if ahead
                    else conv(u, weight, bias)
                )
                if taps is None:
                    return z
                window = F.pad(u.mT, (0, 0, history - ahead, ahead)).mT if state is None else state
                return z + token_taps(window, operands[taps], newest_first, dilation)

            results = evaluate(x, operands, convolve)
            return tuple(results) if is_tuple else results[0]

        return run

    def forms(self) -> dict[str, Callable[..., Any]]:
        spec, found = self.t.spec, {}
        if len(spec.dtypes) == 1:
            found = self.t.torch_forms(False, self.unfused)
            if self.t.workload.compiled:
                plain = self.unfused(partial(causal_conv1d_fn, dilation=spec.dilation))
                found["unfused"] = torch.compile(plain, dynamic=False)
        return found | {"convsmith": partial(self.public, dilation=spec.dilation)}

    def yardsticks(self, streams: int, kernel: Callable[[_Layer], Call]) -> dict[str, Call]:
        """One pass over so many tensors like x, and the `kernel` of a simpler formula."""
        spec = self.t.spec
        found = peers.copies(self.x.numel() * self.x.itemsize, streams, self.t.device)
        if simpler := simpler_formula(self.formula.text):
            spec = Spec.of(spec.op, spec.dtype, spec.width, spec.layout, fuse=simpler)
            found["baseline"] = kernel(
                _Layer(Tensors(replace(self.t.workload, spec=spec), self.t.device))
            )
        return found


def _forward_kernel(b: _Layer) -> Call:
    out = b.like_results(torch.empty_like)
    return partial(b.kernels.forward, b.x, b.t.weight, b.t.bias, out=out, **b.options)


def _forward(b: _Layer) -> Contest:
    inputs = b.x, b.t.weight, b.t.bias
    forms, spec = b.forms(), b.t.spec
    if b.t.workload.compiled and spec.dilation == 1 and not b.formula.ahead:
        # The best convolution of another project's, with the rest compiled around it.
        for name, conv in cpu_peers.halide_forms(*inputs, silu=False).items():
            whole = b.unfused(partial(lambda conv, u, weight, bias: conv(u), conv))
            forms[name] = torch.compile(whole, dynamic=False)
    calls: dict[str, Call] = {name: partial(f, *inputs, **b.operands) for name, f in forms.items()}
    calls["kernel"] = _forward_kernel(b)
    return Contest(calls, b.arguments, unchecked=b.yardsticks(b.streams + 1, _forward_kernel))


def _backward_kernel(b: _Layer, dout: Results | None = None) -> Call:
    arguments = (
        b.x,
        b.t.weight,
        b.t.bias,
        b.like_results(torch.randn_like) if dout is None else dout,
    )
    dx = torch.empty_like(b.x)
    return lambda: b.kernels.backward(*arguments, out=dx, **b.options).dx


def _backward(b: _Layer) -> Contest:
    def leaf(tensor: Any) -> Any:
        return None if tensor is None else tensor.detach().requires_grad_()

    dout = b.like_results(torch.randn_like)
    learned = (operand.label for operand in b.formula.operands if operand.axes != POSITIONS)
    leaves = [leaf(tensor) for tensor in (b.x, b.t.weight, b.t.bias)]
    operands = {name: leaf(b.operands[name]) for name in learned}
    wanted = [tensor for tensor in (*leaves, *operands.values()) if tensor is not None]

    def train(form: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(form(*leaves, **b.operands | operands), wanted, dout)[0]

    forms = b.forms()
    calls: dict[str, Call] = {name: partial(train, form) for name, form in forms.items()}
    calls["kernel"] = _backward_kernel(b, dout)
    names = (f"d{result.name}" for result in b.formula.results)
    douts = dict(zip(names, dout if isinstance(dout, tuple) else [dout], strict=True))
    yardsticks = b.yardsticks(2 * b.streams + 1, _backward_kernel)
    return Contest(calls, b.arguments | douts, "dx", unchecked=yardsticks)


def _update(b: _Layer) -> Contest:
    t, x = b.t, b.x
    start = t.random(t.spec.state_dtype, len(x), t.model.channels, t.spec.history + 1)
    state = start.clone()

    def step(u: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        state.copy_(window := torch.cat([state[..., 1:], u], dim=-1))
        z = (window[..., :: t.spec.dilation] * weight).sum(-1, keepdim=True)
        return z if bias is None else z + bias[:, None]

    inputs = x, state, t.weight, t.bias
    out = b.like_results(torch.empty_like)
    calls: dict[str, Call] = {
        "convsmith": partial(b.public.update, *inputs, **b.options),
        "kernel": partial(b.kernels.update, *inputs, out=out, **b.options),
        "torch": partial(b.unfused(step, state), x, t.weight, t.bias, **b.operands),
    }
    return Contest(calls, b.arguments | {"conv_state": start}, reset=lambda: state.copy_(start))


def _serving(b: _Layer) -> Contest:
    t, (start, options) = b.t, b.t.requests()
    pool = start.clone()
    call = partial(b.kernels.serving, b.x, pool, t.weight, t.bias, **options, **b.operands)
    return Contest(
        {"convsmith": call, "kernel": partial(call, out=b.like_results(torch.empty_like))},
        b.arguments | options | {"conv_states": start, "pad_slot_id": -1, "null_block_id": -1},
        reset=lambda: pool.copy_(start),
    )


def fused(t: Tensors) -> Contest:
    by_op = {"forward": _forward, "backward": _backward, "update": _update, "serving": _serving}
    return by_op[t.spec.op](_Layer(t))

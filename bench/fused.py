"""The contenders for a fused formula. Its backward workload is a forward and a backward pass,
except for `kernel` and `copy`, which are the backward pass alone."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.formula import CHANNELS, POSITIONS, TOKENS
from ..core.functions import FUNCTIONS
from ..core.spec import LAST
from ..core.terms import Term
from ..ops.fused import fuse
from ..ops.provider import kernels
from . import peers
from .tensors import Contest, Tensors
from .timing import Call

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def _evaluate(term: Term, leaves: Mapping[Any, Tensor]) -> Tensor:
    """As a model would write it, with PyTorch's own function where there is one."""
    if term.op == "number":
        return torch.tensor(term.value)
    if not term.args:
        return leaves[term.value if term.op == "operand" else term.op]
    function = _OPERATORS.get(term.op) or getattr(F, term.op, None)
    result: Tensor = (function or partial(FUNCTIONS[term.op], torch))(
        *(_evaluate(arg, leaves) for arg in term.args)
    )
    return result


class _Block:
    """x and the operands that are shaped like it are slices of one projection."""

    def __init__(self, t: Tensors) -> None:
        assert t.spec.fuse
        self.t, self.formula = t, t.spec.formula
        self.public, self.kernels = fuse(t.spec.fuse), kernels.fuse(t.spec.fuse)
        self.streams = 1 + sum(operand.axes == TOKENS for operand in self.formula.operands)
        (length,), batch, channels = t.workload.size, t.workload.batch, t.model.channels
        if t.workload.variant == "ragged":
            batch, length = 1, batch * length
        whole = t.random(t.spec.dtype, batch, length, self.streams * channels).mT
        slices = iter((whole if t.spec.layout == LAST else whole.contiguous()).split(channels, 1))

        def make(axes: tuple[str, ...], dtype: str) -> Tensor:
            if axes == CHANNELS:
                return t.random(dtype, channels)
            mask = torch.rand(batch, length, device=t.device) < 0.9
            return next(slices) if axes == TOKENS else mask.to(getattr(torch, dtype))

        self.x, kinds = next(slices), zip(self.formula.operands, t.spec.operand_dtypes, strict=True)
        self.operands = {operand.label: make(operand.axes, dtype) for operand, dtype in kinds}
        self.arguments = {"x": self.x, "weight": t.weight, "bias": t.bias} | {
            operand.name: self.operands[operand.label] for operand in self.formula.operands
        }
        self.options: dict[str, Any] = {"dilation": t.spec.dilation, **self.operands}

    def unfused(self, conv: peers.Form) -> Callable[..., Tensor]:
        def run(x: Tensor, weight: Tensor, bias: Tensor | None, **operands: Tensor) -> Tensor:
            leaves = {"x": x}
            for operand in self.formula.operands:
                value = operands[operand.label]
                leaves[operand.name] = value if operand.axes == TOKENS else value[:, None]
            z = conv(_evaluate(self.formula.before, leaves).to(x.dtype), weight, bias)
            return _evaluate(self.formula.after, leaves | {"conv": z}).to(x.dtype)

        return run

    def forms(self) -> dict[str, Callable[..., Tensor]]:
        spec = self.t.spec
        found = self.t.torch_forms(False, self.unfused) if len(spec.dtypes) == 1 else {}
        return found | {"convsmith": partial(self.public, dilation=spec.dilation)}

    def one_pass(self, streams: int) -> dict[str, Call]:
        return peers.copies(self.x.numel() * self.x.itemsize, streams, self.t.device)


def _forward(b: _Block, may_build: bool) -> Contest:
    inputs = b.x, b.t.weight, b.t.bias
    calls: dict[str, Call] = {n: partial(f, *inputs, **b.operands) for n, f in b.forms().items()}
    calls["kernel"] = partial(b.kernels.forward, *inputs, out=torch.empty_like(b.x), **b.options)
    return Contest(calls, b.arguments, unchecked=b.one_pass(b.streams + 1))


def _backward(b: _Block, may_build: bool) -> Contest:
    def leaf(tensor: Any) -> Any:
        return None if tensor is None else tensor.detach().requires_grad_()

    inputs, dout = (b.x, b.t.weight, b.t.bias), torch.randn_like(b.x)
    learned = (operand.label for operand in b.formula.operands if operand.axes != POSITIONS)
    leaves, operands = [*map(leaf, inputs)], {name: leaf(b.operands[name]) for name in learned}
    wanted = [tensor for tensor in (*leaves, *operands.values()) if tensor is not None]

    def train(form: Callable[..., Tensor]) -> Tensor:
        return torch.autograd.grad(form(*leaves, **b.operands | operands), wanted, dout)[0]

    forms = {name: form for name, form in b.forms().items() if may_build or name != "convsmith"}
    calls: dict[str, Call] = {name: partial(train, form) for name, form in forms.items()}
    dx = torch.empty_like(b.x)
    calls["kernel"] = lambda: b.kernels.backward(*inputs, dout, out=dx, **b.options).dx
    return Contest(
        calls, b.arguments | {"dout": dout}, "dx", unchecked=b.one_pass(2 * b.streams + 1)
    )


def _update(b: _Block, may_build: bool) -> Contest:
    t, x = b.t, b.x
    start = t.random(t.spec.state_dtype, len(x), t.model.channels, t.spec.history + 1)
    state = start.clone()

    def step(u: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        state.copy_(window := torch.cat([state[..., 1:], u], dim=-1))
        z = (window[..., :: t.spec.dilation] * weight).sum(-1, keepdim=True)
        return z if bias is None else z + bias[:, None]

    inputs = x, state, t.weight, t.bias
    calls: dict[str, Call] = {
        "convsmith": partial(b.public.update, *inputs, **b.options),
        "kernel": partial(b.kernels.update, *inputs, out=torch.empty_like(x), **b.options),
        "torch": partial(b.unfused(step), x, t.weight, t.bias, **b.operands),
    }
    return Contest(calls, b.arguments | {"conv_state": start}, reset=lambda: state.copy_(start))


def _serving(b: _Block, may_build: bool) -> Contest:
    t, (start, options) = b.t, b.t.requests()
    pool = start.clone()
    call = partial(b.kernels.serving, b.x, pool, t.weight, t.bias, **options, **b.operands)
    return Contest(
        {"convsmith": call, "kernel": partial(call, out=torch.empty_like(b.x))},
        b.arguments | options | {"conv_states": start, "pad_slot_id": -1, "null_block_id": -1},
        reset=lambda: pool.copy_(start),
    )


def fused(t: Tensors, may_build: bool) -> Contest:
    by_op = {"forward": _forward, "backward": _backward, "update": _update, "serving": _serving}
    return by_op[t.spec.op](_Block(t), may_build)

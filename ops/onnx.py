"""What `torch.onnx.export` writes in place of each function. No other call runs this code.

An ONNX runtime has none of our kernels, so these say the same in operators that it does have.
Like the kernels, the causal ones compute in float32 or float64 and round once.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import UnsupportedError
from ..core.formula import CHANNELS, POSITIONS, Formula
from . import internals
from .convolution import Options
from .derivatives import arithmetic_dtype
from .duals import evaluate
from .provider import Tensors


def _in_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


internals.constant_when_compiled(_in_export)


def exporting() -> bool:
    if not _in_export():
        return False
    # The exporter tries Dynamo only after a failure, which is then the error to report.
    if torch.compiler.is_dynamo_compiling():
        raise UnsupportedError("convsmith exports to ONNX only without strict tracing.")
    return True


def refuse(function: str) -> None:
    if exporting():
        raise UnsupportedError(
            f"{function} does not export to ONNX; expected causal_conv1d_fn, "
            "causal_conv1d_update, a formula or conv."
        )


def write(name: str, target: Tensor, value: Tensor) -> Tensor:
    """`target.copy_(value)`, in a form that either exporter follows."""
    if not (exporting() and internals.jit_tracing()):
        return target.copy_(value)
    # The TorchScript exporter does not see that writing a view changes its base.
    if internals.is_view(target):
        raise UnsupportedError(
            f"{name} is a view, whose new value torch.onnx.export(dynamo=False) would lose; "
            "expected a tensor of its own, or dynamo=True."
        )
    # It has no rule for `copy_`.
    return target.zero_().add_(value.to(target.dtype))


def _columns(tensor: Tensor, index: Tensor) -> Tensor:
    """Row b of the result has the columns `index[b]` of `tensor`."""
    return tensor.gather(2, index[:, None].expand(-1, tensor.shape[1], -1))


def _packed(x: Tensor, past: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One row in which each sequence follows its own initial state. Also where the history of each
    token begins in it, and where each final state does."""
    (count, channels, history), offsets = past.shape, offsets.long()
    tokens, numbers = (torch.arange(size, device=x.device) for size in (x.shape[2], count))
    owners = (tokens[:, None] >= offsets[1:-1]).sum(1)
    starts = tokens + owners * history
    states = (offsets[:-1] + numbers * history)[:, None] + torch.arange(history, device=x.device)
    values = torch.cat([past.transpose(0, 1).reshape(1, channels, -1), x], 2)
    places = torch.cat([states.flatten(), starts + history]).expand_as(values)
    return values.scatter(2, places, values), starts, offsets[1:] + numbers * history


def _convolved(u: Tensor, tensors: Tensors, dilation: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """`conv` of u, in its dtype. Also the final states and, if any is padding, the real tokens."""
    weight = tensors["weight"].to(u.dtype)
    bias = tensors["bias"].to(u.dtype) if "bias" in tensors else None
    batch, channels, length = u.shape
    history = (weight.shape[1] - 1) * dilation
    rows = tensors["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in tensors else batch
    if "initial_states" in tensors:
        past = tensors["initial_states"].to(u.dtype)
    else:
        past = u.new_zeros(rows, channels, history)
    tokens = torch.arange(length, device=u.device)
    columns = torch.arange(history, device=u.device)

    def valid_conv(signal: Tensor) -> Tensor:
        return F.conv1d(signal, weight[:, None], bias, dilation=dilation, groups=channels)

    if "cu_seqlens" in tensors:
        signal, starts, ends = _packed(u, past, tensors["cu_seqlens"])
        final = _columns(signal.expand(rows, -1, -1), ends[:, None] + columns)
        return _columns(valid_conv(signal), starts[None]), final, tokens < tensors["cu_seqlens"][-1]
    signal = torch.cat([past, u], 2)
    if "lengths" in tensors:
        lengths = tensors["lengths"][:, None].long()
        return valid_conv(signal), _columns(signal, lengths + columns), tokens < lengths[:, None]
    if "seq_idx" not in tensors:
        return valid_conv(signal), signal[..., length:], None
    own = tensors["seq_idx"][:, None]
    ids = torch.cat([own[..., :1].expand(-1, -1, history), own], 2)
    z = torch.zeros_like(u) if bias is None else bias[:, None]
    for k in range(weight.shape[1]):
        tap = slice(k * dilation, k * dilation + length)
        z = z + weight[:, k, None] * torch.where(ids[..., tap] == own, signal[..., tap], 0)
    in_final = (ids[..., length:] == own[..., -1:]) & (own[..., -1:] >= 0)
    return z, torch.where(in_final, signal[..., length:], 0), own >= 0


class _Elementwise:
    """The parts around `conv`, for tensors that have all three axes."""

    def __init__(self, formula: Formula, tensors: Tensors) -> None:
        self.formula, self.tensors = formula, tensors
        x, dtype = tensors["x"], arithmetic_dtype(tensors)
        self.one = torch.ones((), dtype=dtype, device=x.device)
        self.leaves = {"x": x.to(dtype)}
        for operand in formula.operands:
            leaf = tensors[operand.name].to(dtype)
            lacks_an_axis = operand.axes in (CHANNELS, POSITIONS)
            self.leaves[operand.name] = leaf[:, None] if lacks_an_axis else leaf

    def before(self) -> Tensor:
        u: Tensor = evaluate(self.formula.before, self.leaves, self.one)
        if self.formula.before.op == "operand":
            return u
        return u.to(self.tensors["x"].dtype).to(u.dtype)

    def after(self, z: Tensor, real: Tensor | None) -> Tensor:
        y: Tensor = evaluate(self.formula.after, self.leaves | {"conv": z}, self.one)
        if "residual" in self.tensors:
            y = y + self.tensors["residual"].to(y.dtype)
        return (y if real is None else torch.where(real, y, 0)).to(self.tensors["x"].dtype)


def forward(tensors: Tensors, options: Options) -> Tensors:
    parts = _Elementwise(options.as_formula, tensors)
    z, final, real = _convolved(parts.before(), tensors, options.dilation)
    results = {"out": parts.after(z, real)}
    if options.final_dtype is not None:
        results["final_states_out"] = final.to(options.final_dtype)
    return results


def update(tensors: Tensors, options: Options) -> Tensors:
    formula, x = options.as_formula, tensors["x"]
    per_token = ["x", "residual", *(o.name for o in formula.operands if o.axes != CHANNELS)]
    ranks = {o.name: len(o.axes) for o in formula.operands}
    tensors = {
        name: t[..., None] if name in per_token and t.dim() < ranks.get(name, 3) else t
        for name, t in tensors.items()
    }
    pool, slots = tensors["conv_state"], tensors.get("conv_state_indices")
    size, length = pool.shape[2], tensors["x"].shape[2]
    state = pool if slots is None else pool[slots.clamp(min=0).long()]
    columns = torch.arange(size, device=x.device)
    if "cache_seqlens" in tensors:
        state = _columns(state, (columns + tensors["cache_seqlens"][:, None]) % size)

    parts = _Elementwise(formula, tensors)
    u = parts.before()
    past = state[..., size - (tensors["weight"].shape[1] - 1) * options.dilation :]
    z, _, _ = _convolved(u, tensors | {"initial_states": past}, options.dilation)
    y = parts.after(z, None if slots is None else slots[:, None, None] >= 0)

    state = torch.cat([state, u.to(state.dtype)], 2)[..., length:]
    if "cache_seqlens" in tensors:
        turned = (tensors["cache_seqlens"][:, None] + length) % size
        state = _columns(state, (columns + size - turned) % size)
    name = "final_state_out" if "final_state_out" in tensors else "conv_state"
    target = tensors[name]
    if slots is not None:
        # Skipped rows write one spare slot.
        places = torch.where(slots < 0, target.shape[0], slots).long()
        state = torch.cat([target, target[:1]]).index_put((places,), state)[:-1]
    write(name, target, state.detach())
    return {"out": y.reshape(x.shape).detach()}


def conv(tensors: Tensors, geometry: Mapping[str, Any]) -> Tensors:
    x, weight = tensors["x"], tensors["weight"]
    if geometry["flip"]:
        weight = weight.flip(list(range(2, weight.dim())))
    sides = [side for pair in reversed(geometry["padding"]) for side in pair]
    options = {name: geometry[name] for name in ("stride", "dilation", "groups")}
    convolve = F.conv1d if x.dim() == 3 else F.conv2d
    # With one dtype, ONNX's operator rounds once by itself.
    one_dtype = all(tensor.dtype == x.dtype for tensor in tensors.values())
    dtype = x.dtype if one_dtype else arithmetic_dtype(tensors)
    bias = tensors["bias"].to(dtype) if "bias" in tensors else None
    out = convolve(F.pad(x.to(dtype), sides), weight.to(dtype), bias, **options)
    return {"out": out.to(x.dtype)}

"""The operators `forward` and `backward`, with their shapes, derivatives and batching.

The convolution is bilinear in the signal (x and the initial states) and the weight. So each
derivative of either operator is a few calls of the two with no activation, and SiLU's own
derivatives between them. The first gradient is one fused call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.plans import state_shape
from . import onnx
from .provider import eager, kernels, needs_gradient
from .transforms import Function, one_by_one, or_zeros, refuse_tangents, save, transformable


class Point(NamedTuple):
    """What the convolution is differentiable in, or a tangent or gradient of that."""

    x: Tensor
    weight: Tensor
    bias: Any
    initial: Any


class Setting(NamedTuple):
    seq_idx: Any
    cu_seqlens: Any
    lengths: Any
    dilation: int


def new_states(
    x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, dilation: int, dtype: torch.dtype
) -> Tensor:
    offsets = None if cu_seqlens is None else cu_seqlens.shape
    shape = state_shape(x.shape, offsets, (weight.shape[1] - 1) * dilation)
    return torch.empty_permuted(shape, (0, 2, 1), dtype=dtype, device=x.device)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    residual: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    dilation: int,
    final_dtype: torch.dtype | None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so without a `final_dtype` the final states are empty."""
    refuse_tangents()
    final = new_states(x, weight, cu_seqlens, dilation, final_dtype) if final_dtype else None
    y = kernels.forward(
        x,
        weight,
        bias,
        activation="silu" if silu else None,
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
        lengths=lengths,
        initial_states=initial_states,
        final_states_out=final,
        residual=residual,
        dilation=dilation,
    )
    return y, x.new_empty(0) if final is None else final


def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dout: Tensor,
    dfinal_states: Tensor | None,
    silu: bool,
    dilation: int,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse_tangents()
    gradients = kernels.backward(
        x,
        weight,
        bias,
        dout,
        activation="silu" if silu else None,
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
        lengths=lengths,
        initial_states=initial_states,
        dfinal_states=dfinal_states,
        dilation=dilation,
    )
    dx, dweight, dbias, dinitial = (x.new_empty(0) if g is None else g for g in gradients)
    return dx, dweight, dbias, dinitial


forward_op = torch.library.custom_op("convsmith::forward", _forward, mutates_args=())
backward_op = torch.library.custom_op("convsmith::backward", _backward, mutates_args=())


@forward_op.register_fake
def _forward_shapes(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    cu_seqlens, _, dilation, dtype = others[4:8]
    final = new_states(x, weight, cu_seqlens, dilation, dtype) if dtype else x.new_empty(0)
    return torch.empty_like(x), final


@backward_op.register_fake
def _backward_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    cu_seqlens, dilation = others[1], others[5]
    return (
        torch.empty_like(x),
        weight.new_empty(weight.shape),
        x.new_empty(0) if bias is None else bias.new_empty(bias.shape),
        x.new_empty(0)
        if initial is None
        else new_states(x, weight, cu_seqlens, dilation, initial.dtype),
    )


def linear(at: Point, s: Setting, final_dtype: torch.dtype | None = None) -> Any:
    """The output before the activation, and the final states."""
    return forward(*at, None, s.seq_idx, s.cu_seqlens, False, s.dilation, final_dtype, s.lengths)


def _gradients(
    at: Point, s: Setting, dout: Tensor, dfinal: Any = None, silu: bool = False
) -> Point:
    tensors = (*at, s.seq_idx, s.cu_seqlens, dout, dfinal)
    plain = eager(*tensors, s.lengths) and not needs_gradient(*tensors)
    found = (_backward if plain else backward)(*tensors, silu, s.dilation, s.lengths)
    return Point._make(None if given is None else g for g, given in zip(found, at, strict=True))


def _along(at: Point, s: Setting, step: Point, final_dtype: torch.dtype | None) -> Any:
    """The derivative of `linear` in the direction `step`."""
    z, final = linear(step._replace(weight=at.weight), s, final_dtype)
    return z + linear(at._replace(weight=step.weight, bias=None), s)[0], final


def _slopes(at: Point, s: Setting, silu: bool) -> tuple[Any, Any]:
    """The activation's first and second derivative."""
    if not silu:
        return 1, 0
    z = linear(at, s)[0]
    p = z.sigmoid()
    return p * (1 + z * (1 - p)), p * (1 - p) * (2 + z * (1 - 2 * p))


def unpadded(tokens: Tensor, s: Setting) -> Tensor:
    """`tokens`, with zeros where the output is padding."""
    if s.seq_idx is not None:
        return tokens.masked_fill(s.seq_idx[:, None] < 0, 0)
    if s.cu_seqlens is None and s.lengths is None:
        return tokens
    ends = s.cu_seqlens[-1:] if s.lengths is None else s.lengths
    positions = torch.arange(tokens.shape[2], device=tokens.device)
    return tokens.masked_fill(positions >= ends[:, None, None], 0)


def _recalled(ctx: Any) -> tuple[Point, Setting, list[Any]]:
    x, weight, bias, initial, seq_idx, cu_seqlens, lengths, *rest = ctx.saved_tensors
    return (
        Point(x, weight, bias, initial),
        Setting(seq_idx, cu_seqlens, lengths, ctx.dilation),
        rest,
    )


def remember_forward(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    *at, _, seq_idx, cu_seqlens, ctx.silu, ctx.dilation, ctx.final_dtype, lengths = inputs
    save(ctx, *at, seq_idx, cu_seqlens, lengths)
    ctx.set_materialize_grads(False)


def differentiate_forward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Any, ...]:
    at, s, _ = _recalled(ctx)
    dout = torch.zeros_like(at.x) if dout is None else dout
    gradients = _gradients(at, s, dout, dfinal if ctx.final_dtype else None, ctx.silu)
    return *gradients, unpadded(dout, s) if ctx.needs_input_grad[4] else None, *[None] * 6


def _forward_tangents(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
    at, s, _ = _recalled(ctx)
    z, final = _along(at, s, Point(*or_zeros(tangents[:4], at)), ctx.final_dtype)
    y = z * _slopes(at, s, ctx.silu)[0]
    return y if tangents[4] is None else y + unpadded(tangents[4], s), final


def _remember_backward(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    *at, seq_idx, cu_seqlens, dout, dfinal, ctx.silu, ctx.dilation, lengths = inputs
    save(ctx, *at, seq_idx, cu_seqlens, lengths, dout, dfinal)
    ctx.set_materialize_grads(False)


def _second(at: Point, s: Setting, step: Point, dz: Tensor, change: Tensor, dfinal: Any) -> Point:
    """How the gradients of `linear` change as `at` takes a step, and the gradients that they
    start from change by `change` and `dfinal`."""
    moved, changed = _gradients(step._replace(bias=None), s, dz), _gradients(at, s, change, dfinal)
    return Point._make(b if a is None else a + b for a, b in zip(moved, changed, strict=True))


def _differentiate_backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    # A Hessian is symmetric, so this is the tangent's formula, with the cotangents as the step.
    at, s, (dout, dfinal) = _recalled(ctx)
    step, dout = Point(*or_zeros(cotangents, at)), unpadded(dout, s)
    slope, bend = _slopes(at, s, ctx.silu)
    z, final = _along(at, s, step, None if dfinal is None else dfinal.dtype)
    second = _second(at, s, step, dout * slope, dout * bend * z, None)
    return *second, None, None, z * slope, None if dfinal is None else final, None, None, None


def _backward_tangents(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
    at, s, (dout, _) = _recalled(ctx)
    step, dout = Point(*or_zeros(tangents[:4], at)), unpadded(dout, s)
    slope, bend = _slopes(at, s, ctx.silu)
    change = dout * bend * _along(at, s, step, None)[0]
    change = change if tangents[6] is None else change + tangents[6] * slope
    second = _second(at, s, step, dout * slope, change, tangents[7])
    return tuple(at.x.new_empty(0) if part is None else part for part in second)


def _as_channels(
    call: Function,
    axes: dict[int, int],
    result_axes: Sequence[int],
    size: int,
    dims: Any,
    inputs: Any,
) -> Any:
    """Channels do not mix, so a mapped axis becomes more of them. `axes` has the channel axis of
    each input that has one, by its position."""
    if any(isinstance(dim, int) for position, dim in enumerate(dims) if position not in axes):
        return one_by_one(call, size, dims, inputs)
    # PyTorch leaves out a last argument that has its default.
    wide = [*inputs, None][:11]
    for position, axis in axes.items():
        if (tensor := inputs[position]) is not None:
            dim = dims[position]
            tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            wide[position] = tensor.movedim(0, axis).flatten(axis, axis + 1)
    results = list(zip(call(*wide), result_axes, strict=True))
    # A result that was not asked for is an empty vector.
    return (
        tuple(r.unflatten(a, (size, -1)) if r.shape != (0,) else r for r, a in results),
        tuple(a if r.shape != (0,) else None for r, a in results),
    )


_POINT_AXES = {0: 1, 1: 0, 2: 0, 3: 1}


def _map_forward(info: Any, dims: Any, *inputs: Any) -> Any:
    return _as_channels(forward, _POINT_AXES | {4: 1}, (1, 1), info.batch_size, dims, inputs)


def _map_backward(info: Any, dims: Any, *inputs: Any) -> Any:
    axes = _POINT_AXES | {6: 1, 7: 1}
    return _as_channels(backward, axes, (1, 0, 0, 1), info.batch_size, dims, inputs)


forward: Function = transformable(
    forward_op,
    remember_forward,
    differentiate_forward,
    _forward_tangents,
    _map_forward,
    onnx.forward,
)
backward: Function = transformable(
    backward_op, _remember_backward, _differentiate_backward, _backward_tangents, _map_backward
)

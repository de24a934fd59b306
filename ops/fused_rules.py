"""The operators of fused formulas, with their shapes and derivatives.

The output and the first gradient each take one fused kernel. Any other derivative, and `vmap`,
goes through `unfused`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.formula import CHANNELS, FUNCTIONS, POSITIONS, Term, parse
from . import onnx
from .causal_rules import Point, Setting, linear, new_states, unpadded
from .provider import eager, kernels, needs_gradient
from .transforms import or_zeros, refuse_tangents, transformed

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def _named(operands: Sequence[Tensor], formula: str) -> dict[str, Tensor]:
    return {each.name: t for each, t in zip(parse(formula).operands, operands, strict=True)}


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    operands: Sequence[Tensor],
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    lengths: Tensor | None,
    dilation: int,
    formula: str,
    final_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    refuse_tangents()
    final = new_states(x, weight, cu_seqlens, dilation, final_dtype) if final_dtype else None
    y = kernels._entry("forward", formula)(
        *(x, weight, bias),
        **Setting(seq_idx, cu_seqlens, lengths, dilation)._asdict(),
        **_named(operands, formula),
        initial_states=initial_states,
        final_states_out=final,
    )
    return y, x.new_empty(0) if final is None else final


def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    operands: Sequence[Tensor],
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    lengths: Tensor | None,
    dilation: int,
    formula: str,
    dout: Tensor,
    dfinal_states: Tensor | None,
) -> list[Tensor]:
    """The gradients of the tensors that are given and have one, in order."""
    refuse_tangents()
    gradients = kernels._entry("backward", formula)(
        *(x, weight, bias, dout),
        **Setting(seq_idx, cu_seqlens, lengths, dilation)._asdict(),
        **_named(operands, formula),
        initial_states=initial_states,
        dfinal_states=dfinal_states,
    )
    return [gradient for gradient in gradients if gradient is not None]


def _update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    final_state_out: Tensor | None,
    operands: Sequence[Tensor],
    dilation: int,
    formula: str,
) -> Tensor:
    y: Tensor = kernels._entry("update", formula)(
        *(x, conv_state, weight, bias),
        **_named(operands, formula),
        cache_seqlens=cache_seqlens,
        conv_state_indices=conv_state_indices,
        final_state_out=final_state_out,
        dilation=dilation,
    )
    return y


_define = torch.library.custom_op
forward_op = _define("convsmith::fused_forward", _forward, mutates_args=())
backward_op = _define("convsmith::fused_backward", _backward, mutates_args=())
update_op = _define("convsmith::fused_update", _update, mutates_args=["conv_state"])
update_into_op = _define("convsmith::fused_update_into", _update, mutates_args=["final_state_out"])
for _op in (update_op, update_into_op):
    _op.register_fake(lambda x, *others: torch.empty_like(x))


@forward_op.register_fake
def _forward_shapes(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    cu_seqlens, _, dilation, _, dtype = others[-5:]
    final = new_states(x, weight, cu_seqlens, dilation, dtype) if dtype else x.new_empty(0)
    return torch.empty_like(x), final


@backward_op.register_fake
def _backward_shapes(x: Tensor, weight: Tensor, bias: Any, initial: Any, *others: Any) -> Any:
    operands, _, cu_seqlens, _, dilation, formula = others[:6]
    found = [torch.empty_like(x), *(t.new_empty(t.shape) for t in (weight, bias) if t is not None)]
    if initial is not None:
        found.append(new_states(x, weight, cu_seqlens, dilation, initial.dtype))
    for operand, t in zip(parse(formula).operands, operands, strict=True):
        if operand.axes != POSITIONS:
            found.append(t.new_empty(t.shape) if operand.axes == CHANNELS else torch.empty_like(x))
    return found


def _evaluated(term: Term, leaves: dict[Any, Tensor]) -> Any:
    if term.op == "number":
        return leaves["x"].new_full((), term.value)  # type: ignore[arg-type]
    if term.op in ("operand", "conv"):
        return leaves[term.value or "conv"]
    function = _OPERATORS.get(term.op) or functools.partial(FUNCTIONS[term.op], torch)
    return function(*(_evaluated(arg, leaves) for arg in term.args))


def unfused(
    at: Point, operands: Sequence[Tensor], s: Setting, text: str, final_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The plain convolution's kernel, with the formula around it in PyTorch's operators."""
    formula, x = parse(text), at.x
    dtypes = (t.dtype for t in (*at, *operands) if t is not None)
    wide = functools.reduce(torch.promote_types, dtypes, torch.float32)
    # Masking each leaf keeps NaN in the padding out of the gradients too.
    leaves = {"x": unpadded(x.to(wide), s)}
    for operand, t in zip(formula.operands, operands, strict=True):
        spread = t[:, None] if operand.axes in (CHANNELS, POSITIONS) else t
        leaves[operand.name] = unpadded(spread.to(wide).expand(x.shape), s)
    u = unpadded(_evaluated(formula.before, leaves), s).to(x.dtype)
    z, final = linear(at._replace(x=u), s, final_dtype)
    y = _evaluated(formula.after, leaves | {"conv": unpadded(z.to(wide), s)})
    return unpadded(y, s).to(x.dtype), final


def update_for_onnx(x: Tensor, state: Tensor, weight: Tensor, bias: Any, *others: Any) -> Tensor:
    seen, indices, final, operands, dilation, text = others
    formula, leaves = parse(text), {"x": x}
    for operand, t in zip(formula.operands, operands, strict=True):
        spread = t[:, None] if operand.axes == POSITIONS else t
        spread = t[:, None] if operand.axes == CHANNELS and x.dim() == 3 else spread
        leaves[operand.name] = spread.to(x.dtype)
    u = _evaluated(formula.before, leaves)
    z = onnx.update(u, state, weight, bias, None, seen, indices, False, dilation, final)
    y: Tensor = _evaluated(formula.after, leaves | {"conv": z})
    return y if indices is None else torch.where(indices.view(-1, *[1] * (x.dim() - 1)) < 0, 0, y)


def remember(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    *at, operands, seq_idx, cu_seqlens, lengths, ctx.dilation, ctx.formula, ctx.final_dtype = inputs
    ctx.save_for_backward(seq_idx, cu_seqlens, lengths, *at, *operands)
    ctx.set_materialize_grads(False)


def gradients(ctx: Any, dout: Any, dfinal: Any) -> list[Tensor | None]:
    """For x, the weight, the bias, the initial states and each operand."""
    saved, formula = ctx.saved_tensors, ctx.formula
    s, inputs = Setting._make((*saved[:3], ctx.dilation)), saved[3:]
    (dout,), dfinal = or_zeros([dout], inputs[:1]), dfinal if ctx.final_dtype else None
    has_one = [t is not None for t in inputs[:4]]
    has_one += [operand.axes != POSITIONS for operand in parse(formula).operands]

    def again(*chosen: Tensor) -> tuple[Tensor, ...]:
        rest = iter(chosen)
        t = [next(rest) if has else same for has, same in zip(has_one, inputs, strict=True)]
        y, final = unfused(Point(*t[:4]), t[4:], s, formula, ctx.final_dtype)
        return (y,) if dfinal is None else (y, final)

    if transformed(dout, dfinal) or needs_gradient(*inputs, dout, dfinal):
        chosen = [t for has, t in zip(has_one, inputs, strict=True) if has]
        found = torch.func.vjp(again, *chosen)[1]((dout,) if dfinal is None else (dout, dfinal))
    else:
        run: Any = _backward if eager(dout, dfinal, *saved) else backward_op
        found = run(*inputs[:4], inputs[4:], *s, formula, dout, dfinal)
    rest = iter(found)
    return [next(rest) if has else None for has in has_one]


def _differentiate(ctx: Any, dout: Any, dfinal: Any) -> tuple[Any, ...]:
    found = gradients(ctx, dout, dfinal)
    return *found[:4], found[4:], *[None] * 6


forward_op.register_autograd(_differentiate, setup_context=remember)

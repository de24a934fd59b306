"""`causal_conv1d_fn`, and the operators that give it autograd, compilation and export."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError, UnsupportedError
from ..core.spec import whole
from ..runtime.plans import OPERATIONS, state_shape
from ..runtime.requests import float_dtype, is_silu, shape_of, width_of
from .direct import direct
from .no_gradient import require_writable
from .provider import eager, kernels, needs_gradient, require_tensors, whole_when_traced


def _activation(silu: bool) -> str | None:
    return "silu" if silu else None


def _new_states(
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
) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so without a `final_dtype` the final states are empty."""
    final = _new_states(x, weight, cu_seqlens, dilation, final_dtype) if final_dtype else None
    y = kernels.forward(
        x,
        weight,
        bias,
        activation=_activation(silu),
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gradients = kernels.backward(
        x,
        weight,
        bias,
        dout,
        activation=_activation(silu),
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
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
    cu_seqlens, _, dilation, dtype = others[-4:]
    final = _new_states(x, weight, cu_seqlens, dilation, dtype) if dtype else x.new_empty(0)
    return torch.empty_like(x), final


@backward_op.register_fake
def _backward_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    cu_seqlens, dilation = others[1], others[-1]
    return (
        torch.empty_like(x),
        weight.new_empty(weight.shape),
        x.new_empty(0) if bias is None else bias.new_empty(bias.shape),
        x.new_empty(0)
        if initial is None
        else _new_states(x, weight, cu_seqlens, dilation, initial.dtype),
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, weight, bias, initial, _, seq_idx, cu_seqlens, ctx.silu, ctx.dilation, ctx.final_dtype = (
        inputs
    )
    ctx.save_for_backward(x, weight, bias, initial, seq_idx, cu_seqlens)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    x, _, bias, initial, seq_idx, _ = saved
    dout = torch.zeros_like(x) if dout is None else dout
    tensors = (*saved, dout, dfinal if ctx.final_dtype else None)
    run: Any = _backward if eager(*tensors) and not needs_gradient(*tensors) else backward_op
    dx, dweight, dbias, dinitial = run(*tensors, ctx.silu, ctx.dilation)
    dresidual = None
    if ctx.needs_input_grad[4]:
        dresidual = dout if seq_idx is None else dout.masked_fill(seq_idx[:, None] < 0, 0)
    optional = None if bias is None else dbias, None if initial is None else dinitial
    return dx, dweight, *optional, dresidual, *[None] * 5


def refuse_double_backward(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError(
        "Double backward is not supported: convsmith's gradients cannot be differentiated again."
    )


forward_op.register_autograd(_differentiate, setup_context=_remember)
backward_op.register_autograd(refuse_double_backward)


class _Eager(torch.autograd.Function):
    """`forward_op` without the dispatcher, which takes longer than a short call's kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The last input does the work, on the caller's own tensors."""
        y, final = inputs[-1]()
        _remember(ctx, inputs[:-1], None)
        return y, y.new_empty(0) if final is None else final

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return *_differentiate(ctx, *gradients), None


def _dispatch(
    activation: Any, dilation: Any, return_final_states: Any, **tensors: Any
) -> Tensor | tuple[Tensor, Tensor]:
    x, weight, initial = tensors["x"], tensors["weight"], tensors["initial_states"]
    require_tensors({"x": x, "weight": weight}, **tensors)
    target, silu, plain = tensors["final_states_out"], is_silu(activation), eager(*tensors.values())
    final_dtype = x.dtype if return_final_states else None
    if target is not None:
        final_dtype = target.dtype
        require_writable("final_states_out", target)
        # The backward pass needs the initial states, which this may be about to overwrite.
        initial = None if initial is None else initial.clone()
    optional = (
        tensors["bias"],
        initial,
        tensors["residual"],
        tensors["seq_idx"],
        tensors["cu_seqlens"],
    )
    inputs = x, weight, *optional, silu

    def work() -> tuple[Tensor, Tensor | None]:
        # Gradients are off in here, so this is the plain call, with all of its checks.
        wanted = final_dtype is not None
        result = _call(
            **tensors, activation=activation, dilation=dilation, return_final_states=wanted
        )
        if not wanted:
            return result, None
        return result[0], result[1] if target is None else result[1].clone()

    if plain:
        y, final = _Eager.apply(*inputs, dilation, final_dtype, work)  # type: ignore[no-untyped-call]
    else:
        _check_for_tracing(tensors, dilation)
        y, final = forward_op(*inputs, whole_when_traced("dilation", dilation), final_dtype)
    if target is not None:
        if (target.shape, target.device) != (final.shape, final.device):
            raise InvalidValueError(
                f"final_states_out has shape {tuple(target.shape)} on "
                f"{target.device}; expected {tuple(final.shape)} on {final.device}."
            )
        final = target.copy_(final)
    return (y, final) if return_final_states else y


def _check_for_tracing(tensors: dict[str, Any], dilation: Any) -> None:
    """What the operator cannot see, or would see only when it has real tensors."""
    target = tensors["final_states_out"]
    for name in ("x", "weight", "residual"):
        if target is not None and target is tensors[name]:
            raise InvalidValueError(f"final_states_out overlaps {name}; expected separate memory.")
    if not torch.compiler.is_compiling():
        shape_of("x", tensors["x"], [3], "3 dimensions: (batch, channels, length)")
        float_dtype("x", tensors["x"]), width_of(tensors["weight"]), whole("dilation", dilation)
        if tensors["cu_seqlens"] is not None:
            shape_of("cu_seqlens", tensors["cu_seqlens"], [1], "1 dimension")


_call = direct(OPERATIONS["forward"], _dispatch)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
) -> Any:
    """The causal depthwise convolution of x (B, D, L) with weight (D, W).

    Returns y, or (y, final_states) with `return_final_states`. It is differentiable in x, weight,
    bias, initial_states and residual, and through the final states.
    """
    return _call(
        x,
        weight,
        bias,
        None,
        residual,
        seq_idx,
        cu_seqlens,
        initial_states,
        final_states_out,
        activation=activation,
        dilation=dilation,
        return_final_states=return_final_states,
    )

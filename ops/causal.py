"""`causal_conv1d_fn`, and the operators that give it autograd, compilation and export."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError, UnsupportedError
from ..core.spec import whole
from ..runtime.kernels import state_shape
from ..runtime.requests import float_dtype, is_silu, shape_of, width_of
from .provider import eager, kernels, needs_gradient, require_tensors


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
        _remember(ctx, inputs, None)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return _differentiate(ctx, *gradients)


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
    options = {
        "seq_idx": seq_idx,
        "cu_seqlens": cu_seqlens,
        "initial_states": initial_states,
        "residual": residual,
    }
    require_tensors(
        {"x": x, "weight": weight}, bias=bias, final_states_out=final_states_out, **options
    )

    def directly() -> Any:
        return kernels.forward(
            x,
            weight,
            bias,
            activation=activation,
            return_final_states=return_final_states,
            final_states_out=final_states_out,
            dilation=dilation,
            **options,
        )

    inputs = (x, weight, bias, *options.values())
    plain = eager(*inputs, final_states_out)
    if plain and not needs_gradient(x, weight, bias, initial_states, residual, final_states_out):
        return directly()
    silu = is_silu(activation)
    if not torch.compiler.is_compiling():
        shape_of("x", x, [3], "3 dimensions: (batch, channels, length)")
        float_dtype("x", x), width_of(weight), whole("dilation", dilation)
        if cu_seqlens is not None:
            shape_of("cu_seqlens", cu_seqlens, [1], "1 dimension")
    final_dtype = x.dtype if return_final_states else None
    if final_states_out is not None:
        final_dtype = final_states_out.dtype
        # The backward pass needs the initial states, which this may be about to overwrite.
        initial_states = None if initial_states is None else initial_states.clone()
        if plain and _may_overlap(final_states_out, inputs):
            # Only the launcher can tell interleaved slices from overlapping ones.
            directly()
    run: Any = _Eager.apply if plain else forward_op
    y, final = run(
        x, weight, bias, initial_states, residual, seq_idx, cu_seqlens, silu, dilation, final_dtype
    )
    if final_states_out is not None:
        if (final_states_out.shape, final_states_out.device) != (final.shape, final.device):
            raise InvalidValueError(
                f"final_states_out has shape {tuple(final_states_out.shape)} on "
                f"{final_states_out.device}; expected {tuple(final.shape)} on {final.device}."
            )
        final = final_states_out.copy_(final)
    return (y, final) if return_final_states else y


def _may_overlap(output: Tensor, inputs: tuple[Tensor | None, ...]) -> bool:
    storage = output.untyped_storage().data_ptr()
    others = (t for t in inputs if t is not None and t is not output)
    return 0 in output.stride() or any(t.untyped_storage().data_ptr() == storage for t in others)

"""`causal_conv1d_fn`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.spec import whole
from ..runtime.plans import OPERATIONS
from ..runtime.requests import float_dtype, is_silu, shape_of, width_of
from .causal_rules import backward_op, differentiate_forward, forward, forward_op, remember_forward
from .direct import direct
from .no_gradient import require_writable
from .provider import eager, require_tensors, whole_when_traced

# Installed drop-ins import `backward_op` from here.
__all__ = ["backward_op", "causal_conv1d_fn", "forward_op"]


class _Eager(torch.autograd.Function):
    """`forward_op` without the dispatcher, which takes longer than a short call's kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The last input does the work, on the caller's own tensors."""
        y, final = inputs[-1]()
        remember_forward(ctx, inputs[:-1], None)
        return y, y.new_empty(0) if final is None else final

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return *differentiate_forward(ctx, *gradients), None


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
    inputs, lengths = (x, weight, *optional, silu), tensors["lengths"]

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
        y, final = _Eager.apply(*inputs, dilation, final_dtype, lengths, work)  # type: ignore[no-untyped-call]
    else:
        _check_for_tracing(tensors, dilation)
        y, final = forward(*inputs, whole_when_traced("dilation", dilation), final_dtype, lengths)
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


def _newest(states: Any, weight: Any, dilation: Any) -> Any:
    """The columns of `states` that the convolution sees. The call itself names what is wrong."""
    tensors = isinstance(states, Tensor) and isinstance(weight, Tensor)
    if not tensors or (states.ndim, weight.ndim) != (3, 2):
        return states
    spare = states.size(2) - (weight.size(1) - 1) * whole_when_traced("dilation", dilation)
    return states[..., spare:] if spare > 0 else states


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
    lengths: Tensor | None = None,
) -> Any:
    """The causal depthwise convolution of x (B, D, L) with weight (D, W).

    Returns y, or (y, final_states) with `return_final_states`. It is differentiable in x, weight,
    bias, initial_states and residual, and through the final states.
    """
    if initial_states is not None:
        initial_states = _newest(initial_states, weight, dilation)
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
        lengths,
        activation=activation,
        dilation=dilation,
        return_final_states=return_final_states,
    )

"""`causal_conv1d_fn`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.spec import truth, whole
from ..runtime.plans import OPERATIONS
from ..runtime.requests import float_dtype, is_silu, shape_of, width_of
from .causal_rules import backward_op, differentiate_forward, forward, forward_op, remember_forward
from .direct import direct
from .no_gradient import require_writable
from .provider import eager, require_tensors, whole_when_traced
from .transforms import Function

# Installed drop-ins import `backward_op` from here.
__all__ = ["backward_op", "causal_conv1d_fn", "dispatch", "forward_op", "newest"]


class _Eager(torch.autograd.Function):
    """`forward_op` without the dispatcher, which takes longer than a short call's kernel."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The last input does the work, on the caller's own tensors."""
        results: tuple[Tensor, Tensor] = inputs[-1]()
        remember_forward(ctx, inputs[:-1], None)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return *differentiate_forward(ctx, *gradients), None


def _apply(t: dict[str, Any], options: dict[str, Any], final_dtype: Any, work: Any) -> Any:
    names = ("x", "weight", "bias", "initial_states", "residual", "seq_idx", "cu_seqlens")
    inputs = [*(t[name] for name in names), is_silu(options["activation"]), options["dilation"]]
    inputs += [final_dtype, t["lengths"]]
    return forward(*inputs) if work is None else _Eager.apply(*inputs, work)  # type: ignore[no-untyped-call]


def dispatch(
    call: Function, apply: Function, options: dict[str, Any], tensors: dict[str, Any]
) -> Any:
    """A call that autograd or a tracer has to see. `apply` shows it to them, and gives the output
    and the final states. In eager mode it gets a function that does the work through `call`."""
    x, initial, target = tensors["x"], tensors["initial_states"], tensors["final_states_out"]
    require_tensors({"x": x, "weight": tensors["weight"]}, **tensors)
    return_final_states = truth("return_final_states", options["return_final_states"])
    options = options | {"dilation": whole_when_traced("dilation", options["dilation"])}
    final_dtype = x.dtype if return_final_states else None
    if target is not None:
        final_dtype = target.dtype
        require_writable("final_states_out", target)
        # The backward pass needs the initial states, which this may be about to overwrite.
        initial = None if initial is None else initial.clone()

    def work() -> tuple[Tensor, Tensor]:
        # Gradients are off in here, so this is the plain call, with all of its checks.
        result = call(**tensors, **options | {"return_final_states": final_dtype is not None})
        if final_dtype is None:
            return result, x.new_empty(0)
        return result[0], result[1] if target is None else result[1].clone()

    if not (plain := eager(*tensors.values())):
        _check_for_tracing(tensors, options["dilation"])
    saved = tensors | {"initial_states": initial}
    y, final = apply(saved, options, final_dtype, work if plain else None)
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
        if target is not None and target is tensors.get(name):
            raise InvalidValueError(f"final_states_out overlaps {name}; expected separate memory.")
    if not torch.compiler.is_compiling():
        shape_of("x", tensors["x"], [3], "3 dimensions: (batch, channels, length)")
        float_dtype("x", tensors["x"]), width_of(tensors["weight"]), whole("dilation", dilation)
        if tensors["cu_seqlens"] is not None:
            shape_of("cu_seqlens", tensors["cu_seqlens"], [1], "1 dimension")


def newest(states: Any, weight: Any, dilation: Any) -> Any:
    """The columns of `states` that the convolution sees. The call itself names what is wrong."""
    tensors = states is not None and isinstance(states, Tensor) and isinstance(weight, Tensor)
    if not tensors or (states.ndim, weight.ndim) != (3, 2):
        return states
    require_tensors({"initial_states": states, "weight": weight})
    spare = states.size(2) - (weight.size(1) - 1) * whole_when_traced("dilation", dilation)
    return states[..., spare:] if spare > 0 else states


def _dispatch(activation: Any, dilation: Any, return_final_states: Any, **tensors: Any) -> Any:
    options = {"activation": activation, "dilation": dilation}
    return dispatch(_call, _apply, options | {"return_final_states": return_final_states}, tensors)


_call: Function = direct(OPERATIONS["forward"], _dispatch)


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
        initial_states = newest(initial_states, weight, dilation)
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

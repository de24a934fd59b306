"""`causal_conv1d_fn`."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor

from ..runtime.requests import Activation
from .convolution import Forward
from .watchers import require_tensors, whole_when_traced


def newest(states: Any, weight: Any, dilation: Any) -> Any:
    """The columns of `states` that the convolution sees. The call itself names what is wrong."""
    are_tensors = isinstance(states, Tensor) and isinstance(weight, Tensor)
    if not are_tensors or (states.ndim, weight.ndim) != (3, 2):
        return states
    require_tensors({"initial_states": states, "weight": weight})
    spare = states.size(2) - (weight.size(1) - 1) * whole_when_traced("dilation", dilation)
    return states[..., spare:] if spare > 0 else states


_entry = Forward.of(None).entry


@overload
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: Literal[False] = False,
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> Tensor: ...


@overload
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    *,
    return_final_states: Literal[True],
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> Any:
    """The causal depthwise convolution of whole sequences.

    y[b, d, t] = activation(bias[d] + sum_k weight[d, k] * x[b, d, t - (W - 1 - k) * dilation])

    It is differentiable in x, weight, bias, initial_states and residual, and through the final
    states. A call takes at most one of seq_idx, cu_seqlens and lengths. Padding gives zeros. Below,
    H = (W - 1) * dilation, and N is the number of sequences: B, unless they are packed.

    Args:
        x: (B, D, L), with any strides. For a model's (B, L, D), pass x.mT.
        weight: (D, W), with W from 1 to 128. The last tap multiplies the token's own sample.
        bias: (D,).
        seq_idx: (B, L) integers. A token sees only those with its own id. A negative id is padding.
        initial_states: (N, D, H): the samples before each sequence, newest last. By default, zeros.
        return_final_states: Whether to return each sequence's last H samples too.
        final_states_out: (N, D, H), to write those into. It may be initial_states.
        activation: None, or "silu" (also spelt "swish").
        cu_seqlens: (N + 1,) integers that rise from 0: where each sequence starts in the one row.
        residual: Like x. It is added after the activation.
        dilation: How many tokens lie from one tap to the next.
        lengths: (B,) integers: the real tokens of each right-padded row.

    Returns:
        y, with the shape, dtype and layout of x. With return_final_states, (y, final_states).

    Example:
        >>> convsmith.causal_conv1d_fn(torch.ones(1, 1, 5), torch.ones(1, 3))
        tensor([[[1., 2., 3., 3., 3.]]])
    """
    if initial_states is not None:
        initial_states = newest(initial_states, weight, dilation)
    return _entry(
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

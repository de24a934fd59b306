"""The rest of causal-conv1d 1.7's functions, which the drop-in hands on under their own names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.spec import whole
from ..ops.causal import causal_conv1d_fn
from ..ops.convolution import Backward
from ..ops.update import causal_conv1d_update
from ..ops.watchers import require_tensors
from ..runtime.requests import is_silu, shape_of
from ._engines import activation_of

_backward = Backward.of(None).entry


# These three have no autograd: mamba_ssm calls them from its own fused operators.


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    return causal_conv1d_fn(
        x,
        weight,
        bias,
        seq_idx,
        initial_states,
        final_states_out=final_states_out,
        activation=activation_of(silu_activation),
    )


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    result, dweight, dbias, dinitial = _backward(
        x,
        weight,
        bias,
        dout,
        dx,
        activation=activation_of(silu_activation),
        seq_idx=seq_idx,
        initial_states=initial_states,
        dfinal_states=dfinal_states,
    )
    return result, dweight, dbias, dinitial if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    return causal_conv1d_update(
        x,
        conv_state,
        weight,
        bias,
        activation_of(silu_activation),
        cache_seqlens,
        conv_state_indices,
    )


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """x is (total, D). Gives (N, D, state_len), with zeros on the left of a short sequence.

    This only moves data, so it needs no kernel.
    """
    require_tensors({"x": x, "cu_seqlens": cu_seqlens})
    shape_of("x", x, [2], "2 dimensions: (tokens, channels)")
    shape_of("cu_seqlens", cu_seqlens, [1], "1 dimension")
    tokens = cu_seqlens[1:, None] + torch.arange(
        -whole("state_len", state_len, 0), 0, device=x.device
    )
    rows = x if len(x) else x.new_zeros(1, x.shape[1])
    inside = tokens >= cu_seqlens[:-1, None]
    return torch.where(inside[..., None], rows[tokens.clamp(min=0)], 0).transpose(1, 2)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    offsets = cu_seqlens.tolist()
    states = x.new_zeros(len(offsets) - 1, state_len, x.shape[1])
    for state, start, end in zip(states, offsets, offsets[1:], strict=False):
        count = min(end - start, state_len)
        state[state_len - count :] = x[end - count : end]
    return states.transpose(1, 2)


def _last(tensor: Tensor, count: int) -> Tensor:
    return tensor[..., tensor.shape[-1] - count :]


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    silu, (batch, channels, length), history = is_silu(activation), x.shape, weight.shape[1] - 1
    wide = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    past = x.new_zeros(batch, channels, history) if initial_states is None else initial_states
    u = torch.cat([past.to(wide), x.to(wide)], dim=2)
    ids = x.new_zeros(batch, 1, history + length, dtype=torch.int64)
    if seq_idx is not None and length:
        ids = torch.cat([seq_idx[:, :1].expand(batch, history), seq_idx], dim=1)[:, None]
    own = _last(ids, length)
    z = u.new_zeros(x.shape) if bias is None else bias.to(wide)[:, None]
    for k in range(history + 1):
        seen = torch.where(ids[..., k : k + length] == own, u[..., k : k + length], 0)
        z = z + weight[:, k, None].to(wide) * seen
    y = torch.where(own >= 0, torch.nn.functional.silu(z) if silu else z, 0).to(x.dtype)
    if not return_final_states:
        return y
    final = torch.where(
        (_last(ids, history) == ids[..., -1:]) & (ids[..., -1:] >= 0), _last(u, history), 0
    )
    return y, final.to(x.dtype) if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    tokens, columns = x if x.dim() == 3 else x[..., None], conv_state.shape[2]

    def oldest_first(ahead: int) -> Tensor:
        order = torch.arange(columns, device=x.device)
        if cache_seqlens is not None:
            order = (order + cache_seqlens[:, None, None] + ahead) % max(columns, 1)
        return order.expand(conv_state.shape)

    past = conv_state.gather(2, oldest_first(0))
    y: Tensor = causal_conv1d_ref(
        tokens, weight, bias, _last(past, weight.shape[1] - 1), activation=activation
    )
    newest = _last(torch.cat([past, tokens.to(past.dtype)], dim=2), columns)
    conv_state.scatter_(2, oldest_first(tokens.shape[2]), newest)
    return y.view(x.shape)

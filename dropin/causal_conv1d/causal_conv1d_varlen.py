"""The last tokens of each packed sequence. This only moves data, so it needs no kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from convsmith.core.spec import whole
from convsmith.ops.provider import require_tensors
from convsmith.runtime.requests import shape_of


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """x is (total, D). Gives (N, D, state_len), with zeros on the left of a short sequence."""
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
        state[state_len - count :] = x[end - count : end].detach()
    return states.transpose(1, 2)

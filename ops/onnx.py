"""What `torch.onnx.export` writes in place of each operator. No other call runs this code.

An ONNX runtime has none of our kernels, so these say the same in operators that it does have.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def exporting() -> bool:
    if torch.compiler.is_dynamo_compiling() or "torch.onnx" not in sys.modules:
        return False
    return torch.onnx.is_in_onnx_export()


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


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial: Tensor | None,
    residual: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    dilation: int,
    final_dtype: torch.dtype | None,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor]:
    (batch, channels, length), history = x.shape, (weight.shape[1] - 1) * dilation
    rows = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    past = x.new_zeros(rows, channels, history) if initial is None else initial.to(x.dtype)
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    tokens, columns = (torch.arange(size, device=x.device) for size in (length, history))
    u, real = torch.cat([past[:batch], x], 2), None

    def convolved(u: Tensor) -> Tensor:
        return F.conv1d(u, weight[:, None], bias, dilation=dilation, groups=channels)

    if seq_idx is not None:
        ids = torch.cat([seq_idx[:, :1].expand(-1, history), seq_idx], 1)[:, None]
        real, own = seq_idx[:, None] >= 0, seq_idx[:, None]
        z = torch.zeros_like(x) if bias is None else bias[:, None]
        for k in range(weight.shape[1]):
            tap = slice(k * dilation, k * dilation + length)
            z = z + weight[:, k, None] * torch.where(ids[..., tap] == own, u[..., tap], 0)
        kept = (ids[..., length:] == own[..., -1:]) & real[..., -1:]
        final = torch.where(kept, u[..., length:], 0)
    elif cu_seqlens is not None:
        u, starts, ends = _packed(x, past, cu_seqlens)
        z, real = _columns(convolved(u), starts[None]), tokens < cu_seqlens[-1]
        final = _columns(u.expand(rows, -1, -1), ends[:, None] + columns)
    elif lengths is not None:
        z, real = convolved(u), tokens < lengths[:, None, None]
        final = _columns(u, lengths[:, None].long() + columns)
    else:
        z, final = convolved(u), u[..., length:]
    y = F.silu(z) if silu else z
    y = y if residual is None else y + residual
    return y if real is None else torch.where(real, y, 0), final.to(final_dtype or x.dtype)


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    silu: bool,
    dilation: int,
    final_state_out: Tensor | None,
) -> Tensor:
    tokens, indices = x if x.dim() == 3 else x[..., None], conv_state_indices
    size, length = conv_state.shape[2], tokens.shape[2]
    state = conv_state if indices is None else conv_state[indices.clamp(min=0).long()]
    columns = torch.arange(size, device=x.device)
    if cache_seqlens is not None:
        state = _columns(state, (columns + cache_seqlens[:, None]) % size)
    past = state[..., size - (weight.shape[1] - 1) * dilation :]
    y = forward(tokens, weight, bias, past, None, None, None, silu, dilation, None, None)[0]
    y = y if residual is None else y + residual.reshape(y.shape)
    state = torch.cat([state, tokens.to(state.dtype)], 2)[..., length:]
    if cache_seqlens is not None:
        state = _columns(state, (columns + size - (cache_seqlens[:, None] + length) % size) % size)
    target = conv_state if final_state_out is None else final_state_out
    if indices is not None:
        # Skipped rows write one spare slot.
        slots = torch.where(indices < 0, target.shape[0], indices).long()
        state = torch.cat([target, target[:1]]).index_put((slots,), state)[:-1]
        y = torch.where(indices[:, None, None] < 0, 0, y)
    target.copy_(state)
    return y.reshape(x.shape)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: dict[str, Any]) -> Tensor:
    weight = weight.flip([*range(2, weight.dim())]) if geometry["flip"] else weight
    sides: Sequence[int] = [side for pair in reversed(geometry["padding"]) for side in pair]
    options = {name: geometry[name] for name in ("stride", "dilation", "groups")}
    convolve = F.conv1d if x.dim() == 3 else F.conv2d
    bias = None if bias is None else bias.to(x.dtype)
    return convolve(F.pad(x, sides), weight.to(x.dtype), bias, **options)

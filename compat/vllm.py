"""vLLM 0.28's two convolution functions. States are left-aligned: columns 0 to W - 2."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..core.errors import Error, InvalidValueError
from ..ops.provider import kernels, require_tensors
from ..runtime.requests import shape_of

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _activation(given: bool | str | None) -> str | None:
    return ("silu" if given else None) if isinstance(given, bool) else given


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = 0,
    block_idx_first_scheduled_token: Tensor | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
    block_size_to_align: int | None = 0,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Prefill x (D, total). `metadata` is not needed, and arguments are always validated."""
    require_tensors({"x": x, "query_start_loc": query_start_loc})
    shape_of("x", x, [2], "2 dimensions: (channels, tokens)")
    y: Tensor = kernels.serving(
        x[None],
        conv_states,
        weight,
        bias,
        activation=_activation(activation),
        query_start_loc=query_start_loc,
        cache_indices=cache_indices,
        has_initial_state=has_initial_state,
        num_computed_tokens=num_computed_tokens,
        block_idx_first_scheduled_token=block_idx_first_scheduled_token,
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
        block_size=block_size_to_align or 0,
        pad_slot_id=pad_slot_id,
        null_block_id=-1 if null_block_id is None else null_block_id,
        start_empty=True,
    )
    return y[0]


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    validate_data: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Decode x (B, D), (B, D, L), or (total, D) with `query_start_loc`, into `out` or x."""
    require_tensors({"x": x}, out=out)
    result = x if out is None else out
    if result.shape != x.shape:
        raise InvalidValueError(f"out has shape {tuple(result.shape)}; expected {tuple(x.shape)}.")
    source, target = x, result
    if query_start_loc is not None:
        shape_of("x", x, [2], "2 dimensions with query_start_loc: (tokens, channels)")
        source, target = x.T[None], result.T[None]
    try:
        kernels.serving(
            source,
            conv_state,
            weight,
            bias,
            activation=_activation(activation),
            query_start_loc=query_start_loc,
            cache_indices=conv_state_indices,
            num_accepted_tokens=num_accepted_tokens,
            block_idx_last_scheduled_token=block_idx_last_scheduled_token,
            initial_state_idx=initial_state_idx,
            null_block_id=-1 if null_block_id is None else null_block_id,
            out=target,
        )
    except Error as error:
        # Two of the kernel's arguments have other names here.
        message = str(error).replace("conv_states", "conv_state")
        raise type(error)(message.replace("cache_indices", "conv_state_indices")) from None
    return result

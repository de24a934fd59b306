"""vLLM's two convolution functions. States are left-aligned: columns 0 to W - 2.

The parameters are those of 0.28, in its order, and 0.36's `enable_pdl`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..core.errors import Error
from ..ops.serving import DECODE, PREFILL, serve
from ..ops.watchers import require_tensors
from ..runtime.requests import shape_of
from ._engines import activation_of, ragged, renamed

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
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
    y: Tensor = serve(
        ragged(x, query_start_loc),
        conv_states,
        weight,
        bias,
        activation=activation_of(activation) if isinstance(activation, bool) else activation,
        query_start_loc=query_start_loc,
        cache_indices=cache_indices,
        has_initial_state=has_initial_state,
        num_computed_tokens=num_computed_tokens,
        block_idx_first_scheduled_token=block_idx_first_scheduled_token,
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
        block_size=0 if block_size_to_align is None else block_size_to_align,
        pad_slot_id=-1 if pad_slot_id is None else pad_slot_id,
        null_block_id=-1 if null_block_id is None else null_block_id,
        start_empty=True,
        enable_pdl=True,
        engine=PREFILL,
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
    *,
    pad_slot_id: int | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """Decode x (B, D), (B, D, L), or (total, D) with `query_start_loc`, into `out` or x.

    `pad_slot_id` takes the place of `null_block_id`, as it does in vLLM's CPU variant.
    `enable_pdl` asks for programmatic dependent launch, which needs sm_90 or later.
    """
    source, target = x, (result := x if out is None else out)
    if query_start_loc is not None:
        require_tensors({"x": x, "out": result})
        shape_of("x", x, [2], "2 dimensions with query_start_loc: (tokens, channels)")
        shape_of("out", result, [2], "2 dimensions, as x has")
        source = x.T[None]
        target = source if result is x else result.T[None]
    padding = null_block_id if pad_slot_id is None else pad_slot_id
    try:
        serve(
            source,
            conv_state,
            weight,
            bias,
            target,
            None,
            query_start_loc,
            conv_state_indices,
            None,
            num_accepted_tokens,
            None,
            None,
            block_idx_last_scheduled_token,
            initial_state_idx,
            activation=activation_of(activation) if type(activation) is bool else activation,
            null_block_id=-1 if padding is None else padding,
            enable_pdl=enable_pdl,
            engine=DECODE,
        )
    except Error as error:
        raise renamed(error) from None
    return result

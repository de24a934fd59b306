"""SGLang 1.0.1's two Triton convolution functions. States are left-aligned, as vLLM's are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.errors import Error, InvalidValueError
from ..ops.provider import whole_when_traced
from ..ops.serving import DECODE, PREFILL, serve
from ._engines import activation_of, ragged, renamed

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]

_NAMES = {"cache_indices": "conv_state_indices", "num_accepted_tokens": "num_accept_tokens"}


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: Sequence[int] | None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int | None = -1,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    output_split_size: int | None = 0,
    **kwargs: Any,
) -> Tensor:
    """Prefill x (D, total). With `output_split_size` S, the result is (D / S, total, S).

    `seq_lens_cpu` and `block_table` only plan SGLang's launch, and are not needed.
    """
    tokens = ragged(x, query_start_loc)
    size = 0 if output_split_size is None else output_split_size
    size = whole_when_traced("output_split_size", size, 0)
    if size < 0 or (size and x.shape[0] % size):
        raise InvalidValueError(
            f"output_split_size is {size}; expected 0, or a divisor of x's {x.shape[0]} channels."
        )
    y: Tensor = serve(
        tokens,
        conv_states,
        weight,
        bias,
        activation=activation_of(activation) if isinstance(activation, bool) else activation,
        query_start_loc=query_start_loc,
        cache_indices=cache_indices,
        has_initial_state=has_initial_state,
        pad_slot_id=-1 if pad_slot_id is None else pad_slot_id,
        start_empty=True,
        engine=PREFILL,
    )[0]
    return y.unflatten(0, (x.shape[0] // size, size)).mT.contiguous() if size else y


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int | None = -1,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Decode x (B, D) or (B, D, L), which may be a tree of drafts, into a new tensor.

    `cache_seqlens` is ignored, as it is in SGLang.
    """
    # SGLang looks at the rest of a tree, or of the windows, only beside its first tensor.
    if retrieve_next_token is None:
        retrieve_next_sibling = retrieve_parent_token = None
    if intermediate_conv_window is None:
        intermediate_state_indices = None
    try:
        y: Tensor = serve(
            x,
            conv_state,
            weight,
            bias,
            None,
            None,
            None,
            conv_state_indices,
            None,
            num_accept_tokens,
            None,
            None,
            None,
            None,
            retrieve_next_token,
            retrieve_next_sibling,
            retrieve_parent_token,
            intermediate_conv_window,
            intermediate_state_indices,
            activation_of(activation) if type(activation) is bool else activation,
            pad_slot_id=-1 if pad_slot_id is None else pad_slot_id,
            engine=DECODE,
        )
    except Error as error:
        raise renamed(error, _NAMES) from None
    return y

"""SGLang 1.0.1's two Triton convolution functions. States are left-aligned, as vLLM's are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import Error, InvalidValueError, UnsupportedError
from ..ops.serving import DECODE, PREFILL, serve
from ..ops.watchers import needs_gradient, whole_when_traced
from ._engines import activation_of, ragged, renamed

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]

# SGLang asks for three. With many more, one launch and a copy take less time.
_MOST_PARTS = 8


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
    options = {
        "activation": activation_of(activation) if isinstance(activation, bool) else activation,
        "query_start_loc": query_start_loc,
        "cache_indices": cache_indices,
        "has_initial_state": has_initial_state,
        "pad_slot_id": -1 if pad_slot_id is None else pad_slot_id,
        "start_empty": True,
        "keep_skipped": False,
        "engine": PREFILL,
    }
    if size and _can_be_cut(x, size, weight, bias, conv_states):
        parts = x.new_empty(x.shape[0] // size, x.shape[1], size)
        for number, part in enumerate(parts):
            own = slice(number * size, (number + 1) * size)
            own_bias = None if bias is None else bias[own]
            serve(
                tokens[:, own], conv_states[:, own], weight[own], own_bias, part.T[None], **options
            )
        return parts
    y: Tensor = serve(tokens, conv_states, weight, bias, **options)[0]
    return y.unflatten(0, (x.shape[0] // size, size)).mT.contiguous() if size else y


def _can_be_cut(x: Tensor, size: int, weight: Any, bias: Any, conv_states: Any) -> bool:
    """Whether each part can be a call of its own, which writes straight into the result.

    Tensors that do not fit go to the whole call, whose errors have their real shapes.
    """
    tensors = [x, weight, conv_states] + ([] if bias is None else [bias])
    if torch.compiler.is_compiling() or not all(isinstance(t, Tensor) for t in tensors):
        return False
    channels = x.shape[:1]
    fit = weight.shape[:1] == conv_states.shape[1:2] == channels
    fit &= bias is None or bias.shape == channels
    return fit and 0 < x.shape[0] <= _MOST_PARTS * size and not needs_gradient(*tensors)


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

    `metadata` is not needed, and arguments are always validated.
    """
    if cache_seqlens is not None:
        raise UnsupportedError(
            "cache_seqlens is given, but SGLang's states are no circular buffers; expected None."
        )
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
            enable_pdl=True,
            engine=DECODE,
        )
    except Error as error:
        raise renamed(error, num_accepted_tokens="num_accept_tokens") from None
    return y

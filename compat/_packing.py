"""The keywords that a transformers model hands down to its convolution, some of which pack."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from ..ops.internals import assert_at_run_time
from ..ops.watchers import require_tensors

# These all say where the sequences in a row start. The first that is given is used.
_PACKING = ("seq_idx", "cu_seqlens", "cu_seq_lens_q", "position_ids")
_NOT_FOR_THE_CONVOLUTION = frozenset(
    {
        # For attention.
        *("attention_mask", "cu_seq_lens_k", "max_length_q", "max_length_k", "is_causal"),
        *("position_embeddings", "cache_position", "past_key_values", "cache_params"),
        # For the embeddings and the loss.
        *("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "logits_to_keep"),
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch"),
        # For what the model returns.
        *("use_cache", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
    }
)
# A model's scan, by the name of its function, and the one keyword that keeps its sequences apart.
_SCANS = {
    "mamba_selective_scan": None,
    "mamba2_chunk_scan": "seq_idx",
    "torch_chunk_gated_delta_rule": "cu_seq_lens_q",
    "chunk_kimi_delta_attention": "cu_seqlens",
}


def packing(keywords: Mapping[str, Any]) -> str | None:
    """The keyword that says how the rows are packed, if there is one."""
    for name, value in keywords.items():
        if value is not None and name not in _NOT_FOR_THE_CONVOLUTION and name not in _PACKING:
            raise InvalidTypeError(
                f"A patched layer's convolution got the keyword {name}, whose meaning convsmith "
                f"does not know; expected none but {', '.join(_PACKING)}, and transformers' own "
                "for other layers."
            )
    for name in _PACKING:
        if keywords.get(name) is not None:
            require_tensors({name: keywords[name]})
            return name
    return None


def _require_apart_in_scan(module: str, name: str, keywords: Mapping[str, Any]) -> None:
    """A convolution that keeps sequences apart is no use before a scan that mixes them."""
    for scan, needed in _SCANS.items():
        if hasattr(sys.modules[module], scan) and (not needed or keywords.get(needed) is None):
            raise UnsupportedError(
                f"{name} packs sequences, which this model's {scan} would not keep apart; expected "
                f"{f'{needed} too' if needed else 'one sequence in each row'}."
            )


def _from_offsets(name: str, offsets: Tensor, x: Tensor, most_history: int) -> Tensor:
    """The offsets count through all rows."""
    batch, _, length = x.shape
    offsets = offsets.to(x.device, torch.int64)
    tokens_per_row = offsets[-1] // batch
    history = length - tokens_per_row
    covers = (offsets[0] == 0) & (offsets[-1] % batch == 0)
    covers = covers & (history >= 0) & (history <= most_history)
    if not x.is_cpu or torch.compiler.is_compiling():
        assert_at_run_time(covers)
    elif not covers:
        raise InvalidValueError(
            f"{name} runs from {offsets[0]} to {offsets[-1]}; expected 0 to the number of tokens, "
            f"which is at most {batch * length}."
        )
    within_row = (torch.arange(length, device=x.device) - history).clamp(min=0)
    positions = within_row + torch.arange(batch, device=x.device)[:, None] * tokens_per_row
    return torch.searchsorted(offsets, positions, right=True)


def sequence_ids(
    module: str, keywords: Mapping[str, Any], x: Tensor, most_history: int
) -> Tensor | None:
    """The `seq_idx` of x (B, D, L), in a layer of the transformers module that is named.

    The cache may have put columns of history in front of each row. They go with its first token.
    """
    if not (name := packing(keywords)):
        return None
    given: Tensor = keywords[name]
    if name == "position_ids":
        if given.shape[-1] == 1:
            return None
        starts = given.to(x.device) == 0
        # A multimodal model has several positions for each token.
        ids = (starts.all(0) if given.ndim == 3 else starts).cumsum(-1).expand(x.shape[0], -1)
    elif name == "seq_idx":
        _require_apart_in_scan(module, name, keywords)
        ids = given
    else:
        if given.shape[0] > x.shape[0] + 1:
            _require_apart_in_scan(module, name, keywords)
        return _from_offsets(name, given, x, most_history)
    if (history := x.shape[-1] - ids.shape[-1]) > 0:
        return torch.cat([ids[:, :1].expand(-1, history), ids], dim=1)
    return ids

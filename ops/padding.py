"""Which tokens of a call are padding."""

from __future__ import annotations

import torch
from torch import Tensor

from .watchers import Tensors

# The arguments that say which tokens form a sequence.
SEQUENCES = ("seq_idx", "cu_seqlens", "lengths")


def unpadded(tokens: Tensor, tensors: Tensors) -> Tensor:
    """`tokens` (B, D, L), with zeros where the call of `tensors` has padding."""
    if "seq_idx" in tensors:
        return tokens.masked_fill(tensors["seq_idx"][:, None] < 0, 0)
    if "lengths" in tensors:
        ends = tensors["lengths"]
    elif "cu_seqlens" in tensors:
        ends = tensors["cu_seqlens"][-1:]
    else:
        return tokens
    positions = torch.arange(tokens.shape[2], device=tokens.device)
    return tokens.masked_fill(positions >= ends[:, None, None], 0)

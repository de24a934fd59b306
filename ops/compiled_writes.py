"""Which tensors a compiled step may write where they lie.

Inductor misplaces the write of a custom operator into a slice whose offset is symbolic or whose
base it does not know, and it can lose a copy that was taken between two such writes. So a step
works on a copy, which PyTorch's own `copy_` puts back. Only a pool is too large for that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from . import internals


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


# Inductor would remove a plain `clone`.
lasting_copy = torch.library.custom_op("convsmith::copy", _copy, mutates_args=())
lasting_copy.register_fake(_copy)


def _mark_if_placed(tensor: Tensor) -> Tensor:
    """The answer is the result's size, since Dynamo sees nothing else of a fake kernel's work."""
    offset = tensor.storage_offset()
    is_placed = type(offset) is int and (offset == 0 or internals.is_view(tensor))
    return torch.empty(int(is_placed), device="cpu")


_mark_op = torch.library.custom_op("convsmith::is_placed", _mark_if_placed, mutates_args=())
_mark_op.register_fake(_mark_if_placed)


def has_known_place(tensor: Tensor) -> bool:
    """Whether the compiler knows where in its buffer `tensor` lies."""
    mark = _mark_op if torch.compiler.is_dynamo_compiling() else _mark_if_placed
    return bool(mark(tensor).numel())

"""What the adapters share."""

from __future__ import annotations

from torch import Tensor

from ..core.errors import Error
from ..ops.watchers import require_tensors
from ..runtime.requests import Activation, shape_of


def activation_of(flag: bool) -> Activation:
    return "silu" if flag else None


def ragged(x: Tensor, query_start_loc: Tensor) -> Tensor:
    """A prefill's x, as the one row that the kernel takes."""
    require_tensors({"x": x, "query_start_loc": query_start_loc})
    shape_of("x", x, [2], "2 dimensions: (channels, tokens)")
    return x[None]


def renamed(error: Error, **names: str) -> Error:
    """`error`, with the names that an engine's update has for the kernel's arguments."""
    message = str(error)
    names |= {"conv_states": "conv_state", "cache_indices": "conv_state_indices"}
    for name, theirs in names.items():
        message = message.replace(name, theirs)
    return type(error)(message)

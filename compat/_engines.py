"""What the adapters share."""

from __future__ import annotations

from collections.abc import Mapping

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


def renamed(error: Error, names: Mapping[str, str]) -> Error:
    """`error`, with the engine's names for the kernel's arguments."""
    message = str(error)
    for name, theirs in {"conv_states": "conv_state", **names}.items():
        message = message.replace(name, theirs)
    return type(error)(message)

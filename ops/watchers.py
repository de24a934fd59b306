"""What PyTorch is doing around a call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidTypeError
from ..core.spec import whole
from ..runtime.arrays import Torch
from . import internals

# The tensors of a call that are given, or its results, by their names in the signature.
Tensors = dict[str, Tensor]
# Its other arguments. One that is left out has its default.
Options = Mapping[str, Any]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# While one of these is true, PyTorch has to see each call as an operator.
WATCHERS = (
    torch.compiler.is_dynamo_compiling,
    internals.dispatch_modes,
    internals.transforms_active,
    internals.jit_tracing,
    internals.forward_mode,
)
differentiating = internals.differentiating


def require_tensors(values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise InvalidTypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor.")
        if torch.compiler.is_dynamo_compiling():
            continue
        Torch.require_dense(name, value)
        # PyTorch's own operators crash on such a tensor.
        is_real = type(value) in PLAIN_TYPES and internals.has_storage(value)
        if is_real and not value.untyped_storage().nbytes():
            Torch.require_empty(name, value)


def _holds_its_values(tensor: Tensor) -> bool:
    """Whether they lie in its memory. Where they do not, PyTorch's dispatcher makes a copy."""
    if type(tensor) not in PLAIN_TYPES or tensor.is_meta or tensor.is_neg():
        return False
    is_wrapper = internals.is_batched(tensor) or internals.is_wrapped(tensor)
    return not (is_wrapper or internals.is_zero(tensor))


def eager(*tensors: Tensor) -> bool:
    """Whether nothing is watching the call, so that it may skip PyTorch's dispatcher."""
    return not any(watcher() for watcher in WATCHERS) and all(map(_holds_its_values, tensors))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def whole_when_traced(name: str, value: Any, low: int = 1) -> Any:
    """`whole`, but a symbolic integer stays one."""
    if torch.compiler.is_dynamo_compiling() and type(value) is int:
        return value
    traced = isinstance(value, Tensor) and internals.jit_tracing()
    return value if traced or isinstance(value, torch.SymInt) else whole(name, value, low)

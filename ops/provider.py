"""What PyTorch is doing around a call. Installed drop-ins import three names from here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidTypeError
from ..core.spec import whole
from ..runtime.arrays import Torch
from ..runtime.kernels import Kernels
from ..runtime.sources import ENVIRONMENT
from . import internals

# The tensors of a call that are given, or its results, by their names in the signature.
Tensors = dict[str, Tensor]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# While one of these is true, PyTorch has to see each call as an operator.
WATCHERS = (
    torch.compiler.is_dynamo_compiling,
    internals.dispatch_modes,
    internals.transforms_active,
    internals.jit_tracing,
    internals.forward_mode,
    internals.profiling,
)

kernels = Kernels(ENVIRONMENT)


def require_tensors(required: dict[str, object], **optional: object) -> None:
    for name, value in (required | optional).items():
        if value is None and name not in required:
            continue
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
    if type(tensor) not in PLAIN_TYPES or internals.is_batched(tensor):
        return False
    return not (tensor.is_meta or tensor.is_neg() or internals.is_zero(tensor))


def eager(*tensors: Tensor | None) -> bool:
    """Whether nothing is watching the call, so that it may skip PyTorch's dispatcher."""
    if any(watcher() for watcher in WATCHERS):
        return False
    return all(tensor is None or _holds_its_values(tensor) for tensor in tensors)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def differentiating() -> bool:
    """Whether forward mode or `torch.func` is taking a derivative."""
    return internals.forward_mode() or (
        internals.transforms_active() and internals.transform_takes_gradients()
    )


def whole_when_traced(name: str, value: Any, low: int = 1) -> Any:
    """`whole`, but a symbolic integer stays one. The operator checks its value when it runs."""
    if torch.compiler.is_dynamo_compiling() and type(value) is int:
        return value
    traced = isinstance(value, Tensor) and internals.jit_tracing()
    return value if traced or isinstance(value, torch.SymInt) else whole(name, value, low)

"""For results that have no gradient: autograd gets an error from them, and never a wrong number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError, UnsupportedError
from .provider import needs_gradient


def _refuse(gradient: Tensor) -> Tensor:
    raise UnsupportedError(
        "A gradient reached one of convsmith's engine adapters, which have none. Train with "
        "causal_conv1d_fn, or call the adapter under torch.no_grad()."
    )


def _copy(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    return value.clone()


# An operator, because torch.compile traces a backward pass that may never be run.
_refuse_op = torch.library.custom_op("convsmith::refuse_gradient", _refuse, mutates_args=())
_refuse_op.register_fake(lambda gradient: gradient.new_empty(()))
_mark_op = torch.library.custom_op("convsmith::without_gradient", _copy, mutates_args=())
_mark_op.register_fake(_copy)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.sources = [(source.shape, source.dtype) for source in inputs[1]]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    refused = _refuse_op(gradient)
    return None, [refused.to(dtype).expand(shape) for shape, dtype in ctx.sources]


_mark_op.register_autograd(_differentiate, setup_context=_remember)


def marked(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """`value`, which was computed from `sources` behind autograd's back."""
    result: Tensor = _mark_op(value.detach(), sources) if sources else value
    return result


def require_writable(name: str, tensor: Tensor) -> None:
    if tensor.is_leaf and needs_gradient(tensor):
        raise InvalidValueError(
            f"{name} is a leaf that requires a gradient; expected a tensor that may be written "
            "in place."
        )

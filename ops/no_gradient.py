"""For results that have no gradient: autograd gets an error from them, and never a wrong number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError, UnsupportedError
from .watchers import needs_gradient


def _refuse(gradient: Tensor) -> Tensor:
    """A compiled backward pass gives zeros to a result that the loss does not use."""
    if gradient.any():
        raise UnsupportedError(
            "A gradient reached a decode step or an engine's adapter, which have none. Train with "
            "causal_conv1d_fn and initial_states, or make the step under torch.no_grad()."
        )
    return gradient.new_zeros(())


class Refusing(torch.autograd.Function):
    """Gives what `compute()` does, which follows from `sources`. It keeps none of them."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *sources: Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        for gradient in gradients:
            _refuse(gradient)
        return (None,) * len(ctx.needs_input_grad)


def _copy(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    return value.clone()


# An operator, because torch.compile traces a backward pass that may never be run.
_refuse_op = torch.library.custom_op("convsmith::refuse_gradient", _refuse, mutates_args=())
_refuse_op.register_fake(lambda gradient: gradient.new_empty(()))
_mark_op = torch.library.custom_op("convsmith::without_gradient", _copy, mutates_args=())
_mark_op.register_fake(_copy)
_mark_op.register_vmap(lambda info, dims, value, sources: (_mark_op(value, sources), dims[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.sources = [(source.shape, source.dtype) for source in inputs[1]]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    refused = _refuse_op(gradient)
    return None, [refused.to(dtype).expand(shape) for shape, dtype in ctx.sources]


_mark_op.register_autograd(_differentiate, setup_context=_remember)


def marked(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """`value`, which was computed from `sources` behind autograd's back."""
    result: Tensor = _mark_op(value.detach(), sources)
    return result


def require_writable(name: str, tensor: Tensor) -> None:
    if tensor.is_leaf and needs_gradient(tensor):
        raise InvalidValueError(
            f"{name} is a leaf that requires a gradient; expected a tensor that may be written "
            "in place."
        )

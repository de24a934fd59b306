"""What the functions that write a state in place share.

They have no derivative: autograd gets an error from their results, and never a wrong number.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.errors import InvalidValueError, UnsupportedError
from . import internals, onnx
from .functions import Function, Operator, require_writable
from .watchers import PLAIN_TYPES, Options, Tensors, differentiating, eager, needs_gradient

# Inductor would remove a plain `clone`.
_lasting_copy = torch.library.custom_op(
    "convsmith::copy",
    lambda tensor: tensor.clone(),
    mutates_args=(),
    schema="(Tensor tensor) -> Tensor",
)
_lasting_copy.register_fake(Tensor.clone)


def _refuse(gradient: Tensor) -> Tensor:
    """A compiled backward pass gives zeros to a result that the loss does not use."""
    if gradient.any():
        raise UnsupportedError(
            "A gradient reached a decode step or an engine's adapter, which have none. Train with "
            "causal_conv1d_fn and initial_states, or make the step under torch.no_grad()."
        )
    return gradient.new_zeros(())


class _Refusing(torch.autograd.Function):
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


def _marked(value: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """`value`, which was computed from `sources` behind autograd's back."""
    result: Tensor = _mark_op(value.detach(), sources)
    return result


def _refuse_derivatives(tensors: Collection[Tensor]) -> None:
    """A transform would take the results for constants."""
    if differentiating() and (
        (internals.transforms_active() and needs_gradient(*tensors))
        or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    ):
        raise UnsupportedError(
            "A decode step or an engine's adapter has no derivative; expected tensors that forward "
            "mode and torch.func are not following. Use causal_conv1d_fn with initial_states."
        )


class Step(Function):
    """Called as a function, it gives the new value of each written tensor as one more result."""

    differentiable = False
    operator_in_place: ClassVar[Operator]

    def _with_gradient(self, **arguments: Any) -> Any:
        """A decode loop with no `no_grad` comes this way at each step."""
        tensors, sources = self.operation.tensors, []
        for name, value in arguments.items():
            if isinstance(value, Tensor) and value.requires_grad:
                if tensors[name].written:
                    return self._watched(**arguments)
                sources.append(value)
        if arguments["out"] is not None:
            return self._watched(**arguments)
        return _Refusing.apply(functools.partial(self.entry, **arguments), *sources)  # type: ignore[no-untyped-call]

    def run(self, tensors: Tensors, options: Options) -> Tensors:
        _refuse_derivatives(tensors.values())
        if onnx.exporting():
            return self.in_onnx(tensors, options)
        sources = [tensor for tensor in tensors.values() if needs_gradient(tensor)]
        if not sources:
            return self.write(tensors, options)
        # A pool that autograd does not follow stays that way, or it would keep every step's graph.
        written = self.operation.written(tensors)
        followed = [
            n for n in written if tensors[n].requires_grad or self.operation.tensors[n].is_like_x
        ]
        for name in followed:
            require_writable("x" if tensors[name] is tensors["x"] else name, tensors[name])
        for name in followed:
            tensors[name].copy_(_marked(tensors[name], sources))
        with torch.no_grad():
            results = self.write(tensors, options)
        return {name: _marked(result, sources) for name, result in results.items()}

    def write(self, tensors: Tensors, options: Options) -> Tensors:
        """Behind autograd's back. Gives the results that have no place among `tensors`."""
        if eager(*tensors.values()):
            return super().compute(tensors, options)
        written = self.operation.written(tensors)
        if internals.transforms_active() and internals.transform_hides_memory():
            results = self(tensors, options)
            copies = {name: results.pop(name) for name in written}
        else:
            traced = (name for name in written if type(tensors[name]) not in PLAIN_TYPES)
            unplaced = (name for name in traced if not internals.has_known_place(tensors[name]))
            copies = {name: _lasting_copy(tensors[name]) for name in unplaced}
            results = self.empty_results(tensors, options)
            keeps = {"keep_skipped": False} if results else {}
            self.operator_in_place(self, tensors | copies | results, {**options, **keeps})
        for name, copy in copies.items():
            tensors[name].copy_(copy)
        return results

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        copies = {name: tensors[name].clone() for name in self.operation.written(tensors)}
        return super().compute(tensors | copies, options) | copies

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        for name in self.operation.written(tensors):
            if name not in names:
                raise InvalidValueError(
                    f"{name} is not mapped by vmap, and {next(iter(names))} is; expected one for "
                    "each index, since it is written."
                )
        return super().mapped(tensors, options, names, size)

"""An operation as PyTorch wants it. From `Function.entry`, a call takes one of three ways:

    plain tensors           straight to the launch
    ... with a gradient     `_with_gradient`, `_Eager`, `kernel`
    PyTorch is watching     `_watched`, `run`, `__call__`, the operator, `kernel`

The runtime's `Operation` says what a call takes and makes. A subclass adds its derivatives.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from ..runtime import plans
from ..runtime.arrays import Torch
from ..runtime.calls import Generated
from ..runtime.plans import LIKE_X, Operation, Returned
from ..runtime.requests import Call
from ..runtime.sources import ENVIRONMENT
from . import checks, internals, onnx
from .direct import kernel_entry, public_entry
from .watchers import PLAIN_TYPES, Options, Tensors, eager, needs_gradient, require_tensors

if TYPE_CHECKING:
    from typing_extensions import Self


def _arranged(returned: Returned, tensors: Tensors) -> Any:
    if isinstance(returned, str):
        return tensors.get(returned)
    return tuple(_arranged(each, tensors) for each in returned)


def require_writable(name: str, tensor: Tensor) -> None:
    if tensor.is_leaf and needs_gradient(tensor):
        raise InvalidValueError(
            f"{name} is a leaf that requires a gradient; expected a tensor that may be written "
            "in place."
        )


class Operator(Protocol):
    def __call__(self, function: Function, tensors: Tensors, options: Options) -> Tensors: ...


class Function:
    """Tensors and options in, new tensors out, all by their names in the signature."""

    name: ClassVar[str]
    differentiable: ClassVar[bool] = True
    # Calls `torch.ops.convsmith.run_<name>`. `operators.register` sets it.
    operator: ClassVar[Operator]

    def __init__(self, formula: str | None) -> None:
        self.formula = formula
        self.operation = self.describe()

    @classmethod
    @functools.cache
    def of(cls, formula: str | None, /) -> Self:
        return cls(formula)

    def describe(self) -> Operation:
        return plans.operation(self.name, self.formula)

    @functools.cached_property
    def entry(self) -> Generated:
        """A user's call. It takes the signature's tensors, then the options."""
        watched = internals.whole_in_graph(self._watched)
        return public_entry(self.operation, watched, self._with_gradient)

    @functools.cached_property
    def kernel(self) -> Generated:
        return kernel_entry(self.operation)

    @functools.cached_property
    def kernel_for_training(self) -> Generated:
        return kernel_entry(self.operation, ENVIRONMENT.provide_for_training)

    def _with_gradient(self, **arguments: Any) -> Any:
        operation = self.operation
        tensors = {n: t for n in operation.tensors if (t := arguments.pop(n)) is not None}
        if operation.written(tensors):
            return self._watched(**tensors, **arguments)
        results = Application(self, tensors, arguments).through(_Eager.apply, tensors)
        return _arranged(operation.returns(arguments), results)

    def _watched(self, **arguments: Any) -> Any:
        operation, tensors = self.operation, {}
        for name, argument in operation.tensors.items():
            if arguments.get(name) is not None or operation.requires(argument):
                require_tensors({argument.shown_as: arguments.get(name)})
                tensors[name] = arguments[name]
                if argument.written and tensors[name].is_neg():
                    raise InvalidTypeError(
                        f"{argument.shown_as} is lazily negated; expected a tensor that can be "
                        "written."
                    )
        options = operation.parsed(arguments)
        if any(type(t) not in PLAIN_TYPES and hasattr(t, "device_mesh") for t in tensors.values()):
            # It takes a second to import, which only those who have DTensors have paid.
            from .sharding import on_shards

            checks.check_facts(operation, tensors, options)
            results = on_shards(operation, tensors, options, self._checked)
        else:
            results = self._checked(tensors, options)
        return _arranged(operation.returns(options), tensors | results)

    def _checked(self, tensors: Tensors, options: Options) -> Tensors:
        """A kernel that gets the caller's own tensors checks them itself."""
        is_copied = self.differentiable and self.operation.written(tensors)
        if is_copied or not eager(*tensors.values()):
            checks.check(self.operation, tensors, options)
        return self.run(tensors, options)

    def run(self, tensors: Tensors, options: Options) -> Tensors:
        """Autograd follows the results, so one with a given place is made anew, and copied."""
        targets = {name: tensors[name] for name in self.operation.written(tensors)}
        for name, target in targets.items():
            require_writable(name, target)
        inputs = {name: tensor for name, tensor in tensors.items() if name not in targets}
        results = self.in_onnx(inputs, options) if onnx.exporting() else self(inputs, options)
        for name, target in targets.items():
            if target.shape != (shape := results[name].shape):
                raise InvalidValueError(
                    f"{name} has shape {tuple(target.shape)}; expected {tuple(shape)}."
                )
            results[name] = (
                onnx.write(name, target, results[name])
                if onnx.exporting()
                else target.copy_(results[name])
            )
        return results

    def __call__(self, tensors: Tensors, options: Options) -> Tensors:
        """It writes none of `tensors`."""
        if eager(*tensors.values()):
            if self.differentiable and needs_gradient(*tensors.values()):
                return Application(self, tensors, options).through(_Eager.apply, tensors)
            return self.compute(tensors, options)
        if self.differentiable and internals.differentiating():
            return Application(self, tensors, options).through(_Transformed.apply, tensors)
        return self.operator(self, tensors, options)

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        results: Tensors = self.kernel(**tensors, **options)
        return results

    def described(self, tensors: Tensors, options: Options) -> Call:
        """Its sizes stay symbolic."""
        facts = {name: Torch.plain_facts(tensor) for name, tensor in tensors.items()}
        return Call(facts, self.operation.parsed(options))

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        """With the shapes, strides and dtypes that `kernel` gives."""
        first = next(iter(tensors.values()))
        results = self.operation.results(self.described(tensors, options))
        return {
            name: torch.empty_like(first) if new is LIKE_X else Torch.empty(first, new)
            for name, new in results.items()
            if name not in tensors
        }

    def in_onnx(self, tensors: Tensors, options: Options) -> Tensors:
        raise UnsupportedError(
            f"convsmith's {self.name} does not export to ONNX; expected causal_conv1d_fn, "
            "causal_conv1d_update, a formula or conv."
        )

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        """Of at least the inputs `wanted`. `incoming` has those of the results that have one."""
        raise NotImplementedError

    def tangents(self, tensors: Tensors, options: Options, moves: Tensors) -> Tensors:
        """Of every result. `moves` has those of the inputs that have one."""
        raise NotImplementedError

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        """The rule for `vmap`. The inputs `names`, and all results, have one more axis in front.

        This one makes a call for each index, which serves where nothing better does.
        """

        def call_at(index: int) -> Tensors:
            # With no index to take, a sum gives zeros that show what shapes the results have.
            picked = {
                name: tensors[name][index] if size else tensors[name].sum(0).to(tensors[name].dtype)
                for name in names
            }
            return self(tensors | picked, options)

        each = [call_at(index) for index in range(max(size, 1))]
        return {name: torch.stack([results[name] for results in each])[:size] for name in each[0]}


def given(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


class Application:
    """One call of a function, but for its tensors, which autograd passes around in a row."""

    def __init__(self, function: Function, tensors: Tensors, options: Options) -> None:
        self.function, self.options = function, options
        self.inputs = [*tensors]
        self.results: list[str] = []

    def through(self, apply: Callable[..., Any], tensors: Tensors) -> Tensors:
        values = apply(self, *tensors.values())
        return dict(zip(self.results, values, strict=True))

    def named(self, inputs: Sequence[Tensor]) -> Tensors:
        return dict(zip(self.inputs, inputs, strict=True))

    def in_a_row(self, results: Tensors) -> tuple[Tensor, ...]:
        self.results = self.results or [*results]
        return tuple(map(results.__getitem__, self.results))

    def save(self, ctx: Any, inputs: Sequence[Tensor]) -> None:
        ctx.application = self
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)

    def gradients(self, ctx: Any, incoming: Tensors, wanted: Collection[str]) -> Tensors:
        tensors = self.named(ctx.saved_tensors)
        return self.function.gradients(tensors, self.options, incoming, wanted) if incoming else {}

    def mapped(self, size: int, dims: Mapping[str, int], tensors: Tensors) -> Tensors:
        moved = {name: tensors[name].movedim(dim, 0) for name, dim in dims.items()}
        return self.function.mapped(tensors | moved, self.options, list(moved), size)


def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    """For both autograd functions, whose first input is the application."""
    call = ctx.application
    wanted = [*itertools.compress(call.inputs, ctx.needs_input_grad[1:])]
    found = call.gradients(ctx, given(call.results, incoming), wanted)
    return None, *map(found.get, call.inputs)


class _Eager(torch.autograd.Function):
    """For autograd alone. It skips the dispatcher, and the slow start of `_Transformed`."""

    @staticmethod
    def forward(ctx: Any, call: Application, *inputs: Tensor) -> tuple[Tensor, ...]:
        call.save(ctx, inputs)
        results = call.function.kernel_for_training(**call.named(inputs), **call.options)
        return call.in_a_row(results)

    backward = staticmethod(_backward)


class _Transformed(torch.autograd.Function):
    """For forward mode and `torch.func`, which an operator's own rules do not reach."""

    @staticmethod
    def forward(call: Application, *inputs: Tensor) -> tuple[Tensor, ...]:
        function = call.function
        return call.in_a_row(function.operator(function, call.named(inputs), call.options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        call, *tensors = inputs
        call.save(ctx, tensors)
        ctx.save_for_forward(*tensors)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *moves: Tensor | None) -> tuple[Tensor, ...]:
        call: Application = ctx.application
        # PyTorch turns forward mode off in here, so an outer `jacfwd` would see a constant.
        with internals.with_tangents(True):
            tensors = call.named([forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors])
            tangents = call.function.tangents(tensors, call.options, given(call.inputs, moves))
        return call.in_a_row(tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, call: Application, *inputs: Tensor) -> tuple[Any, Any]:
        results = call.mapped(info.batch_size, given(call.inputs, dims[1:]), call.named(inputs))
        return call.in_a_row(results), (0,) * len(results)

"""A kernel as PyTorch wants it: an operator with shapes, derivatives, batching and a FLOP count.

A `Function` says each of those once, over tensors by name. This module hands them to the
dispatcher, to autograd and to `torch.func`, so that every path ends in the same kernel.
"""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import flop_counter

from ..core.errors import UnsupportedError
from ..runtime import plans
from ..runtime.calls import Generated
from . import internals
from .direct import kernel_entry
from .provider import Tensors, differentiating, eager, needs_gradient

# A frozen dataclass with the arguments that are not tensors.
Options = TypeVar("Options")
# In a schema, the one list of tensors. They are called operand0, operand1 and so on.
_OPERANDS = "operands"


@functools.cache
def kernel(op: str, formula: str | None = None) -> Generated:
    """Takes the arguments of the operation's signature, by name."""
    return kernel_entry(plans.operation(op, formula))


def optional_tensors(names: Iterable[str]) -> str:
    """Parameters for a schema."""
    return ", ".join(f"Tensor? {name}" for name in names)


def tensor_tuple(count: int) -> str:
    """Results for a schema."""
    return f"({', '.join(['Tensor'] * count)})"


class Function(ABC, Generic[Options]):
    """Tensors and options in, new tensors out."""

    # Whether it has `gradients` and `tangents`. If not, its inputs come detached.
    differentiable = True

    @abstractmethod
    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        """Which of this function's operators stands for the call in a graph."""

    @abstractmethod
    def result_names(self, tensors: Tensors, options: Options) -> list[str]: ...

    @abstractmethod
    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        """Run the kernel."""

    @abstractmethod
    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        """With the shapes, strides and dtypes that `compute` gives."""

    @abstractmethod
    def flops(self, tensors: Tensors, options: Options) -> int:
        """Two for each multiply-add of the convolution, as PyTorch counts its own."""

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        """Of at least the inputs `wanted`. `incoming` has those of the results that have one."""
        raise NotImplementedError

    def tangents(self, tensors: Tensors, options: Options, steps: Tensors) -> Tensors:
        """Of every result. `steps` has those of the inputs that have one."""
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

    def __call__(self, tensors: Tensors, options: Options) -> Tensors:
        inputs = list(tensors.values())
        if eager(*inputs):
            if not (self.differentiable and needs_gradient(*inputs)):
                return self.compute(tensors, options)
            apply: Any = _Eager.apply
        elif not (self.differentiable and differentiating()):
            return self.operator(tensors, options)(tensors, options)
        elif torch.compiler.is_dynamo_compiling():
            # Dynamo would trace `forward` alone, and leave the rules behind.
            apply = torch.compiler.disable(_Transformed.apply)
        else:
            apply = _Transformed.apply
        results = apply(_Application(self, options, list(tensors)), *inputs)
        return dict(zip(self.result_names(tensors, options), results, strict=True))


class _Application(Generic[Options]):
    """One call of a function, but for its tensors, which PyTorch passes around in a row."""

    def __init__(self, function: Function[Options], options: Options, names: Sequence[str]) -> None:
        self.function, self.options, self.names = function, options, names

    def named(self, inputs: Sequence[Tensor]) -> Tensors:
        return dict(zip(self.names, inputs, strict=True))

    def in_order(self, tensors: Tensors, results: Tensors) -> tuple[Tensor, ...]:
        return tuple(results[name] for name in self.function.result_names(tensors, self.options))

    def save(self, ctx: Any, inputs: Sequence[Tensor]) -> None:
        ctx.application = self
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)

    def mapped(self, size: int, dims: Sequence[int | None], inputs: Sequence[Tensor]) -> Tensors:
        tensors = self.named(inputs)
        moved = {
            name: tensors[name].movedim(dim, 0)
            for name, dim in zip(self.names, dims, strict=True)
            if dim is not None
        }
        return self.function.mapped(tensors | moved, self.options, list(moved), size)


def _given(names: Sequence[str], values: Sequence[Tensor | None]) -> Tensors:
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}


def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    """For both autograd functions, whose first input is the application."""
    call = ctx.application
    tensors = call.named(ctx.saved_tensors)
    given = _given(call.function.result_names(tensors, call.options), incoming)
    needs = zip(call.names, ctx.needs_input_grad[1:], strict=True)
    wanted = [name for name, needed in needs if needed]
    found = call.function.gradients(tensors, call.options, given, wanted)
    return None, *(found.get(name) for name in call.names)


class _Eager(torch.autograd.Function):
    """For autograd alone. It skips the dispatcher, and the slow start of `_Transformed`."""

    @staticmethod
    def forward(ctx: Any, call: _Application[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        call.save(ctx, inputs)
        tensors = call.named(inputs)
        return call.in_order(tensors, call.function.compute(tensors, call.options))

    backward = staticmethod(_backward)


class _Transformed(torch.autograd.Function):
    """For forward mode and `torch.func`, which an operator's own rules do not reach."""

    @staticmethod
    def forward(call: _Application[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = call.named(inputs)
        operator = call.function.operator(tensors, call.options)
        return call.in_order(tensors, operator(tensors, call.options))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        call, *tensors = inputs
        call.save(ctx, tensors)
        ctx.save_for_forward(*tensors)

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: None, *steps: Tensor | None) -> tuple[Tensor, ...]:
        call = ctx.application
        # PyTorch turns forward mode off in here, so an outer `jacfwd` would see a constant.
        with internals.with_tangents(True):
            tensors = call.named([forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors])
            found = call.function.tangents(tensors, call.options, _given(call.names, steps))
        results: tuple[Tensor, ...] = call.in_order(tensors, found)
        return results

    @staticmethod
    def vmap(info: Any, dims: Any, call: _Application[Any], *inputs: Tensor) -> tuple[Any, Any]:
        results = call.mapped(info.batch_size, dims[1:], inputs)
        return call.in_order(call.named(inputs), results), (0,) * len(results)


class Operator(Generic[Options]):
    """`torch.ops.convsmith.<name>`. Exported and compiled programs hold its schema, so that never
    changes once it is released.

    A parameter of `schema` is a tensor by its name in the signature, or a field of the options.
    `results` names the returned tensors; one that a call does not have is empty. Without
    `results`, it returns a list of those that the call has.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        results: Sequence[str] | None,
        function: Function[Options],
        options_type: type[Options],
    ) -> None:
        self.name, self.results = name, results
        self.function, self.options_type = function, options_type
        parameters = schema.partition(" -> ")[0][1:-1].split(", ")
        self.names = [text.split()[-1].partition("=")[0] for text in parameters]
        self.tensor_names = [
            name for name, text in zip(self.names, parameters, strict=True) if "Tensor" in text
        ]
        self.op = torch.library.custom_op(
            f"convsmith::{name}",
            self._compute,
            mutates_args=re.findall(r"!\)\?? (\w+)", schema),
            schema=schema,
        )
        self.op.register_fake(self._fake)
        if "!" not in schema:
            self.op.register_vmap(self._vmap)
        if function.differentiable:
            self.op.register_autograd(self._backward, setup_context=self._save)
        packet = getattr(torch.ops.convsmith, name)
        flop_counter.register_flop_formula(packet, get_raw=True)(self._flops)
        for table in internals.running_flop_tables():
            table[packet] = flop_counter.flop_registry[packet]

    def __call__(self, tensors: Tensors, options: Options) -> Tensors:
        values = self._tensors_in_order(tensors, list(tensors))
        for position, name in enumerate(self.names):
            if name not in self.tensor_names:
                values[position] = getattr(options, name)
        return self._results_by_name(self.op(*values), tensors, options)

    def _tensors_in_order(self, values: Mapping[str, Tensor], inputs: Sequence[str]) -> list[Any]:
        """An entry for each parameter: what `values` has for that input, or None."""
        operands = [values.get(name) for name in inputs if name.startswith("operand")]
        return [operands if name == _OPERANDS else values.get(name) for name in self.names]

    def _tensors_by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        """The entries of `values` for the tensor parameters, without those that are None."""
        found: dict[str, Any] = {}
        # PyTorch leaves out a last argument that has its default.
        for name, value in zip(self.names, values, strict=False):
            if name == _OPERANDS:
                found |= {f"operand{number}": each for number, each in enumerate(value or ())}
            elif name in self.tensor_names:
                found[name] = value
        return {name: value for name, value in found.items() if value is not None}

    def _arguments(self, values: Sequence[Any]) -> tuple[Tensors, Options]:
        pairs = zip(self.names, values, strict=False)
        fields = {name: value for name, value in pairs if name not in self.tensor_names}
        return self._tensors_by_name(values), self.options_type(**fields)

    def _results_by_name(self, returned: Any, tensors: Tensors, options: Options) -> Tensors:
        present = self.function.result_names(tensors, options)
        values = returned if isinstance(returned, (list, tuple)) else [returned]
        pairs = zip(self.results or present, values, strict=True)
        return {name: value for name, value in pairs if name in present and value is not None}

    def _returned(self, results: Tensors, tensors: Tensors, options: Options) -> Any:
        if self.results is None:
            return [results[name] for name in self.function.result_names(tensors, options)]
        first = next(iter(tensors.values()))
        values = [results[name] if name in results else first.new_empty(0) for name in self.results]
        return tuple(values) if len(values) > 1 else values[0]

    def _compute(self, *values: Any) -> Any:
        if (
            internals.forward_mode()
            and internals.tangents_enabled()
            and self.function.differentiable
        ):
            # PyTorch would drop the tangents in silence.
            raise UnsupportedError(
                "Forward mode cannot pass through an exported or compiled convsmith operator; "
                "expected a call of the Python function."
            )
        tensors, options = self._arguments(values)
        return self._returned(self.function.compute(tensors, options), tensors, options)

    def _fake(self, *values: Any) -> Any:
        tensors, options = self._arguments(values)
        first = next(iter(tensors.values()))
        if not (first.is_meta or internals.is_fake(first)):
            # One meta tensor among real ones has brought the call here. The kernel refuses it.
            return self._compute(*values)
        return self._returned(self.function.empty_results(tensors, options), tensors, options)

    def _flops(self, *values: Any, out_val: object = None) -> int:
        return self.function.flops(*self._arguments(values))

    def _vmap(self, info: Any, dims: Sequence[Any], *values: Any) -> tuple[Any, Any]:
        tensors, options = self._arguments(values)
        dim_of = self._tensors_by_name(dims)
        call = _Application(self.function, options, list(tensors))
        results = call.mapped(info.batch_size, [*map(dim_of.get, tensors)], [*tensors.values()])
        returned = self._returned(results, tensors, options)
        if self.results is None:
            return returned, [0] * len(returned)
        result_dims = tuple(0 if name in results else None for name in self.results)
        return returned, result_dims if len(result_dims) > 1 else result_dims[0]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: object) -> None:
        tensors, options = self._arguments(inputs)
        _Application(self.function, options, list(tensors)).save(ctx, list(tensors.values()))

    def _backward(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        call = ctx.application
        tensors = call.named(ctx.saved_tensors)
        returned = incoming[0] if self.results is None else incoming
        given = self._results_by_name(returned, tensors, call.options)
        needs = self._tensors_by_name(ctx.needs_input_grad)
        wanted = [name for name, needed in needs.items() if needed]
        found = self.function.gradients(tensors, call.options, given, wanted)
        return tuple(self._tensors_in_order(found, call.names))

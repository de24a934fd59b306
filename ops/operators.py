"""`torch.ops.convsmith.run_*`: one operator for each operation, and for a step one more in place.

A schema is derived from the operation. Every parameter has a default, so an exported program still
loads when one is added. Operands have a parameter each: AOTInductor and batched gradients fail on
lists.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import flop_counter

from ..core.errors import UnsupportedError
from ..core.formula import OPERAND_NAMES
from ..core.spec import DENSE_OPS
from . import internals
from .functions import Application, Function, given
from .steps import Step
from .watchers import Options, Tensors

LIBRARY = torch.library.Library("convsmith", "FRAGMENT")
# It has as many operands and results as any formula can.
_WIDEST = "y = conv(x); " + ", ".join(f"y * {name}" for name in OPERAND_NAMES)
_TYPES = {bool: "bool", int: "int", str: "str?", list: "SymInt[]?"}
# A written parameter is not to be given another way too. So a state that is only read has a
# parameter of its own, and the inputs that are `out` itself are named.
_READ, _IN_OUT = "read_", "in_out"

_Kind = TypeVar("_Kind", bound=type[Function])


class _Operator:
    def __init__(self, kind: type[Function], in_place: bool) -> None:
        self.kind, self.in_place = kind, in_place
        plain = kind.of(None).operation
        self.tensors = (plain if kind.name in DENSE_OPS else kind.of(_WIDEST).operation).tensors
        self.results = [] if in_place else [n for n, each in self.tensors.items() if each.written]

        def declared(name: str) -> str:
            return f"Tensor({name}!)?" if in_place and self.tensors[name].written else "Tensor?"

        taken = [
            n for n, each in self.tensors.items() if issubclass(kind, Step) or not each.written
        ]
        # PyTorch passes on no last parameters that have their defaults, so the rare ones go last.
        parameters = {name: (declared(name), None) for name in taken if name in plain.tensors}
        parameters |= {name: (_TYPES[o.kind], o.default) for name, o in plain.options.items()}
        self.usual = len(parameters)
        if in_place:
            parameters |= {_READ + n: ("Tensor?", None) for n in taken if self.tensors[n].spared_by}
            parameters[_IN_OUT] = "str?", None
        parameters |= {name: (declared(name), None) for name in taken if name not in plain.tensors}
        parameters["formula"] = "str?", None
        self.defaults = {name: default for name, (_, default) in parameters.items()}
        self.names = [*parameters]
        listed = ", ".join(
            f"{kind} {name}={default}" for name, (kind, default) in parameters.items()
        )
        self._register(f"({listed}) -> ({', '.join(['Tensor'] * len(self.results))})")

    def _register(self, schema: str) -> None:
        name = f"run_{self.kind.name.replace('-', '_')}{'_in_place' if self.in_place else ''}"
        LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        LIBRARY.impl(name, self._compute, "CompositeExplicitAutograd")
        packet = getattr(torch.ops.convsmith, name)
        self.op = packet.default
        torch.library.register_fake(self.op, self._fake, lib=LIBRARY)
        if not self.in_place:
            torch.library.register_vmap(self.op, self._vmap, lib=LIBRARY)
        if self.kind.differentiable:
            torch.library.register_autograd(
                self.op, self._backward, setup_context=self._save, lib=LIBRARY
            )
        flop_counter.register_flop_formula(packet, get_raw=True)(self._flops)
        for table in internals.running_flop_tables():
            table[packet] = flop_counter.flop_registry[packet]

    def __call__(self, function: Function, tensors: Tensors, options: Options) -> Tensors:
        operation = function.operation
        call = function.described(tensors, options)
        values = self.defaults | operation.settled(call)
        values["formula"] = function.formula
        written, in_out = operation.written(tensors), []
        for name, tensor in tensors.items():
            if self.in_place and name not in written and tensor is tensors.get("out"):
                in_out.append(name)
            else:
                is_spared = self.in_place and self.tensors[name].written and name not in written
                values[_READ + name if is_spared else name] = tensor
        values[_IN_OUT] = " ".join(in_out) or None
        returned = self.op(*(values[name] for name in self.names))
        made = {*operation.results(call), *written}
        found = given(self.results, returned if isinstance(returned, tuple) else [returned])
        return {name: result for name, result in found.items() if name in made}

    def _in_a_row(self, results: dict[str, Any], absent: Callable[[], object]) -> Any:
        values = tuple(results[name] if name in results else absent() for name in self.results)
        return values if len(values) > 1 else values[0]

    def _returned(self, results: Tensors) -> Any:
        """A result that the call does not have is empty, since AOTInductor takes no None."""
        return self._in_a_row(results, functools.partial(next(iter(results.values())).new_empty, 0))

    def _unpacked(self, values: Sequence[Any]) -> tuple[Function, dict[str, Any]]:
        """The function, and the arguments of its kernel."""
        arguments = given(self.names, values)
        if len(values) > self.usual:
            arguments = {name.removeprefix(_READ): value for name, value in arguments.items()}
            arguments |= dict.fromkeys(arguments.pop(_IN_OUT, "").split(), arguments.get("out"))
        return self.kind.of(arguments.pop("formula", None)), arguments

    def _call(self, values: Sequence[Any]) -> tuple[Function, Tensors, Options]:
        function, arguments = self._unpacked(values)
        tensors = {name: arguments.pop(name) for name in self.tensors if name in arguments}
        return function, tensors, arguments

    def _compute(self, *values: Any) -> Any:
        if self.in_place:
            function, arguments = self._unpacked(values)
            function.kernel(**arguments)
            return None
        if internals.forward_mode() and internals.tangents_enabled() and self.kind.differentiable:
            # PyTorch would drop the tangents in silence.
            raise UnsupportedError(
                "Forward mode cannot pass through an exported or compiled convsmith operator; "
                "expected a call of the Python function."
            )
        function, tensors, options = self._call(values)
        return self._returned(function.compute(tensors, options))

    def _fake(self, *values: Any) -> Any:
        function, tensors, options = self._call(values)
        first = next(iter(tensors.values()))
        if not (first.is_meta or internals.is_fake(first)):
            # One meta tensor among real ones has brought the call here. The kernel refuses it.
            return self._compute(*values)
        if self.in_place:
            internals.keep_copies_of_what_it_writes(self.op)
            return None
        copies = {n: torch.empty_like(tensors[n]) for n in function.operation.written(tensors)}
        return self._returned(function.empty_results(tensors, options) | copies)

    def _flops(self, *values: Any, out_val: object = None) -> int:
        """Two for each multiply-add of the convolution, as PyTorch counts its own."""
        function, tensors, options = self._call(values)
        return 2 * function.operation.multiply_adds(function.described(tensors, options))

    def _vmap(self, info: Any, dims: Sequence[Any], *values: Any) -> tuple[Any, Any]:
        function, tensors, options = self._call(values)
        mapped = {name: dim for name, dim in given(self.names, dims).items() if name in tensors}
        results = Application(function, tensors, options).mapped(info.batch_size, mapped, tensors)
        return self._returned(results), self._in_a_row(dict.fromkeys(results, 0), lambda: None)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: object) -> None:
        function, tensors, options = self._call(inputs)
        ctx.made = function.operation.results(function.described(tensors, options))
        Application(function, tensors, options).save(ctx, [*tensors.values()])

    def _backward(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        call, needs = ctx.application, dict(zip(self.names, ctx.needs_input_grad, strict=False))
        wanted = [name for name in call.inputs if needs[name]]
        gradients = {n: g for n, g in given(self.results, incoming).items() if n in ctx.made}
        found = call.gradients(ctx, gradients, wanted)
        return tuple(found.get(name) if name in wanted else None for name in needs)


def register(kind: _Kind) -> _Kind:
    """A decorator that gives a kind of function its operators."""
    kind.operator = _Operator(kind, in_place=False)
    if issubclass(kind, Step):
        kind.operator_in_place = _Operator(kind, in_place=True)
    return kind

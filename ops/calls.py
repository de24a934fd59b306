"""A user's call, once it is known that PyTorch has to see it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import InvalidTypeError
from ..core.formula import RESULT_NAMES
from ..core.parser import parse
from ..runtime import plans
from .internals import constant_when_compiled
from .provider import Tensors, require_tensors


class Parameter(NamedTuple):
    """A tensor argument of the signature, in values that Dynamo takes for constants."""

    name: str
    label: str
    axes: tuple[str | int, ...]
    required: bool
    written: bool


def _rows(op: str, formula: str | None) -> tuple[tuple[Any, ...], ...]:
    operation = plans.operation(op, formula)
    return tuple(
        (each.name, each.shown_as, each.axes, operation.requires(each), each.written)
        for each in operation.tensors
    )


constant_when_compiled(_rows)


def _by_name(op: str, formula: str | None) -> dict[str, Parameter]:
    return {row[0]: Parameter(*row) for row in _rows(op, formula)}


_remembered = functools.cache(_by_name)


def _mixes_channels(formula: str | None) -> bool:
    return formula is not None and parse(formula).mixes_channels


constant_when_compiled(_mixes_channels)


def result_names_of(op: str, formula: str | None) -> list[str]:
    """Of a forward pass or a step."""
    return [name for name in parameters_of(op, formula) if name in RESULT_NAMES]


def parameters_of(op: str, formula: str | None) -> Mapping[str, Parameter]:
    # Dynamo warns of any cache that it meets.
    return (_by_name if torch.compiler.is_dynamo_compiling() else _remembered)(op, formula)


@dataclass(frozen=True)
class TorchCall:
    """`tensors` has those that are given, in the signature's order. `options` has the rest."""

    op: str
    tensors: Tensors
    options: Mapping[str, Any]

    @staticmethod
    def of(op: str, arguments: Mapping[str, Any]) -> TorchCall:
        """`arguments` are by their names in the signature."""
        parameters = parameters_of(op, arguments.get("fuse"))
        tensors = {}
        for name, parameter in parameters.items():
            value = arguments.get(name)
            if value is None and not parameter.required:
                continue
            require_tensors({parameter.label: value})
            # A trace has no lazy negation, and Dynamo cannot ask for it.
            if parameter.written and not torch.compiler.is_dynamo_compiling() and value.is_neg():  # type: ignore[union-attr]
                raise InvalidTypeError(
                    f"{parameter.label} is lazily negated; expected a tensor that can be written."
                )
            tensors[name] = arguments[name]
        options = {name: value for name, value in arguments.items() if name not in parameters}
        return TorchCall(op, tensors, options)

    @property
    def formula(self) -> str | None:
        return self.options.get("fuse")

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return parameters_of(self.op, self.formula)

    @property
    def mixes_channels(self) -> bool:
        return _mixes_channels(self.formula)


def as_returned(results: Tensors, op: str, formula: str | None) -> Tensor | tuple[Tensor, ...]:
    """A forward pass's or a step's results, as its caller gets them."""
    # Messages call the first of a tuple `out[0]`.
    if parameters_of(op, formula)["out"].label == "out":
        return results["out"]
    return tuple(results[name] for name in result_names_of(op, formula))


def by_name(returned: Tensor | tuple[Tensor, ...]) -> Tensors:
    """The reverse of `as_returned`."""
    results = returned if isinstance(returned, tuple) else (returned,)
    return dict(zip(RESULT_NAMES, results, strict=False))

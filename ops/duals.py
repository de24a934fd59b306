"""A formula's element-wise parts in PyTorch's operators, on tensors or on dual numbers.

`torch.func` could differentiate them, but it does not work inside forward mode or checkpointing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..core.formula import FUNCTIONS, SLOPES, Term

Number: TypeAlias = "Dual | Tensor | float"
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


@dataclass(frozen=True, eq=False)
class Dual:
    """A value and its derivative in some direction. Both may be duals, for a second derivative.

    None is a derivative that is known to be 0, even where it meets an infinity.
    """

    value: Any
    tangent: Any = None

    def __add__(self, other: Number) -> Dual:
        other = _dual(other)
        return Dual(self.value + other.value, plus(self.tangent, other.tangent))

    def __mul__(self, other: Number) -> Dual:
        other = _dual(other)
        tangent = plus(times(self.tangent, other.value), times(other.tangent, self.value))
        return Dual(self.value * other.value, tangent)

    def __truediv__(self, other: Number) -> Dual:
        other = _dual(other)
        quotient = self.value / other.value
        change = plus(self.tangent, times(other.tangent, -quotient))
        return Dual(quotient, None if change is None else change / other.value)

    def __neg__(self) -> Dual:
        return self * -1.0

    def __sub__(self, other: Number) -> Dual:
        return self + -other

    def __rsub__(self, other: Number) -> Dual:
        return -self + other

    def __rtruediv__(self, other: Number) -> Dual:
        return Dual(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __lt__(self, other: Number) -> Any:
        return self.value < _dual(other).value

    def __le__(self, other: Number) -> Any:
        return self.value <= _dual(other).value

    def __gt__(self, other: Number) -> Any:
        return self.value > _dual(other).value

    def __ge__(self, other: Number) -> Any:
        return self.value >= _dual(other).value

    def map(self, linear: Callable[[Tensor], Tensor]) -> Dual:
        """Through a function that is linear, and so is its own derivative."""
        return Dual(linear(self.value), None if self.tangent is None else linear(self.tangent))


def _dual(number: Number) -> Dual:
    return number if isinstance(number, Dual) else Dual(number)


def plus(a: Any, b: Any) -> Any:
    """Either may be None, for 0."""
    if a is None or b is None:
        return b if a is None else a
    return a + b


def times(tangent: Any, factor: Any) -> Any:
    return None if tangent is None else tangent * factor


def _where(condition: Tensor, yes: Any, no: Any) -> Any:
    if not isinstance(yes, Dual) and not isinstance(no, Dual):
        return torch.where(condition, yes, no)
    yes, no = _dual(yes), _dual(no)
    value = _where(condition, yes.value, no.value)
    if yes.tangent is None and no.tangent is None:
        return Dual(value)
    tangents = (0 if side.tangent is None else side.tangent for side in (yes, no))
    return Dual(value, _where(condition, *tangents))


def _primitive(name: str) -> Callable[[Any], Any]:
    def apply(v: Any) -> Any:
        if not isinstance(v, Dual):
            return getattr(torch, name)(v)
        y = apply(v.value)
        if v.tangent is None:
            return Dual(y)
        return Dual(y, v.tangent * SLOPES[name](_PRIMITIVES, v.value, y))

    return apply


_PRIMITIVES = SimpleNamespace(where=_where, **{name: _primitive(name) for name in SLOPES})


def evaluate(term: Term, leaves: Mapping[str, Any], one: Tensor) -> Any:
    """`leaves` has the operands by name, and `conv`. Numbers get the dtype of `one`."""
    if term.op == "number":
        return one * float(term.value)
    if term.op == "conv":
        return leaves["conv"]
    if term.op == "operand":
        return leaves[str(term.value)]
    arguments = [evaluate(argument, leaves, one) for argument in term.args]
    if term.op in _OPERATORS:
        return _OPERATORS[term.op](*arguments)
    return FUNCTIONS[term.op](_PRIMITIVES, *arguments)


def slope(term: Term, leaves: Mapping[str, Any], name: str, one: Tensor) -> Any:
    """The derivative of `term` by the leaf `name`. None if it does not depend on that."""
    seeded = {other: Dual(leaf, one if other == name else None) for other, leaf in leaves.items()}
    return _dual(evaluate(term, seeded, one)).tangent

"""A formula's element-wise parts in PyTorch's operators, on tensors or on dual numbers.

`torch.func` could differentiate them, but it does not work inside forward mode or checkpointing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..core.derive import chain
from ..core.formula import HEADS, ROWS, TAPS, TOKENS, Formula, Result
from ..core.terms import Group, Term, in_order, make, operand

Number: TypeAlias = "Dual | Tensor | float"
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
}


@dataclass(frozen=True, eq=False)
class Dual:
    """A value and its derivative in some direction. Both may be duals, for a second derivative.

    None is a derivative that is known to be 0, even where it meets an infinity.
    """

    value: Any
    tangent: Any = None

    def __add__(self, other: Number) -> Dual:
        other = dual(other)
        return Dual(self.value + other.value, plus(self.tangent, other.tangent))

    def __mul__(self, other: Number) -> Dual:
        other = dual(other)
        tangent = plus(times(self.tangent, other.value), times(other.tangent, self.value))
        return Dual(self.value * other.value, tangent)

    def __truediv__(self, other: Number) -> Dual:
        other = dual(other)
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
        return self.value < dual(other).value

    def __le__(self, other: Number) -> Any:
        return self.value <= dual(other).value

    def __gt__(self, other: Number) -> Any:
        return self.value > dual(other).value

    def __ge__(self, other: Number) -> Any:
        return self.value >= dual(other).value

    def map(self, linear: Callable[[Tensor], Tensor]) -> Dual:
        """Through a function that is linear, and so is its own derivative."""
        return Dual(linear(self.value), None if self.tangent is None else linear(self.tangent))


def dual(number: Number) -> Dual:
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
    yes, no = dual(yes), dual(no)
    value = _where(condition, yes.value, no.value)
    if yes.tangent is None and no.tangent is None:
        return Dual(value)
    tangents = (0 if side.tangent is None else side.tangent for side in (yes, no))
    return Dual(value, _where(condition, *tangents))


def _through(linear: Callable[[Tensor], Tensor], number: Any) -> Any:
    return number.map(linear) if isinstance(number, Dual) else linear(number)


def on_channels(tokens: Tensor, result: Result) -> Tensor:
    """Of a tensor with all channels, those that the result has."""
    part = result.channels
    return tokens[:, part.start : part.stop] if part else tokens


def broadcastable(operand: Tensor, axes: tuple[str, ...], channels: int) -> Tensor:
    """With the axes of x."""
    if axes == HEADS:
        heads = torch.arange(channels, device=operand.device) // (channels // operand.shape[2])
        return operand[:, :, heads].transpose(1, 2)
    return operand if axes in (TOKENS, TAPS) else operand.unsqueeze(2 if axes == ROWS else 1)


def result_dtype(formula: Formula, result: Result, tensors: Mapping[str, Tensor]) -> torch.dtype:
    names = [dtype_name(tensors[name]) for name in ("x", *(o.name for o in formula.operands))]
    dtype: torch.dtype = getattr(torch, formula.result_dtype(result, names[0], names[1:]))
    return dtype


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Evaluator:
    """Evaluates terms that are spelt out in primitives, on all channels of `x`.

    `leaves` has the operands by name, and `conv`. They are tensors or duals of the type `dtype`.
    """

    def __init__(self, leaves: Mapping[str, Any], x: Tensor, dtype: torch.dtype) -> None:
        self.leaves = dict(leaves)
        self.x = x
        self.one = torch.ones((), dtype=dtype, device=x.device)
        self.known: dict[Term, Any] = {}

    def __call__(self, term: Term) -> Any:
        for each in in_order([term]):
            if each not in self.known:
                self.known[each] = self._apply(each, [self.known[arg] for arg in each.args])
        return self.known[term]

    def _apply(self, term: Term, args: list[Any]) -> Any:
        """One term's value, from those of its arguments. `within` is a mask of some ranges of
        channels, `part` is its argument on those channels, and `sum` gives each channel the sum
        over its group. `one` gives numbers the right type and device."""
        match term.op:
            case "number":
                return self.one * term.value
            case "channels":
                return self.one * self.x.shape[1]
            case "conv":
                return self.leaves["conv"]
            case "operand":
                return self.leaves[term.value]
            case "within":
                return self._within(term.value)
            case "part":
                # No derivative passes to the other channels, whatever is made of them.
                return _where(self._within(term.value), args[0], self.one)
            case "shift":
                return _through(lambda v: v.expand_as(self.x).roll(-term.value, 1), args[0])
            case "detach":
                return args[0].value.detach() if isinstance(args[0], Dual) else args[0].detach()
            case "where":
                return _where(*args)
            case "sum":
                return _through(lambda tensor: self._group_sums(tensor, term.value), args[0])
            case operator_ if operator_ in _OPERATORS:
                return _OPERATORS[operator_](*args)
        return self._primitive(term, args[0])

    def _within(self, parts: tuple[range, ...]) -> Tensor:
        d = torch.arange(self.x.shape[1], device=self.x.device)[:, None]
        return functools.reduce(operator.or_, ((d >= p.start) & (d < p.stop) for p in parts))

    def _group_sums(self, tensor: Tensor, group: Group) -> Tensor:
        tensor = tensor.expand_as(self.x)
        if group.size is None:
            return tensor.sum(1, keepdim=True)
        channels, before = self.x.shape[1], -group.offset % group.size
        after = (group.size - (channels + before) % group.size) % group.size
        padded = torch.nn.functional.pad(tensor, (0, 0, before, after))
        groups = padded.reshape(
            padded.shape[0], padded.shape[1] // group.size, group.size, padded.shape[2]
        )
        sums = groups.sum(2, keepdim=True).expand_as(groups).reshape(padded.shape)
        return sums[:, before : before + channels]

    def _primitive(self, term: Term, v: Any) -> Any:
        """A function of one argument. For a dual, the chain rule."""
        if not isinstance(v, Dual):
            if term.op == "rounded":
                # Round to the dtype of x, with a derivative of 1.
                return v + (v.to(self.x.dtype).to(v.dtype) - v).detach()
            return v**term.value if term.op == "power" else getattr(torch, term.op)(v)
        y = self._primitive(term, v.value)
        if v.tangent is None:
            return Dual(y)
        argument = operand("argument")
        result = make(term.op, argument, value=term.value)
        derivative = Evaluator({"argument": v.value, "step": v.tangent}, self.x, self.one.dtype)
        derivative.known[result] = y
        return Dual(y, derivative(chain(result, operand("step"))))

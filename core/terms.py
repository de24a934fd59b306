"""A formula's expressions, as a graph in which equal terms are one object."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

TermOrNumber: TypeAlias = "Term | float"


@dataclass(frozen=True)
class Group:
    """The channels that a sum is over: each `size` adjacent ones, or with no size, all of them.
    One group begins at the channel `offset`."""

    size: int | None = None
    offset: int = 0


class Term:
    """`op` says what it is, and `value` holds what is not another term.

        number     value: the number
        operand    value: its name in the signature, which may be x
        conv       the convolution's result
        + - * /    two arguments
        part       its argument, on some channels alone. value: a tuple of ranges
        shift      at each channel, its argument at a later one. value: how many channels later
        less, at_most   1 where the comparison of two arguments holds, and 0 elsewhere
        a function, from `FUNCTIONS`. value: its options, by name

    Terms are made by `make`, so `is` tells whether two are equal.
    """

    def __init__(self, op: str, args: tuple[Term, ...], value: Any) -> None:
        self.op = op
        self.args = args
        self.value = value

    def __repr__(self) -> str:
        return f"Term({self.op!r}, {self.value!r}, {len(self.args)} arguments)"

    def __add__(self, other: TermOrNumber) -> Term:
        return make("+", self, other)

    def __radd__(self, other: float) -> Term:
        return make("+", other, self)

    def __sub__(self, other: TermOrNumber) -> Term:
        return make("-", self, other)

    def __rsub__(self, other: float) -> Term:
        return make("-", other, self)

    def __mul__(self, other: TermOrNumber) -> Term:
        return make("*", self, other)

    def __rmul__(self, other: float) -> Term:
        return make("*", other, self)

    def __truediv__(self, other: TermOrNumber) -> Term:
        return make("/", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return make("/", other, self)

    def __neg__(self) -> Term:
        return make("*", self, -1.0)

    def __lt__(self, other: TermOrNumber) -> Term:
        return make("<", self, other)

    def __le__(self, other: TermOrNumber) -> Term:
        return make("<=", self, other)

    def __gt__(self, other: TermOrNumber) -> Term:
        return make("<", other, self)


_made: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()


def make(op: str, *args: TermOrNumber, value: Any = None) -> Term:
    terms = tuple(arg if isinstance(arg, Term) else number(arg) for arg in args)
    # The text of the value tells 0.0 from -0.0.
    return _made.setdefault((op, terms, repr(value)), Term(op, terms, value))


def number(value: float) -> Term:
    return make("number", value=float(value))


def operand(name: str) -> Term:
    return make("operand", value=name)


CONV = make("conv")


def in_order(roots: Iterable[Term]) -> list[Term]:
    """Every term that `roots` are made of, each once, and after its arguments."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for arg in term.args:
                visit(arg)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


def rewriter(rule: Callable[[Term, list[Term]], Term]) -> Callable[[Term], Term]:
    """A function that rebuilds terms. `rule` gets each one with its arguments rebuilt already."""

    @functools.cache
    def rewrite(term: Term) -> Term:
        return rule(term, [rewrite(arg) for arg in term.args])

    return rewrite

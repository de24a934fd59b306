"""What a formula such as `c * conv(b * x)` says, once it is parsed. `parser.py` does that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from .terms import Term, in_order, make

MAX_OPERANDS = 8
MAX_RESULTS = 8
# What generated code and signatures call a formula's operands and its results.
OPERAND_NAMES = tuple(f"operand{number}" for number in range(MAX_OPERANDS))
RESULT_NAMES = ("out", *(f"out{number}" for number in range(1, MAX_RESULTS)))

# An operand's axes, and how a formula writes it.
TOKENS = ("B", "D", "L")  # name
CHANNELS = ("D",)  # name[d]
POSITIONS = ("B", "L")  # name[t]
ROWS = ("B", "D")  # name[b, d]
HEADS = ("B", "L", "heads")  # name[t, h]
TAPS = ("B", "L", "heads", "W")  # name[t, h, k]


@dataclass(frozen=True)
class Operand:
    """`label` is the user's name for it. Generated code knows it only as `name`."""

    label: str
    name: str
    axes: tuple[str, ...]

    def has_gradient(self, dtype: str, position_gradients: bool) -> bool:
        """That of a `name[t]` costs a sum over channels, so a kernel has it only if asked."""
        return self.axes != POSITIONS or (position_gradients and "float" in dtype)


@dataclass(frozen=True)
class Result:
    """`channels` is None if it has all of them."""

    name: str
    term: Term
    channels: range | None


@dataclass(frozen=True)
class Tail:
    """Results that are the same term on different channels, so that a kernel computes it once."""

    term: Term
    results: tuple[Result, ...]


@dataclass(frozen=True)
class Formula:
    """`before` is what the convolution takes. The results have its output as the leaf `conv`."""

    text: str
    before: Term
    results: tuple[Result, ...]
    # All but x.
    operands: tuple[Operand, ...]
    # Whether a call gives a tuple, as it may of one result.
    is_tuple: bool = False
    # The operand that is added to the weight at each token, and whether it is in reverse order.
    taps: Operand | None = None
    newest_tap_first: bool = False
    # How many taps see later tokens.
    ahead: int = 0
    # The number of channels that a split requires, and a number that must divide it.
    channels: int | None = None
    channel_multiple: int = 1

    @functools.cached_property
    def tails(self) -> tuple[Tail, ...]:
        groups: list[list[Result]] = []
        for result in self.results:
            fitting = (group for group in groups if _can_join(result, group))
            if (group := next(fitting, None)) is not None:
                group.append(result)
            else:
                groups.append([result])
        tails = []
        for group in groups:
            ranges = tuple(result.channels for result in group if result.channels)
            tails.append(Tail(_on(group[0].term, ranges), tuple(group)))
        return tuple(tails)

    @functools.cached_property
    def terms(self) -> list[Term]:
        return in_order([self.before, *(result.term for result in self.results)])

    @property
    def part_edges(self) -> set[int]:
        """The channels at which a part begins or ends."""
        parts = (part for term in self.terms if term.op == "part" for part in term.value)
        return {edge for part in parts for edge in (part.start, part.stop)}

    @property
    def mixes_channels(self) -> bool:
        """Whether a call cannot be cut into calls on fewer channels."""
        has_sums = any(isinstance(term.value, dict) and "n" in term.value for term in self.terms)
        return has_sums or bool(self.channels or self.with_heads)

    @property
    def with_heads(self) -> list[Operand]:
        return [operand for operand in self.operands if "heads" in operand.axes]

    def result_dtype(self, result: Result, dtype: str, operand_dtypes: Sequence[str]) -> str:
        """That of x, unless the result uses a full-size operand that is wider."""
        used = {term.value for term in in_order([result.term]) if term.op == "operand"}
        kinds = zip(self.operands, operand_dtypes, strict=True)
        wider = (k for o, k in kinds if o.name in used and o.axes == TOKENS and k != dtype)
        return next(wider, dtype)


def _on(term: Term, ranges: tuple[range, ...]) -> Term:
    """The same arithmetic, on other channels."""

    @functools.cache
    def moved(inner: Term, by: int) -> Term:
        if inner.op == "part":
            shifted = tuple(range(each.start + by, each.stop + by) for each in ranges)
            return make("part", *inner.args, value=shifted)
        by += inner.value if inner.op == "shift" else 0
        return make(inner.op, *(moved(arg, by) for arg in inner.args), value=inner.value)

    return moved(term, 0) if ranges else term


def _can_join(result: Result, group: list[Result]) -> bool:
    own = result.channels
    others = [other.channels for other in group]
    if own is None or any(o is None or (o.start < own.stop and own.start < o.stop) for o in others):
        return False
    return _on(result.term, (own,)) is _on(group[0].term, (own,))

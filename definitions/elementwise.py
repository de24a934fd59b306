"""A formula's terms, and their derivatives, as blocks of (B, D, L)."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable

from tvm import tirx

from ..core.functions import expander
from ..core.parser import parse
from ..core.terms import Group, Term, in_order, make
from ..tracing.blocks import Blocks, Expr, GroupSum, select, where

_OPERATORS: dict[str, Callable[..., Expr]] = {
    # Python's operators would fold g * 0, though g may be NaN, and refuse to divide by 0.
    "+": tirx.Add,
    "-": tirx.Sub,
    "*": tirx.Mul,
    "/": tirx.Div,
    "<": operator.lt,
    "<=": operator.le,
    "where": select,
}
# These cost nothing to say again.
_NEVER_SHARED = ("<", "<=", "part")


def block(name: str) -> Term:
    """A leaf that reads a block or an argument of (B, D, L)."""
    return make("operand", value=name)


def head_size(f: Blocks) -> Expr:
    """How many adjacent channels a head has."""
    return tirx.max(f.number("D") // tirx.max(f.number("heads"), 1), 1)


class Primitives:
    """A spec's formula, spelt out. Without one of its own, a kernel has SiLU as an option."""

    def __init__(self, f: Blocks) -> None:
        expand = expander()
        self.before = expand(f.spec.formula.before)
        self.tails = [expand(tail.term) for tail in f.spec.formula.tails]
        self.silu = None if f.spec.fuse else expand(parse("silu(conv(x))").results[0].term)

    @property
    def all(self) -> list[Term]:
        return [self.before, *self.tails, *([self.silu] if self.silu else [])]


class Elementwise:
    """Turns terms into expressions. A term that `roots` use more than once gets a block of its own,
    and a sum over channels gets three."""

    def __init__(self, f: Blocks, roots: Iterable[Term]) -> None:
        self.f = f
        self._without_parts: dict[Term, Term] = {}
        distinct = [self._plain(root) for root in roots]
        uses = Counter([*distinct, *(arg for term in in_order(distinct) for arg in set(term.args))])
        self._shared = {
            t for t, n in uses.items() if n > 1 and t.args and t.op not in _NEVER_SHARED
        }
        self._blocks: dict[Term, str] = {}

    def _plain(self, term: Term) -> Term:
        """Kernels compute a part on all channels, and store only its own."""
        if term not in self._without_parts:
            args = [self._plain(arg) for arg in term.args]
            is_same = term.op in ("part", "detach")
            plain = args[0] if is_same else make(term.op, *args, value=term.value)
            self._without_parts[term] = plain
        return self._without_parts[term]

    def at(self, term: Term, b: Expr, d: Expr, t: Expr) -> Expr:
        return self._expression(self._plain(term), (b, d, t), own_block=False)

    def _expression(self, root: Term, at: tuple[Expr, ...], own_block: bool) -> Expr:
        # One object for each term, by which the reader knows what it has traced.
        built: dict[Term, Expr] = {}

        def build(term: Term) -> Expr:
            if term not in built:
                has_block = term in self._shared or term.op in ("sum", "within")
                if has_block and not (own_block and term is root):
                    name = self._block_of(term)
                    built[term] = self.f[name][at[1] if term.op == "within" else at]
                elif term.op == "shift":
                    b, d, t = at[0], at[1] + term.value, at[2]
                    exists = tirx.all(d >= 0, d < self.f.number("D"))
                    built[term] = where(exists, self.at(term.args[0], b, d, t), 0)
                else:
                    built[term] = self._operation(term, [build(arg) for arg in term.args], at)
            return built[term]

        return build(root)

    def _operation(self, term: Term, args: list[Expr], at: tuple[Expr, ...]) -> Expr:
        f = self.f
        match term.op:
            case "number":
                return f.real(term.value)
            case "channels":
                return f.real(f.number("D"))
            case "conv":
                return f["z"][at]
            case "operand":
                axes = f.arguments[term.value].axes if term.value in f.arguments else "BDL"
                indices = dict(zip("BDL", at, strict=True))
                if "heads" in axes:
                    indices["heads"] = at[1] // head_size(f)
                return f.load(term.value, *(indices[str(axis)] for axis in axes))
            case "rounded":
                return f.real(args[0].astype(f["x"].dtype))
            case "power":
                return tirx.exp(tirx.Mul(tirx.log(args[0]), f.real(term.value)))
        return (_OPERATORS.get(term.op) or getattr(tirx, term.op))(*args)

    def _block_of(self, term: Term) -> str:
        if term not in self._blocks:
            kind = {"sum": "total", "within": "within"}.get(term.op, "value")
            name = self._blocks[term] = f"{kind}{len(self._blocks)}"
            if term.op == "sum":
                self._define_sum(name, term.args[0], term.value)
            elif term.op == "within":
                self.f.parts[name] = term.value
                self.f.compute(name, [self.f.number("D")], lambda d: is_within(d, term.value))
            else:
                self.f.compute(
                    name,
                    self.f.shape("x"),
                    lambda b, d, t: self._expression(term, (b, d, t), own_block=True),
                )
        return self._blocks[term]

    def _define_sum(self, name: str, summand: Term, group: Group) -> None:
        f = self.f
        rows, channels, length = tokens = f.shape("x")
        names = f.group_sums[name] = GroupSum(f"{name}_terms", f"{name}_sum", group)
        terms = f.compute(names.summand, tokens, lambda b, d, t: self.at(summand, b, d, t))
        size = group.size or tirx.max(channels, 1)
        # So many channels of the first group lie before channel 0.
        missing = -group.offset % group.size if group.size else 0

        def term(b: Expr, g: Expr, t: Expr, j: Expr) -> Expr:
            d = g * size + j - missing
            return where(tirx.all(d >= 0, d < channels), terms[b, d, t], 0)

        groups = (channels + missing + size - 1) // size
        summed = f.sum(names.summed, [rows, groups, length], [size], term)
        f.compute(name, tokens, lambda b, d, t: summed[b, (d + missing) // size, t])


def is_within(d: Expr, parts: Iterable[range]) -> Expr:
    return tirx.any(*(tirx.all(d >= part.start, d < part.stop) for part in parts))

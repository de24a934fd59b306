"""The reference for a fused formula, in float64, around the plain reference's convolution.

Each value remembers how to pass a gradient back to those that it came from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core.formula import CHANNELS, HEADS, POSITIONS, ROWS, TAPS
from ..core.spec import Spec
from ..core.terms import CONV, Term, operand
from .accuracy import Array, Expected, rounded
from .reference_rules import DOUBT, RULES, Real, power_rule

Plain = Callable[[Spec, Mapping[str, Any]], dict[str, Expected]]
_STATES = ("final_states_out", "conv_state", "conv_states", "final_state_out")
# A sum of more channels than this counts its S once for each so many.
_LONG_SUM = 256
_EPSILONS = {"l2norm": 1e-6, "rms_norm": 1e-6, "layer_norm": 1e-5}


@dataclass(eq=False)
class _Node:
    """A value on some `channels`. A number has none, and is no array."""

    real: Real
    channels: range | None = None
    sources: list[tuple[_Node, Callable[[Real], Real]]] = field(default_factory=list)


def _is_level(real: Real, size: int) -> Array:
    """For each element, whether all channels of its group have one finite value, and one S."""
    rows, channels, length = real.value.shape
    groups = np.stack([real.value, real.scale]).reshape(2, rows, channels // size, size, length)
    return np.repeat((np.ptp(groups, axis=3) == 0).all(0), size, axis=1)


class _Graph:
    """A formula's values, from its `leaves` on. They are all of the shape (B, channels, L)."""

    def __init__(self, spec: Spec, shape: tuple[int, ...], leaves: Mapping[Term, Real]) -> None:
        self.spec = spec
        self.shape = shape
        self.nodes: list[_Node] = []
        self.known: dict[Term, _Node] = {}
        for term, real in leaves.items():
            self.known[term] = self._whole(_Node(real))

    def _add(self, node: _Node) -> _Node:
        self.nodes.append(node)
        return node

    def _whole(self, node: _Node) -> _Node:
        """With every element there, if it is a number or an operand that lacks some axes."""
        if node.channels is not None:
            return node
        real = node.real.map(lambda array: np.broadcast_to(array, self.shape))
        return self._add(_Node(real, range(self.shape[1])))

    def _apply(self, rule: str | Callable[..., tuple[Real, ...]], *args: _Node | float) -> _Node:
        nodes = [arg if isinstance(arg, _Node) else _Node(Real.of(arg)) for arg in args]
        value, *slopes = (RULES[rule] if isinstance(rule, str) else rule)(*(n.real for n in nodes))
        channels = next((node.channels for node in nodes if node.channels is not None), None)
        sources = [(node, slope.__mul__) for node, slope in zip(nodes, slopes, strict=True)]
        if rule in ("less", "at_most", "sign", "where"):
            # A side that is not chosen gets no gradient, even of a NaN.
            sources = [(node, slope.choose) for node, slope in zip(nodes, slopes, strict=True)]
        return self._add(_Node(value, channels, sources))

    def _sum(self, node: _Node, size: int) -> _Node:
        def in_groups(array: Array) -> Array:
            rows, channels, length = array.shape
            sums = array.reshape(rows, channels // size, size, length).sum(2)
            return np.repeat(sums, size, axis=1)

        def summed(real: Real) -> Real:
            return Real(in_groups(real.value), in_groups(real.scale) * max(size / _LONG_SUM, 1))

        return self._add(_Node(summed(node.real), node.channels, [(node, summed)]))

    def _over_groups(self, name: str, v: _Node, options: Mapping[str, Any]) -> _Node:
        size = options["n"].size or max(self.shape[1], 1)

        def mean(node: _Node) -> _Node:
            return self._apply("/", self._sum(node, size), size)

        if name in ("sum", "mean"):
            return self._sum(v, size) if name == "sum" else mean(v)
        if name == "layer_norm":
            is_level = _is_level(v.real, size)
            v = self._apply("-", v, mean(v))
            # Equal channels have equal errors, which the mean takes away with them.
            v.real = v.real.map(lambda array: np.where(is_level, 0, array))
        square = self._apply("*", v, v)
        measure = self._sum(square, size) if name == "l2norm" else mean(square)
        root = self._apply("sqrt", self._apply("+", measure, options.get("eps", _EPSILONS[name])))
        return self._apply("/", v, root)

    def _part(self, whole: _Node, channels: range) -> _Node:
        assert whole.channels is not None
        before, after = channels.start - whole.channels.start, whole.channels.stop - channels.stop

        def padded(real: Real) -> Real:
            return real.map(lambda array: np.pad(array, [(0, 0), (before, after), (0, 0)]))

        real = whole.real.map(lambda array: array[:, before : before + len(channels)])
        return self._add(_Node(real, channels, [(whole, padded)]))

    def rounded(self, exact: Real) -> Real:
        """To the dtype of x. Near a tie, it may go either way."""
        unit = DOUBT * (2.0**-29 if self.spec.compute_dtype == "float64" else 1)
        doubt = unit * exact.scale
        sides = exact.value, exact.value - doubt, exact.value + doubt
        value, *near = (rounded(side, self.spec.dtype).astype(float) for side in sides)
        flip = np.maximum(*(np.abs(other - value) for other in near))
        return Real(value, np.abs(value) + flip / unit)

    def _evaluate(self, term: Term) -> _Node:
        if term.op == "number":
            return _Node(Real.of(term.value))
        args = [self._node(arg) for arg in term.args]
        if term.op == "part":
            return self._part(self._whole(args[0]), *term.value)
        if term.op == "shift":
            (part,), own = args, args[0].channels or range(0)
            moved = range(own.start - term.value, own.stop - term.value)
            return self._add(_Node(part.real, moved, [(part, lambda gradient: gradient)]))
        if term.op == "detach":
            return self._add(_Node(args[0].real, args[0].channels))
        if term.op == "**":
            return self._apply(lambda v: power_rule(v, term.value), *args)
        if term.op == "rounded":
            return self._apply(lambda v: (self.rounded(v), Real.of(1.0)), *args)
        if term.value:
            return self._over_groups(term.op, self._whole(args[0]), term.value)
        return self._apply(term.op, *args)

    def _node(self, term: Term) -> _Node:
        if term not in self.known:
            self.known[term] = self._evaluate(term)
        return self.known[term]

    def value(self, term: Term) -> Real:
        return self._whole(self._node(term)).real

    def gradients(self, seeds: list[tuple[Term, Real]]) -> dict[Term, Real]:
        """Of the terms that have been evaluated, given those of some results."""
        found: dict[_Node, Real] = {}

        def gain(node: _Node, part: Real) -> None:
            if node.channels is not None:
                found[node] = found[node] + part if node in found else part

        for term, gradient in seeds:
            gain(self._node(term), gradient)
        for node in reversed(self.nodes):
            for source, pass_back in node.sources if node in found else ():
                gain(source, pass_back(found[node]))
        return {term: found[node] for term, node in self.known.items() if node in found}


class _Call:
    def __init__(self, spec: Spec, a: Mapping[str, Any], plain: Plain) -> None:
        self.spec = spec
        self.formula = formula = spec.formula
        self.a = a
        self.plain = plain
        self.shape = shape = (*a["x"].shape, 1)[:3]
        self.axes = {"x": ("B", "D", "L")} | {
            o.name: o.axes for o in formula.operands if o.axes != TAPS
        }
        self.leaves = {}
        for name, axes in self.axes.items():
            values = a[name].astype(float)
            if axes == HEADS:
                values = values.repeat(shape[1] // values.shape[2], 2).swapaxes(1, 2)
            else:
                form = [n if axis in axes else 1 for axis, n in zip("BDL", shape, strict=True)]
                values = values.reshape(form)
            self.leaves[operand(name)] = Real.of(values)
        self.before = _Graph(spec, shape, self.leaves)
        exact = self.before.value(formula.before)
        self.u = self.before.rounded(exact) if formula.before.args else exact

    def linear(self, op: str, without: tuple[str, ...] = (), **given: Real) -> dict[str, Real]:
        """The plain operation, on values and again on their S."""
        kept = {name: value for name, value in self.a.items() if name not in without}
        floats = {n: v for n, v in kept.items() if getattr(v, "dtype", None) == np.float64}
        reals = {name: Real.of(value) for name, value in floats.items()} | {"x": self.u} | given
        blank = {"out": np.zeros(self.shape), "keep_skipped": False}
        spec = replace(self.spec, op=op)
        values = self.plain(spec, kept | {n: real.value for n, real in reals.items()} | blank)
        scales = self.plain(spec, kept | {n: real.scale for n, real in reals.items()} | blank)
        return {name: Real(values[name].want, scales[name].want) for name in values}

    def token_taps(self) -> Iterator[tuple[int, Real, Real]]:
        """For each per-token tap: its column in the operand, a weight that has only that tap, and
        its value at each element."""
        if not self.formula.taps:
            return
        taps, width, channels = self.a[self.formula.taps.name], self.spec.width, self.shape[1]
        for k in range(width):
            column = width - 1 - k if self.formula.newest_tap_first else k
            spread = np.repeat(taps[..., column], channels // taps.shape[2], axis=2).swapaxes(1, 2)
            yield column, Real.of(np.eye(width)[[k] * channels].reshape(-1, width)), Real.of(spread)

    def convolved(self, op: str) -> dict[str, Real]:
        found = self.linear(op)
        for _, alone, tap in self.token_taps():
            found["out"] += tap * self.linear(op, ("bias",), weight=alone)["out"]
        return found

    def fates(self, op: str) -> Array:
        """For each element, 1 if it is computed, 0 if it is zeroed, and 2 if it is left alone."""
        zeroed = ("weight", "initial_states", *_STATES)
        known = {name: np.zeros_like(self.a[name]) for name in zeroed if name in self.a}
        known |= {
            "x": np.zeros(self.shape),
            "bias": np.ones(self.shape[1]),
            "out": np.full(self.shape, 2.0),
        }
        return self.plain(replace(self.spec, op=op), {**self.a, **known})["out"].want

    def outputs(self) -> dict[str, Expected]:
        found = self.convolved(self.spec.op)
        after = _Graph(self.spec, self.shape, self.leaves | {CONV: found.pop("out")})
        fates, results = self.fates(self.spec.op)[:, :1], {}
        for result in self.formula.results:
            y, given = after.value(result.term), self.a[result.name]
            untouched = np.where(fates == 2, given.reshape(y.value.shape), 0)
            want = np.where(fates == 1, y.value, untouched).reshape(given.shape)
            scale = np.where(fates == 1, y.scale, 0).reshape(given.shape)
            results[result.name] = Expected(want, scale, max(16, self.spec.width))
        for name, real in found.items():
            # States are copies of u, so they are exact but for its rounding.
            doubt = real.scale - np.abs(real.value)
            is_exact = name == "retrieve_parent_token" or not self.formula.before.args
            results[name] = Expected(real.value) if is_exact else Expected(real.value, doubt, 16)
        return results

    def gradients(self) -> dict[str, Expected]:
        live = self.fates("forward") == 1

        def without_padding(real: Real) -> Real:
            return real.map(lambda array: np.where(live, array, 0))

        after = _Graph(
            self.spec, self.shape, self.leaves | {CONV: self.convolved("forward")["out"]}
        )
        seeds = [(r.term, Real.of(self.a[f"d{r.name}"])) for r in self.formula.results]
        outward = after.gradients(seeds)
        g = without_padding(outward.get(CONV, Real.of(0.0)))
        found = self.linear("backward", dout=g)
        if taps := self.formula.taps:
            dtaps = found[f"d{taps.name}"] = Real(*np.zeros((2, *self.a[taps.name].shape)))
            rows, length, heads, _ = dtaps.value.shape
            for column, alone, tap in self.token_taps():
                more = self.linear("backward", ("dfinal_states",), weight=alone, dout=g * tap)
                found |= {name: found[name] + more[name] for name in ("dx", "dinitial_states")}
                terms = without_padding(g * self.linear("forward", ("bias",), weight=alone)["out"])
                for sums, each in ((dtaps.value, terms.value), (dtaps.scale, terms.scale)):
                    by_head = each.reshape(rows, heads, self.shape[1] // heads, length)
                    sums[..., column] = by_head.sum(2).swapaxes(1, 2)
        inward = self.before.gradients([(self.formula.before, found["dx"])])
        for name, axes in self.axes.items():
            total = Real.of(np.zeros(self.shape))
            for gradients in (inward, outward):
                total += gradients.get(operand(name), 0.0)
            over = {CHANNELS: (0, 2), POSITIONS: (1,), ROWS: (2,), HEADS: (3,)}.get(axes, ())
            total = without_padding(total)
            if axes == HEADS:
                by_head = (*self.a[name].shape, self.shape[1] // self.a[name].shape[2])
                total = Real(
                    *(a.swapaxes(1, 2).reshape(by_head) for a in (total.value, total.scale))
                )
            found[f"d{name}"] = Real(total.value.sum(over), total.scale.sum(over))
        factor = max(64, self.spec.width)
        return {n: Expected(r.value, r.scale, factor, lenient=True) for n, r in found.items()}


def fused(spec: Spec, arguments: Mapping[str, Any], plain: Plain) -> dict[str, Expected]:
    """`plain` is the reference of an operation with no formula."""
    call = _Call(spec, arguments, plain)
    return call.gradients() if spec.op == "backward" else call.outputs()

"""The reference for a fused formula, in float64, around the plain reference's convolution.

Every number carries its S of the accuracy rule: its size, plus the S of each input times how
strongly it depends on that input. Derivatives are taken forwards, from a table of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.formula import CHANNELS, POSITIONS, Term
from ..core.spec import Spec
from .accuracy import Array, Expected, rounded

Plain = Callable[[Spec, Mapping[str, Any]], dict[str, Expected]]
# An input may have this error, in units of S, when it decides a rounding or a side of a kink.
_DOUBT = 16 * 2.0**-24
# The S that stands for flushing a float32 to zero.
_UNDERFLOW = 2.0**-102
_STATES = ("final_states_out", "conv_state", "conv_states", "final_state_out")


@dataclass(frozen=True)
class _Real:
    value: Any
    scale: Any

    @staticmethod
    def of(value: Any) -> _Real:
        return value if isinstance(value, _Real) else _Real(np.asarray(value, float), np.abs(value))

    def __add__(self, other: Any) -> _Real:
        other = _Real.of(other)
        return _Real(self.value + other.value, self.scale + other.scale)

    def __mul__(self, other: Any) -> _Real:
        other = _Real.of(other)
        spread = self.scale * np.abs(other.value) + np.abs(self.value) * other.scale
        return _Real(self.value * other.value, spread + _UNDERFLOW)

    def __sub__(self, other: Any) -> _Real:
        return self + _Real(-_Real.of(other).value, _Real.of(other).scale)

    def through(self, value: Array, slope: Array, floor: float = _UNDERFLOW) -> _Real:
        return _Real(value, np.abs(value) + np.abs(slope) * self.scale + floor)

    def inverse(self) -> _Real:
        return self.through(1 / self.value, self.value**-2.0)


_ONE = _Real.of(1.0)


def _sigmoid(v: _Real) -> _Real:
    value = 1 / (1 + np.exp(-v.value))
    return v.through(value, value * (1 - value))


def _tanh(v: _Real) -> _Real:
    return v.through(np.tanh(v.value), np.cosh(v.value) ** -2.0)


def _exp(v: _Real) -> _Real:
    return v.through(np.exp(v.value), np.exp(v.value))


def _below(a: _Real, b: _Real) -> _Real:
    """1 where a < b, else 0. Where rounding could decide that, either passes."""
    close = (np.abs(a.value - b.value) <= _DOUBT * (a.scale + b.scale)) & (a.value != b.value)
    return _Real((a.value < b.value) * 1.0, np.where(close, 1 / _DOUBT, 0.0))


def _silu(v: _Real) -> tuple[_Real, ...]:
    s = _sigmoid(v)
    return v * s, s + v * s * (_ONE - s)


def _gelu(v: _Real) -> tuple[_Real, ...]:
    density = _exp(v * v * -0.5) * (2 * math.pi) ** -0.5
    erfc = np.vectorize(math.erfc, otypes=[float])
    share = v.through(erfc(-v.value / math.sqrt(2)) / 2, density.value, floor=1)
    return v * share, share + v * density


def _gelu_tanh(v: _Real) -> tuple[_Real, ...]:
    k = math.sqrt(2 / math.pi)
    t, inner = _tanh((v + v * v * v * 0.044715) * k), (v * v * (3 * 0.044715) + 1) * k
    return v * (t + 1) * 0.5, (t + 1) * 0.5 + v * (_ONE - t * t) * inner * 0.5


def _relu(v: _Real) -> tuple[_Real, ...]:
    return _Real(np.maximum(v.value, 0), v.scale), _below(_Real.of(0.0), v)


def _clamp(v: _Real, low: _Real, high: _Real) -> tuple[_Real, ...]:
    raised = _Real(np.maximum(v.value, low.value), v.scale + low.scale)
    value = np.minimum(raised.value, high.value)
    under, over = _below(v, low), _below(high, raised)
    inside = _ONE - over
    return _Real(value, raised.scale + high.scale), (_ONE - under) * inside, under * inside, over


# Each gives its value, and then its derivative by each argument.
_RULES: dict[str, Callable[..., tuple[_Real, ...]]] = {
    "+": lambda a, b: (a + b, _ONE, _ONE),
    "-": lambda a, b: (a - b, _ONE, _Real.of(-1.0)),
    "*": lambda a, b: (a * b, b, a),
    "/": lambda a, b: (a * (r := b.inverse()), r, a * r * r * -1),
    "silu": _silu,
    "sigmoid": lambda v: (s := _sigmoid(v), s * (_ONE - s)),
    "tanh": lambda v: (t := _tanh(v), _ONE - t * t),
    "exp": lambda v: (_exp(v), _exp(v)),
    "relu": _relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "softplus": lambda v: (v.through(np.logaddexp(0, v.value), _sigmoid(v).value), _sigmoid(v)),
    "clamp": _clamp,
}


def _evaluate(term: Term, leaves: Mapping[str, _Real]) -> tuple[_Real, dict[str, _Real]]:
    """The value, and its derivative by each leaf in it."""
    if term.op == "number":
        return _Real.of(term.value), {}
    if not term.args:
        name = "conv" if term.op == "conv" else str(term.value)
        return leaves[name], {name: _ONE}
    values, inner = zip(*(_evaluate(arg, leaves) for arg in term.args), strict=True)
    value, *slopes = _RULES[term.op](*values)
    total: dict[str, _Real] = {}
    for slope, derivatives in zip(slopes, inner, strict=True):
        for name, derivative in derivatives.items():
            total[name] = slope * derivative + total.get(name, 0.0)
    return value, total


class _Call:
    def __init__(self, spec: Spec, a: Mapping[str, Any], plain: Plain) -> None:
        self.spec, self.a, self.plain = spec, a, plain
        self.shape = shape = (*a["x"].shape, 1)[:3]
        self.leaves = {"x": _Real.of(a["x"].reshape(shape))}
        for operand in spec.formula.operands:
            form = [
                size if axis in operand.axes else 1 for axis, size in zip("BDL", shape, strict=True)
            ]
            self.leaves[operand.name] = _Real.of(a[operand.name].astype(float).reshape(form))
        exact, self.inward = _evaluate(spec.formula.before, self.leaves)
        unit = _DOUBT * (2.0**-29 if spec.compute_dtype == "float64" else 1)
        doubt = unit * exact.scale if spec.formula.before.args else 0
        u, *near = (rounded(exact.value - d, spec.dtype).astype(float) for d in (0, -doubt, doubt))
        # Near a tie, u may be rounded either way.
        flip = np.maximum(*(np.abs(other - u) for other in near))
        self.u = _Real(u, np.abs(u) + flip / unit)

    def linear(self, op: str, **given: _Real) -> dict[str, _Real]:
        """The plain operation, on values and again on their S."""

        def run(pick: Callable[[_Real], Array]) -> dict[str, Expected]:
            floats = {n: v for n, v in self.a.items() if getattr(v, "dtype", None) == np.float64}
            reals = {n: _Real.of(v) for n, v in floats.items()} | {"x": self.u} | given
            arguments = {n: pick(real) for n, real in reals.items()}
            return self.plain(replace(self.spec, op=op), {**self.a, **arguments, **self.blank()})

        values, scales = run(lambda real: real.value), run(lambda real: real.scale)
        return {name: _Real(values[name].want, scales[name].want) for name in values}

    def blank(self) -> dict[str, Any]:
        return {"out": np.zeros(self.shape), "keep_skipped": False}

    def fates(self, op: str) -> Array:
        """For each element, 1 if it is computed, 0 if it is zeroed, and 2 if it is left alone."""
        known = {
            name: np.zeros_like(self.a[name])
            for name in ("weight", "initial_states", *_STATES)
            if name in self.a
        }
        known |= {
            "x": np.zeros(self.shape),
            "bias": np.ones(self.shape[1]),
            "out": np.full(self.shape, 2.0),
        }
        return self.plain(replace(self.spec, op=op), {**self.a, **known})["out"].want

    def outputs(self) -> dict[str, Expected]:
        op, factor, out = self.spec.op, max(16, self.spec.width), self.a["out"]
        found, fates = self.linear(op), self.fates(op)
        y, _ = _evaluate(self.spec.formula.after, self.leaves | {"conv": found.pop("out")})
        want = np.where(fates == 1, y.value, np.where(fates == 2, out.reshape(self.shape), 0))
        results = {
            "out": Expected(
                want.reshape(out.shape), np.where(fates == 1, y.scale, 0).reshape(out.shape), factor
            )
        }
        for name, real in found.items():
            # States are copies of u, so they are exact but for its rounding.
            doubt = real.scale - np.abs(real.value)
            exact = name == "retrieve_parent_token" or not self.spec.formula.before.args
            results[name] = Expected(real.value) if exact else Expected(real.value, doubt, 16)
        return results

    def gradients(self) -> dict[str, Expected]:
        z, live = self.linear("forward")["out"], self.fates("forward") == 1
        _, outward = _evaluate(self.spec.formula.after, self.leaves | {"conv": z})
        dout = _Real.of(self.a["dout"])
        found = self.linear("backward", dout=dout * outward["conv"])
        du = found["dx"]
        axes = {"x": (), **{operand.name: operand.axes for operand in self.spec.formula.operands}}
        for name in (name for name in axes if axes[name] != POSITIONS):
            parts = [g * d[name] for g, d in ((du, self.inward), (dout, outward)) if name in d]
            total = sum(parts[1:], parts[0])
            value, scale = (np.where(live, part, 0) for part in (total.value, total.scale))
            over = (0, 2) if axes[name] == CHANNELS else ()
            found[f"d{name}"] = _Real(value.sum(over), scale.sum(over))
        factor = max(64, self.spec.width)
        return {n: Expected(r.value, r.scale, factor, lenient=True) for n, r in found.items()}


def fused(spec: Spec, arguments: Mapping[str, Any], plain: Plain) -> dict[str, Expected]:
    """`plain` is the reference of an operation with no formula."""
    call = _Call(spec, arguments, plain)
    return call.gradients() if spec.op == "backward" else call.outputs()

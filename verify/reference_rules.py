"""The reference's element-wise functions and their derivatives, in float64.

Every number carries its S of the accuracy rule: its size, plus the S of each input times how
strongly it depends on that input.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .accuracy import Array

# An input may have this error, in units of S, when it decides a rounding or a side of a kink.
DOUBT = 16 * 2.0**-24
# The S that stands for flushing a float32 to zero.
_UNDERFLOW = 2.0**-102


@dataclass(frozen=True)
class Real:
    """A value, and its S."""

    value: Any
    scale: Any

    @staticmethod
    def of(value: Any) -> Real:
        return value if isinstance(value, Real) else Real(np.asarray(value, float), np.abs(value))

    def __add__(self, other: Any) -> Real:
        other = Real.of(other)
        return Real(self.value + other.value, self.scale + other.scale)

    def __mul__(self, other: Any) -> Real:
        other = Real.of(other)
        spread = self.scale * np.abs(other.value) + np.abs(self.value) * other.scale
        return Real(self.value * other.value, spread + _UNDERFLOW)

    def __sub__(self, other: Any) -> Real:
        return self + Real(-Real.of(other).value, Real.of(other).scale)

    def through(self, value: Array, slope: Array, floor: float = _UNDERFLOW) -> Real:
        return Real(value, np.abs(value) + np.abs(slope) * self.scale + floor)

    def map(self, linear: Callable[[Array], Array]) -> Real:
        """For a function that only moves, copies and adds up elements."""
        return Real(linear(self.value), linear(self.scale))

    def choose(self, other: Real) -> Real:
        """The product, which is 0 wherever this is surely 0."""
        return (self * other).map(lambda each: np.where(self.value + self.scale == 0, 0, each))

    def inverse(self) -> Real:
        return self.through(1 / self.value, self.value**-2.0)


_ONE = Real.of(1.0)


def _sigmoid(v: Real) -> Real:
    value = 1 / (1 + np.exp(-v.value))
    return v.through(value, value * (1 - value))


def _tanh(v: Real) -> Real:
    return v.through(np.tanh(v.value), np.cosh(v.value) ** -2.0)


def _exp(v: Real) -> Real:
    return v.through(np.exp(v.value), np.exp(v.value))


def _below(a: Real, b: Real) -> Real:
    """1 where a < b, else 0, or NaN. Where rounding could decide that, either passes."""
    close = (np.abs(a.value - b.value) <= DOUBT * (a.scale + b.scale)) & (a.value != b.value)
    is_below = np.where(np.isnan(a.value) | np.isnan(b.value), np.nan, a.value < b.value)
    return Real(is_below, np.where(close, 1 / DOUBT, 0.0))


def _silu(v: Real) -> tuple[Real, ...]:
    s = _sigmoid(v)
    return v * s, s + v * s * (_ONE - s)


def _gelu(v: Real) -> tuple[Real, ...]:
    density = _exp(v * v * -0.5) * (2 * math.pi) ** -0.5
    erfc = np.vectorize(math.erfc, otypes=[float])
    share = v.through(erfc(-v.value / math.sqrt(2)) / 2, density.value, floor=1)
    return v * share, share + v * density


def _gelu_tanh(v: Real) -> tuple[Real, ...]:
    k = math.sqrt(2 / math.pi)
    t, inner = _tanh((v + v * v * v * 0.044715) * k), (v * v * (3 * 0.044715) + 1) * k
    return v * (t + 1) * 0.5, (t + 1) * 0.5 + v * (_ONE - t * t) * inner * 0.5


def _relu(v: Real) -> tuple[Real, ...]:
    return Real(np.maximum(v.value, 0), v.scale), _below(Real.of(0.0), v)


def _clamp(v: Real, low: Real, high: Real) -> tuple[Real, ...]:
    raised = Real(np.maximum(v.value, low.value), v.scale + low.scale)
    value = np.minimum(raised.value, high.value)
    under, over = _below(v, low), _below(high, raised)
    inside = _ONE - over
    return Real(value, raised.scale + high.scale), (_ONE - under) * inside, under * inside, over


def _power(v: Real, exponent: float) -> Real:
    value = v.value**exponent
    if exponent == 0:
        return Real.of(value)
    found = v.through(value, np.where(v.scale == 0, 0, exponent * v.value ** (exponent - 1)))
    if exponent == int(exponent) or abs(exponent) == 0.5:
        return found
    # It goes through a logarithm.
    return Real(value, found.scale + np.nan_to_num(np.abs(value * exponent * np.log(v.value))))


def power_rule(v: Real, exponent: float) -> tuple[Real, ...]:
    return _power(v, exponent), _power(v, exponent - 1) * exponent if exponent else Real.of(0.0)


def _of_angle(v: Real, value: Array, slope: Array) -> Real:
    """Beyond 2**30 the result may be NaN, which an S too large for float32 allows."""
    return v.through(value, np.where(np.abs(v.value) > 2.0**30, 1e60, slope))


def _sin(v: Real) -> Real:
    return _of_angle(v, np.sin(v.value), np.cos(v.value))


def _cos(v: Real) -> Real:
    return _of_angle(v, np.cos(v.value), np.sin(v.value))


def _sign(a: Real, b: Real) -> Real:
    """Of a - b."""
    return _below(b, a) - _below(a, b)


def _extreme(
    pick: Callable[[Array, Array], Array], side: float, a: Real, b: Real
) -> tuple[Real, ...]:
    """On a tie, each has half of the derivative."""
    share = _sign(a, b) * (side / 2)
    return Real(pick(a.value, b.value), a.scale + b.scale), share + 0.5, share * -1 + 0.5


def _compare(test: Callable[[Array, Array], Array], a: Real, b: Real) -> tuple[Real, ...]:
    return Real(test(a.value, b.value) * 1.0, _below(a, b).scale), Real.of(0.0), Real.of(0.0)


def _where(c: Real, a: Real, b: Real) -> tuple[Real, ...]:
    """Where rounding could decide the condition, either side passes."""
    holds, doubt = c.value != 0, np.where(c.scale > np.abs(c.value), 1 / DOUBT, 0.0)
    gap = doubt * np.nan_to_num(np.abs(a.value - b.value))
    chosen = Real(np.where(holds, a.value, b.value), np.where(holds, a.scale, b.scale) + gap)
    return chosen, Real.of(0.0), Real(holds * 1.0, doubt), Real(~holds * 1.0, doubt)


def _elu(v: Real) -> tuple[Real, ...]:
    slope = np.exp(np.minimum(v.value, 0))
    value = np.where(v.value > 0, v.value, np.expm1(np.minimum(v.value, 0)))
    return v.through(value, slope), v.through(slope, slope)


def _erf(v: Real) -> tuple[Real, ...]:
    slope = _exp(v * v * -1) * (2 / math.sqrt(math.pi))
    return v.through(np.vectorize(math.erf, otypes=[float])(v.value), slope.value), slope


# Each gives its value, and then its derivative by each argument.
RULES: dict[str, Callable[..., tuple[Real, ...]]] = {
    "+": lambda a, b: (a + b, _ONE, _ONE),
    "-": lambda a, b: (a - b, _ONE, Real.of(-1.0)),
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
    "swish": _silu,
    "sqrt": lambda v: power_rule(v, 0.5),
    "rsqrt": lambda v: power_rule(v, -0.5),
    "log": lambda v: (v.through(np.log(v.value), 1 / v.value), v.inverse()),
    "abs": lambda v: (Real(np.abs(v.value), v.scale), _sign(v, Real.of(0.0))),
    "sin": lambda v: (_sin(v), _cos(v)),
    "cos": lambda v: (_cos(v), _sin(v) * -1),
    "less": lambda a, b: _compare(np.less, a, b),
    "at_most": lambda a, b: _compare(np.less_equal, a, b),
    "where": _where,
    "sign": lambda v: (_sign(v, Real.of(0.0)).map(np.nan_to_num), Real.of(0.0)),
    "elu": _elu,
    "erf": _erf,
    "maximum": lambda a, b: _extreme(np.maximum, 1, a, b),
    "minimum": lambda a, b: _extreme(np.minimum, -1, a, b),
}

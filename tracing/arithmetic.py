"""The few operations that hardware does in its own way, in forms that work on any CPU."""

from __future__ import annotations

import enum
import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ..core.spec import Spec
from .statements import Memory, extern, loop
from .values import Operand, Trace, Value, apply, bundle, constant, select

LOG2_E = math.log2(math.e)


class Precision(enum.Enum):
    """How accurate an exponential must be. The value is the degree of its polynomial."""

    # Relative error 8e-5: far below half an ulp of a bfloat16 result, if nothing is added to it.
    HALF = 3
    # 3e-6: it takes at most a fifth of the bound for gradients.
    GRADIENT = 4
    # 8e-8: for float32 results.
    SINGLE = 5
    # Correctly rounded near 0, where float16 SiLU results lie close to ties.
    EXACT = 6


@functools.cache
def exp2_coefficients(precision: Precision, low: float) -> tuple[float, ...]:
    """A near-minimax polynomial for 2**r on [low, low + 1], constant term first."""
    nodes = low + (1 + np.polynomial.chebyshev.chebpts1(64)) / 2
    if precision is Precision.EXACT:
        rest = np.polynomial.polynomial.polyfit(
            nodes, (np.exp2(nodes) - 1) / nodes, precision.value - 1
        )
        fit = np.append(1.0, rest)
    else:
        fit = np.polynomial.polynomial.polyfit(
            nodes, np.exp2(nodes), precision.value, w=np.exp2(-nodes)
        )
    return tuple(fit.astype(np.float32).tolist())


def itemsize(dtype: str) -> int:
    return int(np.dtype(storage(dtype)).itemsize)


def storage(dtype: str) -> str:
    """The TensorIR type that holds `dtype` in memory."""
    return "uint16" if dtype.endswith("16") else "uint8" if dtype == "bool" else dtype


def llvm(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    return apply(lambda *a: tirx.call_llvm_pure_intrin(a[0].ty, name, *a), *operands)


@dataclass(frozen=True)
class SumOrder:
    """How every kernel of a formula adds up a group of channels, so that all get the same bits.

    Each `run` adjacent channels are added up first. Run r goes to the partial sum `r % partials`.
    Both are in rising order. Then the upper half of the partial sums is added to the lower half,
    until one is left.
    """

    run: int
    partials: int


def add_halves(partials: list[Value]) -> Value:
    while len(partials) > 1:
        half = len(partials) // 2
        partials = [low + high for low, high in zip(partials[:half], partials[half:], strict=True)]
    return partials[0]


class Arithmetic(ABC):
    """Conversions, fused multiply-add and the exponential. Back ends override what they can."""

    # Whether a lower precision is any cheaper.
    has_rough_exp = True

    def __init__(self, spec: Spec) -> None:
        self.dtype = spec.compute_dtype
        # A NaN that came from bfloat16 has no low bits, so rounding cannot carry out of it.
        self.short_nans = spec.dtypes == {"bfloat16"}

    @property
    @abstractmethod
    def sum_order(self) -> SumOrder: ...

    def zero(self) -> Value:
        return constant(0.0, self.dtype)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return llvm("llvm.fmuladd", a, b, c)

    def unfused(self, result: Value) -> Value:
        """`result` may be a product. The compiler must not fuse that into a later addition."""
        return result

    def polynomial(self, coefficients: tuple[float, ...], r: Value) -> Value:
        total = constant(coefficients[-1], r.dtype)
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, r, coefficient)
        return total

    def exp_negative(self, z: Value, precision: Precision) -> Value:
        """exp(-z)."""
        if z.dtype == "float64":
            return llvm("llvm.exp", z * -1.0)
        # The ends give exponent fields 255 and 0, so the result saturates to inf and 0.
        low, high = -128 / LOG2_E, 127 / LOG2_E
        # In this form a NaN passes.
        z = select(z > high, high, z)
        z = select(z < low, low, z)
        # Adding 1.5 * 2**23 rounds to an integer and leaves it, biased, in the low bits.
        magic = 1.5 * 2**23 + 127
        shifted = self.fma(z, -LOG2_E, magic)
        fraction = self.fma(z, -LOG2_E, magic - shifted)
        power = (shifted.bits_as("uint32") << 23).bits_as("float32")
        return self.polynomial(exp2_coefficients(precision, -0.5), fraction) * power

    def divide(self, a: Operand, b: Value, precision: Precision) -> Value:
        return constant(a, b.dtype) / b

    def exp(self, v: Value, precision: Precision) -> Value:
        if v.dtype == "float64":
            return self.exp_negative(v * -1.0, precision)
        # `exp_negative` may overflow from 88.4 on, and the exponential does so only at 88.7.
        large = v > 64.0
        lower = self.exp_negative(select(large, 1.0 - v, v * -1.0), precision)
        return select(large, lower * math.e, lower)

    def sigmoid(self, v: Value, precision: Precision, times: Operand = 1.0) -> Value:
        return self.divide(times, 1.0 + self.exp_negative(v, precision), precision)

    def tanh(self, v: Value, precision: Precision) -> Value:
        if v.dtype == "float64":
            return _from_library("tanh", v)
        # Near 0 the subtraction would lose the leading bits, and the series is exact enough.
        series = v * self.polynomial((1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835), square := v * v)
        return select(square < 1 / 16, series, self.sigmoid(v + v, precision, times=2.0) - 1.0)

    def erf(self, v: Value, precision: Precision) -> Value:
        if v.dtype == "float64":
            return _from_library("erf", v)
        # Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
        t = self.divide(1.0, self.fma(select(v < 0.0, v * -1.0, v), 0.3275911, 1.0), precision)
        series = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
        tail = self.polynomial(series, t) * self.exp_negative(v * v, precision)
        return select(v < 0.0, tail - 1.0, 1.0 - tail)

    def log1p(self, v: Value, precision: Precision) -> Value:
        """For v from -1/2 to 1, as 2 atanh(v / (2 + v))."""
        ratio, terms = self.divide(v, v + 2.0, precision), 17 if v.dtype == "float64" else 7
        return ratio * self.polynomial(tuple(2 / (2 * i + 1) for i in range(terms)), ratio * ratio)

    def sqrt(self, v: Value, precision: Precision) -> Value:
        return llvm("llvm.sqrt", v)

    def rsqrt(self, v: Value, precision: Precision) -> Value:
        return constant(1.0, v.dtype) / self.sqrt(v, precision)

    def log(self, v: Value, precision: Precision) -> Value:
        if v.dtype == "float64":
            return _from_library("log", v)
        # v is 2**exponent times a mantissa between the square roots of 1/2 and of 2.
        subnormal = v < 2.0**-126
        bits = select(subnormal, v * 2.0**23, v).bits_as("int32")
        exponent = ((bits - 0x3F3504F3) >> 23).let()
        mantissa = (bits - (exponent << 23)).bits_as("float32")
        power = exponent.cast("float32") - select(subnormal, constant(23.0, v.dtype), 0.0)
        found = self.fma(power, math.log(2), self.log1p(mantissa - 1.0, precision))
        special = select(v.eq(0.0), -math.inf, select(v > 0.0, v, math.nan))
        return select((v > 0.0) & (v < math.inf), found, special)

    def sin(self, v: Value, precision: Precision) -> Value:
        return _from_library("sin", v) if v.dtype == "float64" else self._sine(v, 0.0)

    def cos(self, v: Value, precision: Precision) -> Value:
        return _from_library("cos", v) if v.dtype == "float64" else self._sine(v, 0.25)

    def _sine(self, v: Value, extra_turns: float) -> Value:
        """The angle is reduced in float64, to within a quarter turn of 0, for the series. Beyond
        2**30 that loses digits which the result needs, so it is NaN."""
        turns = v.cast("float64") * (0.5 / math.pi) + extra_turns
        # Adding this rounds to an integer.
        large = 1.5 * 2.0**52
        rest = turns - ((turns + large) - large)
        rest = select(rest > 0.25, 0.5 - rest, select(rest < -0.25, -0.5 - rest, rest))
        angle = select(v * v > 2.0**60, math.nan, (rest * (2 * math.pi)).cast("float32"))
        series = tuple((-1) ** i / math.factorial(2 * i + 1) for i in range(7))
        return angle * self.polynomial(series, angle * angle)

    def rounded(self, value: Value, dtype: str) -> Value:
        return self.widen(self.narrow(value, dtype), dtype)

    def widen(self, stored: Value, dtype: str) -> Value:
        """From the storage of `dtype` to the compute type, exactly."""
        if dtype == "bfloat16":
            stored = self.from_bfloat16(stored)
        elif dtype == "float16":
            stored = self.from_float16(stored)
        return stored.cast(self.dtype)

    def narrow(self, value: Value, dtype: str) -> Value:
        """To the storage of `dtype`, rounded once, to nearest even."""
        if not dtype.endswith("16"):
            return value.cast(dtype)
        if value.dtype == "float64":
            value = _round_to_odd(value)
        return self.to_bfloat16(value) if dtype == "bfloat16" else self.to_float16(value)

    def from_bfloat16(self, stored: Value) -> Value:
        return (stored.cast("uint32") << 16).bits_as("float32")

    def from_float16(self, stored: Value) -> Value:
        return stored.bits_as("float16").cast("float32")

    def to_bfloat16(self, value: Value) -> Value:
        return (self.round_high_half(value) >> 16).cast("uint16")

    def round_high_half(self, value: Value) -> Value:
        bits = value.bits_as("uint32")
        rounded = bits + ((bits >> 16) & 1) + 0x7FFF
        return rounded if self.short_nans else select(value.eq(value), rounded, 0x7FC00000)

    def to_float16(self, value: Value) -> Value:
        return value.cast("float16").bits_as("uint16")


def _from_library(name: str, value: Value) -> Value:
    """A float64 function of the C library, one lane at a time."""
    results = []
    for item in value:
        lanes = Memory.allocate("float64", value.lanes)
        lanes.store(0, item)
        for i in loop(value.lanes):
            lanes.store(i, extern("float64", name, lanes.load(i)))
        results.append(lanes.load(0, value.lanes))
    return bundle(results)


def _round_to_odd(value: Value) -> Value:
    """To float32, keeping a sticky last bit, so that rounding it again equals rounding once."""
    near = value.cast("float32")
    back = near.cast("float64")
    bits = near.bits_as("uint32")
    overshot = ((value > 0.0) & (back > value)) | ((value < 0.0) & (back < value))
    odd = select(overshot, bits - 1, bits) | 1
    return select((back < value) | (back > value), odd, bits).bits_as("float32")


def arithmetic() -> Arithmetic:
    """The arithmetic of the program being traced."""
    found: Arithmetic = Trace.current().arithmetic
    return found

"""Arithmetic on a GPU, and how elements lie in 32-bit words."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import backend, tirx

from ...core.spec import DTYPES, LAST, STEP_OPS, Spec
from ...core.targets import Target
from ...tracing.arithmetic import LOG2_E, Arithmetic, Precision, SumOrder, arithmetic
from ...tracing.values import Operand, Value, apply, bundle, matched, select
from ..convolution import summed_groups, widest_vector
from .ptx import WARP, each_item, ptx

# The most that one load or store moves.
ACCESS_BYTES = 16
# The most elements in one, since the narrowest take two bytes.
MAX_ACCESS_ELEMENTS = ACCESS_BYTES // 2
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
# A thread's weights and windows may take about so many registers.
_FILTER_REGISTERS = 72


def channel_registers(spec: Spec) -> int:
    """A channel holds its taps, its history and two registers for each operand, and two more.
    Backward holds their gradients too."""
    copies = 2 if spec.op == "backward" else 1
    return copies * (spec.width + spec.history + 2 + 2 * len(spec.formula.operands))


def vector_sizes(spec: Spec) -> tuple[int, ...]:
    """How many channels a thread may take, most first. A formula with sums has no choice, since
    that decides their order."""
    per_access = ACCESS_BYTES // DTYPES[spec.dtype].itemsize
    most = min(per_access, _FILTER_REGISTERS // channel_registers(spec))
    fitting = [n for n in (8, 4, 2) if n <= most]
    # `widest_vector` narrows a size until no vector straddles two of the formula's parts or groups.
    sizes = tuple(dict.fromkeys(widest_vector(spec, n) for n in (*fitting, 1)[:2]))
    if not (groups := summed_groups(spec)):
        # A warp adds up a head's gradient, so this many let it take heads of 128 channels.
        sums_heads = spec.op == "backward" and spec.formula.taps and spec.history <= 3
        return tuple(dict.fromkeys([widest_vector(spec, 4), *sizes])) if sums_heads else sizes
    # Widen it, so that one warp holds a whole group. If narrowing prevents that, no template
    # takes it. A group with no size is the whole row, which asks for the widest vector.
    largest = math.lcm(*(group.size or MAX_ACCESS_ELEMENTS * WARP for group in groups))
    needed = next((n for n in (1, 2, 4) if n * WARP >= largest), MAX_ACCESS_ELEMENTS)
    return (max(sizes[0], widest_vector(spec, needed)),)


class Gpu(Arithmetic):
    has_rough_exp = False

    def __init__(self, spec: Spec, target: Target) -> None:
        super().__init__(spec)
        # The compiler's child starts with none of TVM's back ends for devices.
        backend.load("cuda")
        self.spec = spec
        self.sm = target.sm
        # A GPU's own NaN has every low bit set.
        self.short_nans = False
        # B200 and its kin have instructions on pairs of float32, which round as single ones do. A
        # pair is two adjacent registers, which suits channels but not a window that slides.
        self.has_pairs = self.sm // 10 == 10 and spec.layout == LAST and spec.op not in STEP_OPS

    @property
    def sum_order(self) -> SumOrder:
        return SumOrder(run=vector_sizes(self.spec)[0], partials=WARP)

    def _in_pairs(self, name: str, *operands: Operand) -> Value | None:
        """The instruction `name` on every two items, if that is possible."""
        values = matched(operands)
        if not self.has_pairs or len(values[0]) % 2 or values[0].type != "float32":
            return None
        pairs = (
            each_item("mov.b64", "uint64", bundle(words[::2]), bundle(words[1::2]))
            for words in (list(value.let().bits_as("uint32")) for value in values)
        )
        results = each_item(f"{name}.rn.f32x2", "uint64", *pairs)
        words = (word for pair in results for word in ptx("mov.b64", ["uint32"] * 2, pair))
        return bundle(words).bits_as("float32")

    def _product(self, a: Operand, b: Value) -> Value:
        paired = self._in_pairs("mul", a, b)
        return a * b if paired is None else paired

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        if (paired := self._in_pairs("fma", a, b, c)) is not None:
            return paired
        return apply(lambda *terms: tirx.call_pure_extern("float32", "fmaf", *terms), a, b, c)

    # These two flush subnormals, which saves six instructions an element. What that loses is
    # below 2**-126 of the dividend, and so far within the accuracy rule.
    def exp_negative(self, z: Value, precision: Precision) -> Value:
        return each_item("ex2.approx.ftz.f32", "float32", self._product(-LOG2_E, z))

    def divide(self, a: Operand, b: Value, precision: Precision) -> Value:
        inverse = each_item("rcp.approx.ftz.f32", "float32", b)
        return inverse if isinstance(a, float) and a == 1 else self._product(a, inverse)

    def exp(self, v: Value, precision: Precision) -> Value:
        return self.exp_negative(v * -1.0, precision)

    def sqrt(self, v: Value, precision: Precision) -> Value:
        return each_item("sqrt.approx.f32", "float32", v)

    def rsqrt(self, v: Value, precision: Precision) -> Value:
        return each_item("rsqrt.approx.f32", "float32", v)

    def sigmoid(self, v: Value, precision: Precision, times: Operand = 1.0) -> Value:
        if precision is not Precision.EXACT:
            power = self.exp_negative(v, precision)
            paired = self._in_pairs("add", power, 1.0)
            return self.divide(times, 1.0 + power if paired is None else paired, precision)
        # Near 0 the series is exact to the last bit, in a quarter of the instructions that an
        # exact exponential and division take.
        square = v * v
        series = self.fma(v, self.fma(square, -1 / 48, 1 / 4), 1 / 2)
        return select(square < 1 / 256, series, super().sigmoid(v, precision)) * times

    def from_float16(self, stored: Value) -> Value:
        return each_item("cvt.f32.f16", "float32", stored)

    def to_float16(self, value: Value) -> Value:
        return each_item("cvt.rn.f16.f32", "uint16", value)

    def to_bfloat16(self, value: Value) -> Value:
        if self.sm < 80:
            return super().to_bfloat16(value.let())
        return each_item("cvt.rn.bf16.f32", "uint16", value)

    def unpack(self, word: Value, dtype: str) -> list[Value]:
        """The elements in one word."""
        if dtype == "float32":
            return [word.bits_as("float32")]
        if dtype == "bfloat16":
            return [half.let().bits_as("float32") for half in (word << 16, word & 0xFFFF0000)]
        return [self.from_float16(half) for half in ptx("mov.b32", ["uint16"] * 2, word)]

    def pack(self, elements: Sequence[Value], dtype: str) -> list[Value]:
        """The words that hold these elements, rounded to `dtype`."""
        if dtype == "float32":
            return [element.let().bits_as("uint32") for element in elements]
        if self.sm < 80:
            return join_halves([self.narrow(element, dtype) for element in elements])
        low, high = bundle(elements[::2]), bundle(elements[1::2])
        return list(each_item(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", "uint32", high, low))


def join_halves(halves: Sequence[Value]) -> list[Value]:
    """16-bit elements, two to a word."""
    return list(each_item("mov.b32", "uint32", bundle(halves[::2]), bundle(halves[1::2])))


def gpu() -> Gpu:
    found = arithmetic()
    assert isinstance(found, Gpu)
    return found

"""Arithmetic on a GPU."""

from __future__ import annotations

from tvm import tirx

from ...core.spec import Spec
from ...core.targets import Target
from ...tracing.arithmetic import LOG2_E, Arithmetic, Grade, arithmetic
from ...tracing.values import Operand, Value, apply, bundle, emit, select
from .ptx import pure

WARP = 32
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


class Gpu(Arithmetic):
    graded = False

    def __init__(self, spec: Spec, target: Target) -> None:
        super().__init__(spec)
        self.sm = target.sm
        # A GPU's own NaN has every low bit set.
        self.short_nans = False

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return apply(lambda *terms: tirx.call_pure_extern("float32", "fmaf", *terms), a, b, c)

    # These two flush subnormals, which saves six instructions an element. What that loses is
    # below 2**-126 of the dividend, and so far within the accuracy rule.
    def exp_negative(self, z: Value, grade: Grade) -> Value:
        return pure("ex2.approx.ftz.f32 %0, %1", "float32", z * -LOG2_E)

    def divide(self, a: Operand, b: Value, grade: Grade) -> Value:
        inverse = pure("rcp.approx.ftz.f32 %0, %1", "float32", b)
        return inverse if isinstance(a, float) and a == 1 else a * inverse

    def exp(self, v: Value, grade: Grade) -> Value:
        return self.exp_negative(v * -1.0, grade)

    def sigmoid(self, v: Value, grade: Grade, times: Operand = 1.0) -> Value:
        if grade is not Grade.EXACT:
            return super().sigmoid(v, grade, times)
        # Near 0 the series is exact to the last bit, in a quarter of the instructions that an
        # exact exponential and division take.
        square = v * v
        series = self.fma(v, self.fma(square, -1 / 48, 1 / 4), 1 / 2)
        return select(square < 1 / 256, series, super().sigmoid(v, grade)) * times

    def from_float16(self, stored: Value) -> Value:
        return pure("cvt.f32.f16 %0, %1", "float32", stored)

    def to_float16(self, value: Value) -> Value:
        return pure("cvt.rn.f16.f32 %0, %1", "uint16", value)

    def to_bfloat16(self, value: Value) -> Value:
        if self.sm < 80:
            return super().to_bfloat16(value.let())
        return pure("cvt.rn.bf16.f32 %0, %1", "uint16", value)

    def unpack(self, word: Value, dtype: str) -> list[Value]:
        """The elements in 32 bits of memory."""
        if dtype == "float32":
            return [word.bits_as("float32")]
        if dtype == "bfloat16":
            return [half.let().bits_as("float32") for half in (word << 16, word & 0xFFFF0000)]
        return [
            pure(
                f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, %1; cvt.f32.f16 %0, {h}; }}", "float32", word
            )
            for h in "ab"
        ]

    def pack(self, value: Value, dtype: str) -> list[Value]:
        """The words of memory that hold these elements."""
        if dtype == "float32":
            return list(value.let().bits_as("uint32"))
        low, high = (bundle(list(value)[i::2]) for i in (0, 1))
        if self.sm >= 80:
            return list(pure(f"cvt.rn.{_PTX_TYPES[dtype]}x2.f32 %0, %1, %2", "uint32", high, low))
        low, high = (self.narrow(half, dtype).cast("uint32") for half in (low, high))
        return list((low | (high << 16)).let())


ARITHMETIC = Gpu


def gpu() -> Gpu:
    found = arithmetic()
    assert isinstance(found, Gpu)
    return found


def barrier() -> None:
    emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

"""Arithmetic on a GPU."""

from __future__ import annotations

from tvm import tirx

from ...core.spec import Spec
from ...core.targets import Target
from ...tracing.arithmetic import LOG2_E, Arithmetic, Grade
from ...tracing.values import Operand, Value, apply, emit

WARP = 32


def _intrinsic(name: str, *operands: Operand) -> Value:
    return apply(lambda *a: tirx.call_pure_extern("float32", name, *a), *operands)


class Gpu(Arithmetic):
    def __init__(self, spec: Spec, target: Target) -> None:
        super().__init__(spec)
        self.sm = target.sm

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        return _intrinsic("fmaf", a, b, c)

    def exp_negative(self, z: Value, grade: Grade) -> Value:
        if grade is Grade.EXACT:
            return super().exp_negative(z, grade)
        return _intrinsic("exp2f", z * -LOG2_E)

    def divide(self, a: Operand, b: Value, grade: Grade) -> Value:
        if grade is Grade.EXACT:
            return super().divide(a, b, grade)
        return _intrinsic("__fdividef", a, b)

    def to_bfloat16(self, value: Value) -> Value:
        return value.cast("bfloat16").bits_as("uint16")


ARITHMETIC = Gpu


def barrier() -> None:
    emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

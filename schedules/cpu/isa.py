"""What each CPU instruction set does better, or worse, than the portable arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from ...core.spec import DTYPES, SAME_BITS_OPS, Spec
from ...core.targets import Target
from ...tracing.arithmetic import (
    LOG2_E,
    Arithmetic,
    Precision,
    SumOrder,
    arithmetic,
    exp2_coefficients,
    itemsize,
    llvm,
)
from ...tracing.statements import Memory, choose, extern
from ...tracing.values import Int, Operand, Value, bundle, constant, emit, select, shuffle
from ..convolution import widest_vector

CACHE_LINE = 64
# AVX-512's rounding operand for "as MXCSR says".
_CURRENT_ROUNDING = 4
# vreduce's immediates: round to nearest or down, with the precision exception suppressed.
_REDUCE_NEAREST, _REDUCE_FLOOR = 8, 9
_LLVM_TYPES = {"float32": "float", "float64": "double", "uint16": "i16"}
# LLVM would refuse the intrinsic for a target that does not require the instruction.
_CONVERT = """
@cs_has_bfloat16 = external hidden global i32
declare <16 x i1> @llvm.x86.avx512.fpclass.ps.512(<16 x float>, i32 immarg)
define i32 @cs_can_convert() alwaysinline {
  %r = load i32, ptr @cs_has_bfloat16, !invariant.load !{}
  ret i32 %r
}
define i32 @cs_has_subnormal(<16 x float> %a, <16 x float> %b) alwaysinline {
  %in_a = call <16 x i1> @llvm.x86.avx512.fpclass.ps.512(<16 x float> %a, i32 32)
  %in_b = call <16 x i1> @llvm.x86.avx512.fpclass.ps.512(<16 x float> %b, i32 32)
  %lanes = or <16 x i1> %in_a, %in_b
  %bits = bitcast <16 x i1> %lanes to i16
  %r = zext i16 %bits to i32
  ret i32 %r
}
define <32 x i16> @cs_convert(<16 x float> %a, <16 x float> %b) alwaysinline {
  %r = call <32 x i16> asm sideeffect "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v"
    (<16 x float> %a, <16 x float> %b) nounwind memory(inaccessiblemem: readwrite)
  ret <32 x i16> %r
}"""
_OPAQUE = """
define i64 @cs_opaque(i64 %v) alwaysinline {
  %r = call i64 asm "", "=r,0"(i64 %v) nounwind memory(none)
  ret i64 %r
}"""
_ALIGN_STACK = """
define void @cs_align_stack() alwaysinline {
  %p = alloca i8, align 64
  call void asm sideeffect "", "r"(ptr %p)
  ret void
}"""


def native_lanes(spec: Spec, target: Target) -> int:
    return target.vector_bytes // DTYPES[spec.compute_dtype].itemsize


def summing_lanes(spec: Spec, target: Target) -> int:
    """How many partial sums a group of channels has. Two registers are one load of 16-bit data."""
    registers = 2 if DTYPES[spec.dtype].itemsize == 2 and not spec.formula.taps else 1
    is_narrow = spec.width <= 4 and spec.history <= 8
    return widest_vector(spec, native_lanes(spec, target) * (registers if is_narrow else 1))


def _avx512(name: str, operands: list[Value], arguments: Callable[..., list[object]]) -> Value:
    """A float32x16 instruction, applied to each register of wider vectors, or to narrower ones."""

    def one(*vectors: Value) -> Value:
        if vectors[0].lanes == 1:
            return shuffle(one(*(scalar.spread(16) for scalar in vectors)), [0])
        if (lanes := vectors[0].lanes) < 16:
            repeated = (shuffle(v, [i % lanes for i in range(16)]) for v in vectors)
            return shuffle(one(*repeated), range(lanes))
        registers = []
        for start in range(0, vectors[0].lanes, 16):
            parts = [v if v.lanes == 16 else shuffle(v, range(start, start + 16)) for v in vectors]
            call = tirx.call_llvm_pure_intrin(
                "float32x16", f"llvm.x86.avx512.{name}", *arguments(*(p.expr for p in parts))
            )
            registers.append(Value([call], "float32", 16).let())
        whole = range(vectors[0].lanes)
        return registers[0] if len(registers) == 1 else shuffle(bundle(registers), whole)

    return bundle(map(one, *operands))


class Cpu(Arithmetic):
    def __init__(self, spec: Spec, target: Target) -> None:
        super().__init__(spec)
        self.lanes = native_lanes(spec, target)
        self._sum_order = SumOrder(run=1, partials=summing_lanes(spec, target))
        self._promises_same_bits = spec.op in SAME_BITS_OPS
        self.avx512 = "avx512f" in target.requires
        self.avx2 = "avx2" in target.requires
        is_bfloat16 = spec.dtype == "bfloat16" and self.dtype == "float32"
        self.splits_bfloat16 = is_bfloat16 and not spec.geometry
        self.x86 = target.machine == "x86_64"
        # LLVM IR that codegen links in, for single instructions that TensorIR cannot ask for.
        self.imports: dict[str, str] = {}

    @property
    def sum_order(self) -> SumOrder:
        return self._sum_order

    def unfused(self, result: Value) -> Value:
        """LLVM fuses wherever it sees both operations, and that differs from loop to loop. So a
        token's bits would depend on its place. Gradients and dense layers make no such promise."""
        return llvm("llvm.arithmetic.fence", result) if self._promises_same_bits else result

    def _has_own_functions(self, value: Value) -> bool:
        """AVX-512's instructions round in their own way, so a scalar takes them too."""
        return self.avx512 and value.dtype == "float32"

    def exp_negative(self, z: Value, precision: Precision) -> Value:
        """exp(-z) as 2**t: a polynomial in the fraction of t, scaled by its integer part."""
        if not self._has_own_functions(z):
            return super().exp_negative(z, precision)
        all_lanes, rounding = tirx.const(-1, "int16"), tirx.const(_CURRENT_ROUNDING)
        # vreduce subtracts an integer from t, and its flags say which: the nearest, or the floor.
        flags, least_fraction = (
            (tirx.const(_REDUCE_NEAREST), -0.5)
            if precision is Precision.EXACT
            else (tirx.const(_REDUCE_FLOOR), 0.0)
        )
        t = z * -LOG2_E
        fraction = _avx512("mask.reduce.ps.512", [t], lambda a: [a, flags, a, all_lanes, rounding])
        mantissa = self.polynomial(exp2_coefficients(precision, least_fraction), fraction)
        # vscalef multiplies by 2**floor(power) and saturates, so t needs no clamp.
        power = self.fma(fraction, -1.0, t) if precision is Precision.EXACT else t
        return _avx512(
            "mask.scalef.ps.512", [mantissa, power], lambda a, b: [a, b, a, all_lanes, rounding]
        )

    def exp(self, v: Value, precision: Precision) -> Value:
        if self._has_own_functions(v):
            return self.exp_negative(v * -1.0, precision)
        return super().exp(v, precision)

    def divide(self, a: Operand, b: Value, precision: Precision) -> Value:
        if self._has_own_functions(b) and precision is Precision.HALF:
            return a * _avx512("rcp14.ps.512", [b], lambda v: [v, v, tirx.const(-1, "int16")])
        return super().divide(a, b, precision)

    def _is_split(self, value: Value) -> bool:
        """Two registers of bfloat16 compute with their even lanes first, and then the odd ones.
        A shift and a mask then widen 16-bit pairs, with no shuffle."""
        return self.splits_bfloat16 and value.lanes == 2 * self.lanes

    def from_memory_order(self, value: Value) -> Value:
        """Put the lanes in the order in which they are computed."""
        if not self._is_split(value):
            return value
        order = [*range(0, value.lanes, 2), *range(1, value.lanes, 2)]
        return bundle(shuffle(item, order) for item in value)

    def to_memory_order(self, value: Value) -> Value:
        if not self._is_split(value):
            return value
        order = [i // 2 + i % 2 * self.lanes for i in range(value.lanes)]
        return bundle(shuffle(item, order) for item in value)

    def _halves(self, value: Value) -> tuple[Value, Value]:
        low, high = (range(start, start + self.lanes) for start in (0, self.lanes))
        return bundle(shuffle(v, low) for v in value), bundle(shuffle(v, high) for v in value)

    def _joined(self, low: Value, high: Value) -> Value:
        pairs = zip(low, high, strict=True)
        return bundle(shuffle(bundle(pair), range(2 * self.lanes)) for pair in pairs)

    def widen(self, stored: Value, dtype: str) -> Value:
        if dtype != "bfloat16" or not self._is_split(stored):
            return self.from_memory_order(super().widen(stored, dtype))
        pairs = stored.bits_as("uint32", self.lanes)
        return self._joined(pairs << 16, pairs & 0xFFFF0000).bits_as("float32")

    def broadcast(self, stored: Value, dtype: str, lanes: int) -> Value:
        """Widen scalars that every lane needs. They may be left as scalars."""
        if dtype != "bfloat16" or self.dtype != "float32":
            return self.widen(stored, dtype)
        # A broadcast from memory and a shift, in place of four instructions.
        pairs = stored.spread(2 * self.lanes).bits_as("uint32", self.lanes)
        widened = (pairs << 16).bits_as("float32")
        return bundle(shuffle(item, [i % self.lanes for i in range(lanes)]) for item in widened)

    def narrow(self, value: Value, dtype: str) -> Value:
        if dtype != "bfloat16" or not self._is_split(value):
            return super().narrow(self.to_memory_order(value), dtype)
        value = value if self.short_nans else select(value.eq(value), value, math.nan)
        even, odd = self._halves(value.bits_as("uint32").let())
        # All lanes are rounded at once, as 16-bit high and low halves.
        high, low = (
            (first | second).bits_as("uint16", value.lanes).let()
            for first, second in ((even >> 16, odd & 0xFFFF0000), (even & 0xFFFF, odd << 16))
        )
        # To nearest, ties to even: 0x8000 is half a step, and an odd high half tips a tie up.
        return select((low | (high & 1)) > 0x8000, high + 1, high)

    def narrow_by_instruction(self, value: Value, dtype: str) -> Value:
        """`narrow` by AVX512_BF16, on a CPU that turns out to have it. That flushes subnormals,
        so a block with one in it is rounded in the usual way, and keeps its bits."""
        if dtype != "bfloat16" or not (self.avx512 and self._is_split(value)):
            return self.narrow(value, dtype)
        self.imports["cs_convert"] = _CONVERT

        pairs = list(zip(*self._halves(value), strict=True))

        def converted() -> Value:
            stored = bundle(extern("uint16x32", "cs_convert", *pair) for pair in pairs)
            return self.to_memory_order(Value(stored.items, "uint16", 32))

        usable = extern("int32", "cs_can_convert").ne(0)
        for pair in pairs:
            usable &= extern("int32", "cs_has_subnormal", *pair).eq(0)
        return choose(usable, converted, lambda: self.narrow(value, dtype))

    def rounded(self, value: Value, dtype: str) -> Value:
        if dtype != "bfloat16" or value.dtype != "float32":
            return super().rounded(value, dtype)
        return (self.round_high_half(value) & 0xFFFF0000).bits_as("float32")

    def from_float16(self, stored: Value) -> Value:
        if self.avx2 or not self.x86:
            return super().from_float16(stored)
        # Without F16C, LLVM would call a library function for each lane.
        bits = stored.cast("uint32")
        magnitude = (bits & 0x7FFF) << 13
        # 2**112 corrects the exponent's bias. From 0x0F800000 on, it is an infinity or a NaN.
        finite = (magnitude.bits_as("float32") * 2.0**112).bits_as("uint32")
        result = select(magnitude >= 0x0F800000, magnitude | 0x7F800000, finite)
        return (result | ((bits & 0x8000) << 16)).bits_as("float32")

    def to_float16(self, value: Value) -> Value:
        if self.avx2 or not self.x86:
            return super().to_float16(value)
        bits = value.bits_as("uint32")
        magnitude = bits & 0x7FFFFFFF
        # As float32 bits: 0x38000000 is the difference of the exponent biases, 0x38800000 the least
        # normal float16, 0x47800000 is 65536, and 0x3F000000 is 0.5. The 13 bits that are dropped
        # round to nearest even. 0x7E00 and 0x7C00 are float16's NaN and infinity.
        normal = (magnitude - 0x38000000 + 0xFFF + ((magnitude >> 13) & 1)) >> 13
        # Adding 0.5 makes the hardware round a subnormal at its last bit.
        subnormal = (magnitude.bits_as("float32") + 0.5).bits_as("uint32") - 0x3F000000
        special = select(magnitude > 0x7F800000, constant(0x7E00, "uint32"), 0x7C00)
        finite = select(magnitude < 0x38800000, subnormal, normal)
        result = select(magnitude >= 0x47800000, special, finite)
        return (result | ((bits >> 16) & 0x8000)).cast("uint16")

    def align(self, low: Value, high: Value, lane: int) -> Value:
        """The vector that starts at `lane` of `low` and continues into `high`."""
        if lane in (0, low.lanes):
            return high if lane else low
        if self._is_split(low):
            # The halves hold the even and the odd lanes. Each moves half as far, and an odd shift
            # swaps them.
            even, odd = zip(self._halves(low), self._halves(high), strict=True)
            one, other = (odd, even) if lane % 2 else (even, odd)
            return self._joined(self.align(*one, lane // 2), self.align(*other, (lane + 1) // 2))
        if not (self.avx512 and low.dtype == "float32" and low.lanes % 16 == 0):
            return shuffle(bundle([low, high]), range(lane, lane + low.lanes))
        # valignd has no intrinsic. For floats LLVM would choose vpermt2ps, whose index registers
        # and copies cost the backward pass a tenth of its speed.
        first, shift = divmod(lane, 16)
        registers = [
            shuffle(v, range(i, i + 16)) for v in (low, high) for i in range(0, v.lanes, 16)
        ]
        name = f"cs_align_{shift}"
        self.imports[name] = (
            f"define <16 x float> @{name}(<16 x float> %a, <16 x float> %b) alwaysinline {{\n"
            f'  %r = call <16 x float> asm "valignd $${shift}, $1, $2, $0", "=v,v,v"'
            "(<16 x float> %a, <16 x float> %b) nounwind memory(none)\n  ret <16 x float> %r\n}"
        )
        pairs = (registers[first + i : first + i + 2] for i in range(low.lanes // 16))
        shifted = bundle(extern("float32x16", name, *pair) for pair in pairs)
        return shuffle(Value(shifted.items, "float32", 16), range(low.lanes))

    def register_lanes(self, dtype: str) -> int:
        return self.lanes * itemsize(self.dtype) // itemsize(dtype)

    def has_masks(self, dtype: str) -> bool:
        return self.avx512 or (self.avx2 and itemsize(dtype) >= 4)

    def masked_load(self, memory: Memory, offset: Int, mask: Value) -> Value:
        """The other lanes are zero, and their memory is not read."""
        zeros = constant(0, memory.dtype).spread(mask.lanes)
        load = tirx.call_llvm_intrin(
            zeros.type, "llvm.masked.load", memory.pointer(offset), mask.expr, zeros.expr
        )
        return Value([load], memory.dtype, mask.lanes)

    def bits_of(self, mask: Value) -> Value:
        """An integer with a bit for each lane."""
        name, lanes = f"cs_bits_{mask.lanes}", mask.lanes
        widened = f"zext i{lanes} %b to i64" if lanes < 64 else "add i64 %b, 0"
        self.imports[name] = (
            f"define i64 @{name}(<{lanes} x i8> %bytes) alwaysinline {{\n"
            f"  %m = icmp ne <{lanes} x i8> %bytes, zeroinitializer\n"
            f"  %b = bitcast <{lanes} x i1> %m to i{lanes}\n  %r = {widened}\n  ret i64 %r\n}}"
        )
        return extern("int64", name, select(mask, constant(1, "uint8"), 0))

    @contextmanager
    def in_memory_order(self) -> Iterator[None]:
        """Within it, no vector has its lanes split."""
        usual, self.splits_bfloat16 = self.splits_bfloat16, False
        yield
        self.splits_bfloat16 = usual

    def prefetch(self, memory: Memory, offset: Int, size: int, level: int = 1) -> None:
        """Start loading `size` elements into the cache of that level."""
        for line in range(0, size, CACHE_LINE // itemsize(memory.dtype)):
            # A read, its locality (3 for L1, 2 for L2), and the data cache.
            flags = map(tirx.const, (0, 4 - level, 1))
            call = tirx.call_llvm_intrin(
                "void", "llvm.prefetch", memory.pointer(offset + line), *flags
            )
            emit(tirx.Evaluate(call))

    def stream(self, memory: Memory, offset: Int, value: Value) -> None:
        """Store past the cache. The address must be a multiple of `stream_alignment`."""
        name, kind = f"cs_stream_{value.type}", f"<{value.lanes} x {_LLVM_TYPES[value.dtype]}>"
        alignment = min(CACHE_LINE, value.lanes * itemsize(value.dtype))
        self.imports[name] = (
            f"define void @{name}(ptr %p, {kind} %v) alwaysinline {{\n"
            f"  store {kind} %v, ptr %p, align {alignment}, !nontemporal !{{i32 1}}\n  ret void\n}}"
        )
        extern("void", name, memory.pointer(offset), value)

    def align_stack(self) -> None:
        """Unless a function has an aligned variable, LLVM spills vectors across cache lines."""
        self.imports["cs_align_stack"] = _ALIGN_STACK
        extern("void", "cs_align_stack")

    def opaque(self, value: Value) -> Value:
        """The same integer, which LLVM cannot see through. Where an inner loop starts from an
        outer one's counter, it would keep a pointer for every row of every tensor, and spill."""
        self.imports["cs_opaque"] = _OPAQUE
        return extern("int64", "cs_opaque", value)

    def fence(self) -> None:
        """Order streaming stores before the stores that publish them to other threads."""
        if self.x86:
            emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.sfence")))


def cpu() -> Cpu:
    found = arithmetic()
    assert isinstance(found, Cpu)
    return found

"""Vectors over tensors of any stride and length."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tvm import tirx

from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Memory, Variable, loop, otherwise, when
from ...tracing.tensors import Channels, Row, Tensor
from ...tracing.values import Condition, Int, Value, bundle, constant, emit, lane_numbers, shuffle
from .isa import cpu

# More columns than this are gathered rather than transposed in registers.
_MAX_TRANSPOSE = 13


def first_lanes(lanes: int, count: Int) -> Value:
    return lane_numbers(lanes) < constant(count).cast("int32")


def add_lanes(value: Value) -> Value:
    while value.lanes > 1:
        half = value.lanes // 2
        value = shuffle(value, range(half)) + shuffle(value, range(half, 2 * half))
    return value


def load_some(
    tensor: Tensor, offset: Value, stride: Value, count: Value, lanes: int, skipped: Int = 0
) -> Value:
    """`count` elements, `stride` apart, without the first `skipped`. The other lanes are zero, and
    their memory is not read."""
    memory, offset = tensor.memory, offset.let()
    zeros = constant(0, memory.dtype).spread(lanes)
    stored = Variable()
    masked = cpu().has_masks(memory.dtype)
    with when(stride.eq(1) & constant(skipped).eq(0) & (count.eq(lanes) | masked)):
        if masked:
            stored.set(cpu().masked_load(memory, offset, first_lanes(lanes, count)))
        else:
            stored.set(memory.load(offset, lanes))
    with otherwise():
        staging = Memory.allocate(memory.dtype, lanes)
        staging.store(0, zeros)
        for i in loop(skipped, count):
            staging.store(i, memory.load(offset + i * stride))
        stored.set(staging.load(0, lanes))
    return arithmetic().widen(stored.get(), tensor.dtype)


def store_some(
    tensor: Tensor, offset: Value, stride: Value, count: Value, value: Value, skipped: Int = 0
) -> None:
    """The lanes from `skipped` to `count`, `stride` apart. No other memory is written."""
    memory, offset, lanes = tensor.memory, offset.let(), value.lanes
    stored = Variable(arithmetic().narrow(value, tensor.dtype)).get()
    # AVX2 has masked stores too, but on AMD they are slower than the loop.
    # Where LLVM can tell that one 16-bit lane is left, it makes a masked store write 32 bits.
    masked: Condition = cpu().avx512
    if cpu().avx512 and tensor.itemsize == 2:
        masked = count > 1
    with when(stride.eq(1) & constant(skipped).eq(0) & (count.eq(lanes) | masked)):
        if cpu().avx512:
            arguments = stored.expr, memory.pointer(offset), first_lanes(lanes, count).expr
            emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.masked.store", *arguments)))
        else:
            memory.store(offset, stored)
    with otherwise():
        staging = Memory.allocate(memory.dtype, lanes)
        staging.store(0, stored)
        for i in loop(skipped, count):
            memory.store(offset + i * stride, staging.load(i))


def registers(value: Value, lanes: int) -> Value:
    """All lanes of `value`, as items that fill one register, or have `lanes` if that is fewer."""
    size = min(lanes, cpu().register_lanes(value.dtype))
    return bundle(shuffle(v, range(i, i + size)) for v in value for i in range(0, v.lanes, size))


def load_registers(memory: Memory, offset: Value, count: int, lanes: int) -> Value:
    """`count` vectors, a register at a time: LLVM would take one of 48 lanes apart into scalars."""
    size = min(lanes, cpu().register_lanes(memory.dtype))
    return bundle(memory.load(offset + i, size) for i in range(0, count * lanes, size))


def store_registers(memory: Memory, offset: Value, parts: Value) -> None:
    for i, part in enumerate(parts):
        memory.store(offset + i * parts.lanes, part)


def permute(sources: Value, picks: Iterable[int]) -> Value:
    """Registers of the picked lanes, which are counted across all the registers of `sources`.

    Each is made by shuffles of two registers, since LLVM makes poor code of wider ones.
    """
    size = sources.lanes
    inputs = list(sources)
    wanted = list(picks)
    results = []
    for start in range(0, len(wanted), size):
        places = [divmod(pick, size) for pick in wanted[start : start + size]]
        first, *others = sorted({register for register, _ in places})
        result = inputs[first]
        # Where each wanted lane lies in `result`, once its register has been merged in.
        lanes = [lane for _, lane in places]
        for other in others:
            mask = [size + lane if r == other else lanes[i] for i, (r, lane) in enumerate(places)]
            result = shuffle(bundle([result, inputs[other]]), mask)
            lanes = list(range(size))
        results.append(result if others else shuffle(result, lanes))
    return bundle(results)


def split_columns(block: Value, count: int) -> list[Value]:
    """The columns of consecutive channels whose `count` columns are packed in these registers."""
    size = block.lanes * len(block)
    if count % 2:
        columns = (permute(block, range(j, size, count)) for j in range(count))
        return [shuffle(column, range(size // count)) for column in columns]
    even, odd = (split_columns(permute(block, range(j, size, 2)), count // 2) for j in (0, 1))
    return [column for pair in zip(even, odd, strict=True) for column in pair]


class ChannelVector(Channels):
    """`count` consecutive channels, in a vector of `lanes`."""

    def __init__(self, first: Value, lanes: int, count: Value) -> None:
        super().__init__(first)
        self.lanes, self.count = lanes, count

    def zero(self) -> Value:
        return super().zero().spread(self.lanes)

    def _place(self, tensor: Tensor, row: Row, column: Int) -> tuple[Tensor, Value, Value, Value]:
        offset = tensor.locate(row, self.first, column)
        return tensor, offset, tensor.stride(tensor.channel_axis), self.count

    def load(self, tensor: Tensor, row: Row, column: Int) -> Value:
        return load_some(*self._place(tensor, row, column), self.lanes)

    def store(self, tensor: Tensor, row: Row, column: Int, value: Value) -> None:
        store_some(*self._place(tensor, row, column), value.spread(self.lanes))

    def load_columns(
        self, tensor: Tensor, row: Int, count: int, take: Callable[[Int, Value], None]
    ) -> None:
        if not 1 < count <= _MAX_TRANSPOSE:
            super().load_columns(tensor, row, count, take)
            return
        with when(tensor.packed(count) & self.count.eq(self.lanes)):
            block = load_registers(
                tensor.memory, tensor.locate(row, self.first, 0), count, self.lanes
            )
            for j, stored in enumerate(split_columns(block, count)):
                take(j, arithmetic().widen(stored, tensor.dtype))
        with otherwise():
            super().load_columns(tensor, row, count, take)

    def store_columns(
        self, tensor: Tensor, row: Int, count: int, give: Callable[[Int], Value]
    ) -> None:
        """Store `give(j)` in each column j below `count`, transposed in registers if packed."""
        if not 1 < count <= _MAX_TRANSPOSE:
            super().store_columns(tensor, row, count, give)
            return
        lanes = self.lanes
        columns = Memory.allocate(arithmetic().dtype, count * lanes, "columns")
        for j in loop(count):
            columns.store(j * lanes, give(j).spread(lanes))
        with when(tensor.packed(count) & self.count.eq(lanes)):
            stored = arithmetic().narrow(
                bundle(columns.load(j * lanes, lanes) for j in range(count)), tensor.dtype
            )
            # Element i in memory is column i % count of channel i // count.
            picks = (i % count * lanes + i // count for i in range(count * lanes))
            store_registers(
                tensor.memory,
                tensor.locate(row, self.first, 0),
                permute(registers(stored, lanes), picks),
            )
        with otherwise():
            super().store_columns(tensor, row, count, lambda j: columns.load(j * lanes, lanes))

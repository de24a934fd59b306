"""The generic schedule on a CPU: threads share a sweep, and a vector has adjacent channels.

Tensors whose channels are not adjacent are first copied into scratch memory where they are, and
such outputs are copied back at the end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tvm import tirx

from ...core.errors import InvalidValueError
from ...core.spec import SAME_BITS_OPS, STEP_OPS
from ...tracing.arithmetic import add_halves, arithmetic, storage
from ...tracing.program import Program
from ...tracing.statements import Memory, Variable, branches, first_of, loop, otherwise, when
from ...tracing.tensors import Tensor
from ...tracing.values import (
    Condition,
    Int,
    Operand,
    Value,
    bundle,
    ceil_div,
    constant,
    lane_numbers,
    minimum,
    select,
    shuffle,
    unravel,
)
from ..generic.lanes import ChannelSums, Lanes, Stored, Sweep, is_vector
from .isa import cpu
from .stages import share
from .vectors import add_lanes, split_columns, store_some

# The vectors of one task, whose other indices are worked out once.
_STRIP = 32
# The work that makes a thread worth waking, in vectors.
_GRAIN = 256
# Groups of up to so many channels are summed with a group in each lane.
_SMALL_GROUP = 8
# The side of a square that is transposed in registers, and the squares in a task's side.
_SQUARE, _SQUARES = 16, 4
_ROWS, _CHANNELS, _COLUMNS = range(3)


class _Ramp(Value):
    """Channel indices that are `step` apart. `count` of them are within their axis."""

    def __init__(self, first: Value, step: Int, count: Value, lanes: int) -> None:
        super().__init__([tirx.Ramp(first.expr, constant(step).expr, lanes)], "int64", lanes)
        self.first, self.step, self.count = first, step, count

    def _moved(self, first: Value, step: Int) -> _Ramp:
        return _Ramp(first.let(), step, self.count, self.lanes)

    def __add__(self, other: Operand) -> Value:
        if is_vector(other):
            return super().__add__(other)
        return self._moved(self.first + other, self.step)

    def __sub__(self, other: Operand) -> Value:
        if is_vector(other):
            return super().__sub__(other)
        return self._moved(self.first - other, self.step)

    def __mul__(self, other: Operand) -> Value:
        return self._moved(self.first * other, (constant(self.step) * other).let())

    __radd__ = __add__


class CpuLanes(Lanes):
    counts = (32, 64)
    chunks = (64, 32)

    def __init__(self, program: Program, count: int) -> None:
        super().__init__(program, count)
        arguments = program.fields.arguments.values()
        # A step's tensors are small, or else are pools, and they may be written in place.
        names = [a.name for a in arguments if a.is_like_x and program.spec.op not in STEP_OPS]
        self.dense = ["weight", *names] if count > 1 else []

    def _vector(self, first: Value, extent: Int) -> tuple[_Ramp, Value]:
        """The indices from `first` on, and the mask of those below `extent`."""
        count = minimum(extent - first, self.count).let()
        mask = (lane_numbers(self.count) < count.cast("int32")).let()
        return _Ramp(first, 1, count, self.count), mask

    def innermost(self, sweep: Sweep) -> int:
        return sweep.token_axis if sweep.vector_axis is None else sweep.vector_axis

    def run(self, sweep: Sweep) -> None:
        axis = self.innermost(sweep)
        lanes = 1 if sweep.vector_axis is None else self.count

        def task_extents() -> list[Int]:
            """From the fastest axis to the slowest."""
            extents = list(sweep.extents())
            return [ceil_div(extents.pop(axis), _STRIP * lanes).let(), *reversed(extents)]

        def worker(part: Value, parts: Value) -> None:
            extent, tasks = constant(sweep.extents()[axis]).let(), task_extents()
            for task in loop(*share(math.prod(tasks, start=constant(1)), part, parts)):
                strip, *others = unravel(task, *tasks[:-1])
                at = [*reversed(others)]
                at.insert(axis, (strip * (_STRIP * lanes)).let())
                first = at[axis]
                with when(lanes == 1 or sweep.has_work(at)):
                    for i in loop(minimum(ceil_div(extent - first, lanes), _STRIP)):
                        at[axis] = (first + i * lanes).let()
                        mask: Condition = True
                        if lanes > 1:
                            at[axis], mask = self._vector(at[axis], extent)
                        sweep.body(at, mask)

        points = math.prod(sweep.extents(), start=constant(1))
        self.program.parallel(sweep.name, points * sweep.terms() // (_GRAIN * lanes), worker)

    def sum_channels(self, sums: ChannelSums) -> Callable[[], None]:
        is_ordered = self.program.spec.op in SAME_BITS_OPS
        partials = arithmetic().sum_order.partials if is_ordered else self.count

        def store(at: list[Value], totals: Sequence[Value]) -> None:
            for result, total in zip(sums.results, totals, strict=True):
                self.store(result, at, total)

        def along_channels(at: list[Value], _: Condition) -> None:
            totals = [Variable(arithmetic().zero().spread(partials)) for _ in sums.results]
            count = constant(sums.count()).let()
            for i in loop(ceil_div(count, self.count)):
                j, mask = self._vector((i * self.count).let(), count)
                for total, terms in zip(totals, sums.terms([*at, j], mask), strict=True):
                    terms = select(mask, terms, 0.0)
                    for lane in range(0, self.count, partials):
                        total.add(shuffle(terms, range(lane, lane + partials)))
            store(at, [add_lanes(total.get()) for total in totals])

        def along_groups(at: list[Value], mask: Condition) -> None:
            """Partial sum p has the channels p, p + used and so on."""
            used, zero = partials if is_ordered else 1, arithmetic().zero().spread(self.count)
            memory = Memory.allocate(zero.dtype, len(sums.results) * used * self.count)
            places = [
                [(n * used + p) * self.count for p in range(used)] for n in range(len(sums.results))
            ]
            for place in (place for own in places for place in own):
                memory.store(place, zero)
            for j in loop(sums.count()):
                for own, terms in zip(places, sums.terms([*at, j], mask), strict=True):
                    turn = (j % used * self.count + own[0]).let()
                    memory.store(turn, memory.load(turn, self.count) + terms)
            store(at, [add_halves([memory.load(p, self.count) for p in own]) for own in places])

        def vectors() -> Int:
            return ceil_div(sums.count(), self.count)

        def run() -> None:
            sweep = replace(sums.sweep, terms=sums.count)
            size = sums.count()
            # A size that only the call knows is that of a head, or else of the whole row.
            may_be_small = sweep.vector_axis is not None and (
                isinstance(size, int) or bool(self.program.spec.formula.with_heads)
            )
            for is_small in branches(may_be_small and size <= _SMALL_GROUP):
                if is_small:
                    self.run(replace(sweep, name=f"{sweep.name}_small", body=along_groups))
                else:
                    by_point = replace(sweep, vector_axis=None, token_axis=self.innermost(sweep))
                    self.run(replace(by_point, body=along_channels, terms=vectors))

        return run

    def any_of(self, mask: Value) -> Value:
        return cpu().bits_of(mask).ne(0)

    def quotient(self, channels: Value, divisor: Int) -> Value:
        """No CPU divides vectors of integers. In float64 this is exact."""
        inverse = constant(1.0, "float64") / constant(divisor).cast("float64")
        halfway = channels.cast("int32").cast("float64") + 0.5
        return (halfway * inverse).cast("int32").let().cast("int64")

    def _place(self, tensor: Tensor, indices: Sequence[Int]) -> tuple[Value, Value, Value]:
        """The vector among the indices, the offset without it, and its axis's stride."""
        ((axis, index),) = ((a, i) for a, i in enumerate(indices) if is_vector(i))
        assert isinstance(index, Value)
        base = tensor.offset(*(0 if a == axis else i for a, i in enumerate(indices))).let()
        return index, base, constant(1) if tensor.name in self.dense else tensor.stride(axis)

    def load(self, tensor: Tensor, indices: Sequence[Int], mask: Condition) -> Value:
        if not any(map(is_vector, indices)):
            return tensor.load(tensor.offset(*indices))
        index, base, stride = self._place(tensor, indices)
        memory, lanes = tensor.memory, self.count
        assert isinstance(mask, Value)
        bits, zeros = cpu().bits_of(mask), constant(0, memory.dtype).spread(lanes)
        stored, has_masks = Variable(zeros), cpu().has_masks(memory.dtype)
        if isinstance(index, _Ramp):
            start, step = (base + index.first * stride).let(), (stride * index.step).let()
            is_whole = bits.eq((1 << lanes) - 1 if lanes < 64 else -1)
            ways = {"adjacent": step.eq(1) & (has_masks or is_whole)}
            is_dense = tensor.name in self.dense or isinstance(tensor, Stored)
            is_known = has_masks and is_dense and index.step == 1
        else:
            # Such indices never fall, so the first and the last being equal means that all are.
            listed = Memory.allocate("int32", lanes)
            listed.store(0, index.cast("int32"))
            start = (base + listed.load(0).cast("int64") * stride).let()
            ways = {"same": listed.load(0).eq(listed.load(lanes - 1)) & (bits & 1).ne(0)}
            is_known = False

        def offset_of(lane: Value) -> Value:
            if isinstance(index, _Ramp):
                return start + lane * step
            return base + listed.load(lane).cast("int64") * stride

        for way in ["adjacent"] if is_known else first_of(ways, "apart"):
            if way == "same":
                stored.set(memory.load(start))
            elif way == "adjacent" and has_masks:
                stored.set(cpu().masked_load(memory, start, mask))
            elif way == "adjacent":
                stored.set(memory.load(start, lanes))
            else:
                staging = Memory.allocate(memory.dtype, lanes)
                staging.store(0, zeros)
                for i in loop(lanes):
                    with when(((bits >> i) & 1).ne(0)):
                        staging.store(i, memory.load(offset_of(i)))
                stored.set(staging.load(0, lanes))
        return arithmetic().widen(stored.get(), tensor.dtype)

    def store(self, tensor: Tensor, indices: Sequence[Int], value: Value) -> None:
        if not any(map(is_vector, indices)):
            tensor.store(tensor.offset(*indices), value)
            return
        index, base, stride = self._place(tensor, indices)
        assert isinstance(index, _Ramp)
        offset = base + index.first * stride
        store_some(tensor, offset, stride, index.count, value.spread(self.count))

    @contextmanager
    def prepared(self) -> Iterator[None]:
        program, channels = self.program, self.program.field("D")
        message = "x has {} channels; expected fewer than 2^31."
        program.require(channels < 1 << 31, InvalidValueError, message, channels)
        with ExitStack() as copies, cpu().in_memory_order():
            for name in self.dense:
                copies.enter_context(_with_adjacent_channels(Tensor(program, name)))
            yield


@contextmanager
def _with_adjacent_channels(tensor: Tensor) -> Iterator[None]:
    """On the host: unless a tensor's channels are adjacent, a copy where they are takes its place.

    The tensor counts as (rows, channels, columns).
    """
    program, dtype, missing = tensor.program, storage(tensor.dtype), 3 - len(tensor.axes)
    sizes = [*[constant(1)] * missing, *(tensor.size(a).let() for a in range(3 - missing))]
    strides = [*[constant(0)] * missing, *(tensor.stride(a).let() for a in range(3 - missing))]
    rows, channels, columns = sizes
    own, copy_strides = (
        [tensor.address.let(), *strides],
        [channels * columns, constant(1), channels],
    )
    is_needed = (~tensor.dense_along(tensor.channel_axis)).let()
    is_written = program.fields.arguments[tensor.name].written

    def transpose(source: list[Value], target: list[Value], order: Sequence[int]) -> None:
        """Each is an address and three strides. In `order`, the source should be contiguous on the
        last axis and the target on the middle one."""
        program.share("copy_from", source[0])
        program.share("copy_to", target[0])
        for place, axis in enumerate(order):
            program.share(f"copy_size{place}", sizes[axis])
            program.share(f"copy_from{place}", source[1 + axis])
            program.share(f"copy_to{place}", target[1 + axis])
        work = rows * channels * columns // (_GRAIN * _SQUARE**2)
        program.parallel(f"transpose_{dtype}", work, functools.partial(_transpose, program, dtype))

    with when(is_needed):
        program.scratch(tensor.name, tensor.dtype, rows * channels * columns)
        for axis, stride in enumerate(copy_strides[missing:]):
            program.share(f"{tensor.name}_stride{axis}", stride)
        if not is_written:
            transpose(own, [tensor.address, *copy_strides], (_ROWS, _CHANNELS, _COLUMNS))
    yield
    if is_written:
        with when(is_needed):
            transpose([tensor.address, *copy_strides], own, (_ROWS, _COLUMNS, _CHANNELS))


def _transpose(program: Program, dtype: str, part: Value, parts: Value) -> None:
    sizes, from_, to = (
        [program.field(f"copy_{name}{i}") for i in range(3)] for name in ("size", "from", "to")
    )
    source, target = (program.memory(name, dtype) for name in ("copy_from", "copy_to"))
    across, down = (ceil_div(size, _SQUARE * _SQUARES).let() for size in (sizes[2], sizes[1]))
    for task in loop(*share(sizes[0] * across * down, part, parts)):
        right, low, row = unravel(task, across, down)
        for square in loop(_SQUARES**2):
            corner = zip((low, right), unravel(square, _SQUARES), strict=True)
            i, j = (((outer * _SQUARES + inner) * _SQUARE).let() for outer, inner in corner)
            start, end = ((row * s[0] + i * s[1] + j * s[2]).let() for s in (from_, to))
            height, width = (minimum(rest, _SQUARE).let() for rest in (sizes[1] - i, sizes[2] - j))
            with when(height.eq(_SQUARE) & width.eq(_SQUARE) & from_[2].eq(1) & to[1].eq(1)):
                lines = bundle(source.load(start + from_[1] * n, _SQUARE) for n in range(_SQUARE))
                for n, column in enumerate(split_columns(lines, _SQUARE)):
                    target.store(end + to[2] * n, column)
            with otherwise():
                for m in loop(height):
                    for k in loop(width):
                        value = source.load(start + m * from_[1] + k * from_[2])
                        target.store(end + m * to[1] + k * to[2], value)

"""The order in which a thread visits tokens, for each layout.

A walk takes a strip of channels through a span of tokens, block by block. An interior block is
`rows` whole vectors with no guard; an edge block is one vector with every guard. Channel-last
vectors hold one token of many channels; channel-first vectors hold many tokens of one channel.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...core.spec import DTYPES, LAST, Spec
from ...core.targets import Target
from ...tracing.statements import Memory, Variable, choose, loop, otherwise, until, when
from ...tracing.tensors import Channels, Tensor
from ...tracing.values import (
    Condition,
    Int,
    Value,
    bundle,
    ceil_div,
    clamp,
    maximum,
    minimum,
    select,
)
from ..filter import Taps
from ..space import Knobs, Space, choices
from .isa import CACHE_LINE, cpu, native_lanes
from .vectors import ChannelVector, first_lanes, load_some, store_some

# The longest window, in vectors, that stays in registers.
_MAX_WINDOW = 12
# The most stack that one strip's weights and windows may take.
_STRIP_BYTES = 384 << 10
# A channel-first walk reports its progress at least this often, in vectors.
_LEG = 64
# As a prefetch distance: the same channels in the next block's rows.
_NEXT_BLOCK = -1


def is_narrow(spec: Spec, target: Target, across_channels: bool) -> bool:
    reach = 1 if across_channels else native_lanes(spec, target) // 4
    return spec.width <= _MAX_WINDOW and spec.history <= max(_MAX_WINDOW, 8 * reach)


def walk_space(spec: Spec, target: Target, across_channels: bool) -> Space:
    native = native_lanes(spec, target)
    if not is_narrow(spec, target, across_channels):
        rows = (8, 4, 12, 16) if target.vector_bytes != 32 else (8, 4, 6)
        wide: Space = {"lanes": (native,), "rows": rows, "taps": (4, 2, 8), "grain": (1 << 12,)}
        if across_channels:
            return wide | {"strip": (32, 16, 64), "prefetch": (_NEXT_BLOCK, 0)}
        return wide
    halves = DTYPES[spec.dtype].itemsize == 2
    space: Space = {
        "lanes": choices(
            2 * native if halves and spec.op != "backward" else native, native, 2 * native
        ),
        "rows": (4, 2, 3, 6, 8) if across_channels else (2, 1, 4, 8),
        "prefetch": (1024, 0, 256, 512, 2048, 4096),
        "prefetch_level": (1, 2),
        "prefetch_output": (0, 1),
        "stream": (0, 1),
        "grain": (1 << 14, 1 << 12, 1 << 16),
    }
    if spec.dtype == "bfloat16" and "avx512f" in target.requires:
        space["convert"] = (0, 1)
    if across_channels:
        space["strip"] = (2048, 256, 512, 1024, 4096, 8192)
        space["prefetch"] = (_NEXT_BLOCK, 0, 256, 512, 1024)
    return space


@dataclass(frozen=True)
class Span:
    """Tokens [start, stop) of a row. Blocks before `guarded_until`, and dead spans, are edges."""

    row: Value
    start: Value
    stop: Value
    live: Condition = True
    guarded_until: Int = 0


@dataclass(frozen=True)
class Strip:
    """Channels [first, first + count), in cells of `lanes`."""

    first: Value
    count: Int
    lanes: int

    @property
    def whole_cells(self) -> Int:
        return self.count // self.lanes

    def channels(self, cell: Int) -> Channels:
        if self.lanes == 1:
            return Channels(self.first)
        skipped = cell * self.lanes
        count = minimum(self.count - skipped, self.lanes).let()
        return ChannelVector((self.first + skipped).let("d"), self.lanes, count)

    def cells(self, start: Int = 0) -> Iterator[tuple[Int, Channels]]:
        for cell in [0] if self.lanes == 1 else loop(ceil_div(self.count, self.lanes), start):
            yield cell, self.channels(cell)


class Block(ABC):
    """The tokens from `t` on, in one cell. Results are stored `lag` vectors behind the loads."""

    edge = True

    def __init__(self, walk: Walk, span: Span, cell: Int, channels: Channels, t: Value) -> None:
        self.walk, self.span, self.cell, self.channels, self.t = walk, span, cell, channels, t
        self.lagged = t - walk.lag * walk.unit

    def behind(self) -> Block:
        """The block whose results this one stores."""
        stop = select(self.lagged >= self.span.start, self.span.stop, self.lagged)
        return type(self)(
            self.walk, replace(self.span, stop=stop), self.cell, self.channels, self.lagged
        )

    @abstractmethod
    def load(self, tensor: Tensor) -> Value: ...

    @abstractmethod
    def store(self, tensor: Tensor, value: Value) -> None: ...

    @abstractmethod
    def inside(self, value: Value) -> Value:
        """`value`, with zeros where there is no live token."""

    def add_at(
        self, value: Value, low: Value, high: Value, term: Callable[[Value], Value]
    ) -> Value:
        """Add `term(position)` to the results in [low, high), which no interior block has."""
        return value

    def divert(
        self, value: Value, low: Value, high: Value, take: Callable[[Value, Value], None]
    ) -> None:
        """Hand over the results in [low, high), which no interior block has."""
        return


class _Interior(Block):
    edge = False

    def _offsets(self, tensor: Tensor, t: Value) -> list[Value]:
        walk, row = self.walk, self.span.row
        step: Int
        if walk.across_channels:
            first, step = tensor.locate(row, 0, t), tensor.stride(len(tensor.axes) - 1)
            first += self.channels.first if "D" in tensor.axes else 0
        else:
            first, step = tensor.locate(row, self.channels.first, 0) + t, walk.lanes
        first = first.let()
        return [first + step * i for i in range(walk.rows)]

    def _prefetch(self, tensor: Tensor, offsets: list[Value]) -> None:
        walk = self.walk
        if distance := walk.knobs.get("prefetch", 0):
            rows = tensor.stride(2) * walk.rows
            ahead = rows if distance == _NEXT_BLOCK else distance // tensor.itemsize
            size = walk.lanes * (1 if walk.across_channels else walk.rows)
            for offset in offsets if walk.across_channels else offsets[:1]:
                level = walk.knobs.get("prefetch_level", 1)
                cpu().prefetch(tensor.memory, offset + ahead, size, level)

    def load(self, tensor: Tensor) -> Value:
        offsets = self._offsets(tensor, self.t)
        if "D" not in tensor.axes:
            return bundle(tensor.load(offset, self.walk.unit) for offset in offsets)
        self._prefetch(tensor, offsets)
        return bundle(tensor.load(offset, self.walk.lanes) for offset in offsets)

    def store(self, tensor: Tensor, value: Value) -> None:
        offsets, memory = self._offsets(tensor, self.lagged), tensor.memory
        narrow = cpu().narrow_result if self.walk.knobs.get("convert") else cpu().narrow
        stored = list(zip(offsets, narrow(value, tensor.dtype), strict=True))

        def cached() -> None:
            if self.walk.knobs.get("prefetch_output"):
                self._prefetch(tensor, offsets)
            for offset, item in stored:
                memory.store(offset, item)

        if not self.walk.knobs.get("stream"):
            cached()
            return
        bits = memory.address(offsets[0])
        if self.walk.across_channels:
            bits |= tensor.stride(2) * tensor.itemsize
        with when((bits & (min(CACHE_LINE, value.lanes * tensor.itemsize) - 1)).eq(0)):
            for offset, item in stored:
                cpu().stream(memory, offset, item)
        with otherwise():
            cached()

    def inside(self, value: Value) -> Value:
        return value


class _RowEdge(Block):
    def load(self, tensor: Tensor) -> Value:
        span = self.span
        return choose(self.t < span.stop, lambda: self.channels.at(span.row, self.t)(tensor), 0.0)

    def store(self, tensor: Tensor, value: Value) -> None:
        with when(self.lagged >= self.span.start):
            self.channels.store(
                tensor, self.span.row, self.lagged, select(self.span.live, value, 0.0)
            )

    def inside(self, value: Value) -> Value:
        return select((self.t < self.span.stop) & self.span.live, value, 0.0)

    def add_at(
        self, value: Value, low: Value, high: Value, term: Callable[[Value], Value]
    ) -> Value:
        t = self.lagged
        return choose((t >= low) & (t < high), lambda: value + term(t), value)

    def divert(
        self, value: Value, low: Value, high: Value, take: Callable[[Value, Value], None]
    ) -> None:
        with when((self.lagged >= low) & (self.lagged < high)):
            take(self.lagged, value)


class _TimeEdge(Block):
    def _place(self, tensor: Tensor, t: Value) -> tuple[Tensor, Value, Value, Value]:
        count = clamp(self.span.stop - t, 0, self.walk.lanes).let()
        offset = tensor.locate(self.span.row, self.channels.first, t)
        return tensor, offset, tensor.stride(len(tensor.axes) - 1), count

    def load(self, tensor: Tensor) -> Value:
        return load_some(*self._place(tensor, self.t), self.walk.lanes)

    def store(self, tensor: Tensor, value: Value) -> None:
        with when(self.lagged >= self.span.start):
            store_some(*self._place(tensor, self.lagged), select(self.span.live, value, 0.0))

    def inside(self, value: Value) -> Value:
        count = select(self.span.live, clamp(self.span.stop - self.t, 0, self.walk.lanes), 0)
        return cpu().parted(select(first_lanes(self.walk.lanes, count), cpu().in_order(value), 0.0))

    def _lanes_in(
        self, value: Value, low: Value, high: Value
    ) -> Iterator[tuple[Memory, Value, Value]]:
        low, high = (
            maximum(low - self.lagged, 0).let(),
            minimum(high - self.lagged, value.lanes).let(),
        )
        with when(low < high):
            staging = Memory.allocate(value.dtype, value.lanes)
            staging.store(0, cpu().in_order(value))
            yield staging, low, high

    def add_at(
        self, value: Value, low: Value, high: Value, term: Callable[[Value], Value]
    ) -> Value:
        result = Variable(value)
        for staging, begin, end in self._lanes_in(value, low, high):
            for lane in loop(end, begin):
                staging.store(lane, staging.load(lane) + term(self.lagged + lane))
            result.set(cpu().parted(staging.load(0, value.lanes)))
        return result.get()

    def divert(
        self, value: Value, low: Value, high: Value, take: Callable[[Value, Value], None]
    ) -> None:
        for staging, begin, end in self._lanes_in(value, low, high):
            for lane in loop(end, begin):
                take(self.lagged + lane, staging.load(lane))


class Walk:
    """`vectors` is how many vectors of scratch a cell needs; it limits the strip."""

    def __init__(
        self, spec: Spec, knobs: Knobs, across_channels: bool, vectors: int, lagging: bool = False
    ) -> None:
        self.spec, self.knobs, self.across_channels = spec, knobs, across_channels
        self.lanes, self.rows = knobs["lanes"], knobs["rows"]
        self.narrow = "taps" not in knobs
        # Tokens and channels in one vector, and the vectors that hold a history.
        self.unit, self.channel_lanes = (1, self.lanes) if across_channels else (self.lanes, 1)
        self.window = -(-spec.history // self.unit)
        self.lag = self.window if lagging else 0
        fitting = _STRIP_BYTES // (vectors * self.lanes * DTYPES[spec.compute_dtype].itemsize)
        self.cells = max(1, min(knobs.get("strip", 0) // self.lanes, fitting))
        if self.narrow:
            self.taps = Taps.unrolled(spec)
        else:
            self.taps = Taps(spec, min(knobs["taps"], spec.width))

    @classmethod
    def of_layout(cls, spec: Spec, knobs: Knobs, vectors: int, lagging: bool = False) -> Walk:
        return cls(spec, knobs, spec.layout == LAST, vectors, lagging)

    @property
    def quantum(self) -> int:
        """Threads take channels in multiples of this, so that they share no cache line."""
        return max(self.lanes, CACHE_LINE // 2) if self.across_channels else 1

    def strips(self, begin: Value, end: Value) -> Iterator[Strip]:
        if not self.across_channels:
            yield from (Strip(d, 1, 1) for d in loop(end, begin, "d"))
            return
        cells = ceil_div(end - begin, self.lanes).let()
        count = ceil_div(cells, self.cells).let()
        for i in loop(count):
            first, last = (
                minimum(begin + cells * j // count * self.lanes, end).let() for j in (i, i + 1)
            )
            yield Strip(first, (last - first).let(), self.lanes)

    def is_dense(self, tensors: Sequence[Tensor]) -> Value:
        """Whether a vector's elements are adjacent in each of them."""
        axis = "D" if self.across_channels else "L"
        each = (t.dense_along(t.axes.index(axis)) for t in tensors if axis in t.axes)
        return functools.reduce(Value.__and__, each)

    def march(
        self,
        strip: Strip,
        span: Span,
        tensors: Sequence[Tensor],
        step: Callable[[Block], None],
        advanced: Callable[[Value], None] = lambda vectors: None,
        from_cell: Int = 0,
    ) -> None:
        """`step` on each block of each cell, in order of time. It accesses only `tensors`."""
        plain, size = self.is_dense(tensors) & span.live, self.rows * self.unit
        earliest = maximum(span.start + self.lag * self.unit, span.guarded_until).let()
        position = Variable(span.start)
        with until(position, span.stop + self.lag * self.unit) as t:
            blocks = select((t >= earliest) & plain, maximum(span.stop - t, 0) // size, 0).let()
            if self.across_channels:
                fast = select(blocks > 0, maximum(strip.whole_cells, from_cell), from_cell).let()
                vectors = select(blocks > 0, self.rows, 1).let()
                for whole in loop(fast, from_cell):
                    step(_Interior(self, span, whole, strip.channels(whole), t))
                for cell, channels in strip.cells(fast):
                    for row in loop(vectors):
                        step(_RowEdge(self, span, cell, channels, t + row))
            else:
                if self.lag:
                    blocks = minimum(blocks, _LEG // self.rows).let()
                vectors = maximum(blocks * self.rows, 1).let()
                for i in loop(blocks):
                    step(_Interior(self, span, 0, strip.channels(0), t + i * size))
                with when(blocks.eq(0)):
                    step(_TimeEdge(self, span, 0, strip.channels(0), t))
            position.set(t + vectors * self.unit)
            advanced(vectors)

    def finish(self) -> None:
        if self.knobs.get("stream"):
            cpu().fence()

"""The loop over a span of tokens, and the loads and stores of each register tile in it.

t = the first token
while t is before the last:
    if a whole register tile fits, and every tensor is dense:       the main loop
        for each vector of the channel tile:
            step(`rows` vectors from t on, with no guard)
    else:                                                           an edge
        for each vector of the channel tile:
            step(one vector at t, with every guard)

A tensor is *dense* if a vector's elements are adjacent in it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...tracing.statements import Memory, Variable, branches, choose, loop, until, when
from ...tracing.tensors import Tensor
from ...tracing.values import (
    Condition,
    Int,
    Value,
    bundle,
    clamp,
    constant,
    maximum,
    minimum,
    select,
)
from .groups import Vector, each_vector, each_vector_by_part
from .isa import CACHE_LINE, cpu
from .scratch import Scratch
from .tiling import NEXT_ROWS, ChannelTile, Tiling
from .vectors import first_lanes, load_some, store_some

# Channel-first, the main loop reports its progress at least this often, in vectors.
_REPORT_EVERY = 64
_PAGE = 4096
# Rows whose pitch is a multiple of this come back to one place in a page within four rows.
_ALIASING_PITCH = _PAGE // 4
# About how many bytes of x are loaded while a streaming store is under way.
_LOADS_AHEAD = 512

_Change = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Span:
    """The tokens from `begin` to `stop` of a row, in a sequence that lies from `start` to `end`.

    The sequence may be read, and the span is written. Padding is not `live`, and gets zeros.
    """

    row: Value
    begin: Value
    stop: Value
    start: Value
    end: Value
    live: Condition = True


@dataclass(frozen=True)
class RegisterTile(ABC):
    """The tokens from `t` on, in one vector of channels.

    A tensor with no channels has its tokens on axis 1, and `offset` picks from its later axes.
    """

    tiling: Tiling
    span: Span
    vector: Vector
    t: Value

    def shifted(self, tokens: Int) -> RegisterTile:
        return replace(self, t=self.t + tokens)

    def load(self, tensor: Tensor, offset: Int = 0) -> Value:
        """Zeros outside the sequence, and for channels that the tensor lacks."""
        return choose(self.vector.is_in(tensor), lambda: self._load(tensor, offset), cpu().zero())

    def store(self, tensor: Tensor, value: Value, offset: Int = 0) -> None:
        """Within the span, and for the channels that the tensor has."""
        for is_covered in branches(self.vector.is_in(tensor)):
            if is_covered:
                self._store(tensor, value, offset)

    def in_sequence(self, value: Value) -> Value:
        """`value`, with zeros for padding and outside the sequence."""
        return self._between(value, self.span.start, self.span.end)

    def in_span(self, value: Value) -> Value:
        return self._between(value, self.span.begin, self.span.stop)

    def _locate(self, tensor: Tensor, t: Int, offset: Int) -> Value:
        first = self.vector.channels.first if tensor.has_channels else 0
        return tensor.locate(self.span.row, first, t) + offset

    @abstractmethod
    def _load(self, tensor: Tensor, offset: Int) -> Value: ...

    @abstractmethod
    def _store(self, tensor: Tensor, value: Value, offset: Int) -> None: ...

    @abstractmethod
    def _between(self, value: Value, low: Value, high: Value) -> Value: ...


class _Main(RegisterTile):
    def _offsets(self, tensor: Tensor, offset: Int) -> list[Value]:
        """Of each row. The vector's own axis is known to have a stride of 1."""
        tiling, row = self.tiling, self.span.row
        step: Int
        if not tensor.has_channels:
            first = self._locate(tensor, self.t, offset)
            step = tensor.stride_along("L") * tiling.tokens_per_vector
        elif tiling.channel_last:
            first = tensor.locate(row, 0, self.t) + self.vector.channels.first
            step = tensor.stride_along("L")
        else:
            first = tensor.locate(row, self.vector.channels.first, 0) + self.t
            step = tiling.lanes
        first = first.let()
        return [first + step * i for i in range(tiling.rows)]

    def _prefetch(self, tensor: Tensor, offsets: list[Value]) -> None:
        tiling, settings = self.tiling, self.tiling.settings
        if not settings.prefetch:
            return
        ahead: Int = settings.prefetch // tensor.itemsize
        if settings.prefetch == NEXT_ROWS:
            ahead = tensor.stride_along("L") * tiling.rows
        size = tiling.lanes if tiling.channel_last else tiling.lanes * tiling.rows
        for offset in offsets if tiling.channel_last else offsets[:1]:
            cpu().prefetch(tensor.memory, offset + ahead, size, settings.prefetch_level)

    def _load(self, tensor: Tensor, offset: Int) -> Value:
        offsets, lanes = self._offsets(tensor, offset), self.tiling.lanes
        if tensor is self.tiling.convolution.token_taps and not self.tiling.channel_last:
            # Per-token taps have their tokens apart, where a channel-first vector wants them.
            stride = tensor.stride_along("L")
            return bundle(load_some(tensor, at, stride, constant(lanes), lanes) for at in offsets)
        if not tensor.has_channels and self.tiling.channel_last:
            stored = bundle(map(tensor.memory.load, offsets))
            return cpu().broadcast(stored, tensor.dtype, lanes)
        if tensor.has_channels:
            self._prefetch(tensor, offsets)
        return bundle(tensor.load(at, lanes) for at in offsets)

    def _store(self, tensor: Tensor, value: Value, offset: Int) -> None:
        settings, memory = self.tiling.settings, tensor.memory
        offsets = self._offsets(tensor, offset)
        if not tensor.has_channels:
            for at, item in zip(offsets, value, strict=True):
                if item.lanes == 1:
                    tensor.store(at, item)
                else:
                    store_some(tensor, at, tensor.stride_along("L"), constant(item.lanes), item)
            return
        # The knob `convert` lets a CPU that has an instruction for it round to bfloat16.
        narrow = cpu().narrow_by_instruction if settings.convert else cpu().narrow
        rows = list(zip(offsets, narrow(value, tensor.dtype), strict=True))
        can_stream = bool(settings.stream) and self._can_stream(tensor, offsets[0], value.lanes)
        for is_streamed in branches(can_stream):
            if settings.prefetch_output and not is_streamed:
                self._prefetch(tensor, offsets)
            for at, item in rows:
                if is_streamed:
                    cpu().stream(memory, at, item)
                else:
                    memory.store(at, item)

    def _can_stream(self, tensor: Tensor, first: Value, lanes: int) -> Value:
        """Whether streaming stores are aligned here, and clear of the accesses around them.

        A CPU tells accesses apart by their place in a page. One that shares its place with a
        streaming store waits for that to reach memory, which can make a kernel six times slower.
        """
        x, address = self.tiling.convolution.x, tensor.memory.address(first)
        alignment_mask = min(CACHE_LINE, lanes * tensor.itemsize) - 1
        bytes_past_x = (address - x.memory.address(self._offsets(x, 0)[0])) & (_PAGE - 1)
        is_clear = (address & alignment_mask).eq(0) & (
            bytes_past_x.eq(0) | (bytes_past_x >= _LOADS_AHEAD)
        )
        if not self.tiling.channel_last:
            return is_clear
        pitch = tensor.stride_along("L") * tensor.itemsize
        rows_share_places = (pitch & (_ALIASING_PITCH - 1)).eq(0)
        return is_clear & (pitch & alignment_mask).eq(0) & ~rows_share_places

    def _between(self, value: Value, low: Value, high: Value) -> Value:
        return value


class Edge(RegisterTile):
    """One vector. States meet the tokens only here."""

    @abstractmethod
    def map_between(self, value: Value, low: Value, high: Value, change: _Change) -> Value:
        """`value`, with `change(token, its part of value)` for the tokens from `low` to `high`."""


class _ChannelLastEdge(Edge):
    def _is_between(self, low: Value, high: Value) -> Value:
        return (self.t >= low) & (self.t < high)

    def _load(self, tensor: Tensor, offset: Int) -> Value:
        def load() -> Value:
            if tensor.has_channels:
                return self.vector.channels.load(tensor, self.span.row, self.t)
            return tensor.load(self._locate(tensor, self.t, offset))

        return choose(self._is_between(self.span.start, self.span.end), load, 0.0)

    def _store(self, tensor: Tensor, value: Value, offset: Int) -> None:
        with when(self._is_between(self.span.begin, self.span.stop)):
            value = select(self.span.live, value, 0.0)
            if tensor.has_channels:
                self.vector.channels.store(tensor, self.span.row, self.t, value)
            else:
                tensor.store(self._locate(tensor, self.t, offset), value)

    def _between(self, value: Value, low: Value, high: Value) -> Value:
        return select(self._is_between(low, high) & self.span.live, value, 0.0)

    def map_between(self, value: Value, low: Value, high: Value, change: _Change) -> Value:
        return choose(self._is_between(low, high), lambda: change(self.t, value), value)


class _ChannelFirstEdge(Edge):
    def _lanes(self, low: Value, high: Value) -> tuple[Value, Value]:
        """The first lane with a token from `low` to `high`, and the first after those."""
        lanes = self.tiling.lanes
        return clamp(low - self.t, 0, lanes).let(), clamp(high - self.t, 0, lanes).let()

    def _load(self, tensor: Tensor, offset: Int) -> Value:
        first, stop = self._lanes(self.span.start, self.span.end)
        at, stride = self._locate(tensor, self.t, offset), tensor.stride_along("L")
        return load_some(tensor, at, stride, stop, self.tiling.lanes, first)

    def _store(self, tensor: Tensor, value: Value, offset: Int) -> None:
        first, stop = self._lanes(self.span.begin, self.span.stop)
        at, stride = self._locate(tensor, self.t, offset), tensor.stride_along("L")
        with when(first < stop):
            store_some(tensor, at, stride, stop, select(self.span.live, value, 0.0), first)

    def _between(self, value: Value, low: Value, high: Value) -> Value:
        first, stop = self._lanes(low, high)
        lanes = self.tiling.lanes
        inside = first_lanes(lanes, select(self.span.live, stop, 0)) & ~first_lanes(lanes, first)
        ordered = cpu().to_memory_order(value.spread(lanes))
        return cpu().from_memory_order(select(inside, ordered, 0.0))

    def map_between(self, value: Value, low: Value, high: Value, change: _Change) -> Value:
        first, stop = self._lanes(low, high)

        def lane_by_lane() -> Value:
            staging = Memory.allocate(value.dtype, value.lanes)
            staging.store(0, cpu().to_memory_order(value))
            for lane in loop(first, stop):
                staging.store(lane, change(self.t + lane, staging.load(lane)))
            return cpu().from_memory_order(staging.load(0, value.lanes))

        return choose(first < stop, lane_by_lane, value)


@dataclass(frozen=True)
class TokenLoop:
    """`step` runs from the token `first` until it has passed `last`. Between `main_from` and
    `main_until` it needs no guard. It accesses only `tensors`."""

    scratch: Scratch
    tile: ChannelTile
    span: Span
    first: Value
    last: Value
    main_from: Value
    main_until: Value
    tensors: Sequence[Tensor]
    step: Callable[[RegisterTile], None]
    # Told now and then how many more vectors each channel has been through.
    progress: Callable[[Value], None] = lambda vectors: None
    # The channel tile's vectors before this one are left out.
    first_vector: Int = 0

    def run(self) -> None:
        tiling, tile = self.scratch.tiling, self.tile
        tile_tokens = tiling.rows * tiling.tokens_per_vector
        allows_main = tiling.is_dense(self.tensors) & self.span.live
        if tiling.channels_share_sums_or_taps and tiling.channel_last:
            # A group's vectors go through the same code, so one that is not full makes all edges.
            allows_main &= constant(tile.count % tile.lanes).eq(0)
        allows_main = allows_main.let()
        main_from, main_until = self.main_from.let(), self.main_until.let()
        position = Variable(self.first)
        with until(position, self.last) as t:
            whole_tiles = select(
                allows_main & (t >= main_from), maximum(main_until - t, 0) // tile_tokens, 0
            )
            advance = self._channel_last if tiling.channel_last else self._channel_first
            vectors = advance(t, whole_tiles.let())
            position.set(t + vectors * tiling.tokens_per_vector)
            self.progress(vectors)

    def _at(self, kind: type[RegisterTile], t: Value) -> Callable[[Vector], None]:
        return lambda vector: self.step(kind(self.scratch.tiling, self.span, vector, t))

    def _channel_last(self, t: Value, whole_tiles: Value) -> Value:
        """One register tile of each full vector, and edges for the rest. Gives the tokens done."""
        scratch, tile, first_vector = self.scratch, self.tile, self.first_vector
        full = select(whole_tiles > 0, maximum(tile.full_vectors, first_vector), first_vector).let()
        rows = select(whole_tiles > 0, scratch.tiling.rows, 1).let()
        each_vector_by_part(scratch, tile, self._at(_Main, t), first_vector, full)
        for row in loop(select(full < tile.vectors, rows, 0)):
            each_vector(scratch, tile, self._at(_ChannelLastEdge, (t + row).let()), full)
        return rows

    def _channel_first(self, t: Value, whole_tiles: Value) -> Value:
        """Some register tiles, or one edge. Returns the vectors done."""
        scratch, tile, tiling = self.scratch, self.tile, self.scratch.tiling
        # Backward moves its float32 sums to float64 when it is told of progress.
        if tiling.spec.op == "backward":
            whole_tiles = minimum(whole_tiles, _REPORT_EVERY // tiling.rows).let()
        for i in loop(whole_tiles):
            here = (t + i * (tiling.rows * tiling.lanes)).let()
            each_vector_by_part(scratch, tile, self._at(_Main, here), 0, tile.vectors)
        with when(whole_tiles.eq(0)):
            each_vector(scratch, tile, self._at(_ChannelFirstEdge, t))
        return maximum(whole_tiles * tiling.rows, 1).let()

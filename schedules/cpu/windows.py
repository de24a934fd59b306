"""Sliding windows: a signal's recent past, so that each sample is loaded and converted once.

There is one for each vector of a channel tile. It is `tiling.window` vectors long.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Variable, loop, when
from ...tracing.values import Int, Value, bundle
from ..convolution import ByTap, Tap
from .isa import cpu
from .scratch import Scratch, VectorTable
from .tiling import ChannelTile

# A window in memory has room to append its own length, up to so many vectors, and in any case so
# many register tiles. The more room, the more rarely it moves to the front.
MOST_ROOM = 256
_FEWEST_TILES_OF_ROOM = 4

# For a vector of the tile, sets column j of its history, oldest first.
Put = Callable[[Int, Int, Value], None]


@dataclass(frozen=True)
class Recent:
    """A window, and the register tile that was just appended to it."""

    # The samples that a tap multiplies, for the tile's outputs.
    seen_by: ByTap
    # The values of the tokens that see the window's oldest ones through a tap.
    viewers: ByTap
    # After the last read. Until then the old vectors stay in memory, and take no registers.
    slide: Callable[[], None] = lambda: None


class SlidingWindow(ABC):
    def __init__(self, scratch: Scratch) -> None:
        self.tiling = scratch.tiling
        self.history = self.tiling.spec.history
        # The history, rounded up to whole vectors.
        self.tokens = self.tiling.window * self.tiling.tokens_per_vector

    @abstractmethod
    def clear(self, vector: Int) -> None: ...

    @abstractmethod
    @contextmanager
    def filling(self, tile: ChannelTile) -> Iterator[Put]:
        """Start from a history, of which the body must give every column."""

    @abstractmethod
    def push(self, vector: Int, fresh: Value) -> Recent: ...


class _InRegisters(SlidingWindow):
    def __init__(self, scratch: Scratch) -> None:
        super().__init__(scratch)
        self.scratch = scratch
        self.table = VectorTable(scratch, arithmetic().dtype, self.tiling.window, self.tiling.lanes)

    def clear(self, vector: Int) -> None:
        self.table.clear(vector)

    @contextmanager
    def filling(self, tile: ChannelTile) -> Iterator[Put]:
        if self.tiling.channel_last:
            yield self.table.set
            return
        # Storing single lanes would keep the window itself out of the registers.
        staging = VectorTable(self.scratch, arithmetic().dtype, self.table.count, self.table.lanes)
        for vector in tile.numbers():
            staging.clear(vector)
        unused_lanes = self.tokens - self.history
        yield lambda vector, j, value: staging.memory.store(
            staging.offset(vector, 0) + j + unused_lanes, value
        )
        for vector in tile.numbers():
            for i in range(self.tiling.window):
                self.table.set(vector, i, cpu().from_memory_order(staging.get(vector, i)))

    def push(self, vector: Int, fresh: Value) -> Recent:
        size, rows = self.tiling.window, list(fresh)
        lookahead = self.tiling.spec.lookahead

        def entry(i: int) -> Value:
            return self.table.get(vector, i) if i < size else rows[i - size]

        def from_token(token: int) -> Value:
            first, lane = divmod(token, self.tiling.tokens_per_vector)
            entries = range(first, first + len(rows))
            if lane == 0:
                return bundle(map(entry, entries))
            return bundle(cpu().align(entry(i), entry(i + 1), lane) for i in entries)

        def slide() -> None:
            for i in range(size):
                self.table.set(vector, i, entry(len(rows) + i))

        return Recent(
            seen_by=lambda tap: from_token(self.tokens - lookahead - tap.fixed_delay),
            viewers=lambda tap: from_token(lookahead + tap.fixed_delay),
            slide=slide,
        )


class _InMemory(SlidingWindow):
    """Appends until its buffer is full, then moves the newest vectors to the front."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__(scratch)
        tiling = self.tiling
        room = max(min(tiling.window, MOST_ROOM), _FEWEST_TILES_OF_ROOM * tiling.rows)
        self.buffers = VectorTable(scratch, arithmetic().dtype, tiling.window + room, tiling.lanes)
        # The entry of each buffer at which its window begins.
        self.oldest = scratch.per_vector("int64", 1)

    def clear(self, vector: Int) -> None:
        self.oldest.store(vector, 0)
        for i in loop(self.tiling.window):
            self.buffers.set(vector, i, arithmetic().zero())

    @contextmanager
    def filling(self, tile: ChannelTile) -> Iterator[Put]:
        for vector in tile.numbers():
            self.clear(vector)
        width, skipped = self.tiling.channels_per_vector, self.tokens - self.history
        yield lambda vector, j, value: self.buffers.memory.store(
            self.buffers.offset(vector, 0) + (j + skipped) * width, value.spread(width)
        )

    def push(self, vector: Int, fresh: Value) -> Recent:
        size, buffers = self.tiling.window, self.buffers
        oldest = Variable(self.oldest.load(vector))
        with when(oldest.get() + (size + len(fresh)) > buffers.count):
            for i in loop(size):
                buffers.set(vector, i, buffers.get(vector, oldest.get() + i))
            oldest.set(0)
        origin = oldest.get()
        self.oldest.store(vector, origin + len(fresh))
        for entry, item in enumerate(fresh, size):
            buffers.set(vector, origin + entry, item)
        return self._recent(buffers.offset(vector, origin), len(fresh))

    def _recent(self, origin: Int, rows: int) -> Recent:
        tiling, dilation = self.tiling, self.tiling.spec.dilation
        # The taps of one loop body overlap in what they read. Each loop's loads, by their token.
        by_loop: dict[Int, dict[int, Value]] = {}

        def load(tap: Tap, first_token: int, tokens_per_tap: int) -> Value:
            loaded = {} if tap.is_unrolled else by_loop.setdefault(tap.base, {})
            start = origin + tap.base * (tokens_per_tap * tiling.channels_per_vector)
            first = first_token + tap.offset * tokens_per_tap
            tokens = [first + row * tiling.tokens_per_vector for row in range(rows)]
            for token in tokens:
                if token not in loaded:
                    at = start + token * tiling.channels_per_vector
                    loaded[token] = self.buffers.memory.load(at, tiling.lanes)
            return bundle(loaded[token] for token in tokens)

        return Recent(
            seen_by=lambda tap: load(tap, self.tokens - self.history, dilation),
            viewers=lambda tap: load(tap, self.history, -dilation),
        )


def new_window(scratch: Scratch) -> SlidingWindow:
    kind = _InMemory if scratch.tiling.settings.window_is_in_memory else _InRegisters
    return kind(scratch)

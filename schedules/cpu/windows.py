"""Sliding windows: a signal's recent past, so that each sample is loaded and converted once.

There is one for each vector of a channel tile. It is `tiling.window` vectors long.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Variable, loop, when
from ...tracing.values import Int, Value, bundle
from ..convolution import Tap
from .isa import cpu
from .scratch import Scratch, VectorTable
from .tiling import ChannelTile

# A window in memory has room to append its own length, up to so many vectors, and in any case so
# many register tiles. The more room, the more rarely it moves to the front.
MOST_ROOM = 256
_FEWEST_TILES_OF_ROOM = 4

# For a vector of the tile, sets column j of its history, oldest first.
Put = Callable[[Int, Int, Value], None]


class Recent(ABC):
    """A window, and the register tile that was just appended to it."""

    @abstractmethod
    def seen_by(self, tap: Tap) -> Value:
        """The samples that this tap multiplies, for the tile's outputs."""

    @abstractmethod
    def viewers(self, tap: Tap) -> Value:
        """The values of the tokens that see the window's oldest ones through this tap."""

    @abstractmethod
    def slide(self) -> None:
        """After the last read. Until then the old vectors stay in memory, and take no registers."""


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
        self.table = self._new_table()

    def _new_table(self) -> VectorTable:
        return VectorTable(self.scratch, arithmetic().dtype, self.tiling.window, self.tiling.lanes)

    def clear(self, vector: Int) -> None:
        self.table.clear(vector)

    @contextmanager
    def filling(self, tile: ChannelTile) -> Iterator[Put]:
        if self.tiling.channel_last:
            yield self.table.set
            return
        # Storing single lanes would keep the window itself out of the registers.
        staging = self._new_table()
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
        return _RecentInRegisters(self, vector, list(fresh))


class _RecentInRegisters(Recent):
    def __init__(self, window: _InRegisters, vector: Int, fresh: list[Value]) -> None:
        self.window = window
        self.vector = vector
        self.fresh = fresh
        self.size = window.tiling.window
        self.lookahead = window.tiling.spec.lookahead

    def _entry(self, i: int) -> Value:
        return self.window.table.get(self.vector, i) if i < self.size else self.fresh[i - self.size]

    def _from(self, token: int) -> Value:
        first, lane = divmod(token, self.window.tiling.tokens_per_vector)
        rows = range(first, first + len(self.fresh))
        if lane == 0:
            return bundle(map(self._entry, rows))
        return bundle(cpu().align(self._entry(i), self._entry(i + 1), lane) for i in rows)

    def slide(self) -> None:
        for i in range(self.size):
            self.window.table.set(self.vector, i, self._entry(len(self.fresh) + i))

    def seen_by(self, tap: Tap) -> Value:
        return self._from(self.window.tokens - self.lookahead - tap.fixed_delay)

    def viewers(self, tap: Tap) -> Value:
        return self._from(self.lookahead + tap.fixed_delay)


class _InMemory(SlidingWindow):
    """Appends until its buffer is full, then moves the newest vectors to the front."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__(scratch)
        tiling = self.tiling
        self.capacity = tiling.window + max(
            min(tiling.window, MOST_ROOM), _FEWEST_TILES_OF_ROOM * tiling.rows
        )
        self.memory = scratch.per_vector(arithmetic().dtype, self.capacity * tiling.lanes)
        # The entry of each buffer at which its window begins.
        self.oldest = scratch.per_vector("int64", 1)

    def offset(self, vector: Int, entry: Int) -> Int:
        return (vector * self.capacity + entry) * self.tiling.lanes

    def clear(self, vector: Int) -> None:
        self.oldest.store(vector, 0)
        for i in loop(self.tiling.window):
            self.memory.store(self.offset(vector, i), arithmetic().zero().spread(self.tiling.lanes))

    @contextmanager
    def filling(self, tile: ChannelTile) -> Iterator[Put]:
        for vector in tile.numbers():
            self.clear(vector)
        width, skipped = self.tiling.channels_per_vector, self.tokens - self.history
        yield lambda vector, j, value: self.memory.store(
            self.offset(vector, 0) + (j + skipped) * width, value.spread(width)
        )

    def push(self, vector: Int, fresh: Value) -> Recent:
        size, lanes = self.tiling.window, self.tiling.lanes
        oldest = Variable(self.oldest.load(vector))
        with when(oldest.get() + (size + len(fresh)) > self.capacity):
            for i in loop(size):
                moved = self.memory.load(self.offset(vector, oldest.get() + i), lanes)
                self.memory.store(self.offset(vector, i), moved)
            oldest.set(0)
        origin = oldest.get()
        self.oldest.store(vector, origin + len(fresh))
        for entry, item in enumerate(fresh, size):
            self.memory.store(self.offset(vector, origin + entry), item)
        return _RecentInMemory(self, self.offset(vector, origin), len(fresh))


class _RecentInMemory(Recent):
    def __init__(self, window: _InMemory, start: Int, rows: int) -> None:
        self.window = window
        self.start = start
        self.rows = rows
        # The taps of one loop body overlap in what they read. This is the loop, and what it has.
        self._base: Int | None = None
        self._loaded: dict[int, Value] = {}

    def _load(self, tap: Tap, first_token: int, tokens_per_tap: int) -> Value:
        tiling = self.window.tiling
        if tap.base is not self._base or isinstance(tap.base, int):
            self._base, self._loaded = tap.base, {}
        start = self.start + tap.base * (tokens_per_tap * tiling.channels_per_vector)
        first = first_token + tap.offset * tokens_per_tap
        tokens = [first + row * tiling.tokens_per_vector for row in range(self.rows)]
        for token in tokens:
            if token not in self._loaded:
                at = start + token * tiling.channels_per_vector
                self._loaded[token] = self.window.memory.load(at, tiling.lanes)
        return bundle(self._loaded[token] for token in tokens)

    def seen_by(self, tap: Tap) -> Value:
        window = self.window
        return self._load(tap, window.tokens - window.history, window.tiling.spec.dilation)

    def viewers(self, tap: Tap) -> Value:
        return self._load(tap, self.window.history, -self.window.tiling.spec.dilation)

    def slide(self) -> None:
        """Appending has moved it already."""


def new_window(scratch: Scratch) -> SlidingWindow:
    return (
        _InMemory(scratch) if scratch.tiling.settings.window_is_in_memory else _InRegisters(scratch)
    )

"""A thread's tiles: which of their tokens belong together, and where results go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...core.formula import TOKENS
from ...tracing.statements import Variable, loop, otherwise, until, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, clamp, constant, maximum, minimum, select
from ..filter import Filter
from ..sequences import Batch
from .access import ACCESS_BYTES, ChannelPack, address_of, prefetch, write
from .grid import Form, Place
from .weights import Weights

# Bits that are used of each word of a tile's mask.
_BITS = 30
_FAR = 1 << 28


def _small(value: Int) -> Value:
    """An offset in 32 bits. One that is far outside a thread's chunk need not be exact."""
    return clamp(value, -_FAR, _FAR).cast("int32").let()


class Thread:
    """A thread's channels, on its way through a chunk of one row.

    Positions here count from the thread's first token, `origin`, so they take 32 bits.
    """

    def __init__(self, place: Place, batch: Batch, filter_: Filter) -> None:
        self.place, self.grid, self.batch, self.filter = place, place.grid, batch, filter_
        grid, field = self.grid, batch.program.field
        self.channels = ChannelPack(
            ((place.group * grid.lanes + place.lane) * grid.pack).let("d"), grid.pack
        )
        self.step = grid.team * grid.rows
        origin = place.chunk * field("repeat") * self.step + place.member * grid.rows
        if grid.chunked:
            skipped = self._locate(grid.output, 0) & (ACCESS_BYTES - 1)
            origin -= skipped >> (grid.output.itemsize // 2)
        self.origin = origin.let("origin")
        self.row_start, self.row_end = _small(0 - self.origin), _small(field("L") - self.origin)
        self._origins: dict[str, Value] = {}

    def _locate(self, tensor: Tensor, t: Int) -> Value:
        row, first = self.place.row, self.channels.first
        if self.grid.form is Form.ANY or tensor.axes != TOKENS:
            return address_of(tensor, tensor.locate(row, first, t))
        if self.grid.across_channels:
            return address_of(tensor, tensor.locate(row, 0, t) + first)
        return address_of(tensor, tensor.locate(row, first, 0) + t)

    def pitch(self, tensor: Tensor) -> Int:
        """The bytes from one token to the next."""
        adjacent = self.grid.chunked and tensor.axes == TOKENS
        return tensor.itemsize * (1 if adjacent else tensor.stride(len(tensor.axes) - 1))

    def address(self, tensor: Tensor, t: Value) -> Value:
        known = tensor.name in self._origins
        origin = self._origins[tensor.name] if known else self._locate(tensor, self.origin)
        return (origin + t.cast("int64") * self.pitch(tensor)).let("at")

    def _find_safe_range(self, tensors: Sequence[Tensor]) -> None:
        """Where wide accesses around a token stay within every tensor. That leaves out only a few
        tokens at a tensor's two ends, which are loaded one element at a time."""
        early = late = constant(False, "bool")
        for tensor in tensors:
            inside = self._locate(tensor, 0) - tensor.address
            last = tensor.offset(tensor.size(0) - 1, tensor.size(1) - 1) * tensor.itemsize
            early |= tensor.given & (inside < ACCESS_BYTES)
            late |= tensor.given & (inside + 2 * ACCESS_BYTES > last)
        self.safe_start = select(early, self.row_start + ACCESS_BYTES, -2 * _FAR).let()
        self.safe_end = select(late, self.row_end - ACCESS_BYTES, 2 * _FAR).let()

    def tiles(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ahead: int = 0
    ) -> Iterator[Tile]:
        """A tile with several sequences in it is visited once for each. Padding gets zeros."""
        grid, field, distance = self.grid, self.batch.program.field, self.grid.knobs["prefetch"]
        usual = [tensor for tensor in (*inputs, *outputs) if not tensor.optional]
        self._origins = {tensor.name: self._locate(tensor, self.origin) for tensor in usual}
        inputs = [t for t in inputs if t.axes == TOKENS and not (grid.bare and t.optional)]
        inputs = [] if grid.form is Form.ANY else inputs
        self._find_safe_range(inputs)
        present = (self.channels.first < field("D")).let()
        last = select(present, minimum(_small(field("repeat") * self.step), self.row_end), 0).let()
        position = Variable(constant(0, "int32"))
        # The first tiles are on their way while the weights are loaded.
        for i in range(distance):
            self._prefetch(inputs, position.get() + i * self.step, last)
        self.weights = Weights.of_block(self.filter, self.channels, self.place)
        sequence = _Sequence(self)
        with until(position, last) as t:
            if distance:
                self._prefetch(inputs, t + distance * self.step, last)
            yield from self._visits(t, sequence, outputs, ahead)
            position.set(t + self.step)

    def _prefetch(self, tensors: Sequence[Tensor], t: Value, last: Value) -> None:
        """Into the L2 cache, which takes no registers."""
        grid = self.grid
        for tensor in tensors:
            with when((t < last) & (tensor.given if tensor.optional else True)):
                at, step = self.address(tensor, t), ACCESS_BYTES // tensor.itemsize
                for i in range(0, grid.rows, 1 if grid.across_channels else step):
                    prefetch(at + self.pitch(tensor) * i)

    def _visits(
        self, t: Value, sequence: _Sequence, outputs: Sequence[Tensor], ahead: int
    ) -> Iterator[Tile]:
        end = minimum(t + self.grid.rows, self.row_end).let("end")
        position = Variable(maximum(t, self.row_start) if self.grid.chunked else t)
        if self.grid.bare:
            yield Tile(self, sequence, t, position.get(), end, ahead)
            return
        with until(position, end) as first:
            # Only a chunked tile has to stay where it is.
            tile = Tile(self, sequence, t if self.grid.chunked else first, first, end, ahead)
            with when(sequence.live.get()):
                yield tile
            with otherwise():
                for i in loop(self.token(tile.t + tile.stop), self.token(first)):
                    for tensor in outputs:
                        self.channels.store(tensor, self.place.row, i, self.channels.zero())
            position.set(tile.t + tile.stop)

    def token(self, position: Value) -> Value:
        return (self.origin + position.cast("int64")).let()


class _Sequence:
    """The sequence that a thread is in. It is looked up anew from position `stale` on."""

    def __init__(self, thread: Thread) -> None:
        self.thread, batch = thread, thread.batch
        self.start, self.end = Variable(thread.row_start), Variable(thread.row_end)
        self.live = Variable(constant(True, "bool"))
        divided = batch.seq_idx.given | batch.offsets.given | batch.lengths.given
        self.stale = Variable(select(divided, constant(-_FAR, "int32"), _FAR))

    def look_up(self, position: Value) -> Value:
        """Returns the token's label."""
        thread, reader = self.thread, self.thread.batch.reader()
        token = thread.token(position)
        n, label = (reader.read(name, thread.place.row, token) for name in ("sequence", "label"))
        self.live.set(label >= 0)
        self.end.set(thread.row_end)
        with when(label >= 0):
            self.start.set(_small(reader.read("start", n) - thread.origin))
            self.end.set(_small(reader.read("end", n) - thread.origin))
        lasts = (label >= 0) & ~thread.batch.seq_idx.given
        self.stale.set(select(lasts, self.end.get(), -_FAR))
        return label


class Tile:
    """Offsets count from position `t`. Those from `begin` to `stop` are one sequence's, and this
    visit's to write. The sequence lies between the offsets `low` and `high`."""

    def __init__(
        self, thread: Thread, sequence: _Sequence, t: Value, first: Value, end: Value, ahead: int
    ) -> None:
        self.thread, self.grid, self.batch, self.t = thread, thread.grid, thread.batch, t
        self.first, self.begin = (
            first,
            (first - t).let() if self.grid.chunked else constant(0, "int32"),
        )
        self.history, self.reach = self.batch.history, self.grid.rows + ahead
        stop, words = Variable(end - t), range(-(-(self.history + self.reach) // _BITS))
        foreign = [Variable(constant(0, "int32")) for _ in words]
        if not self.grid.bare:
            with when(first >= sequence.stale.get()):
                label = sequence.look_up(first)
                with when(self.batch.seq_idx.given):
                    self._find_others(label, foreign, stop)
        self.low, self.high = ((edge.get() - t).let() for edge in (sequence.start, sequence.end))
        self.stop = minimum(stop.get(), self.high).let("stop")

        def below(offset: Value, word: int) -> Value:
            return (
                constant(1, "int32") << clamp(offset + self.history - word * _BITS, 0, _BITS)
            ) - 1

        # Bit `history + offset` is set where the token is there and is this sequence's.
        self._members = [
            (below(self.high, w) - below(self.low, w)) & (-1 - foreign[w].get()) for w in words
        ]
        self.complete = (self.low <= -self.history) & (self.high >= self.reach)
        for word in foreign:
            self.complete &= word.get().eq(0)
        self.whole = (self.stop - self.begin).eq(self.grid.rows)
        self.safe = (t - self.history >= thread.safe_start) & (t + self.reach <= thread.safe_end)

    def _find_others(self, label: Value, foreign: list[Variable], stop: Variable) -> None:
        """Mark the tokens that have another label, and stop at the first."""
        thread, one = self.thread, constant(1, "int32")
        low = maximum(self.t - self.history, thread.row_start)
        high = minimum(self.t + self.reach, thread.row_end)
        for token in loop(thread.token(high), thread.token(low)):
            other = self.batch.seq_idx.index(thread.place.row, token).ne(label).let()
            offset = (token - thread.origin).cast("int32") - self.t
            for number, word in enumerate(foreign):
                bit = offset + (self.history - number * _BITS)
                here = other & (bit >= 0) & (bit < _BITS) if len(foreign) > 1 else other
                word.set(word.get() | select(here, one << (bit & 31), 0))
            stop.set(select(other & (offset > self.begin), minimum(stop.get(), offset), stop.get()))

    def has(self, offset: int) -> Condition:
        if self.grid.bare and not self.grid.chunked:
            return self.low <= offset if offset < 0 else True if offset == 0 else self.high > offset
        word, bit = divmod(offset + self.history, _BITS)
        return (self._members[word] & (1 << bit)).ne(0)

    def owns(self, offset: int) -> Condition:
        if self.grid.chunked:
            return (self.stop > offset) & (self.begin <= offset)
        return True if offset == 0 else self.stop > offset

    def state(
        self, tensor: Tensor, offsets: Sequence[int], final: bool
    ) -> Iterator[tuple[int, Value]]:
        """Each of `offsets` that has a column in this initial or final state, and that column."""
        reader, row = self.batch.reader(), self.thread.place.row
        first, t = self.thread.token(self.first), self.thread.token(self.t)
        n, label = (reader.read(name, row, first) for name in ("sequence", "label"))
        edge = reader.read("end" if final else "start", n)
        with when(reader.read("last_label" if final else "first_label", n).eq(label)):
            for offset in offsets:
                column = (t - edge + (self.history + offset)).let()
                with when((column >= 0) & (column < self.history)):
                    yield offset, self.thread.channels.load(tensor, n, column)

    def spans(self, begin: int, end: int) -> list[range]:
        """Offsets that are computed together: one row of a pack, or many of a single channel."""
        size = 1 if self.grid.across_channels else self.grid.rows
        return [range(i, min(i + size, end)) for i in range(begin, end, size)]

    def store(self, tensor: Tensor, span: range, value: Value) -> None:
        at, pitch = self.thread.address(tensor, self.t), self.thread.pitch(tensor)
        if self.grid.across_channels:
            write(tensor, at + pitch * span[0], value, self.owns(span[0]))
            return
        with when(self.whole if self.grid.chunked else False):
            if self.grid.chunked:
                write(tensor, at, value)
        with otherwise():
            for offset, item in zip(span, value, strict=True):
                write(tensor, at + pitch * offset, item, self.owns(offset))

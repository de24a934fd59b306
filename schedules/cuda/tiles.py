"""A thread's tiles: which of their tokens belong together, and where results go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...core.formula import TOKENS
from ...tracing.statements import Variable, loop, otherwise, until, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, clamp, constant, minimum, select
from ..filter import Filter, Source, Tap, Taps
from ..sequences import Batch
from .access import ACCESS_BYTES, ChannelPack, address_of, prefetch, write
from .grid import Form, Place

# Bits that are used of each word of a tile's mask.
_BITS = 30


class Weights:
    """The filter of a thread's channels, and their other operands, in registers."""

    def __init__(self, filter_: Filter, channels: ChannelPack) -> None:
        self.filter, self.channels, self.taps = filter_, channels, Taps.unrolled(filter_.spec)
        self.columns = channels.columns(filter_.weight, filter_.spec.width)
        self.bias = filter_.bias_of(channels)
        self.operands = {tensor.name: channels.load(tensor, 0, 0) for tensor in filter_.per_channel}

    def of(self, tap: Tap) -> Value:
        return self.columns[tap.offset]

    def preactivation(self, sample: Source) -> Value:
        return self.filter.preactivation(self.taps, self.bias, self.of, sample)


class Thread:
    """A thread's channels, on its way through a chunk of one row."""

    def __init__(self, place: Place, batch: Batch, filter_: Filter) -> None:
        self.place, self.grid, self.batch, self.filter = place, place.grid, batch, filter_
        first = (place.group * place.grid.lanes + place.lane) * place.grid.pack
        self.channels = ChannelPack(first.let("d"), place.grid.pack)

    def address(self, tensor: Tensor, t: Int) -> Value:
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

    def tiles(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], ahead: int = 0
    ) -> Iterator[Tile]:
        """A tile with several sequences in it is visited once for each. Padding gets zeros."""
        grid, place, field = self.grid, self.place, self.batch.program.field
        step, distance = grid.team * grid.rows, grid.knobs["prefetch"]
        with when(self.channels.first < field("D")):
            first = place.chunk * field("repeat") * step + place.member * grid.rows
            if grid.chunked:
                skipped = self.address(grid.output, 0) & (ACCESS_BYTES - 1)
                first -= skipped >> (grid.output.itemsize // 2)
            last = minimum(first + field("repeat") * step, field("L")).let("last")
            # The first tiles are on their way while the weights are loaded.
            for i in loop(distance):
                self._prefetch(inputs, first + i * step, last)
            self.weights, position = Weights(self.filter, self.channels), Variable(first)
            with until(position, last) as t:
                if distance:
                    self._prefetch(inputs, t + distance * step, last)
                yield from self._visits(t, outputs, ahead)
                position.set(t + step)

    def _prefetch(self, tensors: Sequence[Tensor], t: Value, last: Value) -> None:
        """Into the L2 cache, which takes no registers."""
        grid = self.grid
        with when(t < last if grid.form is not Form.ANY else False):
            for tensor in (tensor for tensor in tensors if tensor.axes == TOKENS):
                with when(tensor.given if tensor.optional else True):
                    at, step = self.address(tensor, t), ACCESS_BYTES // tensor.itemsize
                    for i in range(0, grid.rows, 1 if grid.across_channels else step):
                        prefetch(at + self.pitch(tensor) * i)

    def _visits(self, t: Value, outputs: Sequence[Tensor], ahead: int) -> Iterator[Tile]:
        grid, length = self.grid, self.batch.program.field("L")
        end = minimum(length - t, grid.rows).cast("int32").let("end")
        begin = Variable(clamp(0 - t, 0, grid.rows).cast("int32") if grid.chunked else end * 0)
        with until(begin, end) as offset:
            # Only a chunked tile has to stay where it is.
            moved = constant(0, "int32") if grid.chunked else offset
            tile = Tile(self, t + moved.cast("int64"), offset - moved, end - moved, ahead)
            with when(tile.live):
                yield tile
            with otherwise():
                for i in loop(tile.stop.cast("int64"), constant(tile.begin).cast("int64")):
                    for tensor in outputs:
                        self.channels.store(
                            tensor, self.place.row, tile.t + i, self.channels.zero()
                        )
            begin.set(tile.stop + moved)


class Tile:
    """Offsets count from token `t`. Those from `begin` to `stop` are one sequence's, and this
    visit's to write. The sequence lies within `low` and `high`, which reach into the halo."""

    def __init__(self, thread: Thread, t: Value, begin: Value, end: Value, ahead: int) -> None:
        self.thread, self.grid, self.batch, self.t = thread, thread.grid, thread.batch, t.let("t")
        self.begin: Int = begin.let() if self.grid.chunked else 0
        self.history, self.reach = self.batch.history, self.grid.rows + ahead
        self.first = (self.t + constant(self.begin).cast("int64")).let()
        batch, length = self.batch, self.batch.program.field("L")
        low, high = Variable(self._offset(constant(0))), Variable(self._offset(length))
        stop, live = Variable(end), Variable(constant(True, "bool"))
        words = range(-(-(self.history + self.reach) // _BITS))
        foreign = [Variable(constant(0, "int32")) for _ in words]
        with when(batch.seq_idx.given | batch.offsets.given | batch.lengths.given):
            reader = batch.reader()
            n, label = (
                reader.read(name, thread.place.row, self.first) for name in ("sequence", "label")
            )
            live.set(label >= 0)
            with when(label >= 0):
                low.set(self._offset(reader.read("start", n)))
                high.set(self._offset(reader.read("end", n)))
                stop.set(minimum(end, high.get()))
            with when(batch.seq_idx.given):
                self._find_others(label, low.get(), high.get(), foreign, stop)
        self.low, self.high, self.stop, self.live = low.get(), high.get(), stop.get(), live.get()

        def below(offset: Value, word: int) -> Value:
            return (
                constant(1, "int32") << clamp(offset + self.history - word * _BITS, 0, _BITS)
            ) - 1

        # Bit `history + offset` is set where the token is there and is this sequence's.
        self._members = [
            ((below(self.high, w) - below(self.low, w)) & (-1 - foreign[w].get())).let()
            for w in words
        ]
        self.complete = (self.low.eq(-self.history) & self.high.eq(self.reach)).let()
        for word in foreign:
            self.complete &= word.get().eq(0)
        self.whole = (
            self.stop.eq(self.grid.rows) & (begin.eq(0) if self.grid.chunked else True)
        ).let()

    def _offset(self, position: Value) -> Value:
        return clamp(position - self.t, -self.history, self.reach).cast("int32")

    def _find_others(
        self, label: Value, low: Value, high: Value, foreign: list[Variable], stop: Variable
    ) -> None:
        """Mark the tokens that have another label, and stop at the first."""
        seq_idx, row = self.batch.seq_idx, self.thread.place.row
        for i in loop(high.cast("int64"), low.cast("int64")):
            other, offset = seq_idx.index(row, self.t + i).ne(label).let(), i.cast("int32")
            for number, word in enumerate(foreign):
                bit = offset + (self.history - number * _BITS)
                here = other & (bit >= 0) & (bit < _BITS)
                word.set(word.get() | select(here, constant(1, "int32") << (bit & 31), 0))
            stop.set(select(other & (offset > self.begin), minimum(stop.get(), offset), stop.get()))

    def has(self, offset: int) -> Value:
        word, bit = divmod(offset + self.history, _BITS)
        return (self._members[word] & (1 << bit)).ne(0)

    def owns(self, offset: int) -> Condition:
        if self.grid.chunked:
            return (self.stop > offset) & (constant(self.begin) <= offset)
        return True if offset == 0 else self.stop > offset

    def state(
        self, tensor: Tensor, offsets: Sequence[int], final: bool
    ) -> Iterator[tuple[int, Value]]:
        """Each of `offsets` that has a column in this initial or final state, and that column."""
        reader, row = self.batch.reader(), self.thread.place.row
        n, label = (reader.read(name, row, self.first) for name in ("sequence", "label"))
        edge = reader.read("end" if final else "start", n)
        with when(reader.read("last_label" if final else "first_label", n).eq(label)):
            for offset in offsets:
                column = (self.t - edge + (self.history + offset)).let()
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

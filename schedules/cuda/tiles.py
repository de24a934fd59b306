"""A thread's loop over its tiles: which of their tokens belong together, and where results go.

    for each of the thread's tiles:
        prefetch a later one
        for each sequence that has tokens in it:        a *visit*
            find which tokens around the tile are that sequence's
            compute and store its tokens, or write zeros for padding

*Positions* count from the thread's first token, so that they take 32 bits. *Offsets* count from a
tile's first token, and are constants.

A *tile* is `grid.rows` tokens of a thread's channels, and a *chunk* is the tokens of one block, in
which each thread takes `repeat` tiles. `grid.accesses_tokens` says that one load or store has
several tokens, as in aligned channel-first tensors. A token's *label* is its id in `seq_idx`, if
that is given, and is negative for padding. A tensor may *cover* only some channels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...tracing.statements import Variable, branches, loop, otherwise, until, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, clamp, constant, maximum, minimum, select
from ..sequences import Batch
from .access import ChannelVector, address_of, prefetch, write
from .grid import Alignment, Place
from .groups import WarpSums
from .isa import ACCESS_BYTES
from .weights import weights_of_block

# Bits that are used of each word of a tile's mask.
_BITS = 30
# A position beyond any chunk.
_FAR = 1 << 28


def _position(value: Int) -> Value:
    """In 32 bits. One that is far outside a thread's chunk need not be exact."""
    return clamp(value, -_FAR, _FAR).cast("int32").let()


@dataclass(frozen=True)
class Tokens:
    """The part of a row that is cut into chunks: `begin` to `end`. It may read from `start`."""

    start: Int
    begin: Int
    end: Value


@dataclass(frozen=True)
class Halo:
    """How many tokens before and after a tile are read."""

    before: int
    after: int


class Thread:
    """A thread's channels, on its way through a chunk. Without a `batch` to look sequences up in,
    all of `tokens` are one sequence."""

    def __init__(self, place: Place, tokens: Tokens, batch: Batch | None) -> None:
        self.place = place
        self.grid = grid = place.grid
        self.batch = batch
        first = grid.layout.first_channel(
            place.channel_range, place.along_channels, grid.channel_threads
        )
        self.channels = ChannelVector(first, grid.vector_size)
        self.group_sum = (
            WarpSums(grid.layout, place.thread, first) if grid.layout.has_sums else None
        )
        # From one of its tiles to the next.
        self.step = grid.token_threads * grid.rows
        origin = place.chunk * grid.program.field("repeat") * self.step + tokens.begin
        origin += place.along_tokens * grid.rows
        if grid.accesses_tokens:
            # Move back to the boundary of an access in the output. The shift turns bytes into
            # tokens.
            past_boundary = self._locate(grid.output, tokens.begin) & (ACCESS_BYTES - 1)
            origin -= past_boundary >> (grid.output.itemsize.bit_length() - 1)
        self.origin = origin.let("origin")
        # The row's limits and those of `tokens`, as positions.
        self.row_start = _position(0 - self.origin)
        self.row_end = _position(grid.program.field("L") - self.origin)
        self.start = _position(tokens.start - self.origin)
        self.begin = _position(tokens.begin - self.origin)
        self.end = _position(tokens.end - self.origin)
        self._origins: dict[str, Value] = {}

    def _locate(self, tensor: Tensor, t: Int) -> Value:
        """The address of this thread's first channel at token t."""
        row, first = self.place.row, self.channels.first
        if self.grid.alignment is Alignment.ANY or not tensor.is_like_x:
            return address_of(tensor, tensor.locate(row, first, t))
        if self.grid.channel_last:
            own = first - tensor.part.start if tensor.part else first
            return address_of(tensor, tensor.offset(row, 0, t) + own)
        return address_of(tensor, tensor.locate(row, first, 0) + t)

    def pitch(self, tensor: Tensor) -> Int:
        """The bytes from one token to the next."""
        is_dense = self.grid.accesses_tokens and tensor.is_like_x
        return tensor.itemsize * (1 if is_dense else tensor.stride(tensor.axes.index("L")))

    def address(self, tensor: Tensor, position: Value) -> Value:
        is_known = tensor.name in self._origins
        origin = self._origins[tensor.name] if is_known else self._locate(tensor, self.origin)
        return (origin + position.cast("int64") * self.pitch(tensor)).let("at")

    def token(self, position: Value) -> Value:
        return (self.origin + position.cast("int64")).let()

    def covered_by(self, tensor: Tensor) -> Condition:
        return tensor.covers(self.channels.first)

    def _find_safe_range(self, tensors: Sequence[Tensor]) -> None:
        """Where wide accesses around a token stay within every tensor. That leaves out only a few
        tokens at a tensor's two ends, which are loaded one element at a time."""
        is_first_row = is_last_row = constant(False, "bool")
        for tensor in tensors:
            row_offset = self._locate(tensor, 0) - tensor.address
            last_row_offset = (
                tensor.offset(tensor.size(0) - 1, tensor.size(1) - 1) * tensor.itemsize
            )
            is_read = tensor.given & self.covered_by(tensor)
            is_first_row |= is_read & (row_offset < ACCESS_BYTES)
            # A load that is shifted into place reads up to one access more than its own.
            is_last_row |= is_read & (row_offset + 2 * ACCESS_BYTES > last_row_offset)
        # A margin of ACCESS_BYTES tokens is at least an access. Twice _FAR is beyond any position.
        self.safe_start = select(is_first_row, self.row_start + ACCESS_BYTES, -2 * _FAR).let()
        self.safe_end = select(is_last_row, self.row_end - ACCESS_BYTES, 2 * _FAR).let()

    def _stop(self) -> Value:
        """The position at which this thread is done."""
        field = self.grid.program.field
        stop = minimum(_position(field("repeat") * self.step), self.end)
        return select(self.channels.first < field("D"), stop, 0).let()

    def visits(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], halo: Halo
    ) -> Iterator[Tile]:
        """Trace the loop over this thread's tiles, and yield inside it, so that the caller's loop
        body is traced as the body of a visit. `outputs` get zeros for padding. All of a block's
        threads must call this, since loading the weights may take a barrier."""
        grid, tiles_ahead = self.grid, self.grid.knobs["prefetch"]
        always_given = [tensor for tensor in (*inputs, *outputs) if not tensor.optional]
        self._origins = {tensor.name: self._locate(tensor, self.origin) for tensor in always_given}
        # Those that take wide loads. A plain grid serves only calls with no optional tensors.
        wide_inputs = [t for t in inputs if t.is_like_x and not (grid.is_plain and t.optional)]
        if grid.alignment is Alignment.ANY:
            wide_inputs = []
        self._find_safe_range(wide_inputs)
        stop = self._stop()
        position = Variable(constant(0, "int32"))
        # The first tiles are on their way while the weights are loaded.
        for i in range(tiles_ahead):
            self._prefetch(wide_inputs, position.get() + i * self.step, stop)
        self.weights = weights_of_block(self.place, self.channels)
        sequence = _Sequence(self)
        with until(position, stop) as t:
            if tiles_ahead:
                self._prefetch(wide_inputs, t + tiles_ahead * self.step, stop)
            yield from self._visits_of_tile(t, sequence, outputs, halo)
            position.set(t + self.step)

    def _prefetch(self, tensors: Sequence[Tensor], t: Value, stop: Value) -> None:
        for tensor in tensors:
            is_given = tensor.given if tensor.optional else True
            with when((t < stop) & is_given & self.covered_by(tensor)):
                at = self.address(tensor, t)
                tokens_per_access = 1 if self.grid.channel_last else ACCESS_BYTES // tensor.itemsize
                for offset in range(0, self.grid.rows, tokens_per_access):
                    prefetch(at + self.pitch(tensor) * offset)

    def _visits_of_tile(
        self, t: Value, sequence: _Sequence, outputs: Sequence[Tensor], halo: Halo
    ) -> Iterator[Tile]:
        """Yield a visit for each sequence in the tile at `t`, and write zeros for padding."""
        end = minimum(t + self.grid.rows, self.end).let("end")
        position = Variable(maximum(t, self.begin) if self.grid.accesses_tokens else t)
        if self.batch is None:
            yield Tile(self, sequence, t, position.get(), end, halo)
            return
        with until(position, end) as first:
            # Only a tile whose accesses have several tokens has to stay where it is.
            tile = Tile(self, sequence, t if self.grid.accesses_tokens else first, first, end, halo)
            with when(sequence.live.get()):
                yield tile
            with otherwise():
                self._write_zeros(outputs, first, tile.t + tile.stop)
            position.set(tile.t + tile.stop)

    def _write_zeros(self, outputs: Sequence[Tensor], first: Value, stop: Value) -> None:
        for token in loop(self.token(first), self.token(stop)):
            for tensor in outputs:
                with when(self.covered_by(tensor)):
                    self.channels.store(tensor, self.place.row, token, self.channels.zero())

    def write_zeros(self, outputs: Sequence[Tensor]) -> None:
        """In all of its tiles."""
        position = Variable(constant(0, "int32"))
        with until(position, self._stop()) as t:
            self._write_zeros(
                outputs, maximum(t, self.begin), minimum(t + self.grid.rows, self.end)
            )
            position.set(t + self.step)


class _Sequence:
    """The sequence that a thread is in. It is looked up anew from the position `known_until` on."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        self.start = Variable(thread.start)
        self.end = Variable(thread.end)
        self.live = Variable(constant(True, "bool"))
        if batch := thread.batch:
            is_divided = batch.seq_idx.given | batch.offsets.given | batch.lengths.given
            self.known_until = Variable(select(is_divided, constant(-_FAR, "int32"), _FAR))

    def look_up(self, batch: Batch, position: Value) -> Value:
        """Returns the label of the token at `position`."""
        thread, reader = self.thread, batch.reader()
        token = thread.token(position)
        number = reader.read("sequence", thread.place.row, token)
        label = reader.read("label", thread.place.row, token)
        self.live.set(label >= 0)
        self.end.set(thread.end)
        with when(label >= 0):
            self.start.set(_position(reader.read("start", number) - thread.origin))
            self.end.set(_position(reader.read("end", number) - thread.origin))
        # Ids say nothing of where they end, and neither does padding.
        lasts = (label >= 0) & ~batch.seq_idx.given
        self.known_until.set(select(lasts, self.end.get(), -_FAR))
        return label


class Tile:
    """One visit to the tile at the position `t`, from the position `first` to at most `end`.

    The offsets from `begin` to `stop` are this visit's to write. Its sequence lies between the
    offsets `low` and `high`.
    """

    def __init__(
        self, thread: Thread, sequence: _Sequence, t: Value, first: Value, end: Value, halo: Halo
    ) -> None:
        self.thread = thread
        self.grid = thread.grid
        self.t = t
        self.first = first
        self.begin = (first - t).let() if self.grid.accesses_tokens else constant(0, "int32")
        # The offsets that are read.
        self.offsets = range(-halo.before, self.grid.rows + halo.after)
        stop = Variable(end - t)
        # Masks have a bit for each offset, in so many words. `other_ids` marks other labels.
        words = range(-(-len(self.offsets) // _BITS))
        other_ids = [Variable(constant(0, "int32")) for _ in words]
        if batch := thread.batch:
            with when(first >= sequence.known_until.get()):
                label = sequence.look_up(batch, first)
                with when(batch.seq_idx.given):
                    self._find_other_ids(batch.seq_idx, label, other_ids, stop)
        self.low = (sequence.start.get() - t).let()
        self.high = (sequence.end.get() - t).let()
        self.stop = minimum(stop.get(), self.high).let("stop")

        def bits_below(offset: Value, word: int) -> Value:
            count = clamp(offset + halo.before - word * _BITS, 0, _BITS)
            return (constant(1, "int32") << count) - 1

        # A bit for each of `offsets`, set where the token is there and is this sequence's.
        # `-1 - x` is the complement of x.
        self._members = [
            (bits_below(self.high, w) - bits_below(self.low, w)) & (-1 - other_ids[w].get())
            for w in words
        ]
        # Whether all the tokens that are read are the sequence's, and all the tile's are written.
        self.has_all = (self.low <= self.offsets.start) & (self.high >= self.offsets.stop)
        for word in other_ids:
            self.has_all &= word.get().eq(0)
        self.owns_all = (self.stop - self.begin).eq(self.grid.rows)
        # Whether wide loads of the tile and its halo stay inside the tensors.
        is_past_start = t + self.offsets.start >= thread.safe_start
        self.is_safe = is_past_start & (t + self.offsets.stop <= thread.safe_end)

    def _find_other_ids(
        self, seq_idx: Tensor, label: Value, marks: list[Variable], stop: Variable
    ) -> None:
        """Mark the tokens that have another id than `label`, and stop the visit at the first."""
        thread, one = self.thread, constant(1, "int32")
        low = maximum(self.t + self.offsets.start, thread.start)
        high = minimum(self.t + self.offsets.stop, thread.end)
        for token in loop(thread.token(low), thread.token(high)):
            is_other = seq_idx.index(thread.place.row, token).ne(label).let()
            offset = (token - thread.origin).cast("int32") - self.t
            for number, word in enumerate(marks):
                bit = offset - (self.offsets.start + number * _BITS)
                is_here = is_other & (bit >= 0) & (bit < _BITS) if len(marks) > 1 else is_other
                word.set(word.get() | select(is_here, one << (bit & 31), 0))
            ends_visit = is_other & (offset > self.begin)
            stop.set(select(ends_visit, minimum(stop.get(), offset), stop.get()))

    def has(self, offset: int) -> Condition:
        """Whether the token there is this sequence's."""
        if self.thread.batch is None and not self.grid.accesses_tokens:
            return self.low <= offset if offset < 0 else True if offset == 0 else self.high > offset
        word, bit = divmod(offset - self.offsets.start, _BITS)
        return (self._members[word] & (1 << bit)).ne(0)

    def owns(self, offset: int) -> Condition:
        if self.grid.accesses_tokens:
            return (self.stop > offset) & (self.begin <= offset)
        return True if offset == 0 else self.stop > offset

    def state(
        self, batch: Batch, tensor: Tensor, offsets: Sequence[int], is_final: bool
    ) -> Iterator[tuple[int, Value]]:
        """Each of `offsets` that has a column in this initial or final state, and that column."""
        reader, row = batch.reader(), self.thread.place.row
        first, t = self.thread.token(self.first), self.thread.token(self.t)
        number = reader.read("sequence", row, first)
        label = reader.read("label", row, first)
        edge = reader.read("end" if is_final else "start", number)
        with when(reader.read("last_label" if is_final else "first_label", number).eq(label)):
            for offset in offsets:
                column = (t - edge + (batch.history + offset)).let()
                with when((column >= 0) & (column < batch.history)):
                    yield offset, self.thread.channels.load(tensor, number, column)

    def spans(self, begin: int, end: int) -> list[range]:
        """Offsets that are computed together: one token of some channels, or many of one."""
        size = 1 if self.grid.channel_last else self.grid.rows
        return [range(i, min(i + size, end)) for i in range(begin, end, size)]

    def store(self, tensor: Tensor, span: range, value: Value) -> None:
        at, pitch = self.thread.address(tensor, self.t), self.thread.pitch(tensor)
        covered = self.thread.covered_by(tensor)
        if self.grid.channel_last:
            write(tensor, at + pitch * span[0], value, self.owns(span[0]) & covered)
            return
        for is_one_access in branches(self.grid.accesses_tokens and self.owns_all):
            if is_one_access:
                write(tensor, at, value, covered)
            else:
                for offset, item in zip(span, value, strict=True):
                    write(tensor, at + pitch * offset, item, self.owns(offset) & covered)

"""A thread's loop over its tiles: which of their tokens belong together, and where results go.

    for each of the thread's tiles:
        prefetch a later one
        for each sequence that has tokens in it:        a *visit*
            find which tokens around the tile are that sequence's
            compute and store its tokens, or write zeros for padding

*Positions* count from the thread's first token, so that they take 32 bits. *Offsets* count from a
tile's first token, and are constants.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Variable, branches, choose, loop, otherwise, until, when, while_
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, clamp, constant, maximum, minimum, select
from ..sequences import Batch
from .access import ChannelVector, address_of, prefetch, write
from .boundaries import Boundaries
from .grid import Alignment, Place
from .groups import WarpSums
from .isa import ACCESS_BYTES
from .ptx import advanced, held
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
        self.step = grid.rows if grid.tiles_adjoin else grid.token_threads * grid.rows
        tiles_before = place.along_tokens * (
            grid.program.field("repeat") if grid.tiles_adjoin else 1
        )
        origin = tokens.begin + place.chunk * grid.chunk_tokens + tiles_before * grid.rows
        if grid.accesses_tokens:
            # Move back to the boundary of an access in the output. The shift turns bytes into
            # tokens.
            past_boundary = self.locate(grid.output, tokens.begin) & (ACCESS_BYTES - 1)
            origin -= past_boundary >> (grid.output.itemsize.bit_length() - 1)
        self.origin = origin.let("origin")
        # The row's limits and those of `tokens`, as positions.
        self.row_start = _position(0 - self.origin)
        self.row_end = _position(grid.program.field("L") - self.origin)
        limits = [_position(t - self.origin) for t in (tokens.start, tokens.begin, tokens.end)]
        self.start, self.begin, self.end = map(held, limits) if grid.accesses_tokens else limits

    def locate(self, tensor: Tensor, t: Int) -> Value:
        """The address of this thread's first channel at token t."""
        row, first = self.place.row, self.channels.first
        if self.grid.alignment is Alignment.ANY or not tensor.is_like_x:
            return address_of(tensor, tensor.locate(row, first, t))
        if self.grid.channel_last:
            own = first - tensor.part.start if tensor.part else first
            return address_of(tensor, tensor.offset(row, 0, t) + own)
        return address_of(tensor, tensor.locate(row, first, 0) + t)

    def token(self, position: Value) -> Value:
        """Only rare branches need this, and `held` stops NVRTC from hoisting it out of them."""
        return (self.origin + held(position).cast("int64")).let()

    def covered_by(self, tensor: Tensor) -> Condition:
        return tensor.covers(self.channels.first)

    def find_stop(self) -> Value:
        """The position at which this thread is done."""
        field = self.grid.program.field
        stop = minimum(_position(field("repeat") * self.step), self.end)
        return select(self.channels.first < field("D"), stop, 0).let()

    def fill_between(
        self, outputs: Sequence[Tensor], value: Value, first: Value, stop: Value
    ) -> None:
        for token in loop(self.token(first), self.token(stop)):
            for tensor in outputs:
                with when(self.covered_by(tensor)):
                    self.channels.store(tensor, self.place.row, token, value)

    def fill(self, outputs: Sequence[Tensor], value: Value) -> None:
        """In all of its tiles."""
        position = Variable(constant(0, "int32"))
        with until(position, self.find_stop()) as t:
            self.fill_between(
                outputs, value, maximum(t, self.begin), minimum(t + self.grid.rows, self.end)
            )
            position.set(t + self.step)


class Visits:
    """A thread's loop over its tiles. A `for` over it traces its body as that of a visit.

    `outputs` get zeros for padding. All of a block's threads must make one, since loading the
    weights may take a barrier.
    """

    def __init__(
        self, thread: Thread, inputs: Sequence[Tensor], outputs: Sequence[Tensor], halo: Halo
    ) -> None:
        self.thread, self.outputs, self.halo = thread, outputs, halo
        self.grid = grid = thread.grid
        always_given = [tensor for tensor in (*inputs, *outputs) if not tensor.optional]
        self._origins = {t.name: thread.locate(t, thread.origin) for t in always_given}
        self._wide_inputs = [
            tensor
            for tensor in inputs
            if tensor.is_like_x and grid.alignment is not Alignment.ANY
            if not (grid.is_plain and tensor.optional)
        ]
        if grid.accesses_tokens or grid.alignment is Alignment.SHIFTED:
            self.safe_start, self.safe_end = self._safe_range(self._wide_inputs)
        self.stop = thread.find_stop()
        # The first tiles are on their way while the weights are loaded.
        for i in range(grid.knobs["prefetch"]):
            self._prefetch(constant(i * thread.step, "int32"))
        self.weights = weights_of_block(thread.place, thread.channels)
        self.sequence = _Sequence(thread, halo)

    def __iter__(self) -> Iterator[Tile]:
        batch, step, tiles_ahead = self.thread.batch, self.thread.step, self.grid.knobs["prefetch"]
        # Channel-first, the lanes of a warp have different tokens, and all would wait for the one
        # at a boundary between ids. So those tiles are left to a second sweep.
        sweeps: Iterable[Int] = [0]
        if self.grid.accesses_tokens and batch:
            sweeps = loop(select(batch.seq_idx.given, 2, 1))
        for sweep in sweeps:
            position = Variable(constant(0, "int32"))
            if isinstance(sweep, Value):
                self._skip_to_boundary(position, sweep)
            with until(position, self.stop) as t:
                if tiles_ahead:
                    self._prefetch(t + tiles_ahead * step)
                is_due = isinstance(sweep, int) or sweep.ne(0) | ~self.sequence.has_boundary(t)
                with when(is_due):
                    yield from self._visits_of_tile(t)
                position.set(t + step)
                if isinstance(sweep, Value):
                    self._skip_to_boundary(position, sweep)

    def address(self, tensor: Tensor, position: Value, offset: int = 0) -> Value:
        """Of the thread's first channel, `offset` tokens after `position`."""
        thread, is_known = self.thread, tensor.name in self._origins
        origin = self._origins[tensor.name] if is_known else thread.locate(tensor, thread.origin)
        pitch = tensor.stride_along("L") * tensor.itemsize
        is_aligned = self.grid.alignment is not Alignment.ANY and tensor.is_like_x
        if is_aligned and self.grid.tiles_adjoin:
            return advanced(origin, position + offset, pitch)
        if is_aligned and self.grid.accesses_tokens:
            return advanced(origin, position, tensor.itemsize) + tensor.itemsize * offset
        return (origin + position.cast("int64") * pitch).let() + pitch * offset

    def _safe_range(self, tensors: Sequence[Tensor]) -> tuple[Value, Value]:
        """Where wide accesses around a token stay within every tensor. That leaves out only a few
        tokens at a tensor's two ends, which are loaded one element at a time."""
        thread = self.thread
        is_first_row = is_last_row = constant(False, "bool")
        for tensor in tensors:
            row_offset = thread.locate(tensor, 0) - tensor.address
            last_row_offset = (
                tensor.offset(tensor.size(0) - 1, tensor.size(1) - 1) * tensor.itemsize
            )
            is_read = tensor.given & thread.covered_by(tensor)
            is_first_row |= is_read & (row_offset < ACCESS_BYTES)
            # A load that is shifted into place reads up to one access more than its own.
            is_last_row |= is_read & (row_offset + 2 * ACCESS_BYTES > last_row_offset)
        # A margin of ACCESS_BYTES tokens is at least an access. Twice _FAR is beyond any position.
        start = held(select(is_first_row, thread.row_start + ACCESS_BYTES, -2 * _FAR))
        return start, held(select(is_last_row, thread.row_end - ACCESS_BYTES, 2 * _FAR))

    def _skip_to_boundary(self, position: Variable, sweep: Value) -> None:
        """In the second sweep, go on to the next tile that the first one left."""
        is_skipping = Variable(sweep.ne(0) & (position.get() < self.stop))
        with while_(is_skipping.get):
            has_boundary = self.sequence.has_boundary(position.get())
            position.add(select(has_boundary, constant(0, "int32"), self.thread.step))
            is_skipping.set(~has_boundary & (position.get() < self.stop))

    def _prefetch(self, t: Value) -> None:
        grid, thread = self.grid, self.thread
        for tensor in self._wide_inputs:
            is_given = tensor.given if tensor.optional else True
            with when((t < self.stop) & is_given & thread.covered_by(tensor)):
                # What adjoining tiles share, the earlier one has loaded.
                first = self.halo.after if grid.tiles_adjoin else 0
                tokens_per_access = 1 if grid.channel_last else ACCESS_BYTES // tensor.itemsize
                for offset in range(0, grid.rows, tokens_per_access):
                    prefetch(self.address(tensor, t, first + offset))

    def _visits_of_tile(self, t: Value) -> Iterator[Tile]:
        """Yield a visit for each sequence in the tile at `t`, and write zeros for padding."""
        thread, halo = self.thread, self.halo
        end = minimum(t + self.grid.rows, thread.end).let("end")
        position = Variable(maximum(t, thread.begin) if self.grid.accesses_tokens else t)
        if thread.batch is None:
            # Channel-last, a warp's lanes agree on this, so a second loop body with no guards pays.
            is_inner = (
                self.grid.is_plain
                and self.grid.channel_last
                and (
                    (t - halo.before >= thread.start)
                    & (t + (self.grid.rows + halo.after) <= thread.end)
                )
            )
            for inner in branches(is_inner):
                yield Tile(self, t, position.get(), end, inner)
            return
        with until(position, end) as first:
            # Only a tile whose accesses have several tokens has to stay where it is.
            tile = Tile(self, t if self.grid.accesses_tokens else first, first, end)
            with when(self.sequence.live.get()):
                yield tile
            with otherwise():
                thread.fill_between(self.outputs, arithmetic().zero(), first, tile.t + tile.stop)
            position.set(tile.t + tile.stop)


class _Sequence:
    """The sequence that a thread is in. It is looked up anew from the position `known_until` on,
    and wherever an id changes."""

    def __init__(self, thread: Thread, halo: Halo) -> None:
        self.thread = thread
        self.offsets = range(-halo.before, thread.grid.rows + halo.after)
        self.start = Variable(thread.start)
        self.end = Variable(thread.end)
        self.live = Variable(constant(True, "bool"))
        if batch := thread.batch:
            is_divided = batch.seq_idx.given | batch.offsets.given | batch.lengths.given
            self.known_until = Variable(select(is_divided, constant(-_FAR, "int32"), _FAR))
            # A visit that begins within a tile reads as far again past its end.
            margin = max(halo.before, halo.after + thread.grid.rows)
            self._boundaries = Boundaries(thread.place, batch.seq_idx, margin, thread.origin)

    def has_boundary(self, t: Value) -> Value:
        """Whether the ids that a tile at `t` reads may differ, or be padding."""
        assert self.thread.batch
        is_labelled = self.thread.batch.seq_idx.given
        return choose(
            is_labelled, lambda: self._boundaries.any_at(t, self.offsets), constant(False, "bool")
        )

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
        # Padding says nothing of where it ends.
        self.known_until.set(select(label >= 0, self.end.get(), -_FAR))
        return label


class Tile:
    """One visit to the tile at the position `t`, from the position `first` to at most `end`.

    The offsets from `begin` to `stop` are this visit's to write. Its sequence lies between the
    offsets `low` and `high`.
    """

    def __init__(
        self, visits: Visits, t: Value, first: Value, end: Value, is_inner: bool = False
    ) -> None:
        """With `is_inner`, the caller knows that the tile and its halo lie within the sequence."""
        thread, sequence = visits.thread, visits.sequence
        self.is_inner = is_inner
        self.visits, self.thread = visits, thread
        self.grid = thread.grid
        self.t = t
        self.first = first
        self.begin = (first - t).let() if self.grid.accesses_tokens else constant(0, "int32")
        # The offsets that are read.
        self.offsets = sequence.offsets
        stop = Variable(end - t)
        # Masks have a bit for each offset, in so many words. `other_ids` marks other labels.
        words = range(-(-len(self.offsets) // _BITS))
        other_ids = [Variable(constant(0, "int32")) for _ in words]
        if batch := thread.batch:
            has_boundary = sequence.has_boundary(t)
            with when((first >= sequence.known_until.get()) | has_boundary):
                label = sequence.look_up(batch, first)
                with when(has_boundary):
                    self._find_other_ids(batch.seq_idx, label, other_ids, stop)
        self.low = (sequence.start.get() - t).let()
        self.high = (sequence.end.get() - t).let()
        self.stop = minimum(stop.get(), self.high).let("stop")

        def bits_below(offset: Value, word: int) -> Value:
            count = clamp(offset + visits.halo.before - word * _BITS, 0, _BITS)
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

    @property
    def is_safe(self) -> Value:
        """Whether wide loads of the tile and its halo stay inside the tensors."""
        is_past_start = self.t + self.offsets.start >= self.visits.safe_start
        return is_past_start & (self.t + self.offsets.stop <= self.visits.safe_end)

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

    def address(self, tensor: Tensor, offset: int) -> Value:
        return self.visits.address(tensor, self.t, offset)

    def has(self, offset: int) -> Condition:
        """Whether the token there is this sequence's."""
        if self.is_inner:
            return True
        if self.thread.batch is None and not self.grid.accesses_tokens:
            return self.low <= offset if offset < 0 else True if offset == 0 else self.high > offset
        word, bit = divmod(offset - self.offsets.start, _BITS)
        return (self._members[word] & (1 << bit)).ne(0)

    def owns(self, offset: int) -> Condition:
        if self.grid.accesses_tokens:
            return (self.stop > offset) & (self.begin <= offset)
        return True if offset == 0 or self.is_inner else self.stop > offset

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
        covered = self.thread.covered_by(tensor)
        if self.grid.channel_last:
            write(tensor, self.address(tensor, span[0]), value, self.owns(span[0]) & covered)
            return
        for is_one_access in branches(self.grid.accesses_tokens and self.owns_all):
            if is_one_access:
                write(tensor, self.address(tensor, 0), value, covered)
            else:
                for offset, item in zip(span, value, strict=True):
                    write(tensor, self.address(tensor, offset), item, self.owns(offset) & covered)

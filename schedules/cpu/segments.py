"""A batch as a table of *segments*: consecutive tokens of one sequence, or of padding.

Within a segment no tap needs a test of its own. Its label is its id in seq_idx, or else 0.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from ...tracing.statements import Variable, branches, loop, otherwise, when
from ...tracing.values import Int, Value, maximum, select, shuffle
from ..sequences import Batch
from .filters import Filter
from .groups import Vector, each_vector
from .register_tiles import Span
from .tiling import ChannelTile
from .windows import SlidingWindow


@dataclass(frozen=True)
class Segment:
    """`initial` and `final` are its rows of the states, or -1 where another segment has them."""

    row: Value
    start: Value
    end: Value
    # Negative for padding.
    label: Value
    initial: Value
    final: Value

    @property
    def is_not_padding(self) -> Value:
        return self.label >= 0

    def span(self, begin: Value, stop: Value) -> Span:
        return Span(self.row, begin, stop, self.start, self.end, live=self.is_not_padding)


_FIELDS = len(dataclasses.fields(Segment))
# The label of padding, and the state's row for a segment that has none.
_PADDING = -1
_NO_STATE = -1


class Segments:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.program = batch.program

    @property
    def count(self) -> Value:
        return self.program.field("segment_count")

    def __getitem__(self, number: Value) -> Segment:
        table = self.program.memory("segments", "int64")
        return Segment(*(table.load(number * _FIELDS + field) for field in range(_FIELDS)))

    def list_if_no_id_returns(self) -> Value:
        """On the host: fill the table. The result is false if an id returns within reach of the
        filter after another id, as in 0 1 0. Segments cannot express that."""
        batch, program = self.batch, self.program
        # Each sequence may have padding after it, and so may a row that has none.
        capacity = Variable(2 * batch.count + 1)
        id_returns = Variable(0)

        def survey(row: Value, start: Value, _: Value, label: Value) -> None:
            """Count a segment, and look for its id within a history before it."""
            capacity.add(1)
            for t in loop(maximum(start - batch.history, 0), start):
                with when((label >= 0) & batch.seq_idx.index(row, t).eq(label)):
                    id_returns.set(1)

        with when(batch.labelled):
            capacity.set(0)
            self._each_label(survey)
        program.scratch("segments", "int64", capacity.get() * _FIELDS)
        table = program.memory("segments", "int64")
        listed = Variable(0)

        def append(*fields: Int) -> None:
            for field, value in enumerate(fields):
                table.store(listed.get() * _FIELDS + field, value)
            listed.add(1)

        def labelled(row: Value, start: Value, end: Value, label: Value) -> None:
            initial = select(start.eq(0), row, _NO_STATE)
            final = select(end.eq(program.field("L")), row, _NO_STATE)
            append(row, start, end, label, initial, final)

        with when(batch.labelled):
            self._each_label(labelled)
        with otherwise():
            length = program.field("L")
            packed = batch.offsets.given
            covered = Variable(0)
            for n in loop(batch.count):
                reader = batch.reader()
                row, start, end = (reader.read(name, n) for name in ("row", "start", "end"))
                # Its label is 0, and it has row n of both states.
                append(row, start, end, 0, n, n)
                covered.set(end)
                # Padding follows each row's `lengths`, or else the last of the packed sequences.
                with when(~packed & (end < length)):
                    append(row, end, length, _PADDING, _NO_STATE, _NO_STATE)
            with when(packed & (covered.get() < length)):
                append(0, covered.get(), length, _PADDING, _NO_STATE, _NO_STATE)
        program.share("segment_count", listed.get())
        return id_returns.get().eq(0)

    def _each_label(self, visit: Callable[[Value, Value, Value, Value], None]) -> None:
        """Call `visit(row, start, end, label)` for each stretch of equal ids in seq_idx."""
        seq_idx, length = self.batch.seq_idx, self.program.field("L")
        for row in loop(self.program.field("B")):
            start, label = Variable(0), Variable(seq_idx.index(row, 0))
            for t in loop(1, length + 1):
                following = seq_idx.index_or(0, row, t, unless=t.eq(length))
                with when(t.eq(length) | following.ne(label.get())):
                    visit(row, start.get(), t, label.get())
                    start.set(t)
                    label.set(following)

    def start_window(self, window: SlidingWindow, tile: ChannelTile, segment: Segment) -> None:
        """Give the window what precedes the segment: its initial state, or zeros."""
        initial, history = self.batch.initial, self.batch.history
        with when(initial.given & (segment.initial >= 0)):
            with window.filling(tile) as put:
                for vector in tile.numbers():
                    tile.channels(vector).load_columns(
                        initial, segment.initial, history, lambda j, value: put(vector, j, value)
                    )
        with otherwise():
            for vector in tile.numbers():
                window.clear(vector)

    def fill_window(
        self, filter_: Filter, tile: ChannelTile, segment: Segment, next_: Value
    ) -> None:
        """Give the filter's window the samples before the token `next_`."""
        with when(next_.eq(segment.start)):
            self.start_window(filter_.window, tile, segment)
        with otherwise(), filter_.window.filling(tile) as put:
            self.each_column(filter_, tile, segment, next_, lambda v, j, u: put(v.number, j, u))

    def each_column(
        self,
        filter_: Filter,
        tile: ChannelTile,
        segment: Segment,
        next_: Value,
        take: Callable[[Vector, Value, Value], None],
    ) -> None:
        """Call `take(vector, j, u)` for each column j of the history before `next_`, in order."""
        initial, history = self.batch.initial, self.batch.history
        for j in loop(history):
            t = (next_ - history + j).let()
            for is_token in branches((t >= segment.start) & (t < segment.end)):

                def column(vector: Vector) -> None:
                    channels = vector.channels
                    u = Variable(channels.zero())
                    if is_token:
                        at = filter_.at_token(vector)(segment.row, t)
                        found = filter_.convolution.input(at)
                        # Channel-first sums come as vectors, with this token in every lane.
                        is_spread = found.lanes > channels.zero().lanes
                        take(vector, j, shuffle(found, [0]) if is_spread else found.like(u.get()))
                        return
                    with when(initial.given & (segment.initial >= 0) & (t < segment.start)):
                        u.set(channels.load(initial, segment.initial, t - segment.start + history))
                    take(vector, j, u.get())

                each_vector(filter_.scratch, tile, column)

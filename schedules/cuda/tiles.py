"""How forward and backward divide tokens among threads, and what a thread keeps in registers.

A block is `lanes` channel packs by a `team` of threads along time. Each thread takes `repeat` tiles
of `rows` tokens. Neighbouring threads are neighbours in memory. The grid has one axis, whose limit
is 2**31 - 1 blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...core.spec import DTYPES, LAST, Spec
from ...definitions.filter import Filter, Source, Taps, weighted_sum
from ...definitions.sequences import Batch
from ...definitions.sequences import Sequence as Tokens
from ...tracing.program import Program
from ...tracing.statements import Variable, choose, loop, otherwise, until, when
from ...tracing.tensors import Tensor
from ...tracing.values import Value, bundle, ceil_div, clamp, constant, minimum, select
from ..space import Knobs, Space
from .access import ACCESS_BYTES, ChannelPack, aligned_along, fetch, write
from .stages import unravel

# Longer windows do not fit in registers, and run as the definition's stages.
_MAX_HISTORY = 7


def in_registers(spec: Spec) -> bool:
    return spec.history <= _MAX_HISTORY


def pack_sizes(spec: Spec, copies: int) -> tuple[int, ...]:
    """Channels per thread, widest first, when each needs `copies` of its weights and window."""
    sizes = [size // DTYPES[spec.dtype].itemsize for size in (ACCESS_BYTES, 8, 4)]
    fitting = [n for n in sizes if n * copies * (spec.width + spec.history + 2) <= 144]
    return tuple(fitting[:2])


def tile_space(spec: Spec, copies: int) -> Space:
    if not in_registers(spec):
        return {}
    if spec.layout == LAST:
        return {
            "lanes": pack_sizes(spec, copies),
            "rows": (8, 4, 16) if copies == 1 else (8, 4, 12),
            "threads": (128, 64, 256),
            "team": (4, 1, 2, 8),
            "repeat": (1, 2, 4),
        }
    unit = ACCESS_BYTES // DTYPES[spec.dtype].itemsize
    return {
        "rows": (2 * unit, unit) if copies == 1 or unit == 4 else (unit, 2 * unit),
        "threads": (128, 64, 256),
        "team": (32, 8, 16, 64),
        "repeat": (2, 1, 4, 8),
    }


@dataclass(frozen=True)
class Grid:
    """`pack` channels go to a thread. `wide` means that the token tensors are aligned."""

    program: Program
    wide: bool
    pack: int
    rows: int
    threads: int
    team: int
    repeat: int

    @classmethod
    def both(
        cls, program: Program, knobs: Knobs, tensors: Sequence[Tensor], chunk: int = 1
    ) -> Iterator[Grid]:
        """On the host: a branch for aligned tensors, then one for any others. A block takes at
        least `chunk` tokens."""
        rows, team, pack = knobs["rows"], knobs["team"], knobs.get("lanes", 1)
        shape = rows, knobs["threads"], team, knobs["repeat"] * -(-chunk // (rows * team))
        if program.spec.layout == LAST:
            aligned = aligned_along(tensors, 1, pack) & (program.field("D") % pack).eq(0)
        else:
            aligned = aligned_along(tensors, 2, rows)
        with when(aligned):
            yield cls(program, True, pack, *shape)
        with otherwise():
            yield cls(program, False, 1, *shape)

    @property
    def across_channels(self) -> bool:
        return self.program.spec.layout == LAST

    @property
    def lanes(self) -> int:
        return self.threads // self.team

    @property
    def groups(self) -> Value:
        return ceil_div(self.program.field("D"), self.lanes * self.pack)

    @property
    def chunks_per_row(self) -> Value:
        return ceil_div(self.program.field("L"), self.team * self.repeat * self.rows)

    def launch(self, name: str, body: Callable[[Place], None]) -> None:
        def kernel(block: Value, thread: Value) -> None:
            if self.across_channels:
                lane, member = unravel(thread, self.lanes)
                group, chunk, row = unravel(block, self.groups, self.chunks_per_row)
            else:
                member, lane = unravel(thread, self.team)
                chunk, group, row = unravel(block, self.chunks_per_row, self.groups)
            body(Place(self, row, chunk, group, lane, member, thread))

        name += ("_wide" if self.wide else "_any") + self.program.variant
        blocks = self.program.field("B") * self.groups * self.chunks_per_row
        self.program.launch(name, blocks, self.threads, kernel)


@dataclass(frozen=True)
class Place:
    """One thread's position in the grid."""

    grid: Grid
    row: Value
    chunk: Value
    group: Value
    lane: Value
    member: Value
    thread: Value

    def tiles(self, batch: Batch, definition: Filter, ahead: int = 0) -> Iterator[Tile]:
        """A tile with several sequences in it is visited once for each."""
        grid, length = self.grid, batch.program.field("L")
        first = ((self.group * grid.lanes + self.lane) * grid.pack).let("d")
        with when(first < batch.program.field("D")):
            weights = Weights(definition, ChannelPack(first, grid.pack))
            for i in loop(grid.repeat):
                start = (
                    ((self.chunk * grid.repeat + i) * grid.team + self.member) * grid.rows
                ).let()
                position, end = Variable(start), minimum(start + grid.rows, length).let()
                with until(position, end) as t:
                    tile = Tile(grid, weights, batch.at(self.row, t), t, end, t.eq(start), ahead)
                    yield tile
                    position.set(tile.stop)


class Weights:
    def __init__(self, definition: Filter, channels: ChannelPack) -> None:
        self.channels, self.taps = channels, Taps.unrolled(definition.spec)
        self.columns = channels.columns(definition.weight, 0, definition.spec.width)
        self.bias = definition.bias_of(channels)

    def apply(self, start: Value, sample: Source) -> Value:
        like = sample(next(iter(self.taps)))
        return weighted_sum(
            self.taps, start.like(like), lambda tap: self.columns[tap.offset], sample
        )


class Tile:
    """Tokens [t, stop) of one sequence. Offsets count from t, and reach `ahead` past the tile."""

    def __init__(
        self,
        grid: Grid,
        weights: Weights,
        sequence: Tokens,
        t: Value,
        end: Value,
        first: Value,
        ahead: int,
    ) -> None:
        self.grid, self.weights, self.sequence, self.t = grid, weights, sequence, t
        self.channels, self.history = weights.channels, sequence.batch.history
        size = self.history + grid.rows + ahead

        def below(position: Value) -> Value:
            return (constant(1) << clamp(position - t + self.history, 0, size)) - 1

        # Bit `history + offset` is set where the token is there and is this sequence's.
        members = Variable(select(sequence.live, below(sequence.end) - below(sequence.start), 0))
        stop = Variable(minimum(end, sequence.end))
        with when(sequence.labelled):
            for position in loop(
                minimum(t + grid.rows + ahead, sequence.end), clamp(t - self.history, 0, t)
            ):
                with when(sequence.batch.seq_idx.index(sequence.row, position).ne(sequence.label)):
                    bit = constant(1) << (position - t + self.history)
                    members.set(members.get() - (members.get() & bit))
                    stop.set(select(position > t, minimum(stop.get(), position), stop.get()))
        self.members, self.stop = members.get(), stop.get()
        self.whole = (first & self.stop.eq(t + grid.rows) & sequence.live).let()

    def has(self, offset: int) -> Value:
        return (self.members & (1 << (offset + self.history))).ne(0)

    def owns(self, offset: int) -> Value:
        return self.t + offset < self.stop

    def spans(self, begin: int, end: int) -> list[range]:
        """Offsets that are computed together: one row of a pack, or all of a single channel."""
        if self.grid.across_channels:
            return [range(i, i + 1) for i in range(begin, end)]
        return [range(begin, end)]

    def _place(self, tensor: Tensor, offset: int) -> tuple[Tensor, Value, Value | None]:
        grid, row, first = self.grid, self.sequence.row, self.channels.first
        if not grid.wide:
            return tensor, tensor.locate(row, first, self.t + offset), None
        if grid.across_channels:
            return tensor, tensor.locate(row, 0, self.t + offset) + first, None
        return tensor, tensor.locate(row, first, 0) + self.t + offset, None

    def fetch(self, tensor: Tensor, offset: int) -> Callable[[], Value]:
        return fetch(*self._place(tensor, offset), self.grid.pack, self.has(offset))

    def fetch_tile(self, tensor: Tensor) -> list[Value]:
        """One channel's tokens in the tile."""
        rows = self.grid.rows
        return list(
            choose(
                self.whole if self.grid.wide else False,
                lambda: fetch(*self._place(tensor, 0), rows)(),
                lambda: bundle(later() for later in [self.fetch(tensor, i) for i in range(rows)]),
            )
        )

    def read(self, tensor: Tensor, span: range) -> Value:
        return self.fetch(tensor, span[0])() if len(span) == 1 else bundle(self.fetch_tile(tensor))

    def store(self, tensor: Tensor, span: range, value: Value) -> None:
        if self.grid.across_channels:
            with when(self.owns(span[0])):
                write(*self._place(tensor, span[0]), select(self.sequence.live, value, 0.0))
            return
        with when(self.whole if self.grid.wide else False):
            write(*self._place(tensor, 0), value)
        with otherwise():
            for offset, item in zip(span, select(self.sequence.live, value, 0.0), strict=True):
                with when(self.owns(offset)):
                    write(*self._place(tensor, offset), item)


class Window:
    """A tensor's tokens around a tile, zero where they are not the sequence's.

    Loads start `lead` rows before their use, and each row is converted once.
    """

    def __init__(self, tile: Tile, tensor: Tensor, offsets: range, lead: int) -> None:
        self.tile, self.tensor, self.offsets, self.lead = tile, tensor, offsets, lead
        self.started: dict[int, Callable[[], Value]] = {}
        self.ready: dict[int, Value] = {}
        if not tile.grid.across_channels:
            inner = range(tile.grid.rows)
            self.started = {i: tile.fetch(tensor, i) for i in offsets if i not in inner}
            self.ready = dict(zip(inner, tile.fetch_tile(tensor), strict=True))
        self._start(lead)

    def _start(self, last: int) -> None:
        for i in self.offsets:
            if i <= last and i not in self.started and i not in self.ready:
                self.started[i] = self.tile.fetch(self.tensor, i)

    def reach(self, last: int) -> None:
        """Make every offset up to `last` readable."""
        self._start(last + self.lead)
        for i in self.offsets:
            if i <= last and i not in self.ready:
                self.ready[i] = self.started[i]()

    def recall_state(self) -> None:
        """Put the initial state in the place of the tokens before the sequence."""
        tile, sequence = self.tile, self.tile.sequence
        self.reach(-1)
        before = {i: Variable(self.ready[i]) for i in self.offsets if i < 0}
        with when(sequence.batch.initial.given & (tile.t - tile.history < sequence.start)):
            for i, value in before.items():
                with when(tile.t + i < sequence.start):
                    value.set(sequence.remembered(tile.channels, tile.t + i))
        self.ready |= {i: value.get() for i, value in before.items()}

    def at(self, span: range, shift: int = 0) -> Value:
        return bundle(self.ready[i + shift] for i in span)

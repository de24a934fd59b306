"""Dense convolution and its backward-data on a CPU: a register tile of channels by positions.

    list each term's offset in a panel, and pack the weights
    threads share the (image tile, group) pairs:
        pack the tile of the input into a panel
        for each phase:
            for each register tile, and each run of `depth` terms:
                add samples times weights, in registers
            add the bias, and store

Its vectors lie across the channels, where they are aligned and no lane falls in a gap, or, if there
are few channels, along the positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from ....core.spec import DTYPES, LAST, Spec
from ....core.targets import Target
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Memory, Variable, loop
from ....tracing.tensors import Tensor
from ....tracing.values import Int, Value, ceil_div, minimum
from ...cpu.isa import cpu, native_lanes
from ...cpu.stages import share
from ...cpu.vectors import load_some
from ...space import Knobs, Space, choices
from ..layer import Gather, even_parts
from .panels import ImageTile, ImageTiling, panel_axes
from .products import (
    Run,
    accumulate,
    channel_tiles,
    load_vectors,
    own_memory,
    registers,
    reserve_threads,
    runs,
)

# The columns of the table of terms. The last has an entry for each phase instead.
_OFFSET, _CHANNEL, _TAP_Y, _TAP_X, _PHASE_START = range(5)
# The most depthwise groups that are taken as one.
_MAX_MERGED = 256
# The most vectors of positions in a register tile.
_MAX_VECTORS = 8
# What a tile's panel and results should fit in, not counting the halo.
_TILE_BYTES = 1 << 20
# Packing takes one thread for every 2 ** this many weights of a group.
_PACK_GRAIN_BITS = 15


def _side_by_side(spec: Spec) -> int:
    """How many groups of a channel-last depthwise layer are taken as one."""
    g = spec.geometry
    assert g
    depthwise = g.in_channels == g.out_channels == g.groups and spec.layout == LAST
    return max(n for n in range(1, _MAX_MERGED + 1) if g.groups % n == 0) if depthwise else 1


def space(spec: Spec, target: Target) -> Space:
    """The choices for each knob, with the default first."""
    many_registers, g = registers(target) == 32, spec.geometry
    assert g
    lanes, accumulators = native_lanes(spec, target), (24, 16, 28) if many_registers else (12, 8)
    produced = (g.out_channels if spec.op == "conv" else g.in_channels) // g.groups
    produced *= _side_by_side(spec)

    def padded_vectors(rows: int) -> int:
        return math.prod(even_parts(-(-produced // lanes), accumulators[0] // rows))

    rows = (6, 4, 3, 8) if many_registers else (4, 6, 3)
    found: Space = {
        # The tile's rows: channels or, with `across`, positions. The default wastes fewest lanes.
        "channels": choices(min(rows[:2], key=padded_vectors), *rows),
        "accumulators": accumulators,
        "tile": choices(2048 if g.in_channels == g.groups else 512, 128, 256, 512, 1024, 2048),
        # Terms summed in registers at a time: it bounds both the cache footprint and the error.
        "depth": (128, 64, 96),
        "unroll": (4, 2, 1),
    }
    # Vectors may lie across the channels if those fill more than half of one.
    if 2 * produced > lanes:
        found["across"] = (1, 0)
    return found


def schedule(gather: Gather, knobs: Knobs) -> None:
    program, variant = gather.program, gather.program.variant
    plan = (_AcrossChannels if knobs.get("across") else _AlongPositions)(gather, knobs)
    tiling, weights = plan.tiling(), gather.terms * plan.padded
    # Four columns with an entry for each term, and then the bounds of the phases.
    program.scratch("terms", "int64", _PHASE_START * gather.terms + plan.phases + 1)
    program.scratch("factors", arithmetic().dtype, plan.groups * weights)
    tasks = (tiling.count * plan.groups).let()
    work = tasks * tiling.flat * gather.terms * plan.produced
    threads = reserve_threads(program, work, tasks, plan.room(tiling))
    plan.list_terms(tiling)
    program.parallel(f"factors{variant}", weights >> _PACK_GRAIN_BITS, plan.pack_factors)
    program.parallel(f"gather{variant}", threads, plan.worker)


class _AlongPositions:
    """A group's produced channels are cut into `tiles` of `channels`."""

    across = False

    def __init__(self, gather: Gather, knobs: Knobs) -> None:
        """`gathered` and `produced` count a group's channels, once each `merged` groups are taken
        as one. A register tile has `channels` channels by `block` positions."""
        self.gather, self.program, self.knobs = gather, gather.program, knobs
        self.terms, self.phases = gather.terms, math.prod(gather.phases)
        self.merged = _side_by_side(self.program.spec) if self.across else 1
        self.groups = gather.geometry.groups // self.merged
        self.gathered = gather.gathered_channels * self.merged
        self.produced = gather.produced_channels * self.merged
        rows, accumulators = knobs["channels"], knobs["accumulators"]
        if self.across:
            self.tiles, self.vectors, self.rows = channel_tiles(self.produced, rows, accumulators)
            self.channels, self.block = self.vectors * cpu().lanes, self.rows
        else:
            self.tiles, self.channels = even_parts(self.produced, rows)
            self.vectors = min(accumulators // self.channels, _MAX_VECTORS)
            self.block = self.vectors * cpu().lanes
        self.padded = self.tiles * self.channels

    def tiling(self) -> ImageTiling:
        down, across = panel_axes(self.gather)
        per_position = self.gathered * down.planes * across.planes + self.padded
        fitting = _TILE_BYTES // (per_position * DTYPES[arithmetic().dtype].itemsize)
        size = min(self.knobs["tile"], fitting)
        pixels = self.across and self.program.spec.layout == LAST
        return ImageTiling(self.gather, size, self.block, self.gathered, pixels)

    def room(self, tiling: ImageTiling) -> list[Value]:
        """One thread's panel, and its results."""
        return [tiling.panel_size, self.padded * tiling.flat]

    def _table(self, column: int, index: Int) -> Value:
        """The terms are sorted by phase."""
        return self.program.memory("terms", "int64").load(column * self.terms + index)

    def list_terms(self, tiling: ImageTiling) -> None:
        table, count = self.program.memory("terms", "int64"), Variable(0)
        across = self.gather.phases[1]
        for phase in loop(self.phases):
            table.store(_PHASE_START * self.terms + phase, count.get())
            for c in loop(self.gather.gathered_channels):
                for ky, kx, i, j in self.gather.links(phase // across, phase % across):
                    for column, value in enumerate((tiling.offset(c, (ky, kx), (i, j)), c, ky, kx)):
                        table.store(column * self.terms + count.get(), value)
                    count.add(1)
        table.store(_PHASE_START * self.terms + self.phases, count.get())

    def pack_factors(self, part: Value, parts: Value) -> None:
        factors = self.program.memory("factors", arithmetic().dtype)
        for tile in loop(*share(self.groups * self.tiles, part, parts)):
            for term in loop(self.terms):
                link = [self._table(column, term) for column in (_CHANNEL, _TAP_Y, _TAP_X)]
                for m in loop(self.channels):
                    group = tile // self.tiles
                    own = minimum(tile % self.tiles * self.channels + m, self.produced - 1)
                    which = (group * self.merged + own, 0) if self.merged > 1 else (group, own)
                    factor = self.gather.factor(*which, *link)
                    factors.store((tile * self.terms + term) * self.channels + m, factor)

    def worker(self, part: Value, parts: Value) -> None:
        tiling, lanes = self.tiling(), cpu().lanes
        panel, sums = own_memory(self.program, part, self.room(tiling))
        # Lanes in the gaps read whatever is here, and subnormal leftovers would be slow.
        for i in loop(0 if self.across and self.merged == 1 else tiling.panel_size // lanes):
            panel.store(i * lanes, arithmetic().zero().spread(lanes))
        for task in loop(*share(tiling.count * self.groups, part, parts)):
            tile, group = ImageTile(tiling, task // self.groups), (task % self.groups).let()
            tile.pack(group, panel)
            for phase in loop(self.phases):
                self.produce(tile, group, phase, panel, sums)

    def runs(self, phase: Value) -> Iterator[Run]:
        first, last = (self._table(_PHASE_START, i) for i in (phase, phase + 1))
        return runs(first, last, self.knobs["depth"])

    def produce(
        self, tile: ImageTile, group: Value, phase: Value, panel: Memory, sums: Memory
    ) -> None:
        """Compute and store one phase of a tile. `sums` is [channel, place in the panel]."""
        gather, factors = self.gather, self.program.memory("factors", arithmetic().dtype)
        tiling = tile.tiling

        def term(k: Value) -> Callable[[int, Value], Value]:
            samples = load_vectors(panel, self._table(_OFFSET, k) + position, self.vectors)
            at = (first_term + k) * self.channels
            return lambda m, total: gather.add(total, factors.load(at + m), samples)

        for block in loop(ceil_div(tile.length(), self.block)):
            position = (block * self.block).let()
            for run in self.runs(phase):
                for channel_tile in loop(self.tiles):
                    first_term = ((group * self.tiles + channel_tile) * self.terms).let()
                    tile_channels = (channel_tile * self.channels + m for m in range(self.channels))
                    places = [channel * tiling.flat + position for channel in tile_channels]
                    accumulate(run, term, sums, places, self.vectors, self.knobs["unroll"])
        group_start = (group * self.produced).let()

        def sample(i: Value, channel: Int, j: Value) -> Value:
            total = sums.load(channel * tiling.flat + i * tiling.pitch + j, cpu().lanes)
            return gather.finish(total, group_start + channel)

        for i, image_row in tile.produced_rows(group_start, self.produced, phase):
            image_row.write(partial(sample, i))


class _AcrossChannels(_AlongPositions):
    across = True

    def room(self, tiling: ImageTiling) -> list[Value]:
        return [tiling.panel_size + self.channels, self.channels * tiling.flat]

    def produce(
        self, tile: ImageTile, group: Value, phase: Value, panel: Memory, sums: Memory
    ) -> None:
        """Compute and store one phase of a tile, for `self.channels` channels at a time. `sums` is
        [position, channel]."""
        gather, factors = self.gather, self.program.memory("factors", arithmetic().dtype)
        panel_places, lanes = Memory.allocate("int64", self.knobs["tile"]), cpu().lanes
        position_count = tile.list_places(panel_places)

        def term(k: Value) -> Callable[[int, Value], Value]:
            weights = load_vectors(factors, (first_term + k) * self.channels, self.vectors)
            at = self._table(_OFFSET, k)

            def samples(m: int) -> Value:
                # A group's channels share one sample. Merged depthwise ones each have their own.
                if self.merged == 1:
                    return starts[m].load(at)
                return load_vectors(starts[m], at + channel_tile * self.channels, self.vectors)

            return lambda m, total: gather.add(total, weights, samples(m))

        def sample(row_index: Value, column: Value, channel: Value, channel_count: Value) -> Value:
            def bias(tensor: Tensor) -> Value:
                offset = tensor.offset(first_channel + channel)
                return load_some(tensor, offset, tensor.stride(0), channel_count, lanes)

            total = sums.load((row_index * tile.columns + column) * self.channels + channel, lanes)
            return gather.finish(total, first_channel + channel, bias)

        for channel_tile in loop(self.tiles):
            first_term = ((group * self.tiles + channel_tile) * self.terms).let()
            for run in self.runs(phase):
                for block in loop(ceil_div(position_count, self.rows)):
                    positions = [block * self.rows + m for m in range(self.rows)]
                    # Past the tile's last position, a register tile repeats it.
                    starts = [
                        panel.after(panel_places.load(minimum(p, position_count - 1)))
                        for p in positions
                    ]
                    places = [position * self.channels for position in positions]
                    accumulate(run, term, sums, places, self.vectors, self.knobs["unroll"])
            first_channel = (group * self.produced + channel_tile * self.channels).let()
            channels = minimum(self.produced - channel_tile * self.channels, self.channels).let()
            for i, image_row in tile.produced_rows(first_channel, channels, phase):
                image_row.write_pixels(partial(sample, i))

"""Dense backward-weight on a CPU: a register tile of dot products along the positions.

    for each of the thread's groups, and each image tile:
        pack x and dout into panels
        for each register tile of terms by output channels:
            sum x times dout along the positions, and add that to a float64 total
    round the totals, and store them

It serves layers with few output channels in a group; `weight_across.py` has the others.

Threads share the output channels, and each sums its tiles in order, so the thread count does not
change the result.

A panel's rows have gaps between them, where `mask` is 0. A *cell* is the totals of one register
tile, as [term, output channel], padded to whole vectors.
"""

from __future__ import annotations

from ....core.spec import Spec
from ....core.targets import Target
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Memory, Variable, loop, when
from ....tracing.values import Value, bundle, ceil_div, minimum, select, shuffle
from ...cpu.isa import cpu, native_lanes
from ...cpu.stages import share
from ...cpu.vectors import add_lanes
from ...space import Knobs, Space
from ..layer import WeightGradient, even_parts
from . import weight_across
from .panels import ImageTile, ImageTiling
from .products import own_memory, pieces, registers, reserve_threads


def space(spec: Spec, target: Target) -> Space:
    many, g = registers(target) == 32, spec.geometry
    assert g
    if g.out_channels // g.groups >= native_lanes(spec, target):
        return weight_across.space(target)
    return {
        "channels": (4, 3, 5, 6) if many else (3, 2, 4),
        "accumulators": (24, 16, 20) if many else (9, 8, 12),
        # In vectors, which is also the length of each float32 sum.
        "tile": (64, 32, 48, 96),
        # Output channels whose gradients are held in a panel together.
        "block": (96, 48, 192),
    }


def schedule(backward: WeightGradient, knobs: Knobs) -> None:
    program = backward.program
    if "block" not in knobs:
        weight_across.schedule(backward, knobs)
        return
    plan = _DotProducts(backward, knobs)
    tiling = plan.tiling()
    program.scratch("totals", "float64", plan.units * plan.unit_size)
    threads = reserve_threads(program, backward.multiply_adds, plan.units, plan.room(tiling))
    weight_across.list_terms(backward, tiling, plan.columns * plan.width)
    program.parallel(f"dweight{program.variant}", threads, plan.worker)


def _add_each(vectors: list[Value]) -> Value:
    """Lane i of the result is the sum of vector i's lanes. There is one vector for each lane."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = [bundle(vectors[i : i + 2]) for i in range(0, len(vectors), 2)]
        vectors = [
            shuffle(p, range(0, 2 * lanes, 2)) + shuffle(p, range(1, 2 * lanes, 2)) for p in pairs
        ]
    return vectors[0]


class _DotProducts:
    """A unit is `height` output channels of one group. Its terms are cut into `columns` of `width`,
    with a cell for each. dout is packed for a `block` of units at a time."""

    def __init__(self, backward: WeightGradient, knobs: Knobs) -> None:
        self.backward, self.program, self.knobs = backward, backward.program, knobs
        self.per_group, self.height = even_parts(backward.outputs, knobs["channels"])
        self.width = min(knobs["accumulators"] // self.height, backward.terms, 8)
        self.units = self.per_group * backward.geometry.groups
        self.columns = -(-backward.terms // self.width)
        self.lanes = cpu().lanes
        self.cell = -(-self.height * self.width // self.lanes) * self.lanes
        # One more cell holds the bias gradients.
        self.unit_size = (self.columns + 1) * self.cell
        self.block = max(knobs["block"] // self.height, 1)

    def tiling(self) -> ImageTiling:
        size = self.knobs["tile"] * self.lanes
        return ImageTiling(self.backward, size, self.lanes, self.backward.inputs, pixels=False)

    def room(self, tiling: ImageTiling) -> list[Value]:
        """One thread's panel of x, its mask, and its panel of dout."""
        return [tiling.panel_size, 2 * tiling.flat, self.block * self.height * tiling.flat]

    def worker(self, thread: Value, threads: Value) -> None:
        """Sum and store one thread's range of the units."""
        backward, tiling = self.backward, self.tiling()
        x, mask, dout = own = own_memory(self.program, thread, self.room(tiling))
        totals = self.program.memory("totals", "float64")
        begin, end = share(self.units, thread, threads)
        for i in loop(begin * self.unit_size, end * self.unit_size):
            totals.store(i, 0.0)
        for group, low, high in pieces(begin, end, self.per_group):
            for number in loop(tiling.count):
                tile = ImageTile(tiling, number)
                tile.pack(group, x)
                tile.mark_positions(mask)
                for i in loop(ceil_div(high - low, self.block)):
                    unit = (low + i * self.block).let()
                    count = minimum(high - unit, self.block).let()
                    first = (unit * self.height).let()
                    channels = minimum(count * self.height, backward.outputs - first).let()
                    self._pack_dout(tile, group * backward.outputs + first, channels, dout)
                    block_totals = totals.after((group * self.per_group + unit) * self.unit_size)
                    self._multiply(tile, count, channels, own, block_totals)
        for unit in loop(begin, end):
            self._store(unit, totals)

    def _pack_dout(self, tile: ImageTile, first: Value, channels: Value, panel: Memory) -> None:
        """Pack `channels` channels from `first` on, `tiling.flat` apart."""
        tiling, zero = tile.tiling, arithmetic().zero().spread(self.lanes)
        for i, image_row in tile.produced_rows(first, channels):
            image_row.read(panel, i * tiling.pitch, tiling.flat)
            for c in loop(channels):
                # Zero the gap after the row, and a vector more for the last row's last load.
                for v in loop(ceil_div(tiling.pitch - tile.columns, self.lanes) + 1):
                    gap = minimum(tile.columns + v * self.lanes, tiling.pitch)
                    panel.store(c * tiling.flat + i * tiling.pitch + gap, zero)

    def _multiply(
        self, tile: ImageTile, units: Value, channels: Value, own: list[Memory], totals: Memory
    ) -> None:
        """Add one tile's dot products to the `totals` of a block of so many units and channels."""
        (x, mask, dout), tiling, lanes = own, tile.tiling, self.lanes
        term_offsets = self.program.memory("terms", "int64")
        vectors, zero = ceil_div(tile.length(), lanes).let(), arithmetic().zero().spread(lanes)
        for column in loop(self.columns):
            offsets = [term_offsets.load(column * self.width + j) for j in range(self.width)]
            for unit in loop(units):
                # A short unit repeats the last channel, and `_store` skips the repeats.
                dout_starts = [
                    (minimum(unit * self.height + m, channels - 1) * tiling.flat).let()
                    for m in range(self.height)
                ]
                sums = [Variable(zero.spread(lanes, self.height)) for _ in offsets]
                for v in loop(vectors):
                    gradients = bundle(dout.load(start + v * lanes, lanes) for start in dout_starts)
                    # A zero gradient in a gap would not cancel an infinite sample.
                    in_tile = mask.load(v * lanes, lanes) > 0.0
                    for offset, total in zip(offsets, sums, strict=True):
                        sample = select(in_tile, x.load(offset + v * lanes, lanes), 0.0)
                        total.set(self.backward.add(total.get(), sample, gradients))
                cell_vectors = [vector for total in sums for vector in total.get()]
                cell_vectors += [zero] * (self.cell - len(cell_vectors))
                for i in range(0, self.cell, lanes):
                    at = (unit * self.unit_size + column * self.cell + i).let()
                    more = _add_each(cell_vectors[i : i + lanes]).cast("float64")
                    totals.store(at, totals.load(at, lanes) + more)
        with when(self.backward.dbias.given):
            for c in loop(channels):
                bias = Variable(zero.cast("float64"))
                for v in loop(vectors):
                    bias.add(dout.load(c * tiling.flat + v * lanes, lanes).cast("float64"))
                at = c // self.height * self.unit_size + self.columns * self.cell + c % self.height
                totals.store(at, totals.load(at) + add_lanes(bias.get()))

    def _store(self, unit: Value, totals: Memory) -> None:
        """Round a unit's totals, and write them to the gradients of the weight and the bias."""
        backward, dtype = self.backward, arithmetic().dtype
        channel_in_group = (unit % self.per_group * self.height).let()
        first_output = (unit // self.per_group * backward.outputs + channel_in_group).let()
        for m in loop(minimum(backward.outputs - channel_in_group, self.height)):
            base = (unit * self.unit_size + m).let()
            for number, term in backward.each_term():
                at = number // self.width * self.cell + number % self.width * self.height
                backward.write_weight(totals.load(base + at).cast(dtype), first_output + m, *term)
            with when(backward.dbias.given):
                total = totals.load(base + self.columns * self.cell).cast(dtype)
                backward.write_bias(total, first_output + m)

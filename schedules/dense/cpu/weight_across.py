"""Dense backward-weight on a CPU: a register tile of terms by vectors of output channels.

    for each of the thread's slices and groups, and each image tile in the slice:
        pack x and dout into panels
        for each run of `depth` positions, and each cell:
            add a sample of x times a vector of dout, in registers
        add the cells to float64 totals
    add up the slices, round, and store

A *cell* is one such tile's sums. Threads share the cells, and each sums its positions in order, so
the thread count does not change the result. A small weight has a set of cells for each of several
slices, or every thread would pack all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from ....core.spec import LAST
from ....core.targets import Target
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Memory, Variable, loop, when
from ....tracing.values import Value, clamp, constant, minimum, unravel
from ...cpu.isa import cpu
from ...cpu.stages import share
from ...space import Knobs, Space
from ..layer import WeightGradient
from .panels import ImageTile, ImageTiling
from .products import (
    accumulate,
    channel_tiles,
    load_vectors,
    own_memory,
    pieces,
    registers,
    reserve_threads,
    runs,
)

# The most slices, and the most elements of a weight that has more than one.
_SLICES, _SMALL_WEIGHT = 8, 1 << 14
# Storing takes one thread for every 2 ** this many totals.
_STORE_GRAIN_BITS = 15


def space(target: Target) -> Space:
    many = registers(target) == 32
    return {
        "terms": (6, 4, 8) if many else (6, 4),
        "accumulators": (24,) if many else (12,),
        # Positions summed in registers, and in float32: together they bound the error.
        "depth": (96, 64),
        "tile": (1024, 256, 512),
        "unroll": (4, 2, 1),
    }


def list_terms(backward: WeightGradient, tiling: ImageTiling, count: int) -> None:
    """Each term's offset in a panel of x. The last one fills the table up to `count`."""
    program = backward.program
    program.scratch("terms", "int64", count)
    for term in loop(count):
        last = minimum(term, backward.terms - 1).let()
        c, *taps = unravel(last, *(axis.kernel for axis in backward.axes[::-1]))[::-1]
        places = [axis.source(0, k) for axis, k in zip(backward.axes, taps, strict=True)]
        program.memory("terms", "int64").store(term, tiling.offset(c, taps, places))


def schedule(backward: WeightGradient, knobs: Knobs) -> None:
    program, plan = backward.program, _OuterProducts(backward, knobs)
    tiling = plan.tiling()
    cells = plan.slices(tiling) * backward.geometry.groups * plan.per_group
    totals = cells * plan.cell
    list_terms(backward, tiling, plan.columns * plan.rows)
    program.scratch("totals", "float64", totals)
    threads = reserve_threads(program, backward.multiply_adds, cells, plan.room(tiling))
    program.parallel(f"sums{program.variant}", threads, plan.worker)
    program.parallel(f"dweight{program.variant}", totals >> _STORE_GRAIN_BITS, plan.store)


class _OuterProducts:
    """A unit is `channels` outputs of one group. It has a cell for each of the `columns` that its
    terms are cut into, and one more for the bias. A cell has `rows` terms, and `cell` sums in all.
    `per_unit` and `per_group` count cells. The totals are [slice, group, unit, term, channel]."""

    def __init__(self, backward: WeightGradient, knobs: Knobs) -> None:
        self.backward, self.program, self.knobs = backward, backward.program, knobs
        self.units, self.vectors, self.rows = channel_tiles(
            backward.outputs, knobs["terms"], knobs["accumulators"]
        )
        self.channels, self.columns = self.vectors * cpu().lanes, -(-backward.terms // self.rows)
        self.cell, self.per_unit = self.rows * self.channels, self.columns + 1
        self.per_group = self.units * self.per_unit

    def tiling(self) -> ImageTiling:
        pixels = self.program.spec.layout == LAST
        return ImageTiling(self.backward, self.knobs["tile"], 1, self.backward.inputs, pixels)

    def slices(self, tiling: ImageTiling) -> Value:
        small = math.prod(self.backward.geometry.weight_shape) <= _SMALL_WEIGHT
        return clamp(tiling.count, 1, _SLICES if small else 1)

    def room(self, tiling: ImageTiling) -> list[Value]:
        """One thread's panels of x and of dout, and a unit's sums over one tile."""
        return [tiling.panel_size, tiling.flat * self.channels, constant(self.per_unit * self.cell)]

    def worker(self, thread: Value, threads: Value) -> None:
        """Sum one thread's range of the cells. A task is one group in one slice."""
        backward, tiling, lanes = self.backward, self.tiling(), cpu().lanes
        groups, slices = backward.geometry.groups, self.slices(tiling).let()
        x, dout, sums = own = own_memory(self.program, thread, self.room(tiling))
        totals = self.program.memory("totals", "float64")
        panel_places = Memory.allocate("int64", self.knobs["tile"])
        begin, end = share(slices * groups * self.per_group, thread, threads)
        for i in loop(begin * self.cell, end * self.cell):
            totals.store(i, 0.0)
        # Lanes past the last channel are never written, and subnormal leftovers would be slow.
        for i in loop(tiling.flat * self.vectors if backward.outputs % self.channels else 0):
            dout.store(i * lanes, arithmetic().zero().spread(lanes))
        for task, low, high in pieces(begin, end, self.per_group):
            group = (task % groups).let()
            for number in loop(*share(tiling.count, task // groups, slices)):
                tile = ImageTile(tiling, number)
                tile.pack(group, x)
                position_count = tile.list_places(panel_places)
                for unit, first, last in pieces(low, high, self.per_unit):
                    self._pack_dout(tile, group, unit, dout)
                    self._multiply(first, last, position_count, panel_places, own)
                    first_cell = task * self.per_group + unit * self.per_unit
                    unit_totals = totals.after(first_cell * self.cell)
                    for i in loop(first * self.cell // lanes, last * self.cell // lanes):
                        more = sums.load(i * lanes, lanes).cast("float64")
                        unit_totals.store(i * lanes, unit_totals.load(i * lanes, lanes) + more)

    def _pack_dout(self, tile: ImageTile, group: Value, unit: Value, panel: Memory) -> None:
        outputs, first_in_group = self.backward.outputs, unit * self.channels
        first = (group * outputs + first_in_group).let()
        channels = minimum(outputs - first_in_group, self.channels).let()
        for i, image_row in tile.produced_rows(first, channels):
            image_row.read_pixels(panel, i * tile.columns * self.channels, self.channels)

    def _multiply(
        self, first: Value, last: Value, positions: Value, panel_places: Memory, own: list[Memory]
    ) -> None:
        """A unit's cells from `first` to `last`, over the `positions` of a tile."""
        (x, dout, sums), offsets = own, self.program.memory("terms", "int64")

        def products(starts: list[Memory], position: Value) -> Callable[[int, Value], Value]:
            """Loads dout at one position. The result adds its product to the total of row m."""
            gradients = load_vectors(dout, position * self.channels, self.vectors)
            at = panel_places.load(position)
            return lambda m, total: self.backward.add(total, starts[m].load(at), gradients)

        def gradients_alone(position: Value) -> Callable[[int, Value], Value]:
            at = position * self.channels
            return lambda _, total: total + load_vectors(dout, at, self.vectors)

        for run in runs(0, positions, self.knobs["depth"]):
            for column in loop(first, minimum(last, self.columns)):
                terms = [column * self.rows + m for m in range(self.rows)]
                starts = [x.after(offsets.load(number)) for number in terms]
                places = [number * self.channels for number in terms]
                step = partial(products, starts)
                accumulate(run, step, sums, places, self.vectors, self.knobs["unroll"])
            # The bias has the unit's last cell, which may be another thread's.
            with when(self.backward.dbias.given & (last > self.columns)):
                place = constant(self.columns * self.cell)
                accumulate(run, gradients_alone, sums, [place], self.vectors)

    def store(self, thread: Value, threads: Value) -> None:
        """Add up the slices and write the gradients, a vector of output channels at a time."""
        backward, lanes, dtype = self.backward, cpu().lanes, arithmetic().dtype
        groups, slices = backward.geometry.groups, self.slices(self.tiling()).let()
        totals, staging = self.program.memory("totals", "float64"), Memory.allocate(dtype, lanes)

        def totals_by_output(term: Value | int) -> Iterator[tuple[Value, Value]]:
            """For each real channel of the current vector: the term's total, and the channel."""
            total = Variable(constant(0.0, "float64").spread(lanes))
            for i in loop(slices):
                at = (i * groups * self.per_group + first_cell) * self.cell + term * self.channels
                total.add(totals.load(at + vector * lanes, lanes))
            staging.store(0, total.get().cast(dtype))
            for lane in loop(clamp(backward.outputs - first_channel, 0, lanes)):
                yield staging.load(lane), group * backward.outputs + first_channel + lane

        for number in loop(*share(groups * self.units * self.vectors, thread, threads)):
            vector, unit, group = unravel(number, self.vectors, self.units)
            first_channel = unit * self.channels + vector * lanes
            first_cell = number // self.vectors * self.per_unit
            for row, term in backward.each_term():
                for total, output in totals_by_output(row):
                    backward.write_weight(total, output, *term)
            with when(backward.dbias.given):
                # The bias is the first row of the cell after the terms.
                for total, output in totals_by_output(self.columns * self.rows):
                    backward.write_bias(total, output)

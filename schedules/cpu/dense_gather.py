"""Dense convolution and its backward-data on a CPU: a register tile of channels by positions.

With a stride, backward-data splits the positions into phases, each with its own taps.
"""

from __future__ import annotations

from ...core.spec import DTYPES, Spec
from ...core.targets import Target
from ...tracing.arithmetic import arithmetic
from ...tracing.program import Program
from ...tracing.statements import Memory, Variable, choose, loop, when
from ...tracing.values import Int, Value, bundle, ceil_div, clamp, constant, minimum
from ..dense import Gather
from ..space import Knobs, Space
from .isa import cpu
from .panels import Line, Reach, Tile, Tiling
from .stages import share

# Multiply-adds that make a thread worth waking.
GRAIN = 1 << 18


def registers(target: Target) -> int:
    return 16 if target.machine == "x86_64" and target.vector_bytes < 64 else 32


def space(spec: Spec, target: Target) -> Space:
    many = registers(target) == 32
    return {
        "channels": (6, 4, 3, 8) if many else (4, 3, 6),
        "accumulators": (24, 16, 28) if many else (12, 8),
        "tile": (512, 128, 256, 1024, 2048),
        # Terms summed in registers at a time: it bounds both the cache footprint and the error.
        "depth": (128, 64, 96),
    }


def schedule(program: Program, gather: Gather, knobs: Knobs) -> None:
    plan, variant = _Plan(gather, knobs), program.variant
    tiling, dtype = plan.tiling(), program.spec.compute_dtype
    tasks = (gather.produced.size(0) * tiling.per_image * plan.groups).let()
    work = tasks * tiling.flat * plan.terms * gather.produced_channels
    parts = clamp(minimum(work // GRAIN, tasks), 1, program.threads()).let()
    program.scratch("terms", "int64", 4 * plan.terms + plan.phases + 1)
    program.scratch("factors", dtype, plan.groups * plan.padded * plan.terms)
    program.scratch("panels", dtype, parts * plan.room(tiling))
    plan.list_terms(tiling)
    program.parallel(f"factors{variant}", plan.terms * plan.padded >> 15, plan.pack_factors)
    program.parallel(f"gather{variant}", parts, plan.worker)


class _Plan:
    def __init__(self, gather: Gather, knobs: Knobs) -> None:
        self.gather, self.program, self.knobs = gather, gather.program, knobs
        forward = gather.forward
        reach, rank = Reach.of_input if forward else Reach.of_output, len(gather.geometry.kernel)
        self.reaches = [reach(axis, rank) for axis in gather.axes]
        self.steps = [1 if forward else axis.stride for axis in gather.axes]
        self.phases, self.groups = self.steps[0] * self.steps[1], gather.geometry.groups
        self.terms = gather.gathered_channels * gather.geometry.taps
        self.tiles = -(-gather.produced_channels // knobs["channels"])
        self.channels = -(-gather.produced_channels // self.tiles)
        self.padded = self.tiles * self.channels
        self.vectors = min(knobs["accumulators"] // self.channels, 8)

    def tiling(self) -> Tiling:
        extents = (ceil_div(self.gather.produced.extent(i), self.steps[i]) for i in range(2))
        planes = self.reaches[0].planes * self.reaches[1].planes
        per_position = self.gather.gathered_channels * planes + self.padded
        fitting = (1 << 20) // (per_position * DTYPES[arithmetic().dtype].itemsize)
        size, block = min(self.knobs["tile"], fitting), self.vectors * cpu().lanes
        return Tiling(self.reaches, next(extents), next(extents), size, block)

    def _panel_size(self, tiling: Tiling) -> Value:
        return self.gather.gathered_channels * tiling.planes * tiling.plane

    def room(self, tiling: Tiling) -> Value:
        """One thread's panel, and its results."""
        return self._panel_size(tiling) + self.padded * tiling.flat

    def _table(self, column: int, index: Int) -> Value:
        """Columns 0 to 3 have each term's panel offset, channel and two taps, sorted by phase;
        column 4 has where each phase begins."""
        return self.program.memory("terms", "int64").load(column * self.terms + index)

    def list_terms(self, tiling: Tiling) -> None:
        table, count = self.program.memory("terms", "int64"), Variable(0)
        for phase in loop(self.phases):
            table.store(4 * self.terms + phase, count.get())
            for c in loop(self.gather.gathered_channels):
                for ky, kx, i, j in self.gather.links(
                    phase // self.steps[1], phase % self.steps[1]
                ):
                    for column, value in enumerate((tiling.offset(c, (ky, kx), (i, j)), c, ky, kx)):
                        table.store(column * self.terms + count.get(), value)
                    count.add(1)
        table.store(4 * self.terms + self.phases, count.get())

    def pack_factors(self, part: Value, parts: Value) -> None:
        factors = self.program.memory("factors", arithmetic().dtype)
        begin, end = share(self.groups * self.tiles, part, parts)
        for tile in loop(end, begin):
            for term in loop(self.terms):
                link = [self._table(column, term) for column in (1, 2, 3)]
                for m in range(self.channels):
                    own = minimum(
                        tile % self.tiles * self.channels + m, self.gather.produced_channels - 1
                    )
                    factor = self.gather.factor(tile // self.tiles, own, *link)
                    factors.store((tile * self.terms + term) * self.channels + m, factor)

    def worker(self, part: Value, parts: Value) -> None:
        gather, tiling, dtype = self.gather, self.tiling(), arithmetic().dtype
        everyone, start = self.program.memory("panels", dtype), part * self.room(tiling)
        panel = Memory.at(everyone.pointer(start), dtype, "panel")
        sums = Memory.at(everyone.pointer(start + self._panel_size(tiling)), dtype, "sums")
        begin, end = share(gather.produced.size(0) * tiling.per_image * self.groups, part, parts)
        # Lanes in the gaps read whatever is here, and subnormal leftovers would be slow.
        for i in loop(self._panel_size(tiling) // cpu().lanes):
            panel.store(i * cpu().lanes, arithmetic().zero().spread(cpu().lanes))
        for task in loop(end, begin):
            tile, group = tiling.tile(task // self.groups), (task % self.groups).let()
            channels = gather.gathered_channels
            tiling.pack(gather.gathered, tile, group * channels, channels, panel)
            for phase in loop(self.phases):
                self._multiply(tiling, tile, group, phase, panel, sums)
                self._unpack(tiling, tile, group, phase, sums)

    def _multiply(
        self, tiling: Tiling, tile: Tile, group: Value, phase: Value, panel: Memory, sums: Memory
    ) -> None:
        maths, lanes, depth = arithmetic(), cpu().lanes, self.knobs["depth"]
        factors = self.program.memory("factors", maths.dtype)
        first, last = self._table(4, phase), self._table(4, phase + 1)
        offsets = [v * lanes for v in range(self.vectors)]
        chunks = ceil_div(clamp(last - first, 1, self.terms), depth).let()
        for block in loop(ceil_div(tiling.length(tile), self.vectors * lanes)):
            position = (block * (self.vectors * lanes)).let()
            for chunk in loop(chunks):
                begin, end = (
                    (first + (last - first) * i // chunks).let() for i in (chunk, chunk + 1)
                )
                for number in loop(self.tiles):
                    totals = [
                        Variable(maths.zero().spread(lanes, self.vectors))
                        for _ in range(self.channels)
                    ]
                    row = ((group * self.tiles + number) * self.terms).let()
                    for term in loop(end, begin):
                        at = (self._table(0, term) + position).let()
                        samples = bundle(panel.load(at + offset, lanes) for offset in offsets)
                        for m, total in enumerate(totals):
                            factor = factors.load((row + term) * self.channels + m)
                            total.set(self.gather.add(total.get(), factor, samples))
                    for m, total in enumerate(totals):
                        at = ((number * self.channels + m) * tiling.flat + position).let()
                        value = total.get()
                        value = choose(
                            chunk > 0,
                            lambda: value + bundle(sums.load(at + o, lanes) for o in offsets),
                            value,
                        )
                        for offset, vector in zip(offsets, value, strict=True):
                            sums.store(at + offset, vector)

    def _unpack(self, tiling: Tiling, tile: Tile, group: Value, phase: Value, sums: Memory) -> None:
        gather, (down, across) = self.gather, self.steps
        first = (group * gather.produced_channels).let()
        for i in loop(tile.rows):
            row = ((tile.top + i) * down + phase // across).let()
            column = (tile.left * across + phase % across).let()

            def sample(channel: Int, j: Value) -> Value:
                total = sums.load(channel * tiling.flat + i * tiling.pitch + j, cpu().lanes)
                return gather.finish(total, first + channel)

            with when(gather.produced.has(0, row)):
                channels = constant(gather.produced_channels)
                line = Line(gather.produced, tile.image, first, channels, row, column, across)
                line.write(tile.columns, sample)

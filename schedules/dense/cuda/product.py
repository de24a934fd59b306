"""One block's tile of a matrix product on tensor cores: sum over k of a[row, k] * b[column, k].

Operands arrive in packets of eight elements, through a ring of stages in shared memory. The caller
says only where each packet lies, so neither matrix needs to exist as such.

A *step* is the `depth` values of k that fill one stage, and a *run* is `RUN` values of k. One `mma`
multiplies 16 rows by 8 columns over 16 values of k. It leaves a thread four sums: two adjacent
columns, in two rows that are eight apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ....core.spec import Spec
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Memory, Variable, loop, when
from ....tracing.values import Condition, Value, apply, ceil_div, constant
from ...cuda.isa import ACCESS_BYTES
from ...cuda.ptx import WARP, barrier, shared_address
from ...space import Knobs, Space
from . import instructions
from .instructions import PACKET, copy_packet, mma

# Tensor cores truncate as they add. So they sum only this many terms, and ordinary additions,
# which round, sum those runs.
RUN = 128
# The runs that one float32 sum can take within the accuracy rule, by the size of the result.
MAX_RUNS = {2: 256, 4: 64}
# Coordinates are 32-bit, and this leaves room to add two.
MAX_COORDINATE = 1 << 30
_FRAGMENT = 16
_SHARED_BYTES = 48 << 10


def suits(spec: Spec, sm: int) -> bool:
    """Whether tensor cores can and should take this layer. Thin groups would be mostly padding."""
    g = spec.geometry
    assert g
    spans = (k * d + sum(p) for k, d, p in zip(g.kernel, g.dilation, g.padding, strict=True))
    return (
        (spec.dtype == "float16" or (spec.dtype == "bfloat16" and sm >= 80))
        and (g.groups == 1 or min(g.in_channels, g.out_channels) >= 4 * g.groups)
        and max(spans) < MAX_COORDINATE // 2
    )


def space() -> Space:
    return {
        "rows": (128, 64),
        "columns": (64, 32, 128),
        "depth": (32, 64),
        "warps": (4, 8),
        # Whether copies go through L1, where neighbouring taps find them again.
        "cached": (1, 0),
    }


@dataclass(frozen=True)
class PacketAddress:
    """One index's share of a packet's byte address, and of its coordinates in an image. A packet
    lies at the sum of two: its row's or column's, and its k's. It is zeros unless its k exists."""

    offset: Value
    coordinates: Sequence[Value] = ()
    exists: Condition = True


@dataclass(frozen=True)
class Operand:
    """`fixed` places a row of the tile, or if transposed, a packet of rows. A packet is zeros where
    its coordinates are outside `extents`, and ones in the rows for which `ones` holds."""

    fixed: Callable[[Value], PacketAddress]
    extents: Sequence[Value] = ()
    ones: Callable[[Value], Value] | None = None


class Product:
    """A packet runs along k, or if `transposed`, along the rows and the columns."""

    def __init__(self, spec: Spec, knobs: Knobs, columns: int, transposed: bool) -> None:
        self.dtype, self.transposed, self.cached = spec.dtype, transposed, bool(knobs["cached"])
        self.rows = knobs["rows"]
        self.columns = min(knobs["columns"], max(1 << (columns - 1).bit_length(), _FRAGMENT))
        # Two stages must fit.
        self.depth = min(knobs["depth"], 64 if self.rows + self.columns <= 192 else 32)
        fitting = _SHARED_BYTES // (2 * self.depth * (self.rows + self.columns))
        self.stages = min(RUN // self.depth, 4 if fitting >= 4 else 2)
        # A warp has at most 64 by 32 results, as each takes two registers of a thread.
        self.warp_columns = min(self.columns, 32)
        self.across = self.columns // self.warp_columns
        self.warp_rows = min(max(self.rows * self.across // knobs["warps"], _FRAGMENT), 64)
        self.threads = self.rows // self.warp_rows * self.across * WARP

    def corner(self, thread: Value) -> tuple[Value, Value]:
        """The first row and column of the thread's warp."""
        warp = thread // WARP
        return warp // self.across * self.warp_rows, warp % self.across * self.warp_columns

    def owned(self, thread: Value) -> tuple[list[Value], list[Value]]:
        """The rows and the columns of a thread's results, as the hardware deals them out."""
        (top, left), lane = self.corner(thread), thread % WARP
        top, left = (top + lane // 4).let(), (left + lane % 4 * 2).let()
        return (
            [top + 8 * i for i in range(self.warp_rows // 8)],
            [left + (j // 2 * 8 + j % 2) for j in range(self.warp_columns // 4)],
        )

    def multiply(
        self,
        thread: Value,
        operands: tuple[Operand, Operand],
        moving: Callable[[Value], Sequence[PacketAddress]],
        terms: Value,
    ) -> list[list[Value]]:
        """The sums over `terms` values of k, by the rows and then the columns of `owned`.

        `moving` places a packet of k, or if transposed, one k, in each operand. It is also asked
        for those past the end. `thread` and all indices are uint32.
        """
        sizes, steps = (self.rows, self.columns), ceil_div(terms, self.depth).let()
        a, b = rings = [
            _OperandRing(self, *pair, thread) for pair in zip(operands, sizes, strict=True)
        ]
        top, left = self.corner(thread)

        def fetch(step: Value, stage: int) -> None:
            places = moving((step * a.per_step + a.k).let())
            for ring, place in zip(rings, places, strict=True):
                ring.fetch(place, stage)
            instructions.commit_copies()

        for stage in range(self.stages - 1):
            fetch(constant(stage, "uint32"), stage)
        zero = arithmetic().zero().spread(1, 4)
        mma_grid = range(self.warp_rows // _FRAGMENT), range(self.warp_columns // 8)
        tiles = [(i, j) for i in mma_grid[0] for j in mma_grid[1]]
        totals, run_sums = ({key: Variable(zero) for key in tiles} for _ in range(2))
        # The steps of a run are unrolled, so that each one's stage is a constant.
        for run in loop(ceil_div(terms, RUN).cast("int64")):
            for step_in_run in range(RUN // self.depth):
                step = (run.cast("uint32") * (RUN // self.depth) + step_in_run).let()
                # The last run may be short, but it has a first step.
                with when(step < steps if step_in_run else True):
                    # Of the `stages - 1` fetches under way, the oldest is this step's.
                    instructions.wait_for_copies(self.stages - 2)
                    barrier()
                    stage = step_in_run % self.stages
                    running = {key: run_sums[key].get() if step_in_run else zero for key in tiles}
                    for k in range(0, self.depth, _FRAGMENT):
                        a_fragments = a.fragments(stage, k, top, self.warp_rows, k_first=False)
                        b_fragments = b.fragments(stage, k, left, self.warp_columns, k_first=True)
                        # Once a step, refill the stage that the step before has read.
                        if k == 0:
                            fetch(step + (self.stages - 1), (step_in_run - 1) % self.stages)
                        for i, j in tiles:
                            # A fragment has 16 columns: two registers for each eight.
                            pair = b_fragments[j // 2][j % 2 * 2 :][:2]
                            running[i, j] = mma(self.dtype, a_fragments[i], pair, running[i, j])
                    for key in tiles:
                        run_sums[key].set(running[key])
            for key in tiles:
                totals[key].add(run_sums[key].get())
        instructions.wait_for_copies(0)
        results = {key: list(total.get()) for key, total in totals.items()}
        return [
            [value for j in mma_grid[1] for value in results[i, j][half : half + 2]]
            for i in mma_grid[0]
            for half in (0, 2)
        ]


class _OperandRing:
    """One operand's stages. A stage has a line of packets for each row, or if transposed, each k.

    In every step a thread copies one k, or packet of k, for several rows.
    """

    def __init__(self, product: Product, operand: Operand, size: int, thread: Value) -> None:
        """`size` is the tile's rows or columns, of 2-byte elements. `width` counts a line's
        packets. Of a step's `per_step` values, or packets, of k, this thread copies number `k`."""
        self.product, self.operand, self.lane = product, operand, thread % WARP
        self.stage_bytes = 2 * size * product.depth
        words = Memory.allocate("uint32", product.stages * self.stage_bytes // 4, "tile", "shared")
        self.address = shared_address(words)
        if product.transposed:
            self.per_step, self.width = product.depth, size // PACKET
            copies_per_k, threads_per_k = self.width, product.threads // self.per_step
            self.k, first = thread // threads_per_k, thread % threads_per_k
        else:
            self.per_step = self.width = product.depth // PACKET
            copies_per_k, threads_per_k = size, product.threads // self.per_step
            self.k, first = thread % self.per_step, thread // self.per_step
        self.copies = []
        for skip in range(0, copies_per_k, threads_per_k):
            index = (first + skip).let()
            target = (
                self._at(self.k, index) if product.transposed else self._at(first, self.k, skip)
            )
            wanted: Condition = index < copies_per_k if threads_per_k > copies_per_k else True
            # Rows of ones are written once, in every stage, and no copy overwrites them.
            if operand.ones:
                ones = operand.ones(index).let()
                with when(ones & wanted):
                    for stage in range(product.stages):
                        instructions.store_ones(product.dtype, target + stage * self.stage_bytes)
                wanted = ~ones & wanted
            self.copies.append((operand.fixed(index), target, wanted))

    def _at(self, line: Value, packet: Value, more_lines: int = 0) -> Value:
        """Packets are permuted within their line. Then the same packet of eight lines covers all
        the banks, and so do four packets of two lines. `more_lines` is a multiple of eight."""
        if self.width >= 8:
            key = line % 2 * 4 + line // 2 % 4
        else:
            key = line // (8 // self.width) % self.width
        place = line * self.width + apply(tirx.BitwiseXor, packet, key)
        return (self.address + place * ACCESS_BYTES).let() + more_lines * self.width * ACCESS_BYTES

    def fetch(self, moving: PacketAddress, stage: int) -> None:
        """Start this thread's copies for one step, whose k lies at `moving`."""
        for fixed, target, wanted in self.copies:
            inside = constant(moving.exists, "bool")
            for fixed_coordinate, moving_coordinate, extent in zip(
                fixed.coordinates, moving.coordinates, self.operand.extents, strict=True
            ):
                # As unsigned, a negative coordinate is beyond any extent.
                inside &= (fixed_coordinate + moving_coordinate).cast("uint32") < extent
            with when(wanted):
                source = fixed.offset + moving.offset
                copy_packet(target + stage * self.stage_bytes, source, inside, self.product.cached)

    def fragments(
        self, stage: int, k: int, first: Value, count: int, k_first: bool
    ) -> list[list[Value]]:
        """16 values of k for `count` rows. Each 16 rows come as four 8 by 8 matrices, which step
        along the rows first, or along k."""
        halves = self.lane // 8 % 2, self.lane // 16
        (k_half, row_half), line = halves if k_first else halves[::-1], self.lane % 8
        found = []
        for row in range(0, count, _FRAGMENT):
            if self.product.transposed:
                address = self._at(k_half * 8 + line, (first + row) // PACKET + row_half, k)
            else:
                address = self._at(first + row_half * 8 + line, k_half + k // PACKET, row)
            address += stage * self.stage_bytes
            found.append(instructions.load_matrices(address, self.product.transposed))
        return found

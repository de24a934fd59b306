"""Dense convolution and its backward-data on tensor cores.

    copy the image into aligned packets, if it is not so; pack the weights
    each block takes one tile of one phase and group:
        for each step along k:
            copy the next packets into shared memory, and multiply the earlier ones
        add the bias, and store

Rows are positions, columns are produced channels, and k runs over taps and gathered channels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....core.spec import LAST, Spec
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import choose, otherwise, when
from ....tracing.values import (
    Condition,
    Value,
    bundle,
    ceil_div,
    constant,
    minimum,
    select,
    unravel,
)
from ...cuda.access import store_words
from ...cuda.isa import ACCESS_BYTES, gpu
from ...space import Knobs
from ..layer import Gather
from . import product as tiled
from .images import (
    AlignedImage,
    PositionRange,
    require_small,
    wide_along_channels,
    wide_along_positions,
)
from .instructions import PACKET
from .product import MAX_RUNS, RUN, Operand, PacketAddress, Product

_THREADS = 128


def suits(spec: Spec, sm: int) -> bool:
    """Both factors must be 16-bit as they stand, and their sum short enough for float32."""
    g = spec.geometry
    assert g
    channels = (g.in_channels if spec.op == "conv" else g.out_channels) // g.groups
    return (
        tiled.suits(spec, sm)
        and spec.weight_dtype == spec.dtype
        and -(-channels // PACKET) * PACKET * g.taps <= MAX_RUNS[2] * RUN
    )


def schedule(gather: Gather, knobs: Knobs) -> None:
    program = gather.program
    plan = _ImplicitProduct(gather, knobs)
    require_small(gather.gathered, gather.produced)
    plan.image.reserve()
    program.scratch("factors", "uint16", constant(plan.factor_packets * PACKET))
    plan.image.prepare()
    program.launch("factors", -(-plan.factor_packets // _THREADS), _THREADS, plan.pack_factors)
    row_tiles = ceil_div(gather.produced.positions(gather.phases), plan.product.rows)
    blocks = row_tiles * (plan.tiles * plan.matrices)
    program.launch(f"gather{program.variant}", blocks, plan.product.threads, plan.kernel)


class _PhaseTaps:
    """On one axis, the positions of a phase meet every `period`th tap, and at most `count`."""

    def __init__(self, gather: Gather, axis: int) -> None:
        self.gather, self.axis, self.phases = gather, gather.axes[axis], gather.phases[axis]
        self.period = self.phases // math.gcd(self.phases, self.axis.dilation)
        self.count = -(-self.axis.kernel // self.period)

    def first(self, phase: Value) -> Value:
        """The first tap that the phase meets, or one past the kernel."""
        found = constant(self.axis.kernel if self.phases > 1 else 0)
        for k in range(min(self.period, self.axis.kernel) if self.phases > 1 else 0):
            found = select(self.gather.meet(self.axis, phase, k)[0], k, found).let()
        return found

    def met(self, first: Value) -> Value:
        return ceil_div(self.axis.kernel - first, self.period).cast("uint32").let()

    def gathered(self, position: Value, k: Value) -> Value:
        return self.gather.meet(self.axis, position, k)[1]


class _ImplicitProduct:
    def __init__(self, gather: Gather, knobs: Knobs) -> None:
        self.gather, self.program, self.groups = gather, gather.program, gather.geometry.groups
        self.channels = gather.produced_channels
        self.product = Product(self.program.spec, knobs, self.channels, transposed=False)
        self.image = AlignedImage(gather.gathered, gather.gathered_channels, self.groups)
        self.taps = down, across = _PhaseTaps(gather, 0), _PhaseTaps(gather, 1)
        self.tiles = -(-self.channels // self.product.columns)
        # Each phase of each group has its own matrix of factors, with a row for each channel.
        self.matrices = down.phases * across.phases * self.groups
        self.row_packets = down.count * across.count * self.image.packets
        self.factor_packets = self.matrices * self.channels * self.row_packets

    def _matrix(self, number: Value) -> tuple[Value, list[Value], list[Value]]:
        """Its group, and on each axis its phase and first tap."""
        across, down, group = unravel(number, self.taps[1].phases, self.taps[0].phases)
        return group, [down, across], [*map(_PhaseTaps.first, self.taps, (down, across))]

    def _term(self, number: Value) -> list[Value]:
        """A packet of k, as a packet of channels, and which of the phase's taps across and down."""
        return unravel(number, self.image.packets, self.taps[1].count)

    def pack_factors(self, block: Value, thread: Value) -> None:
        """A thread writes one packet of the weights, as [matrix, produced channel, tap, gathered
        channel]. Taps past the kernel and channels past the group's are zeros."""
        gather, number, maths = self.gather, (block * _THREADS + thread).let(), arithmetic()
        with when(number < self.factor_packets):
            term, produced_channel, matrix = unravel(number, self.row_packets, self.channels)
            (group, _, first_taps), (packet, *tap_steps) = self._matrix(matrix), self._term(term)
            ky, kx = (
                (first + step * taps.period).let()
                for first, step, taps in zip(first_taps, tap_steps[::-1], self.taps, strict=True)
            )
            in_kernel = (ky < gather.axes[0].kernel) & (kx < gather.axes[1].kernel)
            factors = [
                choose(
                    in_kernel & (c < gather.gathered_channels),
                    lambda: gather.factor(group, produced_channel, c, ky, kx),
                    maths.zero(),
                )
                for c in (packet * PACKET + i for i in range(PACKET))
            ]
            words = gpu().pack(factors, self.program.spec.dtype)
            store_words(self.program.field("factors") + number * ACCESS_BYTES, words)

    def kernel(self, block: Value, thread: Value) -> None:
        """One tile of positions by produced channels."""
        product, thread = self.product, thread.cast("uint32").let()
        channel_tile, matrix, position_tile = unravel(block, self.tiles, self.matrices)
        group, phases, first_taps = self._matrix(matrix)
        produced, top = self.gather.produced, position_tile * product.rows
        tile_positions = PositionRange(produced, top, product.rows, self.gather.phases)
        view, wide = self.image.view(group), constant(self._wide(), "bool").let()
        taps_down, taps_across = map(_PhaseTaps.met, self.taps, first_taps)
        phase_axes = list(zip(self.taps, phases, first_taps, strict=True))
        # On each axis, how far the gathered position moves from one tap of the phase to its next.
        shift_per_tap = [
            (taps.gathered(phase, k + taps.period) - taps.gathered(phase, k)).cast("int32").let()
            for taps, phase, k in phase_axes
        ]

        def position(row: Value) -> tuple[Value, Value, Value]:
            """The batch index, y and x in the produced image."""
            n, *place_in_phase = tile_positions.at(row)
            y, x = (
                i.cast("int64") * taps.phases + phase
                for i, (taps, phase, _) in zip(place_in_phase, phase_axes, strict=True)
            )
            return n, y, x

        def image_row(row: Value) -> PacketAddress:
            """What the row reads at the phase's first tap. Rows past the end repeat the last."""
            n, *place = position(minimum(self._position(row, wide), tile_positions.count - 1))
            y, x = (taps.gathered(i, k) for i, (taps, _, k) in zip(place, phase_axes, strict=True))
            return view.position(n, y, x)

        def weight_column(column: Value) -> PacketAddress:
            channel = channel_tile * product.columns + self._channel(column)
            channel = minimum(channel, self.channels - 1)
            offset = (matrix * self.channels + channel) * (self.row_packets * ACCESS_BYTES)
            return PacketAddress((self.program.field("factors") + offset).let())

        def along_k(k_packet: Value) -> tuple[PacketAddress, PacketAddress]:
            """What a packet of k adds to the address in the image, and in the weights."""
            packet, across, down = self._term(k_packet)
            exists = ((down < taps_down) & (across < taps_across)).let()
            shifts = down.cast("int32") * shift_per_tap[0], across.cast("int32") * shift_per_tap[1]
            in_image = view.tap(packet, *shifts, exists)
            return in_image, PacketAddress((k_packet * ACCESS_BYTES).cast("int64"), (), exists)

        # Along k, each row of taps has `self.taps[1].count` slots, of which this phase fills the
        # first `taps_across`. The sum stops at the last filled slot of the last row.
        tap_slots = select(
            (taps_down * taps_across).eq(0), 0, (taps_down - 1) * self.taps[1].count + taps_across
        )
        operands = Operand(image_row, view.extents), Operand(weight_column)
        terms = tap_slots * (self.image.packets * PACKET)
        sums = product.multiply(thread, operands, along_k, terms)

        # `sums` has this thread's results, by row and then column. `finish` adds the bias.
        owned_rows, owned_columns = product.owned(thread)
        first_channel = (channel_tile * product.columns + self._channel(owned_columns[0])).let()
        group_start = (group * self.channels).let()
        by_channel = [
            self.gather.finish(
                bundle(column), group_start + minimum(first_channel + j, self.channels - 1)
            )
            for j, column in enumerate(zip(*sums, strict=True))
        ]
        results = list(zip(*by_channel, strict=True))

        def destination(row: Value) -> tuple[Value, Value]:
            """The element offset of the row's `first_channel`, and whether it is in the image."""
            number = self._position(row, wide).let()
            n, y, x = position(number)
            height, width = produced.extent(0), produced.extent(1)
            exists = (number < tile_positions.count) & (y < height) & (x < width)
            return produced.at(n, group_start + first_channel, y, x).let(), exists

        with when(wide):
            if self.program.spec.layout == LAST:
                for row, values in zip(owned_rows, results, strict=True):
                    offset, exists = destination(row)
                    self._store_wide(offset, values, exists & (first_channel < self.channels))
            else:
                offset, exists = destination(owned_rows[0])
                for j, column in enumerate(by_channel):
                    at = offset + produced.stride(1) * j
                    self._store_wide(at, list(column), exists & (first_channel + j < self.channels))
        with otherwise():
            for row, values in zip(owned_rows, results, strict=True):
                offset, exists = destination(row)
                with when(exists):
                    for j, value in enumerate(values[: self.channels]):
                        with when(first_channel + j < self.channels):
                            produced.store(offset + produced.stride(1) * j, value)

    def _wide(self) -> Condition:
        """Whether a thread can store its results along the innermost axis together."""
        produced, product = self.gather.produced, self.product
        if self.program.spec.layout == LAST:
            return wide_along_channels(produced, self.channels, product.warp_columns // 4)
        # Positions are adjacent in memory only if there is one phase.
        has_one_phase = self.matrices == self.groups
        return has_one_phase and wide_along_positions(produced, product.warp_rows // 8)

    def _channel(self, column: Value) -> Value:
        """Channels take the columns in an order that gives each thread adjacent ones."""
        width = self.product.warp_columns
        # `mma` gives a thread two adjacent columns of every eight, so a quarter of the warp's.
        inner = column % 8 // 2 * (width // 4) + column % width // 8 * 2 + column % 2
        return (column // width * width + inner).cast("int64")

    def _position(self, row: Value, wide: Value) -> Value:
        """So do positions take the rows, if they are stored together."""
        height = self.product.warp_rows
        # `mma` gives a thread every eighth row.
        adjacent = row // height * height + row % 8 * (height // 8) + row % height // 8
        return row if self.program.spec.layout == LAST else select(wide, adjacent, row)

    def _store_wide(self, offset: Value, values: Sequence[Value], exists: Value) -> None:
        produced = self.gather.produced
        with when(exists):
            words = gpu().pack(values, produced.dtype)
            store_words(produced.address + offset * produced.itemsize, words)

"""Dense convolution and its backward-data on tensor cores.

    copy the image into aligned chunks, if it is not so; pack the weights
    each block takes one tile of one phase and group:
        for each step along k:
            copy the next chunks into shared memory, and multiply the earlier ones
        add the bias, and store

Rows are positions, columns are produced channels, and k runs over taps and gathered channels. With
a stride, backward-data splits the positions into phases, each with its own taps.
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
from ..layer import Axis, Gather
from . import product as tiled
from .images import (
    Chunked,
    PositionRange,
    Positions,
    locate,
    require_small,
    wide_along_channels,
    wide_along_positions,
)
from .instructions import CHUNK
from .product import MAX_RUNS, RUN, ChunkAddress, Operand, Product

_THREADS = 128


def suits(spec: Spec, sm: int) -> bool:
    """Both factors must be 16-bit as they stand, and their sum short enough for float32."""
    g = spec.geometry
    assert g
    channels = (g.in_channels if spec.op == "conv" else g.out_channels) // g.groups
    return (
        tiled.suits(spec, sm)
        and spec.weight_dtype == spec.dtype
        and -(-channels // CHUNK) * CHUNK * g.taps <= MAX_RUNS[2] * RUN
    )


def schedule(gather: Gather, knobs: Knobs) -> None:
    program = gather.program
    plan = _ImplicitProduct(gather, knobs)
    require_small(gather.gathered, gather.produced)
    plan.image.reserve()
    program.scratch("factors", "uint16", constant(plan.factor_chunks * CHUNK))
    plan.image.prepare()
    program.launch("factors", -(-plan.factor_chunks // _THREADS), _THREADS, plan.pack_factors)
    blocks = ceil_div(plan.grid().count, plan.product.rows) * (plan.tiles * plan.matrices)
    program.launch(f"gather{program.variant}", blocks, plan.product.threads, plan.kernel)


class _PhaseTaps:
    """On one axis, the positions of a phase meet every `period`th tap, and at most `count`."""

    def __init__(self, gather: Gather, axis: Axis) -> None:
        self.gather, self.axis = gather, axis
        self.phases = 1 if gather.forward else axis.stride
        self.period = self.phases // math.gcd(self.phases, axis.dilation)
        self.count = -(-axis.kernel // self.period)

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
        self.image = Chunked(gather.gathered, gather.gathered_channels, self.groups)
        self.taps = down, across = [_PhaseTaps(gather, axis) for axis in gather.axes]
        self.tiles = -(-self.channels // self.product.columns)
        # Each phase of each group has its own matrix of factors, with a row for each channel.
        self.matrices = down.phases * across.phases * self.groups
        self.row_chunks = down.count * across.count * self.image.chunks
        self.factor_chunks = self.matrices * self.channels * self.row_chunks

    def grid(self) -> Positions:
        return Positions.of(self.gather.produced, [taps.phases for taps in self.taps])

    def _matrix(self, number: Value) -> tuple[Value, list[Value], list[Value]]:
        """Its group, and on each axis its phase and first tap."""
        across, down, group = unravel(number, self.taps[1].phases, self.taps[0].phases)
        return group, [down, across], [*map(_PhaseTaps.first, self.taps, (down, across))]

    def _term(self, number: Value) -> list[Value]:
        """A chunk of k, as the chunk of channels, and which of the phase's taps across and down."""
        return unravel(number, self.image.chunks, self.taps[1].count)

    def pack_factors(self, block: Value, thread: Value) -> None:
        gather, number, maths = self.gather, (block * _THREADS + thread).let(), arithmetic()
        with when(number < self.factor_chunks):
            term, own, matrix = unravel(number, self.row_chunks, self.channels)
            (group, _, firsts), (chunk, *steps) = self._matrix(matrix), self._term(term)
            ky, kx = (
                (first + step * taps.period).let()
                for first, step, taps in zip(firsts, steps[::-1], self.taps, strict=True)
            )
            real = (ky < gather.axes[0].kernel) & (kx < gather.axes[1].kernel)
            factors = [
                choose(
                    real & (c < gather.gathered_channels),
                    lambda: gather.factor(group, own, c, ky, kx),
                    maths.zero(),
                )
                for c in (chunk * CHUNK + i for i in range(CHUNK))
            ]
            words = gpu().pack(factors, self.program.spec.dtype)
            store_words(self.program.field("factors") + number * ACCESS_BYTES, words)

    def kernel(self, block: Value, thread: Value) -> None:
        product, thread = self.product, thread.cast("uint32").let()
        tile, matrix, part = unravel(block, self.tiles, self.matrices)
        group, phases, firsts = self._matrix(matrix)
        own_range = PositionRange(self.grid(), part * product.rows, product.rows)
        view, wide = self.image.view(group), constant(self._wide(), "bool").let()
        rows, columns = (taps.met(k) for taps, k in zip(self.taps, firsts, strict=True))
        links = list(zip(self.taps, phases, firsts, strict=True))
        slopes = [
            (taps.gathered(phase, k + taps.period) - taps.gathered(phase, k)).cast("int32").let()
            for taps, phase, k in links
        ]

        def position(row: Value) -> tuple[Value, Value, Value]:
            n, *place = own_range.at(row)
            y, x = (
                i.cast("int64") * taps.phases + phase
                for i, (taps, phase, _) in zip(place, links, strict=True)
            )
            return n, y, x

        def sample(row: Value) -> ChunkAddress:
            n, *place = position(minimum(self._position(row, wide), own_range.count - 1))
            y, x = (taps.gathered(i, k) for i, (taps, _, k) in zip(place, links, strict=True))
            return view.position(n, y, x)

        def factor(column: Value) -> ChunkAddress:
            own = minimum(tile * product.columns + self._channel(column), self.channels - 1)
            offset = (matrix * self.channels + own) * (self.row_chunks * ACCESS_BYTES)
            return ChunkAddress((self.program.field("factors") + offset).let())

        def moving(number: Value) -> tuple[ChunkAddress, ChunkAddress]:
            chunk, across, down = self._term(number)
            exists = ((down < rows) & (across < columns)).let()
            shifts = down.cast("int32") * slopes[0], across.cast("int32") * slopes[1]
            return (
                view.tap(chunk, *shifts, exists),
                ChunkAddress((number * ACCESS_BYTES).cast("int64"), (), exists),
            )

        taps = select((rows * columns).eq(0), 0, (rows - 1) * self.taps[1].count + columns)
        operands = Operand(sample, view.extents), Operand(factor)
        sums = product.multiply(thread, operands, moving, taps * (self.image.chunks * CHUNK))

        owned_rows, owned_columns = product.owned(thread)
        own = (tile * product.columns + self._channel(owned_columns[0])).let()
        first, produced = (group * self.channels).let(), self.gather.produced
        by_channel = [
            self.gather.finish(bundle(column), first + minimum(own + j, self.channels - 1))
            for j, column in enumerate(zip(*sums, strict=True))
        ]
        results = list(zip(*by_channel, strict=True))

        def target(row: Value) -> tuple[Value, Value]:
            number = self._position(row, wide).let()
            n, y, x = position(number)
            exists = (
                (number < own_range.count) & (y < produced.extent(0)) & (x < produced.extent(1))
            )
            return locate(produced, first + own, n, y, x).let(), exists

        with when(wide):
            if self.program.spec.layout == LAST:
                for row, values in zip(owned_rows, results, strict=True):
                    offset, exists = target(row)
                    self._store_wide(offset, values, exists & (own < self.channels))
            else:
                offset, exists = target(owned_rows[0])
                for j, column in enumerate(by_channel):
                    at = offset + produced.stride(1) * j
                    self._store_wide(at, list(column), exists & (own + j < self.channels))
        with otherwise():
            for row, values in zip(owned_rows, results, strict=True):
                offset, exists = target(row)
                with when(exists):
                    for j, value in enumerate(values[: self.channels]):
                        with when(own + j < self.channels):
                            produced.store(offset + produced.stride(1) * j, value)

    def _wide(self) -> Condition:
        """Whether a thread can store its results along the innermost axis together."""
        produced, product = self.gather.produced, self.product
        if self.program.spec.layout == LAST:
            return wide_along_channels(produced, self.channels, product.warp_columns // 4)
        return self.matrices == self.groups and wide_along_positions(
            produced, product.warp_rows // 8
        )

    def _channel(self, column: Value) -> Value:
        """Channels take the columns in an order that gives each thread adjacent ones."""
        width = self.product.warp_columns
        inner = column % 8 // 2 * (width // 4) + column % width // 8 * 2 + column % 2
        return (column // width * width + inner).cast("int64")

    def _position(self, row: Value, wide: Value) -> Value:
        """So do positions take the rows, if they are stored together."""
        height = self.product.warp_rows
        adjacent = row // height * height + row % 8 * (height // 8) + row % height // 8
        return row if self.program.spec.layout == LAST else select(wide, adjacent, row)

    def _store_wide(self, offset: Value, values: Sequence[Value], exists: Value) -> None:
        produced = self.gather.produced
        with when(exists):
            words = gpu().pack(values, produced.dtype)
            store_words(produced.address + offset * produced.itemsize, words)

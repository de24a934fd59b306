"""Dense backward-weight on tensor cores.

    copy x and dout into aligned chunks, if they are not so
    each block takes one tile of the weight, and one slice:
        for each step along k:
            copy the next chunks into shared memory, and multiply the earlier ones
    a second launch adds up the slices

Rows are taps and input channels, columns are output channels, and k runs over one slice of the
positions.

A *slice* is a range of the positions, in whole *runs* of `RUN`. A *chunk* is the 16 bytes of eight
adjacent channels. A *term* is a row: one input channel at one tap. The rows from `bias_term` on
begin with a chunk of ones, whose product with dout is the bias gradient. `unravel` gives indices
from the fastest to the slowest.
"""

from __future__ import annotations

from ....core.spec import DTYPES, Spec
from ....core.targets import Target
from ....tracing.statements import when
from ....tracing.values import Value, ceil_div, clamp, constant, maximum, minimum, unravel
from ...cuda.isa import ACCESS_BYTES
from ...space import Knobs, Space
from ..layer import WeightGradient
from . import product as tiled
from .images import Chunked, PositionRange, Positions, require_small
from .instructions import CHUNK
from .product import MAX_RUNS, RUN, ChunkAddress, Operand, Product
from .slices import Slices


def space(spec: Spec, target: Target) -> Space:
    # `blocks` is how many the positions are cut up for. The defaults are whole waves of an H100.
    return tiled.space(spec, target) | {"blocks": (264, 132, 396, 528, 1056)}


def schedule(backward: WeightGradient, knobs: Knobs) -> None:
    program = backward.program
    plan, spec = _WeightProduct(backward, knobs), program.spec
    require_small(backward.source, backward.result)
    runs = maximum(ceil_div(Positions.of(backward.result).count, RUN), 1).let()
    tiles = (plan.row_tiles() * (plan.column_tiles * plan.groups)).let()
    # A slice is summed in float32, so the wider gradient's accuracy bounds its length.
    max_runs = MAX_RUNS[
        min(max(DTYPES[d].itemsize for d in (spec.weight_dtype, spec.bias_dtype)), 4)
    ]
    # Aim for `blocks` blocks in all, with at least two runs to a slice.
    runs_per_slice = clamp(
        ceil_div(runs, maximum(constant(knobs["blocks"]) // tiles, 1)), 2, max_runs
    ).let()
    program.share("slice_length", runs_per_slice * RUN)
    slices = ceil_div(runs, runs_per_slice).let()
    plan.slices.partials.reserve(slices)
    for image in plan.images:
        image.reserve()
    for image in plan.images:
        image.prepare()
    program.launch(f"dweight{program.variant}", slices * tiles, plan.product.threads, plan.kernel)
    plan.slices.add_up()


class _WeightProduct:
    def __init__(self, backward: WeightGradient, knobs: Knobs) -> None:
        self.backward, self.program = backward, backward.program
        self.groups = backward.geometry.groups
        self.product = Product(self.program.spec, knobs, backward.outputs, transposed=True)
        self.images = (
            Chunked(backward.source, backward.inputs, self.groups),
            Chunked(backward.result, backward.outputs, self.groups),
        )
        self.slices = Slices(backward, self.images[0].chunks * CHUNK)
        self.column_tiles = -(-backward.outputs // self.product.columns)

    def row_tiles(self) -> Value:
        terms = self.backward.dbias.given.cast("int64") + self.slices.bias_term
        return ceil_div(terms, self.product.rows)

    def kernel(self, block: Value, thread: Value) -> None:
        """One tile of terms by output channels, over one slice. `product.multiply` finds a chunk by
        adding two `ChunkAddress`es (byte offset, image coordinates, whether it exists): one for its
        rows or columns, from the `Operand`, and one for its k, from `along_k`. It takes zeros for a
        chunk that does not exist or is outside the operand's extents, and ones where `is_bias`."""
        backward, product, slices = self.backward, self.product, self.slices
        thread, length = thread.cast("uint32").let(), self.program.field("slice_length")
        column_tile, row_tile, group, slice_index = unravel(
            block, self.column_tiles, self.row_tiles(), self.groups
        )
        top, left = (row_tile * product.rows).let(), (column_tile * product.columns).let()
        slice_positions = PositionRange(Positions.of(backward.result), slice_index * length, length)
        x, dout = (image.view(group) for image in self.images)

        def term(chunk: Value) -> Value:
            return top + chunk.cast("int64") * CHUNK

        def sample(chunk: Value) -> ChunkAddress:
            """A chunk of rows, relative to tap (0, 0). Those past the weight repeat its last."""
            c, *taps = slices.term(minimum(term(chunk), slices.bias_term - CHUNK))
            shift_down, shift_across = (
                a.source(0, k) - a.source(0, 0) for a, k in zip(backward.axes, taps, strict=True)
            )
            return x.tap(c // CHUNK, shift_down, shift_across)

        def gradient(chunk: Value) -> ChunkAddress:
            output_chunk = minimum(left // CHUNK + chunk.cast("int64"), self.images[1].chunks - 1)
            return ChunkAddress((output_chunk * ACCESS_BYTES).let())

        def along_k(number: Value) -> tuple[ChunkAddress, ChunkAddress]:
            """Where a position of the slice lies in x, at tap (0, 0), and in dout."""
            (n, *place), exists = slice_positions.at(number), (number < slice_positions.count).let()
            x_row, x_column = (
                axis.source(i, 0) for axis, i in zip(backward.axes, place, strict=True)
            )
            return (
                x.position(n, x_row, x_column, exists),
                ChunkAddress(dout.position(n, *place).offset, (), exists),
            )

        def is_bias(chunk: Value) -> Value:
            return term(chunk).eq(slices.bias_term)

        operands = Operand(sample, x.extents, is_bias), Operand(gradient)
        sums = product.multiply(thread, operands, along_k, slice_positions.count)
        # `sums` has this thread's results, by row and then column. Its rows are eight apart.
        rows, columns = product.owned(thread)
        for j, column in enumerate(columns):
            output = (left + column.cast("int64")).let()
            with when(output < backward.outputs):
                first_term = (top + rows[0].cast("int64")).let()
                for i, values in enumerate(sums):
                    with when(first_term + 8 * i < slices.terms):
                        slices.store(
                            slice_index,
                            group * backward.outputs + output,
                            first_term + 8 * i,
                            values[j],
                        )

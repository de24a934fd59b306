"""Dense backward-weight on tensor cores.

    copy x and dout into aligned packets, if they are not so
    each block takes one tile of the weight, and one slice:
        for each step along k:
            copy the next packets into shared memory, and multiply the earlier ones
    a second launch adds up the slices

Rows are terms, columns are output channels, and k runs over one slice, which has whole runs. The
rows from `bias_term` on begin with a packet of ones, whose product with dout is the bias gradient.
"""

from __future__ import annotations

from ....core.spec import DTYPES
from ....tracing.statements import when
from ....tracing.values import Value, ceil_div, clamp, constant, maximum, minimum, unravel
from ...cuda.isa import ACCESS_BYTES
from ...space import Knobs
from ..layer import WeightGradient
from .images import AlignedImage, PositionRange, require_small
from .instructions import PACKET
from .product import MAX_RUNS, RUN, Operand, PacketAddress, Product
from .slices import Slices


def schedule(backward: WeightGradient, knobs: Knobs) -> None:
    program = backward.program
    plan, spec = _WeightProduct(backward, knobs), program.spec
    require_small(backward.source, backward.result)
    runs = maximum(ceil_div(backward.result.positions(), RUN), 1).let()
    tiles = (plan.row_tiles() * (plan.column_tiles * plan.groups)).let()
    # A slice is summed in float32, so the wider gradient's accuracy bounds its length.
    widest = max(DTYPES[dtype].itemsize for dtype in (spec.weight_dtype, spec.bias_dtype))
    # Aim for `blocks` blocks in all, with at least two runs to a slice.
    wanted_slices = maximum(constant(knobs["blocks"]) // tiles, 1)
    runs_per_slice = clamp(ceil_div(runs, wanted_slices), 2, MAX_RUNS[min(widest, 4)]).let()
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
            AlignedImage(backward.source, backward.inputs, self.groups),
            AlignedImage(backward.result, backward.outputs, self.groups),
        )
        self.slices = Slices(backward, self.images[0].packets * PACKET)
        self.column_tiles = -(-backward.outputs // self.product.columns)

    def row_tiles(self) -> Value:
        terms = self.backward.dbias.given.cast("int64") + self.slices.bias_term
        return ceil_div(terms, self.product.rows)

    def kernel(self, block: Value, thread: Value) -> None:
        """One tile of terms by output channels, over one slice."""
        backward, product, slices = self.backward, self.product, self.slices
        thread, length = thread.cast("uint32").let(), self.program.field("slice_length")
        column_tile, row_tile, group, slice_index = unravel(
            block, self.column_tiles, self.row_tiles(), self.groups
        )
        top, left = (row_tile * product.rows).let(), (column_tile * product.columns).let()
        slice_positions = PositionRange(backward.result, slice_index * length, length)
        x, dout = (image.view(group) for image in self.images)

        def term(packet: Value) -> Value:
            return top + packet.cast("int64") * PACKET

        def sample(packet: Value) -> PacketAddress:
            """A packet of rows, relative to tap (0, 0). Those past the weight repeat its last."""
            c, *taps = slices.term(minimum(term(packet), slices.bias_term - PACKET))
            shift_down, shift_across = (
                a.source(0, k) - a.source(0, 0) for a, k in zip(backward.axes, taps, strict=True)
            )
            return x.tap(c // PACKET, shift_down, shift_across)

        def gradient(packet: Value) -> PacketAddress:
            number = minimum(left // PACKET + packet.cast("int64"), self.images[1].packets - 1)
            return PacketAddress((number * ACCESS_BYTES).let())

        def along_k(number: Value) -> tuple[PacketAddress, PacketAddress]:
            """Where a position of the slice lies in x, at tap (0, 0), and in dout."""
            (n, *place), exists = slice_positions.at(number), (number < slice_positions.count).let()
            row, column = (axis.source(i, 0) for axis, i in zip(backward.axes, place, strict=True))
            in_x = x.position(n, row, column, exists)
            return in_x, PacketAddress(dout.position(n, *place).offset, (), exists)

        def is_bias(packet: Value) -> Value:
            return term(packet).eq(slices.bias_term)

        operands = Operand(sample, x.extents, is_bias), Operand(gradient)
        sums = product.multiply(thread, operands, along_k, slice_positions.count)
        # `sums` has this thread's results, by row and then column. Its rows are eight apart.
        rows, columns = product.owned(thread)
        for j, column in enumerate(columns):
            output = (left + column.cast("int64")).let()
            with when(output < backward.outputs):
                first_term = (top + rows[0].cast("int64")).let()
                channel = group * backward.outputs + output
                for i, values in enumerate(sums):
                    with when(first_term + 8 * i < slices.terms):
                        slices.store(slice_index, channel, first_term + 8 * i, values[j])

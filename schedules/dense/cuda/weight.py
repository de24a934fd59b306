"""Dense backward-weight on a GPU, where tensor cores do not suit.

    each block takes one tile of the weight, and one slice:
        for each `depth` positions:
            stage dout and x in shared memory, and add their products
    a second launch adds up the slices

It is a matrix product of dout and x. A tile is 32 output channels by 32 terms, with zeros where
they do not fill it. A slice has whole runs. A position is row p and column q of image n.
"""

from __future__ import annotations

from collections.abc import Callable

from ....core.spec import LAST, Spec
from ....core.targets import Target
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Memory, Variable, choose, loop, when
from ....tracing.values import Value, bundle, ceil_div, clamp, constant, minimum, unravel
from ...cuda.isa import gpu
from ...cuda.ptx import barrier
from ...space import Knobs, Space
from ..layer import WeightGradient
from . import product, weight_mma
from .slices import Slices

_TILE, _THREADS = 32, 128
# Each thread multiplies one row of dout by this many rows of x.
_EACH = _TILE * _TILE // _THREADS
# Positions in one float32 sum, which then moves to float64.
_RUN = 128
# The positions are cut into a slice for each so many, up to the knob `slices`.
_SLICE_POSITIONS = 4 * _RUN


def space(spec: Spec, target: Target) -> Space:
    if product.suits(spec, target.sm):
        # `blocks` is how many the positions are cut up for. Its choices are whole waves of an H100.
        return product.space() | {"blocks": (264, 132, 396, 528, 1056)}
    return {"depth": (32, 16, 64), "slices": (32, 8, 128)}


def schedule(backward: WeightGradient, knobs: Knobs) -> None:
    program = backward.program
    if product.suits(program.spec, gpu().sm):
        weight_mma.schedule(backward, knobs)
        return
    plan = _SharedProduct(backward, knobs["depth"])
    wanted_slices = ceil_div(backward.result.positions(), _SLICE_POSITIONS)
    slices = clamp(wanted_slices, 1, knobs["slices"]).let()
    plan.slices.partials.reserve(slices)
    blocks = slices * (backward.geometry.groups * plan.tiles[0] * plan.tiles[1])
    program.launch(f"dweight{program.variant}", blocks, _THREADS, plan.kernel)
    plan.slices.add_up()


class _SharedProduct:
    def __init__(self, backward: WeightGradient, depth: int) -> None:
        self.backward, self.program, self.depth = backward, backward.program, depth
        self.slices = Slices(backward, backward.inputs)
        self.tiles = -(-(backward.terms + 1) // _TILE), -(-backward.outputs // _TILE)
        # Rows are padded to spread over the banks.
        self.pitch = depth + 8

    def kernel(self, block: Value, thread: Value) -> None:
        backward, maths = self.backward, arithmetic()
        term_tile, output_tile, group, slice_index = unravel(
            block, *self.tiles, backward.geometry.groups
        )
        # `partials.reserve` left the number of slices in the field `parts`.
        positions, slice_count = backward.result.positions(), self.program.field("parts")
        runs, zeros = ceil_div(positions, _RUN).let(), maths.zero().spread(1, _EACH)
        # dout and then x, each as [output channel or term, position].
        staged = [Memory.allocate("float32", _TILE * self.pitch, name, "shared") for name in "ab"]
        spacing, total = _TILE // _EACH, Variable(zeros.cast("float64"))
        row, columns = thread // spacing, [thread % spacing + j * spacing for j in range(_EACH)]

        def dout(tile_row: Value, n: Value, p: Value, q: Value) -> Value:
            output = output_tile * _TILE + tile_row
            index = n, group * backward.outputs + output, p, q
            return choose(output < backward.outputs, lambda: backward.result.padded(*index), 0.0)

        def x(tile_row: Value, n: Value, p: Value, q: Value) -> Value:
            term, (down, across) = (term_tile * _TILE + tile_row).let(), backward.axes
            c, ky, kx = self.slices.term(term)
            index = n, group * backward.inputs + c, down.source(p, ky), across.source(q, kx)
            sample = choose(term < backward.terms, lambda: backward.source.padded(*index), 0.0)
            return choose(term.eq(backward.terms), lambda: constant(1.0, "float32"), sample)

        for run in loop(runs * slice_index // slice_count, runs * (slice_index + 1) // slice_count):
            sums = Variable(zeros)
            for step in loop(ceil_div(minimum(positions - run * _RUN, _RUN), self.depth)):
                for memory, sample in zip(staged, (dout, x), strict=True):
                    self._stage(memory, thread, run * _RUN + step * self.depth, sample)
                barrier()
                for k in loop(self.depth):
                    samples = bundle(staged[1].load(column * self.pitch + k) for column in columns)
                    gradient = staged[0].load(row * self.pitch + k)
                    sums.set(backward.add(sums.get(), samples, gradient))
                barrier()
            total.add(sums.get().cast("float64"))
        for column, value in zip(columns, total.get().cast(maths.dtype), strict=True):
            output, term = output_tile * _TILE + row, term_tile * _TILE + column
            with when((output < backward.outputs) & (term <= backward.terms)):
                self.slices.store(slice_index, group * backward.outputs + output, term, value)

    def _stage(
        self, memory: Memory, thread: Value, first: Value, sample: Callable[..., Value]
    ) -> None:
        """Fill `memory` with `depth` positions from `first` on, and zeros past the last. Adjacent
        threads go along the layout's innermost axis."""
        dout = self.backward.result
        for i in loop(_TILE * self.depth // _THREADS):
            number = i * _THREADS + thread
            if self.program.spec.layout == LAST:
                row, position = unravel(number, _TILE)
            else:
                position, row = unravel(number, self.depth)
            q, p, n = unravel((first + position).let(), dout.extent(1), dout.extent(0))
            value = choose(n < dout.size(0), lambda: sample(row, n, p, q), 0.0)
            memory.store(row * self.pitch + position, value)

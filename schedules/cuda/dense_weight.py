"""Dense backward-weight on a GPU: a matrix product of dout and x over the positions.

A block takes 32 output channels by 32 terms (input channel and tap) over one slice of positions.
It stages them in shared memory, with zeros where they do not fill the tile. 16-bit inputs go
through tensor cores with float32 sums. A second kernel adds the slices in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tvm import tirx

from ...core.spec import LAST, Spec
from ...core.targets import Target
from ...definitions.dense import ConvBackwardWeight, Image, Sum
from ...tracing.arithmetic import arithmetic
from ...tracing.program import Program
from ...tracing.statements import Memory, Variable, choose, loop, otherwise, when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Value, bundle, ceil_div, clamp, constant, emit, minimum
from ..space import Knobs, Space
from .isa import WARP, Gpu, barrier
from .stages import run_stage, unravel

_TILE, _FRAGMENT, _THREADS = 32, 16, 128
_EACH = _TILE * _TILE // _THREADS
# Positions in one float32 sum, which then moves to float64.
_RUN = 128


def space(spec: Spec, target: Target) -> Space:
    return {"depth": (32, 16, 64), "slices": (32, 8, 128)}


def schedule(program: Program, backward: ConvBackwardWeight, knobs: Knobs) -> None:
    plan = _Plan(backward, knobs["depth"])
    outputs = backward.geometry.out_channels
    slices = clamp(ceil_div(plan.positions, 4 * _RUN), 1, knobs["slices"]).let()
    program.share("slices", slices)
    program.scratch("partials", "float32", slices * (outputs * plan.terms))
    blocks = slices * (backward.geometry.groups * plan.tiles[0] * plan.tiles[1])
    program.launch(f"dweight{program.variant}", blocks, _THREADS, plan.kernel)
    run_stage(program, Stage("totals", lambda: (1, outputs, plan.terms), plan.total))


class _Plan:
    def __init__(self, backward: ConvBackwardWeight, depth: int) -> None:
        self.backward, self.program, self.depth = backward, backward.program, depth
        # The last term is a row of ones, whose products are the bias gradient.
        self.terms = backward.terms + 1
        self.tiles = -(-self.terms // _TILE), -(-backward.outputs // _TILE)
        # Rows are padded to spread over the banks, and stay 16-byte aligned.
        self.pitch = depth + 8

    @property
    def positions(self) -> Value:
        dout = self.backward.result
        return dout.size(0) * dout.extent(0) * dout.extent(1)

    def _partial_at(self, part: Value, output: Value, term: Value) -> tuple[Memory, Value]:
        offset = (part * self.backward.geometry.out_channels + output) * self.terms + term
        return self.program.memory("partials", "float32"), offset

    def kernel(self, block: Value, thread: Value) -> None:
        backward, maths = self.backward, arithmetic()
        assert isinstance(maths, Gpu)
        across, down, group, part = unravel(block, *self.tiles, backward.geometry.groups)
        dtype = self.program.spec.dtype
        tensor_cores = dtype == "float16" or (dtype == "bfloat16" and maths.sm >= 80)
        product = (_TensorCores if tensor_cores else _Scalars)(
            dtype, self.depth, self.pitch, thread
        )
        runs, slices = ceil_div(self.positions, _RUN).let(), self.program.field("slices")
        total = Sum(maths.zero().spread(1, _EACH))

        def dout(row: Value, n: Value, p: Value, q: Value) -> Value:
            own = down * _TILE + row
            return _read(
                backward.result, own < backward.outputs, n, group * backward.outputs + own, p, q
            )

        def x(row: Value, n: Value, p: Value, q: Value) -> Value:
            term = (across * _TILE + row).let()
            c, ky, kx = backward.term(term)
            place = backward.axes[0].source(p, ky), backward.axes[1].source(q, kx)
            sample = _read(
                backward.source,
                term < backward.terms,
                n,
                group * backward.inputs + c,
                *map(constant, place),
            )
            return choose(term.eq(backward.terms), lambda: constant(1.0, "float32"), sample)

        for run in loop(runs * (part + 1) // slices, runs * part // slices):
            product.clear()
            left = minimum(self.positions - run * _RUN, _RUN)
            for step in loop(ceil_div(left, self.depth)):
                for memory, sample in ((product.dout, dout), (product.x, x)):
                    self._stage(product, memory, run * _RUN + step * self.depth, sample)
                barrier()
                product.accumulate()
                barrier()
            total.add(product.result())
        for (row, column), value in zip(product.owned(), total.get(), strict=True):
            own, term = down * _TILE + row, across * _TILE + column
            with when((own < backward.outputs) & (term < self.terms)):
                memory, offset = self._partial_at(part, group * backward.outputs + own, term)
                memory.store(offset, value)

    def _stage(
        self, product: _Scalars, memory: Memory, first: Value, sample: Callable[..., Value]
    ) -> None:
        dout = self.backward.result
        for i in loop(_TILE * self.depth // _THREADS):
            number = i * _THREADS + product.thread
            if self.program.spec.layout == LAST:
                row, column = unravel(number, _TILE)
            else:
                column, row = unravel(number, self.depth)
            q, p, n = unravel((first + column).let(), dout.extent(1), dout.extent(0))
            value = choose(n < dout.size(0), lambda: sample(row, n, p, q), 0.0)
            memory.store(row * self.pitch + column, value.cast(memory.dtype))

    def total(self, _: Value, channels: Channels, term: Value) -> None:
        backward, total = self.backward, Sum(arithmetic().zero())
        for part in loop(self.program.field("slices")):
            memory, offset = self._partial_at(part, channels.first, term)
            total.add(memory.load(offset))
        with when(term < backward.terms):
            backward.weight.store(
                backward.weight_at(channels.first, *backward.term(term)), total.get()
            )
        with otherwise(), when(backward.dbias.given):
            backward.dbias.store(backward.dbias.offset(channels.first), total.get())


def _read(image: Image, wanted: Value, *index: Value) -> Value:
    return choose(wanted, lambda: image.padded(*index), 0.0)


class _Scalars:
    """Each thread multiplies one row of dout by eight rows of x."""

    def __init__(
        self, dtype: str, depth: int, pitch: int, thread: Value, staged: str = "float32"
    ) -> None:
        self.depth, self.pitch, self.thread = depth, pitch, thread
        self.dout, self.x = (
            Memory.allocate(staged, _TILE * pitch, n, "shared") for n in ("a", "b")
        )
        self.sums = Variable()

    def owned(self) -> Iterator[tuple[Value, Value]]:
        spacing = _TILE // _EACH
        return ((self.thread // spacing, self.thread % spacing + j * spacing) for j in range(_EACH))

    def clear(self) -> None:
        self.sums.set(arithmetic().zero().spread(1, _EACH))

    def accumulate(self) -> None:
        places = list(self.owned())
        for k in loop(self.depth):
            samples = bundle(self.x.load(column * self.pitch + k) for _, column in places)
            gradient = self.dout.load(places[0][0] * self.pitch + k)
            self.sums.set(arithmetic().fma(gradient, samples, self.sums.get()))

    def result(self) -> Value:
        return self.sums.get()


class _TensorCores(_Scalars):
    """Each of the four warps has one 16 by 16 fragment of the tile."""

    def __init__(self, dtype: str, depth: int, pitch: int, thread: Value) -> None:
        super().__init__(dtype, depth, pitch, thread, staged=dtype)
        self.tile = Memory.allocate("float32", _TILE * _TILE, "tile", "shared")
        self.a, self.b, self.c = (
            Memory.allocate(kind, _FRAGMENT**2, role, f"wmma.{role}").buffer.data
            for kind, role in ((dtype, "matrix_a"), (dtype, "matrix_b"), ("float32", "accumulator"))
        )
        self.shape = [_FRAGMENT] * 3
        self.row, self.column = thread // (2 * WARP) * _FRAGMENT, thread // WARP % 2 * _FRAGMENT

    def clear(self) -> None:
        emit(
            tirx.Evaluate(tirx.tvm_fill_fragment(self.c, *self.shape, 0, tirx.const(0, "float32")))
        )

    def accumulate(self) -> None:
        for k in range(0, self.depth, _FRAGMENT):
            for fragment, memory, row, order in (
                (self.a, self.dout, self.row, "row_major"),
                (self.b, self.x, self.column, "col_major"),
            ):
                source = memory.pointer(row * self.pitch + k)
                emit(
                    tirx.Evaluate(
                        tirx.tvm_load_matrix_sync(
                            fragment, *self.shape, 0, source, self.pitch, order
                        )
                    )
                )
            emit(tirx.Evaluate(tirx.tvm_mma_sync(self.c, 0, self.a, 0, self.b, 0, self.c, 0)))

    def result(self) -> Value:
        corner = self.tile.pointer(self.row * _TILE + self.column)
        emit(
            tirx.Evaluate(
                tirx.tvm_store_matrix_sync(self.c, *self.shape, 0, corner, _TILE, "row_major")
            )
        )
        barrier()
        return bundle(self.tile.load(row * _TILE + column) for row, column in self.owned())

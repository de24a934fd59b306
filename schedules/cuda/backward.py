"""The backward pass on a GPU. Each block leaves one partial sum of the weight gradients, and a
second kernel adds those in order, so there are no atomics and every run gives the same bits."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.spec import Spec
from ...core.targets import Target
from ...tracing.program import Program
from ...tracing.statements import Memory, Variable, loop, otherwise, when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Value, bundle, ceil_div, constant, select, unravel
from ..filter import Tap
from ..gradients import Backward
from ..space import Knobs, Space
from .grid import Grid, Place, in_registers, tile_space
from .isa import WARP, barrier
from .stages import run_stage, run_unscheduled
from .tiles import Thread, Tile
from .windows import Windows

# Threads that share the partial sums of one total.
_ADDERS = 8


def space(spec: Spec, target: Target) -> Space:
    return tile_space(spec, copies=2)


def schedule(program: Program, backward: Backward, knobs: Knobs) -> None:
    if not in_registers(program.spec):
        run_unscheduled(program)
        return
    inputs, outputs = [*backward.filter.per_token, backward.dout], backward.token_gradients

    def kernel(place: Place) -> None:
        thread = Thread(place, backward.batch, backward.filter)
        sums = [Variable(thread.channels.zero()) for _ in range(backward.sums)]
        for tile in thread.tiles(inputs, outputs, ahead=program.spec.history):
            _Gradients(backward, tile, sums).compute()
        _reduce(place, sums)

    def dinitial(n: Value, channels: Channels, j: Value) -> None:
        backward.batch.reader().write("dinitial_states", n, channels.first, j)

    for grid in Grid.each(program, knobs, inputs, outputs):
        program.share("chunks", program.field("B") * grid.plan())
        size = program.field("chunks") * backward.sums * program.field("D")
        program.scratch("partials", "float32", size)
        grid.launch("backward", kernel)
    blocks = ceil_div(backward.sums * program.field("D"), WARP)
    program.launch("totals", blocks, WARP * _ADDERS, lambda *at: _add_partials(backward, *at))
    run_stage(
        program,
        Stage(
            "dinitial",
            lambda: (backward.batch.count, program.field("D"), program.spec.history),
            dinitial,
            lambda: backward.dinitial.given,
        ),
    )


class _Gradients:
    """One visit to a tile. Its last tokens need g beyond it, which the next tile computes too."""

    def __init__(self, backward: Backward, tile: Tile, sums: list[Variable]) -> None:
        self.backward, self.tile, self.sums = backward, tile, sums
        self.weights, reach = tile.thread.weights, range(tile.reach)
        tensors = dict.fromkeys((backward.dout, *backward.filter.per_token), reach)
        self.windows = Windows(tile, range(-tile.history, tile.reach), tensors)
        self.g: dict[int, Value] = {}
        self.z: dict[range, Value] = {}
        ends = tile.high < tile.grid.rows + tile.history
        self.reaches_final = (backward.dfinal.given & ends).let()

    def compute(self) -> None:
        tile, rows = self.tile, self.tile.grid.rows
        pending = tile.spans(0, rows)
        for span in tile.spans(0, tile.reach):
            self._through_output(span)
            if span[0] < rows:
                self._add_products(span)
            while pending and pending[0][-1] + tile.history <= span[-1]:
                self._through_input(pending.pop(0))

    def _each(self, span: range, value: Value) -> dict[int, Value]:
        return {span[0]: value} if len(span) == 1 else dict(zip(span, value, strict=True))

    def _through_output(self, span: range) -> None:
        backward, tile, windows = self.backward, self.tile, self.windows
        for tap in self.weights.taps:
            windows.u(span, tap.fixed_delay)
        if backward.needs_z:
            self.z[span] = windows.z(span)
        g = backward.g(self.z.get(span, lambda: windows.z(span)), windows.loader(span))
        cells = {i: Variable(value) for i, value in self._each(span, g).items()}
        # A visit that has all of the span leaves it as it is.
        with when(~tile.complete if len(span) > 1 else ~constant(tile.has(span[0]), "bool")):
            for i, cell in cells.items():
                cell.set(select(tile.has(i), cell.get(), 0.0))
        self.g |= {i: cell.get() for i, cell in cells.items()}

    def _owned(self, span: range) -> Iterator[int]:
        """Each offset, where the visit has it. A whole tile needs no test for each."""
        if len(span) > 1:
            with when(self.tile.whole):
                yield from span
        with otherwise() if len(span) > 1 else when(True):
            for i in span:
                with when(self.tile.owns(i)):
                    yield i

    def _add_products(self, span: range) -> None:
        backward, bias = self.backward, self.sums[self.backward.spec.width]
        for i in self._owned(span):
            for tap, total in zip(self.weights.taps, self.sums, strict=False):
                u = self.windows.u(range(i, i + 1), tap.fixed_delay)
                total.set(backward.add_to_weight(total.get(), self.g[i], u))
            bias.set(backward.add_to_bias(bias.get(), self.g[i]))

    def _through_input(self, span: range) -> None:
        backward, tile, weights = self.backward, self.tile, self.weights

        def later(tap: Tap) -> Value:
            return bundle(self.g[i + tap.fixed_delay] for i in span)

        total = backward.du(weights.taps, self.g[span[0]], weights.of, later)
        du = {i: Variable(value) for i, value in self._each(span, total).items()}
        if not tile.grid.bare:
            with when(self.reaches_final):
                for i, value in tile.state(backward.dfinal, span, final=True):
                    du[i].add(value)
        total = bundle(part.get() for part in du.values())
        terms = backward.operand_terms(total, self.z.get(span), self.windows.loader(span))
        for tensor in backward.token_gradients:
            tile.store(tensor, span, terms[tensor.name])
        operands = zip(
            backward.channel_gradients[1:], self.sums[backward.spec.width + 1 :], strict=True
        )
        for tensor, sum_ in operands:
            each = self._each(span, terms[tensor.name])
            for i in self._owned(span):
                sum_.set(backward.add_to_operand(tensor, sum_.get(), each[i]))


def _reduce(place: Place, sums: list[Variable]) -> None:
    """Add up the team's sums, in the order of its members."""
    grid, field = place.grid, place.grid.program.field
    width = grid.lanes * grid.pack
    size = len(sums) * width
    shared = Memory.allocate("float32", grid.team * (size | 1), "sums", "shared")
    for k, total in enumerate(sums):
        for j, item in enumerate(total.get()):
            at = place.member * (size | 1) + place.lane * grid.pack + (k * width + j)
            shared.store(at, item)
    barrier()
    for i in loop(-(-size // grid.threads)):
        number = (i * grid.threads + place.thread).cast("uint32").let()
        channel, term = (index.cast("int64") for index in unravel(number, width))
        channel = (place.group * width + channel).let()
        with when((number < size) & (channel < field("D"))):
            parts = [shared.load(number.cast("int64") + m * (size | 1)) for m in range(grid.team)]
            chunk = place.row * field("chunks_per_row") + place.chunk
            offset = (chunk * len(sums) + term) * field("D") + channel
            grid.program.memory("partials", "float32").store(offset, sum(parts[1:], parts[0]))


def _add_partials(backward: Backward, block: Value, thread: Value) -> None:
    field, partials = backward.program.field, backward.program.memory("partials", "float32")
    lane, adder = unravel(thread, WARP)
    number, size = (block * WARP + lane).let(), (backward.sums * field("D")).let()
    total, shared = (
        Variable(constant(0.0, "float64")),
        Memory.allocate("float64", WARP * _ADDERS, "sums", "shared"),
    )
    for i in loop(select(number < size, ceil_div(field("chunks") - adder, _ADDERS), 0)):
        total.add(partials.load((i * _ADDERS + adder) * size + number).cast("float64"))
    shared.store(thread, total.get())
    barrier()
    with when(adder.eq(0) & (number < size)):
        channel, term = unravel(number, field("D"))
        parts = [shared.load(lane + i * WARP) for i in range(_ADDERS)]
        backward.store_total(Channels(channel), term, sum(parts[1:], parts[0]))

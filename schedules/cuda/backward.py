"""The backward pass on a GPU. Each block leaves one partial sum of the weight gradients, and a
second kernel adds those in order, so there are no atomics and every run gives the same bits."""

from __future__ import annotations

from ...core.spec import Spec
from ...core.targets import Target
from ...definitions.backward import CHUNK, Backward
from ...tracing.arithmetic import arithmetic
from ...tracing.program import Program
from ...tracing.statements import Memory, Variable, loop, when
from ...tracing.values import Value, bundle, constant, select
from ..space import Knobs, Space
from .isa import barrier
from .stages import run_stage, unravel
from .tiles import Grid, Place, Tile, Window, in_registers, tile_space

# Rows that are on their way from memory while one is computed.
_LEAD = 2


def space(spec: Spec, target: Target) -> Space:
    found = tile_space(spec, copies=2)
    if "lanes" in found:
        # A thread sums its tokens in float32, so their number must stay small.
        found |= {"team": (8, 4, 16), "repeat": (1, 2)}
    return found


def schedule(program: Program, backward: Backward, knobs: Knobs) -> None:
    if not in_registers(program.spec):
        for stage in backward.stages():
            run_stage(program, stage)
        return

    def kernel(place: Place) -> None:
        zero = arithmetic().zero().spread(1, place.grid.pack)
        sums = [Variable(zero) for _ in range(program.spec.width + 1)]
        for tile in place.tiles(backward.batch, backward.filter, ahead=program.spec.history):
            _gradients(backward, tile, sums)
        _reduce(backward, place, sums)

    for grid in Grid.both(program, knobs, [backward.filter.x, backward.dout, backward.dx], CHUNK):
        backward.reserve_partials(program.field("B") * grid.chunks_per_row)
        grid.launch("backward", kernel)
    run_stage(program, backward.totals)
    run_stage(program, backward.initial_gradients("dinitial", backward.g))


def _gradients(backward: Backward, tile: Tile, sums: list[Variable]) -> None:
    history, rows, weights = tile.history, tile.grid.rows, tile.weights
    u = Window(tile, backward.filter.x, range(-history, rows + history), _LEAD)
    dout = Window(tile, backward.dout, range(rows + history), _LEAD)
    u.recall_state()
    g: dict[int, Value] = {}
    pending = tile.spans(0, rows)
    for span in tile.spans(0, rows + history):
        u.reach(span[-1])
        dout.reach(span[-1])
        together = list(
            backward.filter.through_activation(
                dout.at(span),
                lambda: weights.apply(weights.bias, lambda tap: u.at(span, -tap.fixed_delay)),
            )
        )
        for n, i in enumerate(span):
            g[i] = select(tile.has(i), bundle(together[n :: len(span)]), 0.0)
            if i < rows:
                with when(tile.owns(i) & tile.sequence.live):
                    for tap, total in zip(weights.taps, sums, strict=False):
                        total.set(arithmetic().fma(g[i], u.ready[i - tap.fixed_delay], total.get()))
                    sums[-1].add(g[i])
        while pending and pending[0][-1] + history <= span[-1]:
            done = pending.pop(0)
            dx = weights.apply(
                arithmetic().zero(), lambda tap: bundle(g[i + tap.fixed_delay] for i in done)
            )
            tile.store(backward.dx, done, _add_final(backward, tile, done, dx))


def _add_final(backward: Backward, tile: Tile, span: range, dx: Value) -> Value:
    items, sequence = list(dx), tile.sequence
    parts = [Variable(bundle(items[n :: len(span)])) for n in range(len(span))]
    with when(backward.reaches_final(sequence, tile.t + span[-1])):
        for i, part in zip(span, parts, strict=True):
            with when(tile.owns(i) & (tile.t + i >= sequence.end - tile.history)):
                part.add(backward.final_at(sequence, tile.channels, tile.t + i))
    return bundle(part.get() for part in parts)


def _reduce(backward: Backward, place: Place, sums: list[Variable]) -> None:
    """Add up the team's sums, in the order of its members."""
    grid = place.grid
    width = grid.lanes * grid.pack
    size = len(sums) * width
    shared = Memory.allocate("float32", grid.team * (size | 1), "sums", "shared")
    for term, total in enumerate(sums):
        for j, item in enumerate(total.get()):
            shared.store(
                place.member * (size | 1) + place.lane * grid.pack + (term * width + j), item
            )
    barrier()
    for i in loop(-(-size // grid.threads)):
        number = (i * grid.threads + place.thread).let()
        channel, which = unravel(number, width)
        channel = (place.group * width + channel).let()
        with when((number < size) & (channel < grid.program.field("D"))):
            total = Variable(constant(0.0, "float32"))
            for member in loop(grid.team):
                total.add(shared.load(member * (size | 1) + number))
            chunk = place.row * grid.chunks_per_row + place.chunk
            memory, offset = backward.partial_at(chunk, channel, which)
            memory.store(offset, total.get())

"""The backward pass on a CPU: one walk over x and dout gives every gradient.

A channel belongs to one thread, which sums its weight gradients in token order. So the results
are the same on any number of threads.
"""

from __future__ import annotations

from ...core.spec import LAST, Spec
from ...core.targets import Target
from ...definitions.backward import Backward
from ...definitions.filter import weighted_sum
from ...tracing.arithmetic import arithmetic
from ...tracing.program import Program
from ...tracing.statements import Variable, loop, otherwise, when
from ...tracing.values import Int, Value, select
from ..space import Knobs, Space
from .lines import Convolver, cell_vectors, new_line
from .runs import Run, Runs
from .stages import run_stage, share
from .vectors import Bank, add_lanes
from .walk import Block, Span, Strip, Walk, walk_space

# Vectors summed in float32 before the sum moves to float64; it bounds the rounding error.
_CARRY_AFTER = 64


def space(spec: Spec, target: Target) -> Space:
    return walk_space(spec, target, spec.layout == LAST)


def schedule(program: Program, backward: Backward, knobs: Knobs) -> None:
    spec = program.spec
    walk = Walk.of_layout(spec, knobs, 2 * cell_vectors(spec) + 2 * spec.width, lagging=True)
    runs = Runs(backward.batch)

    def worker(part: Value, parts: Value) -> None:
        gradients = _Gradients(backward, walk)
        for strip in walk.strips(*share(program.field("D"), part, parts, walk.quantum)):
            gradients.compute(strip, runs)
        walk.finish()

    rows, count, length = backward.batch.tokens()
    with when(runs.scan()):
        program.parallel(
            f"backward{program.variant}", rows * count * length // knobs["grain"], worker
        )
    with otherwise():
        for stage in backward.stages():
            run_stage(program, stage)


class _Gradients:
    def __init__(self, backward: Backward, walk: Walk) -> None:
        self.backward, self.walk, self.width = backward, walk, walk.spec.width
        self.convolver = Convolver(walk, backward.filter)
        self.later = new_line(walk)
        self.sums = Bank(arithmetic().dtype, walk.cells, self.width + 1, walk.lanes)
        self.totals = Bank("float64", walk.cells, self.width + 1, walk.lanes)

    def compute(self, strip: Strip, runs: Runs) -> None:
        backward, walk, pending = self.backward, self.walk, Variable(0)

        def advanced(vectors: Value) -> None:
            pending.add(vectors)
            with when(pending.get() >= _CARRY_AFTER):
                pending.set(0)
                self._carry(strip)

        self.convolver.load_weights(strip)
        for cell, _ in strip.cells():
            self.sums.clear(cell)
            self.totals.clear(cell)
        for number in loop(runs.count):
            run = runs[number]
            runs.seed(self.convolver.line, strip, run)
            for cell, _ in strip.cells():
                self.later.clear(cell)
            walk.march(
                strip,
                Span(run.row, run.start, run.end, run.label >= 0),
                [backward.filter.x, backward.dout, backward.dx],
                lambda block: self._step(block, run),
                advanced,
            )
        self._carry(strip)
        for cell, channels in strip.cells():
            for term in loop(self.width + 1):
                total = self.totals.get(cell, term)
                backward.store_total(
                    channels, term, total if walk.across_channels else add_lanes(total)
                )

    def _carry(self, strip: Strip) -> None:
        for cell, _ in strip.cells():
            for term in range(self.width + 1) if self.walk.narrow else loop(self.width + 1):
                total = self.totals.get(cell, term) + self.sums.get(cell, term).cast("float64")
                self.totals.set(cell, term, total)
            self.sums.clear(cell)

    def _step(self, block: Block, run: Run) -> None:
        backward, convolver, cell = self.backward, self.convolver, block.cell
        x = block.load(backward.filter.x)
        u = convolver.line.push(cell, x)
        g = block.inside(
            backward.filter.through_activation(
                block.load(backward.dout), lambda: convolver.preactivation(cell, x, u)
            )
        )
        for tap in self.walk.taps:
            self._accumulate(cell, tap.index, g, block.inside(u(tap)))
        self.sums.set(cell, self.width, sum(g, self.sums.get(cell, self.width)))
        later, zero = self.later.push(cell, g, ahead=True), arithmetic().zero().like(g)
        du = weighted_sum(self.walk.taps, zero, convolver.weights(cell), later)
        block.store(backward.dx, self._through_states(block, run, du) if block.edge else du)

    def _accumulate(self, cell: Int, term: Int, g: Value, u: Value) -> None:
        total = self.sums.get(cell, term)
        for a, b in zip(g, u, strict=True):
            total = arithmetic().fma(a, b, total)
        self.sums.set(cell, term, total)

    def _through_states(self, block: Block, run: Run, du: Value) -> Value:
        """Add dfinal_states to du, and store the part of du that is dinitial_states."""
        backward, channels, history = self.backward, block.channels, self.walk.spec.history
        final = select(backward.dfinal.given & (run.final >= 0), run.end - history, run.end)
        du = block.add_at(
            du,
            final,
            run.end,
            lambda t: channels.load(backward.dfinal, run.final, t - run.end + history),
        )

        def store_initial(t: Value, value: Value) -> None:
            value = select(block.span.live, value, 0.0)
            channels.store(backward.dinitial, run.initial, t - run.start + history, value)

        initial = select(
            backward.dinitial.given & (run.initial >= 0), run.start - history, run.start
        )
        block.divert(du, initial, run.start, store_initial)
        return du

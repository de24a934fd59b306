"""The backward pass on a CPU: one walk over x and dout gives every gradient.

A channel belongs to one thread, which sums its weight gradients in token order. So the results
are the same on any number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...core.spec import LAST, Spec
from ...core.targets import Target
from ...tracing.arithmetic import arithmetic
from ...tracing.program import Program
from ...tracing.statements import Variable, loop, otherwise, when
from ...tracing.values import Int, Value, select
from .. import unscheduled
from ..filter import Tap
from ..gradients import Backward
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
    vectors = (2 + backward.needs_z) * cell_vectors(spec) + 2 * (backward.sums - 1)
    walk = Walk.of_layout(spec, knobs, vectors, lagging=True)
    runs = Runs(backward.batch, backward.filter)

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
        for stage in unscheduled.stages(program):
            run_stage(program, stage)


class _Gradients:
    def __init__(self, backward: Backward, walk: Walk) -> None:
        self.backward, self.walk, self.width = backward, walk, walk.spec.width
        self.convolver = Convolver(walk, backward.filter)
        self.inputs = [*backward.filter.per_token, backward.dout]
        self.later = new_line(walk)
        # Gradients are stored behind the loads, and an operand's may need z from back there.
        self.delayed_z = new_line(walk) if backward.needs_z else None
        self.sums = Bank(arithmetic().dtype, walk.cells, self.backward.sums, walk.lanes)
        self.totals = Bank("float64", walk.cells, self.backward.sums, walk.lanes)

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
                for line in filter(None, (self.later, self.delayed_z)):
                    line.clear(cell)
            walk.march(
                strip,
                Span(run.row, run.start, run.end, run.label >= 0),
                [*backward.filter.per_token, backward.dout, *backward.token_gradients],
                lambda block: self._step(block, run),
                advanced,
            )
        self._carry(strip)
        for cell, channels in strip.cells():
            for term in loop(self.backward.sums):
                total = self.totals.get(cell, term)
                backward.store_total(
                    channels, term, total if walk.across_channels else add_lanes(total)
                )

    def _carry(self, strip: Strip) -> None:
        for cell, _ in strip.cells():
            for term in range(self.backward.sums) if self.walk.narrow else loop(self.backward.sums):
                total = self.totals.get(cell, term) + self.sums.get(cell, term).cast("float64")
                self.totals.set(cell, term, total)
            self.sums.clear(cell)

    def _step(self, block: Block, run: Run) -> None:
        backward, convolver, cell = self.backward, self.convolver, block.cell
        load, taps = convolver.loader(cell, block.load, self.inputs), self.walk.taps
        u = backward.filter.input(load)
        window = convolver.push(cell, u)

        def preactivation() -> Value:
            return convolver.preactivation(cell, u, window)

        z = preactivation() if self.delayed_z else None
        g = block.inside(backward.g(preactivation if z is None else z, load))
        for tap in taps:
            self._add(cell, tap.index, backward.add_to_weight, g, block.inside(window(tap)))
        self._add(cell, self.width, backward.add_to_bias, g)
        du = backward.du(taps, g, convolver.weights(cell), self.later.push(cell, g, ahead=True))
        if self.delayed_z and z is not None:
            z = self.delayed_z.push(cell, z, ahead=True)(Tap(self.walk.spec, 0, self.width - 1))
        self._store(block, self._through_states(block, run, du) if block.edge else du, z)

    def _store(self, block: Block, du: Value, z: Value | None) -> None:
        backward, behind = self.backward, block.behind()
        load = self.convolver.loader(block.cell, behind.load, [])
        terms = backward.operand_terms(du, z, load)
        for tensor in backward.token_gradients:
            block.store(tensor, terms[tensor.name])
        for number, tensor in enumerate(backward.channel_gradients[1:], self.width + 1):
            add = functools.partial(backward.add_to_operand, tensor)
            self._add(block.cell, number, add, behind.inside(terms[tensor.name]))

    def _add(self, cell: Int, number: Int, add: Callable[..., Value], *blocks: Value) -> None:
        total = self.sums.get(cell, number)
        for vectors in zip(*blocks, strict=True):
            total = add(total, *vectors)
        self.sums.set(cell, number, total)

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

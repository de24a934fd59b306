"""The forward pass on a CPU."""

from __future__ import annotations

from functools import partial

from ...core.spec import LAST, Spec
from ...core.targets import Target
from ...tracing.program import Program
from ...tracing.statements import Variable, first_of, loop, otherwise, until, when
from ...tracing.values import Value, maximum, minimum, select
from .. import unscheduled
from ..forward import Forward
from ..space import Knobs, Space
from . import short_rows
from .isa import cpu
from .lines import Convolver, cell_vectors
from .runs import Runs
from .stages import run_stage, share
from .walk import Block, Span, Walk, walk_space

# A thread's share of tokens is a multiple of this, which keeps its vectors aligned.
_TOKEN_QUANTUM = 32


def space(spec: Spec, target: Target) -> Space:
    found = walk_space(spec, target, spec.layout == LAST)
    if spec.layout != LAST and "taps" not in found:
        # The longest rows that count as short.
        found["short"] = (128, 64, 256, 512)
    return found


def schedule(program: Program, forward: Forward, knobs: Knobs) -> None:
    walk = Walk.of_layout(program.spec, knobs, cell_vectors(program.spec))
    runs = Runs(forward.batch, forward.filter)
    rows, count, length = forward.batch.tokens()
    threads, special = rows * count * length // knobs["grain"], {}
    if "short" in knobs:
        special["short_rows"] = (length <= knobs["short"]) & walk.is_dense(forward.per_token)
    with when(runs.scan()):
        for name in first_of(special, f"forward{program.variant}"):
            work = short_rows.worker if name in special else partial(_worker, walk)
            program.parallel(name, threads, partial(work, forward, runs))
        run_stage(program, forward.final_states, cpu().lanes if walk.across_channels else 1)
    with otherwise():
        for stage in unscheduled.stages(program):
            run_stage(program, stage)


def _worker(walk: Walk, forward: Forward, runs: Runs, part: Value, parts: Value) -> None:
    x, convolver = forward.filter.x, Convolver(walk, forward.filter)
    rows, count, length = forward.batch.tokens()
    # Share the axis that is further apart in memory, if it is long enough.
    by_token = rows * length >= parts * max(_TOKEN_QUANTUM, 4 * walk.spec.history)
    by_token = (by_token & (True if walk.across_channels else count < 4 * parts)).let()
    tokens = share(
        rows * length, select(by_token, part, 0), select(by_token, parts, 1), _TOKEN_QUANTUM
    )
    channels = share(count, select(by_token, 0, part), select(by_token, 1, parts), walk.quantum)

    def step(block: Block) -> None:
        block.store(forward.out, convolver.convolve(block.cell, block.load))

    # Channel-first rows are finished one by one, unless they are interleaved by channel.
    by_row = False if walk.across_channels else x.stride(0) > x.stride(1)
    position = Variable(0)
    with until(position, runs.count) as first:
        _pass_row(runs, position, by_row)
        last = position.get()
        for strip in walk.strips(*channels):
            convolver.load_weights(strip)
            for number in loop(last, first):
                run = runs[number]
                begin = maximum(run.start, tokens[0] - run.row * length).let("begin")
                stop = minimum(run.end, tokens[1] - run.row * length).let("stop")
                with when(begin < stop):
                    runs.seed(convolver.line, strip, run, begin)
                    span = Span(run.row, begin, stop, run.label >= 0)
                    walk.march(strip, span, forward.per_token, step)
    walk.finish()


def _pass_row(runs: Runs, position: Variable, by_row: Value | bool) -> None:
    """Advance over the runs of one row, or over all runs."""
    row, stop = runs[position.get()].row, Variable(select(by_row, 0, 1))
    with when(stop.get().ne(0)):
        position.set(runs.count)
    with until(stop, 1):
        position.add(1)
        ended = position.get() >= runs.count
        following = runs[minimum(position.get(), runs.count - 1)].row
        stop.set(select(ended | following.ne(row), 1, 0))

"""The forward pass over short channel-first rows, on a CPU.

A row of a few vectors cannot repay the setting up of a walk, nor fill a pipeline by itself. So
weights are converted many channels at a time, and a block is one vector from each of several rows.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...tracing.statements import loop
from ...tracing.tensors import Channels, Tensor
from ...tracing.values import Int, Value, bundle, ceil_div, constant, minimum, select
from ..filter import Filter, Source
from ..forward import Forward
from .isa import cpu
from .lines import Convolver, cell_vectors, new_line
from .runs import Run, Runs
from .stages import share
from .vectors import load_some, store_some
from .walk import Strip, Walk

_ROWS = 4
_STRIP = 512


class _Stack(Convolver):
    """Holds its weights as a channel-last walk does, and serves some lanes of one cell."""

    def __init__(self, filter_: Filter) -> None:
        spec, knobs = filter_.spec, {"lanes": cpu().lanes, "rows": 1}
        super().__init__(Walk(spec, knobs | {"strip": _STRIP}, True, cell_vectors(spec)), filter_)
        self.lines = [new_line(Walk(spec, knobs, False, 1)) for _ in range(_ROWS)]
        self.lanes: Sequence[Value] = ()

    def held(self, cell: Int, index: Int) -> Value:
        first = self.bank.offset(cell, index)
        return bundle(self.bank.memory.load(first + lane) for lane in self.lanes)

    def push(self, cell: Int, fresh: Value) -> Source:
        windows = [line.push(0, row) for line, row in zip(self.lines, fresh, strict=True)]
        return lambda tap: bundle(window(tap) for window in windows)


def worker(forward: Forward, runs: Runs, part: Value, parts: Value) -> None:
    """Every tensor must be dense along its tokens."""
    stack, lanes = _Stack(forward.filter), cpu().lanes
    for strip in stack.walk.strips(*share(forward.program.field("D"), part, parts, lanes)):
        stack.load_weights(strip)
        for number in loop(runs.count):
            run = runs[number]
            for cell, channels in strip.cells():
                count = minimum(strip.count - cell * lanes, lanes).let()
                for group in loop(ceil_div(count, _ROWS)):
                    # The last channel stands in for those that are missing.
                    stack.lanes = [
                        minimum(group * _ROWS + i, count - 1).let() for i in range(_ROWS)
                    ]
                    rows = [Channels((channels.first + lane).let("d")) for lane in stack.lanes]
                    for line, row in zip(stack.lines, rows, strict=True):
                        runs.seed(line, Strip(row.first, 1, 1), run)
                    for vector in loop(ceil_div(run.end - run.start, lanes)):
                        _step(forward, stack, cell, rows, run, (run.start + vector * lanes).let())


def _step(
    forward: Forward, stack: _Stack, cell: Int, rows: Sequence[Channels], run: Run, t: Value
) -> None:
    lanes = cpu().lanes
    count = minimum(run.end - t, lanes).let()

    def place(tensor: Tensor, row: Channels) -> tuple[Tensor, Value, Value, Value]:
        return tensor, tensor.locate(run.row, row.first, 0) + t, constant(1), count

    y = stack.convolve(
        cell, lambda tensor: bundle(load_some(*place(tensor, r), lanes) for r in rows)
    )
    for row, value in zip(rows, y, strict=True):
        store_some(*place(forward.out, row), select(run.label >= 0, value, 0.0))

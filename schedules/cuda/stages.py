"""Running a definition's stage as it stands, with one thread for each point."""

from __future__ import annotations

from ...core.spec import LAST
from ...tracing.program import Program
from ...tracing.statements import when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Int, Value, ceil_div, constant

_THREADS = 128


def unravel(number: Value, *extents: Int) -> list[Value]:
    """Indices from the fastest to the slowest, which has no extent given."""
    indices = []
    for extent in extents:
        quotient = (number // extent).let()
        indices.append((number - quotient * extent).let())
        number = quotient
    return [*indices, number]


def run_stage(program: Program, stage: Stage) -> None:
    def points() -> Value:
        rows, channels, columns = stage.extents()
        return constant(rows) * channels * columns

    def kernel(block: Value, thread: Value) -> None:
        number, (_, channels, columns) = (block * _THREADS + thread).let(), stage.extents()
        with when(number < points()):
            if program.spec.layout == LAST:
                channel, column, row = unravel(number, channels, columns)
            else:
                column, channel, row = unravel(number, columns, channels)
            stage.body(row, Channels(channel), column)

    with when(stage.wanted()):
        program.launch(stage.name, ceil_div(points(), _THREADS), _THREADS, kernel)

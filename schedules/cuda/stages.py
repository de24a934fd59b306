"""Running a stage, which is work that has no template, with one thread for each point."""

from __future__ import annotations

from ...core.spec import LAST
from ...tracing.program import Program
from ...tracing.statements import when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Value, ceil_div, constant, unravel

_THREADS = 128


def points(stage: Stage) -> Value:
    rows, channels, columns = stage.extents()
    return constant(rows) * channels * columns


def run_point(program: Program, stage: Stage, number: Value) -> None:
    """In a kernel. Neighbouring numbers are neighbours in memory."""
    _, channels, columns = stage.extents()
    with when(number < points(stage)):
        if program.spec.layout == LAST:
            channel, column, row = unravel(number, channels, columns)
        else:
            column, channel, row = unravel(number, columns, channels)
        stage.body(row, Channels(channel), column)


def run_stage(program: Program, stage: Stage) -> None:
    def kernel(block: Value, thread: Value) -> None:
        run_point(program, stage, (block * _THREADS + thread).let())

    with when(stage.wanted()):
        program.launch(stage.name, ceil_div(points(stage), _THREADS), _THREADS, kernel)

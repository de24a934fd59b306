"""Running a definition's stage as it stands, with one thread for each point."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ...core.spec import LAST
from ...tracing.program import Program
from ...tracing.statements import when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Value, ceil_div, constant, unravel
from .. import unscheduled

_THREADS = 128


def run_stage(program: Program, stage: Stage, across_channels: bool = False) -> None:
    def points() -> Value:
        rows, channels, columns = stage.extents()
        return constant(rows) * channels * columns

    def kernel(block: Value, thread: Value) -> None:
        number, (_, channels, columns) = (block * _THREADS + thread).let(), stage.extents()
        with when(number < points()):
            if across_channels or program.spec.layout == LAST:
                channel, column, row = unravel(number, channels, columns)
            else:
                column, channel, row = unravel(number, columns, channels)
            stage.body(row, Channels(channel), column)

    with when(stage.wanted()):
        program.launch(stage.name, ceil_div(points(), _THREADS), _THREADS, kernel)


def run_unscheduled(
    program: Program, instead: Mapping[str, Callable[..., Value]] | None = None
) -> None:
    for stage in unscheduled.stages(program, instead):
        run_stage(program, stage)

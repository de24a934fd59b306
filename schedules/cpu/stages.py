"""Sharing work among threads, and running a definition's stage as it stands."""

from __future__ import annotations

from collections.abc import Iterator

from ...tracing.program import Program
from ...tracing.statements import loop, when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Int, Value, ceil_div, constant, minimum
from .vectors import ChannelVector

# Scalar multiply-adds that make a thread worth waking.
_GRAIN = 1 << 15


def share(total: Int, part: Value, parts: Value, quantum: int = 1) -> tuple[Value, Value]:
    """One thread's range of `total` things, in whole multiples of `quantum`."""
    units = ceil_div(total, quantum).let()
    begin, end = (minimum(units * p // parts * quantum, total).let() for p in (part, part + 1))
    return begin, end


def run_stage(program: Program, stage: Stage, lanes: int = 1) -> None:
    """Threads share the channels, which are taken `lanes` at a time."""

    def worker(part: Value, parts: Value) -> None:
        rows, count, columns = stage.extents()
        begin, end = share(count, part, parts, lanes)

        def groups() -> Iterator[Channels]:
            for i in loop(ceil_div(end - begin, lanes)):
                first = (begin + i * lanes).let("d")
                vector = lanes > 1
                yield (
                    ChannelVector(first, lanes, minimum(end - first, lanes))
                    if vector
                    else Channels(first)
                )

        for row in loop(rows):
            if program.spec.layout == "channel-last":
                for column in loop(columns):
                    for channels in groups():
                        stage.body(row, channels, column)
            else:
                for channels in groups():
                    for column in loop(columns):
                        stage.body(row, channels, column)

    with when(stage.wanted()):
        rows, count, columns = stage.extents()
        work = constant(rows) * count * columns * stage.cost
        program.parallel(stage.name, work // (_GRAIN * lanes), worker)

"""Sharing work among threads, and running a stage: work that has no template."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.spec import LAST
from ...tracing.program import Program
from ...tracing.statements import loop, when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Int, Value, ceil_div, constant, minimum, select
from .vectors import ChannelVector

# Scalar multiply-adds that make a thread worth waking.
_GRAIN = 1 << 15


def share(total: Int, part: Value, parts: Value, multiple: Int = 1) -> tuple[Value, Value]:
    """The range of `total` things that falls to `part`, one of `parts`, in whole `multiple`s."""
    units = ceil_div(total, multiple).let()
    begin = minimum(units * part // parts * multiple, total).let()
    end = minimum(units * (part + 1) // parts * multiple, total).let()
    return begin, end


def share_if(
    is_shared: Value, total: Int, part: Value, parts: Value, multiple: Int
) -> tuple[Value, Value]:
    """The same if `is_shared`, and else all of them."""
    return share(total, select(is_shared, part, 0), select(is_shared, parts, 1), multiple)


def run_stage(program: Program, stage: Stage, lanes: int = 1) -> None:
    """Call `stage.body` at each (row, channels, column) of its extents, in x's memory order.

    Threads share the channels, which are taken `lanes` at a time. `stage.cost` is the
    multiply-adds at one point.
    """

    def worker(part: Value, parts: Value) -> None:
        rows, channel_count, columns = stage.extents()
        begin, end = share(channel_count, part, parts, lanes)

        def vectors() -> Iterator[Channels]:
            for i in loop(ceil_div(end - begin, lanes)):
                first = (begin + i * lanes).let("d")
                if lanes == 1:
                    yield Channels(first)
                else:
                    yield ChannelVector(first, lanes, minimum(end - first, lanes))

        for row in loop(rows):
            if program.spec.layout == LAST:
                for column in loop(columns):
                    for channels in vectors():
                        stage.body(row, channels, column)
            else:
                for channels in vectors():
                    for column in loop(columns):
                        stage.body(row, channels, column)

    with when(stage.wanted()):
        rows, channel_count, columns = stage.extents()
        work = constant(rows) * channel_count * columns * stage.cost
        program.parallel(stage.name, work // (_GRAIN * lanes), worker)

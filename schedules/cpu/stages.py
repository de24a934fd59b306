"""Sharing work among threads, and running a stage: work that has no template."""

from __future__ import annotations

from ...tracing.program import Program
from ...tracing.statements import loop, when
from ...tracing.tensors import Stage
from ...tracing.values import Int, Value, ceil_div, constant, minimum, select
from .tiling import ChannelTile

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
    """Threads share the channels, which are taken `lanes` at a time."""

    def worker(part: Value, parts: Value) -> None:
        rows, channel_count, columns = stage.extents()
        begin, end = share(channel_count, part, parts, lanes)
        tile = ChannelTile(begin, end - begin, lanes)
        for row in loop(rows):
            for vector in tile.numbers():
                for column in loop(columns):
                    stage.body(row, tile.channels(vector), column)

    with when(stage.wanted()):
        rows, channel_count, columns = stage.extents()
        work = constant(rows) * channel_count * columns * stage.cost
        program.parallel(stage.name, work // (_GRAIN * lanes), worker)

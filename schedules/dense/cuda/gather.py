"""Dense convolution and its backward-data on a GPU, where tensor cores do not suit.

    each thread takes one position and some channels:
        for each tap, and each run of gathered channels:
            sum samples times weights, and add that to a compensated total
        add the bias, and store

A thread computes several channels of one position. A warp's threads have neighbouring positions
and the same channels, so they read the same weights.
"""

from __future__ import annotations

from ....core.spec import Spec
from ....core.targets import Target
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Variable, loop, when
from ....tracing.values import Value, bundle, ceil_div, minimum, select, unravel
from ...cuda.isa import gpu
from ...space import Knobs, Space
from ..layer import Gather, even_parts
from . import gather_mma, product

# The terms of a run. Summing in two levels bounds the rounding error.
_RUN = 64


def space(spec: Spec, target: Target) -> Space:
    if gather_mma.suits(spec, target.sm):
        return product.space()
    return {"channels": (8, 4, 16), "threads": (128, 64, 256)}


def schedule(gather: Gather, knobs: Knobs) -> None:
    program = gather.program
    if gather_mma.suits(program.spec, gpu().sm):
        gather_mma.schedule(gather, knobs)
        return
    produced, threads = gather.produced, knobs["threads"]
    groups, gathered_channels = gather.geometry.groups, gather.gathered_channels
    channel_tiles, per_thread = even_parts(gather.produced_channels, knobs["channels"])

    def tasks() -> Value:
        return produced.positions() * (channel_tiles * groups)

    def kernel(block: Value, thread: Value) -> None:
        task, maths = (block * threads + thread).let(), arithmetic()
        with when(task < tasks()):
            extents = produced.extent(1), produced.extent(0), channel_tiles, groups
            column, row, tile, group, n = unravel(task, *extents)
            # Past the group's last channel, a tile repeats it, and stores nothing.
            channels = [
                minimum(tile * per_thread + m, gather.produced_channels - 1).let()
                for m in range(per_thread)
            ]
            group_start = (group * gather.produced_channels).let()
            total, lost = (Variable(maths.zero().spread(1, per_thread)) for _ in range(2))
            # Each tap that reaches this position, and where it reads. `padded` is 0 off the image.
            for ky, kx, y, x in gather.links(row, column):
                for run in loop(-(-gathered_channels // _RUN)):
                    inner = Variable(lost.get())
                    for c in loop(run * _RUN, minimum((run + 1) * _RUN, gathered_channels)):
                        sample = gather.gathered.padded(n, group * gathered_channels + c, y, x)
                        factors = bundle(gather.factor(group, m, c, ky, kx) for m in channels)
                        inner.set(gather.add(inner.get(), factors, sample))
                    _add_compensated(total, lost, inner.get())
            for m, value in enumerate(total.get()):
                with when(tile * per_thread + m < gather.produced_channels):
                    result = gather.finish(value, group_start + channels[m])
                    produced.store(produced.at(n, group_start + channels[m], row, column), result)

    program.launch(f"gather{program.variant}", ceil_div(tasks(), threads), threads, kernel)


def _add_compensated(total: Variable, lost: Variable, term: Value) -> None:
    """Kahan's step: what the addition rounds away starts the next run's sum."""
    before = total.get()
    after = before + term
    error = term - (after - before)
    total.set(after)
    lost.set(select((after - after).eq(0.0), error, 0.0))

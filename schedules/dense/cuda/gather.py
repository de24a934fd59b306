"""Dense convolution and its backward-data on a GPU, where tensor cores do not suit.

    each thread takes one position and some channels:
        for each tap, and each 64 gathered channels:
            sum samples times weights, and add that to a compensated total
        add the bias, and store

A thread computes several channels of one position. A warp's threads have neighbouring positions
and the same channels, so they read the same weights.

A *term* is one input channel at one tap: a column of the weight, taken as a matrix.

The *gathered* image is the one that is read (x, or dout in backward-data), the *produced* one is
written, and *factors* are the weights. `unravel` gives indices from the fastest to the slowest.
"""

from __future__ import annotations

from ....core.spec import Spec
from ....core.targets import Target
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Variable, loop, when
from ....tracing.values import Value, bundle, ceil_div, minimum, select, unravel
from ...cuda.isa import gpu
from ...space import Knobs, Space
from ..layer import Gather
from . import gather_mma
from . import product as tiled

# Terms in one inner sum. Summing in two levels bounds the rounding error.
_DEPTH = 64


def space(spec: Spec, target: Target) -> Space:
    if gather_mma.suits(spec, target.sm):
        return tiled.space(spec, target)
    return {"channels": (8, 4, 16), "threads": (128, 64, 256)}


def schedule(gather: Gather, knobs: Knobs) -> None:
    program = gather.program
    if gather_mma.suits(program.spec, gpu().sm):
        gather_mma.schedule(gather, knobs)
        return
    produced, threads = gather.produced, knobs["threads"]
    channel_tiles = -(-gather.produced_channels // knobs["channels"])
    per_thread = -(-gather.produced_channels // channel_tiles)

    def tasks() -> Value:
        return (
            produced.size(0)
            * produced.extent(0)
            * produced.extent(1)
            * (channel_tiles * gather.geometry.groups)
        )

    def kernel(block: Value, thread: Value) -> None:
        task, maths = (block * threads + thread).let(), arithmetic()
        with when(task < tasks()):
            extents = produced.extent(1), produced.extent(0), channel_tiles, gather.geometry.groups
            column, row, tile, group, n = unravel(task, *extents)
            # Past the group's last channel, a tile repeats it, and stores nothing.
            channels = [
                minimum(tile * per_thread + m, gather.produced_channels - 1).let()
                for m in range(per_thread)
            ]
            group_start = (group * gather.produced_channels).let()
            total, lost = (Variable(maths.zero().spread(1, per_thread)) for _ in range(2))
            # Each tap that reaches this position, and where it reads. `padded` is 0 off the image.
            for ky, kx, gathered_row, gathered_column in gather.links(row, column):
                for run in loop(-(-gather.gathered_channels // _DEPTH)):
                    inner = Variable(lost.get())
                    for c in loop(
                        run * _DEPTH, minimum((run + 1) * _DEPTH, gather.gathered_channels)
                    ):
                        sample = gather.gathered.padded(
                            n, group * gather.gathered_channels + c, gathered_row, gathered_column
                        )
                        factors = bundle(
                            gather.factor(group, channel, c, ky, kx) for channel in channels
                        )
                        inner.set(gather.add(inner.get(), factors, sample))
                    _add_compensated(total, lost, inner.get())
            for m, value in enumerate(total.get()):
                with when(tile * per_thread + m < gather.produced_channels):
                    result = gather.finish(value, group_start + channels[m])
                    produced.store(produced.at(n, group_start + channels[m], row, column), result)

    program.launch(f"gather{program.variant}", ceil_div(tasks(), threads), threads, kernel)


def _add_compensated(total: Variable, lost: Variable, term: Value) -> None:
    """Kahan's step: what the addition rounds away starts the next inner sum."""
    before = total.get()
    after = before + term
    error = term - (after - before)
    total.set(after)
    lost.set(select((after - after).eq(0.0), error, 0.0))

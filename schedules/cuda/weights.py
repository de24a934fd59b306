"""The filter of a thread's channels, and their operands `name[d]`, in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...tracing.statements import Memory, when
from ...tracing.values import Value, bundle, minimum
from ..convolution import ByTap, Convolution, Tap, TapLoop
from .access import ChannelVector, address_of, split_columns
from .grid import Place
from .ptx import barrier
from .runs import Runs

# A wider filter would take too much shared memory.
_MAX_SHARED_WIDTH = 8


def _load(convolution: Convolution, channels: ChannelVector) -> list[Value]:
    taps = channels.columns(convolution.weight, convolution.spec.width)
    operands = [channels.load(tensor, 0, 0) for tensor in convolution.per_channel]
    return [*taps, convolution.bias_of(channels), *operands]


class Weights:
    """`values` are the taps, the bias, and then the formula's operands."""

    def __init__(self, convolution: Convolution, values: Sequence[Value]) -> None:
        self.convolution = convolution
        self.taps = TapLoop.unrolled(convolution.spec)
        width = convolution.spec.width
        self._taps = values[:width]
        self.bias = values[width]
        names = (tensor.name for tensor in convolution.per_channel)
        self.operands = dict(zip(names, values[width + 1 :], strict=True))

    def of(self, tap: Tap) -> Value:
        return self._taps[tap.offset]

    def preactivation(self, sample: ByTap, token_tap: ByTap | None) -> Value:
        return self.convolution.preactivation(self.taps, self.bias, self.of, sample, token_tap)


def fetch_weights(
    convolution: Convolution, channels: ChannelVector, is_aligned: bool, runs: Runs
) -> Callable[[], Weights]:
    """Start the loads, with no branch. If `is_aligned`, the weight's rows are packed too. The
    result waits for them. Packed rows lie one after another, so one run has all the taps of all
    these channels."""
    weight, bias, width = convolution.weight, convolution.bias, convolution.spec.width
    if is_aligned:
        address = address_of(weight, channels.first * width)
        taps = [runs.fetch(weight, address, channels.count * width)]
    else:
        taps = [channels.fetch(weight, 0, k, is_aligned) for k in range(width)]
    started_bias = channels.fetch(bias, 0, 0, is_aligned, wanted=bias.given)
    operands = [channels.fetch(tensor, 0, 0, is_aligned) for tensor in convolution.per_channel]

    def finish() -> Weights:
        columns = split_columns(taps[0](), width) if is_aligned else [each() for each in taps]
        loaded_bias = started_bias()
        # What the sum over taps starts from: the bias, or zero.
        start = convolution.start_of_z(lambda _: loaded_bias).like(channels.zero())
        return Weights(convolution, [*columns, start, *(each() for each in operands)])

    return finish


def weights_of_block(place: Place, channels: ChannelVector) -> Weights:
    """For every thread of a block, also those past the last channel.

    Threads would each read a few bytes of many sectors, and those along the tokens would repeat
    that. So each channel is loaded once, by neighbouring threads, and passes through shared memory.
    """
    grid, convolution, size = place.grid, place.grid.convolution, channels.count
    all_channels = grid.program.field("D")
    block_channels = grid.layout.channels_of(grid.channel_threads)
    has_no_idle_lanes = (
        isinstance(block_channels, int) and block_channels == grid.channel_threads * size
    )
    # Load directly if neighbours already read neighbouring channels, if a wide filter or a whole
    # row would take too much shared memory, or if warps leave lanes idle to hold whole groups of
    # channels. Either way, a thread past the last channel takes the last ones, to stay in bounds.
    is_large = convolution.spec.width > _MAX_SHARED_WIDTH or grid.layout.whole_rows
    if size == 1 or is_large or not has_no_idle_lanes:
        within = ChannelVector(minimum(channels.first, all_channels - size), size)
        return Weights(convolution, _load(convolution, within))
    pitch = grid.channel_threads * size
    first = place.channel_range * pitch
    # Shared memory has a row of the block's channels for each tap, the bias and each operand.
    entries = convolution.spec.width + 1 + len(convolution.per_channel)
    shared = Memory.allocate("float32", entries * pitch, "weights", "shared")
    for round_start in range(0, pitch, grid.threads):
        own = place.thread + round_start
        with when((own < pitch) & (first + own < all_channels)):
            for entry, value in enumerate(_load(convolution, ChannelVector(first + own, 1))):
                shared.store(entry * pitch + own, value)
    barrier()
    first_own = minimum(place.along_channels, (all_channels - first) // size - 1) * size
    values = [
        bundle(shared.load(first_own + (entry * pitch + j)) for j in range(size))
        for entry in range(entries)
    ]
    return Weights(convolution, values)

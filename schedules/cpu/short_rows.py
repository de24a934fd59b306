"""The forward pass over short channel-first rows, on a CPU.

A row here is one channel's tokens. One of a few vectors cannot repay converting its own weights,
nor fill a pipeline by itself.

    threads share the channels
    for each channel tile:
        convert its weights, many channels at a time
        for each segment:
            for each four channels:
                for each vector of tokens:
                    convolve that vector of all four rows together
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...tracing.statements import branches, loop
from ...tracing.tensors import Tensor
from ...tracing.values import Int, Value, bundle, ceil_div, constant, minimum, select
from ..convolution import Elements
from ..forward import Forward
from .filters import Filter, scratch_vectors
from .isa import cpu
from .scratch import Scratch
from .segments import Segment, Segments
from .stages import share
from .tiling import ChannelTile, Settings, Tiling
from .vectors import load_some, store_some
from .windows import SlidingWindow, new_window

_ROWS = 4
_TILE_CHANNELS = 512


def worker(forward: Forward, segments: Segments, part: Value, parts: Value) -> None:
    """Every tensor must be dense along its tokens."""
    convolution, lanes = forward.convolution, cpu().lanes
    # The weights are held as for channel-last vectors, and each row takes one lane of them.
    settings = Settings(lanes=lanes, rows=1, strip=_TILE_CHANNELS)
    by_channels = Tiling(convolution, settings, True, scratch_vectors(forward.spec))
    by_tokens = Tiling(convolution, Settings(lanes=lanes, rows=1), False, scratch_vectors=1)
    filter_ = Filter(Scratch(by_channels, part))
    windows = [new_window(Scratch(by_tokens, part)) for _ in range(_ROWS)]
    for tile in by_channels.channel_tiles(*share(forward.program.field("D"), part, parts, lanes)):
        filter_.load(tile)
        for number in loop(segments.count):
            segment = segments[number]
            for vector in tile.numbers():
                first = (tile.first + vector * lanes).let("d")
                count = minimum(tile.count - vector * lanes, lanes).let()
                for row_group in loop(ceil_div(count, _ROWS)):
                    # The last channel stands in for those that are missing.
                    own_lanes = [
                        minimum(row_group * _ROWS + i, count - 1).let() for i in range(_ROWS)
                    ]
                    channels = [(first + lane).let("d") for lane in own_lanes]

                    def held(entry: Int) -> Value:
                        start = filter_.table.offset(vector, entry)
                        return bundle(filter_.table.memory.load(start + lane) for lane in own_lanes)

                    for window, channel in zip(windows, channels, strict=True):
                        segments.start_window(window, ChannelTile(channel, 1, 1), segment)
                    for i in loop(ceil_div(segment.end - segment.start, lanes)):
                        t = (segment.start + i * lanes).let()
                        # One branch for all rows, in place of one in each load and store.
                        for is_full in branches(t + lanes <= segment.end):
                            tokens = constant(lanes) if is_full else (segment.end - t).let()
                            _convolve(filter_, held, windows, channels, segment, t, tokens)


def _convolve(
    filter_: Filter,
    held: Callable[[Int], Value],
    windows: Sequence[SlidingWindow],
    channels: Sequence[Value],
    segment: Segment,
    t: Value,
    count: Value,
) -> None:
    """One vector of each channel's row: `count` tokens from `t` on. `held` gives an entry of the
    filter's table, as one scalar for each row."""
    convolution, lanes = filter_.convolution, cpu().lanes
    unit_stride = constant(1)
    # Each row has a window of its own, for one vector of channels.
    only_vector = 0

    def offset(tensor: Tensor, channel: Value) -> Value:
        return tensor.locate(segment.row, channel, 0) + t

    def load(tensor: Tensor) -> Value:
        offsets = (offset(tensor, channel) for channel in channels)
        return bundle(load_some(tensor, at, unit_stride, count, lanes) for at in offsets)

    loaded = {tensor.name: load(tensor) for tensor in convolution.per_token}

    def operand(tensor: Tensor) -> Value:
        if tensor.name in filter_.entries:
            return held(filter_.entries[tensor.name])
        return loaded[tensor.name] if tensor.name in loaded else load(tensor)

    # The channel only tells which part of a split these are in, and here there is no split.
    elements = Elements(operand, channels[0])
    u = convolution.input(elements)
    recent = [window.push(only_vector, row) for window, row in zip(windows, u, strict=True)]
    z = convolution.preactivation(
        filter_.tiling.taps,
        bias=held(filter_.bias_entry).like(u),
        weight=lambda tap: held(tap.index),
        sample=lambda tap: bundle(each.seen_by(tap) for each in recent),
        token_tap=None,
    )
    for each in recent:
        each.slide()
    for output, values in convolution.results(z, elements):
        for channel, value in zip(channels, values, strict=True):
            value = select(segment.is_not_padding, value, 0.0)
            store_some(output, offset(output, channel), unit_stride, count, value)

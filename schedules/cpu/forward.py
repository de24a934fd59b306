"""The forward pass on a CPU.

    threads share the tokens, or else the channels
    for each channel tile:
        convert its weights
        for each segment of the thread's tokens:
            fill the window with the samples before it
            for each register tile:
                load x, push u into the window, sum the taps, finish, store
    then, if they are wanted, write the final states

Special cases:
    an id that returns within the history, or heads that cut a vector      the generic schedule
    short channel-first rows                                               `short_rows.py`
"""

from __future__ import annotations

from functools import partial

from ...core.spec import LAST, Spec
from ...core.targets import Target
from ...tracing.statements import Variable, branches, loop, otherwise, until, when, while_
from ...tracing.values import Condition, Value, maximum, minimum, select
from ..forward import Forward
from ..space import Knobs, Space
from . import short_rows, tiling
from .filters import Filter, scratch_vectors
from .groups import Vector
from .isa import cpu
from .register_tiles import TokenLoop
from .scratch import Scratch, run_workers
from .segments import Segments
from .stages import run_stage, share, share_if
from .tiling import TOKEN_MULTIPLE, Settings, Tiling

# A thread reloads the history before its tokens, so it must get at least so many histories.
_HISTORIES_PER_THREAD = 4
# Channel-first, threads share the channels if each gets so many of the smallest shares.
_CHANNEL_SHARES_PER_THREAD = 4


def space(spec: Spec, target: Target) -> Space:
    found = tiling.space(spec, target)
    is_simple = not (spec.formula.mixes_channels or spec.lookahead)
    if spec.layout != LAST and tiling.window_fits_in_registers(spec, target) and is_simple:
        found["short"] = (128, 64, 256, 512)
    return found


def schedule(forward: Forward, knobs: Knobs) -> None:
    program, spec, settings = forward.program, forward.spec, Settings(**knobs)
    tiles = Tiling(forward.convolution, settings, spec.layout == LAST, scratch_vectors(spec))
    segments = Segments(forward.batch)
    rows, channels, length = forward.batch.tokens()
    threads = rows * channels * length // settings.grain
    with when(segments.list_if_no_id_returns() & tiles.heads_fit):
        is_short: Condition = False
        if settings.short:
            is_short = (length <= settings.short) & tiles.is_dense(forward.per_token)
        for has_short_rows in branches(is_short):
            if has_short_rows:
                worker = partial(short_rows.worker, forward, segments)
                program.parallel("short_rows", threads, worker)
            else:
                run_workers(tiles, "forward", threads, partial(_worker, forward, segments))
        if forward.convolution.input_has_sums:
            with when(forward.final.given):
                work = segments.count * channels * spec.history // settings.grain
                run_workers(tiles, "final_states", work, partial(_final_states, forward, segments))
        else:
            run_stage(program, forward.final_states, cpu().lanes if tiles.channel_last else 1)
    with otherwise():
        forward.decline()


def _worker(
    forward: Forward, segments: Segments, scratch: Scratch, part: Value, parts: Value
) -> None:
    tiles, spec, x = scratch.tiling, forward.spec, forward.convolution.x
    rows, channels, length = forward.batch.tokens()
    # Share the axis that is further apart in memory, if it is long enough.
    fewest_tokens = max(TOKEN_MULTIPLE, _HISTORIES_PER_THREAD * spec.history)
    shares_tokens = rows * length >= parts * fewest_tokens
    if not tiles.channel_last:
        shares_tokens &= channels < _CHANNEL_SHARES_PER_THREAD * parts * tiles.thread_channels
    shares_tokens = shares_tokens.let()
    first_token, last_token = share_if(shares_tokens, rows * length, part, parts, TOKEN_MULTIPLE)
    own_channels = share_if(~shares_tokens, channels, part, parts, tiles.thread_channels)
    filter_ = Filter(scratch)
    # Channel-first rows are finished one by one, unless they are interleaved by channel.
    row_by_row = False if tiles.channel_last else x.stride_along("B") > x.stride_along("D")
    next_segment = Variable(0)
    with until(next_segment, segments.count) as first_segment:
        _advance(segments, next_segment, row_by_row)
        stop_segment = next_segment.get()
        for tile in tiles.channel_tiles(*own_channels):
            filter_.load(tile)
            for number in loop(first_segment, stop_segment):
                segment = segments[number]
                begin = maximum(segment.start, first_token - segment.row * length).let("begin")
                stop = minimum(segment.end, last_token - segment.row * length).let("stop")
                with when(begin < stop):
                    segments.fill_window(filter_, tile, segment, begin + spec.lookahead)
                    # The window runs `lookahead` tokens ahead of the outputs, so the unguarded main
                    # loop ends that far before the segment does.
                    TokenLoop(
                        scratch,
                        tile,
                        segment.span(begin, stop),
                        first=begin,
                        last=stop,
                        main_from=begin,
                        main_until=minimum(stop, segment.end - spec.lookahead),
                        tensors=forward.per_token,
                        step=filter_.convolve,
                    ).run()


def _advance(segments: Segments, position: Variable, one_row: Condition) -> None:
    """Move `position` past the segments of `one_row`, or else past all segments."""
    row = segments[position.get()].row

    def is_in_row() -> Value:
        own_row = segments[minimum(position.get(), segments.count - 1)].row
        return (position.get() < segments.count) & own_row.eq(row)

    position.set(select(one_row, position.get(), segments.count))
    with while_(is_in_row):
        position.add(1)


def _final_states(
    forward: Forward, segments: Segments, scratch: Scratch, part: Value, parts: Value
) -> None:
    """Store each sequence's last `history` samples of u, where u has sums over channels.

    The plain loop of `run_stage` would add those up again for every vector.
    """
    tiles, filter_ = scratch.tiling, Filter(scratch)
    own_channels = share(forward.program.field("D"), part, parts, tiles.thread_channels)
    for tile in tiles.channel_tiles(*own_channels):
        filter_.load(tile)
        for number in loop(segments.count):
            segment = segments[number]

            def store(vector: Vector, j: Value, u: Value) -> None:
                u = select(segment.is_not_padding, u, 0.0)
                vector.channels.store(forward.final, segment.final, j, u)

            with when(segment.final >= 0):
                segments.each_column(filter_, tile, segment, segment.end, store)

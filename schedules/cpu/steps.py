"""`update` and `serving` on a CPU.

    for each channel tile:
        convert its weights
        for each request:
            fill the window from its state
            write its new states
            for each register tile of its tokens: convolve, as the forward pass does

A short request goes whole to one thread, because threads that share its rows also prefetch each
other's cache lines. A long one would unbalance them, so they share its channels.

Special cases:
    one token, whose state moves by one column      `decode.py`, for the vectors that are full
    drafts, or heads that cut a vector              the generic schedule
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...core.spec import Spec
from ...core.targets import Target
from ...tracing.statements import branches, loop, otherwise, when
from ...tracing.tensors import Channels
from ...tracing.values import Value, select
from ..convolution import AtToken
from ..serving import Serving
from ..space import Knobs, Space
from ..steps import Request, Step
from . import tiling
from .decode import decode
from .filters import Filter, scratch_vectors
from .groups import each_vector
from .register_tiles import Edge, RegisterTile, Span, TokenLoop
from .scratch import Scratch, run_workers
from .stages import share, share_if
from .tiling import ChannelTile, Settings, Tiling

# These only matter for long inputs, which are not `update`'s job.
_FOR_LONG_INPUTS = ("rows", "prefetch", "prefetch_level", "prefetch_output", "stream", "convert")
# A request is short if so many of its length fit in one thread's share of the tokens.
_SHORT_PER_THREAD = 4


def space(spec: Spec, target: Target) -> Space:
    found = tiling.space(spec, target)
    if spec.op == "update":
        found |= {name: found[name][:1] for name in _FOR_LONG_INPUTS if name in found}
    if tiling.window_fits_in_registers(spec, target):
        found["prefetch_state"] = (0, 4, 16)
    return found


def schedule(step: Step, knobs: Knobs) -> None:
    field, settings = step.program.field, Settings(**knobs)
    tiles = Tiling(step.convolution, settings, True, scratch_vectors(step.spec))
    threads = field("B") * field("D") * field("L") // settings.grain
    lacks_drafts = ~step.drafts.given if isinstance(step, Serving) else True
    for suits in branches(tiles.heads_fit & lacks_drafts):
        if suits:
            run_workers(tiles, "step", threads, partial(_worker, step))
        else:
            step.decline()


def _worker(step: Step, scratch: Scratch, part: Value, parts: Value) -> None:
    field, tiles, filter_ = step.program.field, scratch.tiling, Filter(scratch)
    tokens = (field("B") * field("L")).let()
    # A short request belongs to the thread that has its first token. An empty one may start just
    # after the last token, hence the 1.
    first_token, last_token = share(tokens + 1, part, parts)
    # First the long requests, on this thread's channels. Then its own short ones, on all channels.
    for turn in loop(select(parts > 1, 2, 1)):
        takes_short = turn.eq(1).let()
        own_channels = share_if(~takes_short, field("D"), part, parts, tiles.thread_channels)
        for tile in tiles.channel_tiles(*own_channels):
            filter_.load(tile)
            for number in loop(step.count):
                request = step.request(number)
                is_short = request.length * parts * _SHORT_PER_THREAD <= tokens
                # Threads cannot share the channels of a sum.
                is_short |= tiles.sums_whole_rows
                is_short &= parts > 1
                first = request.row * field("L") + request.start
                is_own = is_short & (first >= first_token) & (first < last_token)
                with when((takes_short & is_own) | (~takes_short & ~is_short)):
                    with when(request.live):
                        _serve(step, filter_, tile, request)
                    with otherwise():
                        for t in loop(request.start, request.start + request.length):
                            for vector in tile.numbers():
                                step.skip(request.row, tile.channels(vector), t)


def _serve(step: Step, filter_: Filter, tile: ChannelTile, request: Request) -> None:
    """One live request, on one channel tile."""
    start, end = request.start, request.start + request.length
    decoded = decode(step, filter_, tile, request)

    def each_other_vector(body: Callable[[Channels, AtToken], None]) -> None:
        each_vector(filter_.scratch, tile, lambda v: body(v.channels, filter_.at_token(v)), decoded)

    def convolve(tokens: RegisterTile) -> None:
        # The first `leading_zeros` outputs are masked, which only guarded tiles do.
        is_past_zeros = tokens.t >= start + request.leading_zeros
        filter_.convolve(tokens, unmasked=is_past_zeros if isinstance(tokens, Edge) else True)

    with when(tile.count > decoded * tile.lanes):
        with filter_.window.filling(tile) as put:
            for vector in tile.numbers(decoded):
                channels = tile.channels(vector)
                for j in loop(step.history):
                    put(vector, j, step.remembered(request, channels, j - step.history))
        # Before the outputs, which may overwrite x.
        step.write_states(request, each_other_vector)
        TokenLoop(
            filter_.scratch,
            tile,
            Span(request.row, start, end, start, end),
            first=start,
            last=end,
            main_from=start + request.leading_zeros,
            main_until=end,
            tensors=step.per_token,
            step=convolve,
            first_vector=decoded,
        ).run()

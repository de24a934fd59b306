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
from ...tracing.values import Int, Value, all_of, select
from ..convolution import AtToken
from ..serving import Serving
from ..space import Knobs, Space
from ..steps import Request, Step
from . import tiling
from .decode import decode
from .filters import Filter, scratch_vectors
from .groups import each_vector
from .register_tiles import (
    Edge,
    RegisterTile,
    Span,
    TokenLoop,
    fence_streaming_stores,
)
from .scratch import Scratch, run_workers
from .stages import share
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
    field, settings = step.program.field, Settings.of(knobs)
    tiles = Tiling(step.convolution, settings, True, scratch_vectors(step.spec))
    threads = field("B") * field("D") * field("L") // settings.grain
    has_drafts = isinstance(step, Serving) and step.drafts.given
    conditions = [c for c in (tiles.heads_fit, has_drafts is False or ~has_drafts) if c is not True]
    for suits in branches(not conditions or all_of(conditions)):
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
        own_channels = share(
            field("D"),
            select(takes_short, 0, part),
            select(takes_short, 1, parts),
            tiles.thread_channels,
        )
        for tile in tiles.channel_tiles(*own_channels):
            filter_.load(tile)
            for number in loop(step.count):
                request = step.request(number)
                # Threads cannot share the channels of a sum.
                is_short = (
                    request.length * parts * _SHORT_PER_THREAD <= tokens
                ) | tiles.sums_whole_rows
                is_short &= parts > 1
                first = request.row * field("L") + request.start
                is_own = is_short & (first >= first_token) & (first < last_token)
                with when((takes_short & is_own) | (~takes_short & ~is_short)):
                    server = _Server(step, scratch, filter_, tile, request)
                    with when(request.live):
                        server.serve()
                    with otherwise():
                        server.skip()
    fence_streaming_stores(tiles)


class _Server:
    """One request, on one channel tile."""

    def __init__(
        self, step: Step, scratch: Scratch, filter_: Filter, tile: ChannelTile, request: Request
    ) -> None:
        self.step = step
        self.scratch = scratch
        self.filter = filter_
        self.tile = tile
        self.request = request
        end = request.start + request.length
        self.span = Span(request.row, request.start, end, request.start, end)

    def _each_vector(self, first: Int, body: Callable[[Channels, AtToken], None]) -> None:
        each_vector(
            self.scratch, self.tile, lambda v: body(v.channels, self.filter.at_token(v)), first
        )

    def _convolve(self, tile: RegisterTile) -> None:
        is_past_zeros = tile.t >= self.request.start + self.request.leading_zeros
        self.filter.convolve(tile, unmasked=is_past_zeros if isinstance(tile, Edge) else True)

    def serve(self) -> None:
        step, request, tile, span = self.step, self.request, self.tile, self.span
        decoded_vectors = decode(step, self.scratch, self.filter, tile, request)
        with when(tile.count > decoded_vectors * tile.lanes):
            with self.filter.window.filling(tile) as put:
                for vector in tile.numbers(decoded_vectors):
                    channels = tile.channels(vector)
                    for j in loop(step.history):
                        put(vector, j, step.remembered(request, channels, j - step.history))
            # Before the outputs, which may overwrite x.
            step.write_states(request, partial(self._each_vector, decoded_vectors))
            # The first `leading_zeros` outputs are masked, which only guarded tiles do.
            TokenLoop(
                span,
                first=span.begin,
                last=span.stop,
                main_from=span.begin + request.leading_zeros,
                main_until=span.stop,
                tensors=step.per_token,
                step=self._convolve,
            ).run(self.scratch, tile, first_vector=decoded_vectors)

    def skip(self) -> None:
        for t in loop(self.span.begin, self.span.stop):
            for vector in self.tile.numbers():
                self.step.skip(self.request.row, self.tile.channels(vector), t)

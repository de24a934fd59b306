"""The backward pass on a CPU: one loop over x and dout gives every gradient.

    threads share the pairs of a chunk of tokens and some channels
    for each channel tile:
        for each segment in the chunk:
            for each register tile:
                push u into one window, compute z and g, and add to the weight's sums
                push g into another, which gives du for the tokens a history earlier
                store the gradients of x and of the operands there
        leave the chunk's sums
    add up the chunks' sums, in order

The sizes alone decide the chunks, so the results are the same on any number of threads.

Special cases:
    an id that returns within the history, or heads that cut a vector      the generic schedule
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...core.spec import LAST
from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Variable, loop, otherwise, when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Int, Value, ceil_div, clamp, constant, maximum, minimum, select
from ..backward import Backward
from ..convolution import Tap, TapLoop
from ..space import Knobs
from . import tiling
from .filters import Filter, scratch_vectors
from .isa import cpu
from .register_tiles import Edge, RegisterTile, TokenLoop
from .scratch import Scratch, VectorTable, run_workers
from .segments import Segment, Segments
from .stages import run_stage, share
from .tiling import TOKEN_MULTIPLE, ChannelTile, Settings, Tiling
from .vectors import add_lanes
from .windows import Recent, new_window

# Vectors summed in float32 before the sum moves to float64; it bounds the rounding error.
_CARRY_AFTER = 64
# The chunks give about this many threads a task each, if none gets shorter than so many histories.
_TASKS = 128
_SHORTEST_CHUNK = 24
# For that bound, a history counts as at least so many vectors.
_SHORTEST_HISTORY = 3
# Channel-last, threads had better share long rows than each take a narrow part of all of them.
_LONG_CHUNK = 1024
# A guess at the work of adding up one sum, in multiply-adds. It decides when threads pay.
_ADDING_COST = 8

space = tiling.space


def schedule(backward: Backward, knobs: Knobs) -> None:
    program, spec, settings = backward.program, backward.spec, Settings(**knobs)
    # There is a window of u and one of g, and one of z if an operand's gradient needs it.
    windows = 3 if backward.operands_need_z else 2
    # Scratch vectors for each vector of channels, with about two for each sum over the tokens.
    # It is an estimate, which only bounds a tile's width.
    scratch_per_vector = windows * scratch_vectors(spec) + 2 * (backward.sum_count - 1)
    tiles = Tiling(backward.convolution, settings, spec.layout == LAST, scratch_per_vector)
    segments = Segments(backward.batch)
    rows, channels, length = backward.batch.tokens()
    with when(segments.list_if_no_id_returns() & tiles.heads_fit):
        chunks = _chunk_count(tiles, rows * length, channels)
        program.share("chunks", chunks)
        # Each of a chunk's sums has room for whole vectors of channels.
        pitch = constant(tiles.vectors_in(channels) * tiles.channels_per_vector).let()
        program.share("partials_pitch", pitch)
        partial_count = select(chunks > 1, chunks * backward.sum_count * pitch, 0)
        # One spare vector lets `_adding_chunks` load whole vectors up to the end.
        program.scratch("partials", "float64", partial_count + cpu().lanes)
        threads = rows * channels * length // settings.grain
        run_workers(tiles, "backward", threads, functools.partial(_worker, backward, segments))
        run_stage(program, _adding_chunks(backward), cpu().lanes)
    with otherwise():
        backward.decline()


def _chunk_count(tiles: Tiling, tokens: Value, channels: Value) -> Value:
    channel_parts = maximum(ceil_div(channels, tiles.thread_channels), 1)
    # Each chunk has guarded edges, so short ones are made only for half as many tasks.
    fewest, most = (ceil_div(tasks, channel_parts) for tasks in (_TASKS // 2, _TASKS))
    wanted = clamp(tokens // _LONG_CHUNK, fewest, most)
    if tiles.channel_last:
        wanted = maximum(wanted, minimum(tokens // _LONG_CHUNK, _TASKS // 2))
    history = max(tiles.window, _SHORTEST_HISTORY) * tiles.tokens_per_vector
    return clamp(tokens // (_SHORTEST_CHUNK * history), 1, wanted).let()


def _partial(backward: Backward, chunk: Value, number: Value, channel: Value) -> Value:
    """Where a chunk leaves one of a channel's sums."""
    pitch = backward.program.field("partials_pitch")
    return (chunk * backward.sum_count + number) * pitch + channel


def _adding_chunks(backward: Backward) -> Stage:
    program, field = backward.program, backward.program.field

    def add_up(number: Value, channels: Channels, _: Value) -> None:
        partials = program.memory("partials", "float64")
        lanes = channels.zero().lanes
        total = Variable(constant(0.0, "float64").spread(lanes))
        for chunk in loop(field("chunks")):
            # A last vector reads on into the next sum, or the spare end, and stores none of it.
            total.add(partials.load(_partial(backward, chunk, number, channels.first), lanes))
        backward.store_sum(channels, number, total.get())

    return Stage(
        "add_chunks",
        extents=lambda: (backward.sum_count, field("D"), 1),
        body=add_up,
        wanted=lambda: field("chunks") > 1,
        cost=_ADDING_COST,
    )


def _worker(
    backward: Backward, segments: Segments, scratch: Scratch, part: Value, parts: Value
) -> None:
    tiles, gradients = scratch.tiling, _Gradients(backward, segments, scratch)
    rows, channels, length = backward.batch.tokens()
    chunks, step = backward.program.field("chunks"), tiles.thread_channels
    # Tasks are numbered by chunk, and within it by channels.
    per_chunk = maximum(ceil_div(channels, step), 1).let()
    first_task, last_task = share(chunks * per_chunk, part, parts)
    for chunk in loop(first_task // per_chunk, ceil_div(last_task, per_chunk)):
        begin = clamp((first_task - chunk * per_chunk) * step, 0, channels).let()
        end = clamp((last_task - chunk * per_chunk) * step, 0, channels).let()
        first_token, last_token = share(rows * length, chunk, chunks, TOKEN_MULTIPLE)
        # An empty sequence after the last token still has states.
        last_token = select(chunk.eq(chunks - 1), last_token + 1, last_token).let()
        for tile in tiles.channel_tiles(begin, end):
            gradients.compute(tile, first_token, last_token)
            gradients.leave_sums(tile, chunk)


class _Gradients:
    def __init__(self, backward: Backward, segments: Segments, scratch: Scratch) -> None:
        self.backward = backward
        self.segments = segments
        self.scratch = scratch
        self.tiles = tiles = scratch.tiling
        self.spec = backward.spec
        self.filter = Filter(scratch)
        self.g_window = new_window(scratch)
        self.z_window = new_window(scratch) if backward.operands_need_z else None
        # du is known for the tokens this far behind those that are loaded.
        self.lag = self.g_window.tokens - self.spec.lookahead
        self.sums = VectorTable(scratch, arithmetic().dtype, backward.sum_count, tiles.lanes)
        self.totals = VectorTable(scratch, "float64", backward.sum_count, tiles.lanes)

    def compute(self, tile: ChannelTile, first_token: Value, last_token: Value) -> None:
        """The tile's gradients for a range of tokens, which are counted through all rows."""
        length = self.backward.program.field("L")
        vectors_since_carry = Variable(0)

        def progress(vectors: Value) -> None:
            vectors_since_carry.add(vectors)
            with when(vectors_since_carry.get() >= _CARRY_AFTER):
                vectors_since_carry.set(0)
                self._carry(tile)

        self.filter.load(tile)
        for vector in tile.numbers():
            self.sums.clear(vector)
            self.totals.clear(vector)
        for number in loop(self.segments.count):
            segment = self.segments[number]
            first_in_row = (first_token - segment.row * length).let()
            last_in_row = (last_token - segment.row * length).let()
            begin = maximum(segment.start, first_in_row).let("begin")
            stop = minimum(segment.end, last_in_row).let("stop")
            starts_here = (segment.start >= first_in_row) & (segment.start < last_in_row)
            # An empty segment still passes dfinal_states on to dinitial_states.
            with when((begin < stop) | starts_here):
                self._span(tile, segment, begin, stop, progress)
        self._carry(tile)

    def _span(
        self,
        tile: ChannelTile,
        segment: Segment,
        begin: Value,
        stop: Value,
        progress: Callable[[Value], None],
    ) -> None:
        """The gradients for the segment's tokens from `begin` to `stop`.

        du at a token needs g of all the tokens that see it. So the loop starts `lookahead`
        tokens early, for taps that look ahead, and runs `lag` tokens late. It needs no guards
        once the g window is full, for as long as all that it loads is in the segment.
        """
        backward, lookahead = self.backward, self.spec.lookahead
        self.segments.fill_window(self.filter, tile, segment, begin)
        for vector in tile.numbers():
            self.g_window.clear(vector)
            if self.z_window:
                self.z_window.clear(vector)
        TokenLoop(
            self.scratch,
            tile,
            segment.span(begin, stop),
            first=begin - lookahead,
            last=stop + self.lag,
            main_from=begin + self.g_window.tokens,
            main_until=minimum(stop, segment.end - lookahead),
            tensors=[*backward.convolution.per_token, *backward.douts, *backward.token_gradients],
            step=lambda register_tile: self._step(register_tile, segment),
            progress=progress,
        ).run()

    def _carry(self, tile: ChannelTile) -> None:
        """Move the float32 sums into the float64 totals."""
        count = self.backward.sum_count
        for vector in tile.numbers():
            for number in loop(count) if self.tiles.settings.window_is_in_memory else range(count):
                more = self.sums.get(vector, number).cast("float64")
                self.totals.set(vector, number, self.totals.get(vector, number) + more)
            self.sums.clear(vector)

    def leave_sums(self, tile: ChannelTile, chunk: Value) -> None:
        """In the gradients if this is the only chunk, and else in the scratch `partials`."""
        backward, program = self.backward, self.backward.program
        partials = program.memory("partials", "float64")
        for vector in tile.numbers():
            channels = tile.channels(vector)
            for number in loop(backward.sum_count):
                total = self.totals.get(vector, number)
                total = total if self.tiles.channel_last else add_lanes(total)
                with when(program.field("chunks").eq(1)):
                    backward.store_sum(channels, number, total)
                with otherwise():
                    offset = _partial(backward, chunk, number, channels.first)
                    partials.store(offset, cpu().to_memory_order(total))

    def _step(self, tile: RegisterTile, segment: Segment) -> None:
        """Add this tile's terms to the sums, and store the gradients `lag` tokens earlier."""
        backward, filter_, vector = self.backward, self.filter, tile.vector
        inputs = [*backward.convolution.per_token, *backward.douts]
        elements = filter_.elements(vector, tile.load, inputs)
        recent_u = filter_.push(tile, elements)

        def preactivation() -> Value:
            return filter_.preactivation(vector, recent_u.seen_by, filter_.token_taps(tile))

        # A kernel with no formula needs z only inside the branch for SiLU.
        z = preactivation() if self.z_window else None
        g = tile.in_sequence(backward.g(preactivation if z is None else z, elements))
        # Broadcast g to the shape of a tile of samples. Any tap would give that shape.
        g = g.like(recent_u.seen_by(Tap(self.spec, 0, self.spec.width - 1)))
        self._add_to_filter(tile, tile.in_span(g), recent_u)
        recent_u.slide()
        recent_g = self.g_window.push(vector.number, g)
        viewer_taps = filter_.token_taps(tile, -self.lag, of_viewers=True)
        du = backward.du(self.tiles.taps, g, filter_.weights(vector), recent_g.viewers, viewer_taps)
        recent_g.slide()
        if self.z_window and z is not None:
            # The tap with no delay picks z of the lagging tokens themselves.
            own_tap = Tap(self.spec, 0, self.spec.width - 1 - self.spec.formula.ahead)
            recent_z = self.z_window.push(vector.number, z)
            z = recent_z.viewers(own_tap)
            recent_z.slide()
        behind = tile.shifted(-self.lag)
        # Only a guarded tile, at an end of the span, can overlap a state.
        if isinstance(behind, Edge):
            du = self._through_states(behind, segment, du)
        self._store(behind, du, z)

    def _add_to_filter(self, tile: RegisterTile, g: Value, inputs: Recent) -> None:
        """Add to the sums for the weight, the bias and the per-token taps."""
        backward = self.backward
        for tap in self.tiles.taps:
            u = tile.in_span(inputs.seen_by(tap))
            self._add(tile, tap.index, backward.add_to_weight, g, u)
            if backward.dtaps and not self.tiles.settings.window_is_in_memory:
                self._add_to_token_tap(tile, tap, g * u)
        # With the window in memory the loop above is a run-time one. A sum over a head cannot be
        # inside that, so these taps are unrolled.
        if backward.dtaps and self.tiles.settings.window_is_in_memory:
            for tap in TapLoop.unrolled(self.spec):
                self._add_to_token_tap(tile, tap, g * tile.in_span(inputs.seen_by(tap)))
        self._add(tile, self.spec.width, backward.add_to_bias, g)

    def _add_to_token_tap(self, tile: RegisterTile, tap: Tap, products: Value) -> None:
        convolution, dtaps = self.backward.convolution, self.backward.dtaps
        assert dtaps

        def store(channel: Value, sums: Value) -> None:
            tile.store(dtaps, sums, convolution.tap_offset(dtaps, channel, tap))

        tile.vector.sum_into(products, lambda: convolution.head_size, store)

    def _store(self, tile: RegisterTile, du: Value, z: Value | None) -> None:
        """The gradients of x and of the operands, or their terms."""
        backward = self.backward
        found = backward.operand_gradients(du, z, self.filter.elements(tile.vector, tile.load))
        for tensor in backward.token_gradients:
            tile.store(tensor, found[tensor.name])
        for number, tensor in enumerate(backward.channel_gradients[1:], self.spec.width + 1):
            add = functools.partial(backward.add_to_operand, tensor)
            self._add(tile, number, add, tile.in_span(found[tensor.name]))
        for tensor in backward.position_gradients:
            tile.vector.sum_into(
                found[tensor.name],
                lambda: self.tiles.largest_group,
                lambda _, sums: tile.store(tensor, sums),
            )

    def _add(
        self, tile: RegisterTile, number: Int, add: Callable[..., Value], *factors: Value
    ) -> None:
        """Add each row's term to the sum `number`."""
        total = self.sums.get(tile.vector.number, number)
        for row in zip(*factors, strict=True):
            total = add(total, *row)
        self.sums.set(tile.vector.number, number, total)

    def _through_states(self, tile: Edge, segment: Segment, du: Value) -> Value:
        """Add dfinal_states to du, and store the part of du that is dinitial_states."""
        backward, channels, history = self.backward, tile.vector.channels, self.spec.history
        start, end = segment.start, segment.end

        def add_dfinal(t: Value, du: Value) -> Value:
            return du + channels.load(backward.dfinal, segment.final, t - end + history)

        def store_dinitial(t: Value, du: Value) -> Value:
            value = select(tile.span.live, du, 0.0)
            channels.store(backward.dinitial, segment.initial, t - start + history, value)
            return du

        has_final = backward.dfinal.given & (segment.final >= 0)
        du = tile.map_between(du, select(has_final, end - history, end), end, add_dfinal)
        has_initial = backward.dinitial.given & (segment.initial >= 0) & tile.span.begin.eq(start)
        tile.map_between(du, select(has_initial, start - history, start), start, store_dinitial)
        return du

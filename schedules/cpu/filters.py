"""A channel tile's filter: its weights, converted and laid out for its vectors, and its window."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...core.spec import Spec
from ...tracing.arithmetic import arithmetic
from ...tracing.reader import Known, Load
from ...tracing.tensors import Tensor
from ...tracing.values import Int, Value
from ..convolution import AtToken, ByTap, Elements, Tap
from .groups import Vector
from .register_tiles import RegisterTile
from .scratch import Scratch, VectorTable
from .tiling import ChannelTile
from .windows import MOST_ROOM, Recent, new_window


def scratch_vectors(spec: Spec) -> int:
    """At most how many vectors the weights and one window take, for each vector of channels."""
    # The taps, the bias, the operands, the window, and its room to append.
    room = min(spec.history, MOST_ROOM)
    return spec.width + 1 + len(spec.formula.operands) + spec.history + room


class Filter:
    """Its table has, for each vector, the taps, then the bias, then the operands `name[d]`."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.tiling = tiling = scratch.tiling
        self.convolution = tiling.convolution
        self.width = self.bias_entry = tiling.spec.width
        operands = enumerate(self.convolution.per_channel, self.bias_entry + 1)
        self.entries = {tensor.name: entry for entry, tensor in operands}
        count = self.width + 1 + len(self.entries)
        self.table = VectorTable(scratch, arithmetic().dtype, count, tiling.channels_per_vector)
        self.window = new_window(scratch)

    def load(self, tile: ChannelTile) -> None:
        convolution, tiling = self.convolution, self.tiling
        for vector in tile.numbers():
            channels = tile.channels(vector)
            put = functools.partial(self.table.set, vector)
            if tiling.channel_last or tiling.settings.window_is_in_memory:
                channels.load_columns(convolution.weight, 0, self.width, put)
            else:
                # Constant indices keep the table in registers.
                for k in range(self.width):
                    put(k, channels.load(convolution.weight, 0, k))
            put(self.bias_entry, convolution.bias_of(channels))
            for tensor in convolution.per_channel:
                put(self.entries[tensor.name], channels.load(tensor, 0, 0))

    def weights(self, vector: Vector) -> ByTap:
        return lambda tap: self.table.get(vector.number, tap.index)

    def elements(self, vector: Vector, load: Load, early: Sequence[Tensor] = ()) -> Elements:
        """Operands `name[d]` come from the table. The `early` tensors are loaded here, once."""
        loaded = {tensor.name: load(tensor) for tensor in early}

        def operand(tensor: Tensor) -> Value:
            if tensor.name in self.entries:
                return self.table.get(vector.number, self.entries[tensor.name])
            return loaded[tensor.name] if tensor.name in loaded else load(tensor)

        return Elements(operand, vector.channels.first, vector.group_sum, vector.among)

    def at_token(self, vector: Vector) -> AtToken:
        """For single tokens, outside the loop over register tiles."""
        return lambda row, token: self.elements(vector, vector.channels.at(row, token))

    def token_taps(self, tile: RegisterTile, shift: Int = 0, of_viewers: bool = False) -> ByTap:
        """Gives, for each tap, the weights that vary by token.

        They are those of the tokens `shift` after the tile's. With `of_viewers`, they are those
        of the tokens `tap.delay` later still, which see the former through that tap.
        """
        convolution = self.convolution

        def load(tap: Tap, channel: Value) -> Value:
            taps = convolution.token_taps
            assert taps
            there = tile.shifted(shift + tap.delay if of_viewers else shift)
            return there.load(taps, convolution.tap_offset(taps, channel, tap))

        def of(tap: Tap) -> Value:
            if tap.is_unrolled:
                # One load then serves all the vectors of a head, before the loop over them.
                return tile.vector.once_for_group(functools.partial(load, tap))
            return load(tap, tile.vector.channels.first)

        return of

    def push(self, tile: RegisterTile, at: Elements) -> Recent:
        """Append u, as far ahead of the tile as the last tap looks. `at` is the tile's own."""
        vector, lookahead = tile.vector, self.tiling.spec.lookahead
        if not lookahead:
            return self.window.push(vector.number, self.convolution.input(at))
        ahead = tile.shifted(lookahead)
        u = self.convolution.input(self.elements(vector, ahead.load))
        return self.window.push(vector.number, ahead.in_sequence(u))

    def preactivation(self, vector: Vector, samples: ByTap, token_taps: ByTap) -> Value:
        taps = self.tiling.taps
        like = samples(Tap(self.tiling.spec, 0, self.width - 1))
        bias = self.table.get(vector.number, self.bias_entry).like(like)
        return self.convolution.preactivation(taps, bias, self.weights(vector), samples, token_taps)

    def convolve(self, tile: RegisterTile, **known: Known) -> None:
        """Compute and store the outputs of the next tokens."""
        at = self.elements(tile.vector, tile.load, self.convolution.per_token)
        recent = self.push(tile, at)
        z = self.preactivation(tile.vector, recent.seen_by, self.token_taps(tile))
        recent.slide()
        for output, value in self.convolution.results(z, at, **known):
            tile.store(output, value)

"""The usual decode step on a CPU: one token, whose state moves by one column.

for each full vector of the channel tile:
    load the token and the state's columns
    store the columns one place on, with the token as the newest
    sum the taps, finish, store

A pool holds the states, as (slots, channels, columns), oldest column first.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Variable, when
from ...tracing.tensors import Tensor
from ...tracing.values import Int, Value, bundle, constant
from ..convolution import Tap
from ..steps import Request, Step, Write
from .filters import Filter
from .groups import Vector, each_vector
from .isa import cpu
from .tiling import ChannelTile
from .vectors import load_registers, permute, registers, split_columns, store_registers


@dataclass(frozen=True)
class _StateLayout:
    columns: int
    # Whether each channel's columns are adjacent. If not, each column's channels are.
    is_packed: bool

    def holds(self, pool: Tensor) -> Value:
        return pool.packed(self.columns) if self.is_packed else pool.stride_along("D").eq(1)

    def offsets(self, pool: Tensor, slot: Value, channel: Value) -> list[Value]:
        """Of each run of adjacent elements in a vector's state."""
        if self.is_packed:
            return [pool.locate(slot, 0, 0) + channel * self.columns]
        return [pool.locate(slot, 0, j) + channel for j in range(self.columns)]


def decode(step: Step, filter_: Filter, tile: ChannelTile, request: Request) -> Int:
    """Do the step if it is the usual one. Returns how many of the tile's vectors are done."""
    scratch, tiles = filter_.scratch, filter_.tiling
    # This path keeps the whole state in registers.
    if tiles.settings.window_is_in_memory or not step.history:
        return 0
    done = Variable(0)
    write = Write(request, number=0)
    is_usual = step.shifts_by_one(request, write) & tiles.is_dense(step.per_token)
    if tiles.channels_share_sums_or_taps:
        # It takes only full vectors, and those that share something must be taken together.
        is_usual &= constant(tile.count % tile.lanes).eq(0)
    # A single column is the same in both layouts.
    # States usually have width - 1 or width columns. Each layout gets its own code.
    layouts = [
        _StateLayout(columns, is_packed)
        for columns in (step.history, step.history + 1)
        for is_packed in (True, False)
        if columns > 1 or not is_packed
    ]
    with when(is_usual):
        for layout in layouts:
            fits = request.past.eq(layout.columns) & done.get().eq(0)
            for pool in step.pools:
                fits &= ~pool.given | layout.holds(pool)
            with when(fits):
                shift = _Shift(step, filter_, request, write.target, layout)
                each_vector(scratch, tile, shift.run, stop=tile.full_vectors, are_full=True)
                done.set(tile.full_vectors)
    return done.get()


@dataclass(frozen=True)
class _Shift:
    step: Step
    filter: Filter
    request: Request
    target: Value
    layout: _StateLayout

    def _at_token(self, tensor: Tensor, channel: Int) -> Value:
        offset = tensor.locate(self.request.row, 0, self.request.start)
        return offset + channel if tensor.has_channels else offset

    def run(self, vector: Vector) -> None:
        convolution, first = self.step.convolution, vector.channels.first
        lanes = self.filter.tiling.lanes

        def load(tensor: Tensor) -> Value:
            return tensor.load(self._at_token(tensor, first), lanes if tensor.has_channels else 1)

        def token_tap(tap: Tap) -> Value:
            taps = convolution.token_taps
            assert taps
            return vector.once_for_group(
                lambda d: taps.load(self._at_token(taps, 0) + convolution.tap_offset(taps, d, tap))
            )

        at = self.filter.elements(vector, load, convolution.per_token)
        u = convolution.input(at)
        samples = [*self._shift_state(first, u), u]
        z = self.filter.preactivation(vector, lambda tap: samples[-1 - tap.fixed_delay], token_tap)
        for output, value in convolution.results(z, at, unmasked=True):
            with when(output.covers(first)):
                output.store(self._at_token(output, first), value)

    def _shift_state(self, first: Value, u: Value) -> list[Value]:
        """Write the new state, and return the columns of the old one."""
        step, pool, columns, lanes = self.step, self.step.pool, self.layout.columns, u.lanes
        sources = self.layout.offsets(pool, self.request.source, first)
        run_length = lanes * columns if self.layout.is_packed else lanes
        if vectors_ahead := self.filter.tiling.settings.prefetch_state:
            for offset in sources:
                cpu().prefetch(pool.memory, offset + vectors_ahead * run_length, run_length)
        # If u is x, in the state's own type, copy its bits with no conversion.
        if pool.dtype == step.x.dtype and step.convolution.input_is_x:
            newest = step.x.memory.load(self._at_token(step.x, first), lanes)
        else:
            newest = arithmetic().narrow(u, pool.dtype)
        if self.layout.is_packed:
            old = load_registers(pool.memory, sources[0], columns, lanes)
            past = split_columns(old, columns)
            # Each element takes its right neighbour, and a channel's last takes the token.
            picks = (
                run_length + i // columns if (i + 1) % columns == 0 else i + 1
                for i in range(run_length)
            )
            new = [permute(bundle([old, registers(newest, lanes)]), picks)]
        else:
            past = [pool.memory.load(offset, lanes) for offset in sources]
            new = [*past[1:], newest]
        for destination in step.destinations():
            offsets = self.layout.offsets(destination, self.target, first)
            for offset, value in zip(offsets, new, strict=True):
                store_registers(destination.memory, offset, value)
        return [arithmetic().widen(column, pool.dtype) for column in past]

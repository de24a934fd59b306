"""The usual decode step on a GPU: one token a row, whose state moves by one column.

    each thread takes some channels of one row:
        start the loads of the token, the weights and the slot
        load the state; store its columns one place on, with the token as the newest
        sum the taps, finish, store

So a thread waits for its slot, and then once more.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...tracing.reader import Known
from ...tracing.statements import otherwise, when
from ...tracing.tensors import Tensor
from ...tracing.values import Value, all_of, ceil_div, constant, unravel
from ..convolution import Elements
from ..steps import Step, Write
from .access import (
    ChannelVector,
    address_of,
    aligned,
    fetch,
    join_columns,
    packed,
    split_columns,
    write,
)
from .groups import ChannelLayout, Warp
from .ptx import WARP
from .runs import Runs
from .weights import fetch_weights

# The longest state that gets these kernels. A longer one has too many loads for one thread.
_MAX_COLUMNS = 8


def has_aligned_operands(step: Step, size: int) -> Value:
    """On the host: whether all but the pools take one access for `size` channels."""
    convolution = step.convolution
    vectors = [*step.per_token, *convolution.per_channel, convolution.bias]
    return all_of(
        [
            (step.program.field("D") % size).eq(0),
            packed(convolution.weight, step.spec.width, size),
            *(aligned(t, t.channel_axis, size) for t in vectors if t.has_channels),
        ]
    )


@dataclass(frozen=True)
class Decode:
    """A kernel for states of so many `columns`, with `size` channels to a thread."""

    step: Step
    size: int
    threads: int
    columns: int
    # Whether each channel's columns are adjacent. If not, each column's channels are.
    is_packed: bool

    @classmethod
    def each(cls, step: Step, size: int, threads: int) -> Iterator[Decode]:
        if step.spec.formula.mixes_channels:
            return
        history = step.history
        for columns in (history, history + 1) if step.shifts_all_columns else (history,):
            for is_packed in (True, False):
                kernel = cls(step, size, threads, columns, is_packed)
                if 0 < columns <= _MAX_COLUMNS and kernel._definition_only_shifts():
                    yield kernel

    @property
    def _known(self) -> dict[str, Known]:
        known = self.step.absent(self.step.beyond_plain_decode) | {"L": 1}
        return known | {"C": self.columns} if self.step.shifts_all_columns else known

    def _definition_only_shifts(self) -> bool:
        """Whether the definition says of such a call what this kernel does."""
        reader, request = self.step.reader(self._known | {"length": 1}), self.step.count
        of_request = {"past": self.columns, "empty": False, "leading_zeros": 0, "ring": -1}
        of_write = {"count": self.columns, "stop": self.columns, "upto": 1}
        found = {name: reader.evaluate(name, request) for name in (*of_request, "writes")}
        found |= {name: reader.evaluate(name, request, 0) for name in of_write}
        is_constant = not any(isinstance(value, Value) for value in found.values())
        return is_constant and found == of_request | of_write | {"writes": 1}

    @property
    def fits(self) -> Value:
        """On the host: whether this kernel serves the call. Tasks are numbered in 32 bits, and the
        call must lack every argument that would make a step more than a shift."""
        step, field = self.step, self.step.program.field

        def holds(pool: Tensor) -> Value:
            if self.is_packed:
                return ~pool.given | packed(pool, self.columns, self.size)
            return ~pool.given | aligned(pool, 1, self.size)

        return all_of(
            [
                field("L").eq(1) & (field("B") * self._threads_per_row < 1 << 31),
                # `update` shifts all C columns of a state. `serving` leaves any spare ones alone.
                field("C").eq(self.columns) if step.shifts_all_columns else True,
                has_aligned_operands(step, self.size),
                *map(step.lacks, step.beyond_plain_decode),
                *map(holds, step.pools),
            ]
        )

    def launch(self) -> None:
        program = self.step.program
        order = "columns" if self.is_packed else "channels"
        program.share("threads_per_row", self._threads_per_row)
        blocks = ceil_div(program.field("B") * program.field("threads_per_row"), self.threads)
        name = f"decode_{self.columns}_{order}{program.variant}"
        program.launch(name, blocks, self.threads, self._thread)

    @property
    def _threads_per_row(self) -> Value:
        """Whole warps, so that the lanes of one share a row."""
        return ceil_div(self.step.program.field("D"), self.size * WARP) * WARP

    def _thread(self, block: Value, thread: Value) -> None:
        field, task = self.step.program.field, (block * self.threads + thread).cast("uint32")
        vector, row = unravel(task, field("threads_per_row").cast("uint32"))
        first = (vector.cast("int64") * self.size).let("d")
        with when((row < field("B").cast("uint32")) & (first < field("D"))):
            self._serve(row.cast("int64").let(), ChannelVector(first, self.size), thread)

    def _state(self, pool: Tensor, slot: Value, channels: ChannelVector) -> list[Value]:
        """The address of each run of adjacent elements in these channels' state."""
        columns = range(1 if self.is_packed else self.columns)
        return [address_of(pool, pool.locate(slot, channels.first, j)) for j in columns]

    def _serve(self, row: Value, channels: ChannelVector, thread: Value) -> None:
        """One row's token, for these channels."""
        step, convolution = self.step, self.step.convolution
        started = {
            t.name: channels.fetch(t, row, 0, True, t.given if t.optional else True)
            for t in (*convolution.per_token, *convolution.residual)
        }
        warp = Warp(ChannelLayout(convolution, self.size), thread, channels.first)
        started_weights = fetch_weights(convolution, channels, True, Runs(warp, self.threads))
        request = step.request(row, step.reader(self._known))
        with when(request.live):
            run_length = self.size * self.columns if self.is_packed else self.size
            started_state = [
                fetch(step.pool, at, run_length)
                for at in self._state(step.pool, request.source, channels)
            ]
            weights = started_weights()
            ready = {name: pending() for name, pending in started.items()} | weights.operands
            at = Elements(lambda tensor: ready[tensor.name], channels.first)
            samples = [pending() for pending in started_state]
            if self.is_packed:
                samples = split_columns(samples[0], self.columns)
            samples.append(convolution.input(at))
            shifted_state = [join_columns(samples[1:])] if self.is_packed else samples[1:]
            state = Write(request, number=0)
            for pool in step.destinations():
                for address, value in zip(
                    self._state(pool, state.target, channels), shifted_state, strict=True
                ):
                    write(pool, address, value, state.wanted)
            z = weights.preactivation(lambda tap: samples[-1 - tap.fixed_delay], None)
            for output, value in convolution.results(z, at, unmasked=True):
                channels.write(output, row, 0, value, is_aligned=True)
        with otherwise():
            step.skip(row, channels, constant(0), request.refused)

"""The usual decode step on a GPU: one token a row, whose state moves by one column.

Every load but the state's starts at once. So a thread waits for its slot, and then once more.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

from ...tracing.statements import otherwise, when
from ...tracing.tensors import Tensor
from ...tracing.values import Value, ceil_div, constant, unravel
from ..filter import Taps
from ..requests import Step, Write
from .access import (
    ChannelPack,
    Later,
    address_of,
    aligned,
    fetch,
    join_columns,
    packed,
    split_columns,
    write,
)

# The longest state that gets these kernels. A longer one has too many loads for one thread.
_MAX_COLUMNS = 8


class Decode:
    """`columns` are in the state. Unless they are `adjacent`, the channels are."""

    def __init__(self, step: Step, pack: int, threads: int, columns: int, adjacent: bool) -> None:
        self.step, self.program, self.filter = step, step.program, step.filter
        self.pack, self.threads, self.columns, self.adjacent = pack, threads, columns, adjacent

    @classmethod
    def each(cls, step: Step, pack: int, threads: int) -> Iterator[Decode]:
        history = step.history
        for columns in (history, history + 1)[: step.column_choices]:
            for adjacent in (True, False) if 0 < columns <= _MAX_COLUMNS else ():
                yield cls(step, pack, threads, columns, adjacent)

    @property
    def fits(self) -> Value:
        """On the host: whether this kernel serves the call."""
        step, filter_, pack, field = self.step, self.filter, self.pack, self.program.field
        vectors = [
            *filter_.per_token,
            *filter_.per_channel,
            filter_.bias,
            filter_.residual,
            step.out,
        ]
        conditions = [
            step.without_extras()[0],
            (field("D") % pack).eq(0) & (field("B") * field("D") < 1 << 31),
            packed(filter_.weight, step.spec.width, pack),
            *(aligned(t, t.channel_axis, pack) for t in vectors if "D" in t.axes),
            *(
                ~pool.given
                | (packed(pool, self.columns, pack) if self.adjacent else aligned(pool, 1, pack))
                for pool in step.pools
            ),
        ]
        if step.column_choices > 1:
            conditions.append(field("C").eq(self.columns))
        return functools.reduce(operator.and_, conditions)

    def launch(self) -> None:
        field, order = self.program.field, "columns" if self.adjacent else "channels"
        name = f"decode_{self.columns}_{order}{self.program.variant}"
        blocks = ceil_div(field("B") * (field("D") // self.pack), self.threads)
        self.program.launch(name, blocks, self.threads, self._thread)

    def _thread(self, block: Value, thread: Value) -> None:
        field, task = self.program.field, (block * self.threads + thread).cast("uint32")
        group, row = unravel(task, field("D").cast("uint32") // self.pack)
        with when(row < field("B").cast("uint32")):
            self._serve(row.cast("int64").let(), (group.cast("int64") * self.pack).let("d"))

    def _serve(self, row: Value, first: Value) -> None:
        step, filter_, pack, width = self.step, self.filter, self.pack, self.step.spec.width

        def at(tensor: Tensor, slot: Value = row, column: int = 0) -> Value:
            return address_of(tensor, tensor.locate(slot, first, column))

        def start(tensor: Tensor) -> Later:
            count = pack if "D" in tensor.axes else 1
            return fetch(tensor, at(tensor), count, tensor.given if tensor.optional else True)

        def state(pool: Tensor, slot: Value) -> list[Value]:
            return [at(pool, slot, j) for j in range(1 if self.adjacent else self.columns)]

        tensors = [*filter_.per_token, *filter_.per_channel, filter_.bias]
        loads = {t.name: start(t) for t in (*tensors, *[filter_.residual][bool(step.spec.fuse) :])}
        weights = fetch(filter_.weight, at(filter_.weight), pack * width)
        request = step.request(row, step.without_extras()[1])
        with when(request.live):
            count = pack * self.columns if self.adjacent else pack
            old = [fetch(step.pool, address, count) for address in state(step.pool, request.source)]
            ready = {name: load() for name, load in loads.items()}
            samples = [load() for load in old]
            samples = split_columns(samples[0], self.columns) if self.adjacent else samples
            samples.append(filter_.input(lambda tensor: ready[tensor.name]))
            new, target = (
                [join_columns(samples[1:])] if self.adjacent else samples[1:],
                Write(request, 0).target,
            )
            for pool in step.destinations():
                for address, value in zip(state(pool, target), new, strict=True):
                    write(pool, address, value)
            taps = split_columns(weights(), width)
            z = filter_.preactivation(
                Taps.unrolled(step.spec),
                filter_.reader(lambda tensor: ready[tensor.name]).start("z"),
                lambda tap: taps[tap.offset],
                lambda tap: samples[-1 - tap.fixed_delay],
            )
            write(step.out, at(step.out), filter_.output(z, lambda tensor: ready[tensor.name]))
        with otherwise():
            step.skip(request, ChannelPack(first, pack), constant(0))

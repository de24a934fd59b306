"""The generic schedule on a GPU: a thread takes a few channels of one point of a sweep.

Neighbouring threads are neighbours in memory. So a thread's own channels lie far apart, and no
access needs any alignment.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...core.spec import LAST, SAME_BITS_OPS
from ...tracing.arithmetic import add_halves, arithmetic
from ...tracing.program import Program
from ...tracing.statements import Variable, loop, when
from ...tracing.tensors import Tensor
from ...tracing.values import (
    Condition,
    Int,
    Value,
    bundle,
    ceil_div,
    constant,
    minimum,
    select,
    unravel,
)
from ..generic.lanes import ChannelSums, Lanes, Stored, Sweep, in_memory_order
from .access import address_of, fetch, write
from .ptx import WARP

_THREADS = 256


class GpuLanes(Lanes):
    counts = (4, 8, 2)
    chunks = (16, 8, 32)
    avoids_branches = True

    def __init__(self, program: Program, count: int) -> None:
        super().__init__(program, count)
        self.channel_last = program.spec.tuned_as.layout == LAST
        self.interleave = 1 if self.channel_last else WARP

    def innermost(self, sweep: Sweep) -> int:
        has_channels = self.channel_last and sweep.vector_axis is not None
        return sweep.vector_axis or 0 if has_channels else sweep.token_axis

    def run(self, sweep: Sweep) -> None:
        axis = sweep.vector_axis

        def thread_extents() -> list[Value]:
            extents = enumerate(map(constant, sweep.extents()))
            return [ceil_div(size, self.count).let() if a == axis else size for a, size in extents]

        def kernel(block: Value, thread: Value) -> None:
            number, extents = (block * _THREADS + thread).let(), thread_extents()
            fastest_first = in_memory_order(len(extents), self.innermost(sweep))
            with when(number < math.prod(extents, start=constant(1))):
                found = unravel(number, *(extents[a] for a in fastest_first[:-1]))
                at = [found[fastest_first.index(a)] for a in range(len(extents))]
                with when(sweep.has_work(at)):
                    if axis is not None:
                        # A lane past the last channel does the first lane's work again.
                        spaced = bundle(at[axis] + extents[axis] * i for i in range(self.count))
                        at[axis] = select(spaced < sweep.extents()[axis], spaced, at[axis]).let()
                    sweep.body(at, True)

        blocks = ceil_div(math.prod(thread_extents(), start=constant(1)), _THREADS)
        self.program.launch(sweep.name, blocks, _THREADS, kernel)

    def sum_channels(self, sums: ChannelSums) -> Callable[[], None]:
        """One launch leaves up to 32 partial sums for each point, and another adds them."""
        is_ordered = self.program.spec.op in SAME_BITS_OPS
        run = arithmetic().sum_order.run if is_ordered else self.count
        # From one partial sum's first channel to the next one's, and from lane to lane.
        apart, spacing = (run, 1) if is_ordered else (1, WARP)

        def used() -> Int:
            count = sums.count()
            return (
                min(-(-count // apart), WARP)
                if isinstance(count, int)
                else minimum(ceil_div(count, apart), WARP)
            )

        def add_runs(at: list[Value], _: Condition) -> None:
            *point, partial = at
            totals, count = (
                [Variable(arithmetic().zero()) for _ in partials],
                constant(sums.count()).let(),
            )
            for turn in loop(ceil_div(count - partial * apart, WARP * run)):
                first = (turn * (WARP * run) + partial * apart).let()
                j = bundle(first + lane * spacing for lane in range(run)).let()
                mask = (j < count).let()
                for total, terms in zip(totals, sums.terms([*point, j], mask), strict=True):
                    total.add(sum(select(mask, terms, 0.0), arithmetic().zero()))
            for stored, total in zip(partials, totals, strict=True):
                self.store(stored, at, total.get())

        def add_partials(at: list[Value], _: Condition) -> None:
            count = used()
            for stored, result in zip(partials, sums.results, strict=True):
                is_used = [p < count if isinstance(count, int) else count > p for p in range(WARP)]
                loaded = (
                    arithmetic().zero() if wanted is False else self.load(stored, [*at, p], wanted)
                    for p, wanted in enumerate(is_used)
                )
                self.store(result, at, add_halves([*loaded]))

        last = replace(
            sums.sweep, vector_axis=None, token_axis=self.innermost(sums.sweep), body=add_partials
        )

        def extents() -> list[Int]:
            return [*sums.sweep.extents(), used()]

        innermost = len(extents()) - 1 if self.channel_last else last.token_axis
        first = Sweep(f"{last.name}_runs", extents, None, innermost, add_runs)
        partials = [
            Stored(self.program, f"{r.name}_runs", r.dtype, extents(), innermost)
            for r in sums.results
        ]

        def run_both() -> None:
            self.run(first)
            self.run(last)

        return run_both

    def any_of(self, mask: Value) -> Value:
        return functools.reduce(operator.or_, mask)

    def quotient(self, channels: Value, divisor: Int) -> Value:
        return (channels.cast("uint32") // constant(divisor).cast("uint32")).cast("int64").let()

    def _addresses(self, tensor: Tensor, indices: Sequence[Int]) -> Value:
        """The lanes' own part comes last, so that the compiler finds it the same for every tap."""
        lanes = [
            a for a, index in enumerate(indices) if isinstance(index, Value) and len(index) > 1
        ]
        base = address_of(
            tensor, tensor.offset(*(0 if a in lanes else i for a, i in enumerate(indices)))
        )
        return sum((tensor.stride(a) * tensor.itemsize * indices[a] for a in lanes), base)

    def load(self, tensor: Tensor, indices: Sequence[Int], mask: Condition) -> Value:
        addresses = self._addresses(tensor, indices)
        if isinstance(mask, bool):
            masks: Sequence[Condition] = [mask] * len(addresses)
        else:
            masks = [*mask.like(addresses)] if len(addresses) > 1 else [self.any_of(mask)]
        started = [
            fetch(tensor, at, 1, wanted) for at, wanted in zip(addresses, masks, strict=True)
        ]
        return bundle(pending() for pending in started)

    def store(self, tensor: Tensor, indices: Sequence[Int], value: Value) -> None:
        addresses = self._addresses(tensor, indices)
        for address, item in zip(addresses, value.like(addresses), strict=True):
            write(tensor, address, item)

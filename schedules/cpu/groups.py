"""The loop over a channel tile's vectors, where channels share sums or per-token taps.

A template writes the body for one vector. When that asks for a sum over a group, the sum is not
known until every vector of the group has been seen. So the loop is cut there, into passes:

    for each largest group in the tile:
        for each pass:
            for each smallest group:
                load what its channels share: earlier passes' sums, and taps
                for each vector:
                    reload the values that earlier passes saved
                    run this pass's statements, which add to partial sums
                    save the values that later passes need
            add up each group's partial sums

A formula may have groups of several sizes, and heads. The largest group is the fewest channels that
hold a whole number of each. The smallest is the most that lie within one of each.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...tracing.arithmetic import add_halves, arithmetic, storage
from ...tracing.statements import Memory, loop
from ...tracing.tensors import Channels, Tensor
from ...tracing.values import (
    Condition,
    Int,
    Trace,
    Value,
    bundle,
    ceil_div,
    clamp,
    constant,
    emit,
    emitting_into,
    minimum,
    select,
)
from .isa import cpu
from .scratch import Scratch
from .tiling import ChannelTile
from .vectors import ChannelVector, add_lanes, first_lanes, registers

# Gets a group's first channel, and its sums.
TakeSums = Callable[[Value, Value], None]


@dataclass(frozen=True)
class Vector:
    """One vector of a channel tile, as the loop's body sees it."""

    number: Int
    channels: Channels
    # A range that holds its channels and that no part cuts, if one is known while tracing.
    among: range | None = None
    _passes: _Passes | None = None

    def is_in(self, tensor: Tensor) -> Condition:
        return tensor.covers(self.channels.first, self.among)

    def once_for_group(self, make: Callable[[Value], Value]) -> Value:
        """`make(channel)`, which must be the same for all channels of a smallest group. It is
        evaluated once for each, outside the body, so it may use no value that the body traced."""
        assert self._passes
        return self._passes.share(make)

    def group_sum(self, value: Value, size: Int) -> Value:
        """For each item of `value`, its sum over this vector's group of `size` channels."""
        assert self._passes
        return self._passes.sum(self, value, size)

    def sum_into(self, value: Value, size: Callable[[], Int], take: TakeSums) -> None:
        """The same, if the body does not need the sums. `size` and `take` run outside it."""
        assert self._passes
        self._passes.accumulate(self, value, size, take)


def each_vector(
    scratch: Scratch,
    tile: ChannelTile,
    body: Callable[[Vector], None],
    start: Int = 0,
    stop: Int | None = None,
    are_full: bool = False,
    among: range | None = None,
) -> None:
    """`body` on the tile's vectors from `start` to `stop`, which must not cut a group. With
    `are_full`, the caller knows that none of them passes the last channel."""
    if scratch.tiling.channels_share_sums_or_taps:
        passes = _Passes(scratch, tile, are_full, among)
        passes.run(body, start, tile.vectors if stop is None else stop)
        return
    for number in tile.numbers(start, stop):
        body(Vector(number, tile.channels(number), among))


def each_vector_by_part(
    scratch: Scratch, tile: ChannelTile, body: Callable[[Vector], None], start: Int, stop: Int
) -> None:
    """The same for full vectors, with a loop of its own for each part of a split. So no vector
    tests which part it is in, or pays for another part's arithmetic."""
    parts = scratch.tiling.separate_parts
    if not parts:
        each_vector(scratch, tile, body, start, stop, are_full=True)
    for part in parts:
        edges = ((edge - tile.first) // tile.lanes for edge in (part.start, part.stop))
        first, last = (clamp(edge, start, stop).let() for edge in edges)
        each_vector(scratch, tile, body, first, last, are_full=True, among=part)


@dataclass
class _Pass:
    # Where its statements begin in the body.
    start: int
    # Traced before and after it, for each largest group.
    before: list[Callable[[Value], None]] = field(default_factory=list)
    after: list[Callable[[Value], None]] = field(default_factory=list)


def _variables_in(statements: Iterable[Any]) -> set[int]:
    """By `__chandle__()`, which is a TVM variable's identity."""
    found: set[int] = set()
    for statement in statements:
        tvm_ffi.structural_walk(statement, (ir.Var, lambda var: found.add(var.__chandle__())))
    return found


def _placeholder(like: Value) -> Value:
    return Value([tirx.Var("shared", like.type) for _ in like.items], like.dtype, like.lanes)


class _Passes:
    def __init__(
        self, scratch: Scratch, tile: ChannelTile, are_full: bool, among: range | None
    ) -> None:
        self.among = among
        self.scratch = scratch
        self.tiling = scratch.tiling
        self.tile = tile
        self.are_full = are_full
        self.largest = self.tiling.largest_group
        # The statements just before the loop, and those of its body.
        self.outside = Trace.current().scopes[-1]
        self.statements: list[Any] = []
        self.passes = [_Pass(0)]
        # Each stands in the body for what its function gives.
        self.shared: list[tuple[Value, Callable[[Value], Value]]] = []

    def share(self, make: Callable[[Value], Value]) -> Value:
        # A trial, whose statements are dropped, shows what type it has.
        with emitting_into([]):
            standing_in = _placeholder(make(self.tile.first))
        self.shared.append((standing_in, make))
        return standing_in

    def _group_number(self, channel: Value, size: Int) -> Value:
        """Counted within its largest group."""
        if self.tiling.has_one_group_size:
            return constant(0)
        return (channel - self.tile.first) % self.largest // size

    def _groups(self, size: Int) -> Int:
        """How many there are in a largest group."""
        if self.tiling.has_one_group_size:
            return 1
        if isinstance(size, int) and isinstance(self.largest, int):
            return self.largest // size
        return ceil_div(self.largest, size)

    def sum(self, vector: Vector, value: Value, size: Int) -> Value:
        """End the current pass, and give the next one each item's sum over `size` channels."""
        assert Trace.current().scopes[-1] is self.statements, "A sum cannot be inside a branch."
        # A size that is not known while tracing is that of the whole row.
        group_size = size if isinstance(size, int) else self.largest
        lanes, items = self.tiling.tokens_per_vector, len(value)
        with emitting_into(self.outside):
            sums = self.scratch.per_vector(value.dtype, items * lanes, self._groups(group_size))

        def places(channel: Value) -> list[Value]:
            first = (self._group_number(channel, group_size) * (items * lanes)).let()
            return [first + item * lanes for item in range(items)]

        def store(channel: Value, found: Value) -> None:
            for place, item in zip(places(channel), found, strict=True):
                sums.store(place, item)

        self.accumulate(vector, value, lambda: group_size, store)
        self.passes.append(_Pass(len(self.statements)))
        return self.share(lambda channel: bundle(sums.load(at, lanes) for at in places(channel)))

    def accumulate(
        self, vector: Vector, value: Value, size_of: Callable[[], Int], take: TakeSums
    ) -> None:
        """Add `value` to its group's partial sums, and give `take` the totals after the pass.

        Channel-last, a vector's lanes are the partial sums. Channel-first, each is a whole
        vector, and a channel adds to the one that its low bits pick. Their memory is laid out as
        (group, partial, item, lane).
        """
        tiling, lanes, items = self.tiling, self.tiling.lanes, len(value)
        value = self._without_missing_channels(vector, value.spread(lanes))
        if tiling.channel_last and tiling.spec.op == "backward":
            # Gradients may be added in any fixed order, so one register of partial sums will do.
            lanes = min(lanes, cpu().lanes)
        partial_vectors = 1 if tiling.channel_last else arithmetic().sum_order.partials
        per_group = partial_vectors * items * lanes
        with emitting_into(self.outside):
            partials = self.scratch.per_vector(value.dtype, per_group, self._groups(size_of()))
        first = self.share(lambda channel: self._group_number(channel, size_of()) * per_group)
        if partial_vectors > 1:
            own = vector.channels.first & (partial_vectors - 1)
            first = (first + own * (items * lanes)).let()
        for number, item in enumerate(value):
            total = partials.load(first + number * lanes, lanes)
            for terms in [item] if item.lanes == lanes else registers(item, lanes):
                total += terms
            partials.store(first + number * lanes, total)

        def clear(_: Value) -> None:
            for i in loop(self._groups(size_of()) * (partial_vectors * items)):
                partials.store(i * lanes, arithmetic().zero().spread(lanes))

        def finish(first_channel: Value) -> None:
            for group in loop(self._groups(size_of())):

                def total(item: int) -> Value:
                    places = (
                        group * per_group + (i * items + item) * lanes
                        for i in range(partial_vectors)
                    )
                    found = add_halves([partials.load(place, lanes) for place in places])
                    return add_lanes(cpu().to_memory_order(found)) if tiling.channel_last else found

                take((first_channel + group * size_of()).let(), bundle(map(total, range(items))))

        self.passes[-1].before.append(clear)
        self.passes[-1].after.append(finish)

    def _without_missing_channels(self, vector: Vector, value: Value) -> Value:
        channels = vector.channels
        if self.are_full or not isinstance(channels, ChannelVector):
            return value
        present = first_lanes(channels.lanes, channels.count)
        return cpu().from_memory_order(select(present, cpu().to_memory_order(value), 0.0))

    def run(self, body: Callable[[Vector], None], start: Int, stop: Int) -> None:
        """Trace `body` once with placeholders, cut it into passes, and emit each in its loops."""
        number = Value([tirx.Var("vector", "int64")], "int64")
        with emitting_into(self.statements):
            body(Vector(number, self.tile.channels(number), self.among, self))
        cuts = [*(each.start for each in self.passes), len(self.statements)]
        pass_statements = [self.statements[a:b] for a, b in itertools.pairwise(cuts)]
        largest_vectors = self.tiling.vectors_in(self.largest)
        saved = _SavedValues(self.scratch, pass_statements, largest_vectors)
        smallest_vectors = self.tiling.vectors_in(self.tiling.smallest_group)
        for group in loop(ceil_div(constant(stop) - start, largest_vectors)):
            first = (group * largest_vectors + start).let()
            first_channel = (self.tile.first + first * self.tile.lanes).let()
            for turn, this_pass in enumerate(self.passes):
                for step in this_pass.before:
                    step(first_channel)
                for inner in loop(self._groups(self.tiling.smallest_group)):
                    offset = (inner * smallest_vectors).let()
                    channel = first_channel + offset * self.tile.lanes
                    substitutes = self._shared_values(saved.used[turn], channel)
                    for place in loop(offset, minimum(offset + smallest_vectors, largest_vectors)):
                        substitutes[number.expr.__chandle__()] = cpu().opaque(first + place).expr
                        _replay(pass_statements[turn], substitutes | saved.load(turn, place))
                        saved.store(turn, place)
                for step in this_pass.after:
                    step(first_channel)

    def _shared_values(self, used: set[int], channel: Value) -> dict[int, Any]:
        values: dict[int, Any] = {}
        for standing_in, make in self.shared:
            keys = [var.__chandle__() for var in standing_in.items]
            if used.intersection(keys):
                values |= dict(zip(keys, make(channel).let().items, strict=True))
        return values


def _replay(statements: list[Any], values: dict[int, Any]) -> None:
    replace = ir.Var, lambda var: values.get(var.__chandle__(), var)
    for statement in statements:
        emit(tvm_ffi.structural_map(statement, replace))


class _SavedValues:
    """The variables that one pass binds and a later one uses, for each vector of a group."""

    def __init__(self, scratch: Scratch, passes: list[list[Any]], vectors: Int) -> None:
        self.used = [_variables_in(statements) for statements in passes]
        # Each with the pass that binds it, and its memory.
        self.saved: list[tuple[Value, int, Memory]] = []
        for turn, statements in enumerate(passes):
            later = set[int]().union(*self.used[turn + 1 :])
            for statement in statements:
                if isinstance(statement, tirx.Bind) and statement.var.__chandle__() in later:
                    # A vector type is spelled like "float32x16".
                    dtype, _, lanes = str(statement.var.ty.dtype).partition("x")
                    value = Value([statement.var], dtype, int(lanes or 1))
                    memory = scratch.per_vector(storage(dtype), value.lanes, vectors)
                    self.saved.append((value, turn, memory))

    def store(self, turn: int, vector: Value) -> None:
        for value, bound_in, memory in self.saved:
            if bound_in == turn:
                memory.store(vector * value.lanes, value.cast(memory.dtype))

    def load(self, turn: int, vector: Value) -> dict[int, Any]:
        found = {}
        for value, bound_in, memory in self.saved:
            if bound_in < turn and value.expr.__chandle__() in self.used[turn]:
                loaded = memory.load(vector * value.lanes, value.lanes)
                restored = loaded.ne(0).let() if value.dtype == "bool" else loaded
                found[value.expr.__chandle__()] = restored.expr
        return found

"""The generic schedule's sweeps, and its search space."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial

from ...tracing.arithmetic import Precision, arithmetic
from ...tracing.reader import Known, Reader
from ...tracing.statements import Variable, branches, loop, when, while_
from ...tracing.tensors import Tensor
from ...tracing.values import (
    Condition,
    Int,
    Value,
    all_of,
    ceil_div,
    clamp,
    constant,
    maximum,
    unravel,
)
from ..convolution import is_rough_without_residual, precision_of
from ..operation import Operation
from ..space import Knobs, Space, settle
from .lanes import Body, ChannelSums, Lanes, Stored, Sweep, VectorReader
from .plan import Block, Plan

# So many partial sums are added into one, again and again until one is left.
_FAN_IN = 16
# A sum over tokens takes up to so many taps together.
_TAPS_TOGETHER = 8


def space(plan: Plan, device: type[Lanes]) -> Space:
    """`lanes` is a vector's channels, and `chunk` the tokens that one worker adds up.
    `store_<block>` is whether a block is stored."""
    found: Space = {"lanes": device.counts} | ({"chunk": device.chunks} if plan.token_sums else {})
    return found | {f"store_{n}": (int(pays), int(not pays)) for n, pays in plan.choices.items()}


def schedule(operation: Operation, device: type[Lanes], knobs: Knobs | None) -> None:
    """On the host. With no `knobs` it runs one element at a time, and splits no sum."""
    program = operation.program
    plan = Plan(program.definition, operation.overrides)
    if knobs is None:
        sums = [each.summed for each in program.definition.group_sums.values()]
        stored = plan.required | {*sums} | {name for name, pays in plan.choices.items() if pays}
        _Schedule(operation, plan, device(program, 1), stored).run()
        return
    knobs = settle(space(plan, device), knobs)
    stored = plan.always_stored | {name for name in plan.choices if knobs[f"store_{name}"]}
    lanes = device(program, knobs["lanes"])
    rare = [name for name in operation.options if name in program.fields.arguments]
    has_none = all_of(~Tensor(program, name).given for name in rare)
    with lanes.prepared():
        for is_plain in branches(bool(rare) and device.avoids_branches and has_none):
            absent = rare if is_plain else ()
            _Schedule(operation, plan, lanes, stored, knobs.get("chunk"), absent).run()


class _Schedule:
    """For the calls that lack the arguments `absent`. With no `chunk`, it splits no sum."""

    def __init__(
        self,
        operation: Operation,
        plan: Plan,
        lanes: Lanes,
        stored: Collection[str],
        chunk: int | None = None,
        absent: Sequence[str] = (),
    ) -> None:
        self.operation, self.program, self.plan = operation, operation.program, plan
        self.lanes, self.stored, self.chunk = lanes, stored, chunk
        self.known: dict[str, Known] = {f"has_{name}": False for name in absent}
        self.outputs = [name for name in plan.outputs if name not in absent]
        self.places: dict[str, Callable[..., tuple[Stored, Sequence[Int]]]] = {}

    def run(self) -> None:
        """A GPU needs all its scratch memory reserved before the first launch."""
        needed = self.program.definition.needed(self.outputs)
        sweeps = self.plan.sweeps(self.stored)
        steps = [self._store(blocks) for blocks in sweeps if any(b.name in needed for b in blocks)]
        if self.chunk:
            steps.append(self._sum_tokens(self.chunk))
        for step in steps:
            step()
        together: dict[Hashable, list[Block]] = defaultdict(list)
        for name in self.outputs:
            together[self.plan.blocks[name].shape].append(self.plan.blocks[name])
        for blocks in together.values():
            self._write(blocks)

    def _name(self, stem: str) -> str:
        return f"generic_{stem}{'_plain' * bool(self.known)}{self.program.variant}"

    def _reader(
        self, mask: Condition, own: Collection[str] = (), precision: Precision | None = None
    ) -> VectorReader:
        """It evaluates the blocks `own`, which are being stored."""
        places = {name: place for name, place in self.places.items() if name not in own}
        overrides = {name: f for name, f in self.operation.overrides.items() if name in own}
        precision = precision or precision_of(self.program.spec)
        indexed = {**self.operation.shortcuts, **overrides}
        return VectorReader(
            self.lanes, mask, places, self.known, precision, indexed, bool(self.known)
        )

    def _sweep(self, block: Block, body: Body) -> Sweep:
        axis = block.vector_axis if self.lanes.count > 1 else None
        extents = lambda: Reader(self.program, self.known).extents(block.name)  # noqa: E731
        return Sweep(self._name(block.name), extents, axis, block.token_axis, body)

    def _is_given(self, name: str) -> Condition:
        tensor = Tensor(self.program, name)
        return tensor.given if tensor.optional else True

    def _is_wanted(self, blocks: list[Block]) -> Condition:
        """Whether the call has an output that needs one of them."""
        needed = self.program.definition.needed
        users = [name for name in self.outputs if any(b.name in needed([name]) for b in blocks)]
        return ~all_of(~constant(self._is_given(name), "bool") for name in users)

    def _read_shared(self, reader: Reader, blocks: Sequence[Block], at: Sequence[Int]) -> None:
        """Evaluate first, outside their branches, what several of them read at the element `at`."""
        reached = (
            self.plan.inlined(block.name, self.places, at_own_place=True) for block in blocks
        )
        counts = Counter(name for names in reached for name in names)
        for name, block in self.plan.blocks.items():
            if counts[name] > 1 and block.is_element_wise:
                reader.read(name, *at)

    def _store(self, blocks: list[Block]) -> Callable[[], None]:
        first, names = blocks[0], [block.name for block in blocks]

        def fill(at: list[Value], mask: Condition) -> None:
            reader = self._reader(mask, names)
            if first.is_element_wise:
                self._read_shared(reader, blocks, at)
            for name, tensor in zip(names, tensors, strict=True):
                value = reader.read(name, *at)
                if "float" in tensor.dtype:
                    self.lanes.store(tensor, at, value)
                else:
                    tensor.memory.store(tensor.offset(*at), value.cast(tensor.memory.dtype))

        def terms(at: list[Int], mask: Condition) -> list[Value]:
            reader = self._reader(mask)
            return [reader.term(name, *at) for name in names]

        sweep, wanted, tensors = self._sweep(first, fill), self._is_wanted(blocks), []
        for name in names:
            dtype, innermost = str(self.program.definition[name].dtype), self.lanes.innermost(sweep)
            tensors.append(
                Stored(self.program, f"values_{name}", dtype, sweep.extents(), innermost, wanted)
            )
            self.places[name] = partial(lambda tensor, *at: (tensor, at), tensors[-1])
        start: Callable[[], None] = partial(self.lanes.run, sweep)
        if first.sums_channels and self.lanes.count > 1:
            count = lambda: Reader(self.program).counts(first.name)[0]  # noqa: E731
            start = self.lanes.sum_channels(ChannelSums(sweep, count, terms, tensors))

        def run() -> None:
            with when(wanted):
                start()

        return run

    def _sum_tokens(self, chunk: int) -> Callable[[], None]:
        """Each chunk leaves partial sums in one matrix, as (channel, chunk, slot). A block has a
        slot, or one for each tap. The sizes alone decide which tokens a chunk has."""
        program, field, lanes = self.program, self.program.field, self.lanes
        blocks = {name: self.plan.blocks[name] for name in self.plan.token_sums}
        sizes = {name: math.prod(map(int, block.shape[1:])) for name, block in blocks.items()}
        slots = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        narrow = [name for name in blocks if sizes[name] <= _TAPS_TOGETHER]
        # With many taps, short chunks would have more partial sums than x has elements.
        chunk = max(chunk, min(max(sizes.values()), 64))
        stretch = chunk * lanes.interleave
        stretches = maximum(ceil_div(field("B") * field("L"), stretch), 1)
        program.share("partial_sums", stretches * lanes.interleave)

        def add_up(names: list[str], at: list[Value], mask: Condition) -> None:
            d, partial_sum, tap = at
            turn, number = unravel(partial_sum, lanes.interleave)
            first = (number * stretch + turn).let()
            # Each block with the indices of one of its sums, and that sum's slot.
            sums: list[tuple[Block, list[Int], Int]] = []
            for name in names:
                for k in range(sizes[name]) if name in narrow else [tap]:
                    sums.append((blocks[name], [d, k][: len(blocks[name].axes)], k + slots[name]))
            totals = [Variable(arithmetic().zero().like(d)) for _ in sums]
            remaining = ceil_div(field("B") * field("L") - first, lanes.interleave)
            for i in loop(clamp(remaining, 0, chunk)):
                t, b = unravel((first + i * lanes.interleave).let(), field("L"))
                reader = self._reader(mask)
                self._read_shared(reader, [block for block, _, _ in sums], (b, d, t))
                for (block, indices, _), total in zip(sums, totals, strict=True):
                    total.add(reader.term(block.name, *indices, b, t))
            for (_, _, slot), total in zip(sums, totals, strict=True):
                lanes.store(matrix, [d, partial_sum, slot], total.get())

        def combine(at: list[Value], mask: Condition) -> None:
            d, partial_sum, slot = at
            total = constant(0.0, "float64")
            for i in range(_FAN_IN):
                other = (partial_sum + field("sums_left") * i).let()
                exists = (other < field("partial_sums")) & mask
                total += lanes.load(matrix, [d, other, slot], exists).cast("float64")
            lanes.store(matrix, at, total.cast(arithmetic().dtype))

        def over(name: str, partial_sums: str, last: int, body: Body, terms: int) -> Sweep:
            def extents() -> list[Int]:
                return [field("D"), field(partial_sums), last]

            name = self._name(name)
            return Sweep(name, extents, vector_axis=0, token_axis=1, body=body, terms=lambda: terms)

        sweeps = [over("sums", "partial_sums", 1, partial(add_up, narrow), chunk)]
        for name, size in sizes.items():
            if name not in narrow:
                sweeps.append(over(name, "partial_sums", size, partial(add_up, [name]), chunk))
        combining = over("totals", "sums_left", sum(sizes.values()), combine, 1)
        extents: list[Int] = [field("D"), field("partial_sums"), sum(sizes.values())]
        innermost = lanes.innermost(combining)
        matrix = Stored(program, "token_sums", arithmetic().dtype, extents, innermost)
        for name, slot in slots.items():
            self.places[name] = partial(lambda slot, d, k=0: (matrix, [d, 0, k + slot]), slot)

        def run() -> None:
            for sweep in sweeps:
                lanes.run(sweep)
            with while_(lambda: field("partial_sums") > 1):
                program.share("sums_left", ceil_div(field("partial_sums"), _FAN_IN))
                lanes.run(combining)
                program.share("partial_sums", field("sums_left"))

        return run

    def _write(self, blocks: list[Block]) -> None:
        program, first = self.program, blocks[0]
        may_be_rough = first.name == "out" and is_rough_without_residual(program.spec)

        def write(at: list[Value], mask: Condition) -> None:
            must_be_exact = not may_be_rough or Reader(program, self.known).given("residual")
            for is_exact in branches(must_be_exact):
                reader = self._reader(mask, precision=None if is_exact else Precision.HALF)
                if first.is_element_wise:
                    self._read_shared(reader, blocks, at)
                for block in blocks:
                    with when(self._is_given(block.name)):
                        reader.write(block.name, *at)

        def has_work(at: list[Value]) -> Condition:
            reader = self._reader(True)
            return ~all_of(~constant(reader.writes(block.name, *at), "bool") for block in blocks)

        with when(self._is_wanted(blocks)):
            self.lanes.run(replace(self._sweep(first, write), has_work=has_work))

"""Looking a request up once for a whole block, which is hundreds of instructions.

The block's first warp does it, and leaves what the others need in shared memory. All its loads of
indices start before the first is used, so it waits on memory once, or twice for a table of slots.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ...core.signatures import FLAGS, INDEX
from ...tracing.reader import Known, Reader
from ...tracing.statements import Memory, Variable, branches, choose, when, while_
from ...tracing.tensors import Tensor
from ...tracing.values import Int, Value, all_of, ceil_div, constant, maximum, minimum, select
from ..steps import Step
from .access import Pending, load_integer
from .ptx import WARP, barrier, count_lanes

Facts = dict[str, Value]
Indexed = Mapping[str, Callable[..., Value]]


def fetch_index(tensor: Tensor, indices: Sequence[Int]) -> Pending:
    """Start loading an entry of an index tensor, with no branch. Outside the tensor it is 0."""
    itemsize = tensor.program.field(f"{tensor.name}_itemsize")
    address = (tensor.address + tensor.offset(*indices) * itemsize).let()
    inside = all_of(tensor.size(axis) > index for axis, index in enumerate(indices)).let()
    dtypes = {4: "int32", 8: "int64"} | ({1: "bool"} if tensor.dtype == FLAGS else {})
    loaded = [load_integer(dtype, address, inside & itemsize.eq(n)) for n, dtype in dtypes.items()]
    return lambda: sum((value.cast("int64") for value in loaded), constant(0))


def _preloaded(tensor: Tensor, entries: Sequence[Sequence[Int]]) -> Callable[..., Value]:
    """A function that reads the index tensor. The loads of `entries` start now. A read compares its
    indices with each of them at run time, and loads afresh only if none matches."""
    started = [(entry, fetch_index(tensor, entry)) for entry in entries]

    def read(*indices: Int, rest: Sequence[tuple[Sequence[Int], Pending]] = started) -> Value:
        if not rest:
            return tensor.index(*indices)
        (entry, pending), *others = rest
        indices_match = [
            constant(a).eq(b) for a, b in zip(indices, entry, strict=True) if a is not b
        ]
        return choose(
            all_of(indices_match) if indices_match else True,
            pending,
            lambda: read(*indices, rest=others),
        )

    return (lambda *indices: read(*indices).ne(0)) if tensor.dtype == FLAGS else read


def preload_indices(step: Step, number: Value, known: Mapping[str, Known]) -> Indexed:
    """For each index tensor with an entry or a row for each request, unless it is known to be
    absent."""
    found = {}
    for name, argument in step.program.fields.arguments.items():
        may_be_given = known.get(f"has_{name}") is not False
        if argument.kind in (INDEX, FLAGS) and "T" not in argument.axes and may_be_given:
            entries: list[Sequence[Int]] = [(number, 0)[: len(argument.axes)]]
            if argument.axes == ("offsets",):
                entries += [[number + 1], [maximum(number - 1, 0).let()]]
            found[name] = _preloaded(Tensor(step.program, name), entries)
    return found


def offsets_passed_in_warp(offsets: Tensor, position: Value, lane: Value) -> Value:
    """How many of the rising `offsets` are at or before `position`. Each turn, the lanes of a whole
    warp try evenly spaced ones."""
    # The answer lies from `low` to `high`, inclusive. Absent offsets give 0.
    low = Variable(0)
    high = Variable(select(offsets.given, offsets.size(0), 0))
    with while_(lambda: low.get() < high.get()):
        spacing = ceil_div(high.get() - low.get(), WARP).let()
        tried = (low.get() + (lane + 1) * spacing - 1).let()
        entry = fetch_index(offsets, [tried])()
        passed = count_lanes((tried < high.get()) & (entry <= position))
        low.set(minimum(low.get() + passed * spacing, high.get()))
        high.set(minimum(low.get() + spacing - 1, high.get()))
    return low.get()


def look_up(
    step: Step, thread: Value, find: Callable[[dict[str, Known]], Facts], is_hot: bool
) -> Callable[[str], Value]:
    """The first warp runs `find`, which is told what is known of the call. The result gives every
    thread its facts, by name. With `is_hot`, a call with no rare argument has shorter code."""
    # By dtype, the shared memory and the names of what it holds.
    tables: dict[str, tuple[Memory, list[str]]] = {}
    conditions: set[str] = set()
    rare = step.rare_arguments if is_hot else ()
    with when(thread < WARP):
        for is_usual in branches(bool(rare) and all_of(map(step.lacks, rare))):
            found = find(step.absent(rare) if is_usual else {})
            with when(thread.eq(0)):
                for name, value in found.items():
                    if value.dtype == "bool":
                        conditions.add(name)
                    stored = value.cast("int32") if value.dtype == "bool" else value
                    if stored.dtype not in tables:
                        memory = Memory.allocate(stored.dtype, len(found), "facts", "shared")
                        tables[stored.dtype] = memory, []
                    memory, names = tables[stored.dtype]
                    if name not in names:
                        names.append(name)
                    memory.store(names.index(name), stored)
    barrier()

    def fact(name: str) -> Value:
        (value,) = (m.load(names.index(name)) for m, names in tables.values() if name in names)
        return value.ne(0).let() if name in conditions else value

    return fact


def preloading_reader(
    step: Step, number: Value, known: Mapping[str, Known], indexed: Indexed | None = None
) -> Reader:
    """For the request `number`, whose loads start now."""
    return step.reader(known, {**preload_indices(step, number, known), **(indexed or {})})

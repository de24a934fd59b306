"""The register tile that dense layers multiply in: some scalars by some vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ....core.targets import Target
from ....tracing.arithmetic import arithmetic
from ....tracing.program import Program
from ....tracing.statements import Memory, Variable, choose, loop
from ....tracing.values import Int, Value, bundle, ceil_div, clamp, maximum, minimum
from ...cpu.isa import cpu
from ...cpu.vectors import store_registers
from ..layer import even_parts

# Multiply-adds that make a thread worth waking.
_GRAIN = 1 << 18
# Each row of a tile may need a pointer, and x86 has few registers for them.
_MAX_ROWS = 8
# Its number, its start and its end.
Run = tuple[Value, Value, Value]


def registers(target: Target) -> int:
    return 16 if target.machine == "x86_64" and target.vector_bytes < 64 else 32


def channel_tiles(channels: int, rows: int, accumulators: int) -> tuple[int, int, int]:
    """With channels in the vectors: how many tiles hold them all, and their vectors and rows."""
    count, vectors = even_parts(-(-channels // cpu().lanes), accumulators // rows)
    return count, vectors, min(accumulators // vectors, _MAX_ROWS)


def reserve_threads(program: Program, work: Value, tasks: Int, sizes: Sequence[Int]) -> Value:
    """On the host: how many threads take `work` multiply-adds. Reserves each one's `own_memory`."""
    threads = clamp(minimum(work // _GRAIN, tasks), 1, program.threads()).let()
    program.scratch("panels", arithmetic().dtype, threads * sum(sizes))
    return threads


def own_memory(program: Program, part: Value, sizes: Sequence[Int]) -> list[Memory]:
    """One thread's share of the scratch `panels`, as arrays of these sizes."""
    own = program.memory("panels", arithmetic().dtype).after(part * sum(sizes))
    return [own.after(sum(sizes[:i])) for i in range(len(sizes))]


def pieces(begin: Value, end: Value, size: int) -> Iterator[tuple[Value, Value, Value]]:
    """Each piece of `size` that a range meets: its number, and the range, counted within it."""
    for number in loop(begin // size, ceil_div(end, size)):
        low, high = (clamp(edge - number * size, 0, size).let() for edge in (begin, end))
        yield number, low, high


def runs(first: Int, last: Value, depth: int) -> Iterator[Run]:
    """Even runs of at most `depth` terms, and at least one."""
    count = maximum(ceil_div(last - first, depth), 1).let()
    for number in loop(count):
        begin, end = ((first + (last - first) * i // count).let() for i in (number, number + 1))
        yield number, begin, end


def load_vectors(memory: Memory, offset: Value, count: int) -> Value:
    offset, lanes = offset.let(), cpu().lanes
    return bundle(memory.load(offset + i * lanes, lanes) for i in range(count))


def accumulate(
    run: Run,
    term: Callable[[Value], Callable[[int, Value], Value]],
    sums: Memory,
    places: Sequence[Value],
    vectors: int,
    unroll: int = 1,
) -> None:
    """Sum a run in registers, and add it to the earlier runs' sums, with a row at each place.

    The first run overwrites `sums`. A row has `vectors` vectors.
    `term(k)` loads what the rows share, and returns what adds term k to one row's total.
    """
    (run_index, begin, end), lanes = run, cpu().lanes
    totals = [Variable(arithmetic().zero().spread(lanes, vectors)) for _ in places]

    def add_term(k: Value) -> None:
        add = term(k)
        for row, total in enumerate(totals):
            total.set(add(row, total.get()))

    steps = ((end - begin) // unroll).let()
    for step in loop(steps):
        for i in range(unroll):
            add_term(begin + step * unroll + i)
    if unroll > 1:
        for k in loop(begin + steps * unroll, end):
            add_term(k)
    for place, total in zip(places, totals, strict=True):
        at, value = place.let(), total.get()
        value = choose(run_index > 0, lambda: value + load_vectors(sums, at, vectors), value)
        store_registers(sums, at, value)

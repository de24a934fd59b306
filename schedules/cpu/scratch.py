"""A thread's own memory: some vectors for each vector of its channel tile."""

from __future__ import annotations

from collections.abc import Callable

from ...tracing.arithmetic import itemsize
from ...tracing.statements import Memory, loop
from ...tracing.values import Int, Value, clamp, constant, maximum
from .isa import CACHE_LINE, cpu
from .tiling import Tiling

# LLVM keeps an array of so many vectors in registers, provided that its indices are constants.
_FEW_VECTORS = 16
# Threads are used only as far as all their scratch memory fits in this, for each element of x.
_BYTES_PER_ELEMENT, _BYTES_ANYWAY = 16, 64 << 20


def _on_stack(dtype: str, count: int) -> Memory:
    """Memory that starts on a cache line, which TVM's own allocations do not."""
    spare = Memory.allocate(dtype, count + CACHE_LINE, "own")
    return Memory.at(((spare.address() + (CACHE_LINE - 1)) & -CACHE_LINE).expr, dtype, "own")


class Scratch:
    """It is on the stack if a channel tile's size is known while tracing, and else on the heap."""

    def __init__(self, tiling: Tiling, part: Value) -> None:
        self.tiling = tiling
        self.part = part
        self.bytes_per_vector = 0

    def per_vector(self, dtype: str, count: int, at_most: Int | None = None) -> Memory:
        """`count` elements for each vector of a channel tile, or for `at_most` of them."""
        vectors = self.tiling.most_vectors
        if isinstance(at_most, int) and at_most <= _FEW_VECTORS:
            return _on_stack(dtype, count * at_most)
        if isinstance(vectors, int):
            return _on_stack(dtype, count * (at_most if isinstance(at_most, int) else vectors))
        field = self.tiling.program.field
        start = self.part * field("scratch_bytes") + vectors * self.bytes_per_vector
        self.bytes_per_vector += -(-count * itemsize(dtype) // CACHE_LINE) * CACHE_LINE
        return Memory.at((field("scratch") + start).expr, dtype, "own")


def run_workers(
    tiling: Tiling, name: str, parts: Int, body: Callable[[Scratch, Value, Value], None]
) -> None:
    """On the host: run `body(scratch, part, parts)` on at most `parts` threads.

    Scratch on the heap has a known size only once `body` has been traced. So `reserve` is traced
    after it, though it runs before it. The workers find that memory in the call's fields
    `scratch` (its address) and `scratch_bytes` (each thread's share).
    """
    program, made = tiling.program, list[Scratch]()
    needs_heap = not isinstance(tiling.most_vectors, int)
    if needs_heap:
        parts = clamp(parts, 1, program.threads()).let()
        program.fields.claim("scratch")
        program.fields.claim("scratch_bytes")

    def worker(part: Value, count: Value) -> None:
        cpu().align_stack()
        made.append(Scratch(tiling, part))
        body(made[0], part, count)
        if tiling.settings.stream:
            cpu().fence()

    def reserve(wanted: Int) -> Int:
        if not needs_heap:
            return wanted
        each = constant(tiling.most_vectors * made[0].bytes_per_vector).let()
        elements = program.field("B") * program.field("D") * program.field("L")
        affordable = (elements * _BYTES_PER_ELEMENT + _BYTES_ANYWAY) // maximum(each, 1)
        count = clamp(affordable, 1, wanted).let()
        program.share("scratch_bytes", each)
        program.scratch("scratch", "uint8", each * count)
        return count

    program.parallel(f"{name}{program.variant}", parts, worker, reserve)


class VectorTable:
    """`count` entries of `lanes` elements, for each vector of a channel tile."""

    def __init__(self, scratch: Scratch, dtype: str, count: int, lanes: int) -> None:
        self.count = count
        self.lanes = lanes
        vectors = scratch.tiling.most_vectors
        self._is_single = isinstance(vectors, int) and vectors == 1
        if self._is_single and count <= _FEW_VECTORS:
            self.memory = Memory.allocate(dtype, count * lanes, "own")
        else:
            self.memory = scratch.per_vector(dtype, count * lanes)

    def offset(self, vector: Int, entry: Int) -> Int:
        return ((0 if self._is_single else vector * self.count) + entry) * self.lanes

    def get(self, vector: Int, entry: Int) -> Value:
        return self.memory.load(self.offset(vector, entry), self.lanes)

    def set(self, vector: Int, entry: Int, value: Value) -> None:
        self.memory.store(self.offset(vector, entry), value.spread(self.lanes))

    def clear(self, vector: Int) -> None:
        for entry in range(self.count) if self.count <= _FEW_VECTORS else loop(self.count):
            self.set(vector, entry, constant(0.0, self.memory.dtype))

"""The instructions that feed and drive tensor cores. Addresses count bytes."""

from __future__ import annotations

from collections.abc import Sequence

from ....tracing.arithmetic import arithmetic
from ....tracing.statements import choose
from ....tracing.values import Value, bundle, constant, select
from ...cuda.isa import Gpu
from ...cuda.ptx import ptx, pure

# What one wide access moves, in 16-bit elements and in bytes.
CHUNK, CHUNK_BYTES = 8, 16
_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}


def sm() -> int:
    maths = arithmetic()
    assert isinstance(maths, Gpu)
    return maths.sm


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(first, first + count)) + "}"


def load_chunk(address: Value) -> list[Value]:
    return ptx(f"ld.global.nc.v4.b32 {_registers(0, 4)}, [%4]", ["uint32"] * 4, address)


def store_words(address: Value, words: Sequence[Value], space: str = "global") -> None:
    form = f"v{len(words)}.b32 [%0], {_registers(1, len(words))}" if words[1:] else "b32 [%0], %1"
    ptx(f"st.{space}.{form}", (), address, *words)


def store_ones(dtype: str, shared: Value) -> None:
    store_words(shared, [constant(_ONES[dtype], "uint32")] * 4, "shared")


def copy_chunk(shared: Value, source: Value, exists: Value, cached: bool) -> None:
    """Start a copy to shared memory, of zeros unless the source `exists`. Turing waits for it."""
    if sm() < 80:
        store_words(shared, list(choose(exists, lambda: bundle(load_chunk(source)), 0)), "shared")
        return
    size = select(exists, constant(CHUNK_BYTES, "uint32"), 0)
    text = f"cp.async.{'ca' if cached else 'cg'}.shared.global [%0], [%1], {CHUNK_BYTES}, %2"
    ptx(text, (), shared, source, size)


def commit_copies() -> None:
    if sm() >= 80:
        ptx("cp.async.commit_group")


def wait_for_copies(pending: int) -> None:
    """Until at most `pending` of the thread's committed groups are under way."""
    if sm() >= 80:
        ptx(f"cp.async.wait_group {pending}")


def load_matrices(shared: Value, transposed: bool) -> list[Value]:
    """Four 8 by 8 matrices. Each lane names one of their rows."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return ptx(f"{name} {_registers(0, 4)}, [%4]", ["uint32"] * 4, shared)


def mma(dtype: str, a: Sequence[Value], b: Sequence[Value], c: Value) -> Value:
    """c + a b, for 16 by 8 results. Turing takes half the depth at a time."""
    if sm() < 80 and len(b) == 2:
        return mma(dtype, a[2:], b[1:], mma(dtype, a[:2], b[:1], c))
    kind, size = _TYPES[dtype], len(b)
    name = f"mma.sync.aligned.m16n8k{8 * size}.row.col.f32.{kind}.{kind}.f32"
    groups = (0, 4), (4, 2 * size), (4 + 2 * size, size), (4 + 3 * size, 4)
    operands = ", ".join(_registers(*group) for group in groups)
    return bundle(ptx(f"{name} {operands}", ["float32"] * 4, *a, *b, *c))


def join(halves: Sequence[Value]) -> list[Value]:
    """16-bit elements, two to a word."""
    pairs = zip(halves[::2], halves[1::2], strict=True)
    return [pure("mov.b32 %0, {%1, %2}", "uint32", low, high) for low, high in pairs]


def narrow_words(dtype: str, values: Sequence[Value]) -> list[Value]:
    """Rounded to `dtype`, two to a word."""
    if sm() < 80:
        return join([arithmetic().narrow(value, dtype) for value in values])
    pairs = zip(values[::2], values[1::2], strict=True)
    text = f"cvt.rn.{_TYPES[dtype]}x2.f32 %0, %1, %2"
    return [pure(text, "uint32", high, low) for low, high in pairs]


def pick_halves(first: Value, second: Value, half: int) -> Value:
    """The low or the high halves of two words, as one word."""
    return pure(f"prmt.b32 %0, %1, %2, {0x7632 if half else 0x5410}", "uint32", first, second)

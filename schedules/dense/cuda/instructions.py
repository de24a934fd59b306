"""The instructions that feed and drive tensor cores. Addresses count bytes."""

from __future__ import annotations

from collections.abc import Sequence

from ....tracing.values import Value, bundle, select
from ...cuda.access import load_words, store_words
from ...cuda.isa import ACCESS_BYTES, PTX_TYPES, gpu
from ...cuda.ptx import ptx, word

# A packet is what one wide access moves: so many 16-bit elements, and so many words.
PACKET = ACCESS_BYTES // 2
PACKET_WORDS = ACCESS_BYTES // 4
_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}


def store_ones(dtype: str, shared: Value) -> None:
    store_words(shared, [word(_ONES[dtype])] * PACKET_WORDS, space="shared")


def copy_packet(shared: Value, source: Value, exists: Value, cached: bool) -> None:
    """Start a copy to shared memory, of zeros unless the source `exists`. Turing waits for it."""
    if gpu().sm < 80:
        store_words(shared, load_words(source, PACKET_WORDS, exists), space="shared")
        return
    size = select(exists, word(ACCESS_BYTES), 0)
    ptx(
        f"cp.async.{'ca' if cached else 'cg'}.shared.global", (), shared, source, ACCESS_BYTES, size
    )


def commit_copies() -> None:
    if gpu().sm >= 80:
        ptx("cp.async.commit_group")


def wait_for_copies(pending: int) -> None:
    """Until at most `pending` of the thread's committed groups are under way."""
    if gpu().sm >= 80:
        ptx("cp.async.wait_group", (), pending)


def load_matrices(shared: Value, transposed: bool) -> list[Value]:
    """Four 8 by 8 matrices. Each lane names one of their rows."""
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16"
    return ptx(name, ["uint32"] * 4, shared)


def mma(dtype: str, a: Sequence[Value], b: Sequence[Value], c: Value) -> Value:
    """c + a b, for 16 by 8 results. Turing takes half the depth at a time."""
    if gpu().sm < 80 and len(b) == 2:
        return mma(dtype, a[2:], b[1:], mma(dtype, a[:2], b[:1], c))
    kind = PTX_TYPES[dtype]
    name = f"mma.sync.aligned.m16n8k{8 * len(b)}.row.col.f32.{kind}.{kind}.f32"
    return bundle(ptx(name, ["float32"] * 4, *a, *b, *c))


def pick_halves(first: Value, second: Value, half: int) -> Value:
    """The low or the high halves of two words, as one word."""
    return ptx("prmt.b32", ["uint32"], first, second, word(0x7632 if half else 0x5410))[0]

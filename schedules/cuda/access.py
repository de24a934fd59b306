"""Loads and stores. A thread computes on scalars, and moves them up to 16 bytes at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...core.spec import STEP_OPS
from ...tracing.statements import Variable, branches, choose, otherwise, when
from ...tracing.tensors import Channels, Row, Tensor
from ...tracing.values import Condition, Int, Value, bundle, constant, select
from .isa import ACCESS_BYTES, gpu
from .ptx import each_item, ptx

# By dtype, the PTX type and the register of an integer that is loaded.
_INTEGERS = {"bool": ("u8", "uint32"), "int32": ("s32", "int32"), "int64": ("s64", "int64")}

# Waits for a load that has started, and gives its value.
Pending = Callable[[], Value]


def address_of(tensor: Tensor, offset: Int) -> Value:
    return (tensor.address + offset * tensor.itemsize).let("at")


def access_bytes(tensor: Tensor, count: int) -> int:
    """The size of each access to `count` adjacent elements, which is also its alignment."""
    size = count * tensor.itemsize
    largest_power_of_two_in_it = size & -size
    return min(largest_power_of_two_in_it, ACCESS_BYTES)


def _load_instruction() -> str:
    """A step's output may be its input, which the read-only cache would not see."""
    return "ld.global" if gpu().spec.op in STEP_OPS else "ld.global.nc"


def _of_words(count: int) -> str:
    return f"v{count}.b32" if count > 1 else "b32"


def load_words(
    address: Value, count: int, wanted: Condition = True, space: str = "global"
) -> list[Value]:
    name = f"{_load_instruction() if space == 'global' else f'ld.{space}'}.{_of_words(count)}"
    return ptx(name, ["uint32"] * count, address, wanted=wanted)


def store_words(
    address: Value, words: Sequence[Value], wanted: Condition = True, space: str = "global"
) -> None:
    ptx(f"st.{space}.{_of_words(len(words))}", (), address, *words, wanted=wanted)


def load_integer(dtype: str, address: Value, wanted: Condition) -> Value:
    kind, register = _INTEGERS[dtype]
    return ptx(f"{_load_instruction()}.{kind}", [register], address, wanted=wanted)[0]


def unpack(words: Sequence[Value], tensor: Tensor) -> list[Value]:
    return [element for word in words for element in gpu().unpack(word, tensor.dtype)]


def realign(words: Sequence[Value], skipped: Value, tensor: Tensor, size: int) -> list[Value]:
    """`words` without their first `skipped` bytes, which are fewer than `size`. `size` is at most
    16, and zeros fill in at the end."""
    words = list(words)
    zero = constant(0, "uint32")
    # First by whole words, one bit of their number at a time.
    for step in (2, 1):
        if 4 * step < size:
            moves = (skipped & 4 * step).ne(0).let()
            moved = [*words[step:], *[zero] * step]
            words = [select(moves, b, a).let() for a, b in zip(words, moved, strict=True)]
    if tensor.itemsize == 4:
        return words
    # Then by the bytes left over: a funnel shift of each word with the next, modulo 32 bits.
    bits = (skipped * 8).cast("uint32").let()
    following = bundle([*words[1:], zero])
    return list(each_item("shf.r.wrap.b32", "uint32", bundle(words), following, bits))


def fetch(tensor: Tensor, address: Value, count: int, wanted: Condition = True) -> Pending:
    """Start loading `count` adjacent elements. Unless `wanted`, they are zeros."""
    if tensor.dtype in _INTEGERS:
        mask = load_integer(tensor.dtype, address, wanted)
        return lambda: mask.cast("float32")
    size = access_bytes(tensor, count)
    addresses = [address + i for i in range(0, count * tensor.itemsize, size)]
    if size < 4:
        name = f"{_load_instruction()}.b16"
        halves = [ptx(name, ["uint16"], at, wanted=wanted)[0] for at in addresses]
        return lambda: gpu().widen(bundle(halves), tensor.dtype)
    words = [word for at in addresses for word in load_words(at, size // 4, wanted)]
    return lambda: bundle(unpack(words, tensor))


def write(tensor: Tensor, address: Value, value: Value, wanted: Condition = True) -> None:
    """Store the items of `value` as adjacent elements."""
    size = access_bytes(tensor, len(value))
    if size < 4:
        for i, half in enumerate(gpu().narrow(value, tensor.dtype)):
            ptx("st.global.b16", (), address + 2 * i, half, wanted=wanted)
        return
    words = gpu().pack(list(value), tensor.dtype)
    for i in range(0, len(words), size // 4):
        store_words(address + 4 * i, words[i : i + size // 4], wanted)


def prefetch(address: Value) -> None:
    """Into the L2 cache, which takes no registers."""
    ptx("prefetch.global.L2", (), address)


def aligned(tensor: Tensor, axis: int, count: int) -> Value:
    """On the host: whether every `count` elements along `axis` can be accessed together."""
    bits = tensor.address
    for other in range(len(tensor.axes)):
        if other != axis:
            bits |= tensor.stride(other) * tensor.itemsize
    return tensor.dense_along(axis) & (bits & (access_bytes(tensor, count) - 1)).eq(0)


def has_short_steps(tensor: Tensor, axis: int) -> Value:
    """On the host: whether the bytes of a step along `axis` fit in 32 bits."""
    step = tensor.stride(axis) * tensor.itemsize
    return (step < 1 << 31) & (step > -(1 << 31))


def packed(tensor: Tensor, columns: int, count: int) -> Value:
    """Whether the `columns` of every `count` channels can be accessed together."""
    bits = tensor.address
    for axis in range(tensor.channel_axis):
        bits |= tensor.stride(axis) * tensor.itemsize
    return tensor.packed(columns) & (bits & (access_bytes(tensor, columns * count) - 1)).eq(0)


def split_columns(block: Value, columns: int) -> list[Value]:
    return [bundle(list(block)[j::columns]) for j in range(columns)]


def join_columns(columns: Sequence[Value]) -> Value:
    return bundle(item for items in zip(*columns, strict=True) for item in items)


class ChannelVector(Channels):
    """A thread's `count` consecutive channels. `load` and `store` take tensors of any alignment."""

    def __init__(self, first: Value, count: int) -> None:
        super().__init__(first)
        self.count = count

    def zero(self) -> Value:
        return super().zero().spread(1, self.count)

    def _addresses(
        self, tensor: Tensor, row: Row, column: Int
    ) -> tuple[Value, list[Value], Condition]:
        """The first channel's address, each channel's, and whether one access takes them all."""
        first = address_of(tensor, tensor.locate(row, self.first, column))
        stride = tensor.stride(tensor.channel_axis)
        each = [first + stride * (i * tensor.itemsize) for i in range(self.count)]
        wide = stride.eq(1) & (first & (access_bytes(tensor, self.count) - 1)).eq(0)
        return first, each, wide if self.count > 1 else False

    def fetch(
        self, tensor: Tensor, row: Row, column: Int, is_aligned: bool, wanted: Condition = True
    ) -> Pending:
        """With no branch. The caller knows whether one access takes all the channels."""
        if not tensor.has_channels:
            return fetch(tensor, address_of(tensor, tensor.locate(row, 0, column)), 1, wanted)
        first, each, _ = self._addresses(tensor, row, column)
        if is_aligned:
            return fetch(tensor, first, self.count, wanted)
        started = [fetch(tensor, at, 1, wanted) for at in each]
        return lambda: bundle(pending() for pending in started)

    def write(
        self,
        tensor: Tensor,
        row: Row,
        column: Int,
        value: Value,
        is_aligned: bool,
        wanted: Condition = True,
    ) -> None:
        first, each, _ = self._addresses(tensor, row, column)
        value = value.spread(1, self.count)
        if is_aligned:
            write(tensor, first, value, wanted)
        else:
            for at, item in zip(each, value, strict=True):
                write(tensor, at, item, wanted)

    def load(self, tensor: Tensor, row: Row, column: Int) -> Value:
        return choose(
            self._addresses(tensor, row, column)[2],
            lambda: self.fetch(tensor, row, column, is_aligned=True)(),
            lambda: self.fetch(tensor, row, column, is_aligned=False)(),
        )

    def store(self, tensor: Tensor, row: Row, column: Int, value: Value) -> None:
        for is_aligned in branches(self._addresses(tensor, row, column)[2]):
            self.write(tensor, row, column, value, is_aligned)

    def columns(self, tensor: Tensor, count: int) -> list[Value]:
        """Of a tensor of (D, count)."""
        found = [Variable(self.zero()) for _ in range(count)]
        with when(packed(tensor, count, self.count)):
            at = address_of(tensor, self.first * count)
            block = fetch(tensor, at, count * self.count)()
            for column, value in zip(found, split_columns(block, count), strict=True):
                column.set(value)
        with otherwise():
            for j, column in enumerate(found):
                places = (tensor.offset(self.first + i, j) for i in range(self.count))
                column.set(bundle(map(tensor.load, places)))
        return [column.get() for column in found]

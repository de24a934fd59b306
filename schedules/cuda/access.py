"""Wide loads and stores. A thread computes on scalars, and moves them 16 bytes at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Memory, Variable, choose, extern, otherwise, when
from ...tracing.tensors import Channels, Tensor
from ...tracing.values import Condition, Int, Value, bundle, constant, shuffle, type_name

ACCESS_BYTES = 16


def _words(tensor: Tensor, count: int) -> int:
    """The 32-bit words in each access to `count` elements, or 0 where they fill no whole one."""
    size = count * tensor.itemsize
    return min(size & -size, ACCESS_BYTES) // 4


def _view(tensor: Tensor, offset: Value, words: int) -> Memory:
    return Memory.at(tensor.memory.pointer(offset), type_name("uint32", words), "wide")


def fetch(
    tensor: Tensor, offset: Value, stride: Value | None, count: int, wanted: Condition = True
) -> Callable[[], Value]:
    """Start loading `count` elements; the result converts them, so the wait can come later.

    No `stride` means that they are adjacent and aligned. Unless `wanted`, they are zeros.
    """
    words = 0 if stride is not None else _words(tensor, count)
    if not words:
        memory, step = tensor.memory, 1 if stride is None else stride
        stored = choose(
            wanted, lambda: bundle(memory.load(offset + step * i) for i in range(count)), 0
        )
        return lambda: arithmetic().widen(stored, tensor.dtype)

    def load() -> Value:
        view, found = _view(tensor, offset, words), []
        for i in range(count * tensor.itemsize // (4 * words)):
            vector = Value(view.load(i).items, "uint32", words)
            found += [vector if words == 1 else shuffle(vector, [j]) for j in range(words)]
        return bundle(found)

    loaded = choose(wanted, load, 0)

    def convert() -> Value:
        if tensor.itemsize == 4:
            return loaded.bits_as("float32")
        halves = bundle(half for word in loaded for half in (word & 0xFFFF, word >> 16))
        return arithmetic().widen(halves.cast("uint16"), tensor.dtype)

    return convert


def write(tensor: Tensor, offset: Value, stride: Value | None, value: Value) -> None:
    words = 0 if stride is not None else _words(tensor, len(value))
    stored = list(arithmetic().narrow(value, tensor.dtype))
    if not words:
        for i, item in enumerate(stored):
            tensor.memory.store(offset + (1 if stride is None else stride) * i, item)
        return
    if tensor.itemsize == 4:
        packed = [item.let().bits_as("uint32") for item in stored]
    else:
        pairs = zip(stored[::2], stored[1::2], strict=True)
        packed = [low.cast("uint32") | (high.cast("uint32") << 16) for low, high in pairs]
    view = _view(tensor, offset, words)
    for i in range(len(packed) // words):
        group = bundle(packed[i * words : (i + 1) * words])
        # As a plain assignment, NVRTC splits a 16-byte store into four.
        extern(
            "void", "__stwb", view.pointer(i), group if words == 1 else shuffle(group, range(words))
        )


def aligned_along(tensors: Sequence[Tensor], axis: int, count: int) -> Value:
    """On the host: whether every `count` elements along `axis` can be accessed together."""
    fits = constant(True, "bool")
    for tensor in tensors:
        size = min(count * tensor.itemsize, ACCESS_BYTES)
        bits = tensor.address
        for other in range(3):
            if other != axis:
                bits |= tensor.stride(other) * tensor.itemsize
        fits &= tensor.dense_along(axis) & (bits & (size - 1)).eq(0)
    return fits


class ChannelPack(Channels):
    """A thread's `count` consecutive channels, of tensors whose alignment it finds out itself."""

    def __init__(self, first: Value, count: int) -> None:
        super().__init__(first)
        self.count = count

    def zero(self) -> Value:
        return super().zero().spread(1, self.count)

    def _wide(self, tensor: Tensor, offset: Value, count: int, dense: Value) -> Condition:
        if count == 1 or not (words := _words(tensor, count)):
            return False
        return dense & ((tensor.address + offset * tensor.itemsize) & (4 * words - 1)).eq(0)

    def load(self, tensor: Tensor, row: Int, column: Int) -> Value:
        offset, stride = (
            tensor.locate(row, self.first, column).let(),
            tensor.stride(tensor.channel_axis),
        )
        return choose(
            self._wide(tensor, offset, self.count, stride.eq(1)),
            lambda: fetch(tensor, offset, None, self.count)(),
            lambda: fetch(tensor, offset, stride, self.count)(),
        )

    def store(self, tensor: Tensor, row: Int, column: Int, value: Value) -> None:
        offset, stride = (
            tensor.locate(row, self.first, column).let(),
            tensor.stride(tensor.channel_axis),
        )
        value = value.spread(1, self.count)
        with when(self._wide(tensor, offset, self.count, stride.eq(1))):
            write(tensor, offset, None, value)
        with otherwise():
            write(tensor, offset, stride, value)

    def columns(self, tensor: Tensor, row: Int, count: int) -> list[Value]:
        offset, size = tensor.locate(row, self.first, 0).let(), count * self.count
        found = [Variable(self.zero()) for _ in range(count)]
        with when(self._wide(tensor, offset, size, tensor.packed(count))):
            items = list(fetch(tensor, offset, None, size)())
            for j, column in enumerate(found):
                column.set(bundle(items[j::count]))
        with otherwise():
            for j, column in enumerate(found):
                column.set(self.load(tensor, row, j))
        return [column.get() for column in found]

    def put_columns(self, tensor: Tensor, row: Int, columns: Sequence[Value]) -> None:
        offset, count = tensor.locate(row, self.first, 0).let(), len(columns)
        with when(self._wide(tensor, offset, count * self.count, tensor.packed(count))):
            write(
                tensor,
                offset,
                None,
                bundle(i for items in zip(*columns, strict=True) for i in items),
            )
        with otherwise():
            for j, column in enumerate(columns):
                self.store(tensor, row, j, column)

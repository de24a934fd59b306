"""Wide loads and stores. A thread computes on scalars, and moves them 16 bytes at a time.

A load gives a function that converts what it loaded, so that the wait for it can come later.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...tracing.statements import Variable, choose, otherwise, when
from ...tracing.tensors import Channels, Row, Tensor
from ...tracing.values import Condition, Int, Value, bundle, constant, select
from .isa import gpu
from .ptx import ptx, pure

ACCESS_BYTES = 16
# How an operand `name[t]` that holds no floats is loaded, one element at a time.
_MASKS = {"bool": ("u8", "uint32"), "int32": ("s32", "int32"), "int64": ("s64", "int64")}
Later = Callable[[], Value]


def address_of(tensor: Tensor, offset: Int) -> Value:
    return (tensor.address + offset * tensor.itemsize).let("at")


def access_bytes(tensor: Tensor, count: int) -> int:
    """The size of each access to `count` adjacent elements, which is also its alignment."""
    size = count * tensor.itemsize
    return min(size & -size, ACCESS_BYTES)


def _words(count: int, first: int) -> tuple[str, str]:
    names = ", ".join(f"%{first + i}" for i in range(count))
    return (f"v{count}.b32", f"{{{names}}}") if count > 1 else ("b32", names)


def _if(wanted: Condition, text: str, results: Sequence[str], *operands: Value) -> list[Value]:
    """One instruction under a predicate, with no branch. Its results are otherwise 0."""
    if wanted is True:
        return ptx(text, results, *operands)
    test = f"%{len(results) + len(operands)}"
    guarded = f"{{ .reg .pred p; setp.ne.u32 p, {test}, 0; @p {text}; }}"
    flag = constant(wanted, "bool").cast("uint32")
    return ptx(guarded, [constant(0, dtype) for dtype in results], *operands, flag)


def _load(tensor: Tensor) -> str:
    """A step's output may be its input, which the read-only cache would not see."""
    return "ld.global" if tensor.program.spec.op in ("update", "serving") else "ld.global.nc"


def load_words(tensor: Tensor, address: Value, size: int, wanted: Condition) -> list[Value]:
    kind, registers = _words(count := size // 4, 0)
    return _if(
        wanted, f"{_load(tensor)}.{kind} {registers}, [%{count}]", ["uint32"] * count, address
    )


def unpack(words: Sequence[Value], tensor: Tensor) -> list[Value]:
    return [element for word in words for element in gpu().unpack(word, tensor.dtype)]


def realign(words: Sequence[Value], skipped: Value, tensor: Tensor, size: int) -> list[Value]:
    """`words` without their first `skipped` bytes, which are fewer than `size`."""
    words, zero = list(words), constant(0, "uint32")
    for step in (2, 1):
        if 4 * step < size:
            taken, later = (skipped & 4 * step).ne(0).let(), [*words[step:], *[zero] * step]
            words = [select(taken, b, a).let() for a, b in zip(words, later, strict=True)]
    if tensor.itemsize == 4:
        return words
    bits = (skipped * 8).cast("uint32").let()
    pairs = zip(words, [*words[1:], zero], strict=True)
    return [pure("shf.r.wrap.b32 %0, %1, %2, %3", "uint32", a, b, bits) for a, b in pairs]


def fetch(tensor: Tensor, address: Value, count: int, wanted: Condition = True) -> Later:
    """Start loading `count` adjacent elements. Unless `wanted`, they are zeros."""
    size, total = access_bytes(tensor, count), count * tensor.itemsize
    if tensor.dtype in _MASKS:
        kind, register = _MASKS[tensor.dtype]
        (mask,) = _if(wanted, f"{_load(tensor)}.{kind} %0, [%1]", [register], address)
        return lambda: mask.cast("float32")
    if size < 4:
        text = f"{_load(tensor)}.b16 %0, [%1]"
        halves = [_if(wanted, text, ["uint16"], address + i)[0] for i in range(0, total, 2)]
        return lambda: gpu().widen(bundle(halves), tensor.dtype)
    words = [
        w for i in range(0, total, size) for w in load_words(tensor, address + i, size, wanted)
    ]
    return lambda: bundle(unpack(words, tensor))


def write(tensor: Tensor, address: Value, value: Value, wanted: Condition = True) -> None:
    size = access_bytes(tensor, len(value))
    if size < 4:
        for i, half in enumerate(gpu().narrow(value, tensor.dtype)):
            _if(wanted, "st.global.b16 [%0], %1", (), address + 2 * i, half)
        return
    words, count = gpu().pack(value, tensor.dtype), size // 4
    kind, registers = _words(count, 1)
    for i in range(0, len(words), count):
        text = f"st.global.{kind} [%0], {registers}"
        _if(wanted, text, (), address + 4 * i, *words[i : i + count])


def prefetch(address: Value, wanted: Condition = True) -> None:
    _if(wanted, "prefetch.global.L2 [%0]", (), address)


def aligned(tensor: Tensor, axis: int, count: int) -> Value:
    """On the host: whether every `count` elements along `axis` can be accessed together."""
    bits = tensor.address
    for other in range(len(tensor.axes)):
        if other != axis:
            bits |= tensor.stride(other) * tensor.itemsize
    return tensor.dense_along(axis) & (bits & (access_bytes(tensor, count) - 1)).eq(0)


def packed(tensor: Tensor, columns: int, count: int) -> Value:
    """Whether the `columns` of every `count` channels can be accessed together."""
    bits = tensor.address | (tensor.stride(0) * tensor.itemsize if tensor.channel_axis else 0)
    return tensor.packed(columns) & (bits & (access_bytes(tensor, columns * count) - 1)).eq(0)


def split_columns(block: Value, columns: int) -> list[Value]:
    return [bundle(list(block)[j::columns]) for j in range(columns)]


def join_columns(columns: Sequence[Value]) -> Value:
    return bundle(item for items in zip(*columns, strict=True) for item in items)


class ChannelPack(Channels):
    """A thread's `count` consecutive channels, of tensors whose alignment it finds out itself."""

    def __init__(self, first: Value, count: int) -> None:
        super().__init__(first)
        self.count = count

    def zero(self) -> Value:
        return super().zero().spread(1, self.count)

    def _place(self, tensor: Tensor, row: Row, column: Int) -> tuple[Value, list[Value], Condition]:
        """The first channel's address, each channel's, and whether one access takes them all."""
        first = address_of(tensor, tensor.locate(row, self.first, column))
        stride = tensor.stride(tensor.channel_axis)
        each = [first + stride * (i * tensor.itemsize) for i in range(self.count)]
        wide = stride.eq(1) & (first & (access_bytes(tensor, self.count) - 1)).eq(0)
        return first, each, wide if self.count > 1 else False

    def load(self, tensor: Tensor, row: Row, column: Int) -> Value:
        first, each, wide = self._place(tensor, row, column)
        return choose(
            wide,
            lambda: fetch(tensor, first, self.count)(),
            lambda: bundle(later() for later in [fetch(tensor, at, 1) for at in each]),
        )

    def store(self, tensor: Tensor, row: Row, column: Int, value: Value) -> None:
        first, each, wide = self._place(tensor, row, column)
        value = value.spread(1, self.count)
        with when(wide):
            write(tensor, first, value)
        with otherwise():
            for at, item in zip(each, value, strict=True):
                write(tensor, at, item)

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

"""A call's arguments, as traced code sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from ..core.signatures import FLAGS, INDEX
from .arithmetic import arithmetic, itemsize, storage
from .program import Program
from .statements import Memory, choose, loop, otherwise, when
from .values import Condition, Int, Value, constant

# The indices before the channel's.
Row: TypeAlias = "Int | tuple[Int, ...]"


class Tensor:
    """One tensor argument. Its sizes and strides are run-time values."""

    def __init__(self, program: Program, name: str) -> None:
        argument = program.fields.arguments[name]
        self.program = program
        self.name = name
        self.axes = argument.axes
        self.dtype = argument.kind
        self.optional = argument.optional
        self.is_like_x = argument.is_like_x
        self.has_channels = argument.is_like_x or "D" in self.axes
        # Those of x that it has, if not all. Methods take a channel as x counts it.
        self.part = argument.channels

    @property
    def given(self) -> Value:
        return self.program.field(f"{self.name}_itemsize").ne(0)

    @property
    def address(self) -> Value:
        return self.program.field(self.name)

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def memory(self) -> Memory:
        return self.program.memory(self.name, storage(self.dtype))

    def stride(self, axis: int) -> Value:
        return self.program.field(f"{self.name}_stride{axis}")

    def stride_along(self, name: str) -> Value:
        return self.stride(self.axes.index(name))

    def size(self, axis: int) -> Value:
        size = self.axes[axis]
        return self.program.field(size) if isinstance(size, str) else constant(size)

    def dense_along(self, axis: int) -> Value:
        return self.stride(axis).eq(1) | self.size(axis).eq(1) | ~self.given

    def offset(self, *indices: Int) -> Value:
        terms = (self.stride(axis) * index for axis, index in enumerate(indices))
        return sum(terms, constant(0))

    @property
    def channel_axis(self) -> int:
        return 1 if self.part else self.axes.index("D")

    def covers(self, channel: Value, among: range | None = None) -> Condition:
        """Whether it has the channel. That is known while tracing if the channel is `among` some
        that lie between two edges of parts."""
        if not self.part:
            return True
        if among:
            return among.start in self.part
        return (channel >= self.part.start) & (channel < self.part.stop)

    def locate(self, row: Row, channel: Int, column: Int) -> Value:
        """The offset of an element of (rows, D, columns), (D, columns), (D,) or (rows, columns)."""
        rows = row if isinstance(row, tuple) else (row,)
        if not self.has_channels:
            return self.offset(*rows, column)
        own = channel - self.part.start if self.part else channel
        return self.offset(*(*rows[: self.channel_axis], own, column)[: len(self.axes)])

    def get(self, indices: Sequence[Int | Channels]) -> Value:
        """One element, or several channels of it."""
        at = cast("Sequence[Int]", indices)
        for axis, index in enumerate(indices):
            if isinstance(index, Channels):
                column = at[axis + 1] if axis + 1 < len(at) else 0
                return index.load(self, tuple(at[:axis]), column)
        if self.dtype in (INDEX, FLAGS):
            return self.index(*at).ne(0) if self.dtype == FLAGS else self.index(*at)
        return self.load(self.offset(*at))

    def put(self, indices: Sequence[Int], value: Value) -> None:
        offset = self.offset(*indices).let()
        if self.dtype != INDEX:
            self.store(offset, value)
            return
        with when(self.program.field(f"{self.name}_itemsize").eq(8)):
            self.program.memory(self.name, "int64").store(offset, value)
        with otherwise():
            self.program.memory(self.name, "int32").store(offset, value.cast("int32"))

    def packed(self, columns: int) -> Value:
        """Whether `columns` columns of one channel are followed at once by the next channel's."""
        axis = self.channel_axis
        return self.stride(axis).eq(columns) & self.dense_along(axis + 1)

    def load(self, offset: Int, lanes: int = 1) -> Value:
        return arithmetic().widen(self.memory.load(offset, lanes), self.dtype)

    def store(self, offset: Int, value: Value) -> None:
        self.memory.store(offset, arithmetic().narrow(value, self.dtype))

    def index(self, *indices: Int) -> Value:
        """An entry of an index tensor, whichever integer type it has."""
        itemsize, offset = self.program.field(f"{self.name}_itemsize"), self.offset(*indices).let()

        def read(dtype: str) -> Callable[[], Value]:
            return lambda: self.program.memory(self.name, dtype).load(offset).cast("int64")

        def integer() -> Value:
            return choose(itemsize.eq(8), read("int64"), read("int32"))

        return choose(itemsize.eq(1) if self.dtype == FLAGS else False, read("uint8"), integer)

    def index_or(self, default: Int, *indices: Int, unless: Condition = False) -> Value:
        return choose(self.given & ~constant(unless, "bool"), lambda: self.index(*indices), default)


class Channels:
    """The channels that are computed together: here one. Templates put a vector in its place.

    A tensor's axes after the channels' are its *columns*: tokens, taps, or the samples of a state.
    """

    def __init__(self, first: Value) -> None:
        self.first = first

    def zero(self) -> Value:
        return arithmetic().zero()

    def load(self, tensor: Tensor, row: Row, column: Int) -> Value:
        return tensor.load(tensor.locate(row, self.first, column))

    def store(self, tensor: Tensor, row: Row, column: Int, value: Value) -> None:
        tensor.store(tensor.locate(row, self.first, column), value)

    def at(self, row: Int, column: Int) -> Callable[[Tensor], Value]:
        """Loads any of a formula's operands at one token."""
        return lambda tensor: (
            self.load(tensor, row, column)
            if tensor.has_channels
            else tensor.load(tensor.locate(row, 0, column))
        )

    def load_columns(
        self, tensor: Tensor, row: Int, count: int, take: Callable[[Int, Value], None]
    ) -> None:
        for column in loop(count):
            take(column, self.load(tensor, row, column))

    def store_columns(
        self, tensor: Tensor, row: Int, count: int, give: Callable[[Int], Value]
    ) -> None:
        """Column j is stored only after `give` has been asked for columns 0 to j."""
        for column in loop(count):
            self.store(tensor, row, column, give(column))


@dataclass(frozen=True)
class Stage:
    """Work with no template: `body(row, channels, column)` at every point of `extents()`, in any
    order or at once."""

    name: str
    extents: Callable[[], tuple[Int, Int, Int]]
    body: Callable[[Value, Channels, Value], None]
    wanted: Callable[[], Condition] = lambda: True
    # The work at one point, in multiply-adds; it decides when threads pay.
    cost: int = 1

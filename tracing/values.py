"""TensorIR expressions with Python's operators, and the function that they are traced into."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeAlias

from tvm import ir, tirx

Operand: TypeAlias = "Value | int | float"
Int: TypeAlias = "Value | int"
Condition: TypeAlias = "Value | bool"


class Trace:
    """The statements of one function, collected while its Python body runs."""

    _active: ClassVar[list[Trace]] = []

    def __init__(self, arithmetic: Any, hides_values: bool = False) -> None:
        self.arithmetic = arithmetic
        # Whether `Value.let` passes each value through memory.
        self.hides_values = hides_values
        # What must stand at the top of the function: allocations, and loads of its arguments.
        self.prologue: list[Any] = []
        # The statements so far of the function, and of each loop or branch that is still open.
        self.scopes: list[list[Any]] = [[]]

    @classmethod
    def current(cls) -> Trace:
        return cls._active[-1]

    @contextmanager
    def activate(self) -> Iterator[None]:
        self._active.append(self)
        try:
            yield
        finally:
            self._active.pop()


def emit(statement: Any) -> None:
    Trace.current().scopes[-1].append(statement)


@contextmanager
def emitting_into(statements: list[Any]) -> Iterator[list[Any]]:
    """Within it, `statements` is the innermost scope."""
    scopes = Trace.current().scopes
    scopes.append(statements)
    yield statements
    scopes.pop()


def type_name(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def declare(dtype: str, count: int, name: str, scope: str) -> Any:
    shape = (tirx.const(count, "int64"),)
    return tirx.decl_buffer(shape, dtype, name, scope=scope, data_alignment=32, layout=None)


def _through_memory(expr: Any, dtype: str) -> Any:
    """Hide `expr` from TVM's LLVM back end, which would substitute it into every later use, in time
    that grows exponentially. LLVM removes the detour."""
    if isinstance(expr, ir.TensorLoad):
        return expr
    cell, zero = declare(dtype, 1, "named", "local"), [tirx.const(0, "int64")]
    Trace.current().prologue.append(tirx.AllocBuffer(cell))
    emit(tirx.BufferStore(cell, expr, zero))
    return tirx.BufferLoad(cell, zero)


class Value:
    """A bundle: one or more expressions of one type, each a scalar or a vector of `lanes`.

    Operators apply to every item, and broadcast scalars and single items. So one formula serves a
    lone element, a thread's channels on a GPU and an unrolled block of vectors on a CPU.
    """

    __slots__ = ("dtype", "items", "lanes")

    def __init__(self, items: Iterable[Any], dtype: str, lanes: int = 1) -> None:
        self.items = tuple(items)
        self.dtype = dtype
        self.lanes = lanes

    @property
    def expr(self) -> Any:
        (only,) = self.items
        return only

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Value]:
        return (Value([item], self.dtype, self.lanes) for item in self.items)

    def __bool__(self) -> bool:
        raise TypeError("A traced value is not known yet: use when() or select().")

    def let(self, name: str = "v") -> Value:
        """Evaluate here, once."""
        if self.dtype == "bool" and self.lanes > 1:
            # TVM can neither name a vector of bools, nor load one as it has stored it.
            return self
        names = [tirx.Var(name, self.type) for _ in self.items]
        for var, item in zip(names, self.items, strict=True):
            opaque = "float" in self.dtype and isinstance(item, ir.Call)
            if Trace.current().hides_values and not opaque:
                item = _through_memory(item, self.type)
            emit(tirx.Bind(var, item))
        return Value(names, self.dtype, self.lanes)

    def spread(self, lanes: int, count: int = 1) -> Value:
        """Broadcast to at least `lanes` lanes and `count` items."""
        items = self.items
        if self.lanes >= lanes and len(items) >= count:
            return self
        if self.lanes < lanes:
            items = tuple(tirx.Broadcast(item, lanes) for item in items)
        return Value(
            items * count if len(items) == 1 else items, self.dtype, max(lanes, self.lanes)
        )

    def like(self, other: Value) -> Value:
        return self.spread(other.lanes, len(other))

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        return apply(lambda a: tirx.Cast(type_name(dtype, self.lanes), a), self, dtype=dtype)

    def bits_as(self, dtype: str, lanes: int | None = None) -> Value:
        lanes = lanes or self.lanes
        items = (tirx.reinterpret(type_name(dtype, lanes), item) for item in self.items)
        return _settled(Value(items, dtype, lanes))

    def __add__(self, other: Operand) -> Value:
        return self if _is(other, 0, self) else apply(tirx.Add, self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is(other, 0, self) else apply(tirx.Sub, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply(tirx.Sub, other, self)

    def __mul__(self, other: Operand) -> Value:
        if _is(other, 0, self):
            return constant(0, self.dtype)
        return self if _is(other, 1, self) else apply(tirx.Mul, self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply(tirx.Div, self, other)

    def __floordiv__(self, other: Int) -> Value:
        """Division as in C, which floors only when both sides are non-negative."""
        return self if _is(other, 1, self) else apply(tirx.Div, self, other)

    def __mod__(self, other: Int) -> Value:
        return apply(tirx.Mod, self, other)

    def __lshift__(self, other: Int) -> Value:
        return apply(tirx.LShift, self, other)

    def __rshift__(self, other: Int) -> Value:
        return apply(tirx.RShift, self, other)

    def __and__(self, other: Int) -> Value:
        if other is True:
            return self
        return apply(tirx.And if self.dtype == "bool" else tirx.BitwiseAnd, self, other)

    def __or__(self, other: Int) -> Value:
        if other is False:
            return self
        return apply(tirx.Or if self.dtype == "bool" else tirx.BitwiseOr, self, other)

    def __invert__(self) -> Value:
        return apply(tirx.Not, self)

    def __lt__(self, other: Operand) -> Value:
        return apply(tirx.LT, self, other, dtype="bool")

    def __le__(self, other: Operand) -> Value:
        return apply(tirx.LE, self, other, dtype="bool")

    def __gt__(self, other: Operand) -> Value:
        return apply(tirx.GT, self, other, dtype="bool")

    def __ge__(self, other: Operand) -> Value:
        return apply(tirx.GE, self, other, dtype="bool")

    def eq(self, other: Operand) -> Value:
        return apply(tirx.EQ, self, other, dtype="bool")

    def ne(self, other: Operand) -> Value:
        return apply(tirx.NE, self, other, dtype="bool")

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__


def _is(operand: Operand, number: int, partner: Value) -> bool:
    return isinstance(operand, int) and operand == number and "int" in partner.dtype


def _settled(value: Value) -> Value:
    # Naming every float result keeps the IR linear in the number of operations.
    return value.let() if "float" in value.dtype else value


def constant(number: Operand, dtype: str = "int64") -> Value:
    return number if isinstance(number, Value) else Value([tirx.const(number, dtype)], dtype)


def matched(operands: Sequence[Operand], lanes: int = 1, count: int = 1) -> list[Value]:
    """The operands as values of one shape. Python numbers take the type of the first value."""
    dtype = next((o.dtype for o in operands if isinstance(o, Value)), "int64")
    values = [constant(operand, dtype) for operand in operands]
    for value in values:
        lanes, count = max(lanes, value.lanes), max(count, len(value.items))
    return [value.spread(lanes, count) for value in values]


def apply(node: Callable[..., Any], *operands: Operand, dtype: str | None = None) -> Value:
    """Build `node` item by item."""
    values = matched(operands)
    items = [node(*row) for row in zip(*(value.items for value in values), strict=True)]
    return _settled(Value(items, dtype or values[0].dtype, values[0].lanes))


def select(condition: Condition, yes: Operand, no: Operand) -> Value:
    """Both sides are evaluated; the one not chosen has no effect on the result, even if NaN."""
    if isinstance(condition, bool):
        return matched([yes, no])[0 if condition else 1]
    a, b = matched([yes, no], condition.lanes, len(condition))
    rows = zip(condition.like(a).items, a.items, b.items, strict=True)
    return _settled(Value([tirx.Select(*row) for row in rows], a.dtype, a.lanes))


def minimum(a: Operand, b: Operand) -> Value:
    return apply(tirx.Min, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return apply(tirx.Max, a, b)


def clamp(value: Operand, low: Operand, high: Operand) -> Value:
    return maximum(minimum(value, high), low)


def ceil_div(a: Int, b: Int) -> Value:
    return (constant(a) + (b - 1)) // b


def all_of(conditions: Iterable[Condition]) -> Value:
    return constant(functools.reduce(operator.and_, conditions, True), "bool")


def bundle(values: Iterable[Value]) -> Value:
    """The items of all `values`, as one value."""
    parts = list(values)
    return Value((item for part in parts for item in part.items), parts[0].dtype, parts[0].lanes)


def unravel(number: Value, *extents: Int) -> list[Value]:
    """Indices from the fastest to the slowest, which has no extent given."""
    indices = []
    for extent in extents:
        quotient = (number // extent).let()
        indices.append((number - quotient * extent).let())
        number = quotient
    return [*indices, number]


def shuffle(sources: Value, picks: Iterable[int]) -> Value:
    """One vector of the picked lanes, counted across all items of `sources`."""
    indices = [tirx.const(pick, "int32") for pick in picks]
    # TVM refuses a result with more lanes than its sources have.
    vectors = list(sources.items) * -(-len(indices) // (sources.lanes * len(sources)))
    return _settled(Value([tirx.Shuffle(vectors, indices)], sources.dtype, len(indices)))


def lane_numbers(lanes: int) -> Value:
    return Value([tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)], "int32", lanes)

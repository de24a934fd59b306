"""Loops, branches, variables and memory for traced TensorIR."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from tvm import ir, tirx

from .values import (
    Condition,
    Int,
    Operand,
    Trace,
    Value,
    constant,
    declare,
    emit,
    emitting_into,
    matched,
    type_name,
)

# Arguments are flat views of the caller's memory; their real extents are run-time values.
_UNBOUNDED = 1 << 60
_Choice = TypeVar("_Choice")


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(tirx.const(0, "int32"))


@contextmanager
def _scope(wrap: Callable[[Any], Any]) -> Iterator[None]:
    with emitting_into([]) as body:
        yield
    emit(wrap(sequence(body)))


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    test = constant(condition, "bool").expr
    with _scope(lambda body: tirx.IfThenElse(test, body, None)):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """The other branch of the `when` just before."""
    branch = Trace.current().scopes[-1].pop()
    with _scope(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body)):
        yield


def first_of(conditions: Mapping[_Choice, Condition], last: _Choice) -> Iterator[_Choice]:
    """A chain of branches: each choice where its condition is the first to hold, or else `last`."""
    if not conditions:
        yield last
        return
    choice, *others = conditions
    with when(conditions[choice]):
        yield choice
    with otherwise():
        yield from first_of({other: conditions[other] for other in others}, last)


def branches(condition: Condition) -> Iterator[bool]:
    """True inside the branch in which `condition` holds, and then False inside the other."""
    if isinstance(condition, bool):
        yield condition
    else:
        yield from first_of({True: condition}, False)


def loop(*bounds: Int, name: str = "i") -> Iterator[Value]:
    """A run-time `range(stop)` or `range(start, stop)`. A `for` over it traces its body once."""
    start, stop = bounds if len(bounds) == 2 else (0, *bounds)
    if isinstance(stop, int) and isinstance(start, int) and stop <= start:
        return
    var = tirx.Var(name, "int64")
    count = (constant(stop) - start).let("count").expr
    zero = tirx.const(0, "int64")
    with _scope(lambda body: tirx.For(var, zero, count, tirx.ForKind.SERIAL, body)):
        yield Value([var], "int64") + start


@contextmanager
def until(position: Variable, stop: Int) -> Iterator[Value]:
    """Repeat while `position` is below `stop`. The body advances it."""
    test = tirx.LT(position.peek(), constant(stop).expr)
    with _scope(lambda body: tirx.While(test, body)):
        yield position.get()


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    """`condition` is traced before the loop, and again at the end of its body."""
    holds = Variable(condition())
    with _scope(lambda body: tirx.While(holds.peek(), body)):
        yield
        holds.set(condition())


def pointer_type(dtype: str, scope: str = "global") -> Any:
    return ir.PointerType(ir.PrimType(dtype), scope)


class Memory:
    """A flat array. Loads and stores take `lanes` consecutive elements."""

    def __init__(self, buffer: Any, dtype: str) -> None:
        self.buffer = buffer
        self.dtype = dtype

    @classmethod
    def allocate(cls, dtype: str, count: int, name: str = "local", scope: str = "local") -> Memory:
        buffer = declare(dtype, max(count, 1), name, scope)
        Trace.current().prologue.append(tirx.AllocBuffer(buffer))
        return cls(buffer, dtype)

    @classmethod
    def at(cls, address: Any, dtype: str, name: str, into: list[Any] | None = None) -> Memory:
        """A view of the memory at `address`: a pointer, or an int64 expression."""
        buffer = declare(dtype, _UNBOUNDED, name, "global")
        declaration = tirx.DeclBuffer(buffer, data=tirx.reinterpret(pointer_type(dtype), address))
        (Trace.current().scopes[-1] if into is None else into).append(declaration)
        return cls(buffer, dtype)

    def after(self, offset: Int) -> Memory:
        """A view that begins at `offset`."""
        return Memory.at(self.pointer(offset), self.dtype, "rest")

    def _index(self, offset: Int, lanes: int) -> list[Any]:
        first = constant(offset).expr
        return [first if lanes == 1 else tirx.Ramp(first, tirx.const(1, "int64"), lanes)]

    def load(self, offset: Int, lanes: int = 1) -> Value:
        load = tirx.BufferLoad(self.buffer, self._index(offset, lanes))
        return Value([load], self.dtype, lanes).let()

    def store(self, offset: Int, value: Operand) -> None:
        value = constant(value, self.dtype)
        emit(tirx.BufferStore(self.buffer, value.expr, self._index(offset, value.lanes)))

    def pointer(self, offset: Int = 0) -> Any:
        return tirx.address_of(tirx.BufferLoad(self.buffer, self._index(offset, 1)))

    def address(self, offset: Int = 0) -> Value:
        return Value([tirx.reinterpret("uint64", self.pointer(offset))], "uint64").cast("int64")


class Variable:
    """A value that can be assigned again. The first assignment fixes its type."""

    def __init__(self, initial: Operand | None = None) -> None:
        self._cells: list[Memory] = []
        if initial is not None:
            self.set(initial)

    def set(self, operand: Operand) -> None:
        if not self._cells:
            self._form = constant(operand)
            kind = type_name(self._form.dtype, self._form.lanes)
            self._cells = [Memory.allocate(kind, 1, "var") for _ in self._form.items]
        value = constant(operand, self._form.dtype).like(self._form)
        for cell, item in zip(self._cells, value.items, strict=True):
            emit(tirx.BufferStore(cell.buffer, item, [tirx.const(0, "int64")]))

    def _loads(self) -> Value:
        loads = (tirx.BufferLoad(cell.buffer, [tirx.const(0, "int64")]) for cell in self._cells)
        return Value(loads, self._form.dtype, self._form.lanes)

    def peek(self) -> Any:
        """An expression that reads the variable each time it is evaluated."""
        return self._loads().expr

    def get(self) -> Value:
        return self._loads().let()

    def add(self, amount: Operand) -> None:
        self.set(self.get() + amount)


def choose(
    condition: Condition, yes: Callable[[], Operand], no: Callable[[], Operand] | Operand
) -> Value:
    """Evaluate only the side that is chosen."""
    other = no if callable(no) else lambda: no
    if isinstance(condition, bool):
        return constant(yes() if condition else other())
    with emitting_into([]) as if_true:
        first = yes()
    with emitting_into([]) as if_false:
        second = other()
    # Either side may be the wider one, so neither is stored until both are known.
    result = Variable()
    for branch, value in zip((if_true, if_false), matched([first, second]), strict=True):
        with emitting_into(branch):
            result.set(value)
    emit(tirx.IfThenElse(condition.expr, sequence(if_true), sequence(if_false)))
    return result.get()


def extern(dtype: str, name: str, *arguments: Any) -> Value:
    """Call a function by its symbol, here and once."""
    exprs = [constant(a).expr if isinstance(a, (Value, int)) else a for a in arguments]
    call = tirx.call_extern(dtype, name, *exprs)
    if dtype == "void":
        emit(tirx.Evaluate(call))
        return constant(0)
    return Value([call], dtype).let()

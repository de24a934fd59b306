"""Evaluating blocks for several channels at once: a CPU's vector, or a GPU thread's few items.

A channel index is then a vector of integers, and so is a condition on it. Such a condition becomes
a *mask*, and a load touches only the lanes that its mask has.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...core.signatures import FLAGS, INDEX
from ...tracing.arithmetic import Precision, arithmetic
from ...tracing.program import Program
from ...tracing.reader import Known, Reader
from ...tracing.statements import choose, loop
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Trace, Value, constant, emitting_into, select

# A sum of up to so many terms is unrolled.
_UNROLLED = 8

Body = Callable[[list[Value], Condition], None]


def is_vector(value: object) -> bool:
    return isinstance(value, Value) and value.lanes * len(value) > 1


def in_memory_order(axes: int, innermost: int) -> list[int]:
    """From the fastest axis to the slowest."""
    return [innermost, *(axis for axis in reversed(range(axes)) if axis != innermost)]


@dataclass(frozen=True)
class Sweep:
    """`body(indices, mask)` at every point of `extents()`, in any order or at once.

    `extents` is traced both on the host and in the worker, which share no values.
    """

    name: str
    extents: Callable[[], Sequence[Int]]
    vector_axis: int | None
    # Channel-first, this axis is the contiguous one.
    token_axis: int
    body: Body
    # Whether any channel at these indices has work to do.
    has_work: Callable[[list[Value]], Condition] = lambda indices: True
    # How many terms a point adds up.
    terms: Callable[[], Int] = lambda: 1


class Stored(Tensor):
    """Scratch memory, as a tensor whose axis `innermost` is contiguous. It is made on the host."""

    def __init__(
        self,
        program: Program,
        name: str,
        dtype: str,
        extents: Sequence[Int],
        innermost: int,
        wanted: Condition = True,
    ) -> None:
        self.program, self.name, self.dtype, self.innermost = program, name, dtype, innermost
        size = constant(1)
        for axis in in_memory_order(len(extents), innermost):
            program.share(f"{name}_stride{axis}", size)
            size = (size * extents[axis]).let()
        program.scratch(name, dtype, select(wanted, size, 0))

    def stride(self, axis: int) -> Value:
        return constant(1) if axis == self.innermost else super().stride(axis)

    def read(self, indices: Sequence[Int]) -> Value:
        """A flag or an index."""
        found = self.memory.load(self.offset(*indices))
        return found.ne(0) if self.dtype == "bool" else found


@dataclass(frozen=True)
class ChannelSums:
    """Blocks of one shape, which each add up `count()` terms over channels at every point."""

    sweep: Sweep
    count: Callable[[], Int]
    # For the indices of a point and then of a term, and a mask: each block's term.
    terms: Callable[[list[Int], Condition], list[Value]]
    results: list[Stored]


class Lanes(ABC):
    """A device's sweeps and its loads of vectors. A vector has `count` channels."""

    # The choices of `count`, and of a chunk's tokens, with the default first.
    counts: tuple[int, ...]
    chunks: tuple[int, ...]
    # How many chunks take the tokens of a stretch in turn.
    interleave = 1
    # Whether a call with no rare argument gets code of its own, which has masks for branches.
    avoids_branches = False

    def __init__(self, program: Program, count: int) -> None:
        self.program, self.count = program, count

    @abstractmethod
    def run(self, sweep: Sweep) -> None:
        """On the host."""

    @abstractmethod
    def innermost(self, sweep: Sweep) -> int:
        """The axis that should be contiguous in what the sweep stores."""

    @abstractmethod
    def sum_channels(self, sums: ChannelSums) -> Callable[[], None]:
        """On the host: reserve what they need, and give what runs them. A forward pass or a step
        adds in the `sum_order` of its templates."""

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """On the host, around all the sweeps."""
        yield

    @abstractmethod
    def any_of(self, mask: Value) -> Value: ...

    @abstractmethod
    def quotient(self, channels: Value, divisor: Int) -> Value:
        """Both are from 0 to 2**31."""

    @abstractmethod
    def load(self, tensor: Tensor, indices: Sequence[Int], mask: Condition) -> Value: ...

    @abstractmethod
    def store(self, tensor: Tensor, indices: Sequence[Int], value: Value) -> None: ...


# For each block that is in memory, its tensor and the indices there of an element.
Places = Mapping[str, Callable[..., tuple[Stored, Sequence[Int]]]]


class VectorReader(Reader):
    """With `masks_all`, even a condition that all lanes share is a mask, and not a branch."""

    def __init__(
        self,
        lanes: Lanes,
        mask: Condition,
        places: Places,
        known: Mapping[str, Known],
        precision: Precision,
        indexed: Mapping[str, Callable[..., Value]],
        masks_all: bool,
    ) -> None:
        super().__init__(lanes.program, known, None, precision, indexed)
        self.lanes, self.mask, self.places, self.masks_all = lanes, mask, places, masks_all

    def _evaluate(self, name: str, indices: Sequence[Any]) -> Any:
        if name not in self.places:
            return super()._evaluate(name, indices)
        stored, at = self.places[name](*indices)
        if "float" in stored.dtype:
            return self.lanes.load(stored, at, self.mask)
        return stored.read(at)

    def _get(self, tensor: Tensor, indices: Sequence[Any]) -> Value:
        if tensor.dtype in (INDEX, FLAGS):
            return tensor.get(indices)
        return self.lanes.load(tensor, indices, self.mask)

    def _put(self, tensor: Tensor, indices: Sequence[Any], value: Value) -> None:
        if tensor.dtype == INDEX:
            tensor.put(indices, value)
        else:
            self.lanes.store(tensor, indices, value)

    def _turns(self, count: Int) -> Iterator[Int]:
        return iter(range(count)) if isinstance(count, int) and count <= _UNROLLED else loop(count)

    def _translate(self, expr: Any, scope: dict[Any, Any]) -> Any:
        if isinstance(expr, tirx.FloorDiv) and is_vector(channels := self._trace(expr.a, scope)):
            return self.lanes.quotient(channels, self._trace(expr.b, scope))
        return super()._translate(expr, scope)

    def _choose(
        self, condition: Value, yes: Callable[[], Value], no: Callable[[], Value], is_real: bool
    ) -> Value:
        if not is_real or not (self.masks_all or is_vector(condition)):
            return super()._choose(condition, yes, no, is_real)
        condition = condition.let()
        return select(condition, self._masked(condition, yes), self._masked(~condition, no))

    def _masked(self, condition: Value, side: Callable[[], Value]) -> Value:
        outer, self.mask = self.mask, (condition & self.mask).let()
        if self.masks_all:
            # In a scope of its own, so that nothing outside it uses what was loaded under the mask.
            with emitting_into([]) as statements:
                value = side()
            Trace.current().scopes[-1] += statements
        else:
            value = choose(self.lanes.any_of(self.mask), side, arithmetic().zero())
        self.mask = outer
        return value

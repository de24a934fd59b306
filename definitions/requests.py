"""One step of a request that keeps its history in a pool. `update` and `serving` plan these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..core.errors import Error, InvalidValueError
from ..tracing.program import Program
from ..tracing.statements import Memory, Variable, choose, loop, otherwise, when
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Condition, Int, Value, constant, maximum, select
from .filter import Filter


@dataclass(frozen=True)
class Write:
    """Columns [end - count, end) of `slot` become the samples before local position `upto`."""

    slot: Value
    end: Value
    count: Value
    upto: Value
    wanted: Value


@dataclass(frozen=True)
class Request:
    """Tokens [start, start + length) of `row`. Position -1 is column `past - 1` of `source`."""

    row: Value
    start: Value
    length: Value
    live: Value
    source: Value
    past: Value
    # The history is zeros, whatever the source holds.
    empty: Value
    # How many of the first outputs are zeroed before the residual is added.
    muted: Value
    writes: Value
    write: Callable[[Int], Write]
    # The oldest column of a ring, or -1 where the columns shift.
    ring: Value


class Rules:
    """Conditions on a request's metadata: errors on the host, reasons to skip it on a GPU."""

    def __init__(self, program: Program, raising: bool = False, skipping: bool = False) -> None:
        self.program, self.raising, self.skipping = program, raising, skipping
        self._broken = Variable(0)

    def expect(self, holds: Value, error: type[Error], message: str, *numbers: Int) -> None:
        if self.raising:
            self.program.require(holds, error, message, *numbers)
        elif self.skipping:
            with when(~holds):
                self._broken.set(1)

    @property
    def kept(self) -> Value:
        return self._broken.get().eq(0)


class Step(ABC):
    """What `update` and `serving` share: everything but how requests are read from arguments."""

    pool: Tensor
    slots: Tensor

    def __init__(self, program: Program) -> None:
        self.program = program
        self.spec = program.spec
        self.history = program.spec.history
        self.filter = Filter(program)
        self.x = Tensor(program, "x")
        self.out = Tensor(program, "out")
        self.on_cpu = True

    @property
    @abstractmethod
    def count(self) -> Value:
        """How many requests there are. Together they cover every token."""

    @abstractmethod
    def plan(self, number: Value, rules: Rules) -> Request: ...

    @abstractmethod
    def number_at(self, row: Value, position: Value) -> Value:
        """The request that a token belongs to."""

    @property
    def pools(self) -> list[Tensor]:
        return [self.pool]

    def destinations(self) -> Iterator[Tensor]:
        """The pool that new states go to, traced once for each possibility."""
        yield self.pool

    def request(self, number: Value) -> Request:
        return self.plan(number, Rules(self.program, skipping=not self.on_cpu))

    def check(self, on_cpu: bool) -> None:
        self.on_cpu = on_cpu
        columns = self.program.field("C")
        self.program.require(
            columns >= self.history,
            InvalidValueError,
            f"{self.pool.name} has {{}} columns; width {self.spec.width} and dilation "
            f"{self.spec.dilation} need at least {self.history}.",
            columns,
        )

    def check_requests(self) -> None:
        """On the host, with the index tensors in its memory."""
        program = self.program
        # The first pass leaves each slot's last writer here, so nothing needs clearing.
        program.scratch("writers", "int64", 2 * program.field("slots"))
        writers = program.memory("writers", "int64")
        for second in loop(2):
            for number in loop(self.count):
                request = self.plan(number, Rules(program, raising=True))
                for i in loop(select(request.live, request.writes, 0)):
                    write = request.write(i)
                    with when(write.wanted):
                        with when(second.eq(0)):
                            writers.store(2 * write.slot, number)
                            writers.store(2 * write.slot + 1, i)
                        other = writers.load(2 * write.slot)
                        program.require(
                            other.eq(number) & writers.load(2 * write.slot + 1).eq(i),
                            InvalidValueError,
                            f"{self.slots.name} has slot {{}} written twice, by rows {{}} and "
                            "{}; expected one writer for each slot.",
                            *(write.slot, number, other),
                        )

    def column(self, request: Request, column: Int) -> Value:
        """Where a column lies, counted from the oldest."""
        size = maximum(self.program.field("C"), 1)
        return choose(request.ring >= 0, lambda: (request.ring + column) % size, column)

    def remembered(self, request: Request, channels: Channels, t: Int) -> Value:
        """u at a negative local position, before any state has been written."""
        column = self.column(request, request.past + t)
        return choose(~request.empty, lambda: channels.load(self.pool, request.source, column), 0.0)

    def sample(self, request: Request, channels: Channels, t: Value) -> Value:
        return choose(
            t >= 0,
            lambda: channels.load(self.x, request.row, request.start + t),
            lambda: self.remembered(request, channels, t),
        )

    def shifts_by_one(self, request: Request, write: Write) -> Value:
        """Whether one token moves the `past` columns by one, and nothing else happens."""
        plain = ~request.empty & request.muted.eq(0) & (request.ring < 0) & request.writes.eq(1)
        whole = write.wanted & write.end.eq(request.past) & write.count.eq(request.past)
        return request.length.eq(1) & plain & whole

    def write_states(self, request: Request, groups: Callable[[], Iterable[Channels]]) -> None:
        """Every write reads the source, so the one that overwrites it goes last."""
        for last in loop(2):
            for i in loop(request.writes):
                write = request.write(i)
                with when(write.wanted & write.slot.eq(request.source).cast("int64").eq(last)):
                    self._write(request, write, groups)

    def _write(
        self, request: Request, write: Write, groups: Callable[[], Iterable[Channels]]
    ) -> None:
        # Within one slot, go in the direction that reads each column before it is overwritten.
        rightward = (request.past + write.upto < write.end).let()
        turn = select(request.ring >= 0, request.length, 0)
        for j in loop(write.count):
            back = select(rightward, j + 1, write.count - j).let()
            column = self.column(request, write.end - back + turn)
            for channels in groups():
                value = self.sample(request, channels, (write.upto - back).let())
                for destination in self.destinations():
                    channels.store(destination, write.slot, column, value)

    def output(self, request: Request, channels: Channels, t: Value, z: Value) -> None:
        position = request.start + t
        y = self.filter.output(
            z,
            lambda tensor: channels.load(tensor, request.row, position),
            lambda y: select(t >= request.muted, y, 0.0),
        )
        channels.store(self.out, request.row, position, y)

    def skip(self, request: Request, channels: Channels, t: Value) -> None:
        """An output of a request that is not live."""
        with when(self.program.field("keep_skipped").eq(0)):
            channels.store(self.out, request.row, request.start + t, channels.zero())

    def stages(self) -> list[Stage]:
        def extents() -> tuple[Int, Int, Int]:
            return self.count, self.program.field("D"), 1

        return [Stage("requests", extents, self._serve, cost=0)]

    def _serve(self, number: Value, channels: Channels, _: Value) -> None:
        request = self.request(number)
        with when(request.live):
            # Both the state and x may be overwritten, so the last H + 1 samples live here.
            size = self.history + 1
            window = Memory.allocate(self.spec.compute_dtype, size, "window")
            for j in loop(self.history):
                window.store(j + 1, self.sample(request, channels, j - self.history))
            self.write_states(request, lambda: [channels])
            for t in loop(request.length):
                window.store(t % size, self.sample(request, channels, t))
                z = self.filter.preactivation(
                    channels,
                    lambda tap: window.load((t + size - tap.delay) % size),
                )
                self.output(request, channels, t, z)
        with otherwise():
            for t in loop(request.length):
                self.skip(request, channels, t)


def flag(value: Condition) -> Value:
    return constant(value, "bool")

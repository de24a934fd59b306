"""A step's requests, as schedules read them from the definition, and the rules that they keep."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..core.errors import Error, InvalidValueError
from ..core.signatures import NUMBER
from ..tracing.program import Program
from ..tracing.reader import Reader
from ..tracing.statements import Variable, choose, loop, when
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Int, Value, select
from .checks import check_unfused_options
from .filter import Filter


class Write:
    """The definition's blocks for one new state. `definitions/step.py` says what they mean."""

    def __init__(self, request: Request, i: Int) -> None:
        self.target, self.wanted, self.count, self.stop, self.upto = (
            request.read(name, i) for name in ("target", "wanted", "count", "stop", "upto")
        )


class Request:
    """The definition's blocks for one request. Each is traced where it is first read."""

    def __init__(self, reader: Reader, number: Value, inputs: Iterable[str]) -> None:
        self.reader, self.number = reader, number
        for name in inputs:
            self.read(name)
        self.row, self.start, self.length = map(self.read, ("row", "start", "length"))
        self.source, self.live, self.empty = map(self.read, ("source", "live", "empty"))
        self.past, self.muted, self.ring = map(self.read, ("past", "muted", "ring"))
        self.writes = self.read("writes")

    def read(self, name: str, *indices: Int | Channels) -> Value:
        return self.reader.read(name, self.number, *indices)


class Rules:
    """Conditions on a request's metadata: errors on the host, reasons to skip it on a GPU."""

    def __init__(self, program: Program, raising: bool) -> None:
        self.program, self.raising = program, raising
        self._broken = Variable(0)

    def expect(self, holds: Value, error: type[Error], message: str, *numbers: Int) -> None:
        if self.raising:
            self.program.require(holds, error, message, *numbers)
        else:
            with when(~holds):
                self._broken.set(1)

    @property
    def kept(self) -> Value:
        return self._broken.get().eq(0)


class Step(ABC):
    """What `update` and `serving` share."""

    pool: Tensor
    # Blocks that several of a request's others read.
    inputs: tuple[str, ...] = ()
    # Arguments without which a call of one token a row only shifts each state by one column.
    extras: tuple[str, ...]
    # Such a step shifts H columns or, if this is 2, all of a pool's H or H + 1.
    column_choices = 1
    # Where the call has drafts, this serves it in place of a schedule.
    drafts: Stage | None = None

    def __init__(self, program: Program) -> None:
        self.program, self.spec, self.history = program, program.spec, program.spec.history
        self.filter = Filter(program)
        self.x, self.out = self.filter.x, Tensor(program, "out")

    @property
    def instead(self) -> dict[str, Callable[..., Value]]:
        """The unscheduled kernel, too, skips the requests that break a rule."""
        return {"live": lambda number: self.request(number).live}

    @abstractmethod
    def expect(self, request: Request, rules: Rules) -> None: ...

    def reader(self, known: Mapping[str, Any] | None = None) -> Reader:
        return Reader(self.program, known, grade=self.filter.grade)

    @property
    def count(self) -> Value:
        """How many requests there are. Together they cover every token."""
        return self.reader().extents("live")[0]

    @property
    def pools(self) -> list[Tensor]:
        return [self.pool]

    def destinations(self) -> Iterator[Tensor]:
        """The pool that new states go to, traced once for each possibility."""
        yield self.pool

    def without_extras(self) -> tuple[Value, dict[str, Any]]:
        """Whether the call has none of `extras`, and what a reader then knows."""
        plain, known = self.program.field("L").eq(1), dict[str, Any](L=1, drafts=False)
        for name in self.extras:
            if self.program.fields.arguments[name].kind == NUMBER:
                plain, known[name] = plain & self.program.field(name).eq(0), 0
            else:
                plain, known[f"has_{name}"] = plain & ~Tensor(self.program, name).given, False
        return plain, known

    def request(self, number: Value, known: Mapping[str, Any] | None = None) -> Request:
        request = Request(self.reader(known), number, self.inputs)
        if not self.program.host_memory:
            rules = Rules(self.program, raising=False)
            with when(request.live):
                self.expect(request, rules)
            request.live = (request.live & rules.kept).let("live")
        return request

    def check(self) -> None:
        check_unfused_options(self.program)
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
        for number in loop(self.count):
            request = self.request(number)
            with when(request.live):
                self.expect(request, Rules(self.program, raising=True))

    def remembered(self, request: Request, channels: Channels, t: Int) -> Value:
        """u at a negative position, before any state has been written."""
        return request.read("remembered", channels, (request.past + t).let()).like(channels.zero())

    def sample(self, request: Request, channels: Channels, t: Value) -> Value:
        return choose(
            t >= 0,
            lambda: self.filter.input(channels.at(request.row, request.start + t)),
            lambda: self.remembered(request, channels, t),
        )

    def shifts_by_one(self, request: Request, write: Write) -> Value:
        """Whether one token moves the `past` columns by one, and nothing else happens."""
        plain = ~request.empty & request.muted.eq(0) & (request.ring < 0) & request.writes.eq(1)
        whole = write.wanted & write.stop.eq(request.past) & write.count.eq(request.past)
        return request.length.eq(1) & plain & whole

    def write_states(self, request: Request, groups: Callable[[], Iterable[Channels]]) -> None:
        """Every write reads the source, so the one that overwrites it goes last."""
        for last in loop(2):
            for i in loop(request.writes):
                write = Write(request, i)
                with when(write.wanted & write.target.eq(request.source).cast("int64").eq(last)):
                    self._write(request, write, groups)

    def _write(
        self, request: Request, write: Write, groups: Callable[[], Iterable[Channels]]
    ) -> None:
        # Within one slot, go in the direction that reads each column before it is overwritten.
        rightward = (request.past + write.upto < write.stop).let()
        turn = select(request.ring >= 0, request.length, 0)
        for j in loop(write.count):
            back = select(rightward, j + 1, write.count - j).let()
            column = request.read("column", (write.stop - back + turn).let())
            for channels in groups():
                value = self.sample(request, channels, (write.upto - back).let())
                for destination in self.destinations():
                    channels.store(destination, write.target, column, value)

    def output(
        self,
        request: Request,
        channels: Channels,
        t: Value,
        z: Value,
        ready: Mapping[str, Value] | None = None,
    ) -> None:
        """`ready` has the operands that are loaded already."""
        position, ready = request.start + t, ready or {}
        load = channels.at(request.row, position)
        y = self.filter.output(
            z,
            lambda tensor: ready[tensor.name] if tensor.name in ready else load(tensor),
            t >= request.muted,
        )
        channels.store(self.out, request.row, position, y)

    def skip(self, request: Request, channels: Channels, t: Value) -> None:
        """An output of a request that is not live."""
        with when(self.program.field("keep_skipped").eq(0)):
            channels.store(self.out, request.row, request.start + t, channels.zero())

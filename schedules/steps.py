"""A step's requests, as templates read them from the definition, and the rules that they keep.

A request is one sequence's new tokens. Positions count from its first token, so negative ones lie
in its old state. `definitions/step.py` says what its blocks mean.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping

from ..core.errors import Error, InvalidValueError
from ..core.signatures import NUMBER
from ..tracing.arithmetic import arithmetic
from ..tracing.program import Program
from ..tracing.reader import Known, Reader
from ..tracing.statements import Variable, branches, loop, when
from ..tracing.tensors import Channels, Tensor
from ..tracing.values import Condition, Int, Value, constant, minimum, select
from .checks import check_call_fits_formula
from .convolution import AtToken, Convolution
from .operation import Operation

# Calls its argument for each of a thread's vectors of channels.
EachVector = Callable[[Callable[[Channels, AtToken], None]], None]


class Request:
    """The definition's blocks for one request."""

    def __init__(self, reader: Reader, number: Value, shared_blocks: Iterable[str]) -> None:
        self.reader = reader
        self.number = number
        # Traced first, outside any branch, so that the others can all use them.
        for name in shared_blocks:
            self.read(name)
        self.row = self.read("row")
        self.start = self.read("start")
        self.length = self.read("length")
        self.source = self.read("source")
        self.live = self.read("live")
        # Whether it breaks a rule, which a host would have raised as an error.
        self.refused: Condition = False
        self.empty = self.read("empty")
        self.past = self.read("past")
        self.leading_zeros = self.read("leading_zeros")
        self.ring = self.read("ring")
        self.writes = self.read("writes")

    def read(self, name: str, *indices: Int | Channels) -> Value:
        return self.reader.read(name, self.number, *indices)


class Write:
    """The definition's blocks for a request's new state of this `number`."""

    def __init__(self, request: Request, number: Int) -> None:
        self.target = request.read("target", number)
        self.wanted = request.read("wanted", number)
        self.count = request.read("count", number)
        self.stop = request.read("stop", number)
        self.upto = request.read("upto", number)


class Rules:
    """Conditions on a request's metadata: errors on the host, reasons to refuse it on a GPU."""

    def __init__(self, program: Program, raising: bool) -> None:
        self.program = program
        self.raising = raising
        self._broken = Variable(0)

    def expect(self, holds: Value, error: type[Error], message: str, *numbers: Int) -> None:
        if self.raising:
            self.program.require(holds, error, message, *numbers)
        else:
            with when(~holds):
                self._broken.set(1)

    @property
    def all_hold(self) -> Value:
        return self._broken.get().eq(0)


class Step(Operation):
    """What `update` and `serving` share."""

    pool: Tensor
    # That, and any other that new states may go to.
    pools: list[Tensor]
    slots: Tensor
    # No two requests may write the same slot, from this one on.
    first_own_slot = 0
    # Blocks that several of a request's others read.
    shared_blocks: tuple[str, ...] = ()
    # Arguments without which a call of one token a row only shifts each state by one column.
    beyond_plain_decode: tuple[str, ...]
    # Those of them that most of an engine's other calls lack too.
    rare_arguments: tuple[str, ...] = ()
    # Whether such a step shifts all of the pool's columns, or only the history.
    shifts_all_columns = False

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.history = program.spec.history
        self.convolution = Convolution(program)
        self.x = self.convolution.x
        self.outputs = self.convolution.outputs
        self.per_token = [*self.convolution.per_token, *self.outputs, *self.convolution.residual]
        if not program.host_memory:
            self.overrides = {
                "live": lambda number: self.request(number).live,
                "refused": lambda number: constant(self.request(number).refused, "bool"),
            }

    @abstractmethod
    def expect(self, request: Request, rules: Rules) -> None:
        """State what a live request must satisfy."""

    def reader(
        self,
        known: Mapping[str, Known] | None = None,
        indexed: Mapping[str, Callable[..., Value]] | None = None,
    ) -> Reader:
        indexed = {**self.shortcuts, **(indexed or {})}
        return Reader(self.program, known, precision=self.convolution.precision, indexed=indexed)

    @property
    def count(self) -> Value:
        """How many requests there are. Together they cover every token."""
        return self.reader().extents("live")[0]

    def destinations(self) -> Iterator[Tensor]:
        """The pool that new states go to, traced once for each possibility."""
        yield self.pool

    def absent(self, names: Iterable[str]) -> dict[str, Known]:
        """What a reader knows of a call that lacks these arguments."""
        arguments = self.program.fields.arguments
        numbers = {name: 0 for name in names if arguments[name].kind == NUMBER}
        return {**{f"has_{name}": False for name in names if name not in numbers}, **numbers}

    def lacks(self, name: str) -> Value:
        if self.program.fields.arguments[name].kind == NUMBER:
            return self.program.field(name).eq(0)
        return ~Tensor(self.program, name).given

    def request(self, number: Value, reader: Reader | None = None) -> Request:
        """On a GPU, where nothing has checked it, one that breaks a rule is refused."""
        request = Request(reader or self.reader(), number, self.shared_blocks)
        if not self.program.host_memory:
            rules = Rules(self.program, raising=False)
            with when(request.live):
                self.expect(request, rules)
            request.refused = (~rules.all_hold).let("refused")
            request.live = (request.live & rules.all_hold).let("live")
        return request

    def check(self) -> None:
        check_call_fits_formula(self.program)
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
        program, slots = self.program, self.program.field("slots")
        # For each slot the request that claimed it, and then for each request its slot. A claim
        # counts only if the two agree, so neither needs clearing.
        program.scratch("claims", "int64", slots + self.count)
        claims = program.memory("claims", "int64")
        for number in loop(self.count):
            request = self.request(number)
            claims.store(slots + number, -1)
            with when(request.live):
                self.expect(request, Rules(program, raising=True))
                state = Write(request, 0)
                with when(state.wanted & (state.target >= self.first_own_slot)):
                    other = claims.load(state.target)
                    with when((other >= 0) & (other < number)):
                        program.require(
                            claims.load(slots + other).ne(state.target),
                            InvalidValueError,
                            f"{self.slots.name} gives the rows {{}} and {{}} the same slot, {{}}; "
                            "expected one for each, or a negative one to skip.",
                            *(other, number, state.target),
                        )
                    claims.store(state.target, number)
                    claims.store(slots + number, state.target)

    def remembered(self, request: Request, channels: Channels, t: Int) -> Value:
        """u at a negative position of a live request, before any state has been written."""
        return request.read("remembered", channels, (request.past + t).let()).like(channels.zero())

    def shifts_by_one(self, request: Request, write: Write) -> Value:
        """Whether one token moves the `past` columns by one, and nothing else happens."""
        is_plain = ~request.empty & (request.leading_zeros <= 0) & (request.ring < 0)
        is_whole = write.stop.eq(request.past) & write.count.eq(request.past) & write.upto.eq(1)
        return request.length.eq(1) & request.writes.eq(1) & is_plain & write.wanted & is_whole

    def write_states(self, request: Request, each_vector: EachVector) -> None:
        """Every write reads the source, so the one that overwrites it goes last."""
        most_writes = request.reader.extents("target")[1]
        for goes_last in loop(2):
            for i in loop(minimum(request.writes, most_writes)):
                write = Write(request, i)
                overwrites = write.target.eq(request.source).cast("int64")
                with when(write.wanted & overwrites.eq(goes_last)):
                    self._write(request, write, each_vector)

    def _write(self, request: Request, write: Write, each_vector: EachVector) -> None:
        # Within one slot, go in the direction that reads each column before it is overwritten.
        rightward = (request.past + write.upto < write.stop).let()
        ring_advance = select(request.ring >= 0, request.length, 0)
        count = minimum(write.count, self.program.field("C")).let()
        for number in loop(count):
            back = (write.count - select(rightward, count - 1 - number, number)).let()
            column = request.read("column", (write.stop - back + ring_advance).let())
            position = (write.upto - back).let()
            for is_token in branches(position >= 0):

                def copy(channels: Channels, at_token: AtToken) -> None:
                    if is_token:
                        u = self.convolution.input(at_token(request.row, request.start + position))
                    else:
                        u = self.remembered(request, channels, position)
                    for destination in self.destinations():
                        channels.store(destination, write.target, column, u.like(channels.zero()))

                each_vector(copy)

    def skipped(self, refused: Condition) -> tuple[Value, Value]:
        """Whether a request that is not live has its outputs written, and with what."""
        is_written = self.program.field("keep_skipped").eq(0) | refused
        return is_written, select(refused, math.nan, arithmetic().zero())

    def skip(
        self, row: Value, channels: Channels, token: Value, refused: Condition = False
    ) -> None:
        """The outputs of a token whose request is not live."""
        is_written, value = self.skipped(refused)
        for output in self.outputs:
            with when(is_written & output.covers(channels.first)):
                channels.store(output, row, token, value.like(channels.zero()))

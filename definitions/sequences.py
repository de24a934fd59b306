"""Which tokens form a sequence, and what each sequence sees before its first token."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.errors import InvalidValueError
from ..tracing.program import Program
from ..tracing.statements import Variable, choose, loop, otherwise, until, when
from ..tracing.tensors import Channels, Tensor
from ..tracing.values import Condition, Int, Value, clamp, constant, select


def find_interval(offsets: Tensor, position: Value) -> Value:
    """The last i with offsets[i] <= position, or -1."""
    low, high = Variable(0), Variable(offsets.size(0))
    searching = Variable(0)
    with until(searching, 1):
        middle = ((low.get() + high.get()) // 2).let()
        with when(offsets.index(middle) <= position):
            low.set(middle + 1)
        with otherwise():
            high.set(middle)
        searching.set(select(low.get() < high.get(), 0, 1))
    return (low.get() - 1).let()


def check_offsets(program: Program, offsets: Tensor) -> None:
    """What can be checked without reading `offsets`, which may be on a GPU."""
    name, batch = offsets.name, program.field("B")
    program.require(
        ~offsets.given | batch.eq(1),
        InvalidValueError,
        f"x has a batch of {{}}; expected 1 with {name}, which packs the sequences along L.",
        batch,
    )
    program.require(
        ~offsets.given | (offsets.size(0) > 0),
        InvalidValueError,
        f"{name} is empty; expected one more entry than there are sequences.",
    )


def check_offset_values(program: Program, offsets: Tensor, exact: bool) -> None:
    """With `exact`, the offsets must cover every token."""
    name, length = offsets.name, program.field("L")
    previous = Variable(0)
    for i in loop(offsets.size(0)):
        offset, floor = offsets.index(i), previous.get()
        program.require(
            (offset >= floor) & (offset <= length),
            InvalidValueError,
            f"{name}[{{}}] is {{}}; expected {{}} to {{}}: offsets may neither decrease nor pass "
            "the last token.",
            *(i, offset, floor, length),
        )
        previous.set(offset)
    if exact:
        with when(offsets.given):
            first, last = offsets.index(0), previous.get()
            program.require(
                first.eq(0) & last.eq(length),
                InvalidValueError,
                f"{name} runs from {{}} to {{}}; expected 0 to {{}}, the length of x.",
                *(first, last, length),
            )


@dataclass(frozen=True)
class Sequence:
    """The tokens of `row` within [start, end) that have the id `label`."""

    batch: Batch
    row: Value
    start: Value
    end: Value
    label: Value
    # Its row of the initial and final states.
    state: Value
    # Whether seq_idx has to be asked about each token.
    labelled: Condition

    @property
    def live(self) -> Value:
        return self.label >= 0

    def holds(self, position: Int) -> Value:
        """Whether a position is this sequence's. The history before `start` goes with `start`."""
        inside = self.live & (self.end > position)
        if self.labelled is False:
            return inside

        def same() -> Value:
            token = clamp(position, 0, self.end - 1)
            return self.batch.seq_idx.index(self.row, token).eq(self.label).cast("int64")

        return inside & choose(self.labelled, same, 1).ne(0)

    def sample(self, channels: Channels, position: Value) -> Value:
        """u: x, preceded by the initial state or zeros. Other sequences' tokens are never read."""

        def token() -> Value:
            return choose(
                self.holds(position), lambda: channels.load(self.batch.x, self.row, position), 0.0
            )

        return choose(position >= self.start, token, lambda: self.remembered(channels, position))

    def remembered(self, channels: Channels, position: Value) -> Value:
        """u before the first token."""
        initial, column = self.batch.initial, position - self.start + self.batch.history
        counts = initial.given & self.holds(position)
        return choose(counts, lambda: channels.load(initial, self.state, column), 0.0)


class Batch:
    """A call's sequences: one per row, or as seq_idx or cu_seqlens divide the rows."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.history = program.spec.history
        self.x = Tensor(program, "x")
        self.initial = Tensor(program, "initial_states")
        self.seq_idx = Tensor(program, "seq_idx")
        self.offsets = Tensor(program, "cu_seqlens")

    @property
    def states(self) -> Value:
        """How many rows the initial and final states have."""
        return select(self.offsets.given, self.offsets.size(0) - 1, self.program.field("B"))

    @property
    def labelled(self) -> Value:
        return self.seq_idx.given & (self.program.field("L") > 0)

    def tokens(self) -> tuple[Value, Value, Value]:
        return self.x.size(0), self.x.size(1), self.x.size(2)

    def at(self, row: Value, position: Value) -> Sequence:
        """The sequence of a token."""
        offsets = self.offsets
        state = choose(offsets.given, lambda: find_interval(offsets, position), row)
        label = self.seq_idx.index_or(0, row, position)
        known = (state >= 0) & (state < self.states)
        start, end = Variable(position), Variable(position + 1)
        with when(known):
            bounds = self._bounds(state)
            start.set(bounds[0])
            end.set(bounds[1])
        # Only unchecked offsets on a GPU can leave a token outside every sequence.
        known = (known & (start.get() <= position) & (position < end.get())).let()
        return Sequence(
            self,
            row,
            select(known, start.get(), position).let("start"),
            select(known, end.get(), position + 1).let("end"),
            select(known, label, -1).let("label"),
            state,
            self.labelled,
        )

    def owner(self, state: Value, last: bool) -> Sequence:
        """The sequence that a row of the initial states, or of the final states, belongs to."""
        row = select(self.offsets.given, 0, state).let()
        start, end = self._bounds(state)
        label = self.seq_idx.index_or(0, row, end - 1 if last else 0, unless=~self.labelled)
        return Sequence(self, row, start, end, label, state, self.labelled)

    def _bounds(self, state: Value) -> tuple[Value, Value]:
        length = self.program.field("L")
        start = clamp(self.offsets.index_or(0, state), 0, length).let()
        return start, clamp(self.offsets.index_or(length, state + 1), start, length).let()

    def check(self, on_cpu: bool) -> None:
        program = self.program
        program.require(
            ~(self.seq_idx.given & self.offsets.given),
            InvalidValueError,
            "seq_idx and cu_seqlens are both given; expected at most one of them.",
        )
        check_offsets(program, self.offsets)
        for name, argument in program.fields.arguments.items():
            if argument.axes[:1] == ("N",):
                program.require(
                    ~Tensor(program, name).given | program.field("N").eq(self.states),
                    InvalidValueError,
                    f"{name} has {{}} rows; expected {{}}, one for each sequence.",
                    *(program.field("N"), constant(self.states)),
                )
        if on_cpu:
            check_offset_values(program, self.offsets, exact=True)

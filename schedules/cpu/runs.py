"""A batch as a table of runs: consecutive tokens of one sequence, which need no test per tap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...tracing.statements import Variable, loop, otherwise, when
from ...tracing.values import Int, Value, maximum, select
from ..filter import Filter
from ..sequences import Batch
from .lines import Line
from .walk import Strip

_FIELDS = 6


@dataclass(frozen=True)
class Run:
    """`initial` and `final` are its rows of the states, or -1 where another run has them."""

    row: Value
    start: Value
    end: Value
    label: Value
    initial: Value
    final: Value


class Runs:
    def __init__(self, batch: Batch, filter_: Filter) -> None:
        self.batch, self.filter, self.program = batch, filter_, batch.program

    @property
    def count(self) -> Value:
        return self.program.field("run_count")

    def __getitem__(self, number: Value) -> Run:
        table = self.program.memory("runs", "int64")
        return Run(*(table.load(number * _FIELDS + field) for field in range(_FIELDS)))

    def scan(self) -> Value:
        """On the host: fill the table. The result is false if an id returns within reach of the
        filter after another id, as in 0 1 0. Runs cannot express that."""
        batch, program = self.batch, self.program
        # Each sequence may have padding after it, and so may a row that has none.
        count, irregular = Variable(2 * batch.count + 1), Variable(0)

        def survey(row: Value, start: Value, _: Value, label: Value) -> None:
            count.add(1)
            for t in loop(start, maximum(start - batch.history, 0)):
                with when((label >= 0) & batch.seq_idx.index(row, t).eq(label)):
                    irregular.set(1)

        with when(batch.labelled):
            count.set(0)
            self._each_label(survey)
        program.scratch("runs", "int64", count.get() * _FIELDS)
        table, number = program.memory("runs", "int64"), Variable(0)

        def append(*fields: Int) -> None:
            for field, value in enumerate(fields):
                table.store(number.get() * _FIELDS + field, value)
            number.add(1)

        def labelled(row: Value, start: Value, end: Value, label: Value) -> None:
            initial, final = start.eq(0), end.eq(program.field("L"))
            append(row, start, end, label, select(initial, row, -1), select(final, row, -1))

        with when(batch.labelled):
            self._each_label(labelled)
        with otherwise():
            length, packed, covered = program.field("L"), batch.offsets.given, Variable(0)
            for n in loop(batch.count):
                reader = batch.reader()
                row, start, end = (reader.read(name, n) for name in ("row", "start", "end"))
                append(row, start, end, 0, n, n)
                covered.set(end)
                with when(~packed & (end < length)):
                    append(row, end, length, -1, -1, -1)
            with when(packed & (covered.get() < length)):
                append(0, covered.get(), length, -1, -1, -1)
        program.share("run_count", number.get())
        return irregular.get().eq(0)

    def _each_label(self, visit: Callable[[Value, Value, Value, Value], None]) -> None:
        seq_idx, length = self.batch.seq_idx, self.program.field("L")
        for row in loop(self.program.field("B")):
            start, label = Variable(0), Variable(seq_idx.index(row, 0))
            for t in loop(length + 1, start=1):
                following = seq_idx.index_or(0, row, t, unless=t.eq(length))
                with when(t.eq(length) | following.ne(label.get())):
                    visit(row, start.get(), t, label.get())
                    start.set(t)
                    label.set(following)

    def seed(self, line: Line, strip: Strip, run: Run, begin: Value | None = None) -> None:
        """Give `line` the history before the run's first token, or before `begin`."""
        batch, history = self.batch, self.batch.history
        stateful = (batch.initial.given & (run.initial >= 0)).let()

        def from_start() -> None:
            with when(stateful):
                for cell, channels in strip.cells():
                    with line.seeding(cell) as put:
                        channels.load_columns(batch.initial, run.initial, history, put)
            with otherwise():
                for cell, _ in strip.cells():
                    line.clear(cell)

        if begin is None:
            from_start()
            return
        with when(begin.eq(run.start)):
            from_start()
        with otherwise():
            for cell, channels in strip.cells():
                with line.seeding(cell) as put:
                    for j in loop(history):
                        t = (begin - history + j).let()
                        value = Variable(channels.zero())
                        with when(t >= run.start):
                            value.set(self.filter.input(channels.at(run.row, t)))
                        with otherwise(), when(stateful):
                            column = t - run.start + history
                            value.set(channels.load(batch.initial, run.initial, column))
                        put(j, value.get())

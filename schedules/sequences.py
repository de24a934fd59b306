"""A call's sequences, as templates and the host's checks read them from the definition."""

from __future__ import annotations

import itertools

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.program import Program
from ..tracing.reader import Reader
from ..tracing.statements import Variable, otherwise, when, while_
from ..tracing.tensors import Tensor
from ..tracing.values import Value, select
from .checks import check_call_fits_formula, check_offset, check_offsets, check_tables_have_rows
from .convolution import precision_of
from .operation import Operation


def offsets_passed(offsets: Tensor, position: Value) -> Value:
    """How many of the rising `offsets` are at or before `position`, by bisection."""
    low, high = Variable(0), Variable(select(offsets.given, offsets.size(0), 0))
    with while_(lambda: low.get() < high.get()):
        middle = ((low.get() + high.get()) >> 1).let()
        with when(offsets.index(middle) <= position):
            low.set(middle + 1)
        with otherwise():
            high.set(middle)
    return low.get()


class Batch:
    """One sequence per row, or as seq_idx or cu_seqlens divide the rows."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.history = program.spec.history
        self.initial = Tensor(program, "initial_states")
        self.seq_idx = Tensor(program, "seq_idx")
        self.offsets = Tensor(program, "cu_seqlens")
        self.lengths = Tensor(program, "lengths")
        self.shortcuts = {"passed": lambda t: offsets_passed(self.offsets, t)}

    def reader(self) -> Reader:
        """For any block at any index, with nothing computed beforehand."""
        precision = precision_of(self.program.spec)
        return Reader(self.program, precision=precision, indexed=self.shortcuts)

    @property
    def count(self) -> Value:
        """How many rows the initial and final states have."""
        return self.reader().extents("start")[0]

    @property
    def labelled(self) -> Value:
        return self.seq_idx.given & (self.program.field("L") > 0)

    def tokens(self) -> tuple[Value, Value, Value]:
        return self.program.field("B"), self.program.field("D"), self.program.field("L")

    def check(self) -> None:
        program, offsets, lengths = self.program, self.offsets, self.lengths
        check_call_fits_formula(program)
        for a, b in itertools.combinations((self.seq_idx, offsets, lengths), 2):
            message = f"{a.name} and {b.name} are both given; expected at most one of them."
            program.require(~(a.given & b.given), InvalidValueError, message)
        check_offsets(program, offsets)
        check_tables_have_rows(program, self.count, one_for_each="sequence")
        # The rest reads the index tensors, which the host cannot do if they are on a GPU.
        count = select(lengths.given, program.field("B"), offsets.size(0))
        program.share("bounds", count)
        program.for_each("check_bounds", "bounds", self._check_bound)

    def _check_bound(self, i: Value) -> None:
        program, length = self.program, self.program.field("L")
        with when(self.offsets.given):
            first = self.offsets.index(0)
            check_offset(program, self.offsets, i)
            program.require(
                first.eq(0), InvalidValueError, "cu_seqlens[0] is {}; expected 0.", first
            )
        with otherwise():
            own = self.lengths.index(i)
            message = "lengths[{}] is {}; expected 0 to {}, the length of x."
            program.require((own >= 0) & (own <= length), OutOfRangeError, message, i, own, length)


class OnSequences(Operation):
    """What `forward` and `backward` share."""

    options = (
        "seq_idx",
        "cu_seqlens",
        "lengths",
        "initial_states",
        "dfinal_states",
        "dinitial_states",
        "residual",
    )

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.batch = Batch(program)
        self.shortcuts = self.batch.shortcuts

    def check(self) -> None:
        self.batch.check()

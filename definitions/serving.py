"""Ragged batches over a state pool, with speculative rollback and prefix snapshots.

A left-aligned state (vLLM) starts at column 0; a right-aligned one (torch_npu) ends at column C.
"""

from __future__ import annotations

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.program import Program
from ..tracing.statements import Variable, choose, loop, when
from ..tracing.tensors import Tensor
from ..tracing.values import Int, Value, clamp, constant, maximum, minimum, select
from .requests import Request, Rules, Step, Write
from .sequences import check_offset_values, check_offsets, find_interval


class Serving(Step):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.pool = Tensor(program, "conv_states")
        self.offsets = Tensor(program, "query_start_loc")
        self.slots = Tensor(program, "cache_indices")
        self.resumes = Tensor(program, "has_initial_state")
        self.accepted = Tensor(program, "num_accepted_tokens")
        self.computed = Tensor(program, "num_computed_tokens")
        self.first = Tensor(program, "block_idx_first_scheduled_token")
        self.last = Tensor(program, "block_idx_last_scheduled_token")
        self.initial = Tensor(program, "initial_state_idx")

    @property
    def real(self) -> Value:
        return select(self.offsets.given, self.offsets.size(0) - 1, self.program.field("B"))

    @property
    def count(self) -> Value:
        # The padding after the last offset and before the first are two more, always skipped.
        return self.real + select(self.offsets.given, 2, 0)

    @property
    def right_aligned(self) -> Value:
        return self.program.field("right_aligned").ne(0)

    def number_at(self, row: Value, position: Value) -> Value:
        found = choose(self.offsets.given, lambda: find_interval(self.offsets, position), row)
        return select(found < 0, self.real + 1, found).let()

    def check(self, on_cpu: bool) -> None:
        super().check(on_cpu)
        program = self.program
        check_offsets(program, self.offsets)
        for name, argument in program.fields.arguments.items():
            if argument.axes[:1] == ("N",):
                program.require(
                    ~Tensor(program, name).given | program.field("N").eq(self.real),
                    InvalidValueError,
                    f"{name} has {{}} rows; expected {{}}, one for each request.",
                    *(program.field("N"), self.real),
                )
        for given, cause, needed in (
            (self.last.given, self.last.name, self.slots),
            (self.last.given, self.last.name, self.initial),
            (self.last.given & self.first.given, self.first.name, self.computed),
            (program.field("zero_first").ne(0), "conv_mode pangu", self.computed),
        ):
            message = f"{needed.name} is None; expected a tensor, because {cause} is given."
            program.require(~given | needed.given, InvalidValueError, message)
        program.require(
            ~self.slots.given | (program.field("blocks") > 0),
            InvalidValueError,
            "cache_indices has 0 columns; expected at least 1.",
        )
        if on_cpu:
            check_offset_values(program, self.offsets, exact=False)
            self.check_requests()

    def _tokens(self, number: Value) -> tuple[Value, Value, Value]:
        offsets, length, real = self.offsets, self.program.field("L"), self.real
        start = offsets.index_or(0, number, unless=number > real)
        end = offsets.index_or(length, select(number > real, 0, number + 1), unless=number.eq(real))
        start = clamp(start, 0, length).let("start")
        row = select(offsets.given, 0, number).let("row")
        return row, start, (clamp(end, start, length) - start).let("length")

    def _slot(self, number: Value, block: Int) -> Value:
        return self.slots.index_or(
            number, number, clamp(block, 0, self.program.field("blocks") - 1)
        )

    def _is_padding(self, slot: Value) -> Value:
        null = (slot < 0) | slot.eq(self.program.field("null_block_id"))
        padding = slot.eq(self.program.field("pad_slot_id")) | (null & ~self.right_aligned)
        return self.slots.given & padding

    def plan(self, number: Value, rules: Rules) -> Request:
        row, start, length = self._tokens(number)
        history, columns, right = self.history, self.program.field("C"), self.right_aligned
        unreal = (number >= self.real).let()

        def read(tensor: Tensor, default: Int, unless: Value = unreal) -> Value:
            return tensor.index_or(default, number, unless=unless)

        uncached = unreal | ~self.last.given
        initial, last = read(self.initial, 0, uncached), read(self.last, 0)
        first = minimum(read(self.first, last, uncached), last).let("first")
        source = choose(~unreal, lambda: self._slot(number, initial), -1)
        idle = length.eq(0) & (~right | (last < 0))
        live = (~unreal & ~idle & ~self._is_padding(source)).let()

        computed, accepted = read(self.computed, 1), read(self.accepted, 1)
        resumes = read(self.resumes, 1 - self.program.field("start_empty")).ne(0)
        empty = (~resumes | (right & computed.eq(0))).let("empty")
        rolled_back = select(self.accepted.given, history + accepted - 1, columns)
        past = select(empty | (~right & ~self.accepted.given), history, rolled_back).let("past")
        drafts = select(self.accepted.given, history - 1 + length, history)
        count = select(right, minimum(columns, past + length), drafts).let("count")

        size = self.program.field("block_size")
        boundary = choose(
            last > first, lambda: (computed + length - 1) // maximum(size, 1) * size - computed, 0
        )

        def write(i: Int) -> Write:
            """Write 0 is the new state. Write i is the snapshot i blocks before it."""
            slot, snapshot = self._slot(number, last - i), constant(i) > 0
            return Write(
                slot,
                end=select(right, columns, select(snapshot, history, count)).let(),
                count=select(snapshot, history, count).let(),
                upto=select(snapshot, boundary - size * (i - 1), length).let(),
                wanted=(right | ~self._is_padding(slot)).let(),
            )

        writes = Variable(last - first + 1)
        if rules.raising or rules.skipping:
            with when(live):
                self._expect_blocks(rules, number, initial, first, last)
                self._expect_slot(rules, number, source)
                self._expect_counts(rules, number, computed, select(empty, 1, accepted), count)
                for i in loop(select(rules.kept, writes.get(), 0)):
                    self._expect_write(rules, number, i, write(i), length)
        zero_first = self.program.field("zero_first").ne(0)
        return Request(
            row=row,
            start=start,
            length=length,
            live=(live & rules.kept).let("live"),
            source=source,
            past=past,
            empty=empty,
            muted=select(zero_first, maximum(history - computed, 0), 0).let("muted"),
            writes=writes.get(),
            write=write,
            ring=constant(-1),
        )

    def _expect_blocks(self, rules: Rules, number: Value, *blocks: Value) -> None:
        count = maximum(self.program.field("blocks"), 1)
        named = zip((self.initial, self.first, self.last), blocks, strict=True)
        for tensor, block in reversed(list(named)):
            rules.expect(
                (block >= 0) & (block < count),
                OutOfRangeError,
                f"{tensor.name}[{{}}] is {{}}; expected 0 to {{}}, a column of cache_indices.",
                *(number, block, count - 1),
            )

    def _expect_slot(self, rules: Rules, number: Value, slot: Value) -> None:
        slots = self.program.field("slots")
        rules.expect(
            (slot >= 0) & (slot < slots),
            OutOfRangeError,
            "cache_indices gives row {} the slot {}; expected a slot below {}, the pool's size.",
            *(number, slot, slots),
        )

    def _expect_counts(
        self, rules: Rules, number: Value, computed: Value, accepted: Value, count: Value
    ) -> None:
        columns = self.program.field("C")
        limit = columns - self.history + 1
        rules.expect(
            computed >= 0,
            OutOfRangeError,
            "num_computed_tokens[{}] is {}; expected at least 0.",
            *(number, computed),
        )
        rules.expect(
            (accepted >= 1) & (accepted <= limit),
            OutOfRangeError,
            "num_accepted_tokens[{}] is {}; expected 1 to {}, for a state of {} columns.",
            *(number, accepted, limit, columns),
        )
        rules.expect(
            count <= columns,
            InvalidValueError,
            "conv_states has {} columns; the speculative step of row {} needs {}.",
            *(columns, number, count),
        )

    def _expect_write(
        self, rules: Rules, number: Value, i: Value, write: Write, length: Value
    ) -> None:
        size = self.program.field("block_size")
        with when(write.wanted):
            self._expect_slot(rules, number, write.slot)
        rules.expect(
            i.eq(0) | ((size > 0) & (write.upto >= 0) & (write.upto <= length)),
            InvalidValueError,
            "block_idx_first_scheduled_token[{}] and a block size of {} put a snapshot at token "
            "{}; expected a positive size and a token from 0 to {}.",
            *(number, size, write.upto, length),
        )

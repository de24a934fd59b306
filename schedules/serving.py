"""The serving step's tensors, the conditions on them, and its drafts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.program import Program
from ..tracing.reader import Reader
from ..tracing.statements import loop, when
from ..tracing.tensors import Tensor
from ..tracing.values import Value, maximum, select
from .checks import check_offset_values, check_offsets, check_rows
from .drafts import Drafts
from .requests import Request, Rules, Step, Write
from .sequences import offsets_passed


class Serving(Step):
    inputs = ("real", "initial_block", "last_block", "first_block", "computed", "accepted")
    extras = (
        *("query_start_loc", "has_initial_state", "num_accepted_tokens", "num_computed_tokens"),
        *("block_idx_last_scheduled_token", "right_aligned", "start_empty", "zero_first"),
    )

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.pool = Tensor(program, "conv_states")
        self.offsets = Tensor(program, "query_start_loc")
        self.slots = Tensor(program, "cache_indices")
        self.computed = Tensor(program, "num_computed_tokens")
        self.first = Tensor(program, "block_idx_first_scheduled_token")
        self.last = Tensor(program, "block_idx_last_scheduled_token")
        self.initial = Tensor(program, "initial_state_idx")
        self._drafts = Drafts(self)
        self.drafts = self._drafts.stage

    def reader(self, known: Mapping[str, Any] | None = None) -> Reader:
        stored = {"passed": lambda t: offsets_passed(self.offsets, t)}
        return Reader(self.program, known, grade=self.filter.grade, stored=stored)

    def check(self) -> None:
        super().check()
        program, drafts = self.program, self._drafts
        check_offsets(program, self.offsets)
        check_rows(program, self.count - select(self.offsets.given, 2, 0), "request")
        for given, cause, needed in (
            (self.last.given, self.last.name, self.slots),
            (self.last.given, self.last.name, self.initial),
            (self.last.given & self.first.given, self.first.name, self.computed),
            (program.field("zero_first").ne(0), "conv_mode pangu", self.computed),
            (drafts.children.given, drafts.children.name, drafts.siblings),
        ):
            message = f"{needed.name} is None; expected a tensor, because {cause} is given."
            program.require(~given | needed.given, InvalidValueError, message)
        program.require(
            ~self.slots.given | (program.field("blocks") > 0),
            InvalidValueError,
            "cache_indices has 0 columns; expected at least 1.",
        )
        drafts.check()
        if program.host_memory:
            check_offset_values(program, self.offsets)
            self.check_requests()

    def expect(self, request: Request, rules: Rules) -> None:
        number, read = request.number, request.read
        last = read("last_block")
        self._expect_blocks(rules, number, read("initial_block"), last - request.writes + 1, last)
        self._expect_slot(rules, number, request.source)
        accepted = select(request.empty, 1, read("accepted"))
        self._expect_counts(rules, number, read("computed"), accepted, read("count", 0))
        for i in loop(select(rules.kept, request.writes, 0)):
            self._expect_write(rules, number, i, Write(request, i), request.length)
        if request.reader.known.get("drafts", True):
            self._drafts.expect(request, rules)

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
            self._expect_slot(rules, number, write.target)
        rules.expect(
            i.eq(0) | ((size > 0) & (write.upto >= 0) & (write.upto <= length)),
            InvalidValueError,
            "block_idx_first_scheduled_token[{}] and a block size of {} put a snapshot at token "
            "{}; expected a positive size and a token from 0 to {}.",
            *(number, size, write.upto, length),
        )

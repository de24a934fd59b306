"""The serving step's tensors, the conditions on them, and its drafts.

A request's states lie in slots of the pool, which its row of cache_indices lists; a *block* is a
column of that table. Write 0 is its new state, and write i is a snapshot for the prefix cache, i
blocks earlier. The pool has C columns, and the filter needs `history` of them.
"""

from __future__ import annotations

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.program import Program
from ..tracing.statements import loop, when
from ..tracing.tensors import Tensor
from ..tracing.values import Value, maximum, select
from .checks import check_offset, check_offsets, check_tables_have_rows
from .drafts import Drafts
from .sequences import offsets_passed
from .steps import Request, Rules, Step, Write

# With offsets, the padding before the first and after the last count as requests too.
_PADDING_REQUESTS = 2


class Serving(Step):
    # Engines pad a batch with rows that all have slot 0.
    first_own_slot = 1
    shared_blocks = ("real", "initial_block", "last_block", "first_block", "computed", "accepted")
    beyond_plain_decode = (
        *("query_start_loc", "has_initial_state", "num_accepted_tokens", "num_computed_tokens"),
        *("block_idx_last_scheduled_token", "right_aligned", "start_empty", "zero_first"),
        *("retrieve_next_token", "retrieve_parent_token", "intermediate_conv_window"),
    )
    rare_arguments = (
        *("block_idx_first_scheduled_token", "block_idx_last_scheduled_token", "initial_state_idx"),
        *("num_computed_tokens", "right_aligned", "zero_first"),
    )

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.pool = Tensor(program, "conv_states")
        self.pools = [self.pool]
        self.offsets = Tensor(program, "query_start_loc")
        self.slots = Tensor(program, "cache_indices")
        self.computed = Tensor(program, "num_computed_tokens")
        self.first = Tensor(program, "block_idx_first_scheduled_token")
        self.last = Tensor(program, "block_idx_last_scheduled_token")
        self.initial = Tensor(program, "initial_state_idx")
        self.drafts = Drafts(program)
        self.shortcuts = {"passed": lambda t: offsets_passed(self.offsets, t)}

    def check(self) -> None:
        super().check()
        program, drafts = self.program, self.drafts
        check_offsets(program, self.offsets)
        requests = self.count - select(self.offsets.given, _PADDING_REQUESTS, 0)
        check_tables_have_rows(program, requests, one_for_each="request")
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
            for i in loop(self.offsets.size(0)):
                check_offset(program, self.offsets, i)
            self.check_requests()

    def expect(self, request: Request, rules: Rules) -> None:
        self._expect_blocks(request, rules)
        self._expect_slot(request, rules, request.source)
        self._expect_counts(request, rules)
        self._expect_writes(request, rules)
        self.drafts.expect(request, rules)
        # A host has checked all the offsets already.
        with when(not rules.raising and request.reader.given(self.offsets.name)):
            self._expect_offsets(request, rules)

    def _expect_offsets(self, request: Request, rules: Rules) -> None:
        """That the definition has not had to clamp them, and that no earlier request overlaps."""
        read, name = request.reader.read, self.offsets.name
        before, start, end = (read(name, maximum(request.number + i, 0).let()) for i in (-1, 0, 1))
        holds = (maximum(before, 0) <= start) & (start <= end) & (end <= self.program.field("L"))
        rules.expect(holds, InvalidValueError, f"{name} does not rise.")

    def _expect_blocks(self, request: Request, rules: Rules) -> None:
        last = request.read("last_block")
        blocks = last, last - request.writes + 1, request.read("initial_block")
        count = maximum(self.program.field("blocks"), 1)
        for tensor, block in zip((self.last, self.first, self.initial), blocks, strict=True):
            rules.expect(
                (block >= 0) & (block < count),
                OutOfRangeError,
                f"{tensor.name}[{{}}] is {{}}; expected 0 to {{}}, a column of cache_indices.",
                *(request.number, block, count - 1),
            )

    def _expect_slot(self, request: Request, rules: Rules, slot: Value) -> None:
        slots = self.program.field("slots")
        rules.expect(
            (slot >= 0) & (slot < slots),
            OutOfRangeError,
            "cache_indices gives row {} the slot {}; expected a slot below {}, the pool's size.",
            *(request.number, slot, slots),
        )

    def _expect_counts(self, request: Request, rules: Rules) -> None:
        number, accepted = request.number, select(request.empty, 1, request.read("accepted"))
        computed, new_columns = request.read("computed"), request.read("count", 0)
        columns = self.program.field("C")
        # A step resumes from the history that begins at column accepted - 1, which must fit.
        most_accepted = columns - self.history + 1
        rules.expect(
            computed >= 0,
            OutOfRangeError,
            "num_computed_tokens[{}] is {}; expected at least 0.",
            *(number, computed),
        )
        rules.expect(
            (accepted >= 1) & (accepted <= most_accepted),
            OutOfRangeError,
            "num_accepted_tokens[{}] is {}; expected 1 to {}, for a state of {} columns.",
            *(number, accepted, most_accepted, columns),
        )
        rules.expect(
            new_columns <= columns,
            InvalidValueError,
            "conv_states has {} columns; the speculative step of row {} needs {}.",
            *(columns, number, new_columns),
        )

    def _expect_writes(self, request: Request, rules: Rules) -> None:
        for i in loop(select(rules.all_hold, request.writes, 0)):
            write, size = Write(request, i), self.program.field("block_size")
            with when(write.wanted):
                self._expect_slot(request, rules, write.target)
            rules.expect(
                i.eq(0) | ((size > 0) & (write.upto >= 0) & (write.upto <= request.length)),
                InvalidValueError,
                "block_idx_first_scheduled_token[{}] and a block size of {} put a snapshot at "
                "token {}; expected a positive size and a token from 0 to {}.",
                *(request.number, size, write.upto, request.length),
            )

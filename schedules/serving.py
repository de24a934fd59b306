"""The serving step's tensors, the conditions on them, and its drafts.

A request's states lie in slots of the pool, which its row of cache_indices lists; a *block* is a
column of that table. Write 0 is its new state, and write i is a snapshot for the prefix cache, i
blocks earlier. The pool has C columns, and the filter needs `history` of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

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
        self.offsets = Tensor(program, "query_start_loc")
        self.slots = Tensor(program, "cache_indices")
        self.computed = Tensor(program, "num_computed_tokens")
        self.first = Tensor(program, "block_idx_first_scheduled_token")
        self.last = Tensor(program, "block_idx_last_scheduled_token")
        self.initial = Tensor(program, "initial_state_idx")
        self.drafts = Drafts(program)

    @property
    def shortcuts(self) -> Mapping[str, Callable[..., Value]]:
        return {"passed": lambda t: offsets_passed(self.offsets, t)}

    def check(self) -> None:
        super().check()
        program, drafts = self.program, self.drafts
        check_offsets(program, self.offsets)
        check_tables_have_rows(
            program,
            self.count - select(self.offsets.given, _PADDING_REQUESTS, 0),
            one_for_each="request",
        )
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
        number, read = request.number, request.read
        last = read("last_block")
        self._expect_blocks(rules, number, last, last - request.writes + 1, read("initial_block"))
        self._expect_slot(rules, number, request.source)
        accepted = select(request.empty, 1, read("accepted"))
        self._expect_counts(rules, number, read("computed"), accepted, read("count", 0))
        for i in loop(select(rules.all_hold, request.writes, 0)):
            self._expect_write(rules, number, i, Write(request, i), request.length)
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

    def _expect_blocks(self, rules: Rules, number: Value, *blocks: Value) -> None:
        """`blocks` are the columns of the table of slots for the last, first and initial state."""
        count = maximum(self.program.field("blocks"), 1)
        for tensor, block in zip((self.last, self.first, self.initial), blocks, strict=True):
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
        """`count` is how many columns the request's new state has."""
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

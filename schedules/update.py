"""The decode step's tensors, and the conditions on them."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.program import Program
from ..tracing.statements import otherwise, when
from ..tracing.tensors import Tensor
from .steps import Request, Rules, Step


class Update(Step):
    beyond_plain_decode = ("cache_seqlens",)
    shifts_all_columns = True

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.pool = Tensor(program, "conv_state")
        self.slots = Tensor(program, "conv_state_indices")
        self.seen = Tensor(program, "cache_seqlens")
        self.final = Tensor(program, "final_state_out")
        self.pools = [self.pool, self.final]

    def destinations(self) -> Iterator[Tensor]:
        with when(self.final.given):
            yield self.final
        with otherwise():
            yield self.pool

    def check(self) -> None:
        super().check()
        slots = self.program.field("slots")
        self.program.require(
            self.slots.given | slots.eq(self.count),
            InvalidValueError,
            "conv_state has a batch of {}; expected {}, the batch of x, unless conv_state_indices "
            "picks the slots.",
            *(slots, self.count),
        )
        if self.program.host_memory:
            with when(self.slots.given | self.seen.given):
                self.check_requests()

    def expect(self, request: Request, rules: Rules) -> None:
        number, slots = request.number, self.program.field("slots")
        rules.expect(
            request.source < slots,
            OutOfRangeError,
            "conv_state_indices[{}] is {}; expected a slot below {}, or a negative one to skip.",
            *(number, request.source, slots),
        )
        with when(request.reader.given(self.seen.name)):
            seen = request.read(self.seen.name)
            message = "cache_seqlens[{}] is {}; expected at least 0."
            rules.expect(seen >= 0, OutOfRangeError, message, number, seen)

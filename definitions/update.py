"""The decode step: each row continues from its state, which shifts or turns as a ring."""

from __future__ import annotations

from collections.abc import Iterator

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.program import Program
from ..tracing.statements import choose, otherwise, when
from ..tracing.tensors import Tensor
from ..tracing.values import Value, constant, maximum
from .requests import Request, Rules, Step, Write, flag


class Update(Step):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.pool = Tensor(program, "conv_state")
        self.slots = Tensor(program, "conv_state_indices")
        self.seen = Tensor(program, "cache_seqlens")
        self.final = Tensor(program, "final_state_out")

    @property
    def count(self) -> Value:
        return self.program.field("B")

    def number_at(self, row: Value, position: Value) -> Value:
        return row

    @property
    def pools(self) -> list[Tensor]:
        return [self.pool, self.final]

    def destinations(self) -> Iterator[Tensor]:
        with when(self.final.given):
            yield self.final
        with otherwise():
            yield self.pool

    def check(self, on_cpu: bool) -> None:
        super().check(on_cpu)
        slots = self.program.field("slots")
        self.program.require(
            self.slots.given | slots.eq(self.count),
            InvalidValueError,
            "conv_state has a batch of {}; expected {}, the batch of x, unless conv_state_indices "
            "picks the slots.",
            *(slots, self.count),
        )
        if on_cpu:
            with when(self.slots.given | self.seen.given):
                self.check_requests()

    def plan(self, number: Value, rules: Rules) -> Request:
        slots, columns, length = map(self.program.field, ("slots", "C", "L"))
        slot = self.slots.index_or(number, number)
        rules.expect(
            slot < slots,
            OutOfRangeError,
            "conv_state_indices[{}] is {}; expected a slot below {}, or a negative one to skip.",
            *(number, slot, slots),
        )
        seen = self.seen.index_or(0, number)
        rules.expect(
            (seen >= 0) | (slot < 0),
            OutOfRangeError,
            "cache_seqlens[{}] is {}; expected at least 0.",
            *(number, seen),
        )
        return Request(
            row=number,
            start=constant(0),
            length=length,
            live=((slot >= 0) & rules.kept).let("live"),
            source=slot,
            past=columns,
            empty=flag(False),
            muted=constant(0),
            writes=constant(1),
            write=lambda _: Write(slot, columns, columns, length, flag(True)),
            ring=choose(self.seen.given, lambda: seen % maximum(columns, 1), -1),
        )

"""The forward pass, as its schedules see it."""

from __future__ import annotations

from ..tracing.program import Program
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Value
from .filter import Filter
from .sequences import Batch


class Forward:
    def __init__(self, program: Program) -> None:
        self.program, self.filter, self.batch = program, Filter(program), Batch(program)
        self.out, self.final = Tensor(program, "out"), Tensor(program, "final_states_out")
        self.check = self.batch.check
        self.final_states = Stage(
            "final_states",
            lambda: (self.batch.count, program.field("D"), 1),
            self._final_state,
            lambda: self.final.given,
            cost=program.spec.history,
        )

    @property
    def per_token(self) -> list[Tensor]:
        return [*self.filter.per_token, self.out, self.filter.residual]

    def _final_state(self, n: Value, channels: Channels, _: Value) -> None:
        """Column by column, so that it may overwrite the initial state as it goes."""
        reader = self.batch.reader()
        # The columns share these, which a reader traces only once.
        for name in ("row", "end", "last_label"):
            reader.read(name, n)
        channels.store_columns(
            self.final, n, self.batch.history, lambda j: reader.read("final", n, channels, j)
        )

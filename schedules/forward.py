"""The forward pass, as its templates see it."""

from __future__ import annotations

from ..tracing.program import Program
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Value
from .convolution import Convolution
from .sequences import OnSequences


class Forward(OnSequences):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.convolution = convolution = Convolution(program)
        self.per_token = [*convolution.per_token, *convolution.outputs, *convolution.residual]
        self.final = Tensor(program, "final_states_out")
        self.final_states = Stage(
            "final_states",
            extents=lambda: (self.batch.count, program.field("D"), 1),
            body=self._final_state,
            wanted=lambda: self.final.given,
            cost=program.spec.history,
        )

    def _final_state(self, n: Value, channels: Channels, _: Value) -> None:
        """Column by column, so that it may overwrite the initial state as it goes."""
        reader = self.batch.reader()
        # The columns share these, which a reader traces only once.
        for name in ("row", "end", "last_label"):
            reader.read(name, n)
        channels.store_columns(
            self.final, n, self.spec.history, lambda j: reader.read("final", n, channels, j)
        )

"""The causal convolution of whole sequences, and their final states."""

from __future__ import annotations

from ..tracing.program import Program
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Value, select
from .filter import Filter
from .sequences import Batch


class Forward:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.filter = Filter(program)
        self.batch = Batch(program)
        self.out = Tensor(program, "out")
        self.final = Tensor(program, "final_states_out")
        self.outputs = Stage("outputs", self.batch.tokens, self._output, cost=program.spec.width)
        self.final_states = Stage(
            "final_states",
            lambda: (self.batch.states, program.field("D"), 1),
            self._final_state,
            lambda: self.final.given,
            cost=program.spec.history,
        )

    def check(self, on_cpu: bool) -> None:
        self.batch.check(on_cpu)

    def stages(self) -> list[Stage]:
        # Final states come last, because they may overwrite the initial ones.
        return [self.outputs, self.final_states]

    def _output(self, row: Value, channels: Channels, t: Value) -> None:
        sequence = self.batch.at(row, t)
        z = self.filter.preactivation(
            channels, lambda tap: sequence.sample(channels, t - tap.delay)
        )
        y = self.filter.output(z, lambda tensor: channels.load(tensor, row, t))
        channels.store(self.out, row, t, select(sequence.live, y, 0.0))

    def _final_state(self, state: Value, channels: Channels, _: Value) -> None:
        sequence, history = self.batch.owner(state, last=True), self.batch.history
        channels.store_columns(
            self.final,
            state,
            history,
            lambda j: sequence.sample(channels, sequence.end - history + j),
        )

"""The backward pass, as its schedules see it."""

from __future__ import annotations

from collections.abc import Callable

from ..core.formula import TOKENS
from ..tracing.arithmetic import arithmetic
from ..tracing.program import Program
from ..tracing.reader import Load
from ..tracing.statements import when
from ..tracing.tensors import Channels, Tensor
from ..tracing.values import Value
from .filter import Filter, Source, Taps
from .sequences import Batch


class Backward:
    """A channel has `sums` sums over its tokens: one for each tap, then one for each of
    `channel_gradients`, of which dbias is the first."""

    def __init__(self, program: Program) -> None:
        self.program, self.spec = program, program.spec
        self.filter, self.batch = Filter(program), Batch(program)
        self.dout, self.dweight, self.dfinal, self.dinitial = (
            Tensor(program, n) for n in ("dout", "dweight", "dfinal_states", "dinitial_states")
        )
        self.token_gradients, self.channel_gradients = (
            [Tensor(program, f"d{tensor.name}") for tensor in tensors]
            for tensors in (
                [tensor for tensor in self.filter.per_token if tensor.axes == TOKENS],
                [self.filter.bias, *self.filter.per_channel],
            )
        )
        self.sums = self.spec.width + len(self.channel_gradients)
        # Whether an operand's gradient needs z.
        self.needs_z = any(term.op == "operand" for term in self.spec.formula.after.walk())
        self.check = self.batch.check

    def g(self, z: Value | Callable[[], Value], load: Load) -> Value:
        """The gradient at z, for live tokens."""
        return self.filter.reader(load, z=z).read("dz")

    def du(self, taps: Taps, like: Value, weight: Source, later: Source) -> Value:
        """The gradient of the convolution's input, but for that of the final states."""
        zero = arithmetic().zero().like(like)
        return self.filter.over_taps("du_sum", taps, zero, weight=weight, du_window=later)

    def add_to_weight(self, total: Value, g: Value, u: Value) -> Value:
        return self.filter.reader(g=g, window=u).add("dweight_sum", total)

    def add_to_bias(self, total: Value, g: Value) -> Value:
        return self.filter.reader(g=g).add("dbias_sum", total)

    def operand_terms(self, du: Value, z: Value | None, load: Load) -> dict[str, Value]:
        """For live tokens, each of `token_gradients`, and what the other sums gain."""
        reader = self.filter.reader(load, du=du, z=z, label=0)
        tensors = (*self.token_gradients, *self.channel_gradients[1:])
        return {t.name: reader.read(f"{t.name}_terms").like(du) for t in tensors}

    def add_to_operand(self, tensor: Tensor, total: Value, terms: Value) -> Value:
        return self.filter.reader(**{f"{tensor.name}_terms": terms}).add(
            f"{tensor.name}_sum", total
        )

    def store_total(self, channels: Channels, number: Value, total: Value) -> None:
        total, width = total.cast(arithmetic().dtype), self.spec.width
        with when(number < width):
            channels.store(self.dweight, 0, number, total)
        for i, tensor in enumerate(self.channel_gradients):
            with when(number.eq(width + i) & tensor.given):
                channels.store(tensor, 0, 0, total)

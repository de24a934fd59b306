"""The gradients of the causal convolution. With g[t] = dout[t] * act'(z[t]):

    du[t]      = sum over k of weight[k] * g[t + (W - 1 - k) * dilation]  +  dfinal_states at t
    dweight[k] = sum over t of g[t] * u[t - (W - 1 - k) * dilation]
    dbias      = sum over t of g[t]

du is dx from a sequence's first token on, and dinitial_states before it.
"""

from __future__ import annotations

from collections.abc import Callable

from ..tracing.arithmetic import arithmetic
from ..tracing.program import Program
from ..tracing.statements import Memory, Variable, choose, loop, otherwise, when
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Int, Value, ceil_div, minimum, select
from .filter import Filter, Tap, Taps, weighted_sum
from .sequences import Batch, Sequence

# Tokens in one partial sum of the weight gradient. It depends on no thread count, so neither do
# the results.
CHUNK = 256

Gradient = Callable[[Sequence, Channels, Value], Value]


class Backward:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.spec = spec = program.spec
        self.filter = Filter(program)
        self.batch = Batch(program)
        self.dout, self.dx, self.dweight, self.dbias, self.dfinal, self.dinitial = (
            Tensor(program, name)
            for name in ("dout", "dx", "dweight", "dbias", "dfinal_states", "dinitial_states")
        )
        self.totals = Stage("totals", lambda: (1, program.field("D"), spec.width + 1), self._total)

    def check(self, on_cpu: bool) -> None:
        self.batch.check(on_cpu)

    def stages(self) -> list[Stage]:
        program, tokens, width = self.program, self.batch.tokens, self.spec.width
        rows, channels, length = tokens()
        program.scratch("g", self.spec.compute_dtype, rows * channels * length)
        self.reserve_partials(rows * ceil_div(length, CHUNK))
        return [
            Stage("g", tokens, self._keep_g, cost=width),
            Stage("dx", tokens, self._dx, cost=width),
            self.initial_gradients("dinitial", self._kept_g),
            Stage(
                "partials",
                lambda: (program.field("chunks"), program.field("D"), width + 1),
                self._partial,
                cost=CHUNK,
            ),
            self.totals,
        ]

    def g(self, sequence: Sequence, channels: Channels, t: Value) -> Value:
        def z() -> Value:
            return self.filter.preactivation(
                channels, lambda tap: sequence.sample(channels, t - tap.delay)
            )

        return self.filter.through_activation(channels.load(self.dout, sequence.row, t), z)

    def du(self, sequence: Sequence, channels: Channels, t: Value, g: Gradient) -> Value:
        def later(tap: Tap) -> Value:
            position = (t + tap.delay).let()
            counts = (position >= sequence.start) & sequence.holds(position)
            return choose(counts, lambda: g(sequence, channels, position), 0.0)

        weights = self.filter.weights_of(channels)
        total = weighted_sum(Taps(self.spec), channels.zero(), weights, later)
        total = choose(
            self.reaches_final(sequence, t),
            lambda: total + self.final_at(sequence, channels, t),
            total,
        )
        return select(sequence.live, total, 0.0)

    def reaches_final(self, sequence: Sequence, t: Value) -> Value:
        """Whether u[t] is part of a final state that has a gradient."""
        near_end = self.dfinal.given & (t >= sequence.end - self.spec.history)
        return near_end & choose(
            near_end, lambda: sequence.holds(sequence.end - 1).cast("int64"), 0
        ).ne(0)

    def final_at(self, sequence: Sequence, channels: Channels, t: Value) -> Value:
        return channels.load(self.dfinal, sequence.state, t - sequence.end + self.spec.history)

    def initial_gradients(self, name: str, g: Gradient) -> Stage:
        history = self.spec.history

        def body(state: Value, channels: Channels, column: Value) -> None:
            sequence = self.batch.owner(state, last=False)
            du = self.du(sequence, channels, (sequence.start - history + column).let(), g)
            channels.store(self.dinitial, state, column, du)

        return Stage(
            name,
            lambda: (self.batch.states, self.program.field("D"), history),
            body,
            lambda: self.dinitial.given,
            cost=self.spec.width,
        )

    def reserve_partials(self, chunks: Value) -> None:
        self.program.share("chunks", chunks)
        count = chunks * (self.spec.width + 1) * self.program.field("D")
        self.program.scratch("partials", self.spec.compute_dtype, count)

    def partial_at(self, chunk: Value, channel: Value, term: Int) -> tuple[Memory, Value]:
        """Terms 0 to W - 1 are dweight's; term W is dbias."""
        offset = (chunk * (self.spec.width + 1) + term) * self.program.field("D") + channel
        return self.program.memory("partials", self.spec.compute_dtype), offset

    def store_total(self, channels: Channels, term: Value, total: Value) -> None:
        total = total.cast(arithmetic().dtype)
        with when(term < self.spec.width):
            channels.store(self.dweight, 0, term, total)
        with otherwise(), when(self.dbias.given):
            channels.store(self.dbias, 0, 0, total)

    def _g_at(self, row: Value, channels: Channels, t: Value) -> tuple[Memory, Value]:
        _, count, length = self.batch.tokens()
        if self.spec.layout == "channel-last":
            offset = (row * length + t) * count + channels.first
        else:
            offset = (row * count + channels.first) * length + t
        return self.program.memory("g", self.spec.compute_dtype), offset

    def _keep_g(self, row: Value, channels: Channels, t: Value) -> None:
        memory, offset = self._g_at(row, channels, t)
        memory.store(offset, self.g(self.batch.at(row, t), channels, t))

    def _kept_g(self, sequence: Sequence, channels: Channels, t: Value) -> Value:
        memory, offset = self._g_at(sequence.row, channels, t)
        return memory.load(offset)

    def _dx(self, row: Value, channels: Channels, t: Value) -> None:
        channels.store(self.dx, row, t, self.du(self.batch.at(row, t), channels, t, self._kept_g))

    def _partial(self, chunk: Value, channels: Channels, term: Value) -> None:
        length = self.program.field("L")
        per_row = ceil_div(length, CHUNK).let()
        row, first = (chunk // per_row).let(), (chunk % per_row * CHUNK).let()
        total, tap = Variable(arithmetic().zero().cast("float64")), Tap(self.spec, term, 0)
        for t in loop(minimum(first + CHUNK, length), start=first):
            sequence = self.batch.at(row, t)
            with when(sequence.live):
                u = choose(
                    term < self.spec.width,
                    lambda: sequence.sample(channels, t - tap.delay),
                    1.0,
                )
                total.add((self._kept_g(sequence, channels, t) * u).cast("float64"))
        memory, offset = self.partial_at(chunk, channels.first, term)
        memory.store(offset, total.get().cast(memory.dtype))

    def _total(self, _: Value, channels: Channels, term: Value) -> None:
        total = Variable(arithmetic().zero().cast("float64"))
        for chunk in loop(self.program.field("chunks")):
            memory, offset = self.partial_at(chunk, channels.first, term)
            total.add(memory.load(offset).cast("float64"))
        self.store_total(channels, term, total.get())

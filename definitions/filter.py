"""The formula that every causal operation shares:

z[t] = bias + sum over k of weight[k] * u[t - (W - 1 - k) * dilation]
y[t] = act(z[t]) + residual[t]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..core.spec import Spec
from ..tracing.arithmetic import Grade, arithmetic
from ..tracing.program import Program
from ..tracing.statements import Variable, choose, loop
from ..tracing.tensors import Channels, Tensor
from ..tracing.values import Int, Value


@dataclass(frozen=True)
class Tap:
    """Tap number `base + offset`, where only `base` can be a run-time value."""

    spec: Spec
    base: Int
    offset: int

    @property
    def index(self) -> Int:
        return self.base + self.offset

    @property
    def delay(self) -> Int:
        return (self.spec.width - 1 - self.index) * self.spec.dilation

    @property
    def fixed_delay(self) -> int:
        """The delay of an unrolled tap."""
        assert isinstance(self.delay, int)
        return self.delay


@dataclass(frozen=True)
class Taps:
    """An order for the taps: loops whose bodies hold `unroll` taps, `spacing` apart."""

    spec: Spec
    unroll: int = 1
    spacing: int = 1

    @classmethod
    def unrolled(cls, spec: Spec) -> Taps:
        return cls(spec, spec.width)

    def __iter__(self) -> Iterator[Tap]:
        width, span = self.spec.width, self.unroll * self.spacing
        if self.unroll == width:
            yield from (Tap(self.spec, 0, k) for k in range(width))
            return
        for outer in loop(width // span):
            for inner in loop(self.spacing):
                base = (outer * span + inner).let("k")
                yield from (Tap(self.spec, base, j * self.spacing) for j in range(self.unroll))
        for k in loop(width, start=width - width % span):
            yield Tap(self.spec, k, 0)


Source = Callable[[Tap], Value]


def weighted_sum(taps: Taps, start: Value, weight: Source, sample: Source) -> Value:
    """`start` has the shape of the result."""
    total = Variable(start)
    for tap in taps:
        total.set(arithmetic().fma(weight(tap), sample(tap), total.get()))
    return total.get()


def silu(z: Value, grade: Grade) -> Value:
    return arithmetic().divide(z, 1.0 + arithmetic().exp_negative(z, grade), grade)


def silu_gradient(dout: Value, z: Value) -> Value:
    """dout * sigmoid(z) * (1 + z * (1 - sigmoid(z)))."""
    maths = arithmetic()
    sigmoid = maths.divide(1.0, 1.0 + maths.exp_negative(z, Grade.GRADIENT), Grade.GRADIENT)
    scaled = dout * sigmoid
    return maths.fma(scaled, maths.fma(z * -1.0, sigmoid, z), scaled)


class Filter:
    """The weights, bias, activation and residual of a call."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.spec = spec = program.spec
        self.x = Tensor(program, "x")
        self.weight = Tensor(program, "weight")
        self.bias = Tensor(program, "bias")
        self.grade = Grade.SINGLE
        if spec.op in ("update", "serving") and spec.dtype == "float16":
            self.grade = Grade.EXACT
        elif spec.op != "backward" and spec.dtype.endswith("16"):
            self.grade = Grade.HALF

    @property
    def residual(self) -> Tensor:
        return Tensor(self.program, "residual")

    def bias_of(self, channels: Channels) -> Value:
        return choose(self.bias.given, lambda: channels.load(self.bias, 0, 0), 0.0)

    def weights_of(self, channels: Channels) -> Source:
        return lambda tap: channels.load(self.weight, 0, tap.index)

    def preactivation(self, channels: Channels, sample: Source) -> Value:
        """z, with the weights read where they lie."""
        bias, weights = self.bias_of(channels), self.weights_of(channels)
        return weighted_sum(Taps(self.spec), bias, weights, sample)

    def activate(self, z: Value, grade: Grade) -> Value:
        return choose(self.program.field("silu").ne(0), lambda: silu(z, grade), z)

    def output(
        self,
        z: Value,
        load: Callable[[Tensor], Value],
        mask: Callable[[Value], Value] = lambda y: y,
    ) -> Value:
        """y. `load` reads a tensor at the positions of `z`; `mask` comes before the residual."""
        residual = self.residual
        if self.grade is not Grade.HALF:
            y = mask(self.activate(z, self.grade))
            return choose(residual.given, lambda: y + load(residual), y)
        # A residual can cancel the leading bits, which would expose the cheap exponential.
        return choose(
            residual.given,
            lambda: mask(self.activate(z, Grade.SINGLE)) + load(residual),
            lambda: mask(self.activate(z, Grade.HALF)),
        )

    def through_activation(self, dout: Value, z: Callable[[], Value]) -> Value:
        """The gradient at z."""
        return choose(self.program.field("silu").ne(0), lambda: silu_gradient(dout, z()), dout)

"""The convolution's blocks, as every causal schedule reads them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..core.formula import CHANNELS
from ..core.spec import Spec
from ..definitions.convolution import delay
from ..tracing.arithmetic import Grade, arithmetic
from ..tracing.program import Program
from ..tracing.reader import Load, Reader
from ..tracing.statements import Variable, choose, loop
from ..tracing.tensors import Channels, Tensor
from ..tracing.values import Condition, Int, Value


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
        found: Int = delay(self.spec, self.index)
        return found

    @property
    def fixed_delay(self) -> int:
        """The delay of an unrolled tap."""
        assert isinstance(self.delay, int)
        return self.delay


@dataclass(frozen=True)
class Taps:
    """The taps in a loop whose body holds `unroll` of them.

    They always come first to last, so that every kernel adds them up to the same bits.
    """

    spec: Spec
    unroll: int = 1

    @classmethod
    def unrolled(cls, spec: Spec) -> Taps:
        return cls(spec, spec.width)

    def __iter__(self) -> Iterator[Tap]:
        width, unroll = self.spec.width, self.unroll
        if unroll == width:
            yield from (Tap(self.spec, 0, k) for k in range(width))
            return
        for turn in loop(width // unroll):
            base = (turn * unroll).let("k")
            yield from (Tap(self.spec, base, j) for j in range(unroll))
        for k in loop(width, start=width - width % unroll):
            yield Tap(self.spec, k, 0)


Source = Callable[[Tap], Value]


def grade_of(spec: Spec) -> Grade:
    """The cheapest exponential that keeps the accuracy rule, whatever is added afterwards.

    It is the same for forward, update and serving, whose outputs have the same bits.
    """
    if spec.fuse:
        return Grade.SINGLE
    if spec.op == "backward":
        return Grade.GRADIENT
    return Grade.EXACT if spec.dtype == "float16" else Grade.SINGLE


def is_rough_without_residual(spec: Spec) -> bool:
    """Whether the output then takes `Grade.HALF`. A residual can cancel the leading bits, which
    would expose so cheap an exponential."""
    plain = not spec.fuse and spec.op in ("forward", "update", "serving")
    return plain and spec.dtype == "bfloat16" and arithmetic().graded


class Filter:
    """`load` gives an operand, or the residual, at the tokens that are being computed."""

    def __init__(self, program: Program) -> None:
        self.program, self.spec, self.grade = program, program.spec, grade_of(program.spec)
        self.x, self.weight, self.bias = (Tensor(program, n) for n in ("x", "weight", "bias"))
        operands = [Tensor(program, operand.name) for operand in self.spec.formula.operands]
        self.per_channel = [tensor for tensor in operands if tensor.axes == CHANNELS]
        self.per_token = [self.x, *(tensor for tensor in operands if tensor.axes != CHANNELS)]
        # Those that make up the convolution's input.
        needed = program.definition.needed(["u"])
        self.inputs = [tensor for tensor in self.per_token if tensor.name in needed]

    @property
    def residual(self) -> Tensor:
        return Tensor(self.program, "residual")

    def reader(self, load: Load | None = None, /, **known: Any) -> Reader:
        return Reader(self.program, known, load, self.grade)

    def input(self, load: Load) -> Value:
        return self.reader(load).read("u")

    def bias_of(self, channels: Channels) -> Value:
        return self.reader(channels.at(0, 0)).start("z").like(channels.zero())

    def weights_of(self, channels: Channels) -> Source:
        return lambda tap: channels.load(self.weight, 0, tap.index)

    def over_taps(self, block: str, taps: Taps, start: Value, **terms: Source) -> Value:
        """The sum `block`, with each buffer that it reads given tap by tap. `start` has the shape
        of the result."""

        def add(total: Value, tap: Tap) -> Value:
            return self.reader(**{n: term(tap) for n, term in terms.items()}).add(block, total)

        if taps.unroll == self.spec.width:
            return functools.reduce(add, taps, start)
        total = Variable(start)
        for tap in taps:
            total.set(add(total.get(), tap))
        return total.get()

    def preactivation(self, taps: Taps, bias: Value, weight: Source, sample: Source) -> Value:
        return self.over_taps("z", taps, bias, weight=weight, window=sample)

    def output(self, z: Value, load: Load, audible: Condition = True, **known: Any) -> Value:
        def read(grade: Grade, **more: Any) -> Value:
            given = known | more | {"z": z, "audible": audible}
            return Reader(self.program, given, load, grade).read("result").like(z)

        if not is_rough_without_residual(self.spec):
            return read(self.grade)
        return choose(
            self.residual.given,
            lambda: read(self.grade, has_residual=True),
            lambda: read(Grade.HALF, has_residual=False),
        )

"""Dense convolution and its gradients. On each spatial axis, output p and tap k meet input

    i = p * stride + k * dilation - padding before

and the input is zero outside its bounds. One spatial axis is treated as two, the first of size 1.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from ..core.errors import InvalidValueError
from ..tracing.arithmetic import arithmetic
from ..tracing.program import Program
from ..tracing.statements import Variable, choose, loop, when
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Condition, Int, Value, constant


@dataclass(frozen=True)
class Axis:
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    flip: bool = False

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def source(self, p: Int, k: Int) -> Int:
        return p * self.stride + k * self.dilation - self.before

    def stored(self, k: Int) -> Int:
        """Where the weight keeps tap k."""
        return self.kernel - 1 - k if self.flip else k


class Image(Tensor):
    """A tensor of (batch or output channel, channel, [rows,] columns)."""

    def extent(self, axis: int) -> Value:
        return self.size(axis - 2) if axis or len(self.axes) == 4 else constant(1)

    def pitch(self, axis: int) -> Value:
        return (
            self.stride(len(self.axes) - 2 + axis) if axis or len(self.axes) == 4 else constant(0)
        )

    def at(self, first: Int, channel: Int, row: Int, column: Int) -> Value:
        return self.offset(first, channel) + self.pitch(0) * row + self.pitch(1) * column

    def size(self, axis: int) -> Value:
        return super().size(axis % len(self.axes))

    def has(self, axis: int, index: Int) -> Value:
        return (constant(index) >= 0) & (self.extent(axis) > index)

    def padded(self, first: Int, channel: Int, row: Int, column: Int) -> Value:
        inside = self.has(0, row) & self.has(1, column)
        return choose(inside, lambda: self.load(self.at(first, channel, row, column)), 0.0)


class Dense:
    """`source` is x or dx, and `result` is out or dout."""

    names: tuple[str, str, str]

    def __init__(self, program: Program) -> None:
        self.program = program
        assert program.spec.geometry
        self.geometry = g = program.spec.geometry
        self.source, self.weight, self.result = (Image(program, name) for name in self.names)
        axes = [
            Axis(k, s, d, *p, g.flip)
            for k, s, d, p in zip(g.kernel, g.stride, g.dilation, g.padding, strict=True)
        ]
        self.axes = [Axis(), *axes][-2:]
        self.inputs, self.outputs = g.in_channels // g.groups, g.out_channels // g.groups

    def check(self, on_cpu: bool) -> None:
        for number, axis in enumerate(self.axes):
            size, found = self.source.extent(number), self.result.extent(number)
            padded = size + (axis.before + axis.after)
            self.program.require(
                padded >= axis.reach,
                InvalidValueError,
                f"{self.source.name} has a spatial size of {{}}, which is {{}} when padded; "
                f"expected at least {axis.reach}, the span of the kernel.",
                *(size, padded),
            )
            expected = (padded - axis.reach) // axis.stride + 1
            self.program.require(
                found.eq(expected),
                InvalidValueError,
                f"{self.result.name} has spatial size {{}}; expected {{}} for an input of {{}}.",
                *(found, expected, size),
            )

    def weight_at(self, output: Int, channel: Int, ky: Int, kx: Int) -> Value:
        """`output` counts over all groups, and `channel` within its group."""
        return self.weight.at(output, channel, self.axes[0].stored(ky), self.axes[1].stored(kx))

    def taps(self) -> Iterator[tuple[Value, Value]]:
        for ky in loop(self.axes[0].kernel):
            for kx in loop(self.axes[1].kernel):
                yield ky, kx

    def over(self, image: Image) -> tuple[Int, Int, Int]:
        return image.size(0), image.size(1), image.extent(0) * image.extent(1)


class Sum:
    """A sum in float64, which no length of reduction can push past the accuracy rule."""

    def __init__(self, start: Value) -> None:
        self.total = Variable(start.cast("float64"))

    def add(self, term: Value) -> None:
        self.total.add(term.cast("float64"))

    def get(self) -> Value:
        return self.total.get().cast(arithmetic().dtype)


class Gather(Dense, ABC):
    """Each element of `produced` is a weighted sum over `gathered`, so nothing is scattered."""

    gathered: Image
    produced: Image
    # Channels in one group.
    gathered_channels: int
    produced_channels: int

    @abstractmethod
    def meet(self, axis: Axis, position: Value, k: Int) -> tuple[Condition, Value]:
        """Whether tap k links `position` to a gathered position, and to which."""

    @abstractmethod
    def factor(self, group: Int, produced: Int, gathered: Int, ky: Int, kx: Int) -> Value:
        """The weight that links two channels of a group."""

    def start(self, channel: Int) -> Value:
        return arithmetic().zero()

    def links(self, row: Value, column: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Each tap that reaches a produced position, and the gathered position that it reads."""
        for ky, kx in self.taps():
            down, i = self.meet(self.axes[0], row, ky)
            across, j = self.meet(self.axes[1], column, kx)
            with when(down & across):
                yield ky, kx, i.let(), j.let()

    def stages(self) -> list[Stage]:
        cost = self.gathered_channels * self.geometry.taps
        return [Stage("gather", lambda: self.over(self.produced), self._element, cost=cost)]

    def _element(self, n: Value, channels: Channels, position: Value) -> None:
        channel, columns = channels.first, self.produced.extent(1)
        row, column = (position // columns).let(), (position % columns).let()
        group, own = channel // self.produced_channels, channel % self.produced_channels
        total = Sum(self.start(channel))
        for ky, kx, i, j in self.links(row, column):
            for c in loop(self.gathered_channels):
                sample = self.gathered.padded(n, group * self.gathered_channels + c, i, j)
                total.add(sample * self.factor(group, own, c, ky, kx))
        self.produced.store(self.produced.at(n, channel, row, column), total.get())


class Conv(Gather):
    names = ("x", "weight", "out")

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.gathered, self.gathered_channels = self.source, self.inputs
        self.produced, self.produced_channels = self.result, self.outputs

    def meet(self, axis: Axis, position: Value, k: Int) -> tuple[Condition, Value]:
        return True, constant(axis.source(position, k))

    def factor(self, group: Int, produced: Int, gathered: Int, ky: Int, kx: Int) -> Value:
        return self.weight.load(self.weight_at(group * self.outputs + produced, gathered, ky, kx))

    def start(self, channel: Int) -> Value:
        bias = Tensor(self.program, "bias")
        return choose(bias.given, lambda: bias.load(bias.offset(channel)), 0.0)


class ConvBackwardData(Gather):
    names = ("dx", "weight", "dout")

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.gathered, self.gathered_channels = self.result, self.outputs
        self.produced, self.produced_channels = self.source, self.inputs

    def meet(self, axis: Axis, position: Value, k: Int) -> tuple[Condition, Value]:
        scaled = (position - axis.source(0, k)).let()
        return (scaled % axis.stride).eq(0), scaled // axis.stride

    def factor(self, group: Int, produced: Int, gathered: Int, ky: Int, kx: Int) -> Value:
        return self.weight.load(self.weight_at(group * self.outputs + gathered, produced, ky, kx))


class ConvBackwardWeight(Dense):
    names = ("x", "dweight", "dout")

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.dbias = Tensor(program, "dbias")
        self.terms = self.inputs * self.geometry.taps

    def stages(self) -> list[Stage]:
        outputs = self.geometry.out_channels
        return [
            Stage("dweight", lambda: (1, outputs, self.terms), self._weight, cost=1 << 12),
            Stage("dbias", lambda: (1, outputs, 1), self._bias, lambda: self.dbias.given, 1 << 12),
        ]

    def term(self, number: Value) -> tuple[Value, Value, Value]:
        """The channel and the two taps of one of an output's weights."""
        columns, taps = self.axes[1].kernel, self.geometry.taps
        return number // taps, number % taps // columns, number % columns

    def _positions(self) -> Iterator[tuple[Value, Value, Value]]:
        for n in loop(self.result.size(0)):
            for p in loop(self.result.extent(0)):
                for q in loop(self.result.extent(1)):
                    yield n, p, q

    def _weight(self, _: Value, channels: Channels, number: Value) -> None:
        output, (c, ky, kx) = channels.first, self.term(number)
        total, channel = Sum(arithmetic().zero()), output // self.outputs * self.inputs + c
        for n, p, q in self._positions():
            x = self.source.padded(
                n, channel, self.axes[0].source(p, ky), self.axes[1].source(q, kx)
            )
            total.add(x * self.result.load(self.result.at(n, output, p, q)))
        self.weight.store(self.weight_at(output, c, ky, kx), total.get())

    def _bias(self, _: Value, channels: Channels, __: Value) -> None:
        total = Sum(arithmetic().zero())
        for n, p, q in self._positions():
            total.add(self.result.load(self.result.at(n, channels.first, p, q)))
        self.dbias.store(self.dbias.offset(channels.first), total.get())

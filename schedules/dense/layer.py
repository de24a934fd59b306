"""A dense layer as its templates see it: the tensors, the sizes, and the definition's blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...core.errors import InvalidValueError
from ...definitions.dense import AXES
from ...tracing.arithmetic import arithmetic
from ...tracing.program import Program
from ...tracing.reader import Load, Reader
from ...tracing.statements import Variable, choose, loop, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, constant
from ..operation import Operation


@dataclass(frozen=True)
class Axis:
    program: Program
    name: str
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def read(self, block: str, position: Int, k: Int) -> Value:
        return Reader(self.program).read(f"{block}_{self.name}", position, k)

    def source(self, p: Int, k: Int) -> Value:
        """The input that output p and tap k meet."""
        return self.read("input", p, k)


class Image(Tensor):
    """A tensor of (batch, channel, [rows,] columns)."""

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


class Dense(Operation):
    """`source` is x or dx, and `result` is out or dout."""

    names: tuple[str, str]

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        assert program.spec.geometry
        self.geometry = g = program.spec.geometry
        self.source, self.result = (Image(program, name) for name in self.names)
        real = zip(g.kernel, g.stride, g.dilation, g.padding, strict=True)
        sizes = [(1, 1, 1, 0, 0), *((k, s, d, *p) for k, s, d, p in real)][-2:]
        self.axes = [Axis(program, name, *each) for name, each in zip(AXES, sizes, strict=True)]
        self.inputs, self.outputs = g.in_channels // g.groups, g.out_channels // g.groups

    def check(self) -> None:
        """Fail the call unless each spatial size of `result` is what convolving `source` gives."""
        for axis_index, axis in enumerate(self.axes):
            source_size, result_size = (
                self.source.extent(axis_index),
                self.result.extent(axis_index),
            )
            padded = source_size + (axis.before + axis.after)
            self.program.require(
                padded >= axis.reach,
                InvalidValueError,
                f"{self.source.name} has a spatial size of {{}}, which is {{}} when padded; "
                f"expected at least {axis.reach}, the span of the kernel.",
                *(source_size, padded),
            )
            expected = (padded - axis.reach) // axis.stride + 1
            self.program.require(
                result_size.eq(expected),
                InvalidValueError,
                f"{self.result.name} has spatial size {{}}; expected {{}} for an input of {{}}.",
                *(result_size, expected, source_size),
            )

    def taps(self) -> Iterator[tuple[Value, Value]]:
        for ky in loop(self.axes[0].kernel):
            for kx in loop(self.axes[1].kernel):
                yield ky, kx


class Sum:
    """A sum in float64, which no length of reduction can push past the accuracy rule."""

    def __init__(self, start: Value) -> None:
        self.total = Variable(start.cast("float64"))

    def add(self, term: Value) -> None:
        self.total.add(term.cast("float64"))

    def get(self) -> Value:
        return self.total.get().cast(arithmetic().dtype)


class Gather(Dense):
    """Each element of `produced` is a weighted sum over `gathered`. Channels are one group's."""

    def __init__(self, program: Program) -> None:
        self.forward = program.spec.op == "conv"
        self.names = ("x", "out") if self.forward else ("dx", "dout")
        super().__init__(program)
        sides = (self.source, self.inputs), (self.result, self.outputs)
        gathered, produced = sides if self.forward else sides[::-1]
        self.gathered, self.gathered_channels = gathered
        self.produced, self.produced_channels = produced

    def meet(self, axis: Axis, position: Value, k: Int) -> tuple[Condition, Value]:
        """Whether tap k links `position` to a gathered position, and to which."""
        if self.forward:
            return True, axis.source(position, k)
        return axis.read("meets", position, k), axis.read("output", position, k)

    def links(self, row: Value, column: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Each tap that reaches a produced position, and the gathered position that it reads."""
        for ky, kx in self.taps():
            down, i = self.meet(self.axes[0], row, ky)
            across, j = self.meet(self.axes[1], column, kx)
            with when(down & across):
                yield ky, kx, i, j

    def factor(self, group: Int, produced: Int, gathered: Int, ky: Int, kx: Int) -> Value:
        """The weight that links two channels of a group."""
        return Reader(self.program).read("factor", group, produced, gathered, ky, kx)

    def add(self, total: Value, factor: Value, sample: Value) -> Value:
        return Reader(self.program, {"factor": factor, "window": sample}).add("total", total)

    def finish(self, total: Value, channel: Int, load: Load | None = None) -> Value:
        """The results for some whole sums of one channel, or of those whose bias `load` gives."""
        load = load or (lambda tensor: tensor.load(tensor.offset(channel)))
        return Reader(self.program, {"total": total}, load).read("result")


class WeightGradient(Dense):
    names = ("x", "dout")

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.dbias = Tensor(program, "dbias")
        self.terms = self.inputs * self.geometry.taps

    def add(self, total: Value, sample: Value, gradient: Value) -> Value:
        return Reader(self.program, {"window": sample, "g": gradient}).add("total", total)

    def write_weight(self, total: Value, output: Int, channel: Int, ky: Int, kx: Int) -> None:
        """`output` counts over all groups, and `channel` within its group."""
        Reader(self.program, {"total": total}).write("dweight", output, channel, ky, kx)

    def write_bias(self, total: Value, output: Int) -> None:
        Reader(self.program, {"bias_total": total}).write("dbias", output)

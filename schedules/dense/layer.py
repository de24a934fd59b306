"""A dense layer as its templates see it: the tensors, the sizes, and the definition's blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...core.errors import InvalidValueError
from ...definitions.dense import AXES
from ...tracing.program import Program
from ...tracing.reader import Load, Reader
from ...tracing.statements import Variable, choose, loop, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, ceil_div, constant
from ..operation import Operation


def even_parts(total: int, most: int) -> tuple[int, int]:
    """How many parts of at most `most` make up `total`, and their size."""
    count = -(-total // most)
    return count, -(-total // count)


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
    """A tensor of (batch, channel, [rows,] columns). Axis 0 is the rows, and 1 the columns."""

    def extent(self, axis: int) -> Value:
        return self.size(axis - 2) if axis or len(self.axes) == 4 else constant(1)

    def pitch(self, axis: int) -> Value:
        rank = len(self.axes)
        return self.stride(rank - 2 + axis) if axis or rank == 4 else constant(0)

    def positions(self, steps: Sequence[int] = (1, 1)) -> Value:
        """How many the batch has, in every `steps`th row and column."""
        rows, columns = (ceil_div(self.extent(axis), steps[axis]) for axis in range(2))
        return self.size(0) * columns * rows

    def at(self, n: Int, channel: Int, row: Value, column: Value) -> Value:
        row, column = row.cast("int64"), column.cast("int64")
        return self.offset(n, channel) + self.pitch(0) * row + self.pitch(1) * column

    def has(self, axis: int, index: Value) -> Value:
        return (index >= 0) & (self.extent(axis) > index)

    def padded(self, n: Int, channel: Int, row: Value, column: Value) -> Value:
        inside = self.has(0, row) & self.has(1, column)
        return choose(inside, lambda: self.load(self.at(n, channel, row, column)), 0.0)


class Dense(Operation):
    """`source` is x or dx, and `result` is out or dout. Counts of channels are one group's."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        assert program.spec.geometry
        self.geometry = g = program.spec.geometry
        self.gathers_x = self.spec.op != "conv-backward-data"
        self.source = Image(program, "x" if self.gathers_x else "dx")
        self.result = Image(program, "out" if self.spec.op == "conv" else "dout")
        real = zip(g.kernel, g.stride, g.dilation, g.padding, strict=True)
        sizes = [(1, 1, 1, 0, 0), *((k, s, d, *p) for k, s, d, p in real)][-2:]
        self.axes = [Axis(program, name, *each) for name, each in zip(AXES, sizes, strict=True)]
        self.inputs, self.outputs = g.in_channels // g.groups, g.out_channels // g.groups
        sides = (self.source, self.inputs), (self.result, self.outputs)
        gathered, produced = sides if self.gathers_x else sides[::-1]
        self.gathered, self.gathered_channels = gathered
        self.produced, self.produced_channels = produced
        self.terms = self.gathered_channels * g.taps
        # How many there are on each axis.
        self.phases = [1 if self.gathers_x else axis.stride for axis in self.axes]

    def check(self) -> None:
        """Fail the call unless each spatial size of `result` is what convolving `source` gives."""
        for i, axis in enumerate(self.axes):
            source_size, result_size = self.source.extent(i), self.result.extent(i)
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


class Gather(Dense):
    """Each element of `produced` is a weighted sum over `gathered`."""

    def meet(self, axis: Axis, position: Value, k: Int) -> tuple[Condition, Value]:
        """Whether tap k links `position` to a gathered position, and to which."""
        if self.gathers_x:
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
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.dbias = Tensor(program, "dbias")

    @property
    def multiply_adds(self) -> Value:
        return self.result.positions() * self.terms * self.result.size(1)

    def each_term(self) -> Iterator[tuple[Value, tuple[Value, Value, Value]]]:
        """Its number, and its channel and taps."""
        number = Variable(0)
        for c in loop(self.inputs):
            for ky, kx in self.taps():
                yield number.get(), (c, ky, kx)
                number.add(1)

    def add(self, total: Value, sample: Value, gradient: Value) -> Value:
        return Reader(self.program, {"window": sample, "g": gradient}).add("total", total)

    def write_weight(self, total: Value, output: Int, channel: Int, ky: Int, kx: Int) -> None:
        """`output` counts over all groups, and `channel` within its group."""
        Reader(self.program, {"total": total}).write("dweight", output, channel, ky, kx)

    def write_bias(self, total: Value, output: Int) -> None:
        Reader(self.program, {"bias_total": total}).write("dbias", output)

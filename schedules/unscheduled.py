"""A definition with no template: block after block, one element at a time.

Blocks that the definition materializes go to scratch memory. The others are evaluated where they
are read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from ..tracing.arithmetic import Precision
from ..tracing.blocks import MATERIALIZED
from ..tracing.program import Program
from ..tracing.reader import Reader
from ..tracing.statements import branches
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Int, Value, constant, unravel
from .convolution import is_rough_without_residual, precision_of
from .operation import Operation

# A guess at an element's multiply-adds, by which a CPU decides whether threads pay.
_COST = 64

# Blocks that are not evaluated from the definition, as functions of their indices.
_Sources = Mapping[str, Callable[..., Value]]


class MaterializedBlock:
    """A block's values, in scratch memory. It is made on the host."""

    def __init__(self, program: Program, name: str) -> None:
        self.program = program
        self.name = name
        self.dtype = str(program.definition[name].dtype)
        self.storage = "uint8" if self.dtype == "bool" else self.dtype
        count = math.prod(Reader(program).extents(name), start=constant(1))
        program.scratch(f"values_{name}", self.storage, count)

    def _offset(self, indices: Sequence[Int]) -> Value:
        offset = constant(0)
        for index, size in zip(indices, Reader(self.program).extents(self.name), strict=True):
            offset = offset * size + index
        return offset

    def load(self, *indices: Int) -> Value:
        memory = self.program.memory(f"values_{self.name}", self.storage)
        found = memory.load(self._offset(indices))
        return found.ne(0) if self.dtype == "bool" else found

    def stage(self, sources: _Sources) -> Stage:
        """The stage that fills it."""

        def fill(indices: list[Value]) -> None:
            reader = Reader(
                self.program, precision=precision_of(self.program.spec), indexed=sources
            )
            value = reader.read(self.name, *indices).cast(self.storage)
            memory = self.program.memory(f"values_{self.name}", self.storage)
            memory.store(self._offset(indices), value)

        return _stage(self.program, self.name, fill)


def _stage(program: Program, name: str, at_point: Callable[[list[Value]], None]) -> Stage:
    """A stage has three axes: the block's first two, and all its others as one."""

    def extents() -> tuple[Value, Value, Value]:
        first, second, *others = [*Reader(program).extents(name), constant(1)]
        return first, second, math.prod(others, start=constant(1))

    def body(first: Value, second: Channels, others: Value) -> None:
        sizes = Reader(program).extents(name)
        fastest_first = unravel(others, *reversed(sizes[3:]))
        at_point([first, second.first, *reversed(fastest_first)][: len(sizes)])

    def wanted() -> Value | bool:
        return Tensor(program, name).given if name in program.fields.arguments else True

    return Stage(f"plain_{name}", extents, body, wanted, _COST)


def _output_stage(program: Program, name: str, sources: _Sources) -> Stage:
    def write(indices: list[Value]) -> None:
        may_be_rough = name == "out" and is_rough_without_residual(program.spec)
        for is_rough in branches(may_be_rough and ~Tensor(program, "residual").given):
            precision = Precision.HALF if is_rough else precision_of(program.spec)
            Reader(program, precision=precision, indexed=sources).write(name, *indices)

    return _stage(program, name, write)


def stages(operation: Operation) -> list[Stage]:
    """On the host: reserve the scratch memory, and give the stages in their order."""
    program, definition = operation.program, operation.program.definition
    needed = definition.needed([name for name in definition.blocks if name in definition.arguments])
    found = []
    earlier: dict[str, Callable[..., Value]] = {}
    for name, block in definition.blocks.items():
        if name in definition.arguments:
            found.append(_output_stage(program, name, dict(earlier)))
        elif name in needed and MATERIALIZED in block.annotations:
            materialized = MaterializedBlock(program, name)
            found.append(materialized.stage({**operation.overrides, **earlier}))
            earlier[name] = materialized.load
    return found

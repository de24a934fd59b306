"""A definition with no schedule: block after block, one element at a time.

Blocks that the definition keeps go to scratch memory. The others are evaluated where they are read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..tracing.arithmetic import Grade
from ..tracing.blocks import KEPT
from ..tracing.program import Program
from ..tracing.reader import Reader
from ..tracing.statements import otherwise, when
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Value, constant, unravel
from .filter import grade_of, is_rough_without_residual

# A guess at an element's multiply-adds, by which a CPU decides whether threads pay.
_COST = 64


def stages(
    program: Program, instead: Mapping[str, Callable[..., Value]] | None = None
) -> list[Stage]:
    """On the host: reserve the scratch. `instead` computes some kept blocks in another way."""
    definition = program.definition
    outputs = [name for name in definition.blocks if name in definition.arguments]
    needed = definition.needed(outputs)
    kept = [
        n for n, block in definition.blocks.items() if KEPT in block.annotations and n in needed
    ]
    stored = {name: _Kept(program, name) for name in kept}

    def stage(name: str) -> Stage:
        earlier = {n: stored[n].load for n in kept[: kept.index(name) if name in kept else None]}

        def extents() -> tuple[Value, Value, Value]:
            first, second, *rest = [*Reader(program).extents(name), constant(1)]
            return first, second, math.prod(rest, start=constant(1))

        def body(first: Value, second: Channels, rest: Value) -> None:
            if name == "out" and is_rough_without_residual(program.spec):
                with when(~Tensor(program, "residual").given):
                    at_point(Grade.HALF, first, second, rest)
                with otherwise():
                    at_point(grade_of(program.spec), first, second, rest)
            else:
                at_point(grade_of(program.spec), first, second, rest)

        def at_point(grade: Grade, first: Value, second: Channels, rest: Value) -> None:
            reader = Reader(program, grade=grade, stored=earlier)
            sizes = reader.extents(name)
            indices = [first, second.first, *unravel(rest, *sizes[:2:-1])[::-1]][: len(sizes)]
            if name not in kept:
                reader.write(name, *indices)
            elif instead and name in instead:
                stored[name].store(indices, instead[name](*indices))
            else:
                stored[name].store(indices, reader.read(name, *indices))

        wanted: Any = lambda: name in kept or Tensor(program, name).given  # noqa: E731
        return Stage(f"plain_{name}", extents, body, wanted, _COST)

    return [stage(name) for name in definition.blocks if name in (*kept, *outputs)]


class _Kept:
    def __init__(self, program: Program, name: str) -> None:
        self.program, self.name = program, name
        self.dtype = str(program.definition[name].dtype)
        self.storage = "uint8" if self.dtype == "bool" else self.dtype
        count = math.prod(Reader(program).extents(name), start=constant(1))
        program.scratch(f"kept_{name}", self.storage, count)

    def _offset(self, indices: Any) -> Value:
        offset = constant(0)
        for index, size in zip(indices, Reader(self.program).extents(self.name), strict=True):
            offset = offset * size + index
        return offset

    def load(self, *indices: Value) -> Value:
        found = self.program.memory(f"kept_{self.name}", self.storage).load(self._offset(indices))
        return found.ne(0) if self.dtype == "bool" else found

    def store(self, indices: list[Value], value: Value) -> None:
        memory = self.program.memory(f"kept_{self.name}", self.storage)
        memory.store(self._offset(indices), value.cast(self.storage))

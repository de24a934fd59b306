"""Each operation's definition and schedules, and how they become one program."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ..core.spec import Spec
from ..core.targets import Target
from ..definitions.backward import Backward
from ..definitions.dense import Conv, ConvBackwardData, ConvBackwardWeight
from ..definitions.forward import Forward
from ..definitions.serving import Serving
from ..definitions.update import Update
from ..tracing.program import Program
from ..tracing.statements import otherwise, when
from ..tracing.tensors import Tensor
from .space import Knobs, Space

# The definition, and the module under cpu/ and cuda/ that has `space` and `schedule` for it.
_OPERATIONS: dict[str, tuple[Any, str]] = {
    "forward": (Forward, "forward"),
    "backward": (Backward, "backward"),
    "update": (Update, "update"),
    "serving": (Serving, "update"),
    "conv": (Conv, "dense_gather"),
    "conv-backward-data": (ConvBackwardData, "dense_gather"),
    "conv-backward-weight": (ConvBackwardWeight, "dense_weight"),
}


def _module(target: Target, name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{target.backend.name}.{name}")


def space(spec: Spec, target: Target) -> Space:
    found: Space = _module(target, _OPERATIONS[spec.op][1]).space(spec, target)
    return found


def trace(spec: Spec, target: Target, variants: Sequence[tuple[int, Knobs]]) -> tuple[Program, Any]:
    """The program and its host function.

    Each variant serves calls whose first tensor has at least so many bytes, in rising order. With
    no variants, the definition runs as it stands, one scalar at a time.
    """
    make, module = _OPERATIONS[spec.op]
    program = Program(spec, _module(target, "isa").ARITHMETIC(spec, target))
    definition = make(program)

    def dispatch(number: int) -> None:
        program.variant = str(number)
        if number == 0:
            _module(target, module).schedule(program, definition, variants[0][1])
            return
        first = Tensor(program, next(iter(program.fields.arguments)))
        size: Any = first.itemsize
        for axis in range(len(first.axes)):
            size = size * first.size(axis)
        with when(size >= variants[number][0]):
            _module(target, module).schedule(program, definition, variants[number][1])
        with otherwise():
            dispatch(number - 1)

    def host() -> None:
        definition.check(on_cpu=target.backend.host_memory)
        if variants:
            dispatch(len(variants) - 1)
        else:
            for stage in definition.stages():
                _module(target, "stages").run_stage(program, stage)

    return program, program.trace_host(host)

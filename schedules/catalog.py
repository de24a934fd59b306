"""Each operation's definition and schedules, and how they become one program."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ..core.spec import Spec
from ..core.targets import Target
from ..definitions.backward import backward
from ..definitions.dense import conv, conv_backward_data, conv_backward_weight
from ..definitions.forward import forward
from ..definitions.serving import serving
from ..definitions.update import update
from ..tracing.blocks import Blocks
from ..tracing.program import Program
from ..tracing.statements import otherwise, when
from ..tracing.tensors import Tensor
from . import unscheduled
from .dense.layer import Gather, WeightGradient
from .forward import Forward
from .gradients import Backward
from .serving import Serving
from .space import Knobs, Space
from .update import Update


class _Operation(NamedTuple):
    define: Callable[[Blocks], None]
    # Holds the call's tensors and its `check`, and reads the definition for the schedules.
    view: Callable[[Program], Any]
    # The module under cpu/ and cuda/ that has `space` and `schedule`.
    module: str


_OPERATIONS = {
    "forward": _Operation(forward, Forward, "forward"),
    "backward": _Operation(backward, Backward, "backward"),
    "update": _Operation(update, Update, "update"),
    "serving": _Operation(serving, Serving, "update"),
    "conv": _Operation(conv, Gather, "dense_gather"),
    "conv-backward-data": _Operation(conv_backward_data, Gather, "dense_gather"),
    "conv-backward-weight": _Operation(conv_backward_weight, WeightGradient, "dense_weight"),
}


def define(blocks: Blocks) -> None:
    _OPERATIONS[blocks.spec.op].define(blocks)


def definition(spec: Spec, fixed: Mapping[str, int] | None = None) -> Blocks:
    blocks = Blocks(spec, fixed)
    define(blocks)
    return blocks


def _module(target: Target, name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{target.backend.name}.{name}")


def space(spec: Spec, target: Target) -> Space:
    found: Space = _module(target, _OPERATIONS[spec.op].module).space(spec, target)
    return found


def trace(spec: Spec, target: Target, variants: Sequence[tuple[int, Knobs]]) -> tuple[Program, Any]:
    """The program and its host function.

    Each variant serves calls whose first tensor has at least so many bytes, in rising order. With
    no variants, the definition runs as it stands, one scalar at a time.
    """
    _, make, module = _OPERATIONS[spec.op]
    maths = _module(target, "isa").ARITHMETIC(spec, target)
    program = Program(definition(spec), maths, target.backend.host_memory)
    view = make(program)

    def dispatch(number: int) -> None:
        program.variant = str(number)
        if number == 0:
            _module(target, module).schedule(program, view, variants[0][1])
            return
        first = Tensor(program, next(iter(program.fields.arguments)))
        size: Any = first.itemsize
        for axis in range(len(first.axes)):
            size = size * first.size(axis)
        with when(size >= variants[number][0]):
            _module(target, module).schedule(program, view, variants[number][1])
        with otherwise():
            dispatch(number - 1)

    def host() -> None:
        view.check()
        if variants:
            dispatch(len(variants) - 1)
        else:
            for stage in unscheduled.stages(program, getattr(view, "instead", None)):
                _module(target, "stages").run_stage(program, stage)

    return program, program.trace_host(host)

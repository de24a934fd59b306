"""Each operation's definition and templates, and how they become one program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from ..core.backends import CPU, CUDA, Backend
from ..core.formula import HEADS, ROWS, TOKENS
from ..core.functions import expander
from ..core.spec import Spec
from ..core.targets import Target
from ..core.terms import in_order
from ..definitions.backward import backward
from ..definitions.dense import conv, conv_backward_data, conv_backward_weight
from ..definitions.forward import forward
from ..definitions.serving import serving
from ..definitions.update import update
from ..tracing.arithmetic import Arithmetic
from ..tracing.blocks import Blocks
from ..tracing.program import Program
from ..tracing.statements import Variable, first_of, when
from ..tracing.tensors import Tensor
from ..tracing.values import Value, constant
from .backward import Backward
from .convolution import has_ragged_groups
from .cpu import backward as cpu_backward
from .cpu import forward as cpu_forward
from .cpu import steps as cpu_steps
from .cpu import tiling as cpu_tiling
from .cpu.isa import Cpu
from .cpu.lanes import CpuLanes
from .cuda import backward as cuda_backward
from .cuda import forward as cuda_forward
from .cuda import grid as cuda_grid
from .cuda import steps as cuda_steps
from .cuda.isa import Gpu
from .cuda.lanes import GpuLanes
from .dense.cpu import gather as cpu_gather
from .dense.cpu import weight as cpu_weight
from .dense.cuda import gather as cuda_gather
from .dense.cuda import weight as cuda_weight
from .dense.layer import Gather, WeightGradient
from .forward import Forward
from .generic import schedule as generic
from .generic.lanes import Lanes
from .generic.plan import Plan
from .operation import Operation
from .serving import Serving
from .space import Knobs, Space
from .update import Update

_Op = TypeVar("_Op", bound=Operation)
_TemplateOp = TypeVar("_TemplateOp", contravariant=True)


class _Template(Protocol[_TemplateOp]):
    """A module with these two functions."""

    def space(self, spec: Spec, target: Target) -> Space: ...

    def schedule(self, operation: _TemplateOp, knobs: Knobs, /) -> None: ...


@dataclass(frozen=True)
class _Entry(Generic[_Op]):
    define: Callable[[Blocks], None]
    operation: Callable[[Program], _Op]
    on_cpu: _Template[_Op]
    on_gpu: _Template[_Op]

    def template(self, target: Target) -> _Template[_Op]:
        return self.on_gpu if target.backend == CUDA else self.on_cpu


_OPERATIONS: dict[str, _Entry[Any]] = {
    "forward": _Entry(forward, Forward, cpu_forward, cuda_forward),
    "backward": _Entry(backward, Backward, cpu_backward, cuda_backward),
    "update": _Entry(update, Update, cpu_steps, cuda_steps),
    "serving": _Entry(serving, Serving, cpu_steps, cuda_steps),
    "conv": _Entry(conv, Gather, cpu_gather, cuda_gather),
    "conv-backward-data": _Entry(conv_backward_data, Gather, cpu_gather, cuda_gather),
    "conv-backward-weight": _Entry(conv_backward_weight, WeightGradient, cpu_weight, cuda_weight),
}


@dataclass(frozen=True)
class _Device:
    arithmetic: Callable[[Spec, Target], Arithmetic]
    lanes: type[Lanes]
    # Why the causal templates cannot take a spec, if they cannot.
    obstacle: Callable[[Spec, Target], str | None]
    # The largest formula that they compile within a minute, by `_size_of`.
    largest_formula: int


_DEVICES: dict[Backend, _Device] = {
    CPU: _Device(Cpu, CpuLanes, cpu_tiling.obstacle, 500),
    CUDA: _Device(Gpu, GpuLanes, cuda_grid.obstacle, 200),
}
# About how many instructions a primitive takes, if more than one.
_INSTRUCTIONS = {"exp": 12, "sigmoid": 12, "tanh": 20, "erf": 25, "log1p": 10, "log": 25} | {
    "power": 40,
    "sin": 25,
    "cos": 25,
    "sum": 20,
}


def _size_of(spec: Spec) -> int:
    formula = spec.formula
    terms = in_order(map(expander(), [formula.before, *(tail.term for tail in formula.tails)]))
    return sum(_INSTRUCTIONS.get(term.op, 1) for term in terms if term.args)


def why_generic(spec: Spec, target: Target) -> str | None:
    """The reason that no template takes this spec, if there is one."""
    device = _DEVICES[target.backend]
    if spec.geometry:
        return None
    if _size_of(spec) > device.largest_formula:
        return "its formula is too large to unroll"
    if any(term.op == "shift" for term in spec.formula.terms):
        return "it combines parts"
    for operand, dtype in zip(spec.formula.operands, spec.operand_dtypes, strict=True):
        if operand.axes in (HEADS, ROWS) or (operand.axes == TOKENS and dtype != spec.dtype):
            return f"{operand.label} is by head, by row, or wider than x"
    if has_ragged_groups(spec):
        return "a part's groups do not line up with the channels"
    return device.obstacle(spec, target)


def define(blocks: Blocks) -> None:
    _OPERATIONS[blocks.spec.op].define(blocks)


def definition(spec: Spec, fixed: Mapping[str, int] | None = None) -> Blocks:
    blocks = Blocks(spec, fixed)
    define(blocks)
    return blocks


def space(spec: Spec, target: Target) -> Space:
    if why_generic(spec, target):
        return generic.space(Plan(definition(spec)), _DEVICES[target.backend].lanes)
    return _OPERATIONS[spec.op].template(target).space(spec, target)


def _operation(spec: Spec, target: Target) -> Operation:
    arithmetic = _DEVICES[target.backend].arithmetic(spec, target)
    program = Program(definition(spec), arithmetic, target.backend.host_memory)
    operation: Operation = _OPERATIONS[spec.op].operation(program)
    return operation


def _bytes_of_first_tensor(program: Program) -> Value:
    first = Tensor(program, next(iter(program.fields.arguments)))
    size = constant(first.itemsize)
    for axis in range(len(first.axes)):
        size *= first.size(axis)
    return size


def trace(spec: Spec, target: Target, variants: Sequence[tuple[int, Knobs]]) -> tuple[Program, Any]:
    """The program and its host function.

    Each variant serves calls whose first tensor has at least so many bytes, in rising order. With
    no variants, the definition runs as it stands, one scalar at a time.
    """
    entry, device = _OPERATIONS[spec.op], _DEVICES[target.backend]
    operation = _operation(spec, target)
    program = operation.program

    def host() -> None:
        operation.check()
        if not variants:
            generic.schedule(operation, device.lanes, None)
            return
        size, declined = _bytes_of_first_tensor(program), Variable(0)
        operation.is_declined = declined
        # Largest first, since the first that holds is taken. Variant 0 serves what is left.
        is_large_enough = {i: size >= variants[i][0] for i in reversed(range(1, len(variants)))}
        for number in first_of(is_large_enough, 0):
            program.variant, knobs = str(number), variants[number][1]
            if why_generic(spec, target):
                generic.schedule(operation, device.lanes, knobs)
            else:
                entry.template(target).schedule(operation, knobs)
        if operation.may_decline:
            with when(declined.get().ne(0)):
                generic.schedule(operation, device.lanes, {})

    return program, program.trace_host(host)

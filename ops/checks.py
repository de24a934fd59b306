"""Refusing, while PyTorch traces or transforms a call, what the eager call refuses.

A kernel checks its own arguments, but by then it may get copies of them, or never run at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import Error, InvalidValueError
from ..core.signatures import Argument
from ..runtime import plans
from ..runtime.arrays import Facts
from ..runtime.checks import check_device
from ..runtime.plans import Operation
from ..runtime.requests import Call
from . import internals
from .calls import TorchCall
from .provider import PLAIN_TYPES, Tensors

# Stands for the address of a storage that has none. NumPy takes any but 0.
_SOME_ADDRESS = 1 << 20


def check(call: TorchCall, operation: Operation) -> None:
    """All that can be known without the tensors' values."""
    with internals.jit_tracing_paused():
        check_facts(call, operation)
        check_memory(operation, call.tensors)


def check_facts(call: TorchCall, operation: Operation) -> None:
    facts = {name: _facts(tensor) for name, tensor in call.tensors.items()}
    options = {name: _example(value) for name, value in call.options.items()}
    # Sizes that depend on data are left to the kernel.
    if all(None not in (*each.shape, *each.strides) for each in facts.values()):
        options = {**operation.options, **options}
        converted = operation.conversions(Call(facts, options))
        operation.plan(Call({n: f for n, f in facts.items() if n not in converted}, options))


def _example(value: Any) -> Any:
    if isinstance(value, (list, tuple)) and any(isinstance(v, torch.SymInt) for v in value):
        return tuple(map(_example, value))
    return internals.example_value(value) if isinstance(value, torch.SymInt) else value


def _facts(tensor: Tensor) -> Facts:
    shape, strides = tuple(_example(tensor.shape)), _example(tensor.stride())
    return Facts(shape, strides, str(tensor.dtype).removeprefix("torch."), str(tensor.device))


class _Memory(NamedTuple):
    """`array` lies as a tensor does, and is never read. Only within one `space` can two overlap."""

    space: object
    array: Any


def _memory(tensor: Tensor) -> _Memory | None:
    """None where it is not known."""
    tensor = internals.unwrapped(tensor)
    if internals.is_batched(tensor) or internals.is_zero(tensor):
        return None
    shape, strides, _, _ = _facts(tensor)
    offset = _example(tensor.storage_offset())
    if None in (*shape, *strides, offset):
        return None
    storage = tensor.untyped_storage()
    address = storage.data_ptr() if type(tensor) in PLAIN_TYPES else 0
    interface = {
        "version": 3,
        "shape": shape,
        "strides": tuple(stride * tensor.itemsize for stride in strides),
        "typestr": f"|V{tensor.itemsize}",
        "data": ((address or _SOME_ADDRESS) + offset * tensor.itemsize, True),
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface))
    return _Memory(tensor.device if address else id(storage), array)


def _overlaps_itself(array: Any) -> bool:
    """Any two elements first differ on some axis, and can be moved so that one is at 0 there."""
    if not array.size:
        return False
    for _ in range(array.ndim):
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def check_memory(operation: Operation, tensors: Tensors) -> None:
    """That they are on one device, and that none that is written overlaps another, or itself."""
    given = [argument for argument in operation.tensors if argument.name in tensors]
    for argument in given:
        check_device(
            argument, str(tensors[argument.name].device), str(tensors[given[0].name].device)
        )
    outputs = [each for each in given if each.written and each.spared_by not in tensors]
    if outputs:
        internals.outside_dynamo(_check_overlaps)(outputs, given, tensors)


def _check_overlaps(outputs: list[Argument], given: list[Argument], tensors: Tensors) -> None:
    memory = {name: _memory(tensor) for name, tensor in tensors.items()}
    for output, other in itertools.product(outputs, [None, *given]):
        written = memory[output.name]
        if written is None or other is output:
            continue
        if other is None:
            if not output.may_slide and _overlaps_itself(written.array):
                raise InvalidValueError(
                    f"{output.shown_as} overlaps itself, as an expanded tensor does; expected an "
                    "output with separate memory for each element."
                )
        elif _collide(written, memory[other.name], may_be_equal=other.name in output.may_be):
            raise InvalidValueError(
                f"{output.shown_as} overlaps {other.shown_as}; expected separate memory."
            )


def _collide(one: _Memory, other: _Memory | None, may_be_equal: bool) -> bool:
    if other is None or one.space != other.space or not np.shares_memory(one.array, other.array):
        return False
    interfaces = (each.array.squeeze().__array_interface__ for each in (one, other))
    return not (may_be_equal and next(interfaces) == next(interfaces))


# Dynamo cannot look at memory, but it runs an operator's fake kernel, which can. All that comes
# back from there is a shape, so the error's text waits here.
_refusals: list[str] = []


def _check(op: str, formula: str | None, tensors: Sequence[Tensor | None]) -> Tensor:
    operation = plans.operation(op, formula)
    pairs = zip(operation.tensors, tensors, strict=True)
    check_memory(operation, {each.name: tensor for each, tensor in pairs if tensor is not None})
    return torch.empty(0, device="cpu")


_check_op = torch.library.custom_op("convsmith::check_memory", _check, mutates_args=())


@_check_op.register_fake
def _would_refuse(op: str, formula: str | None, tensors: Sequence[Tensor | None]) -> Tensor:
    """The result has an element if the check fails, and none if it passes."""
    try:
        return _check(op, formula, tensors)
    except Error as error:
        if not any(tensor is not None and internals.is_fake(tensor) for tensor in tensors):
            raise
        _refusals[:] = [str(error)]
        return torch.empty(1, device="cpu")


@_check_op.register_vmap
def _mapped_check(
    info: object, dims: object, op: str, formula: str | None, tensors: Sequence[Tensor | None]
) -> tuple[Tensor, None]:
    return _check_op(op, formula, tensors), None


def _last_refusal() -> str:
    return _refusals[0]


internals.constant_when_compiled(_last_refusal)


def check_while_compiling(call: TorchCall) -> None:
    """A compiled call's kernel checks all but memory, as the compiler may give it copies.

    When Dynamo meets an error it leaves the call to Python, which raises the same one.
    """
    parameters: Mapping[str, Any] = call.parameters
    devices = {tensor.device for tensor in call.tensors.values()}
    if len(devices) == 1 and not any(parameters[name].written for name in call.tensors):
        return
    with torch.no_grad():
        refusal = _check_op(call.op, call.formula, [call.tensors.get(name) for name in parameters])
    if refusal.numel():
        raise InvalidValueError(_last_refusal())

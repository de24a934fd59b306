"""Refusing, while PyTorch traces or transforms a call, what the eager call refuses.

A kernel checks its own arguments, but by then it may get copies of them, or never run at all.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InvalidValueError
from ..runtime.arrays import Facts, Torch
from ..runtime.checks import check_device
from ..runtime.plans import Operation
from ..runtime.requests import Call
from . import internals
from .watchers import PLAIN_TYPES, Options, Tensors

# Stands for the address of a storage that has none. NumPy takes any but 0.
_SOME_ADDRESS = 1 << 20


def check(operation: Operation, tensors: Tensors, options: Options) -> None:
    """All that can be known without the tensors' values."""
    with internals.jit_tracing_paused():
        check_facts(operation, tensors, options)
        _check_memory(operation, tensors)


def check_facts(operation: Operation, tensors: Tensors, options: Options) -> None:
    """On the sizes of the call that is being traced, which adds no guards."""
    facts = {name: _facts(tensor) for name, tensor in tensors.items()}
    options = {name: _example(value) for name, value in options.items()}
    # Sizes that depend on data are left to the kernel.
    if all(None not in (*each.shape, *each.strides) for each in facts.values()):
        converted = operation.conversions(Call(facts, options))
        call = Call({n: f for n, f in facts.items() if n not in converted}, options)
        operation.check(call, operation.need(call))


def _example(value: Any) -> Any:
    if isinstance(value, (list, tuple)) and any(isinstance(v, torch.SymInt) for v in value):
        return tuple(map(_example, value))
    return internals.example_value(value) if isinstance(value, torch.SymInt) else value


def _facts(tensor: Tensor) -> Facts:
    shape, strides, dtype, device = Torch.plain_facts(tensor)
    return Facts(_example(shape), _example(strides), dtype, device)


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


def _check_memory(operation: Operation, tensors: Tensors) -> None:
    """That they are on one device, and that none that is written overlaps another, or itself."""
    given = [operation.tensors[name] for name in tensors]
    first_device = str(tensors[given[0].name].device)
    for argument in given:
        check_device(argument, str(tensors[argument.name].device), first_device)
    outputs = [operation.tensors[name] for name in operation.written(tensors)]
    memory = {name: _memory(tensor) for name, tensor in tensors.items() if outputs}
    for output in outputs:
        if (written := memory[output.name]) is None:
            continue
        if not output.may_slide and _overlaps_itself(written.array):
            raise InvalidValueError(
                f"{output.shown_as} overlaps itself, as an expanded tensor does; expected an "
                "output with separate memory for each element."
            )
        for other in given:
            may_be_equal = other.name in output.may_be
            if other is not output and _collide(written, memory[other.name], may_be_equal):
                raise InvalidValueError(
                    f"{output.shown_as} overlaps {other.shown_as}; expected separate memory."
                )


def _collide(one: _Memory, other: _Memory | None, may_be_equal: bool) -> bool:
    if other is None or one.space != other.space or not np.shares_memory(one.array, other.array):
        return False
    interfaces = (each.array.squeeze().__array_interface__ for each in (one, other))
    return not (may_be_equal and next(interfaces) == next(interfaces))

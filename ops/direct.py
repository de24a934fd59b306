"""Calls that skip PyTorch's dispatcher, which takes longer than a short call's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.signatures import FLAGS, INDEX, Argument
from ..runtime.arrays import Allocator, Array, Library, Torch
from ..runtime.calls import Caller, Generated, entry
from ..runtime.plans import Operation
from ..runtime.sources import ENVIRONMENT
from . import internals
from .provider import WATCHERS

# Source that is true of a tensor whose values do not lie at its address. A storage has no address
# on meta, in autograd's zero tensors, and in a sharded parameter that has not been gathered.
_NO_PLAIN_MEMORY = "_is_neg({0}) or not _address(_storage({0}))"
_SUBCLASS = "type({0}) is not _Tensor and type({0}) is not _Parameter"


class _Tensors(Torch):
    def _empty_like(self, sample: Tensor) -> Allocator:
        if not sample.is_cpu:
            return super()._empty_like(sample)
        return functools.partial(
            internals.empty_on_cpu, tuple(sample.shape), sample.stride(), sample.dtype
        )


def _any_tensor(operation: Operation, condition: str, among: Sequence[Argument]) -> str:
    """Source for whether `condition` holds of any of these arguments, which it calls {0}."""

    def test(argument: Argument) -> str:
        # One that is absent, or that is an input again, needs no test.
        others = [] if operation.requires(argument) else ["None", *argument.may_be[:1]]
        distinct = [f"{argument.name} is not {other}" for other in others]
        return " and ".join([*distinct, f"({condition.format(argument.name)})"])

    return " or ".join(map(test, among))


class _PlainTensors(Caller):
    """Serves PyTorch's tensors, unless one of `reasons` holds. Then `otherwise` gets the call."""

    def __init__(self, reasons: Sequence[str], otherwise: Callable[..., object]) -> None:
        self._reasons = reasons
        self._tensors = _Tensors()
        self.names = {
            **{f"_watcher{number}": watcher for number, watcher in enumerate(WATCHERS)},
            "_otherwise": otherwise,
            "_Tensor": Tensor,
            "_Parameter": torch.nn.Parameter,
            "_is_neg": Tensor.is_neg,
            "_storage": Tensor.untyped_storage,
            "_address": torch.UntypedStorage.data_ptr,
            "_grad_enabled": torch.is_grad_enabled,
            "_wrote": internals.increment_versions,
        }

    def library(self, name: str, array: Array) -> Library:
        return self._tensors

    def key_source(self, name: str, shaped: bool, placed: bool) -> list[str]:
        # Dynamo's TensorGuards reads these in a third of the time, but aborts the process when it
        # meets a nested tensor.
        facts = [f"{name}.dtype"]
        if shaped:
            facts.append(f"{name}.shape")
        if placed:
            facts += [f"{name}.stride()", f"{name}.is_cpu or {name}.device"]
        return facts

    def preface_source(self, operation: Operation, keywords: str) -> list[str]:
        return [
            "try:",
            f"    _declined = {' or '.join(self._reasons)}",
            # A sparse tensor has no storage to ask for.
            "except RuntimeError:",
            "    _declined = True",
            "if _declined:",
            f"    return _otherwise({keywords})",
        ]

    def wrote_source(self, names: Sequence[str]) -> list[str]:
        return [f"_wrote(({', '.join(names)},))"] if names else []


def public_entry(
    operation: Operation, otherwise: Callable[..., object], differentiable: bool = True
) -> Generated:
    """`operation` for a user's call. `otherwise` gets, by name, the arguments of one that PyTorch
    has to see: one that is traced, needs a gradient or has special tensors."""
    reasons = [f"_watcher{number}()" for number in range(len(WATCHERS))]
    reasons.append(_any_tensor(operation, f"{_SUBCLASS} or {_NO_PLAIN_MEMORY}", operation.tensors))
    if differentiable:
        floats = [each for each in operation.tensors if each.kind not in (INDEX, FLAGS)]
        needed = _any_tensor(operation, "{0}.requires_grad", floats)
        reasons.append(f"_grad_enabled() and ({needed})")
    return entry(operation, ENVIRONMENT.provide, _PlainTensors(reasons, otherwise))


def kernel_entry(operation: Operation) -> Generated:
    """`operation` inside an operator or an autograd function, where PyTorch has seen the call."""
    reasons = [_any_tensor(operation, _NO_PLAIN_MEMORY, operation.tensors)]
    # This one says what is wrong with such a tensor, and takes an empty one.
    careful = entry(operation, ENVIRONMENT.provide, Caller())
    return entry(operation, ENVIRONMENT.provide, _PlainTensors(reasons, careful))

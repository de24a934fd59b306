"""Calls that skip PyTorch's dispatcher, which takes longer than a short call's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..core.signatures import FLAGS, INDEX, Argument
from ..runtime.arrays import Allocator, Array, Facts, Library, Torch
from ..runtime.calls import Caller, Generated, Provider, entry
from ..runtime.plans import Operation
from ..runtime.sources import ENVIRONMENT
from . import internals
from .watchers import WATCHERS

# Source that is true of a tensor whose values do not lie at its address. A storage has no address
# on meta, in autograd's zero tensors, and in a sharded parameter that has not been gathered.
_NO_PLAIN_MEMORY = "_is_neg({0}) or not _address(_storage({0}))"
_SUBCLASS = "type({0}) is not _Tensor and type({0}) is not _Parameter"


class _Tensors(Torch):
    def facts(self, name: str, array: Array) -> Facts:
        """The entry has seen to its memory."""
        is_served = array.is_cpu or array.is_cuda
        return self.plain_facts(array) if is_served else super().facts(name, array)

    def _empty_like(self, sample: Tensor) -> Allocator:
        if not sample.is_cpu:
            return super()._empty_like(sample)
        return functools.partial(
            internals.empty_on_cpu, tuple(sample.shape), sample.stride(), sample.dtype
        )


def _any_tensor(operation: Operation, condition: str, among: Iterable[Argument]) -> str:
    """Source for whether `condition` holds of any of these arguments, which it calls {0}."""

    def test(argument: Argument) -> str:
        # One that is absent, or that is an input again, needs no test.
        others = [] if operation.requires(argument) else ["None", *argument.may_be[:1]]
        distinct = [f"{argument.name} is not {other}" for other in others]
        return " and ".join([*distinct, f"({condition.format(argument.name)})"])

    return " or ".join(map(test, among))


class _PlainTensors(Caller):
    """Serves PyTorch's tensors. Each of `exits` is a condition, as source, and the function that
    gets the arguments by name if that holds."""

    def __init__(self, exits: dict[str, Callable[..., object]], by_name: bool = False) -> None:
        super().__init__(by_name)
        self._exits = exits
        self._tensors = _Tensors()
        self.names = {
            **{f"_watcher{number}": watcher for number, watcher in enumerate(WATCHERS)},
            **{f"_exit{number}": function for number, function in enumerate(exits.values())},
            "_profiling": internals.profiling,
            "_profiled_as": internals.profiled_as,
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

    def allocator_like(
        self, library: Library, like: Array, any_length: bool
    ) -> Callable[..., Array]:
        if not any_length:
            return library.allocator_like(like)
        return self._tensors.in_huge_pages(torch.empty_like, like)

    def key_source(self, operation: Operation, name: str) -> list[str]:
        # Dynamo's TensorGuards reads these in a third of the time, but aborts the process when it
        # meets a nested tensor.
        facts = [f"{name}.dtype"]
        if name not in operation.placed:
            return facts + [f"{name}.shape"] * (name in operation.shaped)
        sizes = f"{name}.shape, {name}.stride()"
        if operation.any_length_with:
            roughly = f"{name}.shape[:-1], {name}.numel().bit_length()"
            sizes = f"({sizes}) if {operation.any_length_with} is None else ({roughly})"
        return [*facts, sizes, f"{name}.is_cpu or {name}.device"]

    def preface_source(self, operation: Operation, keywords: str) -> list[str]:
        first, *others = self._exits
        # A sparse tensor has no storage to ask for.
        lines = ["try:", f"    _leaves = {first}", "except RuntimeError:", "    _leaves = True"]
        for number, condition in enumerate(["_leaves", *others]):
            lines += [f"if {condition}:", f"    return _exit{number}({keywords})"]
        return lines

    def launch_source(self, operation: Operation, launch: str) -> list[str]:
        name = f"convsmith::{operation.name.replace('-', '_')}"
        profiled = [
            "if _profiling():",
            f"    with _profiled_as({name!r}):",
            f"        return {launch}",
        ]
        return [*profiled, f"return {launch}"]

    def wrote_source(self, names: Sequence[str]) -> list[str]:
        return [f"_wrote(({', '.join(names)},))"] if names else []


def public_entry(
    operation: Operation, watched: Callable[..., object], with_gradient: Callable[..., object]
) -> Generated:
    """`operation` for a user's call. `watched` gets one that is traced or has special tensors."""
    tensors = operation.tensors.values()
    reasons = [f"_watcher{number}()" for number in range(len(WATCHERS))]
    reasons.append(_any_tensor(operation, f"{_SUBCLASS} or {_NO_PLAIN_MEMORY}", tensors))
    floats = [each for each in tensors if each.kind not in (INDEX, FLAGS)]
    needs_gradient = f"_grad_enabled() and ({_any_tensor(operation, '{0}.requires_grad', floats)})"
    exits = {" or ".join(reasons): watched, needs_gradient: with_gradient}
    return entry(operation, ENVIRONMENT.provide, _PlainTensors(exits))


def kernel_entry(operation: Operation, provide: Provider = ENVIRONMENT.provide) -> Generated:
    """`operation` where PyTorch has seen the call already. It gives its results by name."""
    has_no_memory = _any_tensor(operation, _NO_PLAIN_MEMORY, operation.tensors.values())
    # This one says what is wrong with such a tensor, and takes an empty one.
    careful = entry(operation, provide, Caller(by_name=True))
    return entry(operation, provide, _PlainTensors({has_no_memory: careful}, by_name=True))

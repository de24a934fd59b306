"""Calls that skip PyTorch's dispatcher, which takes longer than a short call's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.signatures import FLAGS, INDEX, Argument
from ..runtime.arrays import Allocator, Arrays, Torch
from ..runtime.calls import Caller, Function, Operation, entry
from . import internals
from .provider import WATCHERS, kernels


class _Tensors(Torch):
    def _like(self, sample: Tensor) -> Allocator:
        if not sample.is_cpu:
            return super()._like(sample)
        return partial(internals.empty_on_cpu, tuple(sample.shape), sample.stride(), sample.dtype)


def _if_distinct(operation: Operation, argument: Argument) -> str:
    """Source that passes over a tensor that is absent, or is another one."""
    others = [] if operation.requires(argument) else ["None", *argument.may_be[:1]]
    return "".join(f"{argument.name} is not {other} and " for other in others)


class _PlainTensors(Caller):
    """Serves plain tensors that nothing is watching, and hands any other call to `otherwise`."""

    def __init__(self, otherwise: Function, differentiable: bool) -> None:
        self._otherwise, self._differentiable, self._tensors = otherwise, differentiable, _Tensors()
        self.names = {
            **{f"_watcher{number}": watcher for number, watcher in enumerate(WATCHERS)},
            "_otherwise": otherwise,
            "_Tensor": Tensor,
            "_Parameter": torch.nn.Parameter,
            "_is_neg": Tensor.is_neg,
            "_grad_enabled": torch.is_grad_enabled,
            "_wrote": internals.increment_versions,
        }

    def library(self, name: str, array: Any) -> Arrays:
        return self._tensors

    def facts(self, name: str, shaped: bool, placed: bool) -> list[str]:
        # Dynamo's TensorGuards reads these in a third of the time, but aborts the process when it
        # meets a nested tensor.
        place = [f"{name}.stride()", f"{name}.is_cpu or {name}.device"]
        return [f"{name}.dtype", *[f"{name}.shape"] * shaped, *place * placed]

    def preface(self, operation: Operation, named: str) -> list[str]:
        def any_tensor(condition: str, kinds_left_out: Sequence[str] = ()) -> str:
            return " or ".join(
                _if_distinct(operation, argument) + f"({condition.format(argument.name)})"
                for argument in operation.tensors
                if argument.kind not in kinds_left_out
            )

        reasons = [
            *(f"_watcher{number}()" for number in range(len(WATCHERS))),
            any_tensor("type({0}) is not _Tensor and type({0}) is not _Parameter or _is_neg({0})"),
        ]
        if self._differentiable:
            needed = any_tensor("{0}.requires_grad", (INDEX, FLAGS))
            reasons.append(f"_grad_enabled() and ({needed})")
        return [f"if {' or '.join(reasons)}:", f"    return _otherwise({named})"]

    def declines(self, first: Tensor) -> Function | None:
        return self._otherwise if first.is_meta else None

    def wrote(self, names: Sequence[str]) -> list[str]:
        return [f"_wrote(({', '.join(names)},))"] if names else []


def direct(operation: Operation, otherwise: Function, differentiable: bool = True) -> Function:
    """`operation` on PyTorch tensors. `otherwise` gets, by name, the arguments of a call that has
    to go through the dispatcher: one that is traced, needs a gradient or has special tensors."""
    return entry(operation, kernels._provide, _PlainTensors(otherwise, differentiable))

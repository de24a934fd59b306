"""What the functions that write a state in place share. They have no derivative."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.errors import InvalidValueError, UnsupportedError
from ..core.formula import RESULT_NAMES
from . import internals
from .compiled_writes import has_known_place, lasting_copy
from .functions import Function, Operator, Options
from .provider import Tensors, differentiating, needs_gradient

_STATES = ("conv_state", "conv_states", "final_state_out")
_SLOTS = ("conv_state_indices", "cache_indices")
_WINDOWS = "intermediate_conv_window"


def refuse_derivatives(function: str, tensors: Collection[Tensor]) -> None:
    """A transform would take the result of `function` for a constant."""
    if differentiating() and (
        (internals.transforms_active() and needs_gradient(*tensors))
        or torch.compiler.is_dynamo_compiling()
        or any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    ):
        raise UnsupportedError(
            f"{function} has no derivative; expected tensors that forward mode and torch.func are "
            "not following. Use causal_conv1d_fn with initial_states."
        )


class Step(Function[Options]):
    differentiable = False

    def __init__(self) -> None:
        self.on_copies = _OnCopies(self)

    @abstractmethod
    def written(self, tensors: Tensors) -> list[str]:
        """The names of those that the kernel writes."""

    def run(self, tensors: Tensors, options: Options) -> Tensors:
        """Behind autograd's back."""
        written = self.written(tensors)
        # Those that are written stay attached. Detached, a view forgets its base, and Inductor
        # then misplaces its elements, or copies a whole pool for each step.
        tensors = {name: t if name in written else t.detach() for name, t in tensors.items()}
        if needs_gradient(*tensors.values()):
            with torch.no_grad():
                return self._run(tensors, options)
        return self._run(tensors, options)

    def _run(self, tensors: Tensors, options: Options) -> Tensors:
        written = self.written(tensors)
        if internals.transforms_active() and internals.transform_hides_memory():
            results = self.on_copies(tensors, options)
            copies = {name: results.pop(name) for name in written}
        else:
            copied = self._copied_when_compiled(tensors) if torch.compiler.is_compiling() else []
            copies = {name: lasting_copy(tensors[name]) for name in copied}
            results = self(tensors | copies, options)
        for name, copy in copies.items():
            tensors[name].copy_(copy)
        return results

    def _copied_when_compiled(self, tensors: Tensors) -> list[str]:
        picks_slots = any(name in tensors for name in _SLOTS)
        pools = (*_STATES, _WINDOWS) if picks_slots else (_WINDOWS,)
        return [
            name
            for name in self.written(tensors)
            if name not in pools or not has_known_place(tensors[name])
        ]

    def register(self, name: str, schema: str, options_type: type[Options]) -> Operator[Options]:
        """The operator, which also gets a twin that works on copies."""
        results = ["out"] if schema.endswith("-> Tensor") else RESULT_NAMES
        operator = Operator(name, schema, results, self, options_type)
        parameters = re.sub(r"\(a\d*!\)", "", schema.partition(" -> ")[0])
        self.on_copies.twins[name] = Operator(
            f"{name}_on_copies", f"{parameters} -> Tensor[]", None, self.on_copies, options_type
        )
        return operator


class _OnCopies(Function[Options]):
    """A step that writes nothing. The new value of each written tensor is one more result."""

    differentiable = False

    def __init__(self, step: Step[Options]) -> None:
        self.step = step
        # By the name of the step's own operator.
        self.twins: dict[str, Operator[Options]] = {}

    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        return self.twins[self.step.operator(tensors, options).name]

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        return [*self.step.result_names(tensors, options), *self.step.written(tensors)]

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        copies = {name: tensors[name].clone() for name in self.step.written(tensors)}
        return self.step.compute(tensors | copies, options) | copies

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        copies = {name: torch.empty_like(tensors[name]) for name in self.step.written(tensors)}
        return self.step.empty_results(tensors, options) | copies

    def flops(self, tensors: Tensors, options: Options) -> int:
        return self.step.flops(tensors, options)

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        for name in self.step.written(tensors):
            if name not in names:
                raise InvalidValueError(
                    f"{name} is not mapped by vmap, and {next(iter(names))} is; expected one for "
                    "each index, since it is written."
                )
        return super().mapped(tensors, options, names, size)

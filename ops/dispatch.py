"""The way of every call that PyTorch has to see: checks, then shards, then the function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..runtime import plans
from . import checks
from .calls import TorchCall
from .provider import PLAIN_TYPES, Tensors, eager

# Carries out a call of ordinary tensors, and gives its results by name.
Run = Callable[[TorchCall], Tensors]


def dispatch(
    op: str, arguments: Mapping[str, Any], run: Run, operation: plans.Operation | None = None
) -> Tensors:
    """`operation` stands in for the runtime's own, where a caller's arguments are looser."""
    call = TorchCall.of(op, arguments)
    compiling = torch.compiler.is_dynamo_compiling()

    def checked(local: TorchCall) -> Tensors:
        if compiling:
            checks.check_while_compiling(local)
        # An eager kernel gets the caller's own tensors, and checks them itself. But where autograd
        # follows the final states, they are copied into place afterwards.
        elif "final_states_out" in local.tensors or not eager(*local.tensors.values()):
            checks.check(local, operation or plans.operation(op, local.formula))
        return run(local)

    if not any(_is_distributed(tensor) for tensor in call.tensors.values()):
        return checked(call)
    # It takes a second to import, which only those who have DTensors have paid.
    from .sharding import on_shards

    if not compiling:
        checks.check_facts(call, operation or plans.operation(op, call.formula))
    return on_shards(call, checked)


def _is_distributed(tensor: torch.Tensor) -> bool:
    return type(tensor) not in PLAIN_TYPES and hasattr(tensor, "device_mesh")

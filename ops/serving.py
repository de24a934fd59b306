"""The serving kernel on PyTorch tensors, for the engines' adapters."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.signatures import FLAGS, Argument
from ..runtime import plans
from ..runtime.requests import Call
from .operators import register
from .steps import Step

# The values of `engine`. Triton kernels read as much of a tensor as their launch needs, in any
# integer dtype. A prefill counts its requests by the offsets, and a decode step by the slots.
PREFILL, DECODE = "prefill", "decode"
_OTHER_INTEGERS = ("int8", "int16", "uint8", "uint16", "uint32", "uint64")


def _requests(call: Call) -> int:
    if "query_start_loc" not in call:
        return call["x"].shape[0]
    counts = [math.prod(call["query_start_loc"].shape) - 1]
    for name in ("cache_indices", "has_initial_state"):
        if name in call:
            counts += call[name].shape[:1]
    return max(min(counts), 0)


def _fitted(argument: Argument, call: Call, requests: int) -> Callable[[Tensor], Tensor] | None:
    """Cuts a table down to what the engine would read, in a dtype that the kernel takes."""
    table = call[argument.name]
    limits = {"offsets": requests + 1, "N": requests, "T": math.prod(call["x"].shape[2:])}
    # The one fixed size in a table is the history, in a window.
    history = call["weight"].shape[1] - 1
    most = [limits.get(axis) if isinstance(axis, str) else history for axis in argument.axes]
    pairs = zip(table.shape, most, strict=False)
    sizes = tuple(size if limit is None else min(size, limit) for size, limit in pairs)
    dtype = table.dtype
    if argument.kind == FLAGS and dtype not in ("int32", "int64"):
        dtype = "bool"
    elif dtype in _OTHER_INTEGERS and not argument.written:
        dtype = "int64"
    if dtype == table.dtype and sizes == table.shape[: len(sizes)]:
        return None
    index = tuple(map(slice, sizes))
    return lambda table: table[index].to(getattr(torch, dtype))


def _without_idle(fit: Callable[[Tensor], Tensor], requests: int) -> Callable[[Tensor], Tensor]:
    """A prefill's offsets may go on past its tables only for requests that have no tokens."""

    def checked(offsets: Tensor) -> Tensor:
        spare = offsets[requests:] if offsets.is_cpu and offsets.ndim == 1 else None
        if spare is not None and (spare != spare[:1]).any():
            raise InvalidValueError(
                f"cache_indices or has_initial_state has {requests} rows; expected "
                f"{len(offsets) - 1}, one for each request."
            )
        return fit(offsets)

    return checked


class _ForEngines(plans.Serving):
    options = plans.Serving.options | {"engine": plans.Option(str)}

    def __init__(self, fuse: str | None) -> None:
        super().__init__(fuse)
        self.tables = [
            a for a in self.tensors.values() if a.optional and a.name not in ("bias", "residual")
        ]
        self.shaped = ["weight", *(argument.name for argument in self.tables)]

    def conversions(self, call: Call) -> plans.Conversions:
        engine = call.options["engine"]
        # The plan names what is wrong with any other shapes.
        if not engine or len(call["x"].shape) not in (2, 3) or len(call["weight"].shape) != 2:
            return {}
        requests, conversions = _requests(call), {}
        for argument in self.tables:
            if argument.name in call and (fit := _fitted(argument, call, requests)):
                is_prefill = engine == PREFILL and argument.name == "query_start_loc"
                conversions[argument.name] = _without_idle(fit, requests) if is_prefill else fit
        return conversions


@register
class Serving(Step):
    name = "serving"

    def describe(self) -> plans.Operation:
        return _ForEngines(self.formula)


# Takes x, conv_states, weight, bias and out, then the keywords of `Kernels.serving` and `engine`.
serve = Serving.of(None).entry

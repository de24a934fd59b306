"""The serving kernel on PyTorch tensors, for the engines' adapters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.signatures import FLAGS, Argument
from ..core.spec import truth
from ..runtime.arrays import Arrays
from ..runtime.calls import Caller, Plan, Provider, entry
from ..runtime.plans import OPERATIONS
from ..runtime.requests import is_silu
from .direct import direct
from .no_gradient import marked, require_writable
from .provider import eager, kernels, needs_gradient, require_tensors, whole_when_traced
from .transforms import refuse_derivatives

# The values of `engine`. Triton kernels read as much of a tensor as their launch needs, in any
# integer dtype. A prefill counts its requests by the offsets, and a decode step by the slots.
PREFILL, DECODE = "prefill", "decode"

_STRICT = OPERATIONS["serving"]
_TABLES = [a for a in _STRICT.tensors if a.optional and a.name not in ("bias", "residual")]


def _requests(call: Any) -> int:
    if call.query_start_loc is None:
        return len(call.x)
    counts = [call.query_start_loc.numel() - 1]
    for table in (call.cache_indices, call.has_initial_state):
        counts += [] if table is None else table.shape[:1]
    return max(min(counts), 0)


def _fitted(argument: Argument, call: Any, requests: int) -> Callable[[Tensor], Tensor] | None:
    """Cuts a table down to what the engine would read, in a dtype that the kernel takes."""
    table = getattr(call, argument.name)
    limits = {"offsets": requests + 1, "N": requests, "T": call.x.shape[2:].numel()}
    # The one fixed size in a table is the history, in a window.
    axes = [
        limits.get(a) if isinstance(a, str) else call.weight.shape[1] - 1 for a in argument.axes
    ]
    pairs = zip(table.shape, axes, strict=False)
    sizes = [size if limit is None else min(size, limit) for size, limit in pairs]
    dtype = table.dtype
    if argument.kind == FLAGS and dtype not in (torch.int32, torch.int64):
        dtype = torch.bool
    elif dtype in (torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64):
        dtype = dtype if argument.written else torch.int64
    if dtype == table.dtype and sizes == [*table.shape[: len(sizes)]]:
        return None
    index = tuple(map(slice, sizes))
    return lambda table: table[index].to(dtype)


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


def _plan(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    plan = _STRICT.plan(provide, arrays, call)
    if call.engine:
        requests = _requests(call)
        for argument in _TABLES:
            if getattr(call, argument.name) is None or not (
                fit := _fitted(argument, call, requests)
            ):
                continue
            idle = call.engine == PREFILL and argument.name == "query_start_loc"
            plan.convert[argument.name] = _without_idle(fit, requests) if idle else fit
    return plan


_OPERATION = replace(
    _STRICT,
    plan=_plan,
    options={**_STRICT.options, "engine": None},
    shaped=[*_STRICT.shaped, *(argument.name for argument in _TABLES)],
)
_NAMES = [argument.name for argument in _OPERATION.tensors]
_WRITTEN = [argument.name for argument in _OPERATION.tensors if argument.written]
_TYPES = {type(None): "str?", int: "SymInt", bool: "bool"}
_run = entry(_OPERATION, kernels._provide, Caller())


def _serve(*values: Any) -> Tensor:
    """An operator's output may not also be its input. So x is None where it is `out`, the last
    value says that `residual` is x, and the result is empty where `out` is given."""
    *values, adds_x = values  # type: ignore[assignment]
    named = dict(zip((*_NAMES, *_OPERATION.options), values, strict=True))
    x = named["out"] if named["x"] is None else named["x"]
    y: Tensor = _run(**named | {"x": x, "residual": x if adds_x else named["residual"]})
    return y if named["out"] is None else y.new_empty(0)


def _schema() -> str:
    tensors = (
        f"Tensor(a{number}!)? {name}" if name in _WRITTEN else f"Tensor? {name}"
        for number, name in enumerate(_NAMES)
    )
    options = (f"{_TYPES[type(default)]} {name}" for name, default in _OPERATION.options.items())
    return f"({', '.join((*tensors, *options))}, bool adds_x) -> Tensor"


serving_op = torch.library.custom_op(
    "convsmith::serving", _serve, mutates_args=_WRITTEN, schema=_schema()
)


@serving_op.register_fake
def _serving_shape(x: Tensor, *others: Any) -> Tensor:
    out: Tensor | None = others[_NAMES.index("out") - 1]
    return torch.empty_like(x) if out is None else out.new_empty(0)


def _dispatch(**given: Any) -> Any:
    tensors = {name: given[name] for name in _NAMES}
    require_tensors({name: tensors[name] for name in ("x", "conv_states", "weight")}, **tensors)
    refuse_derivatives("An engine's adapter", *tensors.values())
    x, out = tensors["x"], tensors["out"]
    sources = [tensor for tensor in tensors.values() if needs_gradient(tensor)]
    # A pool that autograd does not follow stays that way, or it would keep every step's graph.
    followed = [
        name
        for name in _WRITTEN
        if needs_gradient(tensors[name]) or (name == "out" and out is not None and sources)
    ]
    for name in followed:
        require_writable("x" if tensors[name] is x else name, tensors[name])
    for name in followed:
        tensors[name].copy_(marked(tensors[name], sources))
    detached = {name: None if t is None else t.detach() for name, t in tensors.items()}
    if eager(*tensors.values()):
        y = serve(**given | detached)
    else:
        is_silu(given["activation"])
        adds_x = tensors["residual"] is x
        detached["x"] = None if x is out else detached["x"]
        detached["residual"] = None if adds_x else detached["residual"]
        options = [_for_schema(name, given[name]) for name in _OPERATION.options]
        y = serving_op(*detached.values(), *options, adds_x)
    return marked(y, sources) if out is None else out


def _for_schema(name: str, value: Any) -> Any:
    default = _OPERATION.options[name]
    if default is None:
        return value
    return (
        truth(name, value)
        if isinstance(default, bool)
        else whole_when_traced(name, value, -(2**62))
    )


# Takes x, conv_states, weight, bias and out, then the keywords of `Kernels.serving` and `engine`.
serve = direct(_OPERATION, _dispatch)

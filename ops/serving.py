"""The serving kernel on PyTorch tensors, for the engines' adapters."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.signatures import FLAGS, Argument
from ..core.spec import truth
from ..runtime.plans import Conversions, Plan, operation
from ..runtime.requests import Call, is_silu
from . import onnx
from .calls import TorchCall
from .direct import kernel_entry, public_entry
from .dispatch import dispatch
from .functions import Operator
from .no_gradient import marked, require_writable
from .provider import Tensors, needs_gradient, whole_when_traced
from .steps import Step, refuse_derivatives

# The values of `engine`. Triton kernels read as much of a tensor as their launch needs, in any
# integer dtype. A prefill counts its requests by the offsets, and a decode step by the slots.
PREFILL, DECODE = "prefill", "decode"

_STRICT = operation("serving")
_TABLES = [a for a in _STRICT.tensors if a.optional and a.name not in ("bias", "residual")]
_WRITTEN = tuple(argument.name for argument in _STRICT.tensors if argument.written)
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


def _conversions(call: Call) -> Conversions:
    engine = call.options["engine"]
    # The plan names what is wrong with any other shapes.
    if not engine or len(call["x"].shape) not in (2, 3) or len(call["weight"].shape) != 2:
        return {}
    requests = _requests(call)
    conversions = {}
    for argument in _TABLES:
        if argument.name in call and (fit := _fitted(argument, call, requests)):
            is_prefill = engine == PREFILL and argument.name == "query_start_loc"
            conversions[argument.name] = _without_idle(fit, requests) if is_prefill else fit
    return conversions


def _plan(call: Call) -> Plan:
    plan = _STRICT.make_plan(call)
    if call.options["engine"] == PREFILL:
        # An engine's prefill has no `out` of its own, so one that is given is the adapter's.
        plan.numbers["keep_skipped"] = False
    return plan


_OPERATION = replace(
    _STRICT,
    make_plan=_plan,
    conversions=_conversions,
    options={**_STRICT.options, "engine": None},
    shaped=[*_STRICT.shaped, *(argument.name for argument in _TABLES)],
)
_kernel = kernel_entry(_OPERATION)


@dataclass(frozen=True)
class Options:
    activation: str | None
    block_size: int
    pad_slot_id: int
    null_block_id: int
    right_aligned: bool
    start_empty: bool
    zero_first: bool
    engine: str | None
    # An operator may not get a tensor that it writes as another argument too. So x is left out
    # where it is `out`, and `residual` where this says that it is x.
    adds_x: bool
    enable_pdl: bool = False


def _x(tensors: Tensors) -> Tensor:
    return tensors["x"] if "x" in tensors else tensors["out"]


class _Serving(Step[Options]):
    def written(self, tensors: Tensors) -> list[str]:
        return [name for name in _WRITTEN if name in tensors]

    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        return _pdl_operator if options.enable_pdl else _operator

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        return [] if "out" in tensors else ["out"]

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        arguments = {**tensors, **vars(options), "x": _x(tensors)}
        if arguments.pop("adds_x"):
            arguments["residual"] = arguments["x"]
        out = _kernel(**arguments)
        return {} if "out" in tensors else {"out": out}

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        return {} if "out" in tensors else {"out": torch.empty_like(tensors["x"])}

    def flops(self, tensors: Tensors, options: Options) -> int:
        return int(2 * _x(tensors).numel() * tensors["weight"].shape[1])


_serving = _Serving()

_PARAMETERS = (
    "Tensor? x, Tensor(a1!)? conv_states, Tensor? weight, Tensor? bias, Tensor(a4!)? out, "
    "Tensor? residual, Tensor? query_start_loc, Tensor? cache_indices, Tensor? has_initial_state, "
    "Tensor? num_accepted_tokens, Tensor? num_computed_tokens, "
    "Tensor? block_idx_first_scheduled_token, Tensor? block_idx_last_scheduled_token, "
    "Tensor? initial_state_idx, Tensor? retrieve_next_token, Tensor? retrieve_next_sibling, "
    "Tensor(a16!)? retrieve_parent_token, Tensor(a17!)? intermediate_conv_window, "
    "Tensor? intermediate_state_indices, str? activation, SymInt block_size, SymInt pad_slot_id, "
    "SymInt null_block_id, bool right_aligned, bool start_empty, bool zero_first, str? engine, "
    "bool adds_x"
)
_operator = _serving.register("serving", f"({_PARAMETERS}) -> Tensor", Options)
# Compiled packages hold the schema of the first as it was released.
_pdl_operator = _serving.register(
    "serving_pdl", f"({_PARAMETERS}, bool enable_pdl) -> Tensor", Options
)


def _options(call: TorchCall) -> Options:
    given = call.options
    return Options(
        "silu" if is_silu(given["activation"]) else None,
        whole_when_traced("block_size", given["block_size"], 0),
        whole_when_traced("pad_slot_id", given["pad_slot_id"], -(2**62)),
        whole_when_traced("null_block_id", given["null_block_id"], -(2**62)),
        truth("right_aligned", given["right_aligned"]),
        truth("start_empty", given["start_empty"]),
        truth("zero_first", given["zero_first"]),
        given["engine"],
        adds_x=call.tensors.get("residual") is call.tensors["x"],
        enable_pdl=truth("enable_pdl", given["enable_pdl"]),
    )


def _run(call: TorchCall) -> Tensors:
    onnx.refuse("An engine's adapter")
    tensors = dict(call.tensors)
    options = _options(call)
    x, out = tensors["x"], tensors.get("out")
    refuse_derivatives("An engine's adapter", tensors.values())
    # Autograd is told that what follows from these has no gradient.
    sources = [tensor for tensor in tensors.values() if needs_gradient(tensor)]
    # A pool that autograd does not follow stays that way, or it would keep every step's graph.
    followed = [
        name
        for name in _serving.written(tensors)
        if needs_gradient(tensors[name]) or (name == "out" and sources)
    ]
    for name in followed:
        require_writable("x" if tensors[name] is x else name, tensors[name])
    for name in followed:
        tensors[name].copy_(marked(tensors[name], sources))
    if x is out:
        del tensors["x"]
    if options.adds_x:
        del tensors["residual"]
    results = _serving.run(tensors, options)
    return {"out": marked(results["out"], sources) if out is None else out}


def _dispatch(**arguments: Any) -> Tensor:
    return dispatch("serving", arguments, _run, _OPERATION)["out"]


# Takes x, conv_states, weight, bias and out, then the keywords of `Kernels.serving` and `engine`.
serve = public_entry(_OPERATION, _dispatch)

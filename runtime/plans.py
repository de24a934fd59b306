"""What each operation checks, chooses and allocates on the first call with a key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.errors import InvalidTypeError, InvalidValueError
from ..core.formula import POSITIONS, TOKENS, Operand, parse
from ..core.signatures import Argument, signature
from ..core.spec import DENSE_OPS, DTYPES, MASK_DTYPES, Geometry, Spec, truth, whole
from .arrays import Allocator, Arrays, library
from .calls import Operation, Plan, Provider
from .dense import dense_need, geometry_of, memory_order, result_shape
from .requests import Need, float_dtype, is_silu, layout_of, optional_dtype, shape_of, width_of

_TOKENS = "3 dimensions: (batch, channels, length)"
_STEP = "(batch, channels) or (batch, channels, length)"
_BRIEF_PRODUCTS = 1 << 16


def _causal_need(op: str, call: Any, state: str | None, final: str | None = None) -> Need:
    x, stepping = call.x, op in ("update", "serving")
    shape = shape_of("x", x, (2, 3) if stepping else [3], _STEP if stepping else _TOKENS)
    need = Need(
        op,
        library("x", x).device("x", x),
        float_dtype("x", x),
        width_of(call.weight),
        None if stepping or shape[2] == 1 else layout_of(x),
        1 if op == "serving" else whole("dilation", call.dilation),
        float_dtype("weight", call.weight),
        optional_dtype("bias", call.bias),
        state,
        final,
    )
    if "fuse" not in vars(call):
        return need
    operands = parse(call.fuse).operands
    dtypes = tuple(_operand_dtype(each, getattr(call, each.name), need.dtype) for each in operands)
    return need._replace(fuse=call.fuse, operand_dtypes=dtypes)


def _operand_dtype(operand: Operand, array: Any, dtype_of_x: str) -> str:
    dtype = library(operand.label, array).dtype(array)
    allowed = {TOKENS: (dtype_of_x,), POSITIONS: (*MASK_DTYPES, *DTYPES)}.get(operand.axes, DTYPES)
    if dtype not in allowed:
        raise InvalidTypeError(
            f"{operand.label} has dtype {dtype}; expected {' or '.join(allowed)}."
        )
    return dtype


def state_shape(
    x: Sequence[int], cu_seqlens: Sequence[int] | None, history: int
) -> tuple[int, ...]:
    return x[0] if cu_seqlens is None else max(cu_seqlens[0] - 1, 0), x[1], history


def _states(arrays: Arrays, call: Any, history: int, dtype: str) -> Allocator:
    given = call.cu_seqlens
    offsets = None if given is None else shape_of("cu_seqlens", given, [1], "1 dimension")
    shape = state_shape(arrays.shape(call.x), offsets, history)
    return arrays.allocator(call.x, shape, dtype, (0, 2, 1))


def _lay_out_like_x(plan: Plan, arrays: Arrays, x: Any, name: str, array: Any) -> None:
    """The kernels read any strides, but one transposing copy is faster than gathering."""
    if array is None or library(name, array) is not library("x", x):
        return
    alike = (
        arrays.shape(array) == arrays.shape(x)
        and arrays.dtype(array) == arrays.dtype(x)
        and arrays.device(name, array) == arrays.device("x", x)
    )
    if alike and layout_of(x) not in (None, layout_of(array)) and (copy := arrays.copier(x)):
        plan.convert[name] = copy


def _forward(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    numbers = {"silu": int(is_silu(call.activation))}
    final = optional_dtype("final_states_out", call.final_states_out)
    both = truth("return_final_states", call.return_final_states)
    if both and final is None:
        final = float_dtype("x", call.x)
    state = optional_dtype("initial_states", call.initial_states)
    kernel = provide(_causal_need("forward", call, state, final))
    plan = Plan(kernel, ("out", "final_states_out") if both else "out", numbers)
    if final and call.final_states_out is None:
        plan.allocate["final_states_out"] = _states(arrays, call, kernel.spec.history, final)
    if call.out is None:
        plan.allocate["out"] = arrays.allocator_like(call.x)
    _lay_out_like_x(plan, arrays, call.x, "residual", call.residual)
    return plan


def _backward(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    numbers = {"silu": int(is_silu(call.activation))}
    state = optional_dtype("initial_states", call.initial_states)
    final = optional_dtype("dfinal_states", call.dfinal_states)
    kernel = provide(_causal_need("backward", call, state, final))
    plan = Plan(kernel, ("dx", "dweight", "dbias", "dinitial_states"), numbers)
    x, spec, channels = call.x, kernel.spec, arrays.shape(call.x)[1]
    if call.dx is None:
        plan.allocate["dx"] = arrays.allocator_like(x)
    plan.allocate["dweight"] = arrays.allocator(x, (channels, spec.width), spec.weight_dtype)
    if call.bias is not None:
        plan.allocate["dbias"] = arrays.allocator(x, (channels,), spec.bias_dtype)
    if state:
        plan.allocate["dinitial_states"] = _states(arrays, call, spec.history, state)
    for operand, dtype in zip(spec.formula.operands, spec.operand_dtypes, strict=True):
        if operand.axes != POSITIONS:
            plan.returns = (*plan.returns, f"d{operand.name}")
            plan.allocate[f"d{operand.name}"] = (
                arrays.allocator_like(x)
                if operand.axes == TOKENS
                else arrays.allocator(x, (channels,), dtype)
            )
    _lay_out_like_x(plan, arrays, x, "dout", call.dout)
    return plan


def _step(op: str, state: str, provide: Provider, arrays: Arrays, call: Any) -> Plan:
    numbers = {"silu": int(is_silu(call.activation)), "keep_skipped": call.out is not None}
    plan = Plan(provide(_causal_need(op, call, state)), "out", numbers)
    if call.out is None:
        plan.allocate["out"] = arrays.allocator_like(call.x)
    plan.brief = math.prod(arrays.shape(call.x)) * plan.kernel.spec.width <= _BRIEF_PRODUCTS
    return plan


def _update(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    return _step("update", float_dtype("conv_state", call.conv_state), provide, arrays, call)


def _serving(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    numbers = {
        "block_size": whole("block_size", call.block_size, 0, 2**31),
        "pad_slot_id": whole("pad_slot_id", call.pad_slot_id, -(2**62), 2**62),
        "null_block_id": whole("null_block_id", call.null_block_id, -(2**62), 2**62),
        "right_aligned": truth("right_aligned", call.right_aligned),
        "start_empty": truth("start_empty", call.start_empty),
        "zero_first": truth("zero_first", call.zero_first),
    }
    plan = _step("serving", float_dtype("conv_states", call.conv_states), provide, arrays, call)
    plan.numbers |= numbers
    return plan


def _shape(name: str, array: Any) -> Sequence[int]:
    return library(name, array).shape(array)


def _conv(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    x = call.x
    form = geometry_of(arrays.shape(x), _shape("weight", call.weight), call.geometry)
    dtypes = float_dtype("weight", call.weight), optional_dtype("bias", call.bias)
    need = dense_need("conv", "x", x, form, *dtypes)
    plan = Plan(provide(need), "out")
    if call.out is None:
        shape = result_shape(arrays.shape(x), form)
        plan.allocate["out"] = arrays.allocator(x, shape, need.dtype, memory_order(x))
    return plan


def _conv_backward_data(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    dout = call.dout
    form = geometry_of(call.shape, _shape("weight", call.weight), call.geometry, dout)
    need = dense_need("conv-backward-data", "dout", dout, form, float_dtype("weight", call.weight))
    if call.dx is not None and (found := tuple(_shape("out", call.dx))) != tuple(call.shape):
        raise InvalidValueError(f"out has shape {found}; expected {tuple(call.shape)}.")
    plan = Plan(provide(need), "dx")
    if call.dx is None:
        plan.allocate["dx"] = arrays.allocator(dout, call.shape, need.dtype, memory_order(dout))
    return plan


def _conv_backward_weight(provide: Provider, arrays: Arrays, call: Any) -> Plan:
    x = call.x
    form = geometry_of(arrays.shape(x), call.shape, call.geometry, call.dout)
    dtype = optional_dtype("out", call.dweight) or float_dtype("x", x)
    bias_dtype = optional_dtype("dbias", call.dbias)
    need = dense_need("conv-backward-weight", "x", x, form, dtype, bias_dtype)
    plan = Plan(provide(need), "dweight")
    if call.dweight is None:
        plan.allocate["dweight"] = arrays.allocator(x, form.weight_shape, dtype)
    return plan


def _arguments(op: str) -> list[Argument]:
    """Every kernel of an operation has the same names in the same order."""
    return signature(Spec.of(op, geometry=Geometry.of(1, 1, 1) if op in DENSE_OPS else None))


_CAUSAL = {"activation": None, "dilation": 1}
_DENSE = {"geometry": None, "shape": None}

OPERATIONS = {
    "forward": Operation(
        _arguments("forward"),
        _forward,
        {**_CAUSAL, "return_final_states": False},
        placed=("x", "residual"),
        shaped=("weight", "cu_seqlens"),
        results=("out",),
    ),
    "backward": Operation(
        _arguments("backward"),
        _backward,
        _CAUSAL,
        placed=("x", "dout"),
        shaped=("weight", "cu_seqlens"),
        results=("dx", "dweight"),
    ),
    "update": Operation(
        _arguments("update"), _update, _CAUSAL, placed=("x",), shaped=("weight",), results=("out",)
    ),
    "serving": Operation(
        _arguments("serving"),
        _serving,
        {
            "activation": None,
            "block_size": 0,
            **dict.fromkeys(("pad_slot_id", "null_block_id"), -1),
            **dict.fromkeys(("right_aligned", "start_empty", "zero_first"), False),
        },
        placed=("x",),
        shaped=("weight",),
        results=("out",),
    ),
    "conv": Operation(
        _arguments("conv"), _conv, _DENSE, placed=("x",), shaped=("weight",), results=("out",)
    ),
    "conv-backward-data": Operation(
        _arguments("conv-backward-data"),
        _conv_backward_data,
        _DENSE,
        placed=("dout",),
        shaped=("weight", "dx"),
        results=("dx",),
    ),
    "conv-backward-weight": Operation(
        _arguments("conv-backward-weight"),
        _conv_backward_weight,
        _DENSE,
        placed=("x",),
        shaped=("dout",),
        results=("dweight",),
    ),
}


def fused(op: str, formula: str) -> Operation:
    """`op` with the formula's operands as further tensors, and the formula as the option `fuse`."""
    plain, arguments = OPERATIONS[op], signature(Spec.of(op, fuse=formula))
    gradients = [argument.name for argument in arguments if argument.label and argument.written]
    options = {**plain.options, "fuse": formula}
    return replace(
        plain, arguments=arguments, options=options, results=[*plain.results, *gradients]
    )

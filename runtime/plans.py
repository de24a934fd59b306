"""What each operation checks, needs and allocates. A plan follows from a call's facts alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from ..core.errors import InvalidValueError
from ..core.formula import TOKENS
from ..core.parser import parse
from ..core.signatures import NUMBER, Argument, signature
from ..core.spec import (
    DENSE_OPS,
    FIRST,
    MAX_WIDTH,
    STEP_OPS,
    Geometry,
    Spec,
    truth,
    whole,
)
from .arrays import Array
from .checks import check_formula, check_tensors, operand_dtype
from .dense import check_shapes, geometry_of, memory_order, result_shape
from .requests import Call, Need, is_silu, layout_of, shape_of

# Up to so many multiply-adds take only microseconds.
_BRIEF_PRODUCTS = 1 << 16
# States have their channels adjacent in memory.
STATE_ORDER = (0, 2, 1)


class NewArray(NamedTuple):
    """`order` lists its axes from the outermost in memory to the innermost."""

    shape: Sequence[int]
    dtype: str
    order: Sequence[int] = ()


# In place of a NewArray: one with the shape, dtype and layout of x.
LIKE_X = None
# What a call returns: an argument by its name, or a tuple of such.
Returned: TypeAlias = "str | tuple[Returned, ...]"


@dataclass
class Plan:
    """How to serve the calls that have the same facts."""

    need: Need
    returns: Returned
    numbers: dict[str, int] = field(default_factory=dict)
    allocate: dict[str, NewArray | None] = field(default_factory=dict)
    # The kernels read any strides, but for these one transposing copy is faster than gathering.
    copied_to_layout_of_x: list[str] = field(default_factory=list)
    # Whether the kernel takes only microseconds.
    brief: bool = False
    # Whether it may be started before the GPU kernel ahead of it ends.
    early: bool = False


# What to make of an argument before the kernel gets it, by its name.
Conversions = dict[str, Callable[[Array], Array]]


@dataclass(frozen=True)
class Operation:
    """A plan is kept under its call's key, and serves every later call with that key.

    The key has the options, which tensors are given and their dtypes, the shapes of those in
    `shaped`, and all facts of those in `placed`. A plan may depend on nothing else.
    """

    name: str
    arguments: Sequence[Argument]
    make_plan: Callable[[Call], Plan]
    # Parameters that are not tensors, with their defaults.
    options: Mapping[str, Any]
    placed: Sequence[str]
    shaped: Sequence[str]
    # Tensors that the kernel needs, and a call may leave to the plan.
    results: Sequence[str]
    # For callers whose arguments the kernel does not take as they are.
    conversions: Callable[[Call], Conversions] = lambda call: {}

    @property
    def tensors(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.kind != NUMBER]

    def requires(self, argument: Argument) -> bool:
        return not argument.optional and argument.name not in self.results

    def plan(self, call: Call) -> Plan:
        """The plan of a call whose shapes, dtypes and devices agree."""
        plan = self.make_plan(call)
        check_tensors(signature(plan.need.spec()), call.tensors)
        return plan


def _width(call: Call) -> int:
    shape = call["weight"].shape
    form = "2 dimensions: (channels, width)"
    if len(shape) == 3 and shape[1] == 1:
        form += ", as weight.squeeze(1) has"
    width = shape_of("weight", call["weight"], [2], form)[1]
    if not 1 <= width <= MAX_WIDTH:
        raise InvalidValueError(f"weight has width {width}; expected 1 to {MAX_WIDTH}.")
    return width


def _causal_need(op: str, call: Call, state_dtype: str | None, final_dtype: str | None) -> Need:
    x = call["x"]
    if op in STEP_OPS:
        shape_of("x", x, (2, 3), "(batch, channels) or (batch, channels, length)")
        layout = None
    else:
        length = shape_of("x", x, [3], "3 dimensions: (batch, channels, length)")[2]
        layout = None if length == 1 else layout_of(x.shape, x.strides)
    need = Need(
        op,
        x.gpu,
        call.float_dtype("x"),
        _width(call),
        layout,
        whole("dilation", call.options.get("dilation", 1)),
        call.float_dtype("weight"),
        call.optional_dtype("bias"),
        state_dtype,
        final_dtype,
    )
    if text := call.options.get("fuse"):
        formula = parse(text)
        check_formula(formula, call)
        dtypes = tuple(operand_dtype(call, operand) for operand in formula.operands)
        return need._replace(fuse=text, operand_dtypes=dtypes)
    return need


def order_of_part(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes of a result that has some of the channels of x, from the outermost in memory."""
    if len(shape) == 2:
        return 0, 1
    return (0, 1, 2) if layout_of(shape, strides) == FIRST else (0, 2, 1)


def _plan_of_results(call: Call, need: Need, numbers: dict[str, int]) -> Plan:
    """It allocates those of a forward pass or a step that are not given, and returns them."""
    formula, x = need.spec().formula, call["x"]
    names = tuple(result.name for result in formula.results)
    plan = Plan(need, names if formula.is_tuple else names[0], numbers)
    for result in formula.results:
        if result.name in call:
            continue
        plan.allocate[result.name] = LIKE_X
        if result.channels:
            shape = (x.shape[0], len(result.channels), *x.shape[2:])
            plan.allocate[result.name] = NewArray(shape, x.dtype, order_of_part(x.shape, x.strides))
    return plan


def state_shape(
    x: Sequence[int], cu_seqlens: Sequence[int] | None, history: int
) -> tuple[int, ...]:
    """From the shapes of x and of cu_seqlens: a row for each sequence."""
    sequences = x[0] if cu_seqlens is None else max(cu_seqlens[0] - 1, 0)
    return sequences, x[1], history


def _new_states(call: Call, need: Need, dtype: str) -> NewArray:
    offsets = None
    if "cu_seqlens" in call:
        offsets = shape_of("cu_seqlens", call["cu_seqlens"], [1], "1 dimension")
    return NewArray(state_shape(call["x"].shape, offsets, need.spec().history), dtype, STATE_ORDER)


def _in_another_layout(call: Call, name: str) -> list[str]:
    """`name`, if that tensor is given and differs from x in its layout alone."""
    x = call["x"]
    if name not in call or call[name]._replace(strides=x.strides) != x:
        return []
    layout = layout_of(x.shape, x.strides)
    return [] if layout in (None, layout_of(x.shape, call[name].strides)) else [name]


def _forward(call: Call) -> Plan:
    silu = is_silu(call.options["activation"])
    final_dtype = call.optional_dtype("final_states_out")
    returns_states = truth("return_final_states", call.options["return_final_states"])
    if returns_states and final_dtype is None:
        final_dtype = call.float_dtype("x")
    need = _causal_need("forward", call, call.optional_dtype("initial_states"), final_dtype)
    plan = _plan_of_results(call, need, {"silu": silu})
    if returns_states:
        plan.returns = plan.returns, "final_states_out"
    if final_dtype and "final_states_out" not in call:
        plan.allocate["final_states_out"] = _new_states(call, need, final_dtype)
    plan.copied_to_layout_of_x = _in_another_layout(call, "residual")
    return plan


def _backward(call: Call) -> Plan:
    silu = is_silu(call.options["activation"])
    state_dtype = call.optional_dtype("initial_states")
    need = _causal_need("backward", call, state_dtype, call.optional_dtype("dfinal_states"))
    if call.options.get("position_gradients"):
        wanted = need._replace(position_gradients=True).spec().position_gradients
        need = need._replace(position_gradients=wanted)
    returns = ["dx", "dweight", "dbias", "dinitial_states"]
    plan = Plan(need, (), {"silu": silu})
    channels = call["x"].shape[1]
    if "dx" not in call:
        plan.allocate["dx"] = LIKE_X
    plan.allocate["dweight"] = NewArray((channels, need.width), need.weight_dtype)
    if need.bias_dtype:
        plan.allocate["dbias"] = NewArray((channels,), need.bias_dtype)
    if state_dtype:
        plan.allocate["dinitial_states"] = _new_states(call, need, state_dtype)
    written = {argument.name for argument in signature(need.spec()) if argument.written}
    for operand in need.spec().formula.operands:
        name, facts = f"d{operand.name}", call[operand.name]
        returns.append(name if name in written else "None")
        if name in written:
            like_x = operand.axes == TOKENS
            plan.allocate[name] = LIKE_X if like_x else NewArray(facts.shape, facts.dtype)
    plan.returns = tuple(returns)
    plan.copied_to_layout_of_x = _in_another_layout(call, "dout")
    return plan


def _step(op: str, pool: str, call: Call) -> Plan:
    state_dtype = call.float_dtype(pool)
    numbers: dict[str, int] = {
        "silu": is_silu(call.options["activation"]),
        "keep_skipped": "out" in call,
    }
    plan = _plan_of_results(call, _causal_need(op, call, state_dtype, None), numbers)
    plan.brief = math.prod(call["x"].shape) * plan.need.width <= _BRIEF_PRODUCTS
    return plan


def _update(call: Call) -> Plan:
    return _step("update", "conv_state", call)


def _serving(call: Call) -> Plan:
    options = call.options
    numbers = {
        "block_size": whole("block_size", options["block_size"], 0, 2**31),
        "pad_slot_id": whole("pad_slot_id", options["pad_slot_id"], -(2**62), 2**62),
        "null_block_id": whole("null_block_id", options["null_block_id"], -(2**62), 2**62),
        "right_aligned": truth("right_aligned", options["right_aligned"]),
        "start_empty": truth("start_empty", options["start_empty"]),
        "zero_first": truth("zero_first", options["zero_first"]),
    }
    plan = _step("serving", "conv_states", call)
    plan.numbers |= numbers
    plan.early = truth("enable_pdl", options["enable_pdl"]) and plan.need.device is not None
    return plan


def _dense_need(
    op: str, call: Call, image: str, geometry: Geometry, weight_dtype: str, bias_dtype: str | None
) -> Need:
    """`image` names the first tensor, whose device, dtype and layout the kernel has."""
    facts = call[image]
    layout = layout_of(facts.shape, facts.strides) or FIRST
    dtype = call.float_dtype(image)
    width = geometry.kernel[-1]
    return Need(op, facts.gpu, dtype, width, layout, 1, weight_dtype, bias_dtype, geometry=geometry)


def _conv(call: Call) -> Plan:
    x = call["x"]
    geometry = geometry_of(call["weight"].shape, call.options["geometry"])
    shape = result_shape(x.shape, geometry)
    weight_dtype = call.float_dtype("weight")
    need = _dense_need("conv", call, "x", geometry, weight_dtype, call.optional_dtype("bias"))
    plan = Plan(need, "out")
    if "out" not in call:
        plan.allocate["out"] = NewArray(shape, x.dtype, memory_order(x.shape, x.strides))
    return plan


def _conv_backward_data(call: Call) -> Plan:
    dout = call["dout"]
    shape = call.options["shape"]
    geometry = geometry_of(call["weight"].shape, call.options["geometry"])
    check_shapes(geometry, shape, dout.shape)
    weight_dtype = call.float_dtype("weight")
    plan = Plan(_dense_need("conv-backward-data", call, "dout", geometry, weight_dtype, None), "dx")
    if "dx" not in call:
        plan.allocate["dx"] = NewArray(shape, dout.dtype, memory_order(dout.shape, dout.strides))
    elif call["dx"].shape != tuple(shape):
        raise InvalidValueError(f"out has shape {call['dx'].shape}; expected {tuple(shape)}.")
    return plan


def _conv_backward_weight(call: Call) -> Plan:
    geometry = geometry_of(call.options["shape"], call.options["geometry"])
    check_shapes(geometry, call["x"].shape, call["dout"].shape)
    dtype = call.optional_dtype("dweight") or call.float_dtype("x")
    bias_dtype = call.optional_dtype("dbias")
    need = _dense_need("conv-backward-weight", call, "x", geometry, dtype, bias_dtype)
    plan = Plan(need, "dweight")
    if "dweight" not in call:
        plan.allocate["dweight"] = NewArray(geometry.weight_shape, dtype)
    return plan


def _operation(
    name: str,
    make_plan: Callable[[Call], Plan],
    options: Mapping[str, Any],
    placed: Sequence[str],
    shaped: Sequence[str],
    results: Sequence[str],
) -> Operation:
    # Every kernel of an operation has the same names in the same order, so any one will do.
    geometry = Geometry.of(1, 1, 1) if name in DENSE_OPS else None
    arguments = signature(Spec.of(name, geometry=geometry))
    return Operation(name, arguments, make_plan, options, placed, shaped, results)


_CAUSAL_OPTIONS = {"activation": None, "dilation": 1}
_SERVING_OPTIONS = {
    "activation": None,
    "block_size": 0,
    "pad_slot_id": -1,
    "null_block_id": -1,
    "right_aligned": False,
    "start_empty": False,
    "zero_first": False,
    "enable_pdl": False,
}
_DENSE_OPTIONS = {"geometry": None, "shape": None}

_PLAIN = (
    _operation(
        "forward",
        _forward,
        {**_CAUSAL_OPTIONS, "return_final_states": False},
        placed=["x", "residual"],
        shaped=["weight", "cu_seqlens"],
        results=["out"],
    ),
    _operation(
        "backward",
        _backward,
        _CAUSAL_OPTIONS,
        placed=["x", "dout"],
        shaped=["weight", "cu_seqlens"],
        results=["dx", "dweight"],
    ),
    _operation(
        "update", _update, _CAUSAL_OPTIONS, placed=["x"], shaped=["weight"], results=["out"]
    ),
    _operation(
        "serving", _serving, _SERVING_OPTIONS, placed=["x"], shaped=["weight"], results=["out"]
    ),
    _operation("conv", _conv, _DENSE_OPTIONS, placed=["x"], shaped=["weight"], results=["out"]),
    _operation(
        "conv-backward-data",
        _conv_backward_data,
        _DENSE_OPTIONS,
        placed=["dout"],
        shaped=["weight", "dx"],
        results=["dx"],
    ),
    _operation(
        "conv-backward-weight",
        _conv_backward_weight,
        _DENSE_OPTIONS,
        placed=["x"],
        shaped=["dout"],
        results=["dweight"],
    ),
)


@functools.cache
def operation(name: str, formula: str | None = None) -> Operation:
    """With a formula, its operands are further tensors, and its text is the option `fuse`."""
    plain = next(each for each in _PLAIN if each.name == name)
    if formula is None:
        return plain
    parsed = parse(formula)
    arguments = signature(Spec.of(name, width=min(parsed.ahead + 1, MAX_WIDTH), fuse=formula))
    results = [argument.name for argument in arguments if argument.label and argument.written]
    options = {**plain.options, "fuse": formula}
    shaped = plain.shaped
    if name == "backward":
        options["position_gradients"] = False
        # Their gradients get their shapes.
        shaped = [*shaped, *(operand.name for operand in parsed.operands)]
    return replace(
        plain,
        arguments=arguments,
        options=options,
        shaped=shaped,
        results=[*plain.results, *results],
    )

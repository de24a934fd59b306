"""Each operation, described once: its arguments, its results and the kernel that it needs.

All of that follows from a call's facts alone, with none of its data.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ..core.errors import InvalidValueError
from ..core.formula import TOKENS
from ..core.parser import parse
from ..core.signatures import NUMBER, Argument, signature
from ..core.spec import DENSE_OPS, FIRST, LAST, MAX_WIDTH, STEP_OPS, Geometry, Spec, truth, whole
from .arrays import Array, NewArray
from .checks import check_formula, check_tensors, operand_dtype
from .dense import check_shapes, encoded, geometry_of, result_shape
from .requests import Call, Need, is_silu, layout_of, shape_of

# Up to so many multiply-adds take only microseconds.
_BRIEF_PRODUCTS = 1 << 16
# States have their channels adjacent in memory.
_STATE_ORDER = (0, 2, 1)


class Option(NamedTuple):
    """An argument that is no tensor. `parse(name, value)` checks a value, and gives a `kind`."""

    kind: type
    default: Any = None
    parse: Callable[[str, Any], Any] = lambda name, value: value


def _count(default: int, low: int, high: int | None = None) -> Option:
    return Option(int, default, lambda name, value: whole(name, value, low, high))


_FLAG = Option(bool, False, truth)
_TEXT = Option(str)
_ACTIVATION = Option(str, None, lambda name, value: "silu" if is_silu(value) else None)
_CAUSAL_OPTIONS = {"activation": _ACTIVATION, "dilation": _count(1, 1)}
# Whether a given `out` stays as it is where a row is skipped.
_KEEP_SKIPPED = {"keep_skipped": Option(bool, True, truth)}
_DENSE_OPTIONS = {"geometry": Option(list), "shape": Option(list)}
_SLOT = _count(-1, -(2**62), 2**62)

# In place of a NewArray: one with the shape, dtype and layout of the first tensor.
LIKE_X = None
Results = dict[str, NewArray | None]
# What a call returns: a tensor by its name, or a tuple of such. One that is absent is None.
Returned: TypeAlias = "str | tuple[Returned, ...]"
# What to make of an argument before the kernel gets it, by its name.
Conversions = dict[str, Callable[[Array], Array]]


@dataclass(frozen=True)
class Plan:
    """How to serve the calls that have the same facts."""

    need: Need
    allocate: Results
    numbers: dict[str, int]
    returns: Returned
    # The kernels read any strides, but for these one transposing copy is faster than gathering.
    relaid: dict[str, NewArray]
    # The method of `Kernel` that starts it.
    method: str
    any_length: bool


class Operation(ABC):
    """A plan is kept under its call's key, and serves every later call with that key.

    The key has the options, which tensors are given and their dtypes, the shapes of those in
    `shaped`, and all facts of those in `placed`. A plan may depend on nothing else.
    """

    name: ClassVar[str]
    options: ClassVar[dict[str, Option]]
    placed: Sequence[str] = ("x",)
    shaped: Sequence[str] = ("weight",)
    # Where this tensor is given, a plan needs only the rough size of x, and not its length.
    any_length_with: str | None = None

    def __init__(self, fuse: str | None = None) -> None:
        """A formula's operands and further results are more tensors."""
        self.fuse, self.formula = fuse, parse(fuse or "conv(x)")
        # Every kernel of an operation has the same names in the same order, so any one will do.
        geometry = Geometry.of(1, 1, 1) if self.name in DENSE_OPS else None
        width = min(self.formula.ahead + 1, MAX_WIDTH)
        dtypes = ["float32"] * len(self.formula.operands)
        spec = Spec.of(
            self.name,
            width=width,
            geometry=geometry,
            fuse=fuse,
            operand_dtypes=dtypes,
            position_gradients=True,
        )
        self.tensors = {each.name: each for each in signature(spec) if each.kind != NUMBER}
        self._numbers = [each.name for each in signature(spec) if each.kind == NUMBER]

    @staticmethod
    def requires(argument: Argument) -> bool:
        """Results are made where a call does not give them."""
        return not argument.optional and (argument.is_pool or not argument.written)

    def written(self, given: Mapping[str, object]) -> list[str]:
        """Those of a call's tensors that its kernel writes."""
        arguments = (self.tensors[name] for name in given)
        return [each.name for each in arguments if each.written and each.spared_by not in given]

    def parsed(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """All options, each of its own kind."""
        return {
            name: option.parse(name, options[name]) if name in options else option.default
            for name, option in self.options.items()
        }

    def settled(self, call: Call) -> dict[str, Any]:
        """The options, with those worked out that depend on the tensors."""
        return dict(call.options)

    def conversions(self, call: Call) -> Conversions:
        """For callers whose arguments the kernel does not take as they are."""
        return {}

    @abstractmethod
    def need(self, call: Call) -> Need: ...

    @abstractmethod
    def results(self, call: Call) -> Results:
        """What the call makes. Its sizes may be symbolic."""

    @abstractmethod
    def returns(self, options: Mapping[str, Any]) -> Returned: ...

    @abstractmethod
    def multiply_adds(self, call: Call) -> int: ...

    def method(self, call: Call) -> str:
        return "run"

    def plan(self, call: Call) -> Plan:
        need = self.need(call)
        values = {**call.options, "silu": call.options.get("activation") is not None}
        values["keep_skipped"] = values.get("keep_skipped") and "out" in call
        return Plan(
            need,
            {name: new for name, new in self.results(call).items() if name not in call},
            {name: int(values[name]) for name in self._numbers},
            self.returns(call.options),
            self._relaid(call),
            self.method(call),
            self.any_length_with in call.tensors,
        )

    def check(self, call: Call, need: Need) -> None:
        """That shapes, dtypes and devices agree. A kernel's launcher checks the same."""
        check_tensors(signature(need.spec()), call.tensors)

    def _relaid(self, call: Call) -> dict[str, NewArray]:
        found, x = {}, call[self.placed[0]]
        for name in filter(call.__contains__, self.placed[1:]):
            own = call[name]
            is_alike = (len(own.shape), own.dtype, own.device) == (3, x.dtype, x.device)
            if is_alike and layout_of(*x[:2]) not in (None, layout_of(*own[:2])):
                found[name] = _in_layout_of_x(call, own.shape[1])._replace(shape=own.shape)
        return found


def _width(call: Call) -> int:
    shape = call["weight"].shape
    form = "2 dimensions: (channels, width)"
    if len(shape) == 3 and shape[1] == 1:
        form += ", as weight.squeeze(1) has"
    width = shape_of("weight", call["weight"], [2], form)[1]
    if not 1 <= width <= MAX_WIDTH:
        raise InvalidValueError(f"weight has width {width}; expected 1 to {MAX_WIDTH}.")
    return width


def _in_layout_of_x(call: Call, channels: int) -> NewArray:
    x = call["x"]
    is_in_order = len(x.shape) == 2 or layout_of(x.shape, x.strides) == FIRST
    return NewArray((x.shape[0], channels, *x.shape[2:]), x.dtype, () if is_in_order else (0, 2, 1))


def _like_x(call: Call, dtype: str, part: range | None = None) -> NewArray | None:
    if part is None and dtype == call["x"].dtype:
        return LIKE_X
    return _in_layout_of_x(call, len(part) if part else call["x"].shape[1])._replace(dtype=dtype)


def _states(call: Call, dtype: str) -> NewArray:
    """A row for each sequence."""
    sequences, channels, _ = call["x"].shape
    if "cu_seqlens" in call:
        sequences = max(shape_of("cu_seqlens", call["cu_seqlens"], [1], "1 dimension")[0] - 1, 0)
    history = (call["weight"].shape[1] - 1) * call.options["dilation"]
    return NewArray((sequences, channels, history), dtype, _STATE_ORDER)


class _Causal(Operation):
    def _need(self, call: Call, state_dtype: str | None, final_dtype: str | None = None) -> Need:
        x, layout = call["x"], None
        if self.name in STEP_OPS:
            shape_of("x", x, (2, 3), "(batch, channels) or (batch, channels, length)")
        elif shape_of("x", x, [3], "3 dimensions: (batch, channels, length)")[2] != 1:
            layout = layout_of(x.shape, x.strides)
        need = Need(
            self.name,
            x.gpu,
            call.float_dtype("x"),
            _width(call),
            layout,
            call.options.get("dilation", 1),
            call.float_dtype("weight"),
            call.optional_dtype("bias"),
            state_dtype,
            final_dtype,
        )
        if not self.fuse:
            return need
        check_formula(self.formula, call)
        dtypes = tuple(operand_dtype(call, operand) for operand in self.formula.operands)
        return need._replace(fuse=self.fuse, operand_dtypes=dtypes)

    def results(self, call: Call) -> Results:
        dtypes = [call[operand.name].dtype for operand in self.formula.operands]
        return {
            each.name: _like_x(
                call, self.formula.result_dtype(each, call["x"].dtype, dtypes), each.channels
            )
            for each in self.formula.results
        }

    def returns(self, options: Mapping[str, Any]) -> Returned:
        names = tuple(result.name for result in self.formula.results)
        return names if self.formula.is_tuple else names[0]

    def multiply_adds(self, call: Call) -> int:
        return math.prod(call["x"].shape) * call["weight"].shape[1]


class Forward(_Causal):
    name = "forward"
    # With a `final_dtype`, the final states are made even if they are not returned.
    options = _CAUSAL_OPTIONS | {"return_final_states": _FLAG, "final_dtype": _TEXT}
    placed = ("x", "residual")
    shaped = ("weight", "cu_seqlens")

    def _final_dtype(self, call: Call) -> str | None:
        found: str | None = call.optional_dtype("final_states_out") or call.options["final_dtype"]
        return found or (call["x"].dtype if call.options["return_final_states"] else None)

    def need(self, call: Call) -> Need:
        return self._need(call, call.optional_dtype("initial_states"), self._final_dtype(call))

    def results(self, call: Call) -> Results:
        dtype = self._final_dtype(call)
        return super().results(call) | ({"final_states_out": _states(call, dtype)} if dtype else {})

    def returns(self, options: Mapping[str, Any]) -> Returned:
        outputs = super().returns(options)
        return (outputs, "final_states_out") if options.get("return_final_states") else outputs


class Backward(_Causal):
    """The gradient of an input `name` is the result `dname`."""

    name = "backward"
    options = _CAUSAL_OPTIONS | {"position_gradients": _FLAG}

    def __init__(self, fuse: str | None = None) -> None:
        super().__init__(fuse)
        self.placed = ("x", *(f"d{result.name}" for result in self.formula.results))
        self.shaped = ("weight", "cu_seqlens", *(each.name for each in self.formula.operands))

    def need(self, call: Call) -> Need:
        dtypes = map(call.optional_dtype, ("initial_states", "dfinal_states"))
        need = self._need(call, *dtypes)
        has_positions = call.options["position_gradients"]
        return need.with_position_gradients() if has_positions else need

    def results(self, call: Call) -> Results:
        weight = call["weight"]
        found: Results = {"dx": LIKE_X, "dweight": NewArray(weight.shape, weight.dtype)}
        if "bias" in call:
            found["dbias"] = NewArray(weight.shape[:1], call["bias"].dtype)
        if "initial_states" in call:
            found["dinitial_states"] = _states(call, call["initial_states"].dtype)
        for operand in self.formula.operands:
            own = call[operand.name]
            if operand.has_gradient(own.dtype, call.options["position_gradients"]):
                found[f"d{operand.name}"] = (
                    _like_x(call, own.dtype)
                    if operand.axes == TOKENS
                    else NewArray(own.shape, own.dtype)
                )
        return found

    def returns(self, options: Mapping[str, Any]) -> Returned:
        operands = (f"d{operand.name}" for operand in self.formula.operands)
        return "dx", "dweight", "dbias", "dinitial_states", *operands

    def multiply_adds(self, call: Call) -> int:
        # For the gradients of x and of the weight.
        return 2 * super().multiply_adds(call)


class _Step(_Causal):
    def method(self, call: Call) -> str:
        if call.options.get("enable_pdl") and call["x"].gpu is not None:
            return "run_early"
        return "run_brief" if self.multiply_adds(call) <= _BRIEF_PRODUCTS else "run"


class Update(_Step):
    name = "update"
    options = _CAUSAL_OPTIONS | _KEEP_SKIPPED

    def need(self, call: Call) -> Need:
        return self._need(call, call.float_dtype("conv_state"))


class Serving(_Step):
    name = "serving"
    options = {
        "activation": _ACTIVATION,
        "block_size": _count(0, 0, 2**31),
        "pad_slot_id": _SLOT,
        "null_block_id": _SLOT,
        **dict.fromkeys(("right_aligned", "start_empty", "zero_first", "enable_pdl"), _FLAG),
    } | _KEEP_SKIPPED

    def __init__(self, fuse: str | None = None) -> None:
        super().__init__(fuse)
        # An engine has a new length in every batch. A formula's result may be unlike x, and then
        # its shape is in the plan.
        has_full = any(operand.axes == TOKENS for operand in self.formula.operands)
        self.any_length_with = None if self.formula.channels or has_full else "query_start_loc"

    def need(self, call: Call) -> Need:
        return self._need(call, call.float_dtype("conv_states"))


class _Dense(Operation):
    """The option `geometry` has the user's keywords, or what `encoded` has made of them."""

    options = _DENSE_OPTIONS
    result: ClassVar[str]

    def geometry(self, call: Call) -> Geometry:
        return geometry_of(call["weight"].shape, call.options["geometry"])

    def settled(self, call: Call) -> dict[str, Any]:
        return {**call.options, "geometry": encoded(self.geometry(call))}

    def _need(self, call: Call, weight_dtype: str, bias_dtype: str | None = None) -> Need:
        """The kernel has the device, dtype and layout of the first tensor."""
        (name,), geometry = self.placed, self.geometry(call)
        image, dtype, width = call[name], call.float_dtype(name), geometry.kernel[-1]
        layout = layout_of(image.shape, image.strides) or FIRST
        return Need(
            self.name,
            image.gpu,
            dtype,
            width,
            layout,
            1,
            weight_dtype,
            bias_dtype,
            geometry=geometry,
        )

    def _image(self, call: Call, shape: Sequence[int]) -> Results:
        like = call[self.placed[0]]
        order = (0, *range(2, len(shape)), 1) if layout_of(like.shape, like.strides) == LAST else ()
        return {self.result: NewArray(shape, like.dtype, order)}

    def returns(self, options: Mapping[str, Any]) -> Returned:
        return self.result

    def multiply_adds(self, call: Call) -> int:
        geometry = self.geometry(call)
        outputs = call["dout"].shape if "dout" in call else result_shape(call["x"].shape, geometry)
        return math.prod(outputs) * math.prod(geometry.weight_shape[1:])


class Conv(_Dense):
    name, result = "conv", "out"

    def need(self, call: Call) -> Need:
        result_shape(call["x"].shape, self.geometry(call))
        return self._need(call, call.float_dtype("weight"), call.optional_dtype("bias"))

    def results(self, call: Call) -> Results:
        return self._image(call, result_shape(call["x"].shape, self.geometry(call)))


class ConvBackwardData(_Dense):
    """`shape` is that of x."""

    name, result = "conv-backward-data", "dx"
    placed = ("dout",)
    shaped = ("weight", "dx")

    def need(self, call: Call) -> Need:
        shape = call.options["shape"]
        check_shapes(self.geometry(call), shape, call["dout"].shape)
        if "dx" in call and call["dx"].shape != tuple(shape):
            raise InvalidValueError(f"out has shape {call['dx'].shape}; expected {tuple(shape)}.")
        return self._need(call, call.float_dtype("weight"))

    def results(self, call: Call) -> Results:
        return self._image(call, call.options["shape"])


class ConvBackwardWeight(_Dense):
    """`shape` is that of the weight. With a `bias_dtype`, it gives dbias too."""

    name, result = "conv-backward-weight", "dweight"
    options = _DENSE_OPTIONS | {"weight_dtype": _TEXT, "bias_dtype": _TEXT}
    shaped = ("dout",)

    def geometry(self, call: Call) -> Geometry:
        return geometry_of(call.options["shape"], call.options["geometry"])

    def _weight_dtype(self, call: Call) -> str:
        found: str | None = call.optional_dtype("dweight") or call.options["weight_dtype"]
        return found or call["x"].dtype

    def need(self, call: Call) -> Need:
        check_shapes(self.geometry(call), call["x"].shape, call["dout"].shape)
        bias_dtype = call.optional_dtype("dbias") or call.options["bias_dtype"]
        return self._need(call, self._weight_dtype(call), bias_dtype)

    def results(self, call: Call) -> Results:
        shape, bias_dtype = self.geometry(call).weight_shape, call.options["bias_dtype"]
        found: Results = {"dweight": NewArray(shape, self._weight_dtype(call))}
        return found | ({"dbias": NewArray(shape[:1], bias_dtype)} if bias_dtype else {})


_KINDS = Forward, Backward, Update, Serving, Conv, ConvBackwardData, ConvBackwardWeight


@functools.cache
def operation(name: str, formula: str | None = None) -> Operation:
    return next(kind(formula) for kind in _KINDS if kind.name == name)

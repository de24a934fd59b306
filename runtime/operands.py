"""A formula's operands and results: from the forms that users pass to those of the signature."""

from __future__ import annotations

import functools
import math
import numbers
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..core.errors import InvalidTypeError, InvalidValueError
from ..core.formula import CHANNELS, Formula
from .arrays import Array
from .plans import operation

# A formula says these itself.
_IN_THE_FORMULA = ("activation", "residual")
# Arguments of the kernels that no caller names.
_UNNAMED = ("dx", "dweight", "dbias", "dinitial_states", "dout", "final_dtype", "keep_skipped")
_LARGEST_FLOAT32 = 3.4028235e38


@functools.cache
def keywords_of(op: str) -> set[str]:
    """What a formula's method for `op` takes by keyword, besides the operands."""
    plain = operation(op)
    return {*plain.tensors, *plain.options} - {*_IN_THE_FORMULA, *_UNNAMED}


def by_argument(
    formula: Formula,
    arguments: Mapping[str, Any],
    keywords: Mapping[str, Any],
    options: Collection[str] = (),
) -> dict[str, Any]:
    """A call's `arguments` and further `keywords`, which are `options` or else operands.

    Each operand gets its name in the signature, and all its axes: a number becomes (D,), and a
    step's operand by head gains the axis of tokens. Per-token taps alone get a weight of zeros.
    """
    found, rest, x = dict(arguments), dict(keywords), arguments["x"]
    operands = [(operand, rest.pop(operand.label, None)) for operand in formula.operands]
    for key in rest:
        if key not in options:
            why = "The formula says it" if key in _IN_THE_FORMULA else "It is no operand or option"
            labels = ", ".join(operand.label for operand in formula.operands) or "none"
            raise InvalidTypeError(
                f"{key} is given; expected the operands of {formula.text!r}: {labels}. {why}."
            )
    for operand, value in operands:
        if value is None:
            raise InvalidTypeError(
                f"{operand.label} is missing; expected a tensor, for {formula.text!r}."
            )
        if operand.axes == CHANNELS and getattr(x, "ndim", 0) > 1:
            value = _for_each_channel(operand.label, value, x, arguments["weight"])
        elif "heads" in operand.axes and getattr(x, "ndim", 0) == 2:
            value = value[:, None] if getattr(value, "ndim", 0) == len(operand.axes) - 1 else value
        found[operand.name] = value
    taps: Any = found[formula.taps.name] if formula.taps else None
    if found["weight"] is None and min(getattr(each, "ndim", 0) for each in (x, taps)) > 1:
        found["weight"] = _zeros(x, (x.shape[1], taps.shape[-1]))
    if "out" in rest:
        rest |= spread(formula, "out", rest["out"])
    return found | rest


def _zeros(like: Array, shape: tuple[int, int]) -> Array:
    if hasattr(like, "new_zeros"):
        return like.new_zeros(shape)
    return like.__array_namespace__().zeros(shape, dtype=like.dtype, device=like.device)


def _for_each_channel(label: str, value: Any, x: Array, weight: Array) -> Array:
    """One value as (D,). A number is float32, or float64 beside such tensors."""
    torch, channels = sys.modules.get("torch"), x.shape[1]
    is_torch = torch and isinstance(x, torch.Tensor)
    number_types = (numbers.Real, torch.SymFloat, torch.SymInt) if torch else numbers.Real
    if issubclass(type(value), bool) or not issubclass(type(value), number_types):
        if getattr(value, "ndim", 2) > 1 or math.prod(value.shape) != 1:
            return value
        if torch and isinstance(value, torch.Tensor):
            return value.to(getattr(x, "device", None)).expand(channels)
        return value.reshape(1).repeat(channels)
    is_double = any("float64" in str(getattr(each, "dtype", "")) for each in (x, weight))
    dtype, largest = ("float64", sys.float_info.max) if is_double else ("float32", _LARGEST_FLOAT32)
    if issubclass(type(value), numbers.Real):
        if largest < abs(value) < math.inf:
            raise InvalidValueError(f"{label} is {value}; expected a number that {dtype} holds.")
        value = float(value)
    if is_torch:
        return x.new_ones(channels, dtype=getattr(torch, dtype)) * value
    import numpy as np

    return np.full(channels, value, dtype)


def spread(formula: Formula, name: str, given: Array | Sequence[Array] | None) -> dict[str, Array]:
    """`out` or `dout`, as one argument for each of the formula's results."""
    count = len(formula.results)
    if not formula.is_tuple or given is None:
        return {name: given}
    if not isinstance(given, (tuple, list)) or len(given) != count or any(a is None for a in given):
        found = (
            f"{len(given)} entries" if isinstance(given, (tuple, list)) else type(given).__name__
        )
        raise InvalidTypeError(
            f"{name} is {found}; expected a tuple of {count} tensors, one for each result."
        )
    prefix = name.removesuffix("out")
    return {
        prefix + result.name: array for result, array in zip(formula.results, given, strict=True)
    }

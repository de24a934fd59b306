"""A formula's operands and results: from the forms that users pass to those of the signature."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.errors import InvalidTypeError
from ..core.formula import CHANNELS, RESULT_NAMES, TAPS
from ..core.parser import parse
from .arrays import Array

# A formula says these itself.
_IN_THE_FORMULA = ("activation", "residual")


class Outline(NamedTuple):
    """What a call needs to know of a formula, in values that Dynamo takes for constants."""

    text: str
    # Each operand's label, with its name in the signature.
    names: tuple[tuple[str, str], ...]
    # The names of the operands `name[d]`, and of the per-token taps.
    per_channel: tuple[str, ...]
    taps: tuple[str, ...]
    # The length of the tuple that a call gives, or 0 if it gives one tensor.
    tuple_length: int


def outline_fields(text: str) -> tuple[Any, ...]:
    formula = parse(text)
    return (
        formula.text,
        tuple((operand.label, operand.name) for operand in formula.operands),
        tuple(operand.name for operand in formula.operands if operand.axes == CHANNELS),
        tuple(operand.name for operand in formula.operands if operand.axes == TAPS),
        len(formula.results) if formula.is_tuple else 0,
    )


def by_argument(
    outline: Outline,
    x: Array,
    weight: Array,
    given: Mapping[str, Any],
    options: Collection[str] = (),
) -> dict[str, Any]:
    """`given`, with each operand under its name in the signature, and with all its axes: a
    number becomes (D,), and a step's taps (B, heads, W) gain the axis of tokens."""
    names = dict(outline.names)
    for key in given:
        if key not in names and key not in options:
            why = "The formula says it" if key in _IN_THE_FORMULA else "It is no operand or option"
            raise InvalidTypeError(
                f"{key} is given; expected the operands of {outline.text!r}: "
                f"{', '.join(names) or 'none'}. {why}."
            )
    for label in names:
        if given.get(label) is None:
            raise InvalidTypeError(f"{label} is missing; expected a tensor, for {outline.text!r}.")
    found = {names.get(key, key): value for key, value in given.items()}
    for name in outline.per_channel:
        value = found[name]
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if (is_number or getattr(value, "ndim", None) == 0) and getattr(x, "ndim", 0) > 1:
            found[name] = _for_each_channel(value, x, weight)
    for name in outline.taps:
        if getattr(x, "ndim", None) == 2 and getattr(found[name], "ndim", None) == 3:
            found[name] = found[name][:, None]
    return found


def _for_each_channel(value: Array | float, x: Array, weight: Array) -> Array:
    """A number, or a 0-d array, as (D,). A number is float32, or float64 beside such tensors."""
    is_double = any("float64" in str(getattr(each, "dtype", "")) for each in (x, weight))
    dtype = "float64" if is_double else "float32"
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor) and isinstance(value, (int, float)):
        return x.new_full((x.shape[1],), value, dtype=getattr(torch, dtype))
    if torch and isinstance(value, torch.Tensor):
        return value.to(getattr(x, "device", None)).expand(x.shape[1])
    if isinstance(value, (int, float)):
        import numpy as np

        return np.full(x.shape[1], value, dtype)
    return value.reshape(1).repeat(x.shape[1])


def spread(outline: Outline, name: str, given: Array | Sequence[Array] | None) -> dict[str, Array]:
    """`out` or `dout`, as one argument for each of the formula's results."""
    count = outline.tuple_length
    if not count or given is None:
        return {name: given}
    if not isinstance(given, (tuple, list)) or len(given) != count or any(a is None for a in given):
        found = (
            f"{len(given)} entries" if isinstance(given, (tuple, list)) else type(given).__name__
        )
        raise InvalidTypeError(
            f"{name} is {found}; expected a tuple of {count} tensors, one for each result."
        )
    prefix = name.removesuffix("out")
    return {prefix + result: array for result, array in zip(RESULT_NAMES, given, strict=False)}

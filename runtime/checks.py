"""A call's tensors against its signature, from their facts alone.

A library's launcher refuses the same calls, in the same words. But it needs real memory and a
kernel that has been built, and this runs before one is compiled and while PyTorch traces.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..core.errors import InvalidTypeError, InvalidValueError
from ..core.formula import POSITIONS, Formula, Operand
from ..core.signatures import FLAGS, INDEX, Argument
from ..core.spec import dtypes_of
from .arrays import Facts
from .requests import Call

_INTEGERS = ("int32", "int64")
_STATES = ("initial_states", "return_final_states", "final_states_out", "dfinal_states")


def check_tensors(arguments: Sequence[Argument], tensors: Mapping[str, Facts]) -> None:
    """`tensors` has those that are given, by the names of `arguments`."""
    given = [argument for argument in arguments if argument.name in tensors]
    # Each named size, with the argument that had it first.
    sizes: dict[str, tuple[int, Argument]] = {}
    for argument in given:
        facts = tensors[argument.name]
        _check_rank(argument, facts)
        _check_dtype(argument, facts)
        check_device(argument, facts.device, tensors[given[0].name].device)
        for axis in reversed(range(len(argument.axes))):
            size = facts.shape[axis] if axis < len(facts.shape) else 1
            expected, reason = argument.axes[axis], ""
            if isinstance(expected, str):
                expected, origin = sizes.setdefault(expected, (size, argument))
                reason = f", to match {origin.shown_as}"
            if size != expected:
                raise InvalidValueError(
                    f"{argument.shown_as} has shape {facts.shape}; expected size {expected} on "
                    f"axis {axis}{reason}.{_advice(argument, tensors)}"
                )


def operand_dtype(call: Call, operand: Operand) -> str:
    allowed = dtypes_of(operand, call["x"].dtype, call["weight"].dtype)
    dtype = call[operand.name].dtype
    if dtype not in allowed:
        advice = f" For a mask, pass {operand.label}.bool()." if operand.axes == POSITIONS else ""
        raise InvalidTypeError(
            f"{operand.label} has dtype {dtype}; expected {' or '.join(allowed)}.{advice}"
        )
    return dtype


def check_formula(formula: Formula, call: Call) -> None:
    """What the formula's parts, groups, taps and lookahead ask of a call."""
    channels = call["x"].shape[1]
    if formula.channels and channels != formula.channels:
        raise InvalidValueError(
            f"x has {channels} channels; expected {formula.channels}, the sum of the split's sizes."
        )
    if channels % formula.channel_multiple:
        raise InvalidValueError(
            f"x has {channels} channels; expected a multiple of {formula.channel_multiple}, for "
            "the formula's groups."
        )
    for operand in formula.with_heads:
        shape = call[operand.name].shape
        if len(shape) == len(operand.axes) and (not (heads := shape[2]) or channels % heads):
            raise InvalidValueError(
                f"{operand.label} has {heads} heads; expected a divisor of the {channels} "
                "channels of x."
            )
    for name in _STATES if formula.ahead else ():
        if name in call or call.options.get(name):
            raise InvalidValueError(
                f"{name} is given; expected no states, since the formula looks ahead."
            )


def check_device(argument: Argument, device: str, device_of_first: str) -> None:
    """Where the first tensor is on meta, nothing is computed, and the others may be anywhere."""
    if device_of_first == "meta":
        return
    if device.partition(":")[0] not in ("cpu", "cuda"):
        raise InvalidValueError(f"{argument.shown_as} is on {device}; expected cpu or cuda.")
    if device != device_of_first:
        raise InvalidValueError(f"{argument.shown_as} is on {device}; expected {device_of_first}.")


def _check_rank(argument: Argument, facts: Facts) -> None:
    rank = len(argument.axes)
    if len(facts.shape) == rank or (argument.may_drop_axis and len(facts.shape) == rank - 1):
        return
    expected = "dimensions, or one fewer" if argument.may_drop_axis else "dimension(s)"
    raise InvalidValueError(
        f"{argument.shown_as} has shape {facts.shape}; expected {rank} {expected}."
    )


def _check_dtype(argument: Argument, facts: Facts) -> None:
    kinds = {INDEX: _INTEGERS, FLAGS: ("bool", *_INTEGERS)}
    *others, last = allowed = kinds.get(argument.kind, (argument.kind,))
    if facts.dtype not in allowed:
        expected = f"{', '.join(others)} or {last}" if others else last
        raise InvalidTypeError(f"{argument.shown_as} has dtype {facts.dtype}; expected {expected}.")


def _advice(argument: Argument, tensors: Mapping[str, Facts]) -> str:
    """For the usual slip: a model's activations are (batch, length, channels)."""
    if argument.name != "weight" or argument.axes[0] != "D":
        return ""
    x, weight = tensors["x"].shape, tensors["weight"].shape
    if len(x) == 3 and x[2] == weight[0]:
        return f" If x {x} is (batch, length, channels), pass x.mT."
    return ""

"""Conditions on sizes and offsets that several operations share. The host function tests them."""

from __future__ import annotations

from ..core.errors import InvalidValueError
from ..tracing.program import Program
from ..tracing.tensors import Tensor
from ..tracing.values import Value, maximum

_STATES = ("initial_states", "final_states_out", "dfinal_states", "dinitial_states")


def check_tables_have_rows(program: Program, count: Value, one_for_each: str) -> None:
    """Each given tensor whose first axis is N has `count` rows."""
    for name, argument in program.fields.arguments.items():
        if argument.axes[:1] == ("N",):
            program.require(
                ~Tensor(program, name).given | program.field("N").eq(count),
                InvalidValueError,
                f"{name} has {{}} rows; expected {{}}, one for each {one_for_each}.",
                *(program.field("N"), count),
            )


def check_call_fits_formula(program: Program) -> None:
    """What a fused kernel's formula asks of a call. The kernel has a plain one's arguments too."""
    formula, arguments, field = program.spec.formula, program.fields.arguments, program.field
    if not program.spec.fuse:
        return
    has_plain_option = field("silu").ne(0)
    if "residual" in arguments:
        has_plain_option |= Tensor(program, "residual").given
    message = "silu or residual is given; expected neither, since the kernel has a formula."
    program.require(~has_plain_option, InvalidValueError, message)
    if formula.channels:
        message = f"x has {{}} channels; expected {formula.channels}, the sum of the split's sizes."
        program.require(field("D").eq(formula.channels), InvalidValueError, message, field("D"))
    if (multiple := formula.channel_multiple) > 1:
        message = (
            f"x has {{}} channels; expected a multiple of {multiple}, for the formula's groups."
        )
        program.require((field("D") % multiple).eq(0), InvalidValueError, message, field("D"))
    if formula.with_heads:
        divides = (field("heads") > 0) & (field("D") % maximum(field("heads"), 1)).eq(0)
        message = "An operand has {} heads; expected a divisor of the {} channels of x."
        program.require(divides, InvalidValueError, message, field("heads"), field("D"))
    for name in _STATES if formula.ahead else ():
        if name in arguments:
            message = f"{name} is given; expected no states, since the formula looks ahead."
            program.require(~Tensor(program, name).given, InvalidValueError, message)


def check_offsets(program: Program, offsets: Tensor) -> None:
    """What can be checked without reading `offsets`, which may be on a GPU."""
    name, batch = offsets.name, program.field("B")
    program.require(
        ~offsets.given | batch.eq(1),
        InvalidValueError,
        f"x has a batch of {{}}; expected 1 with {name}, which packs the sequences along L.",
        batch,
    )
    program.require(
        ~offsets.given | (offsets.size(0) > 0),
        InvalidValueError,
        f"{name} is empty; expected one more entry than there are sequences.",
    )


def check_offset(program: Program, offsets: Tensor, i: Value) -> None:
    offset, length = offsets.index(i), program.field("L")
    floor = offsets.index_or(0, i - 1, unless=i.eq(0))
    program.require(
        (offset >= floor) & (offset <= length),
        InvalidValueError,
        f"{offsets.name}[{{}}] is {{}}; expected {{}} to {{}}: offsets may neither decrease nor "
        "pass the last token.",
        *(i, offset, floor, length),
    )

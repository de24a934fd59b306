"""Conditions on sizes and offsets that several operations share. The host function tests them."""

from __future__ import annotations

from ..core.errors import InvalidValueError
from ..tracing.program import Program
from ..tracing.statements import Variable, loop
from ..tracing.tensors import Tensor
from ..tracing.values import Value


def check_rows(program: Program, count: Value, each: str) -> None:
    for name, argument in program.fields.arguments.items():
        if argument.axes[:1] == ("N",):
            program.require(
                ~Tensor(program, name).given | program.field("N").eq(count),
                InvalidValueError,
                f"{name} has {{}} rows; expected {{}}, one for each {each}.",
                *(program.field("N"), count),
            )


def check_unfused_options(program: Program) -> None:
    """A fused kernel has the arguments of a plain one, and its formula says these two."""
    if program.spec.fuse:
        given = program.field("silu").ne(0)
        if "residual" in program.fields.arguments:
            given |= Tensor(program, "residual").given
        message = "silu or residual is given; expected neither, since the kernel has a formula."
        program.require(~given, InvalidValueError, message)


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


def check_offset_values(program: Program, offsets: Tensor) -> None:
    name, length = offsets.name, program.field("L")
    previous = Variable(0)
    for i in loop(offsets.size(0)):
        offset, floor = offsets.index(i), previous.get()
        program.require(
            (offset >= floor) & (offset <= length),
            InvalidValueError,
            f"{name}[{{}}] is {{}}; expected {{}} to {{}}: offsets may neither decrease nor pass "
            "the last token.",
            *(i, offset, floor, length),
        )
        previous.set(offset)

"""The C tables that tell the launcher about one library."""

from __future__ import annotations

import string

import tvm_ffi

from ..core.c_interface import CONTEXT, symbol
from ..core.signatures import FLAGS, INDEX, NUMBER, Argument, Fields, workspace_position
from ..core.targets import Target
from ..tracing.program import Program


def braces(*items: object) -> str:
    return "{" + ", ".join(str(int(i) if isinstance(i, bool) else i) for i in items or [0]) + "}"


def _string(text: str) -> str:
    """A C string, in which a user's text stays text."""
    plain = (string.ascii_letters + string.digits + "_ ").encode()
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode()) + '"'


def _argument(argument: Argument, fields: Fields) -> str:
    names, exact = list(fields.arguments), argument.kind not in (INDEX, FLAGS, NUMBER)
    dtype = tvm_ffi.dtype(argument.kind if exact else "int64")
    return braces(
        _string(argument.shown_as),
        "EXACT" if exact else argument.kind.upper(),
        dtype.type_code,
        dtype.bits,
        len(argument.axes),
        braces(*(~fields[axis] if isinstance(axis, str) else axis for axis in argument.axes)),
        fields[argument.name],
        argument.optional,
        argument.written,
        argument.may_drop_axis,
        argument.may_slide,
        sum(1 << names.index(name) for name in argument.may_be),
        names.index(argument.spared_by) if argument.spared_by else -1,
    )


def header(program: Program, target: Target, declarations: list[str]) -> str:
    """`declarations` are the back end's own."""
    fields = program.fields
    arguments = ",\n".join(_argument(argument, fields) for argument in fields.arguments.values())
    lines = [
        f"enum {{ ARGUMENT_COUNT = {len(fields.arguments)}, FIELD_COUNT = {len(fields.names)},",
        f"  WORKSPACE_AT = {workspace_position(program.spec)},",
        f"  FIRST_SIZE = {fields[fields.sizes[0]]}, SIZE_COUNT = {len(fields.sizes)} }};",
        f"static const Argument ARGUMENTS[] = {{\n{arguments}}};",
        f'#define BACK_END "{target.backend.name}.h"',
        f"#define C_ENTRY {symbol(program.spec, target.backend)}",
        CONTEXT,
        *declarations,
    ]
    return "\n".join(lines) + "\n"

"""The C tables that tell the launcher about one library."""

from __future__ import annotations

from ..core.signatures import FLAGS, INDEX, NUMBER, Argument, Fields
from ..core.spec import DTYPES
from ..core.targets import Target
from ..tracing.program import Program


def braces(*items: object) -> str:
    return "{" + ", ".join(str(int(i) if isinstance(i, bool) else i) for i in items or [0]) + "}"


def _argument(argument: Argument, fields: Fields) -> str:
    names, floats = list(fields.arguments), DTYPES.get(argument.kind)
    return braces(
        f'"{argument.name}"',
        argument.kind.upper() if argument.kind in (INDEX, FLAGS, NUMBER) else "FLOATS",
        floats.dlpack_code if floats else 0,
        8 * floats.itemsize if floats else 0,
        len(argument.axes),
        braces(*(~fields[axis] if isinstance(axis, str) else axis for axis in argument.axes)),
        fields[argument.name],
        argument.optional,
        argument.written,
        argument.may_drop_axis,
        sum(1 << names.index(name) for name in argument.may_be),
        names.index(argument.spared_by) if argument.spared_by else -1,
    )


def header(program: Program, target: Target, declarations: list[str]) -> str:
    """`declarations` are the back end's own."""
    fields = program.fields
    arguments = ",\n".join(_argument(argument, fields) for argument in fields.arguments.values())
    lines = [
        f"enum {{ ARGUMENT_COUNT = {len(fields.arguments)}, FIELD_COUNT = {fields.count},",
        f"  FIRST_SIZE = {fields[fields.sizes[0]]}, SIZE_COUNT = {len(fields.sizes)} }};",
        f"static const Argument ARGUMENTS[] = {{\n{arguments}}};",
        f'#define BACK_END "{target.backend.name}.h"',
        *declarations,
    ]
    return "\n".join(lines) + "\n"

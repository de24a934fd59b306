"""One loaded shared library. Its native launcher checks every argument before it writes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tvm_ffi

from ..artifacts.manifest import Artifact, Entry
from ..core import errors, targets
from ..core.signatures import NUMBER, signature
from ..core.spec import Spec
from .arrays import library

for _name, _kind in errors.BY_NAME.items():
    tvm_ffi.register_error(f"convsmith.{_name}", _kind)


def open_library(path: Path) -> Any:
    """The entry point. The caller has checked the file, and that this machine can run it."""
    try:
        return tvm_ffi.load_module(path)["run"]
    except (RuntimeError, AttributeError, ValueError) as error:
        raise errors.MachineError(
            f"{path} cannot be loaded. CPU kernels need libgomp.so.1, and all need a C library at "
            f"least as new as the one they were built with. {str(error).splitlines()[-1]}"
        ) from None


class Kernel:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        targets.require_cpu(artifact.target)
        self.spec: Spec = entry.spec
        self.target = artifact.target
        self.arguments = signature(entry.spec)
        self.run = open_library(artifact.path(entry))

    def __call__(self, **named: Any) -> None:
        """Arguments have the names of the signature; those left out are absent, or 0."""
        values, written = [], []
        for argument in self.arguments:
            value = named.get(argument.name)
            if value is not None and argument.kind != NUMBER:
                arrays = library(argument.name, value)
                writes = argument.written and named.get(argument.spared_by or "") is None
                if writes:
                    written.append((arrays, value))
                value = arrays.export(argument.name, value, writes)
            values.append(value)
        if needed := self.run(*values):
            first = named[self.arguments[0].name]
            self.run(*values, library("x", first).empty(first, [needed], "uint8"))
        for arrays, value in written:
            arrays.wrote(value)

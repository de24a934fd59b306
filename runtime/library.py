"""One loaded shared library. Its native launcher checks every argument before it writes."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import tvm_ffi

from ..artifacts.manifest import Artifact, Entry
from ..core import errors, targets
from ..core.signatures import signature, workspace_position
from ..core.spec import Spec

for _name, _kind in errors.BY_NAME.items():
    tvm_ffi.register_error(f"convsmith.{_name}", _kind)


# A file's name holds its checksum, and one library can serve several kinds of call.
@functools.cache
def _module(path: Path) -> Any:
    return tvm_ffi.load_module(path)


def open_library(path: Path) -> Any:
    """The entry point. The caller has checked the file, and that this machine can run it."""
    try:
        return _module(path).get_function("run")
    except (RuntimeError, AttributeError, ValueError) as error:
        raise errors.MachineError(
            f"{path} cannot be loaded. CPU kernels need libgomp.so.1, and all need a C library at "
            f"least as new as the one they were built with. {str(error).splitlines()[-1]}"
        ) from None


class Kernel:
    def __init__(self, artifact: Artifact, entry: Entry) -> None:
        targets.require_cpu(artifact.target)
        self.spec: Spec = entry.spec
        self.arguments = signature(entry.spec)
        self.workspace_at = workspace_position(entry.spec)
        self.path = artifact.path(entry)
        self.run = open_library(self.path)
        # For a call so short that giving up the GIL would be a tenth of it.
        brief = open_library(self.path)
        brief.release_gil = False
        self.run_brief = brief

    def run_newer(self, *values: Any) -> Any:
        """`run`, with arguments that a library from an earlier release does not have."""
        try:
            return self.run(*values)
        except errors.InvalidTypeError as error:
            if not str(error).startswith("The kernel got"):
                raise
            newer = zip(
                self.arguments[self.workspace_at :], values[self.workspace_at + 1 :], strict=False
            )
            names = ", ".join(argument.name for argument, value in newer if value is not None)
            raise errors.MissingKernelError(
                f"{self.path} is from an earlier convsmith, and does not take {names}. "
                "Build it again."
            ) from None

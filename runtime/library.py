"""One loaded shared library. Its native launcher checks every argument before it writes."""

from __future__ import annotations

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tvm_ffi

from ..artifacts.manifest import Artifact, Entry
from ..core import errors, targets
from ..core.backends import Backend
from ..core.c_interface import symbol
from ..core.signatures import signature, workspace_position
from ..core.spec import Spec

for _name, _kind in errors.BY_NAME.items():
    tvm_ffi.register_error(f"convsmith.{_name}", _kind)


# A file's name holds its checksum, and one library can serve several kinds of call.
@functools.cache
def _module(path: Path) -> Any:
    return tvm_ffi.load_module(path)


def open_library(path: Path, early: bool = False) -> Any:
    """The entry point. The caller has checked the file, and that this machine can run it.

    With `early`, it uses programmatic dependent launch if the library has that.
    """
    try:
        module = _module(path)
        is_early = early and module.implements_function("run_early")
        return module.get_function("run_early" if is_early else "run")
    except (RuntimeError, AttributeError, ValueError) as error:
        raise errors.MachineError(
            f"{path} cannot be loaded. CPU kernels need libgomp.so.1, and all need a C library at "
            f"least as new as the one they were built with. {str(error).splitlines()[-1]}"
        ) from None


@functools.cache
def takes_later_arguments(path: Path, spec: Spec, backend: Backend) -> bool:
    """The first release's libraries do not. They are known by having no plain C function."""
    function, _, _ = symbol(spec, backend).rpartition("_")
    return function.encode() in path.read_bytes()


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
        self.run_early = open_library(self.path, early=True)
        self._takes_later = takes_later_arguments(self.path, self.spec, artifact.target.backend)

    def require_arguments(self, names: Collection[str]) -> None:
        """Refuse the tensors `names` if this library is too old to have them all."""
        later = [each.name for each in self.arguments if each.later and each.name in names]
        if later and not self._takes_later:
            raise errors.MissingKernelError(
                f"{self.path} is from an earlier convsmith, and does not take {', '.join(later)}. "
                "Build it again."
            )

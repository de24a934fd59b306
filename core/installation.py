"""This installation: where it keeps its files, what it lacks, and what to tell who needs that."""

from __future__ import annotations

import errno
import functools
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from .errors import Error, FileError, MachineError, MissingPackageError

_NO_COMPILER = (
    "This needs convsmith's compiler, which convsmith-slim leaves out. Run `pip install .` in "
    "another environment. Then run the command there, or, to build kernels from here, set "
    "CONVSMITH_COMPILER to that environment's convsmith executable."
)
_REMEDIES = {
    "tvm": _NO_COMPILER,
    "torch": "This needs PyTorch: pip install torch.",
    "transformers": "--model needs transformers to read this family: pip install transformers.",
    "xgboost": "MetaSchedule's cost model needs XGBoost: pip install '.[peers]'.",
    "matplotlib": "--plot needs Matplotlib: pip install matplotlib.",
}


def require_linux() -> None:
    if sys.platform != "linux":
        name = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise MachineError(f"This machine runs {name}; convsmith supports only Linux.")


def cache_folder() -> Path:
    import platformdirs

    chosen = os.environ.get("CONVSMITH_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("convsmith")).absolute()


@functools.cache
def has_compiler() -> bool:
    # An engine may bring another project's `tvm` module, so importing that would prove nothing.
    from importlib import metadata

    return any(metadata.distributions(name="apache-tvm"))


def require_compiler() -> None:
    if not has_compiler():
        raise MachineError(_NO_COMPILER)


def explained(error: Exception) -> Error | None:
    """The error to show a user, unless this one is a fault in convsmith."""
    if isinstance(error, ModuleNotFoundError):
        remedy = _REMEDIES.get(str(error.name).partition(".")[0])
        return MachineError(remedy or f"This needs a package that is missing: {error}.")
    if isinstance(error, MemoryError):
        return MachineError(f"This machine has too little memory. {error}".strip())
    if isinstance(error, OSError):
        kind = MachineError if error.errno == errno.ENOMEM else FileError
        return kind(f"A file or memory could not be read or written: {error}")
    return error if isinstance(error, Error) else None


def import_lazily(module: str) -> ModuleType:
    """For a module's `__getattr__`, which `hasattr` calls too."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingPackageError(str(explained(error))) from None

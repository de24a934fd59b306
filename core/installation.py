"""What a slim installation lacks, and what to tell the user who needs it."""

from __future__ import annotations

import functools
import importlib.metadata

from .errors import MachineError

_NO_COMPILER = (
    "This needs convsmith's compiler, which convsmith-slim leaves out. Run `pip install .` in "
    "another environment. Then run the command there, or, to build kernels from here, set "
    "CONVSMITH_COMPILER to that environment's convsmith executable."
)
_REMEDIES = {
    "tvm": _NO_COMPILER,
    "torch": "This needs PyTorch: pip install torch.",
    "matplotlib": "--plot needs Matplotlib: pip install matplotlib.",
}


@functools.cache
def has_compiler() -> bool:
    # An engine may bring another project's `tvm` module, so importing that would prove nothing.
    return any(importlib.metadata.distributions(name="apache-tvm"))


def require_compiler() -> None:
    if not has_compiler():
        raise MachineError(_NO_COMPILER)


def explained(error: ModuleNotFoundError) -> MachineError:
    package = str(error.name).partition(".")[0]
    return MachineError(_REMEDIES.get(package, f"This needs a package that is missing: {error}."))

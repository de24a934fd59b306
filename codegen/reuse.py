"""Compiled libraries, kept by their generated code in the folder that CONVSMITH_CODE_CACHE names.

The user's cache is keyed by the generator's source, so any edit empties it. The tests add this
one behind it: tracing a kernel takes a tenth of a second, and only changed code is compiled.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import tvm_ffi

from ..core.documents import writing

_TOOLS = ("apache-tvm", "nvidia-cuda")


@functools.cache
def _toolchain() -> str:
    """All that stands between traced code and a library."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.glob("native/*")])
    sources += [here.parent / "core" / name for name in ("nvrtc.py", "toolchain.py")]
    packages = (f"{p.name} {p.version}" for p in importlib.metadata.distributions())
    tools = sorted({package for package in packages if package.startswith(_TOOLS)})
    return repr([tools, *(path.read_text() for path in sources)])


def compile_once(
    functions: list[object], facts: object, folder: Path, compile_: Callable[[], None]
) -> None:
    """Have `compile_` write kernel.* into `folder`, or copy what it wrote for the same code.

    The repr of `facts` holds whatever shapes the library besides the TensorIR `functions`. It
    names the kernel and its knobs too, so their 64-bit hash need only tell its edits apart.
    """
    if not (cache := os.environ.get("CONVSMITH_CODE_CACHE")):
        compile_()
        return
    code = f"{tvm_ffi.structural_hash(functions)}{facts!r}{_toolchain()}"
    entry = Path(cache) / hashlib.sha256(code.encode()).hexdigest()
    with writing(entry), filelock.FileLock(entry.with_suffix(".lock")):
        if entry.exists():
            shutil.copytree(entry, folder, dirs_exist_ok=True)
        else:
            compile_()
            staging = entry.with_suffix(".staging")
            shutil.copytree(folder, staging, dirs_exist_ok=True)
            staging.rename(entry)

"""Running a library's PTX on the host, through the library's own launcher.

A stand-in driver, which interprets PTX, takes the place of libcuda.so.1. This proves indices and
arithmetic; it says nothing of speed, or of the cubin that NVIDIA's assembler made from that PTX.
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import tempfile
from pathlib import Path

import filelock

from ..artifacts.manifest import digest
from ..core.documents import writing
from ..core.errors import FileError, MachineError
from ..core.installation import cache_folder
from ..core.machine import cpu_flags
from ..core.toolchain import compiler, run_compiler

_SOURCES = Path(__file__).parent / "native"
_DRIVER = "libcuda.so.1"
_FLAGS = (
    *("-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-shared", "-fPIC", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    *("-fno-semantic-interposition", "-fvisibility-inlines-hidden", f"-Wl,-soname,{_DRIVER}"),
)


def _built_in(root: Path) -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    key = digest(sources + repr([_FLAGS, sorted(cpu_flags())]).encode())[:16]
    path = root / "emulator" / key / _DRIVER
    if path.exists():
        return path
    with writing(path), filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command = [*compiler(platform.machine(), "CXX", "g++"), *_FLAGS]
            run_compiler([*command, str(_SOURCES / "driver.cpp"), "-o", "partial"], path.parent)
            path.with_name("partial").rename(path)
    return path


def environment() -> dict[str, str]:
    """Variables under which a new process finds the stand-in as its NVIDIA driver."""
    folders = str(_built_in(cache_folder()).parent), os.environ.get("LD_LIBRARY_PATH")
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        ctypes.CDLL(str(_built_in(cache_folder())))
    except FileError:
        with tempfile.TemporaryDirectory() as folder:
            ctypes.CDLL(str(_built_in(Path(folder))))
    # The first library to be loaded under a name keeps it.
    driver = ctypes.CDLL(_DRIVER)
    if not hasattr(driver, "emulator_sm"):
        raise MachineError("The emulator needs a process that has not loaded NVIDIA's driver.")
    return driver


def activate(**settings: int) -> ctypes.CDLL:
    """Have this process's GPU libraries run on the stand-in driver, which is returned.

    `settings` are the driver's `emulator_` variables, such as `sm=90`.
    """
    for name, value in settings.items():
        ctypes.c_int.in_dll(_driver(), f"emulator_{name}").value = value
    return _driver()

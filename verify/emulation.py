"""Running an artifact's CUDA source on the host, through the artifact's own launcher.

A stand-in driver takes the place of libcuda.so.1. This proves indices and arithmetic; it says
nothing of speed, of the cubin, or of the hardware's approximate exponential.
"""

from __future__ import annotations

import ctypes
import platform
import re
from pathlib import Path

from ..codegen.toolchain import compiler, cuda_root, run_compiler
from ..core.errors import MachineError

_SOURCES = Path(__file__).parent / "emulator"
_DRIVER = "libcuda.so.1"
_KERNEL = re.compile(r"__launch_bounds__\((\d+), 1\) (\w+)\(([^)]*)\) \{(.*?)\n\}", re.DOTALL)


def _compile(folder: Path, *arguments: str) -> None:
    command = compiler(platform.machine(), "CXX", "g++")
    run_compiler([*command, "-std=c++17", "-shared", "-fPIC", "-w", *arguments], folder)


def compile_for_host(source: Path, folder: Path) -> Path:
    """Build `source` and the stand-in driver in `folder`."""
    if not (folder / _DRIVER).exists():
        _compile(
            folder, str(_SOURCES / "driver.cpp"), f"-Wl,-soname,{_DRIVER}", "-ldl", "-o", _DRIVER
        )
    # C++ wants an alignment before a storage class.
    text = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 __shared__", source.read_text())
    for threads, name, parameters, body in _KERNEL.findall(text):
        text += f"\nEMULATE({name}, {threads}, {int('__syncthreads' in body)})"
        text += f'\nextern "C" {{ int parameters_{name} = {parameters.count(",") + 1}; }}'
    (folder / f"{source.stem}.cpp").write_text(text)
    include = cuda_root() / "include"
    _compile(
        folder,
        *("-O0", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-gnu-unique", "-Wl,-Bsymbolic"),
        *("-fsanitize=alignment,bounds,integer-divide-by-zero", "-fno-sanitize-recover=all"),
        *(f"-I{_SOURCES}", f"-I{include}", f"-I{include / 'cccl'}", "-include", "device.h"),
        *(f"{source.stem}.cpp", "-o", f"{source.stem}.emulated.so"),
    )
    return folder / f"{source.stem}.emulated.so"


def activate(emulated: Path) -> ctypes.CDLL:
    """Have the next library that starts find its kernels in `emulated`. Returns the driver."""
    ctypes.CDLL(str(emulated.with_name(_DRIVER)))
    driver = ctypes.CDLL(_DRIVER)
    if not hasattr(driver, "emulator_use") or driver.emulator_use(bytes(emulated)):
        raise MachineError("The emulator needs a process that has not loaded NVIDIA's driver.")
    return driver

"""The C compiler, and NVIDIA's run-time compiler from its pip packages."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import FileError, MachineError

CUDA_RELEASE = "13.0"
_CUDA_PACKAGES = ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-cccl")


def compiler(machine: str, variable: str = "CC", default: str = "gcc") -> list[str]:
    """The command that compiles for `machine`. A variable overrides this machine's own."""
    if machine == platform.machine():
        command = shlex.split(os.environ.get(variable) or default)
        remedy = f"Install {default}, or name another in {variable}."
    else:
        command = [f"{machine}-linux-gnu-{default}"]
        remedy = f"On Debian, install {default}-{machine.replace('_', '-')}-linux-gnu."
    if not shutil.which(command[0]):
        raise MachineError(f"No C compiler was found: {command[0]!r} is not on PATH. {remedy}")
    return command


def run_compiler(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        output = done.stderr.strip()[-2000:]
        kind = (
            FileError if "No space left" in output or "File size limit" in output else MachineError
        )
        raise kind(f"The compiler {command[0]!r} failed with status {done.returncode}. {output}")


def cuda_root() -> Path:
    try:
        found = [importlib.metadata.distribution(name) for name in _CUDA_PACKAGES]
    except importlib.metadata.PackageNotFoundError as error:
        raise MachineError(
            f"Building for a GPU needs the package {error.name}. Install convsmith with its cuda "
            "extra: pip install '.[cuda]'."
        ) from None
    return Path(str(found[0].locate_file("nvidia/cu13")))


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    # NVRTC opens its builtins by name alone, which finds them only if they are loaded already.
    folder = cuda_root() / "lib"
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(folder / "libnvrtc.so.13"))


@dataclass(frozen=True)
class DeviceCode:
    cubin: bytes
    ptx: bytes
    # What ptxas -v says of registers and spills.
    log: bytes


def compile_cuda(source: str, sm: int) -> DeviceCode:
    nvrtc, program, include = _nvrtc(), ctypes.c_void_p(), cuda_root() / "include"

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data.raw

    # No fast-math: it flushes subnormals, and states must be copied bit for bit.
    options = [f"-arch=sm_{sm}", "-std=c++17", "-default-device", "-w", "--ptxas-options=-v"]
    options += ["--fmad=false", "--no-cache", f"-I{include}", f"-I{include / 'cccl'}"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if nvrtc.nvrtcCompileProgram(program, len(options), encoded):
            raise MachineError(f"NVRTC failed for sm_{sm}: {fetch('ProgramLog').decode()[:2000]}")
        return DeviceCode(
            fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), fetch("ProgramLog").rstrip(b"\0")
        )
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

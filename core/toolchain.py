"""The C compiler, and NVIDIA's run-time compiler from its pip packages."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import nvrtc
from .errors import FileError, MachineError

CUDA_RELEASE = found.release if (found := nvrtc.find()) else ""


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


@functools.cache
def _nvrtc(found: nvrtc.Nvrtc) -> ctypes.CDLL:
    # NVRTC opens its builtins by name alone, which finds them only if they are loaded already.
    ctypes.CDLL(str(next(found.libraries.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(found.libraries / f"libnvrtc.so.{found.major}"))


@dataclass(frozen=True)
class DeviceCode:
    cubin: bytes
    ptx: bytes
    # What ptxas -v says of registers and spills.
    log: bytes


def compile_cuda(source: str, sm: int, *extra: str) -> DeviceCode:
    """`extra` are further options for NVRTC."""
    found = nvrtc.require()
    library, program = _nvrtc(found), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, data)
        return data.raw

    # No fast-math: it flushes subnormals, and states must be copied bit for bit.
    options = [f"-arch=sm_{sm}", "-std=c++17", "-default-device", "-w", "--ptxas-options=-v"]
    options += ["--fmad=false", *extra, *(f"-I{folder}" for folder in found.includes)]
    # pip may pair NVRTC with headers of another minor version, which serve as well.
    options += ["-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK"]
    if tuple(map(int, found.release.split("."))) >= (12, 9):
        # It has a cache of its own, which convsmith's makes needless.
        options += ["--no-cache"]
        # The assembler uses every core. NVRTC's own --split-compile would change the code.
        options += ["--ptxas-options=--split-compile=0"]
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if library.nvrtcCompileProgram(program, len(options), encoded):
            log = fetch("ProgramLog").decode()[:2000]
            raise MachineError(f"NVRTC {found.release} failed for sm_{sm}: {log}")
        return DeviceCode(
            fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), fetch("ProgramLog").rstrip(b"\0")
        )
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))

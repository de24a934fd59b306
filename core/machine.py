"""What this machine has: its CPU, its NVIDIA driver and its GPUs."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from pathlib import Path

from .errors import MachineError


@functools.cache
def _cpuinfo() -> dict[str, str]:
    if platform.system() != "Linux":
        raise MachineError(f"This system is {platform.system()}; convsmith runs on Linux.")
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_name() -> str:
    info = _cpuinfo()
    if "model name" in info and "cpu family" in info:
        return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"
    return f"{platform.machine()} {info.get('CPU part', '')}".strip()


def cpu_flags() -> set[str]:
    info = _cpuinfo()
    return set(info.get("flags", info.get("Features", "")).split())


@functools.cache
def cuda_driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise MachineError(
            "No NVIDIA driver was found (libcuda.so.1). Without a GPU, name one to build for, as "
            "in --target h100, and check the result with `convsmith compare DIR --emulate`."
        ) from None
    if status := driver.cuInit(0):
        raise MachineError(f"The NVIDIA driver found no usable GPU (cuInit gave {status}).")
    return driver


def driver_major() -> int | None:
    """The newest CUDA that the NVIDIA driver runs, if there is one. This does not start it."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def gpu_sm(index: int) -> int:
    """The compute capability of a GPU, as 10 * major + minor."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    for value, attribute in ((major, 75), (minor, 76)):
        if cuda_driver().cuDeviceGetAttribute(ctypes.byref(value), attribute, index):
            raise MachineError(f"The NVIDIA driver has no GPU {index}.")
    return 10 * major.value + minor.value


def gpu_name(index: int) -> str:
    name = ctypes.create_string_buffer(256)
    cuda_driver().cuDeviceGetName(name, len(name), index)
    return name.value.decode()


def busy_seconds() -> float:
    """How long the cores that this process may use have worked since the machine started."""
    mine = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in mine:
            user, nice, system = map(int, counts[:3])
            ticks += user + nice + system
    return ticks / os.sysconf("SC_CLK_TCK")

"""Which hardware: the targets, and what this machine can run."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from dataclasses import dataclass

from .backends import CPU, CUDA, Backend
from .errors import InvalidValueError, MachineError
from .machine import cpu_flags, cpu_name, gpu_sm


@dataclass(frozen=True)
class Target:
    """`requires` holds CPU flags as /proc/cpuinfo spells them; `sm` is 0 for a CPU."""

    name: str
    machine: str
    vector_bytes: int = 16
    requires: tuple[str, ...] = ()
    sm: int = 0

    @property
    def backend(self) -> Backend:
        return CUDA if self.sm else CPU


_V2 = ("cx16", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# Best first, within each architecture.
CPUS = (
    Target("x86-64-v4", "x86_64", 64, _V4),
    Target("x86-64-v3", "x86_64", 32, _V3),
    Target("x86-64-v2", "x86_64", 16, _V2),
    Target("aarch64", "aarch64", 16, ("asimd",)),
)
SMS = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
GPUS = {
    "t4": 75,
    "a100": 80,
    "a10": 86,
    "rtx3090": 86,
    "l4": 89,
    "l40s": 89,
    "rtx4090": 89,
    "h100": 90,
    "h200": 90,
    "b200": 100,
    "b300": 103,
    "rtx5090": 120,
}


def cuda_target(sm: int) -> Target:
    return Target(f"sm_{sm}", platform.machine(), sm=sm)


def resolve(name: str) -> Target:
    """The target that a user's `--target` names."""

    def squash(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    key = squash(name)
    if key == "cpu":
        return host_cpu()
    if key in ("cuda", "gpu"):
        return host_gpu(0)
    known = {squash(target.name): target for target in CPUS}
    known["arm64"] = known["aarch64"]
    known |= {f"sm{sm}": cuda_target(sm) for sm in SMS}
    known |= {gpu: cuda_target(sm) for gpu, sm in GPUS.items()}
    if key not in known:
        names = ["cpu", *(t.name for t in CPUS), "cuda", *(f"sm_{sm}" for sm in SMS), *GPUS]
        raise InvalidValueError(f"target is {name!r}; expected one of {', '.join(names)}.")
    return known[key]


def lacks(target: Target) -> list[str]:
    """What this machine's CPU would need to run a library built for `target`."""
    if target.machine != platform.machine():
        return [f"the {target.machine} architecture"]
    return sorted(set(target.requires) - cpu_flags())


def require_cpu(target: Target) -> None:
    if missing := lacks(target):
        raise MachineError(
            f"The target {target.name} needs {', '.join(missing)}, which this machine lacks. "
            "Build with --target cpu."
        )


def host_cpu() -> Target:
    for target in CPUS:
        if not lacks(target):
            return target
    raise MachineError(f"This CPU is {cpu_name()}; expected x86-64-v2 or newer, or aarch64.")


def host_gpu(index: int) -> Target:
    sm = gpu_sm(index)
    if sm < SMS[0]:
        raise MachineError(f"GPU {index} is sm_{sm}; expected sm_{SMS[0]} or newer.")
    return cuda_target(max(known for known in SMS if known <= sm))


def require_runnable(target: Target, index: int = 0) -> None:
    """Refuse a target that this machine's CPU, or GPU `index`, cannot run."""
    require_cpu(target)
    if target.backend == CUDA and (found := gpu_sm(index)) < target.sm:
        raise MachineError(
            f"GPU {index} is sm_{found}; kernels built for {target.name} need that or newer. "
            "Build with --target cuda."
        )


def nearest_first(sm: int, others: Iterable[int]) -> list[int]:
    """Compute capabilities by their likeness to `sm`. Its own generation comes first."""
    return sorted(others, key=lambda other: (other // 10 != sm // 10, abs(other - sm), -other))

"""Which of NVIDIA's run-time compilers builds GPU kernels here. They come as pip packages."""

from __future__ import annotations

import importlib.metadata
import os
from dataclasses import dataclass
from pathlib import Path

from .errors import InvalidValueError, MachineError
from .machine import driver_major


@dataclass(frozen=True)
class _Family:
    extra: str
    # Each package and its folder: first the one with the library, then those with headers.
    folders: dict[str, str]


_FAMILIES = {
    "13": _Family(
        "cuda",
        {
            "nvidia-cuda-nvrtc": "nvidia/cu13/lib",
            "nvidia-cuda-runtime": "nvidia/cu13/include",
            "nvidia-cuda-cccl": "nvidia/cu13/include/cccl",
        },
    ),
    "12": _Family(
        "cuda12",
        {
            "nvidia-cuda-nvrtc-cu12": "nvidia/cuda_nvrtc/lib",
            "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/include",
            "nvidia-cuda-cccl-cu12": "nvidia/cuda_cccl/include",
        },
    ),
}


@dataclass(frozen=True)
class Nvrtc:
    major: str
    release: str
    libraries: Path
    includes: tuple[Path, ...]


def _installed(major: str) -> Nvrtc | None:
    folders = _FAMILIES[major].folders
    try:
        packages = {name: importlib.metadata.distribution(name) for name in folders}
    except importlib.metadata.PackageNotFoundError:
        return None
    libraries, *includes = (Path(str(p.locate_file(folders[n]))) for n, p in packages.items())
    release = ".".join(next(iter(packages.values())).version.split(".")[:2])
    return Nvrtc(major, release, libraries, tuple(includes))


def majors() -> list[str]:
    """The CUDA versions to build for, best first: the newest that this machine's driver runs."""
    if named := os.environ.get("CONVSMITH_CUDA"):
        if named not in _FAMILIES:
            raise InvalidValueError(f"CONVSMITH_CUDA is {named!r}; expected 12 or 13.")
        return [named]
    driver = driver_major()
    return sorted(_FAMILIES, key=lambda major: driver is not None and int(major) > driver)


def find() -> Nvrtc | None:
    return next(filter(None, map(_installed, majors())), None)


def require() -> Nvrtc:
    if found := find():
        return found
    family = _FAMILIES[majors()[0]]
    raise MachineError(
        f"Building for a GPU needs the packages {', '.join(family.folders)}. Install convsmith "
        f"with its {family.extra} extra: pip install '.[{family.extra}]'."
    )

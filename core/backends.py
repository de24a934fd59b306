"""The kinds of device, and what differs between them outside the compiler.

`codegen/backends.py` has the other half: how each one's code is generated and linked.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

from . import machine
from .spec import DTYPES


@dataclass(frozen=True)
class Backend:
    # As DLPack and PyTorch call the device. It also names the folder of its schedules.
    name: str
    dtypes: tuple[str, ...]
    default_dtype: str
    # Whether a library's host function can read the tensors, and so check their indices.
    host_memory: bool

    def device_name(self) -> str:
        return machine.cpu_name() if self == CPU else machine.gpu_name(0)

    def thread_counts(self) -> list[int]:
        """The numbers of CPU threads that a kernel is timed on."""
        return sorted({1, len(os.sched_getaffinity(0))}) if self == CPU else [1]

    def require_driver(self) -> None:
        if self == CUDA:
            machine.cuda_driver()


CPU = Backend("cpu", tuple(DTYPES), "float32", host_memory=True)
CUDA = Backend("cuda", ("float32", "float16", "bfloat16"), "bfloat16", host_memory=False)

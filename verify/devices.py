"""Memory, launching and timing on the CPU and on a GPU, with no array library but NumPy."""

from __future__ import annotations

import ctypes
import functools
import mmap
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm_ffi

from ..core.backends import CPU, CUDA, Backend
from ..core.errors import CrashError, MachineError
from ..core.machine import cuda_driver
from ..core.signatures import workspace_position
from ..core.spec import Spec
from ..runtime.dlpack import describe
from .accuracy import Array

Launch = Callable[[], object]
# The driver's codes for an illegal address and the like, after which the context is unusable.
_KERNEL_FAULTS = range(700, 720)


class Device(ABC):
    gpu: int | None = None

    @abstractmethod
    def place(self, image: Array, at_end: bool) -> int:
        """The address of a copy of these bytes, which stays until `release`."""

    @abstractmethod
    def fetch(self, address: int, size: int) -> Array: ...

    @abstractmethod
    def release(self) -> None: ...

    def with_workspace(self, spec: Spec, values: list[Any], size: int) -> list[Any]:
        image, at = np.full(size, 0xFF, np.uint8), workspace_position(spec)
        return [*values[:at], describe(image, self.place(image, True), self.gpu), *values[at + 1 :]]

    def prepare(self, spec: Spec, run: Any, values: list[Any]) -> Launch:
        """Call the kernel once. The result calls it again."""
        if needed := run(*values):
            values = self.with_workspace(spec, values, needed)
            run(*values)
        return lambda: run(*values)

    def seconds(self, launches: Sequence[Launch]) -> float:
        """The time that all of `launches` take."""
        start = time.perf_counter()
        for launch in launches:
            launch()
        return time.perf_counter() - start


class Host(Device):
    """Memory between two pages that cannot be touched, so that a stray access crashes."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []
        self._protect = ctypes.CDLL(None).mprotect
        self._protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def place(self, image: Array, at_end: bool) -> int:
        page = mmap.PAGESIZE
        room = -(-image.size // page) * page
        self._maps.append(mmap.mmap(-1, room + 2 * page, mmap.MAP_PRIVATE))
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._maps[-1]))
        for guard in (base, base + page + room):
            self._protect(guard, page, 0)
        address = base + page + (room - image.size if at_end else 0)
        ctypes.memmove(address, image.ctypes.data, image.size)
        return address

    def fetch(self, address: int, size: int) -> Array:
        return np.frombuffer(bytearray(ctypes.string_at(address, size)), np.uint8)

    def release(self) -> None:
        self._maps.clear()


class Gpu(Device):
    """GPU 0, through the driver: NVIDIA's, or the emulator's."""

    gpu = 0

    def __init__(self) -> None:
        self._blocks: list[int] = []
        self._call("CtxSetCurrent", self._make("DevicePrimaryCtxRetain", ctypes.c_int(0)))
        self._stream = self._make("StreamCreate", ctypes.c_int(0))

    def _call(self, name: str, *arguments: Any) -> None:
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        if status := getattr(cuda_driver(), f"cu{name}")(*words):
            kind = CrashError if status in _KERNEL_FAULTS else MachineError
            raise kind(f"The driver's cu{name} gave error {status}.")

    def _make(self, name: str, *arguments: Any) -> int:
        handle = ctypes.c_uint64()
        self._call(name, ctypes.byref(handle), *arguments)
        return handle.value

    def place(self, image: Array, at_end: bool) -> int:
        if hasattr(cuda_driver(), "emulator_guard_end"):
            ctypes.c_int.in_dll(cuda_driver(), "emulator_guard_end").value = at_end
        self._blocks.append(self._make("MemAlloc_v2", image.size or 8))
        self._call("MemcpyHtoD_v2", self._blocks[-1], image.ctypes.data, image.size)
        return self._blocks[-1]

    def fetch(self, address: int, size: int) -> Array:
        image = np.empty(size, np.uint8)
        self._call("CtxSynchronize")
        self._call("MemcpyDtoH_v2", image.ctypes.data, address, size)
        return image

    def release(self) -> None:
        while self._blocks:
            self._call("MemFree_v2", self._blocks.pop())

    def capture(self, launches: Sequence[Launch]) -> int:
        """A CUDA graph of `launches`, none of which has run yet."""
        graph = ctypes.c_uint64()
        self._call("StreamBeginCapture_v2", self._stream, 0)
        try:
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", self.gpu), self._stream):
                for launch in launches:
                    launch()
        finally:
            self._call("StreamEndCapture", self._stream, ctypes.byref(graph))
        runnable = self._make("GraphInstantiateWithFlags", graph, 0)
        self._call("GraphDestroy", graph)
        return runnable

    def replay(self, graph: int) -> float:
        """Run a graph once, free it, and return its seconds."""
        start, end = self._make("EventCreate", 0), self._make("EventCreate", 0)
        elapsed = ctypes.c_float()
        self._call("GraphUpload", graph, self._stream)
        self._call("EventRecord", start, self._stream)
        self._call("GraphLaunch", graph, self._stream)
        self._call("EventRecord", end, self._stream)
        self._call("CtxSynchronize")
        self._call("EventElapsedTime", ctypes.byref(elapsed), start, end)
        self._call("EventDestroy_v2", start)
        self._call("EventDestroy_v2", end)
        self._call("GraphExecDestroy", graph)
        return elapsed.value / 1000

    def seconds(self, launches: Sequence[Launch]) -> float:
        # In a graph, Python's time between launches does not count.
        return self.replay(self.capture(launches))


@functools.cache
def device_of(backend: Backend) -> Device:
    return {CPU: Host, CUDA: Gpu}[backend]()

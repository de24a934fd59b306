"""Running the definitions as TVM's own rules schedule them. A child process does the compiling."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tvm_ffi

from ..artifacts.builder import compiler
from ..core.errors import MachineError
from ..core.machine import cuda_driver
from ..core.spec import Spec
from ..core.targets import Target

# Each output, and the input that it is shaped like. TVM's rules take no update in place.
OUTPUTS = {
    "forward": {"out": "x"},
    "update": {"out": "x", "final_state_out": "conv_state"},
    "backward": {"dx": "x", "dweight": "weight", "dbias": "bias"},
}
# dlight's usual order gives a whole block to each sum, however short. Its last rule gives a thread.
RULES = ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback"), ("Fallback",)


def _shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def on_cpu(
    spec: Spec,
    target: Target,
    tensors: Mapping[str, Any],
    numbers: Mapping[str, int],
    threads: int,
    count: int,
) -> list[Callable[[], object]]:
    """A call on `tensors`, which are dense and aligned, for each of `count` schedules."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "stock.so"
        functions, names = compiler.call(
            "codegen.stock:for_cpu", spec, target, _shapes(tensors), numbers, threads, count, path
        )
        library = tvm_ffi.load_module(path)
    return [partial(library[function], *map(tensors.__getitem__, names)) for function in functions]


def _driver(name: str, *arguments: Any) -> None:
    if status := getattr(cuda_driver(), f"cu{name}")(*arguments):
        cuda_driver().cuGetErrorName(status, ctypes.byref(error := ctypes.c_char_p()))
        raise MachineError(f"cu{name} gave {(error.value or b'').decode()} for a stock TVM kernel.")


def on_gpu(
    spec: Spec,
    target: Target,
    tensors: Mapping[str, Any],
    numbers: Mapping[str, int],
    rules: Sequence[str],
    addresses: Mapping[str, int],
    allocate: Callable[[int], int],
) -> Callable[[], None]:
    """A call on the dense `tensors`, in the current context's default stream."""
    ptx, launches, scratch = compiler.call(
        "codegen.stock:for_gpu", spec, target, _shapes(tensors), numbers, rules
    )
    addresses = {**addresses, **{name: allocate(size) for name, size in scratch.items()}}
    module, queue = ctypes.c_void_p(), []
    _driver("ModuleLoadData", ctypes.byref(module), ptx)
    for name, buffers, extents in launches:
        kernel = ctypes.c_void_p()
        _driver("ModuleGetFunction", ctypes.byref(kernel), module, name.encode())
        sizes = (extents.get(f"{kind}Idx.{a}", 1) for kind in ("block", "thread") for a in "xyz")
        shared = extents.get("tirx.use_dyn_shared_memory", 0)
        pointers = [ctypes.pointer(ctypes.c_uint64(addresses[buffer])) for buffer in buffers]
        parameters = (ctypes.POINTER(ctypes.c_uint64) * len(buffers))(*pointers)
        queue.append((kernel, *sizes, shared, None, parameters, None))

    def run() -> None:
        for launch in queue:
            _driver("LaunchKernel", *launch)

    return run

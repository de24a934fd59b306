"""Running the definitions as TVM's own rules schedule them.

The compiler's process builds them, and imports this module too. So it imports no PyTorch.
"""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tvm_ffi

from ..core.child import LightChild
from ..core.spec import Spec
from ..core.targets import Target
from ..verify.devices import Gpu, Launch

# Each output, and the input that it is shaped like. TVM's rules take no update in place.
OUTPUTS = {
    "forward": {"out": "x"},
    "update": {"out": "x", "final_state_out": "conv_state"},
    "backward": {"dx": "x", "dweight": "weight", "dbias": "bias"},
    "conv": {"out": "dout"},
    "conv-backward-data": {"dx": "x"},
    "conv-backward-weight": {"dweight": "weight"},
}
# dlight's usual order gives a whole block to each sum, however short. Its last rule gives a thread.
RULES = ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback"), ("Fallback",)

Shapes = Mapping[str, Sequence[int]]
# It starts when it is first needed, and ends with this process.
_SEARCHER = LightChild()


def _shapes(tensors: Mapping[str, Any]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _build_for_cpu(
    spec: Spec,
    shapes: Shapes,
    numbers: Mapping[str, int],
    target: Target,
    threads: int,
    trials: int,
    path: Path,
) -> tuple[list[str], list[str]]:
    from .stock_schedules import fixed, for_cpu

    return for_cpu(fixed(spec, shapes, numbers), target, threads, trials, path)


def _build_for_gpu(
    spec: Spec, shapes: Shapes, numbers: Mapping[str, int], target: Target, rules: Sequence[str]
) -> tuple[bytes, list[tuple[str, list[str], dict[str, int]]], dict[str, int]]:
    from .stock_schedules import fixed, for_gpu

    return for_gpu(fixed(spec, shapes, numbers), target, rules)


def on_cpu(
    spec: Spec,
    target: Target,
    tensors: Mapping[str, Any],
    numbers: Mapping[str, int],
    threads: int,
    trials: int,
) -> list[Launch]:
    """A call on `tensors`, which are dense and aligned, for each of a search's best schedules."""
    with tempfile.TemporaryDirectory() as folder:
        call, path = (spec, _shapes(tensors), numbers), Path(folder) / "stock.so"
        functions, names = _SEARCHER.call(_build_for_cpu, *call, target, threads, trials, path)
        library = tvm_ffi.load_module(path)
    return [partial(library[function], *map(tensors.__getitem__, names)) for function in functions]


class _Program(Gpu):
    """Launches of the kernels in some PTX, in the default stream."""

    def __init__(self, ptx: bytes) -> None:
        super().__init__()
        self._module = self._make("ModuleLoadData", ptx)
        self._launches: list[tuple[Any, ...]] = []

    def add(self, name: str, addresses: Sequence[int], extents: Mapping[str, int]) -> None:
        kernel = self._make("ModuleGetFunction", self._module, name.encode())
        sizes = (extents.get(f"{kind}Idx.{a}", 1) for kind in ("block", "thread") for a in "xyz")
        shared = extents.get("tirx.use_dyn_shared_memory", 0)
        pointers = [ctypes.pointer(ctypes.c_uint64(address)) for address in addresses]
        parameters = (ctypes.POINTER(ctypes.c_uint64) * len(pointers))(*pointers)
        self._launches.append((kernel, *sizes, shared, None, parameters, None))

    def run(self) -> None:
        for launch in self._launches:
            self._call("LaunchKernel", *launch)


def on_gpu(
    spec: Spec,
    target: Target,
    tensors: Mapping[str, Any],
    numbers: Mapping[str, int],
    rules: Sequence[str],
    addresses: Mapping[str, int],
    allocate: Callable[[int], int],
) -> Launch:
    """A call on the dense `tensors`, which lie at `addresses`."""
    call = spec, _shapes(tensors), numbers
    ptx, launches, scratch = _SEARCHER.call(_build_for_gpu, *call, target, rules)
    addresses = {**addresses, **{name: allocate(size) for name, size in scratch.items()}}
    program = _Program(ptx)
    for name, buffers, extents in launches:
        program.add(name, [addresses[buffer] for buffer in buffers], extents)
    return program.run


def contenders(
    spec: Spec, target: Target, arguments: Mapping[str, Any], result: str, threads: int, trials: int
) -> dict[str, Launch]:
    """A form of `tvm` for each schedule that TVM's own rules give for these sizes.

    They get dense channel-first copies, made beforehand, and outputs to write into.
    """
    given = {n: t.new_empty(t.shape).copy_(t) for n, t in arguments.items() if hasattr(t, "shape")}
    x, numbers = given["x"], {"silu": int(arguments.get("silu", False))}
    outputs = OUTPUTS[spec.op].items()
    tensors = given | {name: given[like].clone() for name, like in outputs if like in given}

    def allocate(size: int) -> int:
        tensors[f"scratch{len(tensors)}"] = block = x.new_empty(-(-size // x.itemsize))
        return int(block.data_ptr())

    def run(launch: Launch) -> object:
        launch()
        return tensors[result]

    if x.is_cuda:
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        found = [on_gpu(spec, target, tensors, numbers, r, addresses, allocate) for r in RULES]
    else:
        found = on_cpu(spec, target, tensors, numbers, threads, trials)
    return {f"tvm/{number}": partial(run, launch) for number, launch in enumerate(found)}

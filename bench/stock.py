"""Running the definitions as TVM's own rules schedule them. A child process does the compiling."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from ..artifacts import compiler
from ..core.errors import MachineError
from ..core.machine import cuda_driver
from ..core.spec import Spec
from ..core.targets import Target
from . import stock_requests
from .timing import Call, clocks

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


def _shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def on_cpu(
    spec: Spec,
    target: Target,
    tensors: Mapping[str, Any],
    numbers: Mapping[str, int],
    threads: int,
    trials: int,
) -> list[Callable[[], object]]:
    """A call on `tensors`, which are dense and aligned, for each of a search's best schedules."""
    with tempfile.TemporaryDirectory() as folder, compiler.shared.borrow() as child:
        path = Path(folder) / "stock.so"
        call = stock_requests.FixedCall(spec, target, _shapes(tensors), numbers)
        functions, names = child.call(stock_requests.for_cpu, call, threads, trials, path)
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
    with compiler.shared.borrow() as child:
        call = stock_requests.FixedCall(spec, target, _shapes(tensors), numbers)
        ptx, launches, scratch = child.call(stock_requests.for_gpu, call, rules)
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


def contender(
    spec: Spec, target: Target, arguments: Mapping[str, Any], result: str, trials: int
) -> Call:
    """The definition as TVM's own rules schedule it for these sizes.

    It is given dense channel-first copies, made beforehand, and outputs to write into.
    """
    dense = torch.contiguous_format
    given = {n: t.clone(memory_format=dense) for n, t in arguments.items() if isinstance(t, Tensor)}
    x = given["x"]
    numbers = {"silu": int(arguments.get("silu", False))}
    outputs = OUTPUTS[spec.op].items()
    tensors = given | {
        name: torch.empty_like(given[like]) for name, like in outputs if like in given
    }
    if x.is_cuda:

        def allocate(size: int) -> int:
            tensors[f"scratch{len(tensors)}"] = block = x.new_empty(size, dtype=torch.uint8)
            return block.data_ptr()

        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        found: list[Call] = [
            on_gpu(spec, target, tensors, numbers, rules, addresses, allocate) for rules in RULES
        ]
    else:
        found = on_cpu(spec, target, tensors, numbers, torch.get_num_threads(), trials)
    sample, _ = clocks(target.backend)["us"]
    best = min(found, key=lambda call: min(sample(call, 1) for _ in range(3)))

    def run() -> Tensor:
        best()
        return tensors[result]

    return run

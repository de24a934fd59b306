"""The little that the runtime needs from each array library. It imports none of them."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from ..core.errors import InvalidTypeError, InvalidValueError
from .dlpack import describe

# None for the CPU, else a GPU's index.
Device = int | None
_ALIGNMENT = 64
# malloc maps a block this large anew each time. Its page faults take twice as long as the kernel,
# unless it is asked for in huge pages, as NumPy does by itself.
_MAPPED_BYTES = 32 << 20
_libc = ctypes.CDLL(None)


class Arrays:
    """Any DLPack producer. Results come from its own `empty`, or from NumPy on the CPU."""

    def dtype(self, array: Any) -> str:
        return str(tvm_ffi.from_dlpack(array).dtype)

    def shape(self, array: Any) -> Sequence[int]:
        return tuple(tvm_ffi.from_dlpack(array).shape)

    def strides(self, array: Any) -> Sequence[int]:
        return tuple(tvm_ffi.from_dlpack(array).strides)

    def device(self, name: str, array: Any) -> Device:
        kind, index = array.__dlpack_device__()
        return int(index) if kind == tvm_ffi.DLDeviceType.kDLCUDA else None

    def empty(self, like: Any, shape: Sequence[int], dtype: str, order: Sequence[int] = ()) -> Any:
        """`order` lists the axes from the outermost in memory to the innermost."""
        order = order or range(len(shape))
        stored = self._allocate(like, [shape[axis] for axis in order], dtype)
        return stored.transpose([list(order).index(axis) for axis in range(len(shape))])

    def _allocate(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        if self.device("x", like) is not None:
            with like.device:
                return sys.modules[type(like).__module__.partition(".")[0]].empty(shape, dtype)
        import numpy as np

        # NumPy aligns to 16 bytes only, and whole cache lines are what can be streamed.
        size = math.prod(shape) * np.dtype(dtype).itemsize
        spare = np.empty(size + _ALIGNMENT, np.uint8)
        start = -spare.ctypes.data % _ALIGNMENT
        return spare[start : start + size].view(dtype).reshape(shape)

    def empty_like(self, like: Any) -> Any:
        strides = [abs(stride) or math.inf for stride in self.strides(like)]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        return self.empty(like, self.shape(like), self.dtype(like), order)

    def copy_like(self, like: Any, array: Any) -> Any:
        """`array`, laid out as `like` is, where that is cheaper than reading it as it lies."""
        return array

    def export(self, name: str, array: Any, written: bool) -> Any:
        return array

    def wrote(self, array: Any) -> None:
        return


class _NumPy(Arrays):
    def dtype(self, array: Any) -> str:
        return str(array.dtype)

    def shape(self, array: Any) -> Sequence[int]:
        return array.shape  # type: ignore[no-any-return]

    def strides(self, array: Any) -> Sequence[int]:
        return [stride // array.itemsize for stride in array.strides]

    def device(self, name: str, array: Any) -> Device:
        return None

    def export(self, name: str, array: Any, written: bool) -> Any:
        dtype = array.dtype
        if written and not array.flags.writeable:
            raise InvalidValueError(f"{name} is read-only; expected an array that can be written.")
        if (
            not dtype.isnative
            or (dtype.kind not in "biuf" and dtype != "bfloat16")
            or dtype.itemsize > 8
        ):
            raise InvalidTypeError(f"{name} has dtype {dtype}; expected a native float or integer.")
        if not array.flags.aligned:
            raise InvalidValueError(
                f"{name} is unaligned; expected whole-element strides and offsets."
            )
        return array if array.flags.writeable and dtype.kind != "V" else describe(array)


class _Torch(Arrays):
    def dtype(self, array: Any) -> str:
        return str(array.dtype)[len("torch.") :]

    def shape(self, array: Any) -> Sequence[int]:
        return tuple(array.shape)

    def strides(self, array: Any) -> Sequence[int]:
        return array.stride()  # type: ignore[no-any-return]

    def device(self, name: str, array: Any) -> Device:
        if array.is_cpu:
            return None
        if array.is_cuda:
            return int(array.device.index)
        raise InvalidValueError(f"{name} is on {array.device}; expected cpu or cuda.")

    def empty(self, like: Any, shape: Sequence[int], dtype: str, order: Sequence[int] = ()) -> Any:
        torch = sys.modules["torch"]
        order = order or range(len(shape))
        return torch.empty_permuted(
            shape, [*order], dtype=getattr(torch, dtype), device=like.device
        )

    def empty_like(self, like: Any) -> Any:
        fresh = sys.modules["torch"].empty_like(like)
        if fresh.nbytes >= _MAPPED_BYTES and fresh.is_cpu:
            start = fresh.data_ptr() + -fresh.data_ptr() % mmap.PAGESIZE
            size = fresh.nbytes - mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        return fresh

    def copy_like(self, like: Any, array: Any) -> Any:
        return self.empty_like(like).copy_(array.detach())

    def export(self, name: str, array: Any, written: bool) -> Any:
        self.device(name, array)
        if array.layout is not sys.modules["torch"].strided or array.is_neg():
            raise InvalidTypeError(f"{name} is sparse or lazily negated; expected a plain tensor.")
        return array

    def wrote(self, array: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(array)


_BY_TYPE: dict[type, Arrays] = {}


def library(name: str, array: Any) -> Arrays:
    kind = type(array)
    if kind not in _BY_TYPE:
        if not hasattr(array, "__dlpack__"):
            raise InvalidTypeError(f"{name} is {kind.__name__}; expected a tensor with __dlpack__.")
        bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
        special = (
            _Torch if "torch.Tensor" in bases else _NumPy if "numpy.ndarray" in bases else Arrays
        )
        _BY_TYPE[kind] = special()
    return _BY_TYPE[kind]

"""The little that the runtime needs from each array library. It imports none of them."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tvm_ffi

from ..core.errors import InvalidTypeError, InvalidValueError
from . import dlpack

# None for the CPU, else a GPU's index.
Device = int | None
# Makes one more array of the same kind each time that it is called. It keeps no array alive.
Allocator = Callable[[], Any]

_ALIGNMENT = 64
# malloc maps a block this large anew each time. Its page faults take twice as long as the kernel,
# unless it is asked for in huge pages, as NumPy does by itself.
_MAPPED_BYTES = 32 << 20
_libc = ctypes.CDLL(None)


def _transposed(shape: Sequence[int], order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The shape to store, and the transposition that turns it into `shape`."""
    axes = list(order or range(len(shape)))
    return [shape[axis] for axis in axes], [axes.index(axis) for axis in range(len(shape))]


class Arrays:
    """Any DLPack producer. On a CPU its results are NumPy's memory, handed over by `adopt`."""

    mutable = True
    needs_export = True
    # Gives a context in which kernels use the library's current stream on an array's device.
    # tvm-ffi itself knows its own stream and PyTorch's.
    stream: Callable[[Any], AbstractContextManager[Any]] | None = None

    def __init__(self, from_dlpack: Callable[[Any], Any] | None = None) -> None:
        # Makes an array of this library from what an allocator gave and a kernel has filled.
        self.adopt = from_dlpack and (lambda result: from_dlpack(dlpack.describe(result)))

    def _view(self, array: Any, name: str = "An argument") -> tuple[Any, bool]:
        return dlpack.view(name, array)

    def dtype(self, array: Any) -> str:
        return str(self._view(array)[0].dtype)

    def shape(self, array: Any) -> Sequence[int]:
        return tuple(self._view(array)[0].shape)

    def strides(self, array: Any) -> Sequence[int]:
        return tuple(self._view(array)[0].strides)

    def device(self, name: str, array: Any) -> Device:
        kind, index = array.__dlpack_device__()
        return int(index) if kind == tvm_ffi.DLDeviceType.kDLCUDA else None

    def facts(self, name: str, array: Any) -> Hashable:
        """Everything that the four methods above tell."""
        view, _ = self._view(array, name)
        return self, str(view.dtype), view.shape, view.strides, view.__dlpack_device__()

    def allocator(
        self, like: Any, shape: Sequence[int], dtype: str, order: Sequence[int] = ()
    ) -> Allocator:
        """`order` lists the axes from the outermost in memory to the innermost."""
        if self.device("x", like) is not None:
            raise InvalidTypeError(
                f"x is a {type(like).__name__} on a GPU, whose library cannot allocate for a "
                "kernel; expected a PyTorch or CuPy array, or `out` and no other result or scratch."
            )
        import numpy as np

        if dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  # It gives NumPy this dtype.

        (stored, axes), kind = _transposed(shape, order), np.dtype(dtype)
        size = math.prod(shape) * kind.itemsize

        def allocate() -> Any:
            # NumPy aligns to 16 bytes only, and whole cache lines are what can be streamed.
            spare = np.empty(size + _ALIGNMENT, np.uint8)
            start = -spare.ctypes.data % _ALIGNMENT
            return np.ndarray(stored, kind, spare, start).transpose(axes)

        return allocate

    def allocator_like(self, like: Any) -> Allocator:
        strides = [abs(stride) or math.inf for stride in self.strides(like)]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        return self.allocator(like, self.shape(like), self.dtype(like), order)

    def workspace(self, like: Any, size: int) -> Any:
        return self.export("workspace", self.allocator(like, [size], "uint8")(), written=True)

    def copier(self, like: Any) -> Callable[[Any], Any] | None:
        """Lays an array out as `like` is, where that is cheaper than reading it as it lies."""
        return None

    def export(self, name: str, array: Any, written: bool) -> Any:
        view, read_only = self._view(array, name)
        if written and (read_only or not self.mutable):
            raise InvalidValueError(
                f"{name} is an immutable {type(array).__name__}; expected an array that can be "
                "written."
            )
        return view

    def wrote(self, array: Any) -> None:
        return


class _Immutable(Arrays):
    """JAX and TensorFlow, which export their memory without saying that it is read-only."""

    mutable = False

    def allocator(
        self, like: Any, shape: Sequence[int], dtype: str, order: Sequence[int] = ()
    ) -> Allocator:
        # They have no strides.
        return super().allocator(like, shape, dtype)


class _CuPy(Arrays):
    def _view(self, array: Any, name: str = "An argument") -> tuple[Any, bool]:
        # The kernel runs on CuPy's own stream, so no other stream has to wait for it.
        return dlpack.view(name, array, stream=-1)

    def allocator(
        self, like: Any, shape: Sequence[int], dtype: str, order: Sequence[int] = ()
    ) -> Allocator:
        (stored, axes), cupy, index = _transposed(shape, order), sys.modules["cupy"], like.device.id

        def allocate() -> Any:
            with cupy.cuda.Device(index):
                return cupy.empty(stored, dtype).transpose(axes)

        return allocate

    @staticmethod
    def stream(array: Any) -> AbstractContextManager[Any]:
        with array.device:
            stream = sys.modules["cupy"].cuda.get_current_stream()
        return tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", array.device.id), stream.ptr)


class _NumPy(Arrays):
    def dtype(self, array: Any) -> str:
        return str(array.dtype)

    def shape(self, array: Any) -> Sequence[int]:
        return array.shape  # type: ignore[no-any-return]

    def strides(self, array: Any) -> Sequence[int]:
        return [stride // array.itemsize for stride in array.strides]

    def device(self, name: str, array: Any) -> Device:
        return None

    def facts(self, name: str, array: Any) -> Hashable:
        return self, array.dtype, array.shape, array.strides

    def export(self, name: str, array: Any, written: bool) -> Any:
        dtype, flags = array.dtype, array.flags
        if written and not flags.writeable:
            raise InvalidValueError(f"{name} is read-only; expected an array that can be written.")
        if (
            not dtype.isnative
            or (dtype.kind not in "biuf" and dtype.name != "bfloat16")
            or dtype.itemsize > 8
        ):
            raise InvalidTypeError(f"{name} has dtype {dtype}; expected a native float or integer.")
        if not flags.aligned:
            raise InvalidValueError(
                f"{name} is unaligned; expected whole-element strides and offsets."
            )
        return array if flags.writeable and dtype.kind != "V" else dlpack.describe(array)


class Torch(Arrays):
    needs_export = False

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

    @staticmethod
    def require_plain(name: str, array: Any) -> None:
        if array.is_nested or array.layout != sys.modules["torch"].strided or array.is_neg():
            raise InvalidTypeError(
                f"{name} is sparse, nested or lazily negated; expected a plain tensor."
            )

    def facts(self, name: str, array: Any) -> Hashable:
        self.require_plain(name, array)
        return self, array.dtype, array.shape, array.stride(), self.device(name, array)

    def _like(self, sample: Any) -> Allocator:
        options = {"dtype": sample.dtype, "device": sample.device}
        return partial(sys.modules["torch"].empty_strided, sample.shape, sample.stride(), **options)

    def allocator(
        self, like: Any, shape: Sequence[int], dtype: str, order: Sequence[int] = ()
    ) -> Allocator:
        torch, axes = sys.modules["torch"], [*(order or range(len(shape)))]
        options = {"dtype": getattr(torch, dtype), "device": like.device}
        return self._repeating(torch.empty_permuted(shape, axes, **options))

    def allocator_like(self, like: Any) -> Allocator:
        return self._repeating(sys.modules["torch"].empty_like(like))

    def _repeating(self, sample: Any) -> Allocator:
        allocate = self._like(sample)
        if sample.nbytes < _MAPPED_BYTES or not sample.is_cpu:
            return allocate

        def in_huge_pages() -> Any:
            fresh = allocate()
            start = fresh.data_ptr() + -fresh.data_ptr() % mmap.PAGESIZE
            size = fresh.nbytes - mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
            return fresh

        return in_huge_pages

    def copier(self, like: Any) -> Callable[[Any], Any]:
        allocate = self.allocator_like(like)
        return lambda array: allocate().copy_(array.detach())

    def workspace(self, like: Any, size: int) -> Any:
        return like.new_empty(size, dtype=sys.modules["torch"].uint8)

    def wrote(self, array: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(array)


def _library_of(array: Any) -> Arrays:
    packages = {base.__module__.partition(".")[0] for base in type(array).__mro__}
    if "torch" in packages:
        return Torch()
    if "numpy" in packages:
        return _NumPy()
    if "cupy" in packages:
        return _CuPy()
    if "tvm_ffi" in packages:
        return Arrays(lambda result: result)
    # The array API standard's way to find a library's functions.
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    kind = _Immutable if packages & {"jax", "jaxlib", "tensorflow"} else Arrays
    return kind(getattr(namespace, "from_dlpack", None))


_BY_TYPE: dict[type, Arrays] = {}


def library(name: str, array: Any) -> Arrays:
    kind = type(array)
    if kind not in _BY_TYPE:
        if not hasattr(array, "__dlpack__"):
            raise InvalidTypeError(f"{name} is {kind.__name__}; expected a tensor with __dlpack__.")
        _BY_TYPE[kind] = _library_of(array)
    return _BY_TYPE[kind]

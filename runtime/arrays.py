"""The little that the runtime needs from each array library. It imports none of them."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import tvm_ffi

from ..core.errors import InvalidTypeError, InvalidValueError
from . import dlpack

# An array of any library that speaks DLPack.
Array = Any
# Makes one more array of the same kind each time that it is called. It keeps no array alive.
Allocator = Callable[[], Array]

_ALIGNMENT = 64
# malloc maps a block this large anew each time. Its page faults take twice as long as the kernel,
# unless it is asked for in huge pages, as NumPy does by itself.
_MAPPED_BYTES = 32 << 20
_libc = ctypes.CDLL(None)


class Facts(NamedTuple):
    """All that planning knows of an array. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    # As PyTorch writes it: "cpu", "cuda:0", "meta".
    device: str

    @property
    def gpu(self) -> int | None:
        kind, _, index = self.device.partition(":")
        return int(index) if kind == "cuda" else None


class NewArray(NamedTuple):
    """`order` lists its axes from the outermost in memory to the innermost."""

    shape: Sequence[int]
    dtype: str
    order: Sequence[int] = ()

    def stored(self) -> tuple[list[int], list[int]]:
        """The shape in memory, and the transposition that turns that into `shape`."""
        axes = list(self.order or range(len(self.shape)))
        return [self.shape[axis] for axis in axes], [axes.index(axis) for axis in sorted(axes)]


class Library:
    """Any DLPack producer. On a CPU its results are NumPy's memory, handed over by `adopt`."""

    mutable = True
    # Whether its arrays go through `export`. tvm-ffi takes PyTorch's as they are.
    needs_export = True
    # Gives a context in which kernels use the library's current stream on an array's device.
    # tvm-ffi itself knows its own stream and PyTorch's.
    on_own_stream: Callable[[Array], AbstractContextManager[object]] | None = None

    def __init__(self, from_dlpack: Callable[[Array], Array] | None = None) -> None:
        # Makes an array of this library from what an allocator gave and a kernel has filled.
        self.adopt = from_dlpack and (lambda result: from_dlpack(dlpack.describe(result)))

    def _view(self, name: str, array: Array, stream: int | None = None) -> dlpack.View:
        return dlpack.view(name, array, stream)

    def facts(self, name: str, array: Array) -> Facts:
        tensor = self._view(name, array).tensor
        kind, index = tensor.__dlpack_device__()
        device = f"cuda:{index}" if kind == dlpack.CUDA else "cpu"
        return Facts(tuple(tensor.shape), tuple(tensor.strides), str(tensor.dtype), device)

    def key(self, name: str, array: Array) -> Hashable:
        """Equal only for arrays of one library that have the same facts."""
        return self, self.facts(name, array)

    def stream(self, gpu: int) -> int:
        """The address of the CUDA stream that kernels run on, when they get these arrays."""
        return int(tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", gpu)))

    def before_threads(self) -> Callable[[], object] | None:
        """What must be called on a thread before a kernel there starts CPU threads."""
        return None

    def allocator(self, like: Array, new: NewArray) -> Allocator:
        if self.facts("x", like).gpu is not None:
            raise InvalidTypeError(
                f"x is a {type(like).__name__} on a GPU, whose library cannot allocate for a "
                "kernel; expected a PyTorch or CuPy array, or `out` and no other result or scratch."
            )
        import numpy as np

        if new.dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  # It gives NumPy this dtype.

        stored_shape, axes = new.stored()
        numpy_dtype = np.dtype(new.dtype)
        size = math.prod(new.shape) * numpy_dtype.itemsize

        def allocate() -> Array:
            # NumPy aligns to 16 bytes only, and whole cache lines are what can be streamed.
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            start = -memory.ctypes.data % _ALIGNMENT
            return np.ndarray(stored_shape, numpy_dtype, memory, start).transpose(axes)

        return allocate

    def allocator_like(self, like: Array) -> Allocator:
        """For dense arrays with the shape, dtype and order of axes of `like`."""
        facts = self.facts("x", like)
        # An expanded axis, whose stride is 0, goes outermost.
        strides = [abs(stride) or math.inf for stride in facts.strides]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        return self.allocator(like, NewArray(facts.shape, facts.dtype, order))

    def workspace(self, like: Array, size: int) -> Array:
        allocate = self.allocator(like, NewArray([size], "uint8"))
        return self.export("workspace", allocate(), written=True)

    def export(self, name: str, array: Array, written: bool, stream: int | None = None) -> Array:
        """What a kernel gets for `array`. On a GPU, `stream` then waits until it is ready."""
        view = self._view(name, array, stream)
        kind = type(array).__name__
        if written and (view.read_only or not self.mutable):
            raise InvalidValueError(
                f"{name} is an immutable {kind}; expected an array that can be written."
            )
        if written and view.copied:
            raise InvalidValueError(
                f"{name} is a {kind} that exports a copy of itself; expected an array that can be "
                "written."
            )
        return view.tensor

    def wrote(self, array: Array) -> None:
        return


class _Immutable(Library):
    """JAX and TensorFlow, which export their memory without saying that it is read-only."""

    mutable = False

    def allocator(self, like: Array, new: NewArray) -> Allocator:
        # They have no strides.
        return super().allocator(like, new._replace(order=()))


class _CuPy(Library):
    def _view(self, name: str, array: Array, stream: int | None = None) -> dlpack.View:
        if stream is None or stream == self.stream(array.device.id):
            stream = dlpack.NO_WAITING
        return dlpack.view(name, array, stream)

    def stream(self, gpu: int) -> int:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(gpu):
            return int(cuda.get_current_stream().ptr)

    def on_own_stream(self, array: Array) -> AbstractContextManager[object]:
        gpu = array.device.id
        return tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", gpu), self.stream(gpu))

    def allocator(self, like: Array, new: NewArray) -> Allocator:
        stored_shape, axes = new.stored()
        cupy = sys.modules["cupy"]
        gpu = like.device.id

        def allocate() -> Array:
            with cupy.cuda.Device(gpu):
                return cupy.empty(stored_shape, new.dtype).transpose(axes)

        return allocate


class _NumPy(Library):
    def facts(self, name: str, array: Array) -> Facts:
        strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
        return Facts(array.shape, strides, str(array.dtype), "cpu")

    def key(self, name: str, array: Array) -> Hashable:
        # A dtype's name takes longer to make than a decode step does.
        return self, array.dtype, array.shape, array.strides

    def export(self, name: str, array: Array, written: bool, stream: int | None = None) -> Array:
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
        # NumPy exports neither a read-only array nor a dtype that it does not know itself.
        return array if flags.writeable and dtype.kind != "V" else dlpack.describe(array)


class Torch(Library):
    needs_export = False

    @staticmethod
    def require_dense(name: str, tensor: Array) -> None:
        if tensor.is_nested or tensor.layout != sys.modules["torch"].strided:
            raise InvalidTypeError(f"{name} is sparse or nested; expected a plain tensor.")

    @staticmethod
    def require_empty(name: str, tensor: Array) -> None:
        """For a tensor that has no memory."""
        if 0 not in tensor.shape:
            raise InvalidValueError(
                f"{name} has no memory, like a sharded parameter that has not been gathered; "
                "expected real memory."
            )

    def _require_memory(self, name: str, tensor: Array) -> None:
        """That its values lie at its address, which is all that a kernel gets."""
        self.require_dense(name, tensor)
        if tensor.is_neg():
            raise InvalidTypeError(
                f"{name} is lazily negated; expected a plain tensor, as `resolve_neg()` gives."
            )
        if not (tensor.is_cpu or tensor.is_cuda):
            raise InvalidValueError(f"{name} is on {tensor.device}; expected cpu or cuda.")
        if not tensor.untyped_storage().data_ptr():
            self.require_empty(name, tensor)

    def facts(self, name: str, array: Array) -> Facts:
        self._require_memory(name, array)
        return self.plain_facts(array)

    @staticmethod
    def plain_facts(array: Array) -> Facts:
        dtype = str(array.dtype).removeprefix("torch.")
        return Facts(tuple(array.shape), array.stride(), dtype, str(array.device))

    def key(self, name: str, array: Array) -> Hashable:
        self._require_memory(name, array)
        return self, array.dtype, array.shape, array.stride(), array.is_cpu or array.device

    def stream(self, gpu: int) -> int:
        return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)

    def before_threads(self) -> Callable[[], object]:
        # PyTorch gives a new thread its OpenMP thread count only once that thread asks for it.
        ask: Callable[[], object] = sys.modules["torch"].get_num_threads
        return ask

    def _empty_like(self, sample: Array) -> Allocator:
        empty = sys.modules["torch"].empty_strided
        return partial(
            empty, sample.shape, sample.stride(), dtype=sample.dtype, device=sample.device
        )

    @staticmethod
    def empty(like: Array, new: NewArray) -> Array:
        torch, axes = sys.modules["torch"], list(new.order or range(len(new.shape)))
        dtype = getattr(torch, new.dtype)
        return torch.empty_permuted(new.shape, axes, dtype=dtype, device=like.device)

    def allocator(self, like: Array, new: NewArray) -> Allocator:
        return self._more_of(self.empty(like, new))

    def allocator_like(self, like: Array) -> Allocator:
        return self._more_of(sys.modules["torch"].empty_like(like))

    def _more_of(self, sample: Array) -> Allocator:
        return self.in_huge_pages(self._empty_like(sample), sample)

    @staticmethod
    def in_huge_pages(allocate: Callable[..., Array], sample: Array) -> Callable[..., Array]:
        """`allocate`, for tensors of about the sample's size."""
        if sample.nbytes < _MAPPED_BYTES or not sample.is_cpu:
            return allocate

        def in_huge_pages(*arguments: Array) -> Array:
            fresh = allocate(*arguments)
            start = fresh.data_ptr() + -fresh.data_ptr() % mmap.PAGESIZE
            size = fresh.nbytes - mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
            return fresh

        return in_huge_pages

    def copier(self, like: Array, new: NewArray) -> Callable[[Array], Array]:
        allocate = self.allocator(like, new)
        return lambda array: allocate().copy_(array.detach())

    def workspace(self, like: Array, size: int) -> Array:
        return like.new_empty(size, dtype=sys.modules["torch"].uint8)

    def wrote(self, array: Array) -> None:
        sys.modules["torch"].autograd.graph.increment_version(array)


def _recognise(array: Array) -> Library:
    packages = {base.__module__.partition(".")[0] for base in type(array).__mro__}
    if "torch" in packages:
        return Torch()
    if "numpy" in packages:
        return _NumPy()
    if "cupy" in packages:
        return _CuPy()
    if "tvm_ffi" in packages:
        return Library(lambda result: result)
    # The array API standard's way to find a library's functions.
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    kind = _Immutable if packages & {"jax", "jaxlib", "tensorflow"} else Library
    return kind(getattr(namespace, "from_dlpack", None))


_BY_TYPE: dict[type, Library] = {}


def library_of(name: str, array: Array) -> Library:
    """`name` is what an error calls the array."""
    kind = type(array)
    if kind not in _BY_TYPE:
        if not hasattr(array, "__dlpack__"):
            raise InvalidTypeError(f"{name} is {kind.__name__}; expected a tensor with __dlpack__.")
        _BY_TYPE[kind] = _recognise(array)
    return _BY_TYPE[kind]

"""DLPack tensors from other libraries' arrays, and for what NumPy will not export."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import tvm_ffi

from ..core.errors import InvalidTypeError

# DLPack's codes for kinds of device, and for a dtype.
CUDA = 2
_CUDA_MANAGED = 13
_BFLOAT = 4
# What `__dlpack__` takes for a stream, besides its address.
NO_WAITING = -1
_DEFAULT_STREAM = 1
# Offsets in the C struct DLTensor.
_DEVICE_TYPE = 8
_DEVICE_ID = 12
_DTYPE_CODE = 20
# Offsets in DLManagedTensorVersioned, and its flags.
_FLAGS = 24
_TENSOR = 32
_READ_ONLY = 1
_COPIED = 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


class View(NamedTuple):
    """A tvm-ffi tensor on an array's memory, and what its producer says of that memory."""

    tensor: Any
    read_only: bool
    copied: bool


def _capsule(name: str, array: Any, stream: int | None) -> object:
    options = {} if stream is None else {"stream": stream or _DEFAULT_STREAM}
    try:
        try:
            return array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            # That is how the protocol recognises a producer from before version 1.
            return array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidTypeError(
            f"{name} is a {type(array).__name__} that does not export its memory; expected a "
            f"concrete array on one device. {cause}"
        ) from error


def _put_on_gpu(struct: int, gpu: int) -> None:
    """Make the DLTensor at the address `struct` say that its memory is on this GPU."""
    ctypes.c_int32.from_address(struct + _DEVICE_TYPE).value = CUDA
    ctypes.c_int32.from_address(struct + _DEVICE_ID).value = gpu


def view(name: str, array: Any, stream: int | None = None) -> View:
    """`stream` is the CUDA stream that must wait until the array is ready."""
    capsule = _capsule(name, array, stream)
    kind = _capsule_name(capsule)
    struct = _capsule_pointer(capsule, kind)
    flags = 0
    if kind == b"dltensor_versioned":
        flags = ctypes.c_uint64.from_address(struct + _FLAGS).value
        struct += _TENSOR
    if ctypes.c_int32.from_address(struct + _DEVICE_TYPE).value == _CUDA_MANAGED:
        # To a kernel it is GPU memory. Only the array knows of which GPU.
        _put_on_gpu(struct, array.__dlpack_device__()[1])
    return View(tvm_ffi.from_dlpack(capsule), bool(flags & _READ_ONLY), bool(flags & _COPIED))


def describe(like: Any, address: int | None = None, gpu: int | None = None) -> Any:
    """A tensor with the shape, strides and dtype of the NumPy array `like`, at its own address or
    at another, which Python never reads. It may be bfloat16, read-only or said to be on a GPU."""
    import numpy as np

    is_bfloat16 = like.dtype.name == "bfloat16"
    interface = {
        "version": 3,
        "shape": like.shape,
        "strides": like.strides,
        "typestr": "<u2" if is_bfloat16 else like.dtype.str,
        "data": (like.ctypes.data if address is None else address, False),
    }
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=like)).__dlpack__()
    struct = _capsule_pointer(capsule, b"dltensor")
    if is_bfloat16:
        ctypes.c_uint8.from_address(struct + _DTYPE_CODE).value = _BFLOAT
    if gpu is not None:
        _put_on_gpu(struct, gpu)
    return tvm_ffi.from_dlpack(capsule)

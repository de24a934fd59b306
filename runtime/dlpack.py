"""DLPack tensors from other libraries' arrays, and for what NumPy will not export."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import tvm_ffi

from ..core.errors import InvalidTypeError

_CUDA, _BFLOAT = 2, 4
# Offsets in the C struct DLTensor.
_DEVICE_TYPE, _DEVICE_ID, _DTYPE_CODE = 8, 12, 20
# The offset of the flags in DLManagedTensorVersioned, and the flag of memory that is read-only.
_FLAGS, _READ_ONLY = 24, 1

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


def view(name: str, array: Any, **options: Any) -> tuple[Any, bool]:
    """A tvm-ffi tensor on the memory of `array`, and whether its producer calls that read-only."""
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            # That is how the protocol recognises a producer from before version 1.
            capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InvalidTypeError(
            f"{name} is a {type(array).__name__} that does not export its memory; expected a "
            f"concrete array on one device. {str(error).partition(chr(10))[0]}"
        ) from error
    read_only = False
    if (kind := _capsule_name(capsule)) == b"dltensor_versioned":
        flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, kind) + _FLAGS)
        read_only = bool(flags.value & _READ_ONLY)
    return tvm_ffi.from_dlpack(capsule), read_only


def describe(like: Any, address: int | None = None, gpu: int | None = None) -> Any:
    """A tensor with the shape, strides and dtype of the NumPy array `like`, at its own address or
    at another, which Python never reads. It may be bfloat16, read-only or said to be on a GPU."""
    import numpy as np

    brain = like.dtype.name == "bfloat16"
    interface = {
        "version": 3,
        "shape": like.shape,
        "strides": like.strides,
        "typestr": "<u2" if brain else like.dtype.str,
        "data": (like.ctypes.data if address is None else address, False),
    }
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=like)).__dlpack__()
    struct = _capsule_pointer(capsule, b"dltensor")
    if brain:
        ctypes.c_uint8.from_address(struct + _DTYPE_CODE).value = _BFLOAT
    if gpu is not None:
        ctypes.c_int32.from_address(struct + _DEVICE_TYPE).value = _CUDA
        ctypes.c_int32.from_address(struct + _DEVICE_ID).value = gpu
    return tvm_ffi.from_dlpack(capsule)

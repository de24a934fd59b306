"""From a call's tensors to the kernel that it needs."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.backends import CPU, CUDA, Backend
from ..core.errors import ActivationError, InvalidTypeError, InvalidValueError
from ..core.spec import DTYPES, FIRST, LAST, MAX_WIDTH, Geometry, Spec
from .arrays import Device, library


class Need(NamedTuple):
    """What a call requires of a kernel. None means that anything will do."""

    op: str
    device: Device
    dtype: str
    width: int
    layout: str | None
    dilation: int
    weight_dtype: str
    bias_dtype: str | None = None
    state_dtype: str | None = None
    final_dtype: str | None = None
    geometry: Geometry | None = None
    # Here None means no formula.
    fuse: str | None = None
    operand_dtypes: tuple[str, ...] | None = None

    @property
    def backend(self) -> Backend:
        return CPU if self.device is None else CUDA

    def _fixed(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if v is not None and k != "device"}

    def spec(self) -> Spec:
        return Spec.of(**self._fixed())

    def met_by(self, spec: Spec) -> bool:
        same_formula = spec.fuse == self.fuse
        return same_formula and all(
            getattr(spec, key) == value for key, value in self._fixed().items()
        )

    def build_line(self) -> str:
        fields = self.spec().to_json()
        flags = [f"--{key} {value}" for key, value in fields.items()]
        selection = (
            " ".join(flags) if len(fields) == 4 else f"--spec {shlex.quote(json.dumps(fields))}"
        )
        return f"convsmith build {selection} --target {self.backend.name}"


def is_silu(activation: object) -> bool:
    if activation is None:
        return False
    if isinstance(activation, str) and activation in ("silu", "swish"):
        return True
    raise ActivationError(f"activation is {activation!r}; expected None, 'silu' or 'swish'.")


def float_dtype(name: str, array: Any) -> str:
    dtype = library(name, array).dtype(array)
    if dtype not in DTYPES:
        raise InvalidTypeError(f"{name} has dtype {dtype}; expected one of {', '.join(DTYPES)}.")
    return dtype


def optional_dtype(name: str, array: Any) -> str | None:
    return None if array is None else float_dtype(name, array)


def shape_of(name: str, array: Any, ranks: Sequence[int], form: str) -> Sequence[int]:
    shape = library(name, array).shape(array)
    if len(shape) not in ranks:
        raise InvalidValueError(f"{name} has shape {tuple(shape)}; expected {form}.")
    return shape


def width_of(weight: Any) -> int:
    width = shape_of("weight", weight, [2], "2 dimensions: (channels, width)")[1]
    if not 1 <= width <= MAX_WIDTH:
        raise InvalidValueError(f"weight has width {width}; expected 1 to {MAX_WIDTH}.")
    return width


def layout_of(array: Any) -> str | None:
    """Which of the channel axis and the last one has unit stride, where only one of them does."""
    arrays = library("x", array)
    shape, strides = arrays.shape(array), arrays.strides(array)
    last, first = (bool(shape[axis] > 1 and strides[axis] == 1) for axis in (1, -1))
    return None if last == first or 0 in shape else LAST if last else FIRST

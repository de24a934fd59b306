"""Putting a case's arrays into device memory, with the strides that it asks for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.signatures import Argument, signature, workspace_position
from ..core.spec import LAST, Spec
from ..runtime.dlpack import describe
from .accuracy import Array
from .cases import Case
from .devices import Device

# Every gap is filled with this byte, which makes a NaN in every float format, and -1 as an index.
_CANARY = 0xFF
_TOKENS = ("x", "out", "dout", "dx", "residual")


class Placed:
    """An array in device memory. `image` is what that memory should hold, gaps included."""

    def __init__(
        self, array: Array, order: list[int], pad: int, shift: int, device: Device, at_end: bool
    ) -> None:
        strides, reach = [0] * array.ndim, array.itemsize
        for depth, axis in enumerate(reversed(order)):
            strides[axis] = reach
            reach *= max(array.shape[axis], 1) + (pad if depth == 0 else 0)
        last = sum(s * (n - 1) for s, n in zip(strides, array.shape, strict=True))
        offset, extent = shift * array.itemsize, last + array.itemsize if array.size else 0
        self._form = array.shape, array.dtype, offset, strides
        self.image = np.full(offset + extent, _CANARY, np.uint8)
        self.view(self.image)[...] = array
        self.device, self.address = device, device.place(self.image, at_end)
        self.tensor = describe(self.view(self.image), self.address + offset, device.gpu)

    def view(self, image: Array) -> Array:
        shape, dtype, offset, strides = self._form
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, image, offset, strides)

    def fetch(self) -> Array:
        return self.device.fetch(self.address, self.image.size)


def axis_order(spec: Spec, case: Case, argument: Argument, rank: int) -> list[int]:
    """From the outermost in memory to the innermost."""
    axes = list(range(rank))
    if argument.name in _TOKENS or argument.is_like_x:
        return [0, *axes[2:], 1] if spec.layout == LAST else axes
    if "transposed" in case.options and "D" in argument.axes[1:]:
        axes.append(axes.pop(argument.axes.index("D")))
    return axes


def place(
    spec: Spec, case: Case, arguments: Mapping[str, Any], device: Device
) -> dict[str, Placed]:
    """Each array touches a guard page, at its end or at its start by turns."""
    random, placed = np.random.default_rng(case.seed), {}
    by_array: dict[int, Placed] = {}
    for argument in signature(spec):
        array = arguments.get(argument.name)
        if not isinstance(array, np.ndarray):
            continue
        if id(array) not in by_array:
            order, pad, shift = axis_order(spec, case, argument, array.ndim), 0, 0
            if case.memory == "mixed":
                order, pad = list(random.permutation(array.ndim)), int(random.integers(0, 3))
            elif case.memory == "odd":
                pad, shift = 1 + array.shape[order[-1]] % 2, 1
            elif case.memory == "pitched" and argument.name == "x":
                pad, shift = 1 + array.shape[order[-1]] % 2, 3
            elif case.memory == "half" and argument.name == "x":
                pad = array.shape[order[-1]]
            elif case.memory == "sliced" and argument.name in ("x", "dx"):
                pad = 24
            if case.pitch and argument.name == "x" and spec.layout == LAST:
                pad = case.pitch - case.channels
            by_array[id(array)] = Placed(array, order, pad, shift, device, case.seed % 3 != 1)
        placed[argument.name] = by_array[id(array)]
    return placed


def call_values(
    spec: Spec, arguments: Mapping[str, Any], placed: Mapping[str, Placed]
) -> list[Any]:
    """Later arguments are left out where they are absent, so that older libraries take the call."""
    names, at = (argument.name for argument in signature(spec)), workspace_position(spec)
    values = [placed[name].tensor if name in placed else arguments.get(name) for name in names]
    later = any(value is not None for value in values[at:])
    return [*values[:at], None, *values[at:]] if later else values[:at]

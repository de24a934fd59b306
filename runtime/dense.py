"""The geometry of a dense call, from its shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..core.errors import InvalidTypeError, InvalidValueError
from ..core.spec import Geometry, whole

_OPTIONS = ("stride", "padding", "dilation", "groups", "flip")


class GeometryOptions(TypedDict, total=False):
    """The keywords of the dense functions."""

    stride: int | Sequence[int]
    padding: int | Literal["causal", "same", "valid"] | Sequence[int | Sequence[int]]
    dilation: int | Sequence[int]
    groups: int
    flip: bool


def encoded(geometry: Geometry) -> list[int]:
    """Groups, flip, and for each axis its stride, dilation and two paddings."""
    axes = zip(geometry.stride, geometry.dilation, geometry.padding, strict=True)
    return [
        geometry.groups,
        int(geometry.flip),
        *(n for s, d, sides in axes for n in (s, d, *sides)),
    ]


def _decoded(numbers: Sequence[int]) -> Mapping[str, Any]:
    groups, flip, *axes = numbers
    padding = list(zip(axes[2::4], axes[3::4], strict=True))
    return dict(zip(_OPTIONS, (axes[::4], padding, axes[1::4], groups, flip), strict=True))


def geometry_of(weight_shape: Sequence[int], given: Mapping[str, Any] | Sequence[int]) -> Geometry:
    """From the keywords of `conv`, or from what `encoded` gives."""
    options = given if isinstance(given, Mapping) else _decoded(given)
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InvalidTypeError(f"{unknown[0]} is not an option; expected {', '.join(_OPTIONS)}.")
    if not isinstance(weight_shape, Sequence) or len(weight_shape) not in (3, 4):
        raise InvalidValueError(
            f"weight has shape {weight_shape}; expected (out_channels, in_channels / groups) and "
            "one or two kernel sizes."
        )
    outputs, inputs, *kernel = weight_shape
    channels = whole("weight's input channels", inputs) * whole("groups", options.get("groups", 1))
    return Geometry.of(channels, outputs, kernel, **options)


def result_shape(input_shape: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    rank = 2 + len(geometry.kernel)
    if len(input_shape) != rank or input_shape[1] != geometry.in_channels:
        raise InvalidValueError(
            f"The input has shape {tuple(input_shape)}; expected {rank} dimensions and "
            f"{geometry.in_channels} channels for a weight of {geometry.weight_shape} in "
            f"{geometry.groups} group(s)."
        )
    padded = [
        size + sum(sides) for size, sides in zip(input_shape[2:], geometry.padding, strict=True)
    ]
    spans = [(k - 1) * d + 1 for k, d in zip(geometry.kernel, geometry.dilation, strict=True)]
    if any(size < span for size, span in zip(padded, spans, strict=True)):
        raise InvalidValueError(
            f"The input has spatial size {tuple(input_shape[2:])}, which is {tuple(padded)} when "
            f"padded; expected at least {tuple(spans)}, the span of the kernel {geometry.kernel}."
        )
    sizes = ((p - span) // s + 1 for p, span, s in zip(padded, spans, geometry.stride, strict=True))
    return input_shape[0], geometry.out_channels, *sizes


def check_shapes(geometry: Geometry, input_shape: Sequence[int], dout_shape: Sequence[int]) -> None:
    """That `conv` of an input of `input_shape` has the shape of dout."""
    if not isinstance(input_shape, Sequence):
        raise InvalidTypeError(f"input_shape is {input_shape!r}; expected a tuple of sizes.")
    expected = result_shape([whole("input_shape", size, 0) for size in input_shape], geometry)
    if dout_shape != expected:
        raise InvalidValueError(
            f"dout has shape {dout_shape}; expected {expected} for an input of "
            f"{tuple(input_shape)} and a weight of {geometry.weight_shape}."
        )

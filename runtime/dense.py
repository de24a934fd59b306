"""The geometry of a dense call, from its shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import InvalidTypeError, InvalidValueError
from ..core.spec import FIRST, LAST, Geometry, whole
from .arrays import library
from .requests import Need, float_dtype, layout_of

_OPTIONS = ("stride", "padding", "dilation", "groups", "flip")


def form_of(weight_shape: Sequence[int], options: Mapping[str, Any]) -> Geometry:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise InvalidTypeError(f"{unknown[0]} is not an option; expected {', '.join(_OPTIONS)}.")
    if not isinstance(weight_shape, Sequence) or len(weight_shape) not in (3, 4):
        raise InvalidValueError(
            f"weight has shape {weight_shape}; expected (out_channels, in_channels / groups) and "
            "one or two kernel sizes."
        )
    outputs, inputs, *kernel = weight_shape
    channels = whole("weight's input channels", inputs) * whole("groups", options.get("groups", 1))
    padding = options.get("padding")
    if not (isinstance(padding, str) and padding in ("same", "valid")):
        return Geometry.of(channels, outputs, kernel, **options)
    form = Geometry.of(channels, outputs, kernel, **{**options, "padding": 0})
    if padding == "valid":
        return form
    if max(form.stride) > 1:
        raise InvalidValueError(f"stride is {form.stride}; expected 1 with padding='same'.")
    totals = ((k - 1) * d for k, d in zip(form.kernel, form.dilation, strict=True))
    sides = [(total // 2, total - total // 2) for total in totals]
    return Geometry.of(channels, outputs, kernel, **{**options, "padding": sides})


def result_shape(input_shape: Sequence[int], form: Geometry) -> tuple[int, ...]:
    rank = 2 + len(form.kernel)
    if len(input_shape) != rank or input_shape[1] != form.in_channels:
        raise InvalidValueError(
            f"The input has shape {tuple(input_shape)}; expected {rank} dimensions and "
            f"{form.in_channels} channels for a weight of {form.weight_shape} in "
            f"{form.groups} group(s)."
        )
    padded = [size + sum(sides) for size, sides in zip(input_shape[2:], form.padding, strict=True)]
    spans = [(k - 1) * d + 1 for k, d in zip(form.kernel, form.dilation, strict=True)]
    if any(size < span for size, span in zip(padded, spans, strict=True)):
        raise InvalidValueError(
            f"The input has spatial size {tuple(input_shape[2:])}, which is {tuple(padded)} when "
            f"padded; expected at least {tuple(spans)}, the span of the kernel {form.kernel}."
        )
    sizes = ((p - span) // s + 1 for p, span, s in zip(padded, spans, form.stride, strict=True))
    return input_shape[0], form.out_channels, *sizes


def geometry_of(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    options: Mapping[str, Any],
    dout: Any = None,
) -> Geometry:
    """The geometry, once the shapes are known to agree with it."""
    form = form_of(weight_shape, options)
    if not isinstance(input_shape, Sequence):
        raise InvalidTypeError(f"input_shape is {input_shape!r}; expected a tuple of sizes.")
    expected = result_shape([whole("input_shape", size, 0) for size in input_shape], form)
    if dout is not None and (found := tuple(library("dout", dout).shape(dout))) != expected:
        raise InvalidValueError(
            f"dout has shape {found}; expected {expected} for an input of {tuple(input_shape)} and "
            f"a weight of {form.weight_shape}."
        )
    return form


def memory_order(image: Any) -> tuple[int, ...]:
    axes = range(len(library("x", image).shape(image)))
    return (0, *axes[2:], 1) if layout_of(image) == LAST else tuple(axes)


def dense_need(
    op: str, name: str, image: Any, form: Geometry, weight_dtype: str, bias_dtype: str | None = None
) -> Need:
    device, dtype = library(name, image).device(name, image), float_dtype(name, image)
    layout = layout_of(image) or FIRST
    return Need(
        op, device, dtype, form.kernel[-1], layout, 1, weight_dtype, bias_dtype, geometry=form
    )

"""Dense convolution with autograd, and its two gradients."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..runtime.dense import GeometryOptions, geometry_of
from . import onnx
from .elementwise import dtype_name
from .functions import Function
from .operators import register
from .watchers import Options, Tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Each of the three functions is bilinear, and its derivatives are the other two.


def _out(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    tensors = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    return Conv.of(None)(tensors, {"geometry": options["geometry"]})["out"]


def _dx(dout: Tensor, weight: Tensor, shape: Sequence[int], options: Options) -> Tensor:
    own = {"geometry": options["geometry"], "shape": shape}
    return BackwardData.of(None)({"dout": dout, "weight": weight}, own)["dx"]


def _dweight(
    x: Tensor, dout: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Tensors:
    """By the names of `weight` and `bias`, whose shapes and dtypes they have."""
    own = {"geometry": options["geometry"], "shape": weight.shape}
    own["weight_dtype"] = dtype_name(weight)
    own["bias_dtype"] = None if bias is None else dtype_name(bias)
    results = BackwardWeight.of(None)({"x": x, "dout": dout}, own)
    return {name.removeprefix("d"): gradient for name, gradient in results.items()}


def _or_zeros(values: Tensors, name: str, like: Tensor) -> Tensor:
    return values[name] if name in values else torch.zeros_like(like)


class _ByRows(Function):
    """Each row of the result's batch comes from that row of the first tensor."""

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        """A mapped axis of that tensor alone becomes more rows."""
        (first,) = self.operation.placed
        if list(names) != [first]:
            return super().mapped(tensors, options, names, size)
        rows = tensors[first].flatten(0, 1)
        if shape := options.get("shape"):
            options = {**options, "shape": (len(rows), *shape[1:])}
        results = self(tensors | {first: rows}, options)
        return {name: y.unflatten(0, tensors[first].shape[:2]) for name, y in results.items()}


@register
class Conv(_ByRows):
    name = "conv"

    def in_onnx(self, tensors: Tensors, options: Options) -> Tensors:
        return onnx.conv(tensors, geometry_of(tensors["weight"].shape, options["geometry"]))

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        x, weight, dout = tensors["x"], tensors["weight"], incoming["out"]
        found = {}
        if "x" in wanted:
            found["x"] = _dx(dout, weight, x.shape, options)
        if "weight" in wanted or "bias" in wanted:
            found |= _dweight(x, dout, weight, tensors.get("bias"), options)
        return found

    def tangents(self, tensors: Tensors, options: Options, moves: Tensors) -> Tensors:
        x, weight = tensors["x"], tensors["weight"]
        tangent = _out(_or_zeros(moves, "x", x), weight, moves.get("bias"), options)
        if "weight" in moves:
            tangent = tangent + _out(x, moves["weight"], None, options)
        return {"out": tangent}


@register
class BackwardData(_ByRows):
    name = "conv-backward-data"

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        dout, weight, ddx = tensors["dout"], tensors["weight"], incoming["dx"]
        found = {"dout": _out(ddx, weight, None, options)}
        return found | _dweight(ddx, dout, weight, None, options)

    def tangents(self, tensors: Tensors, options: Options, moves: Tensors) -> Tensors:
        terms = [self(tensors | {name: move}, options)["dx"] for name, move in moves.items()]
        return {"dx": sum(terms[1:], terms[0])}


@register
class BackwardWeight(Function):
    name = "conv-backward-weight"

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        x, dout = tensors["x"], tensors["dout"]
        ddweight = incoming.get("dweight")
        if ddweight is None:
            ddweight = torch.zeros_like(self.empty_results(tensors, options)["dweight"])
        return {
            "x": _dx(dout, ddweight, x.shape, options),
            "dout": _out(x, ddweight, incoming.get("dbias"), options),
        }

    def tangents(self, tensors: Tensors, options: Options, moves: Tensors) -> Tensors:
        results = self(tensors | {"dout": _or_zeros(moves, "dout", tensors["dout"])}, options)
        if "x" in moves:
            moved = self(tensors | {"x": moves["x"]}, options)
            results["dweight"] = results["dweight"] + moved["dweight"]
        return results


_conv, _data, _weight = (kind.of(None).entry for kind in (Conv, BackwardData, BackwardWeight))


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **geometry: Unpack[GeometryOptions]
) -> Tensor:
    """Dense convolution, over one or two spatial axes. It is differentiable.

    Args:
        x: (B, in_channels, L) or (B, in_channels, H, W), in either memory format. As in
            PyTorch, the batch may be left out.
        weight: (out_channels, in_channels / groups, *kernel).
        bias: (out_channels,).
        **geometry: stride=1, padding=0, dilation=1, groups=1 and flip=False. padding may be
            "causal", "same", "valid", or a (before, after) pair for each axis.

    Returns:
        (B, out_channels, ...), in the memory format of x.

    Example:
        >>> x, weight = torch.ones((1, 1, 3)), torch.ones((1, 1, 2))
        >>> convsmith.conv(x, weight)
        tensor([[[2., 2.]]])
    """
    if isinstance(x, Tensor) and isinstance(weight, Tensor) and x.ndim == weight.ndim - 1 > 1:
        return conv(x[None], weight, bias, **geometry)[0]
    y: Tensor = _conv(x, weight, bias, geometry=geometry)
    return y


def conv_backward_data(
    dout: Tensor, weight: Tensor, input_shape: Sequence[int], **geometry: Unpack[GeometryOptions]
) -> Tensor:
    """The gradient of `conv` by its x.

    Args:
        dout: (B, out_channels, ...): the gradient of the result.
        weight: (out_channels, in_channels / groups, *kernel).
        input_shape: The shape of x.
        **geometry: As in `conv`.

    Returns:
        dx, of input_shape.

    Example:
        >>> dout = weight = torch.ones((1, 1, 2))
        >>> convsmith.conv_backward_data(dout, weight, (1, 1, 3))
        tensor([[[1., 2., 1.]]])
    """
    dx: Tensor = _data(dout, weight, geometry=geometry, shape=input_shape)
    return dx


def conv_backward_weight(
    x: Tensor, dout: Tensor, weight_shape: Sequence[int], **geometry: Unpack[GeometryOptions]
) -> Tensor:
    """The gradient of `conv` by its weight.

    Args:
        x: (B, in_channels, ...).
        dout: (B, out_channels, ...): the gradient of the result.
        weight_shape: (out_channels, in_channels / groups, *kernel).
        **geometry: As in `conv`.

    Returns:
        dweight, of weight_shape, in the dtype of x.

    Example:
        >>> x, dout = torch.ones((1, 1, 3)), torch.ones((1, 1, 2))
        >>> convsmith.conv_backward_weight(x, dout, (1, 1, 2))
        tensor([[[2., 2.]]])
    """
    dweight: Tensor = _weight(x, dout, geometry=geometry, shape=weight_shape)
    return dweight

"""Dense convolution with autograd, and its two gradients."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..runtime.dense import GeometryOptions, geometry_of, memory_order, result_shape
from ..runtime.plans import operation
from . import onnx
from .calls import TorchCall
from .direct import public_entry
from .dispatch import dispatch
from .duals import plus
from .functions import Function, Operator, kernel
from .internals import constant_when_compiled
from .provider import Tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Options:
    # As integers: groups, flip, and for each axis its stride, dilation and two paddings.
    geometry: Sequence[int]
    # Of the result of a gradient function, and the dtypes of a weight gradient's two results.
    shape: Sequence[int] = ()
    dtype: torch.dtype | None = None
    bias_dtype: torch.dtype | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """The geometry, as `conv` takes it."""
        code = self.geometry
        return {
            "groups": code[0],
            "flip": code[1],
            "stride": code[2::4],
            "dilation": code[3::4],
            "padding": list(zip(code[4::4], code[5::4], strict=True)),
        }


def _encode(weight_shape: tuple[int, ...], keywords: Mapping[str, Any]) -> tuple[int, ...]:
    g = geometry_of(weight_shape, keywords)
    code = [g.groups, int(g.flip)]
    for stride, dilation, (before, after) in zip(g.stride, g.dilation, g.padding, strict=True):
        code += [stride, dilation, before, after]
    return tuple(code)


constant_when_compiled(_encode)


def _image(like: Tensor, shape: Sequence[int]) -> Tensor:
    order = memory_order(like.shape, like.stride())
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _flops(out_shape: Sequence[int], weight_shape: Sequence[int]) -> int:
    return int(2 * math.prod(out_shape) * math.prod(weight_shape[1:]))


# Each of the three functions is bilinear, and its derivatives are the other two.


def _out(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    tensors = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    return _conv(tensors, Options(options.geometry))["out"]


def _dx(dout: Tensor, weight: Tensor, shape: Sequence[int], options: Options) -> Tensor:
    return _data({"dout": dout, "weight": weight}, Options(options.geometry, shape))["dx"]


def _dweight(
    x: Tensor, dout: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> Tensors:
    """By the names of `weight` and `bias`, whose shapes and dtypes they have."""
    bias_dtype = None if bias is None else bias.dtype
    wanted = Options(options.geometry, weight.shape, weight.dtype, bias_dtype)
    results = _weight({"x": x, "dout": dout}, wanted)
    return {name.removeprefix("d"): gradient for name, gradient in results.items()}


def _or_zeros(values: Tensors, name: str, like: Tensor) -> Tensor:
    return values[name] if name in values else torch.zeros_like(like)


class _Conv(Function[Options]):
    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        return conv_operator

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        return ["out"]

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        return {"out": kernel("conv")(**tensors, geometry=options.keywords)}

    def _out_shape(self, tensors: Tensors, options: Options) -> Sequence[int]:
        geometry = geometry_of([*map(int, tensors["weight"].shape)], options.keywords)
        return result_shape(tensors["x"].shape, geometry)

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        return {"out": _image(tensors["x"], self._out_shape(tensors, options))}

    def flops(self, tensors: Tensors, options: Options) -> int:
        return _flops(self._out_shape(tensors, options), tensors["weight"].shape)

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        if "out" not in incoming:
            return {}
        x, weight, dout = tensors["x"], tensors["weight"], incoming["out"]
        found = {}
        if "x" in wanted:
            found["x"] = _dx(dout, weight, x.shape, options)
        if "weight" in wanted or "bias" in wanted:
            found |= _dweight(x, dout, weight, tensors.get("bias"), options)
        return found

    def tangents(self, tensors: Tensors, options: Options, steps: Tensors) -> Tensors:
        x, weight = tensors["x"], tensors["weight"]
        tangent = _out(_or_zeros(steps, "x", x), weight, steps.get("bias"), options)
        if "weight" in steps:
            tangent = tangent + _out(x, steps["weight"], None, options)
        return {"out": tangent}

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        """A mapped axis of x alone becomes more rows of its batch."""
        if list(names) != ["x"]:
            return super().mapped(tensors, options, names, size)
        x = tensors["x"]
        out = _out(x.flatten(0, 1), tensors["weight"], tensors.get("bias"), options)
        return {"out": out.unflatten(0, x.shape[:2])}


class _BackwardData(Function[Options]):
    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        return data_operator

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        return ["dx"]

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        run = kernel("conv-backward-data")
        return {"dx": run(**tensors, geometry=options.keywords, shape=options.shape)}

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        return {"dx": _image(tensors["dout"], options.shape)}

    def flops(self, tensors: Tensors, options: Options) -> int:
        return _flops(tensors["dout"].shape, tensors["weight"].shape)

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        if "dx" not in incoming:
            return {}
        dout, weight, ddx = tensors["dout"], tensors["weight"], incoming["dx"]
        return {"dout": _out(ddx, weight, None, options)} | _dweight(
            ddx, dout, weight, None, options
        )

    def tangents(self, tensors: Tensors, options: Options, steps: Tensors) -> Tensors:
        tangent = None
        for name, step in steps.items():
            tangent = plus(tangent, self(tensors | {name: step}, options)["dx"])
        assert tangent is not None
        return {"dx": tangent}

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        """A mapped axis of dout alone becomes more rows of its batch."""
        if list(names) != ["dout"]:
            return super().mapped(tensors, options, names, size)
        rows = tensors["dout"].flatten(0, 1)
        dx = _dx(rows, tensors["weight"], (len(rows), *options.shape[1:]), options)
        return {"dx": dx.unflatten(0, tensors["dout"].shape[:2])}


class _BackwardWeight(Function[Options]):
    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        return weight_operator

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        return ["dweight"] if options.bias_dtype is None else ["dweight", "dbias"]

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        results = self.empty_results(tensors, options)
        run = kernel("conv-backward-weight")
        run(**tensors, **results, geometry=options.keywords, shape=options.shape)
        return results

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        x = tensors["x"]
        results = {"dweight": x.new_empty(options.shape, dtype=options.dtype)}
        if options.bias_dtype is not None:
            results["dbias"] = x.new_empty(options.shape[0], dtype=options.bias_dtype)
        return results

    def flops(self, tensors: Tensors, options: Options) -> int:
        return _flops(tensors["dout"].shape, options.shape)

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        x, dout = tensors["x"], tensors["dout"]
        ddweight = incoming.get("dweight")
        if ddweight is None:
            ddweight = x.new_zeros(options.shape, dtype=options.dtype)
        return {
            "x": _dx(dout, ddweight, x.shape, options),
            "dout": _out(x, ddweight, incoming.get("dbias"), options),
        }

    def tangents(self, tensors: Tensors, options: Options, steps: Tensors) -> Tensors:
        results = self(tensors | {"dout": _or_zeros(steps, "dout", tensors["dout"])}, options)
        if "x" in steps:
            moved = self(tensors | {"x": steps["x"]}, options)
            results["dweight"] = results["dweight"] + moved["dweight"]
        return results


_conv = _Conv()
_data = _BackwardData()
_weight = _BackwardWeight()

conv_operator = Operator(
    "conv",
    "(Tensor x, Tensor weight, Tensor? bias, SymInt[] geometry) -> Tensor",
    ["out"],
    _conv,
    Options,
)
data_operator = Operator(
    "conv_backward_data",
    "(Tensor dout, Tensor weight, SymInt[] shape, SymInt[] geometry) -> Tensor",
    ["dx"],
    _data,
    Options,
)
weight_operator = Operator(
    "conv_backward_weight",
    "(Tensor x, Tensor dout, SymInt[] shape, SymInt[] geometry, ScalarType dtype, "
    "ScalarType? bias_dtype) -> (Tensor, Tensor)",
    ["dweight", "dbias"],
    _weight,
    Options,
)


def _geometry(call: TorchCall, weight_shape: Sequence[int]) -> tuple[int, ...]:
    if torch.compiler.is_compiling():
        # A kernel is built for one weight shape. `range` makes Dynamo take a size for a constant.
        weight_shape = tuple([range(size).stop for size in weight_shape])
    return _encode(weight_shape, call.options["geometry"])  # type: ignore[arg-type]


def _run_conv(call: TorchCall) -> Tensors:
    options = Options(_geometry(call, call.tensors["weight"].shape))
    if onnx.exporting():
        return onnx.conv(call.tensors, options.keywords)
    return _conv(call.tensors, options)


def _run_data(call: TorchCall) -> Tensors:
    onnx.refuse("conv_backward_data")
    geometry = _geometry(call, call.tensors["weight"].shape)
    return _data(call.tensors, Options(geometry, call.options["shape"]))


def _run_weight(call: TorchCall) -> Tensors:
    onnx.refuse("conv_backward_weight")
    shape = call.options["shape"]
    return _weight(call.tensors, Options(_geometry(call, shape), shape, call.tensors["x"].dtype))


def _dispatch_conv(**arguments: Any) -> Tensor:
    return dispatch("conv", arguments, _run_conv)["out"]


def _dispatch_data(**arguments: Any) -> Tensor:
    return dispatch("conv-backward-data", arguments, _run_data)["dx"]


def _dispatch_weight(**arguments: Any) -> Tensor:
    return dispatch("conv-backward-weight", arguments, _run_weight)["dweight"]


_call_conv = public_entry(operation("conv"), _dispatch_conv)
_call_data = public_entry(operation("conv-backward-data"), _dispatch_data)
_call_weight = public_entry(operation("conv-backward-weight"), _dispatch_weight)


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **geometry: Unpack[GeometryOptions]
) -> Tensor:
    """Dense convolution, over one or two spatial axes. It is differentiable.

    Args:
        x: (B, in_channels, L) or (B, in_channels, H, W), in either memory format.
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
    y: Tensor = _call_conv(x, weight, bias, geometry=geometry)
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
    dx: Tensor = _call_data(dout, weight, geometry=geometry, shape=input_shape)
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
    dweight: Tensor = _call_weight(x, dout, geometry=geometry, shape=weight_shape)
    return dweight

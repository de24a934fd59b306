"""Dense convolution with autograd, and its two gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.dense import form_of, memory_order, result_shape
from ..runtime.plans import OPERATIONS
from . import onnx
from .direct import direct
from .internals import constant_when_compiled
from .provider import kernels, require_tensors
from .transforms import Function, one_by_one, refuse_tangents, save, transformable


def _encode(weight_shape: tuple[int, ...], options: dict[str, Any]) -> tuple[int, ...]:
    """Operators take the geometry as integers: groups, flip, then four for each axis."""
    g = form_of(weight_shape, options)
    axes = zip(g.stride, g.dilation, g.padding, strict=True)
    return (
        g.groups,
        g.flip,
        *(n for stride, dilation, sides in axes for n in (stride, dilation, *sides)),
    )


constant_when_compiled(_encode)


def _decode(code: Sequence[int]) -> dict[str, Any]:
    padding = list(zip(code[4::4], code[5::4], strict=True))
    return {
        "groups": code[0],
        "flip": code[1],
        "stride": code[2::4],
        "dilation": code[3::4],
        "padding": padding,
    }


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[int]) -> Tensor:
    refuse_tangents()
    y: Tensor = kernels.conv(x, weight, bias, **_decode(geometry))
    return y


def _backward_data(
    dout: Tensor, weight: Tensor, shape: Sequence[int], geometry: Sequence[int]
) -> Tensor:
    refuse_tangents()
    dx: Tensor = kernels.conv_backward_data(dout, weight, shape, **_decode(geometry))
    return dx


def _new_gradients(
    x: Tensor,
    dout: Tensor,
    shape: Sequence[int],
    geometry: Sequence[int],
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(shape, dtype=dtype), x.new_empty(
        shape[0] if bias_dtype else 0, dtype=bias_dtype
    )


def _backward_weight(
    x: Tensor,
    dout: Tensor,
    shape: Sequence[int],
    geometry: Sequence[int],
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    refuse_tangents()
    dweight, dbias = _new_gradients(x, dout, shape, geometry, dtype, bias_dtype)
    kernels._entry("conv-backward-weight")(
        x, dout, dweight, dbias if bias_dtype else None, geometry=_decode(geometry), shape=shape
    )
    return dweight, dbias


conv_op = torch.library.custom_op("convsmith::conv", _conv, mutates_args=())
data_op = torch.library.custom_op("convsmith::conv_backward_data", _backward_data, mutates_args=())
weight_op = torch.library.custom_op(
    "convsmith::conv_backward_weight", _backward_weight, mutates_args=()
)


def _image(like: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty_permuted(shape, memory_order(like), dtype=like.dtype, device=like.device)


@conv_op.register_fake
def _conv_shape(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[int]) -> Tensor:
    return _image(x, result_shape(x.shape, form_of([*map(int, weight.shape)], _decode(geometry))))


data_op.register_fake(lambda dout, weight, shape, geometry: _image(dout, shape))
weight_op.register_fake(_new_gradients)


# Each of the three is bilinear, and its derivatives are the other two.


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    save(ctx, *inputs[:2])
    ctx.rest = inputs[2:]


def _remember_conv(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, weight, bias, ctx.geometry = inputs
    save(ctx, x, weight)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _differentiate_conv(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    dx = dweight = dbias = None
    if ctx.needs_input_grad[0]:
        dx = _data(dout, weight, x.shape, ctx.geometry)
    if any(ctx.needs_input_grad[1:3]):
        dweight, dbias = _weight(x, dout, weight.shape, ctx.geometry, weight.dtype, ctx.bias_dtype)
    return dx, dweight, dbias if ctx.bias_dtype else None, None


def _differentiate_data(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    (dout, weight), (_, geometry) = ctx.saved_tensors, ctx.rest
    dweight, _ = _weight(ddx, dout, weight.shape, geometry, weight.dtype, None)
    return _output(ddx, weight, None, geometry), dweight, None, None


def _differentiate_weight(ctx: Any, ddweight: Tensor, ddbias: Tensor) -> tuple[Tensor | None, ...]:
    (x, dout), (_, geometry, _, bias_dtype) = ctx.saved_tensors, ctx.rest
    ddout = _output(x, ddweight, ddbias if bias_dtype else None, geometry)
    return _data(dout, ddweight, x.shape, geometry), ddout, None, None, None, None


def _conv_tangent(ctx: Any, tx: Tensor, tweight: Tensor, tbias: Tensor | None, _: Any) -> Any:
    x, weight = ctx.saved_tensors
    return _output(tx, weight, tbias, ctx.geometry) + _output(x, tweight, None, ctx.geometry)


def _data_tangent(ctx: Any, tdout: Tensor, tweight: Tensor, *_: Any) -> Any:
    dout, weight = ctx.saved_tensors
    return _data(tdout, weight, *ctx.rest) + _data(dout, tweight, *ctx.rest)


def _weight_tangents(ctx: Any, tx: Tensor, tdout: Tensor, *_: Any) -> Any:
    x, dout = ctx.saved_tensors
    dweight, dbias = _weight(x, tdout, *ctx.rest)
    return dweight + _weight(tx, dout, *ctx.rest)[0], dbias


def _as_batch(call: Function, size: int, dims: Any, inputs: tuple[Any, ...]) -> Any:
    """A mapped axis of the first input alone becomes more rows of its batch."""
    if dims[0] is None or any(isinstance(dim, int) for dim in dims[1:]):
        return one_by_one(call, size, dims, inputs)
    image = inputs[0].movedim(dims[0], 0)
    return call(image.flatten(0, 1), *inputs[1:]).unflatten(0, image.shape[:2]), 0


def _map_conv(info: Any, dims: Any, *inputs: Any) -> Any:
    return _as_batch(_output, info.batch_size, dims, inputs)


def _map_data(info: Any, dims: Any, *inputs: Any) -> Any:
    def call(dout: Tensor, weight: Tensor, shape: Sequence[int], geometry: Any) -> Any:
        return _data(dout, weight, (dout.shape[0], *shape[1:]), geometry)

    return _as_batch(call, info.batch_size, dims, inputs)


def _map_weight(info: Any, dims: Any, *inputs: Any) -> Any:
    return one_by_one(_weight, info.batch_size, dims, inputs)


def _conv_for_onnx(x: Tensor, weight: Tensor, bias: Any, geometry: Sequence[int]) -> Tensor:
    return onnx.conv(x, weight, bias, _decode(geometry))


_output: Function = transformable(
    conv_op, _remember_conv, _differentiate_conv, _conv_tangent, _map_conv, _conv_for_onnx
)
_data: Function = transformable(data_op, _remember, _differentiate_data, _data_tangent, _map_data)
_weight: Function = transformable(
    weight_op, _remember, _differentiate_weight, _weight_tangents, _map_weight
)


def _constant(shape: Sequence[int]) -> tuple[int, ...]:
    """A kernel is built for one weight shape, so under torch.compile that is not dynamic."""
    return tuple([range(size).stop for size in shape]) if torch.compiler.is_compiling() else shape  # type: ignore[return-value]


def _dispatch_conv(x: Tensor, weight: Tensor, bias: Any, geometry: Any, **unused: Any) -> Any:
    require_tensors({"x": x, "weight": weight}, bias=bias)
    return _output(x, weight, bias, _encode(_constant(weight.shape), geometry))


def _dispatch_data(dout: Tensor, weight: Tensor, shape: Any, geometry: Any, **unused: Any) -> Any:
    require_tensors({"dout": dout, "weight": weight})
    return _data(dout, weight, shape, _encode(_constant(weight.shape), geometry))


def _dispatch_weight(x: Tensor, dout: Tensor, shape: Any, geometry: Any, **unused: Any) -> Any:
    require_tensors({"x": x, "dout": dout})
    return _weight(x, dout, shape, _encode(_constant(shape), geometry), x.dtype, None)[0]


_call_conv = direct(OPERATIONS["conv"], _dispatch_conv)
_call_data = direct(OPERATIONS["conv-backward-data"], _dispatch_data)
_call_weight = direct(OPERATIONS["conv-backward-weight"], _dispatch_weight)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **geometry: Any) -> Tensor:
    """Dense convolution. `geometry` is stride, padding, dilation, groups and flip."""
    y: Tensor = _call_conv(x, weight, bias, geometry=geometry)
    return y


def conv_backward_data(
    dout: Tensor, weight: Tensor, input_shape: Sequence[int], **geometry: Any
) -> Tensor:
    """The gradient of `conv` for an x of `input_shape`."""
    dx: Tensor = _call_data(dout, weight, geometry=geometry, shape=input_shape)
    return dx


def conv_backward_weight(
    x: Tensor, dout: Tensor, weight_shape: Sequence[int], **geometry: Any
) -> Tensor:
    """The gradient of `conv` for a weight of `weight_shape`, in the dtype of x."""
    dweight: Tensor = _call_weight(x, dout, geometry=geometry, shape=weight_shape)
    return dweight

"""Routing a depthwise `torch.nn.Conv1d` to convsmith.

Only the step that convolves is replaced, on that instance. The layer's `forward` still runs and
still reads its `weight`, so hooks, parametrisations and the state dict do not notice. A call that
no kernel serves goes to PyTorch's own step, with a warning.

Pickles of patched models name `_Convolve`.
"""

from __future__ import annotations

import logging
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv1d, Module

from ..core.spec import DTYPES, MAX_EXTENT, MAX_HISTORY, MAX_WIDTH
from ..ops.causal import causal_conv1d_fn
from ..ops.dense import conv
from ..ops.fused import Fused
from ..ops.internals import CONVOLVING_METHOD, PADDING_ATTRIBUTE
from ..ops.watchers import PLAIN_TYPES, eager

# From a stride of 4 on, PyTorch's CPU kernel is about as fast, and faster on short inputs.
_MAX_STRIDE = 3
_FEW_THREADS = 2
# All that PyTorch's step reads of a layer.
_GEOMETRY = ("stride", "padding", "dilation", "groups", "padding_mode", PADDING_ATTRIBUTE)
_DTYPES = tuple(getattr(torch, name) for name in DTYPES)


def _single(size: Any) -> Any:
    """PyTorch takes a number in place of a tuple of one."""
    return size[0] if isinstance(size, (tuple, list)) and len(size) == 1 else size


def _why_not_geometry(layer: Any, width: int) -> str | None:
    stride, dilation, padding = map(_single, (layer.stride, layer.dilation, layer.padding))
    if not 1 <= width <= MAX_WIDTH:
        return f"its width is {width}, and the kernels stop at {MAX_WIDTH}"
    if type(stride) is int and stride > _MAX_STRIDE:
        return f"at its stride of {stride}, convsmith can be slower"
    steps_fit = all(type(step) is int and 1 <= step <= MAX_EXTENT for step in (stride, dilation))
    padding_fits = padding in ("same", "valid") or (type(padding) is int and padding >= 0)
    if not (steps_fit and padding_fits):
        return f"it has stride {stride!r}, dilation {dilation!r} and padding {padding!r}"
    return None


def _why_not_tensor(tensor: Tensor) -> str | None:
    if tensor.dtype not in _DTYPES or (tensor.dtype == torch.float64 and tensor.is_cuda):
        return f"there is no kernel for {tensor.dtype} on {tensor.device.type}"
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"there is no kernel for {tensor.device.type}"
    return None


def _is_ordinary(tensor: object) -> bool:
    """Other subclasses, and the proxies of `torch.fx`, know PyTorch's convolution and not ours."""
    if not isinstance(tensor, Tensor):
        return False
    if type(tensor) in PLAIN_TYPES:
        return tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor", "DTensor")


def _under_autocast(tensor: Tensor) -> Tensor:
    """As autocast converts an argument of PyTorch's convolution."""
    device = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _why_not_call(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    tensors = [tensor for tensor in (x, weight, bias) if tensor is not None]
    for tensor in tensors:
        if reason := _why_not_tensor(tensor):
            return reason
    if any((tensor.dtype, tensor.device) != (x.dtype, x.device) for tensor in tensors):
        return "its tensors differ in dtype or device"
    if x.dim() not in (2, 3) or weight.dim() != 3 or weight.shape[:2] != (layer.groups, 1):
        return f"an input of {x.dim()} dimensions and a weight of {weight.shape} are not depthwise"
    # While torch.jit traces, a size is a tensor.
    return _why_not_geometry(layer, int(weight.shape[2]))


class _Convolve:
    """Stands in for the layer's method, and has its parameters."""

    def __init__(self, layer: Conv1d) -> None:
        self.__setstate__({"layer": layer})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The layer holds this, so a strong reference would keep both until the collector runs.
        self._layer = weakref.ref(state["layer"])
        # For a shallow copy that outlives the layer. While unpickling, the layer is empty.
        known = vars(state["layer"])
        self._geometry = state.get("geometry") or {n: known[n] for n in _GEOMETRY if n in known}
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self._layer() or Module(), "geometry": self._geometry}

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer = self._layer()
        if layer is None:
            layer = SimpleNamespace(**self._geometry)
        given = [tensor for tensor in (input, weight, bias) if tensor is not None]
        if odd := [tensor for tensor in given if not _is_ordinary(tensor)]:
            reason: str | None = f"it got a {type(odd[0]).__name__} that is not a plain tensor"
        else:
            x, taps = _under_autocast(input), _under_autocast(weight)
            shift = None if bias is None else _under_autocast(bias)
            if not (reason := _why_not_call(layer, x, taps, shift)):
                return _convolve(layer, x, taps, shift)
        if not torch.compiler.is_dynamo_compiling() and not self._warned:
            self._warned = True
            logging.getLogger("convsmith").warning(
                "convsmith leaves a call of a patched layer to PyTorch: %s.", reason
            )
        result: Tensor = getattr(Conv1d, CONVOLVING_METHOD)(layer, input, weight, bias)
        return result


def _with_tokens_adjacent(x: Tensor) -> Tensor:
    """Channel-last x or the result must be transposed. PyTorch transposes a matrix several times
    as fast as it copies three axes, but on one thread."""
    is_channel_last = eager(x) and x.is_cpu and x.numel() and x[0].T.is_contiguous()
    if is_channel_last and not x.is_contiguous() and torch.get_num_threads() <= _FEW_THREADS:
        return torch.stack([row.contiguous() for row in x])
    return x


def _with_lookahead(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, before: int, after: int
) -> Tensor:
    """By the causal kernels, which give as many tokens as they get. They pad `ahead` taps' worth
    after those, and the rest of the history before them. Other padding is added, or cut off."""
    width = int(weight.shape[1])
    ahead = min(after // dilation, width - 1)
    extra_before = before - (width - 1 - ahead) * dilation
    extra_after = after - ahead * dilation
    if extra_before > 0 or extra_after > 0:
        x = torch.nn.functional.pad(x, (max(extra_before, 0), extra_after))
    x = _with_tokens_adjacent(x)
    if ahead:
        y = Fused(f"conv(x, ahead={ahead})")(x, weight, bias, dilation=dilation)
    else:
        y = causal_conv1d_fn(x, weight, bias, dilation=dilation)
    assert isinstance(y, Tensor)
    # PyTorch's output is contiguous whatever its input is, and a model may count on that.
    return (y[..., -extra_before:] if extra_before < 0 else y).contiguous()


def _convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() == 2:
        return _convolve(layer, x[None], weight, bias)[0]
    padding = _single(layer.padding)
    if layer.padding_mode != "zeros":
        x = torch.nn.functional.pad(x, getattr(layer, PADDING_ATTRIBUTE), layer.padding_mode)
        padding = 0
    stride, dilation = _single(layer.stride), _single(layer.dilation)
    history = (int(weight.shape[2]) - 1) * dilation
    sides = {"same": (history // 2, history - history // 2), "valid": (0, 0)}.get(padding)
    before, after = sides or (padding, padding)
    fits = x.shape[1] == layer.groups and x.shape[2] + before + after > history
    if stride == 1 and history <= MAX_HISTORY and fits:
        return _with_lookahead(x, weight[:, 0], bias, dilation, before, after)
    return conv(
        x.contiguous(),
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=layer.groups,
    )


def is_depthwise(layer: Module) -> bool:
    return isinstance(layer, Conv1d) and layer.groups == layer.in_channels == layer.out_channels


def is_served(layer: Module) -> bool:
    return isinstance(vars(layer).get(CONVOLVING_METHOD), _Convolve)


def why_not(layer: Any) -> str | None:
    """The reason to leave a depthwise layer alone, if there is one."""
    replaced = CONVOLVING_METHOD in vars(layer) and not is_served(layer)
    if replaced or getattr(type(layer), CONVOLVING_METHOD) is not getattr(
        Conv1d, CONVOLVING_METHOD
    ):
        return "it convolves in a way of its own"
    # Reading `layer.weight` would run its parametrisation, which may change a buffer.
    stored = next(iter([*layer.parameters(), *layer.buffers()]), None)
    reason = None if stored is None else _why_not_tensor(stored)
    return reason or _why_not_geometry(layer, _single(layer.kernel_size))


def serve(layer: Any) -> None:
    vars(layer)[CONVOLVING_METHOD] = _Convolve(layer)


def restore(layer: Module) -> None:
    if is_served(layer):
        del vars(layer)[CONVOLVING_METHOD]

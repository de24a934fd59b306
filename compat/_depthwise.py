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
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import Conv1d, Module

from ..core.errors import InvalidValueError
from ..core.spec import DTYPES, MAX_HISTORY, MAX_WIDTH
from ..ops.causal import causal_conv1d_fn
from ..ops.fused import Fused
from ..ops.internals import CONVOLVING_METHOD, PADDING_ATTRIBUTE
from ..ops.watchers import PLAIN_TYPES, eager

# With more, a GPU's backward pass spills or has no template, and PyTorch's kernel can be faster.
_MAX_GPU_HISTORY = 31
_FEW_THREADS = 2
# All that PyTorch's step reads of a layer.
_GEOMETRY = ("stride", "padding", "dilation", "groups", "padding_mode", PADDING_ATTRIBUTE)
_DTYPES = tuple(getattr(torch, name) for name in DTYPES)


def _single(size: Any) -> Any:
    """PyTorch takes a number in place of a tuple of one."""
    return size[0] if isinstance(size, (tuple, list)) and len(size) == 1 else size


def _why_not_geometry(layer: Any, width: int, on_gpu: bool) -> str | None:
    stride, dilation, padding = map(_single, (layer.stride, layer.dilation, layer.padding))
    padding_fits = padding in ("same", "valid") or (type(padding) is int and padding >= 0)
    if not (type(dilation) is int and dilation >= 1 and padding_fits):
        return f"it has dilation {dilation!r} and padding {padding!r}"
    if stride != 1:
        return f"at its stride of {stride}, convsmith can be slower"
    return why_slower(width, dilation, on_gpu)


def why_slower(width: int, dilation: int, on_gpu: bool) -> str | None:
    if not 1 <= width <= MAX_WIDTH:
        return f"its width is {width}, and the kernels stop at {MAX_WIDTH}"
    if (history := (width - 1) * dilation) > (_MAX_GPU_HISTORY if on_gpu else MAX_HISTORY):
        return f"its taps span {history + 1} tokens, at which convsmith can be slower"
    return None


def why_unserved(tensor: Tensor) -> str | None:
    if tensor.dtype not in _DTYPES or (tensor.dtype == torch.float64 and tensor.is_cuda):
        return f"there is no kernel for {tensor.dtype} on {tensor.device.type}"
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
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
    device = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and tensor.device.type == device:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(torch.get_autocast_dtype(device)) if is_eligible else tensor
    return tensor


def _why_not_call(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    if reason := why_unserved(x):
        return reason
    if any(t is not None and (t.dtype, t.device) != (x.dtype, x.device) for t in (weight, bias)):
        return "its tensors differ in dtype or device"
    if x.dim() not in (2, 3) or weight.dim() != 3 or weight.shape[:2] != (layer.groups, 1):
        return f"an input of {x.dim()} dimensions and a weight of {weight.shape} are not depthwise"
    # While torch.jit traces, a size is a tensor.
    return _why_not_geometry(layer, int(weight.shape[2]), x.is_cuda)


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
    is_strided = not x.is_contiguous() and eager(x) and x.is_cpu
    if is_strided and x[0].T.is_contiguous() and torch.get_num_threads() <= _FEW_THREADS:
        return torch.stack([row.contiguous() for row in x])
    return x


def _taps_ahead(width: int, dilation: int, zeros_after: int) -> int:
    return min(zeros_after // dilation, width - 1)


def _formula(ahead: int) -> str | None:
    return f"conv(x, ahead={ahead})" if ahead else None


def _with_lookahead(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, before: int, after: int
) -> Tensor:
    """By the causal kernels, which give as many tokens as they get. They pad `ahead` taps' worth
    after those, and the rest of the history before them. Other padding is added, or cut off."""
    width = int(weight.shape[1])
    ahead = _taps_ahead(width, dilation, after)
    extra_before = before - (width - 1 - ahead) * dilation
    extra_after = after - ahead * dilation
    if extra_before > 0 or extra_after > 0:
        x = torch.nn.functional.pad(x, (max(extra_before, 0), extra_after))
    x = _with_tokens_adjacent(x)
    if formula := _formula(ahead):
        y = Fused(formula)(x, weight, bias, dilation=dilation)
    elif not before and width > 1:
        # With no padding in front, the first tokens are only the history of the others.
        past, tokens = x.split([-extra_before, x.shape[2] + extra_before], dim=2)
        return causal_conv1d_fn(tokens, weight, bias, None, past, dilation=dilation).contiguous()
    else:
        y = causal_conv1d_fn(x, weight, bias, dilation=dilation)
    assert isinstance(y, Tensor)
    # PyTorch's output is contiguous whatever its input is, and a model may count on that.
    return (y[..., -extra_before:] if extra_before < 0 else y).contiguous()


def zeros_of(padding: Any, history: int) -> tuple[int, int]:
    """How many PyTorch's `padding` puts before and after the tokens."""
    sides = {"same": (history // 2, history - history // 2), "valid": (0, 0)}
    return sides.get(padding) or (padding, padding)


def _zeros_around(layer: Any, history: int) -> tuple[int, int]:
    return zeros_of(_single(layer.padding) if layer.padding_mode == "zeros" else 0, history)


def formula_of(layer: Conv1d) -> str | None:
    """That of the kernel which serves it, unless that is the plain one."""
    width, dilation = layer.kernel_size[0], layer.dilation[0]
    _, after = _zeros_around(layer, (width - 1) * dilation)
    return _formula(_taps_ahead(width, dilation, after))


def _convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() == 2:
        return _convolve(layer, x[None], weight, bias)[0]
    if layer.padding_mode != "zeros":
        x = torch.nn.functional.pad(x, getattr(layer, PADDING_ATTRIBUTE), layer.padding_mode)
    dilation = _single(layer.dilation)
    history = (int(weight.shape[2]) - 1) * dilation
    before, after = _zeros_around(layer, history)
    if x.shape[1] != layer.groups or x.shape[2] + before + after <= history:
        raise InvalidValueError(
            f"The input has shape {tuple(x.shape)}; expected {layer.groups} channels, and at least "
            f"{history + 1 - before - after} tokens for the span of the kernel."
        )
    return _with_lookahead(x, weight.squeeze(1), bias, dilation, before, after)


def is_depthwise(layer: Module) -> TypeGuard[Conv1d]:
    return isinstance(layer, Conv1d) and layer.groups == layer.in_channels == layer.out_channels


def is_served(layer: Module) -> bool:
    return isinstance(vars(layer).get(CONVOLVING_METHOD), _Convolve)


def why_not(layer: Any) -> str | None:
    """The reason to leave a depthwise layer alone, if there is one."""
    is_replaced = CONVOLVING_METHOD in vars(layer) and not is_served(layer)
    method = getattr(type(layer), CONVOLVING_METHOD)
    if is_replaced or method is not getattr(Conv1d, CONVOLVING_METHOD):
        return "it convolves in a way of its own"
    # Reading `layer.weight` would run its parametrisation, which may change a buffer.
    stored = next(iter([*layer.parameters(), *layer.buffers()]), None)
    reason = None if stored is None else why_unserved(stored)
    return reason or _why_not_geometry(
        layer, _single(layer.kernel_size), stored is not None and stored.is_cuda
    )


def serve(layer: Any) -> None:
    vars(layer)[CONVOLVING_METHOD] = _Convolve(layer)


def restore(layer: Module) -> None:
    if is_served(layer):
        del vars(layer)[CONVOLVING_METHOD]

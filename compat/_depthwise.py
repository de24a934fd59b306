"""Routing a depthwise `torch.nn.Conv1d` to convsmith.

Only the step that convolves is replaced, on that instance. The layer's `forward` still runs and
still reads its `weight`, so hooks, parametrisations and the state dict do not notice.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv1d, Module

from ..core.spec import DTYPES, MAX_WIDTH
from ..ops.dense import conv
from ..ops.internals import CONVOLVING_METHOD

# From a stride of 4 on, PyTorch's CPU kernel is about as fast, and faster on short inputs.
_MAX_STRIDE = 3


class _Convolve:
    def __init__(self, layer: Conv1d) -> None:
        self.layer = layer

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer, device = self.layer, x.device.type
        if x.dim() == 2:
            return self(x[None], weight, bias)[0]
        autocast = not x.is_meta and torch.is_autocast_enabled(device)
        if autocast and weight.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
            x, weight, bias = (
                x.to(dtype),
                weight.to(dtype),
                bias if bias is None else bias.to(dtype),
            )
        padding: Any = layer.padding
        if isinstance(padding, str):
            total = (weight.shape[2] - 1) * layer.dilation[0] if padding == "same" else 0
            padding = total // 2, total - total // 2
        else:
            padding = padding[0], padding[0]
        if layer.padding_mode != "zeros":
            x, padding = torch.nn.functional.pad(x, padding, layer.padding_mode), 0
        geometry = {
            "stride": layer.stride[0],
            "dilation": layer.dilation[0],
            "groups": layer.groups,
        }
        # PyTorch's output is contiguous whatever its input is, and a model may count on that.
        return conv(x.contiguous(), weight, bias, padding=padding, **geometry)


def is_depthwise(layer: Module) -> bool:
    return isinstance(layer, Conv1d) and layer.groups == layer.in_channels == layer.out_channels


def _methods(layer: Module) -> Iterator[CodeType]:
    """The code of the methods that a layer's classes add to PyTorch's, but for `__init__`."""
    for kind in type(layer).__mro__:
        if not kind.__module__.startswith("torch."):
            for name, method in vars(kind).items():
                if name != "__init__" and inspect.isfunction(method):
                    yield inspect.unwrap(method).__code__


def _only_reads(parent: Module, name: str) -> bool:
    """Whether `parent` uses its child only as in `self.child.weight`, and never calls it."""
    attributes = [
        following.argval if following.opname == "LOAD_ATTR" else None
        for code in _methods(parent)
        for step, following in itertools.pairwise(dis.get_instructions(code))
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == name
    ]
    uses_forward = any(attribute in (None, "forward", "__call__") for attribute in attributes)
    return "weight" in attributes and not uses_forward


def is_called(parent: Module | None, name: str, layer: Module) -> bool:
    """Whether the layer's own convolution runs, as far as its code and its parent's tell."""
    if parent is not None and _only_reads(parent, name):
        return False
    own = inspect.unwrap(type(layer).forward).__code__.co_names
    convolves = not {"forward", CONVOLVING_METHOD}.isdisjoint(own)
    return convolves and getattr(type(layer), CONVOLVING_METHOD) is getattr(
        Conv1d, CONVOLVING_METHOD
    )


def why_not(layer: Any) -> str | None:
    """The reason to leave a depthwise layer alone, if there is one."""
    weight = next(layer.parameters())
    if layer.kernel_size[0] > MAX_WIDTH:
        return f"its width is {layer.kernel_size[0]}, and the kernels stop at {MAX_WIDTH}"
    if layer.stride[0] > _MAX_STRIDE:
        return f"at its stride of {layer.stride[0]}, convsmith can be slower"
    if str(weight.dtype).removeprefix("torch.") not in DTYPES:
        return f"there is no kernel for {weight.dtype}"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"there is no kernel for {weight.device.type}"
    return None


def serve(layer: Any) -> None:
    vars(layer)[CONVOLVING_METHOD] = _Convolve(layer)


def restore(layer: Module) -> None:
    if isinstance(vars(layer).get(CONVOLVING_METHOD), _Convolve):
        del vars(layer)[CONVOLVING_METHOD]

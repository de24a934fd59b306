"""ONNX's own operator for the convolution, `CausalConvWithState`, where the chosen opset has it.

PyTorch's exporter writes opset 18 and converts upwards, which fails on an operator that is newer.
So the node waits in a domain of ours, and moves to ONNX's when the converted model is optimised.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.formula import Formula
from . import internals
from .watchers import Tensors

_OPERATOR = "CausalConvWithState"
_DOMAIN = "convsmith"
_FIRST_OPSET = 27
_FIRST_OPSET_WITH_DILATION = 29
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ACTIVATIONS = {"conv(x)": "none", "silu(conv(x))": "silu"}
_INPUTS = ("x", "weight", "bias", "initial_states")


def fits(formula: Formula, tensors: Tensors, dilation: int) -> bool:
    first_opset = _FIRST_OPSET if dilation == 1 else _FIRST_OPSET_WITH_DILATION
    dtypes = {tensor.dtype for tensor in tensors.values()}
    return (
        formula.text in _ACTIVATIONS
        and tensors.keys() <= {*_INPUTS}
        and any(dtypes == {dtype} for dtype in _DTYPES)
        and internals.optimised_onnx_opset() >= first_opset
    )


@functools.cache
def _register_move() -> None:
    def move(node: Any, op: Any, state: Any) -> Any:
        return getattr(op, _OPERATOR)(*node.inputs, **node.attributes, _outputs=2)

    internals.when_optimising_onnx(_OPERATOR, _DOMAIN, move)


def convolve(formula: Formula, tensors: Tensors, dilation: int) -> tuple[Tensor, Tensor]:
    """The result and the final states."""
    _register_move()
    x, weight = tensors["x"], tensors["weight"]
    attributes: dict[str, Any] = {"activation": _ACTIVATIONS[formula.text]}
    if dilation != 1:
        attributes["dilation"] = dilation
    out, final = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::{_OPERATOR}",
        [x, weight[:, None], tensors.get("bias"), tensors.get("initial_states")],
        attributes,
        dtypes=[x.dtype, x.dtype],
        shapes=[x.shape, (*x.shape[:2], (weight.shape[1] - 1) * dilation)],
        version=1,
    )
    return out, final

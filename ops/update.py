"""`causal_conv1d_update`, and the operators that give it compilation and export."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..runtime.plans import OPERATIONS
from ..runtime.requests import is_silu
from . import onnx
from .direct import direct
from .provider import kernels, require_tensors, whole_when_traced
from .transforms import refuse_derivatives


def _update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    silu: bool,
    dilation: int,
    final_state_out: Tensor | None,
) -> Tensor:
    y: Tensor = kernels.update(
        x,
        conv_state,
        weight,
        bias,
        activation="silu" if silu else None,
        cache_seqlens=cache_seqlens,
        conv_state_indices=conv_state_indices,
        residual=residual,
        dilation=dilation,
        final_state_out=final_state_out,
    )
    return y


update_op = torch.library.custom_op("convsmith::update", _update, mutates_args=["conv_state"])
update_into_op = torch.library.custom_op(
    "convsmith::update_into", _update, mutates_args=["final_state_out"]
)
for _op in (update_op, update_into_op):
    _op.register_fake(lambda x, *others: torch.empty_like(x))


def _dispatch(
    x: Tensor, conv_state: Tensor, weight: Tensor, activation: Any, dilation: Any, **others: Any
) -> Any:
    require_tensors({"x": x, "conv_state": conv_state, "weight": weight}, **others)
    names = ("bias", "residual", "cache_seqlens", "conv_state_indices", "final_state_out")
    tensors = (x, conv_state, weight, *(others[name] for name in names))
    refuse_derivatives("causal_conv1d_update", *tensors)
    *inputs, final = (None if tensor is None else tensor.detach() for tensor in tensors)
    op: Any = onnx.update if onnx.exporting() else update_op if final is None else update_into_op
    return op(*inputs, is_silu(activation), whole_when_traced("dilation", dilation), final)


_call = direct(OPERATIONS["update"], _dispatch, differentiable=False)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    dilation: int = 1,
    final_state_out: Tensor | None = None,
) -> Tensor:
    """Continue from conv_state (slots, D, C) with x (B, D) or (B, D, L). It has no gradient.

    The state changes in place, or its new value goes to `final_state_out`.
    """
    y: Tensor = _call(
        x,
        conv_state,
        weight,
        bias,
        None,
        residual,
        cache_seqlens,
        conv_state_indices,
        final_state_out,
        activation,
        dilation,
    )
    return y

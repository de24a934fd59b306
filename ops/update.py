"""`causal_conv1d_update`. A decode step takes microseconds, so its eager path does little else."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, empty_like
from torch._C import (
    _are_functorch_transforms_active,
    _increment_version,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_compiling, is_dynamo_compiling

from ..core.errors import Error
from ..core.spec import whole
from ..runtime.requests import is_silu
from .provider import PLAIN_TYPES, eager, kernels, require_tensors

# Entry points by what the slow path would look at to choose one. The launcher checks the rest.
_KNOWN: dict[tuple[Any, ...], tuple[Any, bool]] = {}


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
    _op.register_fake(lambda x, *others: empty_like(x))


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
    key = None
    if (
        not is_dynamo_compiling()
        and type(x) is type(conv_state) is Tensor
        and type(weight) in PLAIN_TYPES
        and type(bias) in PLAIN_TYPES
        and not (_len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing())
    ):
        try:
            key = (
                x.is_cpu or x.device,
                x.dtype,
                conv_state.dtype,
                weight.dtype,
                weight.shape,
                None if bias is None else bias.dtype,
                activation,
                dilation,
            )
            run, silu = _KNOWN[key]
            out = empty_like(x)
            if cache_seqlens is conv_state_indices is residual is final_state_out is None:
                run(x, conv_state, weight, bias, out, silu)
            else:
                extras = residual, cache_seqlens, conv_state_indices, final_state_out
                run(x, conv_state, weight, bias, out, silu, False, *extras)
        except Error:
            raise
        except Exception:
            # A first call, or an argument that never reached the kernel: the rest tells which.
            pass
        else:
            _increment_version((conv_state if final_state_out is None else final_state_out,))
            return out
    options = {
        "residual": residual,
        "cache_seqlens": cache_seqlens,
        "conv_state_indices": conv_state_indices,
    }
    require_tensors(
        {"x": x, "conv_state": conv_state, "weight": weight},
        bias=bias,
        final_state_out=final_state_out,
        **options,
    )
    tensors = (x, conv_state, weight, bias, residual, cache_seqlens, conv_state_indices)
    if not eager(*tensors, final_state_out):
        dilation = dilation if is_compiling() else whole("dilation", dilation)
        detached = [None if t is None else t.detach() for t in (*tensors, final_state_out)]
        op = update_op if final_state_out is None else update_into_op
        result: Tensor = op(*detached[:-1], is_silu(activation), dilation, detached[-1])
        return result
    out = _update(*tensors, is_silu(activation), dilation, final_state_out)
    if key:
        state_dtype = str(conv_state.dtype).removeprefix("torch.")
        _KNOWN[key] = (
            kernels._causal("update", x, weight, bias, dilation, state_dtype).run,
            is_silu(activation),
        )
    return out

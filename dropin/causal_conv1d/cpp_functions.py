"""The functions without autograd, which mamba_ssm calls from its own fused operators."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.ops.causal import backward_op
from convsmith.ops.provider import eager, kernels


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    activation: Literal["silu"] | None = "silu" if silu_activation else None
    return causal_conv1d_fn(
        x,
        weight,
        bias,
        seq_idx,
        initial_states,
        final_states_out=final_states_out,
        activation=activation,
    )


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    if eager(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx):
        result, dweight, dbias, dinitial = kernels.backward(
            x,
            weight,
            bias,
            dout,
            activation="silu" if silu_activation else None,
            seq_idx=seq_idx,
            initial_states=initial_states,
            dfinal_states=dfinal_states,
            out=dx,
        )
    else:
        result, dweight, dbias, dinitial = backward_op(
            x,
            weight,
            bias,
            initial_states,
            seq_idx,
            None,
            dout,
            dfinal_states,
            bool(silu_activation),
            1,
        )
        result = result if dx is None else dx.copy_(result)
    return (
        result,
        dweight,
        None if bias is None else dbias,
        dinitial if return_dinitial_states else None,
    )


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    activation: Literal["silu"] | None = "silu" if silu_activation else None
    return causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )

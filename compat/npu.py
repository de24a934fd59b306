"""The fused convolution of Ascend's torch_npu. States are right-aligned: the newest row is last."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.spec import canonical, truth
from ..ops.serving import serve
from ..ops.watchers import require_tensors
from ..runtime.requests import shape_of

__all__ = ["npu_fused_causal_conv1d", "npu_fused_causal_conv1d_v2"]

_NONE = ("None", "none")


def _make(name: str, in_place: bool) -> Callable[..., Tensor]:
    def operator(
        x: Tensor,
        weight: Tensor,
        conv_states: Tensor,
        *,
        query_start_loc: Tensor | None = None,
        cache_indices: Tensor | None = None,
        initial_state_mode: Tensor | None = None,
        bias: Tensor | None = None,
        num_accepted_tokens: Tensor | None = None,
        activation: str | None = "None",
        pad_slot_id: int = -1,
        run_mode: int = 0,
        residual_connection: int = 0,
        max_query_len: int = -1,
        num_computed_tokens: Tensor | None = None,
        block_idx_first_scheduled_token: Tensor | None = None,
        block_idx_last_scheduled_token: Tensor | None = None,
        initial_state_idx: Tensor | None = None,
        block_size: int = 128,
        conv_mode: str = "default",
    ) -> Tensor:
        """x is (total, D) with `query_start_loc`, or (B, L, D); weight is (W, D); the pool is
        (slots, C, D). The `_v2` form writes its result into x."""
        require_tensors({"x": x, "weight": weight, "conv_states": conv_states})
        shape_of("x", x, (2, 3), "(tokens, channels) or (batch, length, channels)")
        ragged = x.ndim == 2
        shape_of("weight", weight, [2], "2 dimensions: (width, channels)")
        shape_of("conv_states", conv_states, [3], "3 dimensions: (slots, length, channels)")
        if ragged and query_start_loc is None:
            raise InvalidValueError(
                "query_start_loc is None; expected offsets, because x has 2 dimensions."
            )
        for name, tensor in (("weight", weight), ("conv_states", conv_states)):
            if tensor.shape[-1] != x.shape[-1]:
                raise InvalidValueError(
                    f"{name} has shape {tuple(tensor.shape)}; expected {x.shape[-1]} channels "
                    "on its last axis, as in x."
                )
        tokens = (x[None] if ragged else x).transpose(1, 2)
        y: Tensor = serve(
            tokens,
            conv_states.transpose(1, 2),
            weight.T,
            bias,
            activation=None if isinstance(activation, str) and activation in _NONE else activation,
            query_start_loc=query_start_loc if ragged else None,
            cache_indices=cache_indices,
            num_accepted_tokens=num_accepted_tokens,
            num_computed_tokens=num_computed_tokens,
            block_idx_first_scheduled_token=block_idx_first_scheduled_token,
            block_idx_last_scheduled_token=block_idx_last_scheduled_token,
            initial_state_idx=initial_state_idx,
            block_size=block_size,
            pad_slot_id=pad_slot_id,
            right_aligned=True,
            zero_first=canonical("conv_mode", conv_mode, ("default", "pangu")) == "pangu",
            residual=tokens if truth("residual_connection", residual_connection) else None,
            out=tokens if in_place else None,
        )
        return x if in_place else y[0].T if ragged else y.transpose(1, 2)

    operator.__name__ = operator.__qualname__ = name
    return operator


npu_fused_causal_conv1d = _make("npu_fused_causal_conv1d", in_place=False)
npu_fused_causal_conv1d_v2 = _make("npu_fused_causal_conv1d_v2", in_place=True)

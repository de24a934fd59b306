"""The functions without autograd, which mamba_ssm calls from its own fused operators."""

from convsmith.compat.causal_conv1d import (
    causal_conv1d_bwd_function,
    causal_conv1d_fwd_function,
    causal_conv1d_update_function,
)

__all__ = [
    "causal_conv1d_bwd_function",
    "causal_conv1d_fwd_function",
    "causal_conv1d_update_function",
]

"""convsmith's two functions, and references for them in plain PyTorch."""

from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.compat.causal_conv1d import causal_conv1d_ref, causal_conv1d_update_ref

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
]

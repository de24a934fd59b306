"""The last tokens of each packed sequence."""

from convsmith.compat.causal_conv1d import (
    causal_conv1d_varlen_states,
    causal_conv1d_varlen_states_ref,
)

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]

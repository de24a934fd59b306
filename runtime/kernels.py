"""The operations, on any DLPack tensors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import InvalidTypeError
from .fused import FusedKernels
from .sources import OneArtifact, Source


class Gradients(NamedTuple):
    dx: Any
    dweight: Any
    dbias: Any
    dinitial_states: Any


def load(folder: str | os.PathLike[str]) -> Kernels:
    """Open the artifact that `convsmith build --out folder` wrote."""
    if not isinstance(folder, (str, os.PathLike)):
        raise InvalidTypeError(f"folder is {folder!r}; expected a path.")
    return Kernels(OneArtifact(Path(folder)))


class Kernels:
    """What `convsmith.load` returns. Results are of the same library as the first argument."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._entry = source.entry

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle names the folder, and loads it again."""
        return Kernels, (self._source,)

    def fuse(self, formula: str) -> FusedKernels:
        """The kernels that were built with `--fuse formula`."""
        return FusedKernels(self._source, formula)

    def forward(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        seq_idx: Any = None,
        cu_seqlens: Any = None,
        lengths: Any = None,
        initial_states: Any = None,
        return_final_states: bool = False,
        final_states_out: Any = None,
        residual: Any = None,
        dilation: int = 1,
        out: Any = None,
    ) -> Any:
        """y, or (y, final_states) with `return_final_states`. x is (B, D, L) and weight (D, W)."""
        return self._entry("forward")(
            x,
            weight,
            bias,
            out,
            activation=activation,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            lengths=lengths,
            initial_states=initial_states,
            return_final_states=return_final_states,
            final_states_out=final_states_out,
            residual=residual,
            dilation=dilation,
        )

    def backward(
        self,
        x: Any,
        weight: Any,
        bias: Any,
        dout: Any,
        *,
        activation: str | None = None,
        seq_idx: Any = None,
        cu_seqlens: Any = None,
        lengths: Any = None,
        initial_states: Any = None,
        dfinal_states: Any = None,
        residual: Any = None,
        dilation: int = 1,
        out: Any = None,
    ) -> Gradients:
        """The gradients of `forward`; `out` takes dx. No gradient here depends on `residual`."""
        gradients = self._entry("backward")(
            x,
            weight,
            bias,
            dout,
            out,
            activation=activation,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            lengths=lengths,
            initial_states=initial_states,
            dfinal_states=dfinal_states,
            dilation=dilation,
        )
        return Gradients(*gradients)

    def update(
        self,
        x: Any,
        conv_state: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        cache_seqlens: Any = None,
        conv_state_indices: Any = None,
        residual: Any = None,
        dilation: int = 1,
        final_state_out: Any = None,
        out: Any = None,
    ) -> Any:
        """Continue from `conv_state` (slots, D, C), which changes in place."""
        return self._entry("update")(
            x,
            conv_state,
            weight,
            bias,
            out,
            activation=activation,
            dilation=dilation,
            residual=residual,
            cache_seqlens=cache_seqlens,
            conv_state_indices=conv_state_indices,
            final_state_out=final_state_out,
        )

    def serving(
        self,
        x: Any,
        conv_states: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        query_start_loc: Any = None,
        cache_indices: Any = None,
        has_initial_state: Any = None,
        num_accepted_tokens: Any = None,
        num_computed_tokens: Any = None,
        block_idx_first_scheduled_token: Any = None,
        block_idx_last_scheduled_token: Any = None,
        initial_state_idx: Any = None,
        block_size: int = 0,
        pad_slot_id: int = -1,
        null_block_id: int = -1,
        right_aligned: bool = False,
        start_empty: bool = False,
        zero_first: bool = False,
        retrieve_next_token: Any = None,
        retrieve_next_sibling: Any = None,
        retrieve_parent_token: Any = None,
        intermediate_conv_window: Any = None,
        intermediate_state_indices: Any = None,
        residual: Any = None,
        out: Any = None,
    ) -> Any:
        """One step of an inference engine's batch; docs/serving.md has the semantics."""
        return self._entry("serving")(
            x,
            conv_states,
            weight,
            bias,
            out,
            activation=activation,
            residual=residual,
            query_start_loc=query_start_loc,
            cache_indices=cache_indices,
            has_initial_state=has_initial_state,
            num_accepted_tokens=num_accepted_tokens,
            num_computed_tokens=num_computed_tokens,
            block_idx_first_scheduled_token=block_idx_first_scheduled_token,
            block_idx_last_scheduled_token=block_idx_last_scheduled_token,
            initial_state_idx=initial_state_idx,
            block_size=block_size,
            pad_slot_id=pad_slot_id,
            null_block_id=null_block_id,
            right_aligned=right_aligned,
            start_empty=start_empty,
            zero_first=zero_first,
            retrieve_next_token=retrieve_next_token,
            retrieve_next_sibling=retrieve_next_sibling,
            retrieve_parent_token=retrieve_parent_token,
            intermediate_conv_window=intermediate_conv_window,
            intermediate_state_indices=intermediate_state_indices,
        )

    def conv(
        self, x: Any, weight: Any, bias: Any = None, *, out: Any = None, **geometry: Any
    ) -> Any:
        """Dense convolution. `geometry` is stride, padding, dilation, groups and flip."""
        return self._entry("conv")(x, weight, bias, out, geometry=geometry)

    def conv_backward_data(
        self,
        dout: Any,
        weight: Any,
        input_shape: Sequence[int],
        *,
        out: Any = None,
        **geometry: Any,
    ) -> Any:
        return self._entry("conv-backward-data")(
            dout, weight, out, shape=input_shape, geometry=geometry
        )

    def conv_backward_weight(
        self, x: Any, dout: Any, weight_shape: Sequence[int], *, out: Any = None, **geometry: Any
    ) -> Any:
        return self._entry("conv-backward-weight")(
            x, dout, out, shape=weight_shape, geometry=geometry
        )

"""The operations, on any DLPack tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..artifacts.manifest import Artifact, open_artifact
from ..core import targets
from ..core.errors import InvalidTypeError, InvalidValueError, MissingKernelError
from ..core.spec import Geometry, whole
from .arrays import library
from .dense import dense_need, geometry_of, memory_order, result_shape
from .library import Kernel
from .requests import Need, float_dtype, is_silu, layout_of, optional_dtype, shape_of, width_of

_TOKENS = "3 dimensions: (batch, channels, length)"
_STEP = "(batch, channels) or (batch, channels, length)"


class Gradients(NamedTuple):
    dx: Any
    dweight: Any
    dbias: Any
    dinitial_states: Any


def find(artifacts: Sequence[Artifact], need: Need) -> Kernel | None:
    for artifact in artifacts:
        if artifact.target.backend == need.backend:
            matching = [entry for entry in artifact.kernels if need.met_by(entry.spec)]
            if matching:
                targets.require_runnable(artifact.target, need.device or 0)
                return Kernel(artifact, max(matching, key=lambda entry: entry.spec == need.spec()))
    return None


def load(folder: str | os.PathLike[str]) -> Kernels:
    """Open the artifact that `convsmith build --out folder` wrote."""
    if not isinstance(folder, (str, os.PathLike)):
        raise InvalidTypeError(f"folder is {folder!r}; expected a path.")
    artifact = open_artifact(Path(folder))
    targets.require_cpu(artifact.target)
    artifact.target.backend.require_driver()
    # Now, so that a later build into the same folder cannot take the files away.
    for entry in artifact.kernels:
        Kernel(artifact, entry)

    def provide(need: Need) -> Kernel:
        line = need.build_line()
        if found := find([artifact], need):
            return found
        if artifact.target.backend != need.backend:
            where = "cpu" if need.device is None else f"cuda:{need.device}"
            raise InvalidValueError(
                f"x is on {where}; expected {artifact.target.backend.name}, which {folder} was "
                "built for."
            )
        raise MissingKernelError(
            f"{folder} has no kernel {need.spec().name}. Build it with: {line}"
        )

    return Kernels(provide)


class Kernels:
    """What `convsmith.load` returns. Results are of the same library as the first argument."""

    def __init__(self, provide: Callable[[Need], Kernel]) -> None:
        self._provide = provide
        self._kernels: dict[Need, Kernel] = {}

    def _kernel(self, need: Need) -> Kernel:
        if need not in self._kernels:
            self._kernels[need] = self._provide(need)
        return self._kernels[need]

    def _causal(
        self,
        op: str,
        x: Any,
        weight: Any,
        bias: Any,
        dilation: int,
        state_dtype: str | None,
        final_dtype: str | None = None,
    ) -> Kernel:
        stepping = op in ("update", "serving")
        shape = shape_of("x", x, (2, 3) if stepping else [3], _STEP if stepping else _TOKENS)
        need = Need(
            op,
            library("x", x).device("x", x),
            float_dtype("x", x),
            width_of(weight),
            None if stepping or shape[2] == 1 else layout_of(x),
            whole("dilation", dilation),
            float_dtype("weight", weight),
            optional_dtype("bias", bias),
            state_dtype,
            final_dtype,
        )
        return self._kernel(need)

    def forward(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        *,
        activation: str | None = None,
        seq_idx: Any = None,
        cu_seqlens: Any = None,
        initial_states: Any = None,
        return_final_states: bool = False,
        final_states_out: Any = None,
        residual: Any = None,
        dilation: int = 1,
        out: Any = None,
    ) -> Any:
        """y, or (y, final_states) with `return_final_states`. x is (B, D, L) and weight (D, W)."""
        silu, arrays = is_silu(activation), library("x", x)
        final = optional_dtype("final_states_out", final_states_out)
        if return_final_states and final is None:
            final = float_dtype("x", x)
        state = optional_dtype("initial_states", initial_states)
        kernel = self._causal("forward", x, weight, bias, dilation, state, final)
        if return_final_states and final_states_out is None:
            final_states_out = _states(x, cu_seqlens, kernel.spec.history, kernel.spec.final_dtype)
        out = arrays.empty_like(x) if out is None else out
        kernel(
            x=x,
            weight=weight,
            bias=bias,
            out=out,
            silu=silu,
            residual=_laid_out_like(x, "residual", residual),
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            initial_states=initial_states,
            final_states_out=final_states_out,
        )
        return (out, final_states_out) if return_final_states else out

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
        initial_states: Any = None,
        dfinal_states: Any = None,
        residual: Any = None,
        dilation: int = 1,
        out: Any = None,
    ) -> Gradients:
        """The gradients of `forward`; `out` takes dx. No gradient here depends on `residual`."""
        silu, arrays = is_silu(activation), library("x", x)
        state = optional_dtype("initial_states", initial_states)
        final = optional_dtype("dfinal_states", dfinal_states)
        kernel = self._causal("backward", x, weight, bias, dilation, state, final)
        spec, channels = kernel.spec, arrays.shape(x)[1]
        gradients = Gradients(
            arrays.empty_like(x) if out is None else out,
            arrays.empty(x, (channels, spec.width), spec.weight_dtype),
            None if bias is None else arrays.empty(x, (channels,), spec.bias_dtype),
            _states(x, cu_seqlens, spec.history, state) if state else None,
        )
        kernel(
            x=x,
            weight=weight,
            bias=bias,
            dout=_laid_out_like(x, "dout", dout),
            silu=silu,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            initial_states=initial_states,
            dfinal_states=dfinal_states,
            **gradients._asdict(),
        )
        return gradients

    def _step(self, op: str, pool: str, dilation: int, activation: str | None, **named: Any) -> Any:
        x, silu, state = named["x"], is_silu(activation), float_dtype(pool, named[pool])
        kernel = self._causal(op, x, named["weight"], named["bias"], dilation, state)
        keep_skipped = named["out"] is not None
        if not keep_skipped:
            named["out"] = library("x", x).empty_like(x)
        kernel(silu=silu, keep_skipped=keep_skipped, **named)
        return named["out"]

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
        return self._step(
            *("update", "conv_state", dilation, activation),
            x=x,
            conv_state=conv_state,
            weight=weight,
            bias=bias,
            out=out,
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
        residual: Any = None,
        out: Any = None,
    ) -> Any:
        """One step of an inference engine's batch; docs/serving.md has the semantics."""
        return self._step(
            *("serving", "conv_states", 1, activation),
            x=x,
            conv_states=conv_states,
            weight=weight,
            bias=bias,
            out=out,
            residual=residual,
            query_start_loc=query_start_loc,
            cache_indices=cache_indices,
            has_initial_state=has_initial_state,
            num_accepted_tokens=num_accepted_tokens,
            num_computed_tokens=num_computed_tokens,
            block_idx_first_scheduled_token=block_idx_first_scheduled_token,
            block_idx_last_scheduled_token=block_idx_last_scheduled_token,
            initial_state_idx=initial_state_idx,
            block_size=whole("block_size", block_size, 0, 2**31),
            pad_slot_id=whole("pad_slot_id", pad_slot_id, -(2**62), 2**62),
            null_block_id=whole("null_block_id", null_block_id, -(2**62), 2**62),
            right_aligned=bool(right_aligned),
            start_empty=bool(start_empty),
            zero_first=bool(zero_first),
        )

    def conv(
        self, x: Any, weight: Any, bias: Any = None, *, out: Any = None, **geometry: Any
    ) -> Any:
        """Dense convolution. `geometry` is stride, padding, dilation, groups and flip."""
        arrays = library("x", x)
        form = geometry_of(arrays.shape(x), library("weight", weight).shape(weight), geometry)
        need = dense_need(
            "conv", "x", x, form, float_dtype("weight", weight), optional_dtype("bias", bias)
        )
        if out is None:
            out = arrays.empty(x, result_shape(arrays.shape(x), form), need.dtype, memory_order(x))
        self._kernel(need)(x=x, weight=weight, bias=bias, out=out)
        return out

    def conv_backward_data(
        self,
        dout: Any,
        weight: Any,
        input_shape: Sequence[int],
        *,
        out: Any = None,
        **geometry: Any,
    ) -> Any:
        arrays = library("dout", dout)
        form = geometry_of(input_shape, library("weight", weight).shape(weight), geometry, dout)
        need = dense_need("conv-backward-data", "dout", dout, form, float_dtype("weight", weight))
        if out is None:
            out = arrays.empty(dout, input_shape, need.dtype, memory_order(dout))
        _require_shape(out, input_shape)
        self._kernel(need)(dout=dout, weight=weight, dx=out)
        return out

    def conv_backward_weight(
        self, x: Any, dout: Any, weight_shape: Sequence[int], *, out: Any = None, **geometry: Any
    ) -> Any:
        arrays = library("x", x)
        form = geometry_of(arrays.shape(x), weight_shape, geometry, dout)
        out = arrays.empty(x, weight_shape, float_dtype("x", x)) if out is None else out
        self._weight_gradients(x, dout, form, out, None)
        return out

    def _weight_gradients(
        self, x: Any, dout: Any, form: Geometry, dweight: Any, dbias: Any
    ) -> None:
        dtypes = float_dtype("out", dweight), optional_dtype("dbias", dbias)
        kernel = self._kernel(dense_need("conv-backward-weight", "x", x, form, *dtypes))
        kernel(x=x, dout=dout, dweight=dweight, dbias=dbias)


def _require_shape(out: Any, shape: Sequence[int]) -> None:
    if (found := tuple(library("out", out).shape(out))) != tuple(shape):
        raise InvalidValueError(f"out has shape {found}; expected {tuple(shape)}.")


def state_shape(
    x: Sequence[int], cu_seqlens: Sequence[int] | None, history: int
) -> tuple[int, ...]:
    return x[0] if cu_seqlens is None else cu_seqlens[0] - bool(cu_seqlens[0]), x[1], history


def _states(x: Any, cu_seqlens: Any, history: int, dtype: str) -> Any:
    arrays = library("x", x)
    offsets = None if cu_seqlens is None else shape_of("cu_seqlens", cu_seqlens, [1], "1 dimension")
    return arrays.empty(x, state_shape(arrays.shape(x), offsets, history), dtype, (0, 2, 1))


def _laid_out_like(x: Any, name: str, array: Any) -> Any:
    """The kernels read any strides, but one transposing copy is faster than gathering."""
    if array is None or library(name, array) is not (arrays := library("x", x)):
        return array
    if arrays.shape(array) != arrays.shape(x) or layout_of(x) in (None, layout_of(array)):
        return array
    alike = arrays.dtype(array) == arrays.dtype(x) and arrays.device(name, array) == arrays.device(
        "x", x
    )
    return arrays.copy_like(x, array) if alike else array

"""The operations, on any DLPack tensors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar, overload

from ..core.errors import InvalidTypeError
from .arrays import Array
from .dense import GeometryOptions
from .fused import FusedKernels
from .requests import Activation
from .sources import ENVIRONMENT, OneArtifact, Source

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The array type of x, which the results have too.
A = TypeVar("A")


class Gradients(NamedTuple):
    """What `Kernels.backward` returns. A gradient of something that was not given is None."""

    dx: Array
    dweight: Array
    dbias: Array
    dinitial_states: Array


def load(folder: str | os.PathLike[str] | None = None) -> Kernels:
    """Get kernels for NumPy, PyTorch, JAX, CuPy or any other DLPack arrays.

    Args:
        folder: An artifact, which `convsmith build --out folder` wrote. Only its kernels are used,
            and nothing is compiled. Without it, kernels are found or compiled as they are for the
            PyTorch functions.

    Returns:
        A `Kernels`, which pickles.

    Example:
        >>> convsmith.load().forward(numpy.ones((1, 1, 3), "f"), numpy.ones((1, 2), "f"))
        array([[[1., 2., 2.]]], dtype=float32)
    """
    if folder is None:
        return kernels
    if not isinstance(folder, (str, os.PathLike)):
        raise InvalidTypeError(f"folder is {folder!r}; expected a path.")
    return Kernels(OneArtifact(Path(folder)))


class Kernels:
    """What `convsmith.load` returns. Results are of the same library as the first argument.

    In the methods' shapes, x has B rows, D channels and L tokens, the filter has W taps, and
    H = (W - 1) * dilation.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._entry = source.entry

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle names the folder, and loads it again."""
        return Kernels, (self._source,)

    def fuse(self, formula: str) -> FusedKernels:
        """A formula's kernels. An artifact has them if it was built with `--fuse formula`.

        Args:
            formula: As `help(convsmith.fuse)` describes.

        Returns:
            An object with this one's `forward`, `backward`, `update` and `serving`.

        Example:
            >>> x, weight = numpy.ones((1, 1, 3), "f"), numpy.ones((1, 2), "f")
            >>> convsmith.load().fuse("gate * conv(x)").forward(x, weight, gate=10 * x)
            array([[[10., 20., 20.]]], dtype=float32)
        """
        return FusedKernels(self._source, formula)

    @overload
    def forward(
        self,
        x: A,
        weight: Array,
        bias: Array = None,
        *,
        activation: Activation = None,
        seq_idx: Array = None,
        cu_seqlens: Array = None,
        lengths: Array = None,
        initial_states: Array = None,
        return_final_states: Literal[False] = False,
        final_states_out: Array = None,
        residual: Array = None,
        dilation: int = 1,
        out: Array = None,
    ) -> A: ...

    @overload
    def forward(
        self,
        x: A,
        weight: Array,
        bias: Array = None,
        *,
        activation: Activation = None,
        seq_idx: Array = None,
        cu_seqlens: Array = None,
        lengths: Array = None,
        initial_states: Array = None,
        return_final_states: Literal[True],
        final_states_out: Array = None,
        residual: Array = None,
        dilation: int = 1,
        out: Array = None,
    ) -> tuple[A, A]: ...

    @overload
    def forward(
        self,
        x: A,
        weight: Array,
        bias: Array = None,
        *,
        activation: Activation = None,
        seq_idx: Array = None,
        cu_seqlens: Array = None,
        lengths: Array = None,
        initial_states: Array = None,
        return_final_states: bool = False,
        final_states_out: Array = None,
        residual: Array = None,
        dilation: int = 1,
        out: Array = None,
    ) -> A | tuple[A, A]: ...

    def forward(
        self,
        x: A,
        weight: Array,
        bias: Array = None,
        *,
        activation: Activation = None,
        seq_idx: Array = None,
        cu_seqlens: Array = None,
        lengths: Array = None,
        initial_states: Array = None,
        return_final_states: bool = False,
        final_states_out: Array = None,
        residual: Array = None,
        dilation: int = 1,
        out: Array = None,
    ) -> A | tuple[A, A]:
        """Convolve whole sequences.

        Args:
            x: (B, D, L), with any strides.
            weight: (D, W), whose last tap sees the newest token.
            bias: (D,).
            activation: None, or "silu" (also "swish").
            seq_idx: (B, L) sequence ids. A tap sees only tokens with its output's id.
            cu_seqlens: (N + 1,) offsets of N packed sequences, with B = 1.
            lengths: (B,) lengths of right-padded rows.
            initial_states: (N, D, H): the samples before each sequence. N is B unless packed.
            return_final_states: Whether to return the final states too.
            final_states_out: (N, D, H), to write those into.
            residual: Like x, added after the activation.
            dilation: How many tokens lie from one tap to the next.
            out: Like x, to write the result into.

        Returns:
            y, like x. With return_final_states, (y, final_states).

        Example:
            >>> x, weight = numpy.ones((1, 1, 3), "f"), numpy.ones((1, 2), "f")
            >>> convsmith.load().forward(x, weight)
            array([[[1., 2., 2.]]], dtype=float32)
        """
        results: A | tuple[A, A] = self._entry("forward")(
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
        return results

    def backward(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        dout: Array,
        *,
        activation: Activation = None,
        seq_idx: Array = None,
        cu_seqlens: Array = None,
        lengths: Array = None,
        initial_states: Array = None,
        dfinal_states: Array = None,
        residual: Array = None,
        dilation: int = 1,
        out: Array = None,
    ) -> Gradients:
        """The gradients of `forward`, which it computes again from the same arguments.

        Args:
            x: (B, D, L).
            weight: (D, W).
            bias: (D,), or None.
            dout: Like x: the gradient of the result.
            activation: None, or "silu" (also "swish").
            seq_idx: (B, L) sequence ids. A tap sees only tokens with its output's id.
            cu_seqlens: (N + 1,) offsets of N packed sequences, with B = 1.
            lengths: (B,) lengths of right-padded rows.
            initial_states: (N, D, H): the samples before each sequence. N is B unless packed.
            dfinal_states: (N, D, H): the gradient of the final states.
            residual: Not read. Its own gradient is dout.
            dilation: How many tokens lie from one tap to the next.
            out: Like x, to write dx into.

        Returns:
            The named tuple (dx, dweight, dbias, dinitial_states).

        Example:
            >>> x, weight = numpy.ones((1, 1, 3), "f"), numpy.ones((1, 2), "f")
            >>> convsmith.load().backward(x, weight, None, x).dweight
            array([[2., 3.]], dtype=float32)
        """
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
        x: A,
        conv_state: Array,
        weight: Array,
        bias: Array = None,
        *,
        activation: Activation = None,
        cache_seqlens: Array = None,
        conv_state_indices: Array = None,
        residual: Array = None,
        dilation: int = 1,
        final_state_out: Array = None,
        out: Array = None,
    ) -> A:
        """A decode step, from a state that changes in place.

        Args:
            x: (B, D), or (B, D, L) for several tokens.
            conv_state: (slots, D, C) with C >= H: the last samples, newest last.
            weight: (D, W).
            bias: (D,).
            activation: None, or "silu" (also "swish").
            cache_seqlens: (B,) tokens seen so far, which makes each state a ring.
            conv_state_indices: (B,): each row's slot. A negative one skips the row.
            residual: Like x, added after the activation.
            dilation: How many tokens lie from one tap to the next.
            final_state_out: Like conv_state, to write the new states into instead.
            out: Like x, or x itself, to write the result into. Its skipped rows stay as they are.

        Returns:
            y, like x.

        Example:
            >>> x, weight = numpy.ones((1, 1, 3), "f"), numpy.ones((1, 2), "f")
            >>> convsmith.load().update(x, numpy.full((1, 1, 1), 5, "f"), weight)
            array([[[6., 2., 2.]]], dtype=float32)
        """
        results: A = self._entry("update")(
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
        return results

    def serving(
        self,
        x: A,
        conv_states: Array,
        weight: Array,
        bias: Array = None,
        *,
        activation: Activation = None,
        query_start_loc: Array = None,
        cache_indices: Array = None,
        has_initial_state: Array = None,
        num_accepted_tokens: Array = None,
        num_computed_tokens: Array = None,
        block_idx_first_scheduled_token: Array = None,
        block_idx_last_scheduled_token: Array = None,
        initial_state_idx: Array = None,
        block_size: int = 0,
        pad_slot_id: int = -1,
        null_block_id: int = -1,
        right_aligned: bool = False,
        start_empty: bool = False,
        zero_first: bool = False,
        retrieve_next_token: Array = None,
        retrieve_next_sibling: Array = None,
        retrieve_parent_token: Array = None,
        intermediate_conv_window: Array = None,
        intermediate_state_indices: Array = None,
        residual: Array = None,
        out: Array = None,
        enable_pdl: bool = False,
    ) -> A:
        """One step of an inference engine's batch of N requests. docs/serving.md has pictures.

        Args:
            x: (N, D, L), or (1, D, total) with query_start_loc.
            conv_states: (slots, D, C) with C >= H: the pool, which changes in place.
            weight: (D, W).
            bias: (D,).
            activation: None, or "silu" (also "swish").
            query_start_loc: (N + 1,) offsets of the requests in x.
            cache_indices: (N,) slots, or (N, blocks) with prefix caching.
            has_initial_state: (N,) flags: whether a request continues from its slot.
            num_accepted_tokens: (N,): how many tokens of the last speculative step count.
            num_computed_tokens: (N,) tokens that each request has had before.
            block_idx_first_scheduled_token: (N,): the first column of cache_indices to write.
            block_idx_last_scheduled_token: (N,): the column that gets the final state.
            initial_state_idx: (N,): the column that has the initial state.
            block_size: The tokens of each block, with prefix caching.
            pad_slot_id: A slot whose requests are skipped.
            null_block_id: Another such slot.
            right_aligned: Whether states end at the last column, as torch_npu's do.
            start_empty: Whether requests start from zeros, without has_initial_state.
            zero_first: Whether a sequence's first H outputs are 0.
            retrieve_next_token: (N, L): each draft's first child, or -1.
            retrieve_next_sibling: (N, L): each draft's next sibling, or -1.
            retrieve_parent_token: (N, L), which gets each draft's parent.
            intermediate_conv_window: (slots, L, D, H), which gets the state after each token.
            intermediate_state_indices: (N,): each request's slot in that.
            residual: Like x, added after the activation.
            out: Like x, or x itself, to write the result into.
            enable_pdl: Whether to use programmatic dependent launch, on sm_90 and later.

        Returns:
            y, like x.

        Example:
            >>> x, weight = numpy.ones((1, 1, 3), "f"), numpy.ones((1, 2), "f")
            >>> pool, offsets = numpy.zeros((2, 1, 1), "f"), numpy.array([0, 1, 3])
            >>> convsmith.load().serving(x, pool, weight, query_start_loc=offsets)
            array([[[1., 1., 2.]]], dtype=float32)
        """
        results: A = self._entry("serving")(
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
            enable_pdl=enable_pdl,
        )
        return results

    def conv(
        self,
        x: A,
        weight: Array,
        bias: Array = None,
        *,
        out: Array = None,
        **geometry: Unpack[GeometryOptions],
    ) -> A:
        """Dense convolution, over one or two spatial axes.

        Args:
            x: (B, in_channels, L) or (B, in_channels, H, W), in either memory format.
            weight: (out_channels, in_channels / groups, *kernel).
            bias: (out_channels,).
            out: To write the result into.
            **geometry: stride=1, padding=0, dilation=1, groups=1 and flip=False. padding may be
                "causal", "same", "valid", or a (before, after) pair for each axis. flip reverses
                the kernel along each axis.

        Returns:
            (B, out_channels, ...), in the memory format of x.

        Example:
            >>> x, weight = numpy.ones((1, 1, 3), "f"), numpy.ones((1, 1, 2), "f")
            >>> convsmith.load().conv(x, weight)
            array([[[2., 2.]]], dtype=float32)
        """
        results: A = self._entry("conv")(x, weight, bias, out, geometry=geometry)
        return results

    def conv_backward_data(
        self,
        dout: A,
        weight: Array,
        input_shape: Sequence[int],
        *,
        out: Array = None,
        **geometry: Unpack[GeometryOptions],
    ) -> A:
        """The gradient of `conv` by its x.

        Args:
            dout: (B, out_channels, ...): the gradient of the result.
            weight: (out_channels, in_channels / groups, *kernel).
            input_shape: The shape of x.
            out: To write the result into.
            **geometry: As in `conv`.

        Returns:
            dx, of input_shape.

        Example:
            >>> dout = weight = numpy.ones((1, 1, 2), "f")
            >>> convsmith.load().conv_backward_data(dout, weight, (1, 1, 3))
            array([[[1., 2., 1.]]], dtype=float32)
        """
        results: A = self._entry("conv-backward-data")(
            dout, weight, out, shape=input_shape, geometry=geometry
        )
        return results

    def conv_backward_weight(
        self,
        x: A,
        dout: Array,
        weight_shape: Sequence[int],
        *,
        out: Array = None,
        **geometry: Unpack[GeometryOptions],
    ) -> A:
        """The gradient of `conv` by its weight.

        Args:
            x: (B, in_channels, ...).
            dout: (B, out_channels, ...): the gradient of the result.
            weight_shape: (out_channels, in_channels / groups, *kernel).
            out: To write the result into.
            **geometry: As in `conv`.

        Returns:
            dweight, of weight_shape, in the dtype of x.

        Example:
            >>> x, dout = numpy.ones((1, 1, 3), "f"), numpy.ones((1, 1, 2), "f")
            >>> convsmith.load().conv_backward_weight(x, dout, (1, 1, 2))
            array([[[2., 2.]]], dtype=float32)
        """
        results: A = self._entry("conv-backward-weight")(
            x, dout, out, shape=weight_shape, geometry=geometry
        )
        return results


# What `load()` gives.
kernels = Kernels(ENVIRONMENT)

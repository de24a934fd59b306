"""`convsmith.fuse`."""

from __future__ import annotations

import functools
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ..runtime.calls import Generated
from ..runtime.operands import Outline, by_argument, outline_fields
from ..runtime.plans import operation
from .causal import dispatch_forward, newest
from .direct import public_entry
from .internals import constant_when_compiled
from .update import dispatch_update

constant_when_compiled(outline_fields)
# One tensor, or a tuple if the formula's last statement has commas.
Results = Tensor | tuple[Tensor, ...]


@functools.cache
def _forward_entry(formula: str) -> Generated:
    return public_entry(operation("forward", formula), dispatch_forward)


@functools.cache
def _update_entry(formula: str) -> Generated:
    return public_entry(operation("update", formula), dispatch_update, differentiable=False)


class Fused:
    """What `convsmith.fuse` returns: a formula's kernels, for PyTorch. It pickles.

    Attributes:
        formula: The formula's canonical text.
    """

    def __init__(self, formula: str) -> None:
        self._outline = Outline(*outline_fields(formula))
        self.formula = self._outline.text

    def __repr__(self) -> str:
        return f"convsmith.fuse({self.formula!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self.formula,)

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        seq_idx: Tensor | None = None,
        initial_states: Tensor | None = None,
        *,
        return_final_states: Literal[True],
        final_states_out: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        dilation: int = 1,
        lengths: Tensor | None = None,
        **operands: Tensor | float,
    ) -> tuple[Results, Tensor]: ...

    @overload
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        seq_idx: Tensor | None = None,
        initial_states: Tensor | None = None,
        return_final_states: bool = False,
        final_states_out: Tensor | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        dilation: int = 1,
        lengths: Tensor | None = None,
        **operands: Tensor | float,
    ) -> Results: ...

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        seq_idx: Tensor | None = None,
        initial_states: Tensor | None = None,
        return_final_states: bool = False,
        final_states_out: Tensor | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        dilation: int = 1,
        lengths: Tensor | None = None,
        **operands: Tensor | float,
    ) -> Any:
        """The formula on whole sequences. It is differentiable in every floating-point tensor.

        Args:
            x: (B, D, L), with any strides.
            weight: (D, W), for `conv`.
            bias: (D,), which `conv` adds.
            seq_idx: (B, L) sequence ids. This and the next six are as in `causal_conv1d_fn`.
            initial_states: (N, D, H). States hold what `conv` takes, and not x.
            return_final_states: Whether to return the final states too.
            final_states_out: (N, D, H), to write those into.
            cu_seqlens: (N + 1,) offsets of packed sequences.
            dilation: How many tokens lie from one tap to the next.
            lengths: (B,) lengths of right-padded rows.
            **operands: Each of the formula's, by its name. `help(convsmith.fuse)` has the shapes.

        Returns:
            The result or the tuple of results, each (B, channels, L) in the layout of x. With
            return_final_states, (that, final_states).

        Example:
            >>> x = torch.ones(1, 1, 3)
            >>> convsmith.fuse("gate * conv(x)")(x, torch.ones(1, 2), gate=x * 10)
            tensor([[[10., 20., 20.]]])
        """
        compiling = torch.compiler.is_dynamo_compiling()
        call: Generated = dispatch_forward if compiling else _forward_entry(self.formula)
        return call(
            x=x,
            weight=weight,
            bias=bias,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            lengths=lengths,
            initial_states=newest(initial_states, weight, dilation),
            final_states_out=final_states_out,
            return_final_states=return_final_states,
            dilation=dilation,
            fuse=self.formula,
            **by_argument(self._outline, x, weight, operands),
        )

    def update(
        self,
        x: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        cache_seqlens: Tensor | None = None,
        conv_state_indices: Tensor | None = None,
        *,
        dilation: int = 1,
        final_state_out: Tensor | None = None,
        **operands: Tensor | float,
    ) -> Results:
        """The formula's decode step, from a state that changes in place. It has no gradient.

        Args:
            x: (B, D), or (B, D, L) for several tokens.
            conv_state: (slots, D, C): the last samples that `conv` took, newest last.
            weight: (D, W), for `conv`.
            bias: (D,), which `conv` adds.
            cache_seqlens: (B,). This and the next three are as in `causal_conv1d_update`.
            conv_state_indices: (B,): each row's slot.
            dilation: How many tokens lie from one tap to the next.
            final_state_out: Like conv_state, to write the new states into instead.
            **operands: Each of the formula's. Beside an x of (B, D), they have no axis L either.

        Returns:
            The result or the tuple of results, each with the axes of x.

        Example:
            >>> state = torch.ones(1, 1, 1)
            >>> convsmith.fuse("conv(2 * x)").update(torch.ones(1, 1), state, torch.ones(1, 2))
            tensor([[3.]])
        """
        compiling = torch.compiler.is_dynamo_compiling()
        call: Generated = dispatch_update if compiling else _update_entry(self.formula)
        y: Results = call(
            x=x,
            conv_state=conv_state,
            weight=weight,
            bias=bias,
            cache_seqlens=cache_seqlens,
            conv_state_indices=conv_state_indices,
            final_state_out=final_state_out,
            dilation=dilation,
            fuse=self.formula,
            **by_argument(self._outline, x, weight, operands),
        )
        return y


def fuse(formula: str) -> Fused:
    """Make one kernel of the convolution and what surrounds it, with its gradient and decode step.

    Args:
        formula: Python expressions, which are parsed and never evaluated. Assignments, on lines or
            between `;`, give names. The last statement is the result, or up to eight with commas.

    The language, for x of (B, D, L) and a weight of (D, W):

        conv(v)                    Exactly one, with x in v. It adds the bias
        conv(v, name[t, h, k])     With per-token taps (B, L, heads, W), added to the weight.
                                   With -k, they have the newest tap first
        conv(v, ahead=n)           The last n taps see later tokens. It takes no states
        name                       An operand like x
        name[d]                    An operand of (D,), or one number
        name[t]                    An operand of (B, L), which may be a mask
        + - * /  v ** number       Arithmetic
        silu swish sigmoid tanh exp log relu gelu gelu_tanh softplus sqrt rsqrt abs sin cos
        maximum(a, b)  minimum(a, b)  clamp(v, low, high)
        rounded(v)                 v rounded to the dtype of x
        a, b = split(v, m, n)      Ranges of channels, whose sizes add up to all of them
        sum(v, n)  mean(v, n)      Over each n adjacent channels, or without n over all
        l2norm(v, n, eps=1e-6)  rms_norm(v, n, eps=1e-6)  layer_norm(v, n, eps=1e-5)

    Returns:
        A `Fused`, to call on whole sequences, with a method `update` for decoding.

    Raises:
        Error: A `ValueError` that points at the place, if the formula is not of this language.

    Example:
        >>> front = convsmith.fuse("q, v = split(silu(conv(x)), 16, 32); l2norm(q, 8), v")
        >>> [tuple(y.shape) for y in front(torch.randn(2, 48, 9), torch.randn(48, 4))]
        [(2, 16, 9), (2, 32, 9)]
    """
    return Fused(formula)

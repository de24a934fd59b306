"""`convsmith.fuse`."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor

from ..core.parser import parse
from ..runtime.operands import by_argument, keywords_of
from .causal import newest
from .convolution import Forward
from .internals import constant_when_compiled, whole_in_graph
from .serving import Serving
from .update import Update

# One tensor, or a tuple if the formula's last statement has commas.
Results = Tensor | tuple[Tensor, ...]
_KINDS = {kind.name: kind for kind in (Forward, Update, Serving)}


@constant_when_compiled
def _canonical(formula: str) -> str:
    return parse(formula).text


@whole_in_graph
def _call(op: str, formula: str, keywords: dict[str, Any], **arguments: Any) -> Any:
    """`keywords` has the operands and, for `serving`, its options."""
    function = _KINDS[op].of(formula)
    options = keywords_of(op) if op == "serving" else ()
    return function.entry(**by_argument(function.operation.formula, arguments, keywords, options))


class Fused:
    """What `convsmith.fuse` returns: a formula's kernels, for PyTorch. It pickles.

    Attributes:
        formula: The formula's canonical text.
    """

    def __init__(self, formula: str) -> None:
        self.formula = _canonical(formula)

    def __repr__(self) -> str:
        return f"convsmith.fuse({self.formula!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self.formula,)

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        x: Tensor,
        weight: Tensor | None,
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
        weight: Tensor | None,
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
        weight: Tensor | None,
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
            weight: (D, W), for `conv`. With per-token taps, it may be None.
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
        return _call(
            "forward",
            self.formula,
            operands,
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
        )

    def update(
        self,
        x: Tensor,
        conv_state: Tensor,
        weight: Tensor | None,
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
            weight: (D, W), for `conv`. With per-token taps, it may be None.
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
        y: Results = _call(
            "update",
            self.formula,
            operands,
            x=x,
            conv_state=conv_state,
            weight=weight,
            bias=bias,
            cache_seqlens=cache_seqlens,
            conv_state_indices=conv_state_indices,
            final_state_out=final_state_out,
            dilation=dilation,
        )
        return y

    def serving(
        self,
        x: Tensor,
        conv_states: Tensor,
        weight: Tensor | None,
        bias: Tensor | None = None,
        **keywords: Any,
    ) -> Results:
        """The formula on an engine's ragged batch, whose pool changes in place. It has no gradient.

        Args:
            x: (N, D, L), or (1, D, total) with query_start_loc.
            conv_states: (slots, D, C): the last samples that `conv` took.
            weight: (D, W), for `conv`. With per-token taps, it may be None.
            bias: (D,), which `conv` adds.
            **keywords: The formula's operands, and those of `Kernels.serving` but for activation
                and residual.

        Returns:
            The result or the tuple of results, each with the axes of x.

        Example:
            >>> x, pool, weight = torch.ones(1, 1, 3), torch.zeros(2, 1, 1), torch.ones(1, 2)
            >>> offsets = torch.tensor([0, 1, 3])
            >>> convsmith.fuse("conv(2 * x)").serving(x, pool, weight, query_start_loc=offsets)
            tensor([[[2., 2., 4.]]])
        """
        y: Results = _call(
            "serving",
            self.formula,
            keywords,
            x=x,
            conv_states=conv_states,
            weight=weight,
            bias=bias,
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
        name[t, h]  name[b, d]     Operands of (B, L, heads) and of (B, D)
        + - * /  v ** number       Arithmetic
        where(a < b, v, w)         Also with <= > >=, or a mask as the condition
        silu swish sigmoid tanh exp log relu gelu gelu_tanh softplus sqrt rsqrt abs sin cos
        sign elu erf  maximum(a, b)  minimum(a, b)  clamp(v, low, high)
        rounded(v)                 v rounded to the dtype of x
        detach(v)                  v, with no gradient
        a, b = split(v, m, n)      Ranges of channels. Those of one size can be combined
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

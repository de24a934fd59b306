"""`causal_conv1d_update`, and the decode step of a formula."""

from __future__ import annotations

from torch import Tensor

from ..runtime.requests import Activation
from . import onnx
from .convolution import whole_formula
from .operators import register
from .steps import Step
from .watchers import Options, Tensors


@register
class Update(Step):
    name = "update"

    def in_onnx(self, tensors: Tensors, options: Options) -> Tensors:
        return onnx.update(whole_formula(self, options), tensors, options["dilation"])


_entry = Update.of(None).entry


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    dilation: int = 1,
    final_state_out: Tensor | None = None,
) -> Tensor:
    """A decode step: continue the convolution from a state, which changes in place.

    It has no gradient: a backward pass that reaches it is an error. Below, H = (W - 1) * dilation.

    Args:
        x: (B, D), or (B, D, L) for several tokens.
        conv_state: (slots, D, C) with C >= H: each sequence's last samples, newest last.
        weight: (D, W). The last tap multiplies the newest sample.
        bias: (D,).
        activation: None, or "silu" (also spelt "swish").
        cache_seqlens: (B,) integers. The state is then a ring, and token t of row b goes to the
            column (cache_seqlens[b] + t) mod C.
        conv_state_indices: (B,) integers: each row's slot. A negative one gives zeros and touches
            no state. No two rows may have the same. Without it, row b has slot b.
        residual: Like x. It is added after the activation.
        dilation: How many tokens lie from one tap to the next.
        final_state_out: Like conv_state. It gets the new states, and conv_state stays as it is.

    Returns:
        The output, with the shape and dtype of x.

    Example:
        >>> state = torch.zeros(1, 2, 3)
        >>> convsmith.causal_conv1d_update(torch.ones(1, 2), state, torch.ones(2, 4))
        tensor([[1., 1.]])
        >>> state[0, 0]
        tensor([0., 0., 1.])
    """
    # By position, which saves a tenth of a decode step's time. The None is `out`.
    y: Tensor = _entry(
        x,
        conv_state,
        weight,
        bias,
        None,
        residual,
        cache_seqlens,
        conv_state_indices,
        final_state_out,
        activation,
        dilation,
    )
    return y

"""`causal_conv1d_fn`."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.spec import truth
from ..runtime.plans import operation
from ..runtime.requests import Activation, is_silu
from . import onnx
from .calls import TorchCall, as_returned
from .convolution import Options, backward_operator, forward
from .direct import public_entry
from .dispatch import dispatch
from .no_gradient import require_writable
from .provider import Tensors, require_tensors, whole_when_traced

# Installed drop-ins import this from here.
backward_op = backward_operator.op


def _run(call: TorchCall) -> Tensors:
    tensors = dict(call.tensors)
    returns_states = truth("return_final_states", call.options["return_final_states"])
    final_dtype = tensors["x"].dtype if returns_states else None
    # Autograd follows the final states, so they are made anew and then copied to their place.
    target = tensors.pop("final_states_out", None)
    if target is not None:
        require_writable("final_states_out", target)
        final_dtype = target.dtype
        if "initial_states" in tensors:
            # The backward pass needs them, and the copy may overwrite them.
            tensors["initial_states"] = tensors["initial_states"].clone()
    dilation = whole_when_traced("dilation", call.options["dilation"])
    options = Options(dilation, is_silu(call.options.get("activation")), call.formula, final_dtype)
    results = onnx.forward(tensors, options) if onnx.exporting() else forward(tensors, options)
    if target is not None:
        final = results["final_states_out"]
        if target.shape != final.shape:
            raise InvalidValueError(
                f"final_states_out has shape {tuple(target.shape)}; expected {tuple(final.shape)}."
            )
        results["final_states_out"] = onnx.write("final_states_out", target, final)
    return results


def dispatch_forward(**arguments: Any) -> object:
    """A call that autograd or a tracer has to see, with the arguments of the signature."""
    results = dispatch("forward", arguments, _run)
    out = as_returned(results, "forward", arguments.get("fuse"))
    return (out, results["final_states_out"]) if arguments["return_final_states"] else out


def newest(states: Any, weight: Any, dilation: Any) -> Any:
    """The columns of `states` that the convolution sees. The call itself names what is wrong."""
    are_tensors = isinstance(states, Tensor) and isinstance(weight, Tensor)
    if not are_tensors or (states.ndim, weight.ndim) != (3, 2):
        return states
    require_tensors({"initial_states": states, "weight": weight})
    spare = states.size(2) - (weight.size(1) - 1) * whole_when_traced("dilation", dilation)
    return states[..., spare:] if spare > 0 else states


_entry = public_entry(operation("forward"), dispatch_forward)


@overload
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: Literal[False] = False,
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> Tensor: ...


@overload
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    *,
    return_final_states: Literal[True],
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: Activation = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> Any:
    """The causal depthwise convolution of whole sequences.

    y[b, d, t] = activation(bias[d] + sum_k weight[d, k] * x[b, d, t - (W - 1 - k) * dilation])

    It is differentiable in x, weight, bias, initial_states and residual, and through the final
    states. A call takes at most one of seq_idx, cu_seqlens and lengths. Padding gives zeros. Below,
    H = (W - 1) * dilation, and N is the number of sequences: B, unless they are packed.

    Args:
        x: (B, D, L), with any strides. For a model's (B, L, D), pass x.mT.
        weight: (D, W), with W from 1 to 128. The last tap multiplies the token's own sample.
        bias: (D,).
        seq_idx: (B, L) integers. A token sees only those with its own id. A negative id is padding.
        initial_states: (N, D, H): the samples before each sequence, newest last. By default, zeros.
        return_final_states: Whether to return each sequence's last H samples too.
        final_states_out: (N, D, H), to write those into. It may be initial_states.
        activation: None, or "silu" (also spelt "swish").
        cu_seqlens: (N + 1,) integers that rise from 0: where each sequence starts in the one row.
        residual: Like x. It is added after the activation.
        dilation: How many tokens lie from one tap to the next.
        lengths: (B,) integers: the real tokens of each right-padded row.

    Returns:
        y, with the shape, dtype and layout of x. With return_final_states, (y, final_states).

    Example:
        >>> convsmith.causal_conv1d_fn(torch.ones(1, 1, 5), torch.ones(1, 3))
        tensor([[[1., 2., 3., 3., 3.]]])
    """
    if initial_states is not None:
        initial_states = newest(initial_states, weight, dilation)
    return _entry(
        x,
        weight,
        bias,
        None,
        residual,
        seq_idx,
        cu_seqlens,
        initial_states,
        final_states_out,
        lengths,
        activation=activation,
        dilation=dilation,
        return_final_states=return_final_states,
    )

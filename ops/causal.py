"""`causal_conv1d_fn`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.formula import POSITIONS
from ..core.spec import truth
from ..runtime.plans import operation
from ..runtime.requests import is_silu
from . import onnx
from .calls import TorchCall
from .convolution import Options, backward_operator, forward
from .direct import public_entry
from .dispatch import dispatch
from .no_gradient import require_writable
from .provider import Tensors, needs_gradient, require_tensors, whole_when_traced

# Installed drop-ins import this from here.
backward_op = backward_operator.op


def _run(call: TorchCall) -> Tensors:
    tensors = dict(call.tensors)
    for name, tensor in tensors.items():
        label = call.parameters[name].label
        is_mask = name.startswith("operand") and call.parameters[name].axes == POSITIONS
        if is_mask and needs_gradient(tensor):
            raise InvalidValueError(
                f"{label} requires a gradient; expected none, as {label}[t] has none. Detach it."
            )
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


def dispatch_forward(**arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    """A call that autograd or a tracer has to see, with the arguments of the signature."""
    results = dispatch("forward", arguments, _run)
    if arguments["return_final_states"]:
        return results["out"], results["final_states_out"]
    return results["out"]


def newest(states: Any, weight: Any, dilation: Any) -> Any:
    """The columns of `states` that the convolution sees. The call itself names what is wrong."""
    are_tensors = isinstance(states, Tensor) and isinstance(weight, Tensor)
    if not are_tensors or (states.ndim, weight.ndim) != (3, 2):
        return states
    require_tensors({"initial_states": states, "weight": weight})
    spare = states.size(2) - (weight.size(1) - 1) * whole_when_traced("dilation", dilation)
    return states[..., spare:] if spare > 0 else states


_entry = public_entry(operation("forward"), dispatch_forward)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    lengths: Tensor | None = None,
) -> Any:
    """The causal depthwise convolution of x (B, D, L) with weight (D, W).

    Returns y, or (y, final_states) with `return_final_states`. It is differentiable in x, weight,
    bias, initial_states and residual, and through the final states.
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

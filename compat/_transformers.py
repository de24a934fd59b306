"""Routing a transformers model's convolutions to convsmith.

Each layer that calls transformers' `causal_conv1d_fn` and `causal_conv1d_update` has its own slot
for them, which is what `kernelize` fills. Filling it affects that instance alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidTypeError, InvalidValueError
from ..ops.causal import causal_conv1d_fn
from ..ops.provider import needs_gradient
from ..ops.transforms import differentiating
from ..ops.update import causal_conv1d_update

_TESTED = "5.27"
_FUSED = (None, "silu", "swish")
_REPLACED = "_convsmith_replaced"


def _unfused(y: Tensor, activation: str) -> Tensor:
    """The model's own activation, where it is not one that the kernels have."""
    from transformers.activations import ACT2FN

    result: Tensor = ACT2FN[activation](y)
    return result


def _whole(
    slot: Any,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    seq_idx: Tensor | None = None,
    **ignored: Any,
) -> Tensor:
    if activation not in _FUSED:
        return _unfused(
            _whole(slot, hidden_states, weight, bias, None, dilation, seq_idx), activation
        )
    if seq_idx is not None and (history := hidden_states.shape[-1] - seq_idx.shape[-1]) > 0:
        # The cache has put the history in front, and it goes with the first token.
        seq_idx = torch.cat([seq_idx[:, :1].expand(-1, history), seq_idx], dim=1)
    y: Tensor = causal_conv1d_fn(
        hidden_states, weight, bias, seq_idx, activation=activation, dilation=dilation
    )
    return y


def _step(
    slot: Any,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **ignored: Any,
) -> Tensor:
    if activation not in _FUSED:
        return _unfused(_step(slot, hidden_states, conv_state, weight, bias), activation)
    if not (needs_gradient(hidden_states, conv_state, weight, bias) or differentiating()):
        return causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)
    # The update has no gradient, and the function that it replaces does.
    joined = torch.cat([conv_state, hidden_states], dim=-1)
    conv_state.copy_(joined[..., -conv_state.shape[-1] :])
    y = _whole(slot, joined, weight, bias, activation)
    return y[..., -hidden_states.shape[-1] :].to(hidden_states.dtype)


_ROUTES: dict[str, Callable[..., Tensor]] = {
    "causal_conv1d_fn": _whole,
    "causal_conv1d_update": _step,
}


def _layers(model: torch.nn.Module) -> Iterator[dict[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"model is {type(model).__name__}; expected a torch.nn.Module.")
    for module in model.modules():
        slots = vars(module).get("_kernel_funcs", {})
        if found := {name: slots[name] for name in _ROUTES if name in slots}:
            yield found


def patch(model: torch.nn.Module) -> int:
    """Serve the model's causal convolutions with convsmith. Returns the number of layers served."""
    layers = list(_layers(model))
    if not layers:
        version = getattr(sys.modules.get("transformers"), "__version__", "none")
        raise InvalidValueError(
            f"model is a {type(model).__name__} with nothing to patch; expected layers that call "
            f"transformers' causal_conv1d_fn. That needs transformers {_TESTED} (found: {version}) "
            "and its dependency `kernels`."
        )
    for slots in layers:
        for name, slot in slots.items():
            earlier = vars(slot).get("forward")
            if getattr(earlier, "__func__", None) is not _ROUTES[name]:
                if earlier:
                    vars(slot)[_REPLACED] = earlier
                slot.forward = MethodType(_ROUTES[name], slot)
    return len(layers)


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    for slots in _layers(model):
        for name, slot in slots.items():
            if getattr(slot.forward, "__func__", None) is _ROUTES[name]:
                del slot.forward
                if earlier := vars(slot).pop(_REPLACED, None):
                    slot.forward = earlier

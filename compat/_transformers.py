"""Routing a transformers layer's `causal_conv1d_fn` and `causal_conv1d_update` to convsmith.

With `kernels` 0.19, each layer has its own slot for them, which is what `kernelize` fills. Before
that, or without `kernels`, they are globals of the model's module. Those are wrapped, and hooks on
a patched layer tell the wrappers whose call it is. Either way, other instances are unaffected.

Each route's first argument is the slot, or the function that it stands in for. Pickles of patched
models name the functions in this module.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.errors import UnsupportedError
from ..ops.causal import causal_conv1d_fn
from ..ops.fused import Fused
from ..ops.update import causal_conv1d_update
from ..ops.watchers import differentiating, needs_gradient
from ._depthwise import is_depthwise
from ._packing import packing, sequence_ids

_FUSED = (None, "silu", "swish")
_REPLACED = "_convsmith_replaced"
_HOOKS = "_convsmith_hooks"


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
    **keywords: Any,
) -> Tensor:
    if activation not in _FUSED:
        plain = _whole(slot, hidden_states, weight, bias, None, dilation, **keywords)
        return _unfused(plain, activation)
    width = (weight.shape[-1] - 1) * dilation + 1
    return causal_conv1d_fn(
        hidden_states,
        weight,
        bias,
        sequence_ids(slot.__module__, keywords, hidden_states, width),
        activation="silu" if activation else None,
        dilation=dilation,
    )


def _step(
    slot: Any,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Tensor:
    if activation not in _FUSED:
        plain = _step(slot, hidden_states, conv_state, weight, bias, **keywords)
        return _unfused(plain, activation)
    has_gradient = needs_gradient(hidden_states, conv_state, weight, bias) or differentiating()
    if not (has_gradient or (packing(keywords) and hidden_states.shape[-1] > 1)):
        return causal_conv1d_update(
            hidden_states, conv_state, weight, bias, "silu" if activation else None
        )
    # The update has no gradient, and takes one sequence in each row.
    joined = torch.cat([conv_state, hidden_states], dim=-1)
    y = _whole(slot, joined, weight, bias, activation, **keywords)
    conv_state.copy_(joined[..., -conv_state.shape[-1] :])
    return y[..., -hidden_states.shape[-1] :].to(hidden_states.dtype)


DYNAMIC = Fused("conv(x, taps[t, h, -k])")


def _dynamic(
    slot: Any,
    hidden_states: Tensor,
    static_weight: Tensor,
    dynamic_weights: Tensor,
    **keywords: Any,
) -> Tensor:
    """Inkling 2's, for a prompt or a step. The cache has put its state in front of the tokens."""
    _, length, _, width = dynamic_weights.shape
    state_length = hidden_states.shape[2] - length
    state = None
    if state_length:
        state = hidden_states[..., :state_length].float()
        state = torch.nn.functional.pad(state, (max(width - 1 - state_length, 0), 0))
    tokens, weight = hidden_states[..., state_length:], static_weight.flip(0).T
    seq_idx = sequence_ids(slot.__module__, keywords, tokens, 0)
    y = DYNAMIC(tokens.float(), weight, None, seq_idx, state, taps=dynamic_weights)
    assert isinstance(y, Tensor)
    return y.mT


_ROUTES: dict[str, Callable[..., Tensor]] = {
    "causal_conv1d_fn": _whole,
    "causal_conv1d_update": _step,
    "dynamic_causal_conv1d_fn": _dynamic,
    "dynamic_causal_conv1d_update": _dynamic,
}


def _own_slots(layer: Module) -> dict[str, Any]:
    """Older versions of `kernels` list slots in a layer too, but its calls never look there."""
    forwards = (vars(kind).get("forward") for kind in type(layer).__mro__)
    if not any(inspect.isfunction(f) and "_kernel_funcs" in f.__code__.co_names for f in forwards):
        return {}
    slots = vars(layer).get("_kernel_funcs", {})
    return {name: slots[name] for name in _ROUTES if name in slots}


def _globals(layer: Module) -> dict[str, Any]:
    """Those of the transformers module that the layer's code is in."""
    names = (kind.__module__ for kind in type(layer).__mro__)
    found = next((name for name in names if name.startswith("transformers.models.")), None)
    return vars(sys.modules[found]) if found else {}


def calls_functions(layer: Module) -> bool:
    if _own_slots(layer):
        return True
    scope = _globals(layer)
    if "dynamic_causal_conv1d_fn" in scope and hasattr(layer, "static_weight"):
        return True
    if "causal_conv1d_fn" not in scope or not any(map(is_depthwise, layer.children())):
        return False
    # Earlier versions import these from a CUDA package, and otherwise convolve in line.
    origin = getattr(scope["causal_conv1d_fn"], "__module__", "")
    if not origin.startswith(("transformers.", "kernels.", __name__)):
        raise UnsupportedError(
            f"{type(layer).__name__} of transformers {sys.modules['transformers'].__version__} "
            "convolves in code that cannot be served; expected transformers 5.17 or later."
        )
    return True


class _Current(threading.local):
    inside_patched_layer = False


_current = _Current()


class _Switch:
    def __init__(self, name: str, original: Callable[..., Tensor]) -> None:
        self.name, self.original = name, original

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        if _current.inside_patched_layer:
            return _ROUTES[self.name](self.original, *arguments, **keywords)
        return self.original(*arguments, **keywords)


def _enter(layer: Module, inputs: Any) -> None:
    # Here and not in `serve`, so that it also happens where a pickle is loaded.
    scope = _globals(layer)
    for name in _ROUTES.keys() & scope.keys():
        if not isinstance(scope[name], _Switch):
            scope[name] = _Switch(name, scope[name])
    _current.inside_patched_layer = True


def _leave(layer: Module, inputs: Any, output: Any) -> None:
    _current.inside_patched_layer = False


def serve(layer: Module) -> None:
    restore(layer)
    if not (slots := _own_slots(layer)):
        vars(layer)[_HOOKS] = (
            layer.register_forward_pre_hook(_enter),
            layer.register_forward_hook(_leave, always_call=True),
        )
    for name, slot in slots.items():
        if earlier := vars(slot).get("forward"):
            vars(slot)[_REPLACED] = earlier
        slot.forward = MethodType(_ROUTES[name], slot)


def is_served(layer: Module) -> bool:
    routed = (_is_routed(name, slot) for name, slot in _own_slots(layer).items())
    return _HOOKS in vars(layer) or any(routed)


def _is_routed(name: str, slot: Any) -> bool:
    return getattr(slot.forward, "__func__", None) is _ROUTES[name]


def restore(layer: Module) -> None:
    if hooks := vars(layer).pop(_HOOKS, ()):
        for hook in hooks:
            hook.remove()
        # Any other patched layer wraps them again when it is next called.
        scope = _globals(layer)
        for name in _ROUTES.keys() & scope.keys():
            if isinstance(scope[name], _Switch):
                scope[name] = scope[name].original
    for name, slot in _own_slots(layer).items():
        if _is_routed(name, slot):
            del slot.forward
            if earlier := vars(slot).pop(_REPLACED, None):
                slot.forward = earlier

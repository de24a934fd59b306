"""Gives an operator what `torch.func` and forward mode need, which `custom_op` alone does not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.errors import UnsupportedError
from . import internals, onnx
from .provider import needs_gradient

Function = Callable[..., Any]


def differentiating() -> bool:
    """Whether forward mode or `torch.func` is taking a derivative."""
    return internals.forward_mode() or (
        internals.transforms_active() and internals.transform_takes_gradients()
    )


def transformed(*gradients: Tensor | None) -> bool:
    """Whether forward mode or any of `torch.func` is on, or `gradients` come in a batch."""
    batched = any(t is not None and internals.is_batched(t) for t in gradients)
    return batched or internals.forward_mode() or internals.transforms_active()


def refuse_derivatives(function: str, *tensors: Tensor | None) -> None:
    """For a function that has none. A transform would take its result for a constant."""
    if differentiating() and (
        (internals.transforms_active() and needs_gradient(*tensors))
        or torch.compiler.is_dynamo_compiling()
        or any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    ):
        raise UnsupportedError(
            f"{function} has no derivative; expected tensors that forward mode and torch.func are "
            "not following. Use causal_conv1d_fn with initial_states."
        )


def refuse_tangents() -> None:
    """Inside an operator that was called by its name, where PyTorch would drop them in silence."""
    if internals.forward_mode() and internals.tangents_enabled():
        raise UnsupportedError(
            "Forward mode cannot pass through an exported or compiled convsmith operator; "
            "expected a call of the Python function."
        )


def transformable(
    op: Any,
    remember: Function,
    backward: Function,
    jvp: Function,
    vmap: Function,
    for_onnx: Function | None = None,
) -> Function:
    """Registers the rules of `op`, and returns the function to call it by."""
    op.register_autograd(backward, setup_context=remember)
    op.register_vmap(vmap)

    def nestable(ctx: Any, *tangents: Any) -> Any:
        # PyTorch turns forward mode off in here, so an outer `jacfwd` would see a constant.
        with internals.with_tangents(True):
            saved = [
                t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors
            ]
            return jvp(SimpleNamespace(**vars(ctx), saved_tensors=saved), *tangents)

    methods = {
        "forward": lambda *inputs: op(*inputs),
        "setup_context": remember,
        "backward": backward,
        "jvp": nestable,
        "vmap": vmap,
    }
    rules: Any = type(
        "Convsmith", (torch.autograd.Function,), {n: staticmethod(f) for n, f in methods.items()}
    )

    def call(*inputs: Any) -> Any:
        if for_onnx is not None and onnx.exporting():
            return for_onnx(*inputs)
        if not differentiating():
            return op(*inputs)
        # Dynamo would trace `forward` alone, and leave the rules behind.
        hidden = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(rules.apply) if hidden else rules.apply)(*inputs)

    return call


def save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def or_zeros(values: Sequence[Tensor | None], likes: Sequence[Tensor | None]) -> list[Any]:
    """A tangent or gradient for each of `likes` that is a tensor."""
    return [
        None if like is None else torch.zeros_like(like) if value is None else value
        for value, like in zip(values, likes, strict=True)
    ]


def one_by_one(call: Function, size: int, dims: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """The batching rule for when the mapped axis cannot become part of another."""
    results = [
        call(
            *(
                v.select(d, i) if isinstance(d, int) else v
                for v, d in zip(inputs, dims, strict=True)
            )
        )
        for i in range(size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])

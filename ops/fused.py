"""`convsmith.fuse`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InvalidValueError
from ..core.formula import POSITIONS, parse
from ..runtime import plans
from ..runtime.fused import by_argument
from . import fused_rules as rules
from . import onnx
from .causal import dispatch, newest
from .causal_rules import Point, Setting
from .direct import direct
from .internals import constant_when_compiled
from .provider import needs_gradient, require_tensors, whole_when_traced
from .transforms import Function, refuse_derivatives, transformed


def _described(text: str) -> tuple[str, tuple[tuple[str, str, bool], ...]]:
    """The canonical text, and each operand's label, its name and whether it is a `name[t]`."""
    formula = parse(text)
    return formula.text, tuple((o.label, o.name, o.axes == POSITIONS) for o in formula.operands)


constant_when_compiled(_described)


class _Eager(torch.autograd.Function):
    """`rules.forward_op` without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, work: Function, rest: tuple[Any, ...], *tensors: Any) -> Any:
        results = work()
        rules.remember(ctx, (*tensors[:4], tensors[4:], *rest), None)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, None, *rules.gradients(ctx, *gradients)


def _operands(formula: str, tensors: dict[str, Any]) -> list[Tensor]:
    by_label = {label: tensors[name] for label, name, _ in _described(formula)[1]}
    require_tensors(by_label)
    return [*by_label.values()]


def _apply(t: dict[str, Any], options: dict[str, Any], final_dtype: Any, work: Any) -> Any:
    formula = options["fuse"]
    at, operands = Point(t["x"], t["weight"], t["bias"], t["initial_states"]), _operands(formula, t)
    s = Setting(t["seq_idx"], t["cu_seqlens"], t["lengths"], options["dilation"])
    if work is not None:
        return _Eager.apply(work, (*s, formula, final_dtype), *at, *operands)  # type: ignore[no-untyped-call]
    if not (transformed() or onnx.exporting()):
        return rules.forward_op(*at, operands, *s, formula, final_dtype)
    return rules.unfused(at, operands, s, formula, final_dtype)


def _dispatch_forward(
    fuse: str, dilation: Any, return_final_states: Any, activation: None = None, **tensors: Any
) -> Any:
    _operands(fuse, tensors)
    for label, name, is_mask in _described(fuse)[1]:
        if is_mask and needs_gradient(tensors[name]):
            raise InvalidValueError(
                f"{label} requires a gradient; expected none, as {label}[t] has none. Detach it."
            )
    options = {"fuse": fuse, "dilation": dilation, "return_final_states": return_final_states}
    return dispatch(lambda **given: _entry("forward", fuse)(**given), _apply, options, tensors)


def _dispatch_update(fuse: str, dilation: Any, activation: None = None, **tensors: Any) -> Any:
    operands = [operand.detach() for operand in _operands(fuse, tensors)]
    require_tensors({name: tensors[name] for name in ("x", "conv_state", "weight")}, **tensors)
    refuse_derivatives("A formula's update", *tensors.values())
    names = "x conv_state weight bias cache_seqlens conv_state_indices final_state_out"
    inputs = [None if tensors[n] is None else tensors[n].detach() for n in names.split()]
    op: Any = rules.update_op if inputs[-1] is None else rules.update_into_op
    op = rules.update_for_onnx if onnx.exporting() else op
    return op(*inputs, operands, whole_when_traced("dilation", dilation), fuse)


@functools.cache
def _entry(op: str, formula: str) -> Function:
    otherwise = _dispatch_forward if op == "forward" else _dispatch_update
    return direct(plans.fused(op, formula), otherwise, differentiable=op == "forward")


class Fused:
    """A formula around the convolution. Its operands are passed by keyword."""

    def __init__(self, formula: str) -> None:
        self.formula, operands = _described(formula)
        self._names = {label: name for label, name, _ in operands}

    def __repr__(self) -> str:
        return f"convsmith.fuse({self.formula!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self.formula,)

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
        **operands: Tensor,
    ) -> Any:
        """As `causal_conv1d_fn`. It is also differentiable in each operand but a `name[t]`."""
        compiling = torch.compiler.is_dynamo_compiling()
        call: Function = _dispatch_forward if compiling else _entry("forward", self.formula)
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
            **by_argument(self.formula, self._names, operands),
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
        **operands: Tensor,
    ) -> Tensor:
        """As `causal_conv1d_update`. The state holds what `conv` takes."""
        compiling = torch.compiler.is_dynamo_compiling()
        call: Function = _dispatch_update if compiling else _entry("update", self.formula)
        y: Tensor = call(
            x=x,
            conv_state=conv_state,
            weight=weight,
            bias=bias,
            cache_seqlens=cache_seqlens,
            conv_state_indices=conv_state_indices,
            final_state_out=final_state_out,
            dilation=dilation,
            fuse=self.formula,
            **by_argument(self.formula, self._names, operands),
        )
        return y


def fuse(formula: str) -> Fused:
    """The convolution and the element-wise operations around it, such as `c * conv(b * x)`, as one
    kernel, with its gradient and its decode step."""
    return Fused(formula)

"""`convsmith.fuse`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..core.formula import parse
from ..runtime.calls import Generated
from ..runtime.fused import by_argument
from ..runtime.plans import operation
from .causal import dispatch_forward, newest
from .direct import public_entry
from .internals import constant_when_compiled
from .update import dispatch_update


def _described(text: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The canonical text, and each operand's label with its name in the signature."""
    formula = parse(text)
    return formula.text, tuple((operand.label, operand.name) for operand in formula.operands)


constant_when_compiled(_described)


@functools.cache
def _forward_entry(formula: str) -> Generated:
    return public_entry(operation("forward", formula), dispatch_forward)


@functools.cache
def _update_entry(formula: str) -> Generated:
    return public_entry(operation("update", formula), dispatch_update, differentiable=False)


class Fused:
    """A formula around the convolution. Its operands are passed by keyword."""

    def __init__(self, formula: str) -> None:
        self.formula, operands = _described(formula)
        self._names = dict(operands)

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
        call: Generated = dispatch_update if compiling else _update_entry(self.formula)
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

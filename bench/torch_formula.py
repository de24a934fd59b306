"""A formula as a model would write it, in PyTorch's own operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.formula import Formula
from ..core.spec import Spec
from ..core.terms import Term, in_order
from ..ops.elementwise import broadcastable

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "less": lambda a, b: (a < b) * torch.ones_like(a + b),
    "at_most": lambda a, b: (a <= b) * torch.ones_like(a + b),
    "where": lambda c, a, b: torch.where(c != 0, a, b),
    "swish": F.silu,
    "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"),
    "rounded": lambda v: v,
    **{name: getattr(F, name) for name in ("silu", "gelu", "softplus", "elu")},
}


def _l2norm(v: Tensor, eps: float = 1e-6) -> Tensor:
    return v * torch.rsqrt((v * v).sum(-1, keepdim=True) + eps)


def _rms_norm(v: Tensor, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(v, [v.shape[-1]], eps=eps)


def _layer_norm(v: Tensor, eps: float = 1e-5) -> Tensor:
    return F.layer_norm(v, [v.shape[-1]], eps=eps)


# Each is over the last axis.
_OF_GROUPS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda v: v.sum(-1, keepdim=True).expand_as(v),
    "mean": lambda v: v.mean(-1, keepdim=True).expand_as(v),
    "l2norm": _l2norm,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
}
Convolve = Callable[[Tensor], Tensor]
# A function of x, the weight, the bias and any operands.
Form = Callable[..., Any]


class TorchFormula:
    """The terms are listed here, in plain values, so that `torch.compile` can follow a call."""

    def __init__(self, formula: Formula) -> None:
        roots = [formula.before, *(result.term for result in formula.results)]
        terms = in_order(roots)
        numbers = {term: number for number, term in enumerate(terms)}
        self.steps = [(t.op, _plain(t), [numbers[arg] for arg in t.args]) for t in terms]
        self.before, *self.results = (numbers[root] for root in roots)
        self.operands = [(o.label, o.name, o.axes) for o in formula.operands]

    def __call__(self, x: Tensor, operands: Mapping[str, Tensor], conv: Convolve) -> list[Tensor]:
        leaves = {"x": x}
        for label, name, axes in self.operands:
            leaves[name] = broadcastable(operands[label], axes, x.shape[1])
        # Each term's value, and the channels that it is on, if not all.
        values: list[Any] = []
        parts: list[tuple[int, int] | None] = []
        for op, setting, arguments in self.steps:
            part = setting if op == "part" else None
            for number in arguments:
                part = part or parts[number]
            given = [_cut(values[number], parts[number], part) for number in arguments]
            if op == "shift" and part:
                part = part[0] - setting, part[1] - setting
            if op == "conv":
                value = conv(values[self.before].to(x.dtype))
            elif op == "operand":
                value = leaves[setting]
            elif op == "number":
                value = torch.tensor(setting)
            else:
                value = _apply(op, setting, given)
            values.append(value)
            parts.append(part)
        # Ours are dense tensors of their own.
        return [_dense(values[number].to(x.dtype), parts[number]) for number in self.results]


def _plain(term: Term) -> Any:
    if term.op == "part":
        return term.value[0].start, term.value[0].stop
    if term.op in _OF_GROUPS:
        return term.value["n"].size, [value for name, value in term.value.items() if name != "n"]
    return term.value


def _cut(value: Tensor, has: tuple[int, int] | None, wanted: tuple[int, int] | None) -> Tensor:
    if wanted is None or has == wanted or value.ndim < 2 or value.shape[-2] == 1:
        return value
    first = has[0] if has else 0
    return value[..., wanted[0] - first : wanted[1] - first, :]


def _dense(value: Tensor, part: tuple[int, int] | None) -> Tensor:
    if part is None:
        return value
    return value.mT.contiguous().mT if value.stride(-2) == 1 else value.contiguous()


def _apply(op: str, setting: Any, given: list[Tensor]) -> Tensor:
    if op in ("part", "shift"):
        return given[0]
    if op == "**":
        return given[0].pow(setting)
    if op in _OF_GROUPS:
        size, options = setting
        groups = given[0].mT.unflatten(-1, (-1, size or given[0].shape[-2]))
        return _OF_GROUPS[op](groups, *options).flatten(-2).mT
    result: Tensor = (_ELEMENTWISE.get(op) or getattr(torch, op))(*given)
    return result


def token_taps(window: Tensor, taps: Tensor, newest_first: bool, dilation: int) -> Tensor:
    """What per-token taps (B, L, heads, W) add, from a signal with its history in front."""
    _, length, heads, width = taps.shape
    tokens: Tensor = window.mT.unflatten(-1, (heads, -1))
    products: list[Tensor] = [
        tokens[:, k * dilation : k * dilation + length]
        * taps[..., width - 1 - k if newest_first else k, None]
        for k in range(width)
    ]
    return sum(products[1:], products[0]).flatten(-2).mT


def with_formula(spec: Spec, conv: Form, state: Tensor | None = None) -> Form:
    """The formula around a causal `conv`. With a `state`, that is a step which leaves its window
    there."""
    formula, dilation, history, ahead = spec.formula, spec.dilation, spec.history, spec.lookahead
    evaluate, taps = TorchFormula(formula), formula.taps.label if formula.taps else None
    newest_first, is_tuple = formula.newest_tap_first, formula.is_tuple

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, **operands: Tensor) -> Any:
        def convolve(u: Tensor) -> Any:
            z = (
                conv(F.pad(u, (0, ahead)), weight, bias)[..., ahead:]
                if ahead
                else conv(u, weight, bias)
            )
            if taps is None:
                return z
            window = F.pad(u.mT, (0, 0, history - ahead, ahead)).mT if state is None else state
            return z + token_taps(window, operands[taps], newest_first, dilation)

        results = evaluate(x, operands, convolve)
        return tuple(results) if is_tuple else results[0]

    return run

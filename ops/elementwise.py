"""A formula's element-wise parts in PyTorch's operators: their values, and their tangents.

`torch.func` could differentiate them, but it does not work inside forward mode or checkpointing.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor

from ..core.derive import derive
from ..core.formula import HEADS, ROWS, TAPS, TOKENS, Formula, Result
from ..core.terms import Group, Term, in_order, make, operand
from .watchers import Tensors

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
}


def on_channels(tokens: Tensor, result: Result) -> Tensor:
    """Of a tensor with all channels, those that the result has."""
    part = result.channels
    return tokens[:, part.start : part.stop] if part else tokens


def broadcastable(operand: Tensor, axes: tuple[str, ...], channels: int) -> Tensor:
    """With the axes of x."""
    if axes == HEADS:
        heads = torch.arange(channels, device=operand.device) // (channels // operand.shape[2])
        return operand[:, :, heads].transpose(1, 2)
    return operand if axes in (TOKENS, TAPS) else operand.unsqueeze(2 if axes == ROWS else 1)


def result_dtype(formula: Formula, result: Result, tensors: Tensors) -> torch.dtype:
    names = [dtype_name(tensors[name]) for name in ("x", *(o.name for o in formula.operands))]
    dtype: torch.dtype = getattr(torch, formula.result_dtype(result, names[0], names[1:]))
    return dtype


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def arithmetic_dtype(tensors: Tensors) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in tensors.values())
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def _name(leaf: Term) -> str:
    return str(leaf.value if leaf.op == "operand" else leaf.op)


@functools.lru_cache(1024)
def _tangent(term: Term, moving: frozenset[str]) -> Term | None:
    """None if it depends on no leaf that is `moving`: it is then 0, even beside an infinity.

    The leaves' gradients are linear in the term's own. So their gradient by that, weighted by the
    leaves' tangents, is the term's tangent.
    """
    own = operand("gradient")
    weighted = [
        (gradient, make("tangent", value=_name(leaf)))
        for leaf, gradient in derive([(term, own)], for_tangents=True).items()
        if _name(leaf) in moving
    ]
    return derive(weighted).get(own)


class Evaluator:
    """Evaluates terms that are spelt out in primitives, on all channels of `x`.

    `leaves` has the operands by name, and `conv`. `moves` has the tangents of those that have one.
    All are of the type `dtype`.
    """

    def __init__(self, leaves: Tensors, moves: Tensors, x: Tensor, dtype: torch.dtype) -> None:
        self.leaves, self.moves = leaves, moves
        self.x = x
        self.one = torch.ones((), dtype=dtype, device=x.device)
        self.known: dict[Term, Tensor] = {}

    def __call__(self, term: Term) -> Tensor:
        for each in in_order([term]):
            if each not in self.known:
                self.known[each] = self._apply(each, *(self.known[arg] for arg in each.args))
        return self.known[term]

    def tangent(self, term: Term) -> Tensor:
        found = _tangent(term, frozenset(self.moves))
        return torch.zeros_like(self(term)) if found is None else self(found)

    def _apply(self, term: Term, *args: Tensor) -> Tensor:
        """One term's value, from those of its arguments. `within` is a mask of some ranges of
        channels, `part` is its argument on those channels, and `sum` gives each channel the sum
        over its group. `one` gives numbers the right type and device."""
        match term.op:
            case "number":
                return self.one * float(term.value)
            case "channels":
                return self.one * self.x.shape[1]
            case "conv" | "operand":
                return self.leaves[_name(term)]
            case "tangent":
                return self.moves[term.value]
            case "within":
                return self._within(term.value)
            case "part":
                # No derivative passes to the other channels, whatever is made of them.
                return torch.where(self._within(term.value), args[0], self.one)
            case "shift":
                return args[0].expand_as(self.x).roll(-term.value, 1)
            case "sum":
                return self._group_sums(args[0], term.value)
            case "power":
                return args[0].pow(term.value)
            case "rounded":
                # Round to the dtype of x, with a derivative of 1.
                (v,) = args
                return v + (v.to(self.x.dtype).to(v.dtype) - v).detach()
        value: Tensor = (_OPERATORS.get(term.op) or getattr(torch, term.op))(*args)
        return value

    def _within(self, parts: tuple[range, ...]) -> Tensor:
        d = torch.arange(self.x.shape[1], device=self.x.device)[:, None]
        return functools.reduce(operator.or_, ((d >= p.start) & (d < p.stop) for p in parts))

    def _group_sums(self, tensor: Tensor, group: Group) -> Tensor:
        tensor = tensor.expand_as(self.x)
        if group.size is None:
            return tensor.sum(1, keepdim=True)
        channels, before = self.x.shape[1], -group.offset % group.size
        after = (group.size - (channels + before) % group.size) % group.size
        padded = torch.nn.functional.pad(tensor, (0, 0, before, after))
        groups = padded.reshape(
            padded.shape[0], padded.shape[1] // group.size, group.size, padded.shape[2]
        )
        sums = groups.sum(2, keepdim=True).expand_as(groups).reshape(padded.shape)
        return sums[:, before : before + channels]

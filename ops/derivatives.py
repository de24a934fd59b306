"""Derivatives beyond the first gradient: forward mode, and the derivatives of a gradient.

With no activation and no formula, the convolution is bilinear in its signal (x and the initial
states) and its weight. So each derivative is a few such calls, with the formula's element-wise
parts on dual numbers between them. All of it is in the kernels' arithmetic type, and is rounded
once at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.formula import CHANNELS, POSITIONS, TOKENS, Formula
from .duals import Dual, evaluate, plus, slope
from .padding import SEQUENCES, unpadded
from .provider import Tensors


class Bilinear(NamedTuple):
    """The convolution with no activation and no formula, with the call's dilation."""

    # Gives the output, and the final states if its second argument is true.
    forward: Callable[[Tensors, bool], Tensors]
    backward: Callable[[Tensors], Tensors]


def arithmetic_dtype(tensors: Tensors) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in tensors.values())
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


class Direction:
    """A call's inputs `tensors`, as they move by `steps`. An input with no step stands still."""

    def __init__(
        self, bilinear: Bilinear, formula: Formula, tensors: Tensors, steps: Tensors
    ) -> None:
        self.bilinear, self.formula, self.tensors, self.steps = bilinear, formula, tensors, steps
        self.dtype = arithmetic_dtype(tensors)
        x = tensors["x"]
        self.one = torch.ones((), dtype=self.dtype, device=x.device)
        self.sequences = {name: tensors[name] for name in SEQUENCES if name in tensors}
        self.axes = {"x": TOKENS} | {operand.name: operand.axes for operand in formula.operands}
        self.leaves = {name: self._leaf(name) for name in self.axes}
        u = evaluate(formula.before, self.leaves, self.one).map(self.unpadded)
        if formula.before.op != "operand":
            # What `conv` takes is rounded to the dtype of x. Rounding has a derivative of 1.
            rounded = u.value.to(x.dtype).to(self.dtype)
            u = Dual(u.value + (rounded - u.value).detach(), u.tangent)
        # The inputs of the bilinear call, and how they move.
        inputs = {"x": u} | {
            name: self.dual(name)
            for name in ("weight", "bias", "initial_states")
            if name in tensors
        }
        self.at = {name: dual.value for name, dual in inputs.items()} | self.sequences
        self.moved = {
            name: torch.zeros_like(dual.value) if dual.tangent is None else dual.tangent
            for name, dual in inputs.items()
        } | self.sequences

    def unpadded(self, tokens: Tensor) -> Tensor:
        return unpadded(tokens.expand(self.tensors["x"].shape), self.tensors)

    def dual(self, name: str) -> Dual:
        return Dual(self.tensors[name], self.steps.get(name)).map(lambda t: t.to(self.dtype))

    def _leaf(self, name: str) -> Dual:
        """Masking each leaf keeps NaN in the padding out of the derivatives too."""
        leaf = self.dual(name)
        if self.axes[name] != TOKENS:
            leaf = leaf.map(lambda tensor: tensor[:, None])
        return leaf.map(self.unpadded)

    def _convolved(self, with_states: bool) -> tuple[Dual, Tensor | None]:
        """The result of `conv`, and the tangent of the final states."""
        forward = self.bilinear.forward
        signal_moves = forward(self.moved | {"weight": self.at["weight"]}, with_states)
        weight_moves = forward(_without_bias(self.at) | {"weight": self.moved["weight"]}, False)
        # Where the formula is `conv(…)` itself, no derivative depends on this value.
        is_linear = self.formula.after.op == "conv"
        z = signal_moves["out"] if is_linear else forward(self.at, False)["out"]
        tangent = signal_moves["out"] + weight_moves["out"]
        return Dual(z, tangent), signal_moves.get("final_states_out")

    def of_results(self, final_dtype: torch.dtype | None) -> Tensors:
        """The tangents of the output and, with a `final_dtype`, of the final states."""
        z, final = self._convolved(final_dtype is not None)
        y = evaluate(self.formula.after, self.leaves | {"conv": z}, self.one)
        tangent = plus(y.tangent, self.steps.get("residual"))
        results = {"out": self.unpadded(tangent).to(self.tensors["x"].dtype)}
        if final is not None:
            results["final_states_out"] = final.to(final_dtype)
        return results

    def of_gradients(self) -> Tensors:
        """The tangents of the backward pass's results, by the names of the inputs that they are
        gradients of. `dout` and `dfinal_states` are among the inputs, and may have steps."""
        after, before, backward = self.formula.after, self.formula.before, self.bilinear.backward
        leaves = self.leaves | {"conv": self._convolved(False)[0]}
        dout = self.dual("dout").map(self.unpadded)
        g = (dout * slope(after, leaves, "conv", self.one)).map(self.unpadded)
        incoming = {"dout": g.value}
        change = {"dout": torch.zeros_like(g.value) if g.tangent is None else g.tangent}
        if "dfinal_states" in self.tensors:
            dfinal = self.dual("dfinal_states")
            incoming["dfinal_states"] = dfinal.value
            if dfinal.tangent is not None:
                change["dfinal_states"] = dfinal.tangent
        inputs_move = backward(_without_bias(self.moved) | {"dout": g.value})
        incoming_moves = backward(self.at | change)
        found = {
            name: plus(incoming_moves[f"d{name}"], inputs_move.get(f"d{name}"))
            for name in self.at
            if name not in SEQUENCES
        }
        # Where `conv` takes x itself, no derivative depends on the value of du.
        is_linear = before.op == "operand"
        du = Dual(found["x"] if is_linear else backward(self.at | incoming)["dx"], found["x"])
        for name, axes in self.axes.items():
            if axes == POSITIONS:
                continue
            tangent = torch.zeros_like(self.one)
            for gradient, term in ((du, before), (dout, after)):
                if (derivative := slope(term, leaves, name, self.one)) is not None:
                    tangent = plus(tangent, (gradient * derivative).tangent)
            tangent = self.unpadded(tangent)
            found[name] = tangent.sum((0, 2)) if axes == CHANNELS else tangent.contiguous()
        return {name: tangent.to(self.tensors[name].dtype) for name, tangent in found.items()}


def _without_bias(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != "bias"}

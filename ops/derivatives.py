"""Derivatives beyond the first gradient: forward mode, and the derivatives of a gradient.

With no activation and no formula, the convolution is bilinear in its signal (x and the initial
states) and its filter (the weight and any per-token taps). So each derivative is a few such calls,
with the formula's element-wise parts on dual numbers between them. All of it is in the kernels'
arithmetic type, and is rounded once at the end.

A *formula* is element-wise maths around the convolution: `before` gives its input u, and each
result is an expression (a term) in its output, the leaf `conv`. A `Dual` is a value with its
tangent, where None stands for 0. `unpadded` zeroes the tokens that are padding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.derive import derive
from ..core.formula import CHANNELS, HEADS, POSITIONS, ROWS, TAPS, TOKENS, Formula, Result
from ..core.functions import expander
from ..core.terms import CONV, make, number, operand
from .duals import Dual, Evaluator, broadcastable, dual, on_channels, plus, result_dtype
from .padding import SEQUENCES, unpadded
from .watchers import Tensors

# The name of the per-token taps in a bilinear call.
_TAPS = "operand0"


class Bilinear(NamedTuple):
    """The convolution alone, with the call's dilation, taps and lookahead."""

    # Gives the output, and the final states if its second argument is true.
    forward: Callable[[Tensors, bool], Tensors]
    backward: Callable[[Tensors], Tensors]


def arithmetic_dtype(tensors: Tensors) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in tensors.values())
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


class Direction:
    """A call's inputs `tensors`, and their tangents `moves`. An input with none stands still."""

    def __init__(
        self, bilinear: Bilinear, formula: Formula, tensors: Tensors, moves: Tensors
    ) -> None:
        self.bilinear = bilinear
        self.formula = formula
        self.tensors = tensors
        self.moves = moves
        self.dtype = arithmetic_dtype(tensors)
        self.sequences = {name: tensors[name] for name in SEQUENCES if name in tensors}
        # The inputs of the element-wise parts. Per-token taps go to the bilinear call instead.
        self.axes = {"x": TOKENS} | {o.name: o.axes for o in formula.operands if o.axes != TAPS}
        expand = expander()
        self.before = expand(formula.before)
        self.results = {result: expand(result.term) for result in formula.results}
        self.evaluate = Evaluator({n: self._leaf(n) for n in self.axes}, tensors["x"], self.dtype)
        # What `conv` takes is rounded to the dtype of x.
        takes_x_itself = self.before.op == "operand"
        u = self.evaluate(
            self.before if takes_x_itself else expand(make("rounded", formula.before, value={}))
        )
        # The inputs of the bilinear call, and how they move.
        inputs = {"x": u.map(self.unpadded)}
        inputs |= {n: self.dual(n) for n in ("weight", "bias", "initial_states") if n in tensors}
        if formula.taps:
            inputs[_TAPS] = self.dual(formula.taps.name)
        # `at` has the values and `moved` the tangents. Both carry the bounds of the sequences.
        self.at = {name: each.value for name, each in inputs.items()} | self.sequences
        self.moved = {name: _tangent_of(each) for name, each in inputs.items()} | self.sequences

    def unpadded(self, tokens: Tensor) -> Tensor:
        return unpadded(tokens.expand(self.tensors["x"].shape), self.tensors)

    def dual(self, name: str) -> Dual:
        return Dual(self.tensors[name], self.moves.get(name)).map(lambda t: t.to(self.dtype))

    def _leaf(self, name: str) -> Dual:
        """Masking each leaf keeps NaN in the padding out of the derivatives too."""
        channels = self.tensors["x"].shape[1]
        leaf = self.dual(name).map(lambda tensor: broadcastable(tensor, self.axes[name], channels))
        return leaf.map(self.unpadded)

    def _convolve(self, with_states: bool) -> Tensor | None:
        """Give the evaluator the result of `conv`. Returns the tangent of the final states."""
        forward = self.bilinear.forward
        signal_moves = forward(self.moved | _filter_of(self.at), with_states)
        filter_moves = forward(_without_bias(self.at) | _filter_of(self.moved), False)
        # Where the formula is `conv(…)` itself, no derivative depends on this value.
        is_linear = all(term is CONV for term in self.results.values())
        z = signal_moves["out"] if is_linear else forward(self.at, False)["out"]
        self.evaluate.leaves["conv"] = Dual(z, signal_moves["out"] + filter_moves["out"])
        return signal_moves.get("final_states_out")

    def of_results(self, final_dtype: torch.dtype | None) -> Tensors:
        """The tangents of the outputs and, with a `final_dtype`, of the final states."""
        final = self._convolve(final_dtype is not None)
        found = {}
        for result, term in self.results.items():
            tangent = plus(_tangent_of(dual(self.evaluate(term))), self.moves.get("residual"))
            tangent = on_channels(self.unpadded(tangent), result)
            found[result.name] = tangent.to(result_dtype(self.formula, result, self.tensors))
        if final is not None:
            found["final_states_out"] = final.to(final_dtype)
        return found

    def _upstream(self, result: Result) -> Dual:
        """A result's dout, on all channels."""
        found = self.dual(f"d{result.name}")
        if part := result.channels:
            sides = 0, 0, part.start, self.tensors["x"].shape[1] - part.stop
            found = found.map(lambda tensor: torch.nn.functional.pad(tensor, sides))
        return found.map(self.unpadded)

    def of_gradients(self) -> Tensors:
        """The tangents of the backward pass's results, by the names of the inputs that they are
        gradients of. `dout` and `dfinal_states` are among the inputs, and may move."""
        backward, evaluate = self.bilinear.backward, self.evaluate
        self._convolve(with_states=False)
        evaluate.leaves |= {f"d{result.name}": self._upstream(result) for result in self.results}
        # `derive` takes (term, its gradient) pairs, and gives the gradient of each leaf.
        result_gradients = derive(
            [(term, operand(f"d{r.name}")) for r, term in self.results.items()]
        )
        before_gradients = derive([(self.before, operand("du"))])
        dconv = dual(evaluate(result_gradients.get(CONV, number(0)))).map(self.unpadded)
        incoming = {"dout": dconv.value}
        incoming_tangents = {"dout": _tangent_of(dconv)}
        if "dfinal_states" in self.tensors:
            dfinal = self.dual("dfinal_states")
            incoming["dfinal_states"] = dfinal.value
            if dfinal.tangent is not None:
                incoming_tangents["dfinal_states"] = dfinal.tangent
        # The product rule: move the convolution's inputs, and then the incoming gradients. No
        # gradient depends on the bias, and what dfinal_states adds depends on no input.
        inputs_move = backward(_without_bias(self.moved) | {"dout": dconv.value})
        incoming_moves = backward(self.at | incoming_tangents)
        tangents = {
            name: plus(incoming_moves[f"d{name}"], inputs_move.get(f"d{name}"))
            for name in self.at
            if name not in SEQUENCES
        }
        if self.formula.taps:
            tangents[self.formula.taps.name] = tangents.pop(_TAPS)
        # Where `conv` takes x itself, no derivative depends on the value of du.
        is_linear = self.before.op == "operand"
        du = tangents["x"] if is_linear else backward(self.at | incoming)["dx"]
        evaluate.leaves["du"] = Dual(du, tangents["x"])
        for name, axes in self.axes.items():
            if not self.tensors[name].is_floating_point():
                continue
            tangent = torch.zeros_like(du)
            for gradients in (before_gradients, result_gradients):
                if operand(name) in gradients:
                    tangent = plus(tangent, dual(evaluate(gradients[operand(name)])).tangent)
            tangent = self.unpadded(tangent)
            # Of (batch, channel, token), sum over the axes that the operand does not have.
            if axes == HEADS:
                tangent = tangent.mT.unflatten(2, (self.tensors[name].shape[2], -1))
            lacking = {CHANNELS: (0, 2), POSITIONS: (1,), ROWS: (2,), HEADS: (3,)}.get(axes)
            tangents[name] = tangent.sum(lacking) if lacking else tangent.contiguous()
        return {name: tangent.to(self.tensors[name].dtype) for name, tangent in tangents.items()}


def _without_bias(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != "bias"}


def _filter_of(tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in ("weight", _TAPS) if name in tensors}


def _tangent_of(each: Dual) -> Tensor:
    tangent: Tensor | None = each.tangent
    return torch.zeros_like(each.value) if tangent is None else tangent

"""Derivatives beyond the first gradient: forward mode, and the derivatives of a gradient.

With no activation and no formula, the convolution is bilinear in its signal (x and the initial
states) and its filter (the weight and any per-token taps). So each derivative is a few such calls,
with the formula's element-wise parts and their tangents between them. All of it is in the kernels'
arithmetic type, and is rounded once at the end.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.derive import derive
from ..core.formula import CHANNELS, HEADS, POSITIONS, ROWS, TAPS, TOKENS, Formula
from ..core.functions import expander
from ..core.terms import CONV, make, number, operand
from .elementwise import Evaluator, arithmetic_dtype, broadcastable, on_channels, result_dtype
from .watchers import Tensors

# The arguments that say which tokens form a sequence.
_SEQUENCES = ("seq_idx", "cu_seqlens", "lengths")
# The name of the per-token taps in a bilinear call.
_TAPS = "operand0"


def unpadded(tokens: Tensor, tensors: Tensors) -> Tensor:
    """`tokens` (B, D, L), with zeros where the call of `tensors` has padding."""
    if "seq_idx" in tensors:
        return tokens.masked_fill(tensors["seq_idx"][:, None] < 0, 0)
    if "lengths" in tensors:
        ends = tensors["lengths"]
    elif "cu_seqlens" in tensors:
        ends = tensors["cu_seqlens"][-1:]
    else:
        return tokens
    positions = torch.arange(tokens.shape[2], device=tokens.device)
    return tokens.masked_fill(positions >= ends[:, None, None], 0)


class Direction:
    """A call's inputs `tensors`, and their tangents `moves`. An input with none stands still.

    `forward` and `backward` are the convolution alone, with the call's dilation, taps and
    lookahead. `forward` gives the final states too if its second argument is true.
    """

    def __init__(
        self,
        forward: Callable[[Tensors, bool], Tensors],
        backward: Callable[[Tensors], Tensors],
        formula: Formula,
        tensors: Tensors,
        moves: Tensors,
    ) -> None:
        self.forward, self.backward = forward, backward
        self.formula, self.tensors, self.moves = formula, tensors, moves
        x, self.dtype = tensors["x"], arithmetic_dtype(tensors)
        # The inputs of the element-wise parts. Per-token taps go to the bilinear call instead.
        self.axes = {"x": TOKENS} | {o.name: o.axes for o in formula.operands if o.axes != TAPS}
        expand = expander()
        self.before = expand(formula.before)
        self.results = {result: expand(result.term) for result in formula.results}
        self.evaluate = Evaluator(self._leaves(tensors), self._leaves(moves), x, self.dtype)
        # What `conv` takes is rounded to the dtype of x.
        takes_x_itself = self.before.op == "operand"
        u = self.before if takes_x_itself else expand(make("rounded", formula.before, value={}))
        # The inputs of the bilinear call: `at` has the values, and `moved` the tangents.
        at = self._bilinear_inputs(self.evaluate(u), tensors)
        moved = self._bilinear_inputs(self.evaluate.tangent(u), moves)
        moved |= {name: torch.zeros_like(at[name]) for name in at if name not in moved}
        sequences = {name: tensors[name] for name in _SEQUENCES if name in tensors}
        self.at, self.moved = at | sequences, moved | sequences

    def _unpadded(self, tokens: Tensor) -> Tensor:
        return unpadded(tokens.expand(self.tensors["x"].shape), self.tensors)

    def _leaves(self, values: Tensors) -> Tensors:
        """x, the operands and each dout that `values` has, on all channels."""
        channels, found = self.tensors["x"].shape[1], {}
        for name, axes in self.axes.items():
            if name in values:
                found[name] = broadcastable(values[name].to(self.dtype), axes, channels)
        for result in self.results:
            if (name := f"d{result.name}") in values:
                found[name] = values[name].to(self.dtype)
                if part := result.channels:
                    sides = 0, 0, part.start, channels - part.stop
                    found[name] = torch.nn.functional.pad(found[name], sides)
        # Masking each leaf keeps NaN in the padding out of the derivatives too.
        return {name: self._unpadded(leaf) for name, leaf in found.items()}

    def _bilinear_inputs(self, u: Tensor, values: Tensors) -> Tensors:
        found: Tensors = {n: values[n] for n in ("weight", "bias", "initial_states") if n in values}
        if (taps := self.formula.taps) and taps.name in values:
            found[_TAPS] = values[taps.name]
        return {"x": self._unpadded(u)} | {n: t.to(self.dtype) for n, t in found.items()}

    def _convolve(self, with_states: bool) -> Tensor | None:
        """Give the evaluator the result of `conv`. Returns the tangent of the final states."""
        signal_moves = self.forward(self.moved | _filter_of(self.at), with_states)
        filter_moves = self.forward(without_bias(self.at) | _filter_of(self.moved), False)
        # Where the formula is `conv(…)` itself, no derivative depends on this value.
        is_linear = all(term is CONV for term in self.results.values())
        z = signal_moves["out"] if is_linear else self.forward(self.at, False)["out"]
        self.evaluate.leaves["conv"] = z
        self.evaluate.moves["conv"] = signal_moves["out"] + filter_moves["out"]
        return signal_moves.get("final_states_out")

    def of_results(self, final_dtype: torch.dtype | None) -> Tensors:
        """The tangents of the outputs and, with a `final_dtype`, of the final states."""
        final = self._convolve(final_dtype is not None)
        found = {}
        for result, term in self.results.items():
            tangent = self.evaluate.tangent(term)
            if "residual" in self.moves:
                tangent = tangent + self.moves["residual"]
            tangent = on_channels(self._unpadded(tangent), result)
            found[result.name] = tangent.to(result_dtype(self.formula, result, self.tensors))
        if final is not None:
            found["final_states_out"] = final.to(final_dtype)
        return found

    def of_gradients(self) -> Tensors:
        """The tangents of the backward pass's results, by the names of the inputs that they are
        gradients of. `dout` and `dfinal_states` are among the inputs, and may move."""
        tensors, evaluate = self.tensors, self.evaluate
        self._convolve(with_states=False)
        # `derive` takes (term, its gradient) pairs, and gives the gradient of each leaf.
        douts = [(term, operand(f"d{result.name}")) for result, term in self.results.items()]
        gradients = derive([*douts, (self.before, operand("du"))])
        dconv = gradients.get(CONV, number(0))
        dz = self._unpadded(evaluate(dconv))
        incoming = {"dout": dz}
        incoming_tangents = {"dout": self._unpadded(evaluate.tangent(dconv))}
        for into, values in ((incoming, tensors), (incoming_tangents, self.moves)):
            if "dfinal_states" in values:
                into["dfinal_states"] = values["dfinal_states"].to(self.dtype)
        # The product rule: move the incoming gradients, and then the convolution's inputs. No
        # gradient depends on the bias, and what dfinal_states adds depends on no input.
        found = self.backward(self.at | incoming_tangents)
        for name, tangent in self.backward(without_bias(self.moved) | {"dout": dz}).items():
            found[name] = found[name] + tangent
        tangents = {name.removeprefix("d"): tangent for name, tangent in found.items()}
        if self.formula.taps:
            tangents[self.formula.taps.name] = tangents.pop(_TAPS)
        # Where `conv` takes x itself, no derivative depends on the value of du.
        is_linear = self.before.op == "operand"
        du = tangents["x"] if is_linear else self.backward(self.at | incoming)["dx"]
        evaluate.leaves["du"], evaluate.moves["du"] = du, tangents["x"]
        for name, axes in self.axes.items():
            if not tensors[name].is_floating_point():
                continue
            tangent = evaluate.tangent(gradients.get(operand(name), number(0)))
            tangent = self._unpadded(torch.zeros_like(du) + tangent)
            # Of (batch, channel, token), sum over the axes that the operand does not have.
            if axes == HEADS:
                tangent = tangent.mT.unflatten(2, (tensors[name].shape[2], -1))
            lacking = {CHANNELS: (0, 2), POSITIONS: (1,), ROWS: (2,), HEADS: (3,)}.get(axes)
            tangents[name] = tangent.sum(lacking) if lacking else tangent.contiguous()
        return {name: tangent.to(tensors[name].dtype) for name, tangent in tangents.items()}


def without_bias(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name != "bias"}


def _filter_of(tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in ("weight", _TAPS) if name in tensors}

"""The causal convolution and its backward pass as PyTorch functions, with or without a formula."""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch

from ..core.formula import POSITIONS, RESULT_NAMES, Formula
from ..core.parser import detached, parse
from ..core.terms import CONV, in_order
from . import onnx
from .derivatives import Direction, unpadded
from .elementwise import dtype_name, on_channels, result_dtype
from .functions import Function
from .operators import register
from .watchers import Options, Tensors


def whole_formula(function: Function, options: Options) -> Formula:
    """All but the residual."""
    return parse(function.formula or ("silu(conv(x))" if options.get("activation") else "conv(x)"))


class _Causal(Function):
    def direction(self, tensors: Tensors, options: Options, moves: Tensors) -> Direction:
        formula, dilation = whole_formula(self, options), {"dilation": options.get("dilation", 1)}
        arguments = ["x"]
        if formula.taps:
            arguments.append("taps[t, h, -k]" if formula.newest_tap_first else "taps[t, h, k]")
        if formula.ahead:
            arguments.append(f"ahead={formula.ahead}")
        bare = f"conv({', '.join(arguments)})" if arguments[1:] else None

        def forward(inputs: Tensors, with_states: bool) -> Tensors:
            return Forward.of(bare)(inputs, dilation | {"return_final_states": with_states})

        backward = functools.partial(Backward.of(bare), options=dilation)
        return Direction(forward, backward, formula, tensors, moves)

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        """Where channels do not mix, the mapped axis becomes more of them."""
        arguments = self.operation.tensors
        channel_axes = {
            n: each.axes.index("D") for n, each in arguments.items() if "D" in each.axes
        }
        mixes = self.operation.formula.mixes_channels or options.get("position_gradients")
        if mixes or any(name not in channel_axes for name in names):
            return super().mapped(tensors, options, names, size)
        channels = tensors["x"].shape[-2]
        wide = dict(tensors)
        for name in tensors.keys() & channel_axes.keys():
            tensor, axis = tensors[name], channel_axes[name]
            if name not in names:
                tensor = tensor.expand(size, *tensor.shape)
            wide[name] = tensor.movedim(0, axis).flatten(axis, axis + 1)
        return {
            name: result.unflatten(channel_axes[name], (size, channels)).movedim(
                channel_axes[name], 0
            )
            for name, result in self(wide, options).items()
        }


def _final_dtype(tensors: Tensors, options: Options) -> torch.dtype | None:
    default = tensors["x"].dtype if options.get("return_final_states") else None
    return getattr(torch, options["final_dtype"]) if options.get("final_dtype") else default


@register
class Forward(_Causal):
    name = "forward"

    def run(self, tensors: Tensors, options: Options) -> Tensors:
        if "final_states_out" in tensors:
            options = {**options, "final_dtype": dtype_name(tensors["final_states_out"])}
            if "initial_states" in tensors:
                # The backward pass needs them, and the final states may overwrite them.
                tensors = tensors | {"initial_states": tensors["initial_states"].clone()}
        return super().run(tensors, options)

    def in_onnx(self, tensors: Tensors, options: Options) -> Tensors:
        formula = whole_formula(self, options)
        return onnx.forward(formula, tensors, options["dilation"], _final_dtype(tensors, options))

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        formula, text = self.operation.formula, self.formula
        inputs = tensors | {f"d{n}": incoming[n] for n in incoming if n != "final_states_out"}
        inputs.pop("residual", None)
        if "final_states_out" in incoming:
            inputs["dfinal_states"] = incoming["final_states_out"]
        own = {"activation": options.get("activation"), "dilation": options.get("dilation", 1)}
        if any(each.axes == POSITIONS and each.name in wanted for each in formula.operands):
            own["position_gradients"] = True
        unreached: Collection[str] = ()
        if unused := [result for result in formula.results if result.name not in incoming]:
            for result in unused:
                like = on_channels(tensors["x"], result)
                dtype = result_dtype(formula, result, tensors)
                inputs[f"d{result.name}"] = torch.zeros_like(like, dtype=dtype)
            text, unreached = _without_unused(formula, incoming)
            text, own["activation"] = self.formula and text, None
        results = Backward.of(text)(inputs, own)
        found = {
            name[1:]: gradient for name, gradient in results.items() if name[1:] not in unreached
        }
        if "residual" in wanted and "out" in incoming:
            found["residual"] = unpadded(incoming["out"], tensors)
        return found

    def tangents(self, tensors: Tensors, options: Options, moves: Tensors) -> Tensors:
        return self.direction(tensors, options, moves).of_results(_final_dtype(tensors, options))


def _without_unused(formula: Formula, incoming: Tensors) -> tuple[str, list[str]]:
    """The formula for a backward pass in which some results have no gradient, and the inputs that
    then have none. Zeros in place of such a gradient would give NaN where a slope is infinite."""
    used = in_order(result.term for result in formula.results if result.name in incoming)
    # Zeros do no harm where a gradient arrives anyway, and then the usual kernel serves.
    cut = tuple(
        number
        for number, result in enumerate(formula.results)
        if (result.term.args[0] if result.term.op == "part" else result.term) not in used
    )
    if CONV in used:
        return detached(formula.text, cut, False) if cut else formula.text, []
    unreached = ["weight", "bias", *([formula.taps.name] if formula.taps else [])]
    if "final_states_out" in incoming:
        return detached(formula.text, cut, False), unreached
    return detached(formula.text, cut, True), [*unreached, "initial_states"]


@register
class Backward(_Causal):
    name = "backward"

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        # A Hessian is symmetric, so these are tangents too, along `incoming`.
        moves = {name.removeprefix("d"): gradient for name, gradient in incoming.items()}
        direction = self.direction(tensors, options, moves)
        found = direction.of_gradients()
        if any(name.startswith(("dout", "dfinal")) for name in wanted):
            dfinal = tensors.get("dfinal_states")
            results = direction.of_results(None if dfinal is None else dfinal.dtype)
            found |= {f"d{name}": results[name] for name in RESULT_NAMES if name in results}
            if dfinal is not None:
                found["dfinal_states"] = results["final_states_out"]
        return found

    def tangents(self, tensors: Tensors, options: Options, moves: Tensors) -> Tensors:
        found = self.direction(tensors, options, moves).of_gradients()
        return {f"d{name}": tangent for name, tangent in found.items()}

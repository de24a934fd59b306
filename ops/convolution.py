"""The causal convolution and its backward pass as PyTorch functions, with or without a formula."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.formula import OPERAND_NAMES, POSITIONS, RESULT_NAMES, TOKENS, Formula
from ..core.parser import parse
from ..core.spec import LAST
from ..runtime.plans import STATE_ORDER, order_of_part, state_shape
from ..runtime.requests import layout_of
from .calls import by_name, parameters_of, result_names_of
from .derivatives import Bilinear, Direction
from .duals import on_channels
from .functions import Function, Operator, kernel, optional_tensors, tensor_tuple
from .padding import unpadded
from .provider import Tensors


@dataclass(frozen=True)
class Options:
    dilation: int
    silu: bool = False
    # A fused kernel's, in its canonical text.
    formula: str | None = None
    # That of the final states, or None for a call that makes none.
    final_dtype: torch.dtype | None = None
    # Whether a backward pass gives the gradients of the floating-point operands `name[t]`.
    position_gradients: bool = False

    @property
    def activation(self) -> str | None:
        return "silu" if self.silu else None

    @property
    def as_formula(self) -> Formula:
        """All but the residual."""
        return parse(self.formula or ("silu(conv(x))" if self.silu else "conv(x)"))


def _new_states(tensors: Tensors, dilation: int, dtype: torch.dtype) -> Tensor:
    x = tensors["x"]
    offsets = tensors["cu_seqlens"].shape if "cu_seqlens" in tensors else None
    shape = state_shape(x.shape, offsets, (tensors["weight"].shape[1] - 1) * dilation)
    return torch.empty_permuted(shape, STATE_ORDER, dtype=dtype, device=x.device)


def multiply_adds(tensors: Tensors) -> int:
    return int(tensors["x"].numel() * tensors["weight"].shape[1])


def empty_outputs(x: Tensor, formula: str | None) -> Tensors:
    """As a forward pass or a step lays its results out."""

    def empty(channels: range | None) -> Tensor:
        if channels is None:
            return torch.empty_like(x)
        shape = (x.shape[0], len(channels), *x.shape[2:])
        order = order_of_part(x.shape, x.stride())
        return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)

    return {result.name: empty(result.channels) for result in parse(formula or "conv(x)").results}


def _in_layout_of(x: Tensor, gradient: Tensor) -> Tensor:
    """One transposing copy is faster than a kernel's gathering."""
    layout = layout_of(x.shape, x.stride())
    if layout in (None, layout_of(gradient.shape, gradient.stride())) or gradient.dim() != 3:
        return gradient
    return gradient.mT.contiguous().mT if layout == LAST else gradient.contiguous()


def _direction(tensors: Tensors, options: Options, steps: Tensors) -> Direction:
    formula = options.as_formula
    arguments = ["x"]
    if formula.taps:
        arguments.append("taps[t, h, -k]" if formula.newest_tap_first else "taps[t, h, k]")
    if formula.ahead:
        arguments.append(f"ahead={formula.ahead}")
    bare = Options(
        options.dilation, formula=f"conv({', '.join(arguments)})" if arguments[1:] else None
    )

    def bilinear_forward(inputs: Tensors, with_states: bool) -> Tensors:
        final_dtype = inputs["x"].dtype if with_states else None
        return forward(inputs, replace(bare, final_dtype=final_dtype))

    bilinear = Bilinear(bilinear_forward, lambda inputs: backward(inputs, bare))
    return Direction(bilinear, formula, tensors, steps)


class _Causal(Function[Options]):
    op: str

    def mapped(
        self, tensors: Tensors, options: Options, names: Collection[str], size: int
    ) -> Tensors:
        """Where channels do not mix, the mapped axis becomes more of them."""
        parameters = parameters_of(self.op, options.formula)
        channel_axes = {n: p.axes.index("D") for n, p in parameters.items() if "D" in p.axes}
        mixes = options.as_formula.mixes_channels or options.position_gradients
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


class _Forward(_Causal):
    op = "forward"

    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        return formula_forward_operator if options.formula else forward_operator

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        names = result_names_of("forward", options.formula)
        return names if options.final_dtype is None else [*names, "final_states_out"]

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        states = {}
        if options.final_dtype is not None:
            states["final_states_out"] = _new_states(tensors, options.dilation, options.final_dtype)
        run = kernel("forward", options.formula)
        out = run(**tensors, **states, activation=options.activation, dilation=options.dilation)
        return by_name(out) | states

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        results = empty_outputs(tensors["x"], options.formula)
        if options.final_dtype is not None:
            results["final_states_out"] = _new_states(
                tensors, options.dilation, options.final_dtype
            )
        return results

    def flops(self, tensors: Tensors, options: Options) -> int:
        return 2 * multiply_adds(tensors)

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        inputs = {name: tensor for name, tensor in tensors.items() if name != "residual"}
        for result in options.as_formula.results:
            if result.name in incoming:
                inputs[f"d{result.name}"] = incoming[result.name]
            else:
                inputs[f"d{result.name}"] = torch.zeros_like(on_channels(tensors["x"], result))
        if "final_states_out" in incoming:
            inputs["dfinal_states"] = incoming["final_states_out"]
        positions = (o.name for o in options.as_formula.operands if o.axes == POSITIONS)
        has_positions = any(name in wanted for name in positions)
        results = backward(
            inputs, replace(options, final_dtype=None, position_gradients=has_positions)
        )
        found = {name.removeprefix("d"): gradient for name, gradient in results.items()}
        if "residual" in wanted:
            found["residual"] = unpadded(inputs["dout"], tensors)
        return found

    def tangents(self, tensors: Tensors, options: Options, steps: Tensors) -> Tensors:
        return _direction(tensors, options, steps).of_results(options.final_dtype)


class _Backward(_Causal):
    """The gradient of an input `name` is the result `dname`."""

    op = "backward"

    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        return formula_backward_operator if options.formula else backward_operator

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        parameters = parameters_of("backward", options.formula)
        inputs: list[str] = [n for n in ("x", "weight", "bias", "initial_states") if n in tensors]
        for name in OPERAND_NAMES:
            if name in tensors:
                may_have_one = options.position_gradients and tensors[name].is_floating_point()
                inputs += [name] if parameters[name].axes != POSITIONS or may_have_one else []
        return [f"d{name}" for name in inputs]

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        run = kernel("backward", options.formula)
        arguments: dict[str, object] = {**tensors, "dilation": options.dilation}
        if options.formula:
            arguments["position_gradients"] = options.position_gradients
        if options.as_formula.is_tuple:
            douts = (f"d{result.name}" for result in options.as_formula.results)
            arguments |= {name: _in_layout_of(tensors["x"], tensors[name]) for name in douts}
        results = run(**arguments, activation=options.activation)
        present = [gradient for gradient in results if gradient is not None]
        return dict(zip(self.result_names(tensors, options), present, strict=True))

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        parameters = parameters_of("backward", options.formula)

        def gradient_of(name: str) -> Tensor:
            tensor = tensors[name]
            if name == "initial_states":
                return _new_states(tensors, options.dilation, tensor.dtype)
            if parameters[name].axes != TOKENS:
                return tensor.new_empty(tensor.shape)
            return torch.empty_like(tensors["x"])

        names = self.result_names(tensors, options)
        return {name: gradient_of(name.removeprefix("d")) for name in names}

    def flops(self, tensors: Tensors, options: Options) -> int:
        # For the gradients of x and of the weight.
        return 4 * multiply_adds(tensors)

    def gradients(
        self, tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]
    ) -> Tensors:
        # A Hessian is symmetric, so these are tangents too, with `incoming` as the steps.
        steps = {name.removeprefix("d"): gradient for name, gradient in incoming.items()}
        direction = _direction(tensors, options, steps)
        found = direction.of_gradients()
        if any(name.startswith(("dout", "dfinal")) for name in wanted):
            dfinal = tensors.get("dfinal_states")
            results = direction.of_results(None if dfinal is None else dfinal.dtype)
            found |= {f"d{name}": results[name] for name in RESULT_NAMES if name in results}
            if dfinal is not None:
                found["dfinal_states"] = results["final_states_out"]
        return found

    def tangents(self, tensors: Tensors, options: Options, steps: Tensors) -> Tensors:
        found: Mapping[str, Tensor] = _direction(tensors, options, steps).of_gradients()
        return {f"d{name}": tangent for name, tangent in found.items()}


forward = _Forward()
backward = _Backward()

forward_operator = Operator(
    "forward",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor? residual, "
    "Tensor? seq_idx, Tensor? cu_seqlens, bool silu, SymInt dilation, ScalarType? final_dtype, "
    "Tensor? lengths=None) -> (Tensor, Tensor)",
    ["out", "final_states_out"],
    forward,
    Options,
)
backward_operator = Operator(
    "backward",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, "
    "Tensor? cu_seqlens, Tensor dout, Tensor? dfinal_states, bool silu, SymInt dilation, "
    "Tensor? lengths=None) -> (Tensor, Tensor, Tensor, Tensor)",
    ["dx", "dweight", "dbias", "dinitial_states"],
    backward,
    Options,
)

# These have a parameter for each operand, since AOTInductor and batched gradients fail on lists.
_FORMULA_INPUTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, "
    f"Tensor? cu_seqlens, Tensor? lengths, {optional_tensors(OPERAND_NAMES)}, SymInt dilation, "
    "str formula"
)
_OUTPUTS = [*RESULT_NAMES, "final_states_out"]
_GRADIENTS = [f"d{name}" for name in ("x", "weight", "bias", "initial_states", *OPERAND_NAMES)]
formula_forward_operator = Operator(
    "formula_forward",
    f"({_FORMULA_INPUTS}, ScalarType? final_dtype) -> {tensor_tuple(len(_OUTPUTS))}",
    _OUTPUTS,
    forward,
    Options,
)
formula_backward_operator = Operator(
    "formula_backward",
    f"({_FORMULA_INPUTS}, {optional_tensors(f'd{name}' for name in RESULT_NAMES)}, "
    f"Tensor? dfinal_states, bool position_gradients) -> "
    f"{tensor_tuple(len(_GRADIENTS))}",
    _GRADIENTS,
    backward,
    Options,
)
# Programs that the second release exported name these two.
fused_forward_operator = Operator(
    "fused_forward",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor[] operands, "
    "Tensor? seq_idx, Tensor? cu_seqlens, Tensor? lengths, SymInt dilation, str formula, "
    "ScalarType? final_dtype) -> (Tensor, Tensor)",
    ["out", "final_states_out"],
    forward,
    Options,
)
fused_backward_operator = Operator(
    "fused_backward",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor[] operands, "
    "Tensor? seq_idx, Tensor? cu_seqlens, Tensor? lengths, SymInt dilation, str formula, "
    "Tensor dout, Tensor? dfinal_states) -> Tensor[]",
    None,
    backward,
    Options,
)

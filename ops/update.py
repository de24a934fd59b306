"""`causal_conv1d_update`, and the decode step of a formula."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..core.formula import OPERAND_NAMES, RESULT_NAMES
from ..runtime.plans import operation
from ..runtime.requests import Activation, is_silu
from . import onnx
from .calls import TorchCall, as_returned, by_name, result_names_of
from .convolution import Options, empty_outputs, multiply_adds
from .direct import public_entry
from .dispatch import dispatch
from .functions import Operator, kernel, optional_tensors, tensor_tuple
from .provider import Tensors, whole_when_traced
from .steps import Step, refuse_derivatives


class _Update(Step[Options]):
    def written(self, tensors: Tensors) -> list[str]:
        return ["final_state_out" if "final_state_out" in tensors else "conv_state"]

    def operator(self, tensors: Tensors, options: Options) -> Operator[Options]:
        if "final_state_out" in tensors:
            return formula_update_into_operator if options.formula else update_into_operator
        return formula_update_operator if options.formula else update_operator

    def result_names(self, tensors: Tensors, options: Options) -> list[str]:
        return result_names_of("update", options.formula)

    def compute(self, tensors: Tensors, options: Options) -> Tensors:
        run = kernel("update", options.formula)
        return by_name(run(**tensors, activation=options.activation, dilation=options.dilation))

    def empty_results(self, tensors: Tensors, options: Options) -> Tensors:
        return empty_outputs(tensors["x"], options.formula)

    def flops(self, tensors: Tensors, options: Options) -> int:
        return 2 * multiply_adds(tensors)


_update = _Update()

update_operator = _update.register(
    "update",
    "(Tensor x, Tensor(a1!) conv_state, Tensor weight, Tensor? bias, Tensor? residual, "
    "Tensor? cache_seqlens, Tensor? conv_state_indices, bool silu, SymInt dilation, "
    "Tensor? final_state_out) -> Tensor",
    Options,
)
update_into_operator = _update.register(
    "update_into",
    "(Tensor x, Tensor conv_state, Tensor weight, Tensor? bias, Tensor? residual, "
    "Tensor? cache_seqlens, Tensor? conv_state_indices, bool silu, SymInt dilation, "
    "Tensor(a9!)? final_state_out) -> Tensor",
    Options,
)
_FORMULA_PARAMETERS = (
    "Tensor weight, Tensor? bias, Tensor? cache_seqlens, Tensor? conv_state_indices, "
    f"{optional_tensors(OPERAND_NAMES)}, SymInt dilation, str formula"
)
_RESULTS = tensor_tuple(len(RESULT_NAMES))
formula_update_operator = _update.register(
    "formula_update",
    f"(Tensor x, Tensor(a1!) conv_state, {_FORMULA_PARAMETERS}) -> {_RESULTS}",
    Options,
)
formula_update_into_operator = _update.register(
    "formula_update_into",
    f"(Tensor x, Tensor conv_state, Tensor(a2!) final_state_out, {_FORMULA_PARAMETERS}) "
    f"-> {_RESULTS}",
    Options,
)
# Programs that the second release exported name these two.
fused_update_operator = _update.register(
    "fused_update",
    "(Tensor x, Tensor(a1!) conv_state, Tensor weight, Tensor? bias, Tensor? cache_seqlens, "
    "Tensor? conv_state_indices, Tensor? final_state_out, Tensor[] operands, SymInt dilation, "
    "str formula) -> Tensor",
    Options,
)
fused_update_into_operator = _update.register(
    "fused_update_into",
    "(Tensor x, Tensor conv_state, Tensor weight, Tensor? bias, Tensor? cache_seqlens, "
    "Tensor? conv_state_indices, Tensor(a6!)? final_state_out, Tensor[] operands, "
    "SymInt dilation, str formula) -> Tensor",
    Options,
)


def _run(call: TorchCall) -> Tensors:
    function = "A formula's update" if call.formula else "causal_conv1d_update"
    refuse_derivatives(function, call.tensors.values())
    dilation = whole_when_traced("dilation", call.options["dilation"])
    options = Options(dilation, is_silu(call.options.get("activation")), call.formula)
    if onnx.exporting():
        return onnx.update(call.tensors, options)
    return _update.run(call.tensors, options)


def dispatch_update(**arguments: Any) -> Tensor | tuple[Tensor, ...]:
    """A step that PyTorch has to see, with the arguments of the signature."""
    return as_returned(dispatch("update", arguments, _run), "update", arguments.get("fuse"))


_entry = public_entry(operation("update"), dispatch_update, differentiable=False)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    dilation: int = 1,
    final_state_out: Tensor | None = None,
) -> Tensor:
    """A decode step: continue the convolution from a state, which changes in place.

    It has no gradient. Below, H = (W - 1) * dilation.

    Args:
        x: (B, D), or (B, D, L) for several tokens.
        conv_state: (slots, D, C) with C >= H: each sequence's last samples, newest last.
        weight: (D, W). The last tap multiplies the newest sample.
        bias: (D,).
        activation: None, or "silu" (also spelt "swish").
        cache_seqlens: (B,) integers. The state is then a ring, and token t of row b goes to the
            column (cache_seqlens[b] + t) mod C.
        conv_state_indices: (B,) integers: each row's slot. A negative one gives zeros and touches
            no state. Without it, row b has slot b.
        residual: Like x. It is added after the activation.
        dilation: How many tokens lie from one tap to the next.
        final_state_out: Like conv_state. It gets the new states, and conv_state stays as it is.

    Returns:
        The output, with the shape and dtype of x.

    Example:
        >>> state = torch.zeros(1, 2, 3)
        >>> convsmith.causal_conv1d_update(torch.ones(1, 2), state, torch.ones(2, 4))
        tensor([[1., 1.]])
        >>> state[0, 0]
        tensor([0., 0., 1.])
    """
    # By position, which saves a tenth of a decode step's time. The None is `out`.
    y: Tensor = _entry(
        x,
        conv_state,
        weight,
        bias,
        None,
        residual,
        cache_seqlens,
        conv_state_indices,
        final_state_out,
        activation,
        dilation,
    )
    return y

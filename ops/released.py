"""The operators that programs exported by earlier releases name. Each forwards to a function."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from ..core.formula import OPERAND_NAMES, RESULT_NAMES
from .convolution import Backward, Forward
from .dense import BackwardData, BackwardWeight, Conv
from .functions import Function, given
from .operators import LIBRARY
from .serving import Serving
from .steps import Step
from .update import Update


def _optional(names: Sequence[str]) -> str:
    return ", ".join(f"Tensor? {name}" for name in names)


_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states"
_SEQUENCES = "Tensor? seq_idx, Tensor? cu_seqlens"
_FORMULA = "SymInt dilation, str formula"
_LISTED = f"{_INPUTS}, Tensor[] operands, {_SEQUENCES}, Tensor? lengths, {_FORMULA}"
_SPELT = f"{_INPUTS}, {_SEQUENCES}, Tensor? lengths, {_optional(OPERAND_NAMES)}, {_FORMULA}"
_OPERANDS = f"Tensor[] operands, {_FORMULA}"
_PLAIN = "bool silu, SymInt dilation"
_FILTER, _SLOTS = "Tensor weight, Tensor? bias", "Tensor? cache_seqlens, Tensor? conv_state_indices"
_UPDATE = f"{_FILTER}, Tensor? residual, {_SLOTS}, {_PLAIN}"
_FORMULA_UPDATE = f"{_FILTER}, {_SLOTS}, {_optional(OPERAND_NAMES)}, {_FORMULA}"
_WRITTEN, _READ = "Tensor x, Tensor(a1!) conv_state", "Tensor x, Tensor conv_state"
_SERVING = (
    "Tensor? x, Tensor(a1!)? conv_states, Tensor? weight, Tensor? bias, Tensor(a4!)? out, "
    "Tensor? residual, Tensor? query_start_loc, Tensor? cache_indices, Tensor? has_initial_state, "
    "Tensor? num_accepted_tokens, Tensor? num_computed_tokens, "
    "Tensor? block_idx_first_scheduled_token, Tensor? block_idx_last_scheduled_token, "
    "Tensor? initial_state_idx, Tensor? retrieve_next_token, Tensor? retrieve_next_sibling, "
    "Tensor(a16!)? retrieve_parent_token, Tensor(a17!)? intermediate_conv_window, "
    "Tensor? intermediate_state_indices, str? activation, SymInt block_size, SymInt pad_slot_id, "
    "SymInt null_block_id, bool right_aligned, bool start_empty, bool zero_first, str? engine, "
    "bool adds_x"
)
_GRADIENTS = ["dx", "dweight", "dbias", "dinitial_states"]
_OUT = ["out"]

# By name: the function, the parameters and the results. None is a list of those that a call has.
_OPERATORS: dict[str, tuple[type[Function], str, Sequence[str] | None]] = {
    "forward": (
        Forward,
        f"{_INPUTS}, Tensor? residual, {_SEQUENCES}, {_PLAIN}, ScalarType? final_dtype, "
        "Tensor? lengths=None",
        ["out", "final_states_out"],
    ),
    "backward": (
        Backward,
        f"{_INPUTS}, {_SEQUENCES}, Tensor dout, Tensor? dfinal_states, {_PLAIN}, "
        "Tensor? lengths=None",
        _GRADIENTS,
    ),
    "fused_forward": (Forward, f"{_LISTED}, ScalarType? final_dtype", ["out", "final_states_out"]),
    "fused_backward": (Backward, f"{_LISTED}, Tensor dout, Tensor? dfinal_states", None),
    "formula_forward": (
        Forward,
        f"{_SPELT}, ScalarType? final_dtype",
        [*RESULT_NAMES, "final_states_out"],
    ),
    "formula_backward": (
        Backward,
        f"{_SPELT}, {_optional([f'd{name}' for name in RESULT_NAMES])}, Tensor? dfinal_states, "
        "bool position_gradients",
        [*_GRADIENTS, *(f"d{name}" for name in OPERAND_NAMES)],
    ),
    "update": (Update, f"{_WRITTEN}, {_UPDATE}, Tensor? final_state_out", _OUT),
    "update_into": (Update, f"{_READ}, {_UPDATE}, Tensor(a9!)? final_state_out", _OUT),
    "fused_update": (
        Update,
        f"{_WRITTEN}, {_FILTER}, {_SLOTS}, Tensor? final_state_out, {_OPERANDS}",
        _OUT,
    ),
    "fused_update_into": (
        Update,
        f"{_READ}, {_FILTER}, {_SLOTS}, Tensor(a6!)? final_state_out, {_OPERANDS}",
        _OUT,
    ),
    "formula_update": (Update, f"{_WRITTEN}, {_FORMULA_UPDATE}", RESULT_NAMES),
    "formula_update_into": (
        Update,
        f"{_READ}, Tensor(a2!) final_state_out, {_FORMULA_UPDATE}",
        RESULT_NAMES,
    ),
    "serving": (Serving, _SERVING, _OUT),
    "serving_pdl": (Serving, f"{_SERVING}, bool enable_pdl", _OUT),
    "conv": (Conv, "Tensor x, Tensor weight, Tensor? bias, SymInt[] geometry", _OUT),
    "conv_backward_data": (
        BackwardData,
        "Tensor dout, Tensor weight, SymInt[] shape, SymInt[] geometry",
        ["dx"],
    ),
    "conv_backward_weight": (
        BackwardWeight,
        "Tensor x, Tensor dout, SymInt[] shape, SymInt[] geometry, ScalarType dtype, "
        "ScalarType? bias_dtype",
        ["dweight", "dbias"],
    ),
}


def _forward(
    kind: type[Function], parameters: str, returned: Sequence[str] | None, *values: Any
) -> Any:
    old = given(re.findall(r"(\w+)(?:=None)?(?:,|$)", parameters), values)
    old |= dict(zip(OPERAND_NAMES, old.get("operands", ()), strict=False))
    old |= {n: str(v).removeprefix("torch.") for n, v in old.items() if isinstance(v, torch.dtype)}
    new: dict[str, Any] = {
        "x": old.get("out"),
        "activation": "silu" if old.get("silu") else None,
    } | old
    new |= {"weight_dtype": old.get("dtype"), "keep_skipped": old.get("engine") != "prefill"}
    new |= {"residual": new["x"]} if old.get("adds_x") else {}
    function = kind.of(old.get("formula"))
    tensors = {name: new[name] for name in function.operation.tensors if name in new}
    options = function.operation.parsed(new)
    if isinstance(function, Step) and "!" in parameters:
        results = function.write(tensors, options)
    else:
        results = function.operator(function, tensors, options)
    if returned is None:
        # First those that the call has made, and then the new values of those that it was given.
        order = sorted(function.operation.tensors, key=lambda name: name in tensors)
        return [results[name] for name in order if name in results]
    first = next(iter(tensors.values()))
    found = tuple(results[name] if name in results else first.new_empty(0) for name in returned)
    return found if len(found) > 1 else found[0]


def _define(
    name: str, kind: type[Function], parameters: str, returned: Sequence[str] | None
) -> None:
    results = "Tensor[]" if returned is None else f"({', '.join(['Tensor'] * len(returned))})"
    LIBRARY.define(f"{name}({parameters}) -> {results}")
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        LIBRARY.impl(name, functools.partial(_forward, kind, parameters, returned), key)
    if "!" in parameters:
        _define(f"{name}_on_copies", kind, re.sub(r"\(a\d*!\)", "", parameters), None)


for _name, _row in _OPERATORS.items():
    _define(_name, *_row)
# These two only gave answers while a program was being traced.
for _schema in (
    "is_placed(Tensor tensor)",
    "check_memory(str op, str? formula, Tensor?[] tensors)",
):
    LIBRARY.define(f"{_schema} -> Tensor")
    LIBRARY.impl(_schema.partition("(")[0], lambda *_: torch.empty(0), "CompositeImplicitAutograd")

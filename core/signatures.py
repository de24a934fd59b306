"""Each operation's arguments, in the order that its library takes them.

The launcher's checks, the TensorIR's parameters and the checker's calls all come from here.
Released libraries have this order built in, and take a GPU's workspace right after the arguments
that they have. So a new argument is `later`: it is appended, and is passed after the workspace.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .formula import TAPS, TOKENS
from .spec import STEP_OPS, Spec

# Kinds of argument that are not a floating-point dtype.
INDEX, FLAGS, NUMBER = "index", "flags", "number"


@dataclass(frozen=True)
class Argument:
    """`axes` are fixed sizes, or names that must have one size wherever they appear."""

    name: str
    kind: str
    axes: tuple[str | int, ...] = ()
    optional: bool = True
    written: bool = False
    # The last axis may be left out, and then has size 1.
    may_drop_axis: bool = False
    # Inputs that this output may be, element for element. Any other overlap is refused.
    may_be: tuple[str, ...] = ()
    # When the named output is given, it is written in place of this one.
    spared_by: str | None = None
    # This output may be a sliding window, in which a step on axis 1 is a step on axis 3. The
    # elements that then share memory get the same value.
    may_slide: bool = False
    later: bool = False
    # What messages call it, if not `name`. It is the user's text.
    label: str | None = None
    # For a result that is a part, and for its gradient: the channels of x that it has.
    channels: range | None = None

    @property
    def is_like_x(self) -> bool:
        """Whether its axes are batch, channels and tokens."""
        return self.axes == TOKENS or self.channels is not None

    @property
    def is_pool(self) -> bool:
        """Whether it holds the states of a step."""
        return self.axes == _POOL

    @property
    def shown_as(self) -> str:
        return self.label or self.name


def _numbers(*names: str) -> list[Argument]:
    return [Argument(name, NUMBER) for name in names]


def _filter(spec: Spec) -> list[Argument]:
    return [
        Argument("weight", spec.weight_dtype, ("D", spec.width), optional=False),
        Argument("bias", spec.bias_dtype, ("D",)),
    ]


_POOL = ("slots", "D", "C")
_SEQUENCES = [Argument("seq_idx", INDEX, ("B", "L")), Argument("cu_seqlens", INDEX, ("offsets",))]


def _later(*arguments: Argument) -> list[Argument]:
    return [replace(argument, later=True) for argument in arguments]


def _operands(spec: Spec) -> list[Argument]:
    """A fused formula's operands and then, in a backward pass, their gradients."""
    operands, gradients = [], []
    for operand, dtype in zip(spec.formula.operands, spec.operand_dtypes, strict=True):
        axes = (*TAPS[:-1], spec.width) if operand.axes == TAPS else operand.axes
        may_drop = spec.op in STEP_OPS and axes[-1] == "L"
        argument = Argument(
            operand.name, dtype, axes, optional=False, may_drop_axis=may_drop, label=operand.label
        )
        operands.append(argument)
        if operand.has_gradient(dtype, spec.position_gradients):
            label = f"the gradient of {operand.label}"
            gradients.append(replace(argument, name=f"d{operand.name}", written=True, label=label))
    return _later(*operands, *gradients) if spec.op == "backward" else _later(*operands)


def _results(spec: Spec) -> list[Argument]:
    """What the formula gives or, in a backward pass, the gradients of that."""
    is_backward, is_tuple = spec.op == "backward", spec.formula.is_tuple
    found = []
    for number, result in enumerate(spec.formula.results):
        prefix = "d" if is_backward else ""
        found.append(
            Argument(
                prefix + result.name,
                spec.result_dtype(result),
                ("B", len(result.channels), "L") if result.channels else TOKENS,
                optional=False,
                written=not is_backward,
                may_drop_axis=spec.op in STEP_OPS,
                label=f"{prefix}out[{number}]" if is_tuple else None,
                channels=result.channels,
            )
        )
    return found


_LENGTHS = _later(Argument("lengths", INDEX, ("B",)))


def _forward(spec: Spec) -> list[Argument]:
    states = ("N", "D", spec.history)
    return [
        Argument("x", spec.dtype, TOKENS, optional=False),
        *_filter(spec),
        _results(spec)[0],
        *_numbers("silu"),
        Argument("residual", spec.dtype, TOKENS),
        *_SEQUENCES,
        Argument("initial_states", spec.state_dtype, states),
        Argument(
            "final_states_out", spec.final_dtype, states, written=True, may_be=("initial_states",)
        ),
        *_LENGTHS,
    ]


def _backward(spec: Spec) -> list[Argument]:
    states = ("N", "D", spec.history)
    return [
        Argument("x", spec.dtype, TOKENS, optional=False),
        *_filter(spec),
        _results(spec)[0],
        Argument("dx", spec.dtype, TOKENS, optional=False, written=True),
        Argument("dweight", spec.weight_dtype, ("D", spec.width), optional=False, written=True),
        Argument("dbias", spec.bias_dtype, ("D",), written=True),
        *_numbers("silu"),
        *_SEQUENCES,
        Argument("initial_states", spec.state_dtype, states),
        Argument("dfinal_states", spec.final_dtype, states),
        Argument("dinitial_states", spec.state_dtype, states, written=True),
        *_LENGTHS,
    ]


def _step(spec: Spec, pool: Argument, out_may_be: tuple[str, ...]) -> list[Argument]:
    out, *others = _results(spec)
    return [
        Argument("x", spec.dtype, TOKENS, optional=False, may_drop_axis=True),
        pool,
        *_filter(spec),
        out
        if others or out.channels or out.kind != spec.dtype
        else replace(out, may_be=out_may_be),
        *_numbers("silu", "keep_skipped"),
        Argument("residual", spec.dtype, TOKENS, may_drop_axis=True),
    ]


def _update(spec: Spec) -> list[Argument]:
    pool = Argument("conv_state", spec.state_dtype, _POOL, False, True, spared_by="final_state_out")
    return [
        *_step(spec, pool, ("x",)),
        Argument("cache_seqlens", INDEX, ("B",)),
        Argument("conv_state_indices", INDEX, ("B",)),
        Argument("final_state_out", spec.state_dtype, _POOL, written=True),
    ]


def _serving(spec: Spec) -> list[Argument]:
    pool = Argument("conv_states", spec.state_dtype, _POOL, optional=False, written=True)
    per_request = (
        "num_accepted_tokens",
        "num_computed_tokens",
        "block_idx_first_scheduled_token",
        "block_idx_last_scheduled_token",
        "initial_state_idx",
    )
    windows = ("window_slots", "window_tokens", "D", spec.history)
    return [
        *_step(spec, pool, ("x", "residual")),
        Argument("query_start_loc", INDEX, ("offsets",)),
        Argument("cache_indices", INDEX, ("N", "blocks"), may_drop_axis=True),
        Argument("has_initial_state", FLAGS, ("N",)),
        *(Argument(name, INDEX, ("N",)) for name in per_request),
        *_numbers("block_size", "pad_slot_id", "null_block_id"),
        *_numbers("right_aligned", "start_empty", "zero_first"),
        *_later(
            Argument("retrieve_next_token", INDEX, ("N", "T")),
            Argument("retrieve_next_sibling", INDEX, ("N", "T")),
            Argument("retrieve_parent_token", INDEX, ("N", "T"), written=True),
            Argument(
                "intermediate_conv_window", spec.state_dtype, windows, written=True, may_slide=True
            ),
            Argument("intermediate_state_indices", INDEX, ("N",)),
        ),
    ]


def _dense(spec: Spec) -> list[Argument]:
    geometry = spec.geometry
    assert geometry
    axes = len(geometry.kernel)
    source: tuple[str | int, ...] = ("B", geometry.in_channels, *("rows", "columns")[-axes:])
    result: tuple[str | int, ...] = (
        "B",
        geometry.out_channels,
        *("out_rows", "out_columns")[-axes:],
    )
    x = Argument("x", spec.dtype, source, optional=False)
    dout = Argument("dout", spec.dtype, result, optional=False)
    weight = Argument("weight", spec.weight_dtype, geometry.weight_shape, optional=False)
    if spec.op == "conv":
        bias = Argument("bias", spec.bias_dtype, (geometry.out_channels,))
        return [x, weight, bias, Argument("out", spec.dtype, result, False, written=True)]
    if spec.op == "conv-backward-data":
        return [dout, weight, Argument("dx", spec.dtype, source, False, written=True)]
    return [
        x,
        dout,
        Argument("dweight", spec.weight_dtype, geometry.weight_shape, False, written=True),
        Argument("dbias", spec.bias_dtype, (geometry.out_channels,), written=True),
    ]


@functools.lru_cache(1024)
def signature(spec: Spec) -> Sequence[Argument]:
    causal = {"forward": _forward, "backward": _backward, "update": _update, "serving": _serving}
    return causal.get(spec.op, _dense)(spec) + _operands(spec) + _later(*_results(spec)[1:])


def workspace_position(spec: Spec) -> int:
    return sum(not argument.later for argument in signature(spec))


class Fields:
    """Where the launcher puts each fact about a call, in one array of int64.

    A tensor takes its address, its item size (0 when absent) and its strides in elements (0 on an
    axis of size 1). A number and a named size take one field each. The kernel's own follow.
    """

    def __init__(self, spec: Spec) -> None:
        self.arguments = {argument.name: argument for argument in signature(spec)}
        self.names: list[str] = []
        for name, argument in self.arguments.items():
            self.names.append(name)
            if argument.kind != NUMBER:
                self.names.append(f"{name}_itemsize")
                self.names += [f"{name}_stride{axis}" for axis in range(len(argument.axes))]
        axes = (axis for argument in self.arguments.values() for axis in argument.axes)
        self.sizes = list(dict.fromkeys(axis for axis in axes if isinstance(axis, str)))
        self.names += self.sizes

    def __getitem__(self, name: str) -> int:
        return self.names.index(name)

    def claim(self, name: str) -> None:
        if name not in self.names:
            self.names.append(name)

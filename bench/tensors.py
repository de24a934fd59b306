"""A workload's tensors, and convsmith's calls on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.formula import POSITIONS, TOKENS, Result
from ..core.signatures import signature
from ..core.spec import DTYPES, LAST
from ..runtime.kernels import kernels
from ..runtime.requests import Activation
from ..verify.cases import named_case
from ..verify.inputs import make_arguments
from ..verify.placement import axis_order
from .timing import Call
from .workloads import HEAD_CHANNELS, Workload

# Tokens in each packed sequence, where an option divides the row.
_PIECE = 256
# A `Layer` makes its own results, and the gradients that come back to them.
_RESULTS = ("out", "dout", "dx", "dweight", "dbias", "dinitial_states")


@dataclass
class Contest:
    """`arguments` are those of the reference, whose result `result` the calls must return."""

    calls: dict[str, Call]
    arguments: dict[str, Any]
    result: str = "out"
    # Run before each contender's checked call, so that all start from one state.
    reset: Call = lambda: None
    # The bytes that the workload moves, as a multiple of the baseline's.
    bytes_to_baseline: float = 1.0
    unchecked: dict[str, Call] = field(default_factory=dict)


def listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [*results]


def random(dtype: str, *shape: int) -> Tensor:
    return torch.randn(shape).to(getattr(torch, dtype))


def _tokens(w: Workload, row: int | None = None) -> Tensor:
    """A channel-last one is a slice of a projection with `row` channels."""
    batch, channels, length = w.x_shape
    if w.spec.layout != LAST:
        return random(w.spec.dtype, channels, batch, length).transpose(0, 1)
    return random(w.spec.dtype, batch, length, row or channels)[..., :channels].mT


def _x_and_operands(w: Workload) -> dict[str, Tensor]:
    """x and the operands that are shaped like it are slices of one projection."""
    spec, (batch, channels, length) = w.spec, w.x_shape
    whole = random(spec.dtype, batch, length, w.streams * channels).mT
    slices = iter((whole if spec.layout == LAST else whole.contiguous()).split(channels, 1))
    sizes = {"B": batch, "D": channels, "L": length, "W": spec.width}
    sizes["heads"] = channels // HEAD_CHANNELS

    def make(axes: tuple[str, ...], dtype: str) -> Tensor:
        if axes not in (TOKENS, POSITIONS):
            return random(dtype, *(sizes[axis] for axis in axes))
        made = next(slices) if axes == TOKENS else torch.rand(batch, length) < 0.9
        return made.to(getattr(torch, dtype))

    kinds = zip(spec.formula.operands, spec.operand_dtypes, strict=True)
    return {"x": next(slices)} | {each.name: make(each.axes, dtype) for each, dtype in kinds}


def _random_arguments(w: Workload) -> dict[str, Any]:
    spec, model, (_, channels, length) = w.spec, w.model, w.x_shape
    found: dict[str, Any] = {
        "weight": random(spec.weight_dtype, channels, spec.width) * spec.width**-0.5,
        "bias": random(spec.bias_dtype, channels) if model.bias else None,
        "silu": model.silu and not spec.fuse,
    }
    found |= _x_and_operands(w) if spec.fuse else {"x": _tokens(w, model.row)}
    if spec.op == "update":
        found["conv_state"] = random(spec.state_dtype, w.batch, channels, spec.history + 1)
    elif spec.op == "serving":
        found["conv_states"] = random(spec.state_dtype, 2 * w.batch, spec.history, channels).mT
        found["cache_indices"] = torch.randperm(2 * w.batch)[: w.batch]
        found |= {"pad_slot_id": -1, "null_block_id": -1}
        if w.variant == "ragged":
            cuts = torch.randint(length, (w.batch - 1,)).tolist()
            found["query_start_loc"] = torch.tensor([0, *sorted(cuts), length])
    elif w.variant == "seq_idx":
        found["seq_idx"] = (torch.arange(length)[None] // _PIECE).int()
    elif w.variant == "cu_seqlens":
        found["cu_seqlens"] = torch.arange(0, length + 1, _PIECE).int()
    elif w.variant == "states":
        for name in ("initial_states", "final_states_out"):
            found[name] = random(spec.dtype, 1, channels, spec.history)
    elif w.variant == "residual":
        found["residual"] = _tokens(w)
    return found


def _named_arguments(w: Workload) -> dict[str, Any]:
    """Those that the search and `inspect` use for this call."""
    spec, case = w.spec, named_case(w.call)
    arrays, found = make_arguments(spec, case), {}
    for argument in (each for each in signature(spec) if each.name not in _RESULTS):
        name, array = argument.name, arrays.get(argument.name)
        if isinstance(array, np.ndarray):
            is_float = array.dtype.name in DTYPES
            dtype = getattr(torch, array.dtype.name) if is_float else torch.int32
            order = axis_order(spec, case, argument, array.ndim)
            tensor = torch.empty_permuted(array.shape, order, dtype=dtype)
            found[name] = tensor.copy_(torch.from_numpy(array.astype(np.float32)))
        elif array is not None:
            found[name] = array
    if case.pitch and spec.layout == LAST:
        found["x"] = F.pad(found["x"].mT, (0, case.pitch - case.channels))[..., : case.channels].mT
    return found


class Layer:
    """The tensors of a causal workload, be it plain, a formula or a named call.

    `arguments` has them all, by the reference's names. `inputs` are x, a step's state, the weight
    and the bias. `operands` are a formula's, by its names, and `options` are the rest.
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.spec = workload, workload.spec
        with device:
            rest = _named_arguments(workload) if workload.call else _random_arguments(workload)
        self.arguments = dict(rest)
        self.x, self.weight, self.bias = map(rest.pop, ("x", "weight", "bias"))
        self.activation: Activation = "silu" if rest.pop("silu") else None
        self.operands = {each.label: rest.pop(each.name) for each in self.spec.formula.operands}
        self._starts = [rest.pop(name) for name in ("conv_state", "conv_states") if name in rest]
        self.inputs = self.x, *map(torch.clone, self._starts), self.weight, self.bias
        self.options = rest
        if self.spec.op == "backward":
            self.dout = self._like_results(torch.randn_like)
            names = (f"d{result.name}" for result in self.spec.formula.results)
            self.arguments |= zip(names, listed(self.dout), strict=True)

    def reset(self) -> None:
        for start in self._starts:
            self.inputs[1].copy_(start)

    def _like_results(self, make: Callable[..., Tensor]) -> Tensor | tuple[Tensor, ...]:
        def like(result: Result) -> Tensor:
            part = result.channels or range(self.x.shape[1])
            dtype = getattr(torch, self.spec.result_dtype(result))
            return make(self.x[:, part.start : part.stop], dtype=dtype)

        made = tuple(map(like, self.spec.formula.results))
        return made if self.spec.formula.is_tuple else made[0]

    def runtime(self) -> partial[Any]:
        """The runtime's call, which allocates its results."""
        spec, keywords = self.spec, self.options | self.operands
        if not spec.fuse:
            keywords["activation"] = self.activation
        if spec.op != "serving":
            keywords["dilation"] = spec.dilation
        method = getattr(kernels.fuse(spec.fuse) if spec.fuse else kernels, spec.op)
        return partial(method, *self.inputs, **keywords)

    def kernel(self) -> Call:
        """The same, with `out=` given."""
        if self.spec.op != "backward":
            return partial(self.runtime(), out=self._like_results(torch.empty_like))
        backward = partial(self.runtime(), self.dout, out=torch.empty_like(self.x))
        return lambda: backward().dx

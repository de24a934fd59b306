"""What `torch.onnx.export` writes in place of each function. No other call runs this code.

An ONNX runtime has none of our kernels, so these say the same in operators that it does have.
Like the kernels, the causal ones compute in float32 or float64 and round once.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import UnsupportedError
from ..core.formula import HEADS, Formula
from ..core.functions import expander
from ..core.spec import Geometry
from . import internals
from .derivatives import without_bias
from .elementwise import Evaluator, arithmetic_dtype, broadcastable, on_channels, result_dtype
from .watchers import Tensors

# ONNX's own operator for the convolution, which is used where the chosen opset has it.
_OPERATOR = "CausalConvWithState"
_DOMAIN = "convsmith"
_FIRST_OPSET = 27
_FIRST_OPSET_WITH_DILATION = 29
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ACTIVATIONS = {"conv(x)": "none", "silu(conv(x))": "silu"}
_INPUTS = ("x", "weight", "bias", "initial_states")


def exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def write(name: str, target: Tensor, value: Tensor) -> Tensor:
    """`target.copy_(value)`, in a form that either exporter follows."""
    if not internals.jit_tracing():
        return target.copy_(value)
    # The TorchScript exporter does not see that writing a view changes its base.
    if internals.is_view(target):
        raise UnsupportedError(
            f"{name} is a view, whose new value torch.onnx.export(dynamo=False) would lose; "
            "expected a tensor of its own, or dynamo=True."
        )
    # It has no rule for `copy_`.
    return target.zero_().add_(value.to(target.dtype))


def _columns(tensor: Tensor, index: Tensor) -> Tensor:
    """Row b of the result has the columns `index[b]` of `tensor`."""
    return tensor.gather(2, index[:, None].expand(-1, tensor.shape[1], -1))


def _packed(x: Tensor, past: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One row in which each sequence follows its own initial state. Also where the history of each
    token begins in it, and where each final state does."""
    (count, channels, history), offsets = past.shape, offsets.long()
    tokens, numbers = (torch.arange(size, device=x.device) for size in (x.shape[2], count))
    owners = (tokens[:, None] >= offsets[1:-1]).sum(1)
    starts = tokens + owners * history
    states = (offsets[:-1] + numbers * history)[:, None] + torch.arange(history, device=x.device)
    values = torch.cat([past.transpose(0, 1).reshape(1, channels, -1), x], 2)
    places = torch.cat([states.flatten(), starts + history]).expand_as(values)
    return values.scatter(2, places, values), starts, offsets[1:] + numbers * history


def _ids(tokens: Tensor, tensors: Tensors) -> Tensor:
    """Sequences of any kind as `seq_idx`. `tokens` is one row of their positions."""
    if "cu_seqlens" in tensors:
        offsets = tensors["cu_seqlens"].long()
        return torch.where(tokens < offsets[-1], (tokens[..., None] >= offsets).sum(-1), -1)
    if "lengths" in tensors:
        return torch.where(tokens < tensors["lengths"][:, None], 0, -1)
    return tensors.get("seq_idx", torch.zeros_like(tokens))


def _convolved(
    u: Tensor, tensors: Tensors, dilation: int, ahead: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`conv` of u, in its dtype. Also the final states and, if any is padding, the real tokens."""
    weight = tensors["weight"].to(u.dtype)
    bias = tensors["bias"].to(u.dtype) if "bias" in tensors else None
    batch, channels, length = u.shape
    history = (weight.shape[1] - 1) * dilation
    tokens = torch.arange(length, device=u.device)
    columns = torch.arange(history, device=u.device)

    def valid_conv(signal: Tensor) -> Tensor:
        return F.conv1d(signal, weight[:, None], bias, dilation=dilation, groups=channels)

    def masked_conv(signal: Tensor, ids: Tensor, own: Tensor) -> Tensor:
        """A tap counts only where its sample's id is the output's `own`."""
        z = torch.zeros_like(u) if bias is None else bias[:, None]
        for k in range(weight.shape[1]):
            tap = slice(k * dilation, k * dilation + length)
            z = z + weight[:, k, None] * torch.where(ids[..., tap] == own, signal[..., tap], 0)
        return z

    if ahead:
        own = _ids(tokens[None], tensors)[:, None]
        sides = history - ahead * dilation, ahead * dilation
        return masked_conv(F.pad(u, sides), F.pad(own, sides), own), None, own >= 0
    rows = tensors["cu_seqlens"].shape[0] - 1 if "cu_seqlens" in tensors else batch
    if "initial_states" in tensors:
        past = tensors["initial_states"].to(u.dtype)
    else:
        past = u.new_zeros(rows, channels, history)
    if "cu_seqlens" in tensors:
        signal, starts, ends = _packed(u, past, tensors["cu_seqlens"])
        final = _columns(signal.expand(rows, -1, -1), ends[:, None] + columns)
        return _columns(valid_conv(signal), starts[None]), final, tokens < tensors["cu_seqlens"][-1]
    signal = torch.cat([past, u], 2)
    if "lengths" in tensors:
        lengths = tensors["lengths"][:, None].long()
        return valid_conv(signal), _columns(signal, lengths + columns), tokens < lengths[:, None]
    if "seq_idx" not in tensors:
        return valid_conv(signal), signal[..., length:], None
    own = tensors["seq_idx"][:, None]
    ids = torch.cat([own[..., :1].expand(-1, -1, history), own], 2)
    in_final = (ids[..., length:] == own[..., -1:]) & (own[..., -1:] >= 0)
    return masked_conv(signal, ids, own), torch.where(in_final, signal[..., length:], 0), own >= 0


def _evaluated(
    formula: Formula, tensors: Tensors, dilation: int, served: Tensor | None = None
) -> tuple[Tensors, Tensor | None, Tensor]:
    """The results, the final states and what `conv` takes, of tensors that have all their axes.

    A step has no padding. Its `served` says which rows have a slot, and the others get zeros.
    """
    x, dtype, expand = tensors["x"], arithmetic_dtype(tensors), expander()
    channels, width = tensors["weight"].shape
    leaves = {"x": x.to(dtype)}
    for each in formula.operands:
        leaves[each.name] = broadcastable(tensors[each.name].to(dtype), each.axes, channels)
    evaluate = Evaluator(leaves, {}, x, dtype)
    u = evaluate(expand(formula.before))
    if formula.before.op != "operand":
        u = u.to(x.dtype).to(dtype)
    z, final, real = _convolved(u, tensors, dilation, formula.ahead)
    if formula.taps:
        for k in range(width):
            # A weight that has this tap alone gives the samples that it sees.
            alone = {"weight": (torch.arange(width, device=z.device) == k).expand(channels, width)}
            samples, _, _ = _convolved(u, without_bias(tensors) | alone, dilation, formula.ahead)
            tap = leaves[formula.taps.name][..., width - 1 - k if formula.newest_tap_first else k]
            z = z + broadcastable(tap, HEADS, channels) * samples
    evaluate.leaves["conv"] = z
    real = real if served is None else served
    found = {}
    for result in formula.results:
        y = evaluate(expand(result.term)).expand_as(z)
        if "residual" in tensors:
            y = y + tensors["residual"].to(y.dtype)
        y = y if real is None else torch.where(real, y, 0)
        found[result.name] = on_channels(y, result).to(result_dtype(formula, result, tensors))
    return found, final, u


def _fits_operator(formula: Formula, tensors: Tensors, dilation: int) -> bool:
    first_opset = _FIRST_OPSET if dilation == 1 else _FIRST_OPSET_WITH_DILATION
    dtypes = {tensor.dtype for tensor in tensors.values()}
    return (
        formula.text in _ACTIVATIONS
        and tensors.keys() <= {*_INPUTS}
        and any(dtypes == {dtype} for dtype in _DTYPES)
        and internals.optimised_onnx_opset() >= first_opset
    )


@functools.cache
def _register_move() -> None:
    def move(node: Any, op: Any, state: Any) -> Any:
        return getattr(op, _OPERATOR)(*node.inputs, **node.attributes, _outputs=2)

    internals.when_optimising_onnx(_OPERATOR, _DOMAIN, move)


def _by_operator(formula: Formula, tensors: Tensors, dilation: int) -> tuple[Tensor, Tensor]:
    """The result and the final states.

    PyTorch's exporter writes opset 18 and converts upwards, which fails on a newer operator. So
    the node waits in a domain of ours, and moves to ONNX's when the converted model is optimised.
    """
    _register_move()
    x, weight = tensors["x"], tensors["weight"]
    attributes: dict[str, Any] = {"activation": _ACTIVATIONS[formula.text]}
    if dilation != 1:
        attributes["dilation"] = dilation
    out, final = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::{_OPERATOR}",
        [x, weight[:, None], tensors.get("bias"), tensors.get("initial_states")],
        attributes,
        dtypes=[x.dtype, x.dtype],
        shapes=[x.shape, (*x.shape[:2], (weight.shape[1] - 1) * dilation)],
        version=1,
    )
    return out, final


def forward(
    formula: Formula, tensors: Tensors, dilation: int, final_dtype: torch.dtype | None
) -> Tensors:
    final: Tensor | None
    if _fits_operator(formula, tensors, dilation):
        out, final = _by_operator(formula, tensors, dilation)
        results = {"out": out}
    else:
        results, final, _ = _evaluated(formula, tensors, dilation)
    if final is not None and final_dtype is not None:
        results["final_states_out"] = final.to(final_dtype)
    return results


def update(formula: Formula, tensors: Tensors, dilation: int) -> Tensors:
    x = tensors["x"]
    per_token = ["x", "residual", *(o.name for o in formula.operands if "L" in o.axes)]
    ranks = {o.name: len(o.axes) for o in formula.operands}
    tensors = {
        name: t[..., None] if name in per_token and t.dim() < ranks.get(name, 3) else t
        for name, t in tensors.items()
    }
    pool, slots = tensors["conv_state"], tensors.get("conv_state_indices")
    size, length = pool.shape[2], tensors["x"].shape[2]
    state = pool if slots is None else pool[slots.clamp(min=0).long()]
    columns = torch.arange(size, device=x.device)
    if "cache_seqlens" in tensors:
        state = _columns(state, (columns + tensors["cache_seqlens"][:, None]) % size)

    past = state[..., size - (tensors["weight"].shape[1] - 1) * dilation :]
    served = None if slots is None else slots[:, None, None] >= 0
    results, _, u = _evaluated(formula, tensors | {"initial_states": past}, dilation, served)
    state = torch.cat([state, u.to(state.dtype)], 2)[..., length:]
    if "cache_seqlens" in tensors:
        turned = (tensors["cache_seqlens"][:, None] + length) % size
        state = _columns(state, (columns + size - turned) % size)
    name = "final_state_out" if "final_state_out" in tensors else "conv_state"
    target = tensors[name]
    if slots is not None:
        # Skipped rows write one spare slot.
        places = torch.where(slots < 0, target.shape[0], slots).long()
        state = torch.cat([target, target[:1]]).index_put((places,), state)[:-1]
    write(name, target, state.detach())
    return {name: (y[..., 0] if x.dim() == 2 else y).detach() for name, y in results.items()}


def conv(tensors: Tensors, geometry: Geometry) -> Tensors:
    x, weight = tensors["x"], tensors["weight"]
    if geometry.flip:
        weight = weight.flip(list(range(2, weight.dim())))
    sides = [side for pair in reversed(geometry.padding) for side in pair]
    convolve = F.conv1d if x.dim() == 3 else F.conv2d
    # With one dtype, ONNX's operator rounds once by itself.
    one_dtype = all(tensor.dtype == x.dtype for tensor in tensors.values())
    dtype = x.dtype if one_dtype else arithmetic_dtype(tensors)
    bias = tensors["bias"].to(dtype) if "bias" in tensors else None
    padded, weight = F.pad(x.to(dtype), sides), weight.to(dtype)
    out = convolve(padded, weight, bias, geometry.stride, 0, geometry.dilation, geometry.groups)
    return {"out": out.to(x.dtype)}

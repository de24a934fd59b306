"""Replacing a region of a graph by one call of its formula."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..ops.causal import causal_conv1d_fn
from ..ops.fused import Fused
from ..ops.internals import was_written
from .anchors import is_ours
from .axes import ordered, with_channels
from .limits import insertion_point, operand_names
from .nodes import example, first_input, is_tensor, name_of, pinned
from .region import Leaf, Region

_AXES = {"": "bdt", "[d]": "d", "[t]": "bt", "[b, d]": "bd", "[t, h]": "bth"}
_NARROW, _MASKS = (torch.float16, torch.bfloat16), (torch.bool, torch.int32, torch.int64)
# Their results have a layout of their own, whatever that of their inputs is.
_LAYOUT_ENDS = ("linear", "matmul", "bmm", "contiguous", "conv1d", "size")
# They draw random numbers in the order of memory, or tell that order.
_LAYOUT_SHOWS = ("", "dropout", "rand_like", "randn_like", "bernoulli", "stride", "is_contiguous")


def _shows_its_layout(result: Node, region: Region) -> bool:
    """Whether the program could tell the order of a result's dimensions in memory."""
    waiting, seen = [user for user in result.users if user not in region.after], set()
    while waiting:
        node = waiting.pop()
        name = name_of(node)
        if is_tensor(node) and was_written(example(node)):
            return True
        if node in seen or name in _LAYOUT_ENDS or is_ours(node):
            continue
        is_idle = name == "dropout" and example(node) is example(first_input(node))
        if name.startswith("view") or (name in _LAYOUT_SHOWS and not is_idle):
            return True
        seen.add(node)
        waiting += node.users
    return False


def _operand(leaf: Leaf, channels: int) -> Callable[..., Tensor]:
    """From x and the leaf's sources, the operand as a formula takes it."""
    make, axes, wanted, part = leaf.make, leaf.axes, _AXES[leaf.subscript], leaf.part

    def operand(x: Tensor | None, *sources: Tensor) -> Tensor:
        tensor = with_channels(make(*sources), axes, wanted, len(part) if part else channels)
        if x is None:
            return tensor
        if part:
            tensor = F.pad(tensor, (part.start, channels - part.stop), value=1)
        arithmetic = torch.promote_types(x.dtype, torch.float32)
        taken = {"bdt": (x.dtype,), "bt": (*_NARROW, *_MASKS)}.get(wanted, _NARROW)
        tensor = tensor if tensor.dtype in taken else tensor.to(arithmetic)
        sizes = dict(zip("bdt", x.shape, strict=True))
        return tensor.to(x.device).expand([sizes.get(letter, -1) for letter in wanted])

    return operand


def _result(node: Node, region: Region) -> Callable[[Tensor], Tensor]:
    """From a result of the formula, the tensor that the node held."""
    value, like = region.after[node], example(node)
    axes, repeats, dtype, needs_gradient = value.axes, value.repeats, like.dtype, like.requires_grad
    size = pinned(like.shape[axes.index("c")]) if "c" in axes else 0
    order = like.dim_order() if _shows_its_layout(node, region) else None

    def result(y: Tensor) -> Tensor:
        y = ordered(y.unflatten(1, (-1, size)), "bhct", axes) if size else ordered(y, "bdt", axes)
        y = (y if repeats == 1 else y.repeat_interleave(repeats, axes.index("h"))).to(dtype)
        if order:
            y = y.permute(order).contiguous().permute([order.index(i) for i in range(len(order))])
        return y if needs_gradient else y.detach()

    return result


def rewrite(region: Region, formula: str) -> None:
    anchor, names = region.anchor, operand_names(region)
    plain = partial(causal_conv1d_fn, activation="silu" if "silu" in formula else None)
    fused: Any = plain if formula in ("conv(x)", "silu(conv(x))") else Fused(formula)
    assert region.x
    channels, history, dilation = anchor.channels, anchor.history, anchor.dilation
    leaves = {"x": region.leaves[region.x]} | {n: region.leaves[t] for t, n in names.items()}
    operands = {name: _operand(leaf, channels) for name, leaf in leaves.items()}
    results = [_result(node, region) for node in region.results]
    sides = None if region.keeps_tokens else region.padding
    weight, weight_axes = anchor.weight or (None, "")
    taps, taps_axes = anchor.taps or (None, "")
    is_flipped, cut = anchor.is_weight_flipped, region.cut or (0, 0)

    def convsmith_formula(sources: dict[str, Any], weight: Any, bias: Any, taps: Any) -> Any:
        x, states = operands["x"](None, *sources["x"]), None
        if sides:
            x = F.pad(x, sides) if max(sides) > 0 else x[..., -sides[0] : x.shape[2] + sides[1]]
            x, states = x[..., history:], x[..., :history]
        given = {name: operands[name](x, *sources[name]) for name in sources if name != "x"}
        if weight is not None:
            weight = with_channels(weight, weight_axes, "dk", channels)
            weight = weight.flip(1) if is_flipped else weight
        if taps is not None:
            taps = ordered(taps, taps_axes, "bthk")
            taps = taps[:, cut[0] : taps.shape[1] - cut[1]] if "t" in taps_axes else taps
            given["taps"] = taps.expand(x.shape[0], x.shape[2], -1, -1)
        found = fused(x, weight, bias, initial_states=states, dilation=dilation, **given)
        found = found if isinstance(found, tuple) else (found,)
        return tuple(result(y) for result, y in zip(results, found, strict=True))

    graph, outputs = anchor.output[0].graph, region.results
    with graph.inserting_before(insertion_point(region)):
        sources = {name: leaf.sources for name, leaf in leaves.items()}
        call = graph.call_function(convsmith_formula, (sources, weight, anchor.bias, taps))
        call.meta["example_value"] = tuple(map(example, outputs))
        for number, node in enumerate(outputs):
            item = graph.call_function(operator.getitem, (call, number))
            item.meta = dict(node.meta)
            node.replace_all_uses_with(item, lambda user: user not in region.after)
    for node in sorted(region.inside, reverse=True):
        if not node.users:
            graph.erase_node(node)

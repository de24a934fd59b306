"""The back end of `torch.compile`, and `convsmith.explain`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from ..compat._depthwise import why_slower, why_unserved
from ..core.errors import InvalidValueError
from ..ops import internals
from .anchors import Anchor, anchor_at, is_ours
from .limits import grown
from .nodes import Refusal, example, first_input, name_of, same
from .region import Region
from .rewrite import rewrite

# With one of these, a graph's shapes and strides are not to be relied on, or not to be changed.
_RAW = """as_strided as_strided_ resize_ resize_as_ set_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_
swapdims_ untyped_storage data_ptr"""


@dataclass(frozen=True)
class Found:
    """What became of one depthwise convolution.

    Attributes:
        formula: Text that `fuse` and `--fuse` take, or None if it is left as it is.
        reason: Why it is left, or what ended the formula.
        is_whole: Whether the formula ends only where no formula could go on.
    """

    formula: str | None
    reason: str
    is_whole: bool = False
    width: int | None = None
    dilation: int | None = None
    layout: str | None = None

    def __str__(self) -> str:
        if self.formula is None:
            return f"not fused: {self.reason}"
        sizes = f"width {self.width}, dilation {self.dilation}, {self.layout}"
        return f"{self.formula}\n  {sizes}; it ends because {self.reason}"


def _require_served(anchor: Anchor) -> None:
    x, nodes = example(anchor.input[0]), anchor.output[0].graph.nodes
    if raw := next((name_of(node) for node in nodes if name_of(node) in _RAW.split()), None):
        raise Refusal(f"its graph uses {raw}")
    if same(x.numel(), 0) or anchor.channels == 1 or not anchor.output[0].users:
        raise Refusal("it has no elements, one channel or no use")
    if reason := why_unserved(x) or why_slower(anchor.width, anchor.dilation, x.is_cuda):
        raise Refusal(reason)


def _described(region: Region, formula: str) -> Found:
    anchor, ends = region.anchor, region.refusals.values()
    limits = [each for each in ends if not each.is_border]
    reasons = dict.fromkeys(str(each) for each in limits or ends)
    reason = ", and ".join([*reasons][:3]) or "the graph does"
    return Found(formula, reason, not limits, anchor.width, anchor.dilation, region.layout)


def _take_sizes_from_inputs(graph: Graph) -> None:
    """A value that is only asked for a size would otherwise have to be stored."""
    sizes = [node for node in graph.nodes if isinstance(example(node), torch.SymInt)]
    given = {str(example(node)): node for node in sizes if node.op == "placeholder"}
    for node in sizes:
        source = given.get(str(example(node)))
        if source and name_of(node) in ("getitem", "size"):
            node.replace_all_uses_with(source)
            shape = first_input(node)
            graph.erase_node(node)
            if isinstance(example(shape), torch.Size) and not shape.users:
                graph.erase_node(shape)


def fuse_graph(module: GraphModule) -> list[Found]:
    """With the graphs inside it, such as a checkpoint's."""
    found = []
    for each in (m for m in module.modules() if isinstance(m, GraphModule)):
        _take_sizes_from_inputs(each.graph)
        for node in list(each.graph.nodes):
            anchor = None
            try:
                if (anchor := anchor_at(node)) is None:
                    continue
                _require_served(anchor)
                region, formula = grown(anchor)
                entry = _described(region, formula)
                rewrite(region, formula)
            # The graph changes only as the last step, so PyTorch can still compile it.
            except Exception as error:
                sizes = (anchor.width, anchor.dilation) if anchor else ()
                reason = (
                    str(error) if isinstance(error, Refusal) else f"reading it raised {error!r}"
                )
                entry = Found(None, reason, False, *sizes)
            found.append(entry)
        each.recompile()
    return found


def backend(
    module: GraphModule,
    inputs: list[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    others = dict(options or {})
    rest = others.pop("rest", "inductor")
    if rest != "inductor" and (rest != "eager" or others or mode):
        raise InvalidValueError(
            f"options is {options!r}; expected rest to be 'inductor', or 'eager' with no other "
            "option or mode."
        )
    fuse_graph(module)
    return module.forward if rest == "eager" else internals.inductor(module, inputs, mode, others)


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Found]:
    """What `torch.compile(model, backend="convsmith")` would fuse in the call `model(*args)`.

    It builds no kernel, and runs a copy of a module that shares its parameters. Like PyTorch's own
    `explain`, it resets Dynamo, so functions that were compiled will compile again.

    Args:
        model: A module or a function.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Returns:
        An entry for each depthwise convolution that the call reaches, with `formula`, `reason`,
        `is_whole`, `width`, `dilation` and `layout`.

    Example:
        >>> conv = torch.nn.Conv1d(8, 8, 3, padding=1, groups=8)
        >>> convsmith.explain(lambda x: x + conv(x).relu(), torch.randn(2, 8, 5))[0].formula
        'x + relu(conv(x, ahead=1))'
    """
    reached: list[Found] = []

    def noting(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        found = fuse_graph(copy.deepcopy(module))
        for each in (m for m in module.modules() if isinstance(m, GraphModule)):
            for node in filter(is_ours, each.graph.nodes):
                node.target = internals.zeros_in_place_of(example(node))
            each.recompile()

        def run(*arguments: Any) -> Any:
            reached.extend(found)
            return module(*arguments)

        return run

    owner = getattr(model, "__self__", model)
    modules = [*owner.modules()] if isinstance(owner, torch.nn.Module) else []
    held = (each for m in modules for each in [*vars(m).values(), *m.parameters(recurse=False)])
    memo = {id(each): each for each in held if isinstance(each, Tensor)}
    for each in itertools.chain(args, kwargs.values()):
        if isinstance(each, Tensor):
            memo[id(each)] = each.clone()
    model, args, kwargs = copy.deepcopy((model, args, kwargs), memo)
    torch.compiler.reset()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            torch.compile(lambda: model(*args, **kwargs), backend=noting, dynamic=False)()
    finally:
        torch.compiler.reset()
    return reached

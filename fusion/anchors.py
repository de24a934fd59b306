"""The depthwise convolutions of a graph: `conv1d`, a sum over `unfold`, and convsmith's own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from ..compat._depthwise import zeros_of
from ..core.parser import parse
from ..core.terms import CONV, operand
from .axes import is_view, of_argument, through_view
from .nodes import Refusal, bound, example, first_input, fixed, is_tensor, name_of, pinned, same

# A node, with its axes.
Placed = tuple[Node, str]


@dataclass(frozen=True)
class Anchor:
    """The input gets `padding` zeros before and after it, and each whole window gives a token."""

    input: Placed
    output: Placed
    channels: int
    width: int
    dilation: int
    padding: tuple[int, int]
    weight: Placed | None
    bias: Node | None = None
    taps: Placed | None = None
    # Whether the weight, and the per-token taps, have the newest tap first.
    is_weight_flipped: bool = False
    newest_tap_first: bool = False
    silu: bool = False
    # The nodes between its input and its output, if it takes several.
    inner: tuple[Node, ...] = ()

    @property
    def history(self) -> int:
        return (self.width - 1) * self.dilation


def _placed(node: Node, letters: str) -> Placed:
    return node, of_argument(letters, node)


def _of_conv1d(
    node: Node,
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Anchor | None:
    outputs, inputs, width = example(weight).shape
    if not same(inputs, 1) or same(outputs, 1) or pinned(groups) != pinned(outputs):
        return None
    if pinned(stride) != 1:
        raise Refusal(f"at its stride of {pinned(stride)}, convsmith can be slower")
    width, dilation = pinned(width), pinned(dilation)
    sizes = pinned(outputs), width, dilation, zeros_of(pinned(padding), (width - 1) * dilation)
    return Anchor(_placed(input, "bdt"), _placed(node, "bdt"), *sizes, _placed(weight, "d1k"), bias)


def is_ours(node: Node) -> bool:
    return str(getattr(node.target, "__module__", "")).startswith("convsmith.")


def _of_our_call(node: Node) -> Anchor | None:
    """As a patched layer makes it, with a formula that has nothing but the convolution."""
    arguments: Any = node.args
    given = {n: value for n, value in arguments[1].items() if value not in (None, False)}
    call: Any = arguments[0] or ("forward", "conv(x)", {})
    if "weight" not in given or example(given["weight"]).ndim != 2:
        return None
    formula = parse(call[1])
    keys = {"x", "weight", "bias", "activation", "dilation", "keep_skipped"}
    is_bare = formula.before is operand("x") and [r.term for r in formula.results] == [CONV]
    if call[0] != "forward" or not is_bare or not is_tensor(node) or given.keys() - keys:
        raise Refusal("it is a call of convsmith already, with a formula, states or packing")
    channels, width = map(pinned, example(given["weight"]).shape)
    dilation = pinned(given.get("dilation", 1))
    return Anchor(
        _placed(given["x"], "bdt"),
        _placed(node, "bdt"),
        channels,
        width,
        dilation,
        ((width - 1 - formula.ahead) * dilation, formula.ahead * dilation),
        _placed(given["weight"], "dk"),
        given.get("bias"),
        _placed(call[2][formula.taps.label], "bthk") if formula.taps else None,
        newest_tap_first=formula.newest_tap_first,
        silu="activation" in given,
    )


def _of_windows(unfold: Node) -> Anchor | None:
    """`(x.unfold(-1, W, 1) * weights).sum(-1)`, with any views and flips of the windows."""
    source, (dim, width, step) = first_input(unfold), map(pinned, unfold.args[1:])
    if example(source).ndim != 3 or dim % 3 != 2 or step != 1 or width == 1:
        return None
    chain, (_, axes), is_flipped = [unfold], _placed(unfold, "bdtk"), False
    while len(chain[-1].users) == 1 and name_of(chain[-1]) != "sum":
        chain.append(node := next(iter(chain[-1].users)))
        name, has_product = name_of(node), any(name_of(each) == "mul" for each in chain[:-1])
        if name == "flip" and not has_product and axes[pinned(*node.args[1:])] == "k":
            is_flipped = not is_flipped
        elif is_view(node) and not has_product:
            axes = through_view(node, axes)
        elif name != ("sum" if has_product else "mul") or node.kwargs.keys() - {"dim"}:
            return None
    if name_of(chain[-1]) != "sum" or not axes.endswith("k") or not {"d", "c"} & set(axes):
        return None
    windows, product, total = chain[-3:]
    if bound(total, lambda input, dim=0: dim % len(axes), pinned) != len(axes) - 1:
        return None
    (weights,) = set(product.all_input_nodes) - {windows}
    if not same(example(product).numel(), example(windows).numel()):
        return None
    is_sum = name_of(weights) == "add" and len(weights.all_input_nodes) == 2 and not weights.kwargs
    terms = [(n, of_argument(axes, n)) for n in (weights.all_input_nodes if is_sum else [weights])]
    static = [each for each in terms if not set(each[1]) & {"b", "t"} and set(each[1]) & {"c", "d"}]
    per_token = [each for each in terms if not set(each[1]) & {"c", "d"}]
    if max(len(static), len(per_token)) > 1 or len(static + per_token) < len(terms):
        return None
    if any("k" not in letters for _, letters in terms):
        return None
    return Anchor(
        input=_placed(source, "bdt"),
        output=(total, axes[:-1]),
        channels=pinned(example(source).shape[1]),
        width=width,
        dilation=1,
        padding=(0, 0),
        weight=next(iter(static), None),
        taps=next(iter(per_token), None),
        is_weight_flipped=is_flipped,
        newest_tap_first=is_flipped,
        inner=(*chain[:-1], *([weights] if is_sum and len(weights.users) == 1 else [])),
    )


def _with_padding(anchor: Anchor) -> Anchor:
    """Zeros that `F.pad` adds to the tokens, just before the convolution, are its own."""
    node, axes = anchor.input
    passed = []
    try:
        while is_view(node):
            passed.append(node)
            node, axes = first_input(node), through_view(node, axes, backward=True)
        if name_of(node) != "pad" or "t" not in axes:
            return anchor

        def sides(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> list[int]:
            return [fixed(n) for n in pad] if mode == "constant" and not pinned(value) else [-1]

        pads, place = bound(node, sides, lambda arg: arg), 2 * axes[::-1].index("t")
    except Refusal:
        return anchor
    own = pads[place : place + 2]
    if len(own) < 2 or min(pads) < 0 or sum(pads) != sum(own):
        return anchor
    return replace(
        anchor,
        input=_placed(first_input(node), axes),
        padding=(anchor.padding[0] + own[0], anchor.padding[1] + own[1]),
        inner=(node, *passed, *anchor.inner),
    )


def anchor_at(node: Node) -> Anchor | None:
    """None if it is no depthwise convolution. A `Refusal` if it is one that stays as it is."""
    found = None
    if name_of(node) == "conv1d":
        found = _of_conv1d(node, *node.args, **node.kwargs)  # type: ignore[arg-type]
    elif name_of(node) == "unfold" and node.op == "call_method" and len(node.args) == 4:
        try:
            found = _of_windows(node)
        except (Refusal, ValueError, IndexError, TypeError):
            return None
    elif is_ours(node) and len(node.args) == 2:
        found = _of_our_call(node)
    return found and _with_padding(found)

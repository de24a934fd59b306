"""Growing a formula outward from a convolution, as far as its operators can be said."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..core.spec import LAST
from ..core.terms import CONV, Term, in_order, make, operand
from ..ops.internals import example_value
from ..runtime.requests import layout_of
from .anchors import Anchor
from .axes import is_view, lettered, of_argument, slices, through_view, with_channels
from .nodes import (
    IN_PLACE,
    Refusal,
    bound,
    example,
    first_input,
    fixed,
    is_tensor,
    name_of,
    pinned,
    same,
    same_shape,
)
from .operators import COMPARISONS, NAMES, PASSING, REDUCTIONS, operators, part, range_of


@dataclass(frozen=True)
class Leaf:
    """An operand: `make(*sources)`, which has these `axes`. `user` is a node that takes it."""

    sources: tuple[Node | None, ...]
    axes: str
    # What follows its name in the formula, as `[d]` does.
    subscript: str
    user: Node
    # The channels that it has, if not all.
    part: range | None = None
    make: Callable[..., Tensor] = lambda tensor: tensor

    @property
    def example(self) -> Tensor:
        found: Tensor = example(self.sources[0])
        return found


@dataclass(frozen=True)
class Value:
    """What a node after the convolution holds."""

    term: Term
    axes: str
    # How many of the convolution's first and last tokens it lacks.
    cut: tuple[int, int] = (0, 0)
    # How often it has each head in a row.
    repeats: int = 1


def _reduced(node: Node, rank: int) -> tuple[int, bool]:
    """A reduction's dimension, and whether it keeps that."""

    def of_sum(input: Any, dim: int, keepdim: bool = False) -> tuple[int, bool]:
        return dim % rank, keepdim

    def of_norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> tuple[int, bool]:
        return dim % rank, keepdim

    return bound(node, of_norm if name_of(node) == "norm" else of_sum, pinned)


def _has_sum(node: Node, depth: int = 8) -> bool:
    """Whether it comes of a reduction within a few operations, as a norm's factor does."""
    inputs = node.all_input_nodes if depth and (name_of(node) in NAMES or is_view(node)) else ()
    return name_of(node) in REDUCTIONS or any(_has_sum(each, depth - 1) for each in inputs)


def _is_element_wise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.rstrip("_") or "none", None)
    overloads = (getattr(packet, each) for each in getattr(packet, "overloads", list)())
    return name in IN_PLACE or any(torch.Tag.pointwise in each.tags for each in overloads)


class Region:
    """The nodes `stops` stay outside.

    `after` has the nodes that depend on the convolution, and `behind` the others that the formula
    says. `inside` has both, and the anchor's own. `refusals` has those at which it ends.
    """

    def __init__(self, anchor: Anchor, stops: Mapping[Node, Refusal]) -> None:
        self.anchor, self.stops = anchor, stops
        output, axes = anchor.output
        self.after = {output: Value(make("silu", CONV) if anchor.silu else CONV, axes)}
        self.behind: set[Node] = set()
        self.leaves: dict[Term, Leaf] = {}
        # How many channels a node sums over.
        self.groups: dict[Node, int] = {}
        self._terms: dict[tuple[Node, str, range | None], Term] = {}
        self.refusals: dict[Node, Refusal] = {}
        # The tokens that the formula gives, as `Value.cut` has them.
        self.cut: tuple[int, int] | None = None
        for node in (each for each in output.graph.nodes if each > output):
            if node.op != "output" and any(each in self.after for each in node.all_input_nodes):
                with self._attempt(node):
                    self.after[node] = self._forward(node)
        cut = self.cut = self.cut or (0, 0)
        # The zeros around the input that these tokens see. Negative ones are tokens that none sees.
        self.padding = before, later = anchor.padding[0] - cut[0], anchor.padding[1] - cut[1]
        is_aligned = min(before, later) >= 0 and later % anchor.dilation == 0
        # If not, the formula takes the convolution's own input, whose first tokens are its states.
        self.keeps_tokens = is_aligned and before + later == anchor.history
        source, axes = anchor.input
        if self.keeps_tokens:
            self.before = self._backward(source, axes, output, None)
        else:
            self.before = operand("x")
            self.leaves[self.before] = Leaf((source,), axes, "", output)
        self.inside = {*self.after, *self.behind, *anchor.inner}

    @contextlib.contextmanager
    def _attempt(self, node: Node) -> Iterator[None]:
        """A refusal undoes what was taken in meanwhile."""
        saved = set(self.behind), dict(self.leaves), dict(self._terms), self.cut
        try:
            yield
        except Refusal as refusal:
            self.behind, self.leaves, self._terms, self.cut = saved
            self.refusals[node] = refusal

    def _require_known(self, node: Node) -> None:
        if node in self.stops:
            raise self.stops[node]
        name, value = name_of(node), example(node)
        if name not in NAMES:
            is_border = not _is_element_wise(name)
            raise Refusal(f"the language has no {name or node.name}", is_border)
        if not is_tensor(node) or value.device != example(self.anchor.output[0]).device:
            raise Refusal(f"{name} leaves the device", is_border=True)
        if not value.is_floating_point() and name not in COMPARISONS:
            raise Refusal(f"{name} gives {value.dtype}", is_border=True)

    def _settle(self, cut: tuple[int, int]) -> None:
        if self.cut not in (None, cut):
            raise Refusal("it has other tokens than the rest of the formula", is_border=True)
        self.cut = cut

    def _channels(self, term: Term) -> range:
        return range_of(term) or range(self.anchor.channels)

    def _forward(self, node: Node) -> Value:
        name, source = name_of(node), first_input(node)
        if node in self.stops:
            raise self.stops[node]
        if (value := self.after.get(source)) is not None:
            if is_view(node):
                axes = through_view(node, value.axes)
                if value.repeats > 1 and "h" not in axes:
                    raise Refusal("it merges repeated heads")
                return replace(value, axes=axes)
            if name in ("getitem", "narrow"):
                return self._piece(node, value)
            if name in ("split", "chunk", "tensor_split"):
                pieces, whole = example(node), example(source).shape
                sizes = zip(whole, pieces[0].shape, value.axes, strict=True)
                if [letter for old, new, letter in sizes if not same(old, new)] in (["d"], []):
                    return value
            if name == "repeat_interleave" and "h" in value.axes:
                count, dim = bound(
                    node, lambda input, repeats, dim, output_size=None: (repeats, dim), pinned
                )
                if isinstance(count, int) and count > 0 and value.axes[dim] == "h":
                    return replace(value, repeats=value.repeats * count)
        self._require_known(node)
        inputs = [self.after[each] for each in node.all_input_nodes if each in self.after]
        if len({(each.cut, each.repeats, len(self._channels(each.term))) for each in inputs}) > 1:
            raise Refusal(f"{name} combines different tokens or channels", is_border=True)
        shape = example(source if name in REDUCTIONS else node).shape
        letters = zip(*(each.axes.rjust(len(shape), "1") for each in inputs), strict=True)
        axes = "".join(
            max(each) if len({*each, "1"}) <= 2 and (max(each) != "1" or same(size, 1)) else "?"
            for each, size in zip(letters, shape, strict=True)
        )
        if "?" in axes or len({*axes} - {"1"}) < len(axes.replace("1", "")):
            raise Refusal(f"{name} adds a dimension, or crosses two", is_border=True)
        term = self._apply(node, axes, inputs)
        if name in REDUCTIONS:
            dim, keeps = _reduced(node, len(axes))
            axes = axes[:dim] + "1" * keeps + axes[dim + 1 :]
        return replace(inputs[0], term=term, axes=axes)

    def _piece(self, node: Node, value: Value) -> Value:
        """One of the results of a split, or a slice of channels or of tokens."""
        whole, index = example(first_input(node)), node.args[1]
        if isinstance(whole, (tuple, list)) and isinstance(index, int):
            if not node.users or same_shape(
                whole[index].shape, example(first_input(first_input(node))).shape
            ):
                return value
            if same(whole[index].numel(), 0):
                raise Refusal("it is empty", is_border=True)
            sizes = [pinned(each.shape[value.axes.index("d")]) for each in whole]
            return self._part(value, sizes, index % len(sizes))
        taken = slices(node)
        if name_of(node) == "narrow":
            dim, start = bound(node, lambda input, dim, start, length: (dim, start))
            taken = [slice(start if i == dim % whole.ndim else 0, None) for i in range(whole.ndim)]
        if taken is None or example(node).ndim != whole.ndim:
            raise Refusal("it picks single elements", is_border=True)
        dims = zip(value.axes, whole.shape, example(node).shape, taken, strict=True)
        changed = [each for each in dims if not same(each[1], each[2])]
        if len(changed) != 1 or changed[0][0] not in "dt" or same(changed[0][2], 0):
            raise Refusal("it slices more than channels, or than tokens", is_border=True)
        letter, old, new, own = changed[0]
        lacking = fixed(old - new) if letter == "t" else pinned(old) - pinned(new)
        reaches_end = own.stop is None and name_of(node) != "narrow"
        start = lacking if reaches_end else fixed(own.start or 0)
        start = min(max(start + fixed(old), 0), lacking) if start < 0 else start
        if letter == "d":
            sizes = [start, pinned(new), lacking - start]
            return self._part(value, [size for size in sizes if size], int(start > 0))
        cut = value.cut[0] + start, value.cut[1] + lacking - start
        self._settle(cut)
        return replace(value, axes=lettered(example(node).shape, value.axes), cut=cut)

    def _part(self, value: Value, sizes: list[int], index: int) -> Value:
        if sizes[index] < 2 or 0 in sizes:
            raise Refusal("a part has fewer than two channels")
        return replace(value, term=part(value.term, sizes, index))

    def _apply(self, node: Node, axes: str, inputs: Collection[Value] = ()) -> Term:
        """The node's term. Its arguments are broadcast to `axes`."""
        name, near = name_of(node), next(iter(inputs), None)
        on = range_of(near.term) if near else None

        def term_of(argument: Any, own: str | None = None) -> Any:
            if argument in node.all_input_nodes and argument in self.after:
                return self.after[argument].term
            if not is_tensor(argument):
                is_size = isinstance(example(argument), torch.SymInt)
                return fixed(argument) if is_size else pinned(argument)
            own = own or of_argument(axes, argument)
            if near and "t" in own:
                self._settle(near.cut)
            has_channels = bool(set(own) & set("dhc"))
            if has_channels and len({(self._channels(v.term), v.repeats > 1) for v in inputs}) > 1:
                raise Refusal(f"{name} has an operand for two parts")
            if has_channels and near and near.repeats > 1:
                raise Refusal(f"{name} has an operand for repeated heads", is_border=True)
            return self._backward(argument, own, node, on)

        def group(dim: Any) -> str:
            if not isinstance(dim, int) or axes[dim] not in "dc":
                raise Refusal(f"{name} is not over channels", is_border=True)
            size = self.groups[node] = pinned(example(first_input(node)).shape[dim])
            return f", {size}" if axes[dim] == "c" else ""

        source = first_input(node)
        if name == "glu":
            return self._glu(node, axes, near)
        if name == "batch_norm":
            return self._batch_norm(node, axes, term_of, on)
        if name in PASSING:
            if near and source not in self.after:
                raise Refusal(f"{name} takes only a shape or a dtype from it")
            old, new = example(source), example(node)
            if old.device != new.device or old.dtype == torch.float64 != new.dtype:
                raise Refusal(
                    f"{name} takes a tensor of {old.dtype} on {old.device}", is_border=True
                )
            found: Term = term_of(source)
            return found
        rule = operators(group, example(node).dtype)[name]
        if name == "where" and node.op == "call_method":
            return bound(
                node, lambda input, condition, other: rule(condition, input, other), term_of
            )
        return bound(node, rule, term_of)

    def _glu(self, node: Node, axes: str, near: Value | None) -> Term:
        dim = bound(node, lambda input, dim=-1: dim, pinned)
        if axes[dim] != "d":
            raise Refusal("glu is not over channels", is_border=True)
        halves = [
            part(near.term, [len(self._channels(near.term)) // 2] * 2, i)
            if near
            else self._leaf(
                Leaf((first_input(node),), axes, "", node, None, lambda t, i=i: t.chunk(2, dim)[i]),
                key=i,
            )
            for i in range(2)
        ]
        return halves[0] * make("sigmoid", halves[1])

    def _batch_norm(
        self, node: Node, axes: str, term_of: Callable[..., Term], on: range | None
    ) -> Term:
        def rule(
            input: Node,
            running_mean: Node,
            running_var: Node,
            weight: Node | None = None,
            bias: Node | None = None,
            training: bool = False,
            momentum: Any = None,
            eps: Any = 1e-5,
        ) -> Term:
            if training or axes[1] != "d":
                raise Refusal("batch_norm is in training, or not over channels", is_border=True)
            eps = pinned(eps)

            def scale(variance: Tensor, weight: Tensor | None) -> Tensor:
                wide = variance.to(torch.promote_types(variance.dtype, torch.float32))
                return torch.rsqrt(wide + eps) * (1 if weight is None else weight)

            leaf = Leaf((running_var, weight), "d", "[d]", node, on, scale)
            term = (term_of(input) - term_of(running_mean, "d")) * self._leaf(leaf, key=eps)
            return term if bias is None else term + term_of(bias, "d")

        return bound(node, rule, lambda argument: argument)

    def _backward(self, node: Node, axes: str, user: Node, on: range | None) -> Term:
        """The term of a node that the formula takes in. It meets the part `on`."""
        if (key := (node, axes, on)) not in self._terms:
            term = self._inside(node, axes, user, on)
            self._terms[key] = term or self._as_operand(node, axes, user, on)
        return self._terms[key]

    def _is_full(self, node: Node, axes: str, on: range | None) -> bool:
        """Whether it has a value for each element. With one row and token, a part's never has."""
        has_channels = "d" in axes or {"h", "c"} <= set(axes)
        may_be_full = example(node).ndim > 1 and (bool(self._needed()) or on is None)
        return self._needed() <= set(axes) and has_channels and may_be_full

    def _inside(self, node: Node, axes: str, user: Node, on: range | None) -> Term | None:
        """Its term, if the formula can say it. Arithmetic on less than full tensors stays out."""
        if any(each in self.after for each in node.all_input_nodes):
            return None
        if is_view(node) and node not in self.stops:
            with self._attempt(node):
                inner = through_view(node, axes, backward=True)
                self.behind.add(node)
                return self._backward(first_input(node), inner, user, on)
        elif on is None and (
            self._is_full(node, axes, on) or (self._needed() <= set(axes) and _has_sum(node))
        ):
            with self._attempt(node):
                self._require_known(node)
                self.behind.add(node)
                return self._apply(node, self._of_input(node, axes))
        return None

    def _as_operand(self, node: Node, axes: str, user: Node, on: range | None) -> Term:
        letters, is_full = set(axes) - {"1"}, self._is_full(node, axes, on)
        if is_full or ("t" in letters and letters & {"d", "c"}):
            subscript = ""
        elif not letters & {"b", "t"}:
            subscript = "[d]"
        elif letters <= {"b", "t"}:
            subscript = "[t]"
        else:
            subscript = "[t, h]" if "t" in letters else "[b, d]"
        if on and subscript in ("", "[t, h]"):
            raise Refusal("a part meets a tensor of its own size", is_border=True)
        on = on if letters & set("dhc") else None
        return self._leaf(Leaf((node,), axes, subscript, user, on))

    def _needed(self) -> set[str]:
        """Of rows and tokens, those that the call has more than one of."""
        output, axes = self.anchor.output
        length = example(output).shape[axes.index("t")] if "t" in axes else 1
        return {"b"} & set(axes) | (set() if same(length - sum(self.cut or (0, 0)), 1) else {"t"})

    def _of_input(self, node: Node, axes: str) -> str:
        """The axes that a node's arguments are broadcast to, from its own."""
        if name_of(node) not in REDUCTIONS:
            return axes
        shape = example(first_input(node)).shape
        dim, keeps = _reduced(node, len(shape))
        heads = example(node).shape[axes.index("h")] if "h" in axes else 1
        if set(axes) & {"d", "c"} or not same(heads * shape[dim], self.anchor.channels):
            raise Refusal(f"{name_of(node)} is not over channels", is_border=True)
        return axes[:dim] + ("c" if "h" in axes else "d") + axes[dim + keeps :]

    def _leaf(self, leaf: Leaf, key: object = None) -> Term:
        if leaf.example.is_complex() or leaf.example.layout != torch.strided:
            raise Refusal("an operand is complex or sparse")
        names = [source and source.name for source in leaf.sources]
        term = operand(repr((names, leaf.axes, leaf.part, key)))
        self.leaves.setdefault(term, leaf)
        return term

    @property
    def x(self) -> Term | None:
        """The first operand of full size that the convolution takes."""
        leaves = (term for term in in_order([self.before]) if term in self.leaves)
        return next((term for term in leaves if self._is_like_x(self.leaves[term])), None)

    @property
    def layout(self) -> str:
        assert self.x
        leaf = self.leaves[self.x]
        with leaf.example.fake_mode:  # type: ignore[attr-defined]
            x = with_channels(leaf.make(leaf.example), leaf.axes, "bdt", self.anchor.channels)
        shape, strides = ([example_value(n) or 0 for n in each] for each in (x.shape, x.stride()))
        return layout_of(shape, strides) or LAST

    def _is_like_x(self, leaf: Leaf) -> bool:
        has_all = set(self.anchor.input[1]) - set("1d") <= set(leaf.axes)
        return not leaf.subscript and has_all and leaf.example.is_floating_point()

    @property
    def results(self) -> list[Node]:
        """In the order of their channels, and then of the graph."""
        used = (node for node in self.after if any(user not in self.after for user in node.users))
        return sorted(used, key=lambda node: self._channels(self.after[node].term).start)

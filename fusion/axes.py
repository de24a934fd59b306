"""What each dimension of a tensor is to the convolution, as a string with a letter for each.

b  rows        d  channels                 k  taps
t  tokens      h, c  heads, and their channels        1  a dimension of size 1
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .nodes import (
    Refusal,
    bound,
    example,
    first_input,
    is_tensor,
    name_of,
    pinned,
    same,
    same_shape,
)

_RESHAPES = (
    "view",
    "reshape",
    "view_as",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
)
_PERMUTATIONS = ("mT", "T", "t", "transpose", "swapaxes", "swapdims", "permute")
_COPIES = ("contiguous", "clone")
CASTS = ("to", "type_as", "type", "float", "half", "bfloat16", "double")


def lettered(shape: Sequence[Any], letters: str) -> str:
    return "".join("1" if same(n, 1) else letter for n, letter in zip(shape, letters, strict=True))


def _permutation(node: Node) -> list[int]:
    """The node's call is made on a tensor in which each size is the number of its dimension."""
    probe = torch.empty([*range(example(node).ndim)], device="meta")
    call: Any = getattr(Tensor, name_of(node)) if node.op == "call_method" else node.target
    args, keywords = map_arg(
        (node.args, node.kwargs), lambda n: probe if is_tensor(n) else pinned(n)
    )
    return [*call(*args, **keywords).shape]


def slices(node: Node) -> list[slice] | None:
    """For `tensor[…]` with only slices and None, the slice that it takes of each dimension."""
    if name_of(node) != "getitem" or not is_tensor(node.args[0]):
        return None
    index: Any = node.args[1]
    items = [each for each in (index if isinstance(index, tuple) else [index]) if each is not None]
    if not any(each is ... for each in items):
        items.append(...)
    if not all(
        each is ... or (isinstance(each, slice) and each.step in (None, 1)) for each in items
    ):
        return None
    rest = [slice(None)] * (example(node.args[0]).ndim - len(items) + 1)
    return [part for each in items for part in (rest if each is ... else [each])]


def is_view(node: Node) -> bool:
    """Whether it has the elements of its first input, each once. It may be a copy."""
    if not is_tensor(node) or not node.all_input_nodes or not is_tensor(first_input(node)):
        return False
    old, new, name = example(first_input(node)), example(node), name_of(node)
    if (old.dtype, old.device) != (new.dtype, new.device):
        return False
    if name == "dropout":
        return bound(
            node, lambda input, p=0.5, training=True, inplace=False: not (training and p), pinned
        )
    if name in (*_RESHAPES, *_PERMUTATIONS, *_COPIES, *CASTS):
        return True
    return slices(node) is not None and same(old.numel(), new.numel())


def through_view(node: Node, axes: str, backward: bool = False) -> str:
    """A view's axes from those of its input, or with `backward`, the other way round."""
    if name_of(node) in _PERMUTATIONS:
        order = _permutation(node)
        return "".join(axes[order.index(i) if backward else order[i]] for i in range(len(axes)))
    shapes = example(first_input(node)).shape, example(node).shape
    old, new = reversed(shapes) if backward else shapes
    letters, sizes = axes.replace("1", ""), [n for n in old if not same(n, 1)]
    wanted = [n for n in new if not same(n, 1)]
    fits = True
    if "d" in letters and len(wanted) > len(sizes):
        i = letters.index("d")
        letters, sizes[i : i + 1] = letters.replace("d", "hc"), wanted[i : i + 2]
        fits = same(wanted[i] * wanted[i + 1], old[axes.index("d")])
    elif "hc" in letters and len(wanted) < len(sizes):
        i = letters.index("h")
        letters, sizes[i : i + 2] = letters.replace("hc", "d"), [sizes[i] * sizes[i + 1]]
    if not fits or not same_shape(sizes, wanted):
        raise Refusal(f"{name_of(node)} mixes rows, channels or tokens", is_border=True)
    remaining = iter(letters)
    return "".join("1" if same(n, 1) else next(remaining) for n in new)


def of_argument(axes: str, argument: Node) -> str:
    """Those of an argument that is broadcast to `axes`."""
    shape = example(argument).shape
    return lettered(shape, axes[len(axes) - len(shape) :])


def ordered(tensor: Tensor, axes: str, wanted: str) -> Tensor:
    """A view with the axes `wanted`. Those that only one side has are of size 1."""
    kept = [letter for letter in axes if letter != "1" and letter in wanted]
    tensor = tensor.squeeze([dim for dim, letter in enumerate(axes) if letter not in kept])
    tensor = tensor.permute([kept.index(letter) for letter in wanted if letter in kept])
    for dim, letter in enumerate(wanted):
        tensor = tensor if letter in kept else tensor.unsqueeze(dim)
    return tensor


def with_channels(tensor: Tensor, axes: str, wanted: str, channels: int) -> Tensor:
    """`ordered`, with heads merged into the axis d."""
    if "d" not in wanted or not {"h", "c"} & set(axes):
        return ordered(tensor, axes, wanted)
    i = wanted.index("d")
    tensor = ordered(tensor, axes, wanted.replace("d", "hc"))
    heads = tensor.shape[i] if "h" in axes else channels // tensor.shape[i + 1]
    shape = *tensor.shape[:i], heads, channels // heads, *tensor.shape[i + 2 :]
    return tensor.expand(shape).flatten(i, i + 1)

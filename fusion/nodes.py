"""Reading a node of Dynamo's graph: what it calls, with which constants, and what it gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from ..ops.internals import unwrapped

IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv")
_T = TypeVar("_T")
_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")


class Refusal(Exception):
    """Why a node stays outside a formula. An `is_border` could not be in any formula."""

    def __init__(self, reason: str, is_border: bool = False) -> None:
        super().__init__(reason)
        self.is_border = is_border


def example(node: Any) -> Any:
    """A fake tensor, a symbolic number or a tuple of those. A constant stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(example(node), Tensor)


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def name_of(node: Node) -> str:
    """That of PyTorch's function, method or attribute. It is empty for anything else."""
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    is_known = node.op == "call_function" and getattr(node.target, "__module__", "") in _MODULES
    return getattr(node.target, "__name__", "") if is_known else ""


def bound(node: Node, function: Callable[..., _T], convert: Callable[[Any], Any] = example) -> _T:
    """`function`, on the node's converted arguments. It has PyTorch's names for its parameters."""
    args = [convert(arg) for arg in node.args]
    keywords = {name: convert(arg) for name, arg in node.kwargs.items()}
    try:
        return function(*args, **keywords)
    except TypeError:
        raise Refusal(f"{name_of(node)} has arguments that a formula cannot say") from None


def pinned(number: Any) -> Any:
    """A number's value, or that of the only one in a list. Another value gets another graph."""
    number = example(
        number[0] if isinstance(number, (list, tuple)) and len(number) == 1 else number
    )
    return guard_scalar(number) if isinstance(number, (torch.SymInt, torch.SymFloat)) else number


def fixed(size: Any) -> int:
    """A size that is the same in every call of the graph."""
    size = example(size)
    if isinstance(size, torch.SymInt) and size.node.expr.is_number:
        return int(size)
    if type(size) is not int:
        raise Refusal("a size changes from call to call")
    return size


def same(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def storage(node: Node) -> object:
    return unwrapped(example(node)).untyped_storage()

"""Which of a definition's blocks are stored, and which are computed again where they are read."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...tracing.blocks import MATERIALIZED, Blocks, loads_in

# The axes that can be taken in vectors: channels, or else groups or heads of them.
_VECTOR_AXES = ("d", "g", "h")
# A block's taps come after its rows, channels and tokens.
_TAP_AXIS = 3
# In instructions: an operation, a call of a function such as exp, and a store with its later load.
_OPERATION, _FUNCTION, _STORING = 1, 12, 24
# So scratch memory stays a small multiple of the tensors.
_MOST_STORED_BY_COST = 4


def _size(extent: Any) -> int | str:
    """One that is not constant goes by its text."""
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    return getattr(extent, "name", str(extent))


def _instructions(body: Any) -> int:
    costs: list[int] = []

    def count(node: Any) -> None:
        is_function = isinstance(node, ir.Call) and "if_then_else" not in node.op.name
        costs.append(_FUNCTION if is_function else _OPERATION)

    for kind in (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Select, ir.Call):
        tvm_ffi.structural_walk(body, (kind, count))
    return sum(costs)


class Block:
    """What the plan needs to know of one."""

    def __init__(self, definition: Blocks, name: str) -> None:
        self.name, block = name, definition.blocks[name]
        spatial = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]
        self.axes = axes = [axis.var.name for axis in spatial]
        self.vector_axis = next((i for i, axis in enumerate(axes) if axis in _VECTOR_AXES), None)
        self.token_axis = axes.index("t") if "t" in axes else len(axes) - 1
        sizes = tuple(_size(axis.dom.extent) for axis in block.iter_vars)
        self.shape, self.reduced = sizes[: len(axes)], sizes[len(axes) :]
        is_real = "float" in str(definition[name].dtype)
        # Whether it has a value for each element of x.
        self.is_element_wise = is_real and self.shape == ("B", "D", "L")
        self.sums_channels = is_real and bool(self.reduced) and "d" not in axes
        self.sums_tokens = is_real and self.reduced == ("B", "L")
        # The blocks that it reads, and whether it reads each only at its own place.
        self.reads: dict[str, bool] = {}
        loads = [load for load in loads_in(block) if load.source.name != name]
        for load in loads:
            if (read := load.source.name) in definition.blocks and read not in definition.arguments:
                is_own_place = all(isinstance(index, ir.Var) for index in load.indices)
                self.reads[read] = self.reads.get(read, True) and is_own_place
        # A block with a tap's axis is evaluated once for each tap.
        repeats = math.prod(size for size in sizes[_TAP_AXIS:] if isinstance(size, int))
        self.cost = (2 * _OPERATION * len(loads) + _instructions(block.body)) * repeats


class Plan:
    """`required` are blocks that must be stored, besides those that the definition marks."""

    def __init__(self, definition: Blocks, required: Collection[str] = ()) -> None:
        self.outputs = [name for name in definition.blocks if name in definition.arguments]
        needed = definition.needed(self.outputs)
        self.blocks = {
            name: Block(definition, name) for name in definition.blocks if name in needed
        }
        marked = {
            name for name in self.blocks if MATERIALIZED in definition.blocks[name].annotations
        }
        self.required = marked | {*required}
        self.token_sums = [name for name, block in self.blocks.items() if block.sums_tokens]
        channel_sums = {name for name, block in self.blocks.items() if block.sums_channels}
        self.always_stored = self.required | channel_sums

    def inlined(self, name: str, stored: Collection[str], at_own_place: bool = False) -> set[str]:
        """The blocks that are evaluated wherever `name` is, itself included."""
        found = {name}
        for block in reversed(self.blocks.values()):
            if block.name in found and (block.name == name or block.name not in stored):
                found.update(
                    read for read, is_own in block.reads.items() if is_own or not at_own_place
                )
        return {each for each in found if each == name or each not in stored}

    def _savings(self, stored: Collection[str]) -> dict[str, int]:
        """For each element-wise block, the instructions that storing it would save an element."""
        # For each block, the places where it is evaluated, and how often at each.
        places: dict[str, dict[Hashable, int]] = defaultdict(dict)
        for name, block in reversed(self.blocks.items()):
            if name in stored or name in self.outputs or block.sums_tokens:
                # The outputs of one shape share a sweep, and so do the sums over tokens.
                sweep = block.shape if name in self.outputs else name
                sweep = "sums" if block.sums_tokens else sweep
                # What has no axis of tokens is small.
                places[name] = {sweep: 1} if "L" in (*block.shape, *block.reduced) else {}
            taps = math.prod(size for size in block.shape[_TAP_AXIS:] if isinstance(size, int))
            for read, is_own_place in block.reads.items():
                for at, n in places[name].items():
                    if is_own_place:
                        places[read][at] = n
                    else:
                        places[read][at, name] = n * taps
        return {
            name: (sum(places[name].values()) - 1)
            * sum(self.blocks[each].cost for each in self.inlined(name, stored))
            for name, block in self.blocks.items()
            if block.is_element_wise and name not in stored and name not in self.outputs
        }

    @functools.cached_property
    def choices(self) -> dict[str, bool]:
        """The blocks that it may pay to store, and whether it does by their cost."""
        found: dict[str, bool] = {}
        while len(found) < _MOST_STORED_BY_COST:
            savings = self._savings(self.always_stored | found.keys())
            best = max(savings, key=savings.__getitem__, default=None)
            if best is None or savings[best] <= 0:
                break
            found[best] = savings[best] > _STORING
        return found

    def sweeps(self, stored: Collection[str]) -> list[list[Block]]:
        """The stored blocks in an order that works, with those together that can share a sweep."""
        levels: dict[str, int] = {}
        together: dict[Hashable, list[Block]] = defaultdict(list)
        for name, block in self.blocks.items():
            level = max((levels[read] for read in block.reads), default=0)
            levels[name] = level + (name in stored)
            if name in stored:
                together[level, block.shape, block.reduced, block.sums_channels].append(block)
        return sorted(together.values(), key=lambda blocks: levels[blocks[0].name])

"""Checking that a definition is what a template takes it to be, as TVM's `tensorize` does.

A template treats each block of its definition in one of three ways:

    replaced   Its loops do the block's work. It describes the block, which must match exactly.
    traced     It takes the block's arithmetic, and supplies the operands. It lists the elements
               that the block may read, and the block may use its axes for nothing else.
    followed   It evaluates the block at indices of its own, as it stands. Nothing is assumed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from .blocks import Blocks, Expr, as_expr, axis_names, loads_in


class MismatchError(Exception):
    """A block is not what the template assumes."""

    def __init__(self, block: str, found: object, assumed: object) -> None:
        super().__init__(f"the block {block} has {found}, where the template assumes {assumed}")
        self.block = block


def _same(a: Any, b: Any) -> bool:
    return bool(tvm_ffi.structural_equal(a, b))


def _text(block: Any) -> str:
    """The statements of a block, without the declarations that TVM prints before them."""
    parts = [part for part in (block.init, block.body) if part is not None]
    lines = (line.strip() for part in parts for line in part.script().splitlines())
    kept = (line for line in lines if not any(kind in line for kind in _DECLARATIONS) and line)
    extents = ", ".join(str(axis.dom.extent) for axis in block.iter_vars)
    return f"`{' '.join(kept)}` over ({extents})".replace("T.int64", "")


_DECLARATIONS = ("= T.int64()", "= T.bool()", "= T.Buffer(", "= T.dynamic(", "# from tvm")


class Assumptions(Blocks):
    """`compute`, `sum` and `scatter` describe a replaced block in the words that would define it.
    They raise `MismatchError` unless the definition has just that block."""

    def __init__(self, definition: Blocks) -> None:
        # The same buffers and sizes, so that equal blocks are equal node for node.
        vars(self).update(vars(definition))
        self.checked: set[str] = set()

    def _declare(self, name: str, shape: Sequence[Expr], dtype: str) -> Any:
        if name not in self.blocks and name not in self.arguments:
            raise MismatchError(name, "no definition", "one")
        return (
            self._buffers.get(name)
            if name in self._buffers
            else super()._declare(name, shape, dtype)
        )

    def add_block(
        self, name: str, axes: list[Any], body: Any, init: Any = None, materialized: bool = False
    ) -> None:
        if name not in self.blocks:
            raise MismatchError(name, "no definition", "one")
        found = self.blocks[name]
        assumed = s_tir.SBlock(axes, [], [], name, body, init, annotations=found.annotations)
        if not _same(found, assumed):
            raise MismatchError(name, _text(found), _text(assumed))
        self.checked.add(name)

    def traced(self, name: str, extents: Sequence[Expr], reads: Callable[..., list[Expr]]) -> None:
        """The block has axes of these `extents`, and reads no elements but `reads(i, …)`."""
        block = self.blocks[name]
        self._check_extents(name, extents)
        axes = [axis.var for axis in block.iter_vars]
        assert len(axes) == len(axis_names(reads))
        own = self[name][tuple(axes[: len(self[name].shape)])]
        allowed = [own, *reads(*axes)]
        for statement in (block.body, *([block.init] if block.init else [])):
            for load in loads_in(statement):
                if not any(_same(load, element) for element in allowed):
                    raise MismatchError(name, f"a read of {load}", f"only {allowed[1:]}")
            if used := _axes_outside_loads(statement.value, axes):
                raise MismatchError(name, f"the axis {used[0]} as a value", "it as an index alone")
        self.checked.add(name)

    def traced_store(self, name: str, extents: Sequence[Expr], source: str) -> None:
        """The block may store anywhere, and reads only its own element of `source`."""
        block = self.blocks[name]
        self._check_extents(name, extents)
        own = self[source][tuple(axis.var for axis in block.iter_vars)]
        for load in loads_in(block.body):
            if not _same(load, own):
                raise MismatchError(name, f"a read of {load}", f"only {own}")
        self.checked.add(name)

    def copied(self, name: str, source: str) -> None:
        """Each of the block's elements is some element of `source`, unchanged."""
        value = self.blocks[name].body.value
        load = value.value if isinstance(value, tirx.Cast) else value
        if not isinstance(load, ir.TensorLoad) or load.source.name != source:
            raise MismatchError(name, f"the value {value}", f"an element of {source}")
        self.checked.add(name)

    def _check_extents(self, name: str, extents: Sequence[Expr]) -> None:
        found = [axis.dom.extent for axis in self.blocks[name].iter_vars]
        if not _same(found, [as_expr(extent) for extent in extents]):
            raise MismatchError(name, f"the extents {found}", list(extents))

    def elementwise(
        self, name: str, held: Collection[str], index: Callable[[str, list[Expr]], list[Expr]]
    ) -> None:
        """The block is traced, and so is all that it reads down to the blocks `held`. For a buffer
        and a block's axes, `index` gives where the block may read that buffer."""
        for inner in self.needed([name], given={*held, *self.checked}):
            if inner in self.blocks and inner not in held and inner not in self.checked:
                sources = {load.source.name for load in loads_in(self.blocks[inner])} - {inner}

                def reads(b: Expr, d: Expr, t: Expr) -> list[Expr]:
                    return [self[source][tuple(index(source, [b, d, t]))] for source in sources]

                self.traced(inner, self.shape("x"), reads)


def _axes_outside_loads(expr: Expr, axes: Sequence[Expr]) -> list[Expr]:
    blank = ir.TensorLoad, lambda load: tirx.const(0, load.ty.dtype)
    variables: list[Expr] = []
    tvm_ffi.structural_walk(tvm_ffi.structural_map(expr, blank), (ir.Var, variables.append))
    return [variable for variable in variables if any(variable.same_as(axis) for axis in axes)]

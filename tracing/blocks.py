"""Writing a definition: a TensorIR function of shaped buffers, one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ..core.signatures import FLAGS, INDEX, signature
from ..core.spec import Spec
from ..core.terms import Group

# A TensorIR expression, or a Python number where one may stand.
Expr = Any
# The annotation of a block that must be stored, since an output may overwrite what it reads, or
# since it is a search.
MATERIALIZED = "materialized"
_SPATIAL, _REDUCE, _ORDERED = tirx.IterVar.DataPar, tirx.IterVar.CommReduce, tirx.IterVar.Ordered


@dataclass(frozen=True)
class GroupSum:
    """The block `summed` adds up the block `summand` over each of the `group`s of channels."""

    summand: str
    summed: str
    group: Group


def as_expr(value: Expr, other: Expr = None) -> Expr:
    """A Python number becomes a constant of the type of `other`, or else an integer or a bool."""
    if not isinstance(value, (bool, int, float)):
        return tvm.runtime.convert(value)
    if isinstance(other, ir.Expr):
        return tirx.const(value, other.ty.dtype)
    return tirx.const(value, "bool" if isinstance(value, bool) else "int64")


def where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Only the side that is chosen is evaluated, so it may guard a load."""
    return tirx.if_then_else(as_expr(condition), as_expr(yes, no), as_expr(no, yes))


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Both sides are evaluated."""
    condition, yes, no = as_expr(condition), as_expr(yes, no), as_expr(no, yes)
    if isinstance(condition, tirx.IntImm):
        return yes if condition.value else no
    return tirx.Select(condition, yes, no)


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return tirx.max(tirx.min(as_expr(value), as_expr(high)), as_expr(low))


def axis_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """A block's axes are named after the parameters of the function that defines it."""
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def loads_in(node: Any) -> list[Any]:
    """Every load in a block or an expression."""
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (ir.TensorLoad, found.append))
    return found


class Blocks:
    """`f["x"]` is an argument's buffer, or that of an earlier block.

    Sizes, numbers and whether an optional tensor is given are parameters of the function. With
    `fixed` they are constants instead: each has the value that `fixed` has for its name, or 0.
    Indices are int64 here, whichever integers the caller has.
    """

    def __init__(self, spec: Spec, fixed: Mapping[str, int] | None = None) -> None:
        self.spec, self.fixed = spec, fixed
        self.arguments = {argument.name: argument for argument in signature(spec)}
        self.blocks: dict[str, Any] = {}
        # For each sum over a group of channels, by the name of the block that spreads it to them.
        self.group_sums: dict[str, GroupSum] = {}
        # For each block that says whether a channel is in some parts, those parts.
        self.parts: dict[str, tuple[range, ...]] = {}
        self._buffers: dict[str, Any] = {}
        self._scalars: dict[str, Any] = {}

    def number(self, name: str) -> Expr:
        """A named size, or an argument that is a number."""
        if self.fixed is not None:
            return tirx.const(int(self.fixed.get(name, 0)), "int64")
        return self._scalars.setdefault(name, tirx.Var(name, "int64"))

    def flag(self, name: str) -> Expr:
        return as_expr(self.number(name) != 0)

    def given(self, name: str) -> Expr:
        if self.fixed is not None:
            return as_expr(bool(self.fixed.get(name)))
        return self._scalars.setdefault(f"has_{name}", tirx.Var(f"has_{name}", "bool"))

    def shape(self, name: str) -> list[Expr]:
        axes = self.arguments[name].axes
        return [self.number(axis) if isinstance(axis, str) else as_expr(axis) for axis in axes]

    def __getitem__(self, name: str) -> Any:
        if name not in self._buffers:
            kind = self.arguments[name].kind
            self._declare(name, self.shape(name), {INDEX: "int64", FLAGS: "bool"}.get(kind, kind))
        return self._buffers[name]

    def real(self, value: Expr) -> Expr:
        """In the type that the arithmetic has."""
        dtype = self.spec.compute_dtype
        return tirx.const(value, dtype) if isinstance(value, (int, float)) else value.astype(dtype)

    def load(self, name: str, *indices: Expr) -> Expr:
        return self.real(self[name][indices])

    def optional(self, name: str, default: Expr, *indices: Expr) -> Expr:
        """An entry of an index tensor that may be absent."""
        return where(self.given(name), self[name][indices], default)

    def compute(
        self,
        name: str,
        shape: Sequence[Expr],
        value: Callable[..., Expr],
        materialized: bool = False,
    ) -> Any:
        """`name[i, …] = value(i, …)`. With an argument's name, it writes that argument."""
        axes = self._axes(axis_names(value), shape, _SPATIAL)
        indices = [axis.var for axis in axes]
        if name in self.arguments:
            self._write(name, axes, True, indices, value(*indices))
            return self[name]
        result = as_expr(value(*indices))
        buffer = self._declare(name, shape, str(result.ty.dtype))
        self.add_block(
            name, axes, tirx.BufferStore(buffer, result, indices), materialized=materialized
        )
        return buffer

    def sum(
        self,
        name: str,
        shape: Sequence[Expr],
        over: Sequence[Expr],
        term: Callable[..., Expr],
        start: Callable[..., Expr] | None = None,
        materialized: bool = False,
    ) -> Any:
        """`name[i, …] = start(i, …) + Σ term(i, …, k, …)`, for all `k, …` below `over`."""
        names = axis_names(term)
        axes = self._axes(names[: len(shape)], shape, _SPATIAL)
        indices = [axis.var for axis in axes]
        axes += self._axes(names[len(shape) :], over, _REDUCE)
        added = as_expr(term(*(axis.var for axis in axes)))
        buffer = self._declare(name, shape, str(added.ty.dtype))
        first = tirx.BufferStore(buffer, as_expr(start(*indices) if start else 0, added), indices)
        step = tirx.BufferStore(buffer, buffer[tuple(indices)] + added, indices)
        self.add_block(name, axes, step, first, materialized)
        return buffer

    def scan(
        self,
        name: str,
        shape: Sequence[Expr],
        count: Expr,
        start: Callable[..., Expr],
        step: Callable[..., Expr],
    ) -> Any:
        """From `start(i, …)`, the integer becomes `step(itself, i, …, k)` for each k in order."""
        axes = self._axes(axis_names(start), shape, _SPATIAL)
        indices = [axis.var for axis in axes]
        axes += self._axes(axis_names(step)[-1:], [count], _ORDERED)
        buffer = self._declare(name, shape, "int64")
        turn = axes[-1].var
        so_far = where(turn == 0, start(*indices), buffer[tuple(indices)])
        self.add_block(name, axes, tirx.BufferStore(buffer, step(so_far, *indices, turn), indices))
        return buffer

    def scatter(self, name: str, shape: Sequence[Expr], body: Callable[..., Any]) -> None:
        """`body(i, …)` gives whether to write the argument `name`, at which indices, and what."""
        axes = self._axes(axis_names(body), shape, _SPATIAL)
        self._write(name, axes, *body(*(axis.var for axis in axes)))

    def _write(self, name: str, axes: list[Any], wanted: Expr, indices: Any, value: Expr) -> None:
        store = tirx.BufferStore(self[name], as_expr(value).astype(self[name].dtype), list(indices))
        wanted = as_expr(wanted)
        always = isinstance(wanted, tirx.IntImm) and wanted.value
        self.add_block(name, axes, store if always else tirx.IfThenElse(wanted, store, None))

    def _axes(self, names: Sequence[str], extents: Sequence[Expr], kind: int) -> list[Any]:
        return [
            tirx.IterVar(
                ir.Range.from_min_extent(as_expr(0), as_expr(n)), tirx.Var(v, "int64"), kind
            )
            for v, n in zip(names, extents, strict=True)
        ]

    def _declare(self, name: str, shape: Sequence[Expr], dtype: str) -> Any:
        self._buffers[name] = tirx.decl_buffer([*map(as_expr, shape)], dtype, name, layout=None)
        return self._buffers[name]

    def add_block(
        self, name: str, axes: list[Any], body: Any, init: Any = None, materialized: bool = False
    ) -> None:
        # TVM works out the regions that a block reads and writes.
        notes = {"tirx.script_parsing_detect_access": as_expr(3)} | (
            {MATERIALIZED: 1} if materialized else {}
        )
        self.blocks[name] = s_tir.SBlock(axes, [], [], name, body, init, annotations=notes)

    def needed(self, outputs: Sequence[str], given: Collection[str] = ()) -> list[str]:
        """The blocks and arguments that `outputs` depend on, themselves included. What only the
        blocks `given` depend on is left out."""
        names = set(outputs)
        for name, block in reversed(self.blocks.items()):
            if name in names and name not in given:
                names.update(load.source.name for load in loads_in(block))
        return [name for name in dict.fromkeys([*self.arguments, *self.blocks]) if name in names]

    def function(self) -> Any:
        """The TensorIR function. It takes its tensors in the signature's order, then scalars."""
        # The block that writes an optional output runs only if that is given.
        conditions = {
            name: self.given(name) if self.arguments[name].optional else as_expr(True)
            for name in self.blocks
            if name in self.arguments
        }
        may_run = [name for name, wanted in conditions.items() if getattr(wanted, "value", True)]
        used = self.needed(may_run)
        nests = [
            _loop_nest(block, conditions.get(name, as_expr(True)))
            for name, block in self.blocks.items()
            if name in used
        ]
        inner = [self[name] for name in used if name not in self.arguments]
        tensors = [self[name] for name in used if name in self.arguments]
        root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*nests), alloc_buffers=inner)
        function = tirx.PrimFunc(
            [*tensors, *self._scalars.values()], s_tir.SBlockRealize([], True, root)
        ).with_attr({"global_symbol": self.spec.op.replace("-", "_"), "s_tir": True})
        return tvm.get_global_func("script.Complete")(function, [], True)


def _loop_nest(block: Any, condition: Expr) -> Any:
    """One serial loop for each of the block's axes."""
    loops = [tirx.Var(f"i{i}", "int64") for i in range(len(block.iter_vars))]
    nest = s_tir.SBlockRealize(loops, condition, block)
    for var, axis in reversed(list(zip(loops, block.iter_vars, strict=True))):
        nest = tirx.For(var, as_expr(0), axis.dom.extent, tirx.ForKind.SERIAL, nest)
    return nest

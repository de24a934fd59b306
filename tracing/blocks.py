"""Writing a definition: a TensorIR function of shaped buffers, one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ..core.signatures import FLAGS, INDEX, signature
from ..core.spec import Spec

# A TensorIR expression, or a Python number where one may stand.
Expr = Any
# The annotation of a block that an unscheduled kernel stores. It evaluates the others where they
# are read.
KEPT = "kept"
_SPATIAL, _REDUCE, _ORDERED = tirx.IterVar.DataPar, tirx.IterVar.CommReduce, tirx.IterVar.Ordered


def _like(value: Expr, other: Expr = None) -> Expr:
    if not isinstance(value, (bool, int, float)):
        return tvm.runtime.convert(value)
    if isinstance(other, ir.Expr):
        return tirx.const(value, other.ty.dtype)
    return tirx.const(value, "bool" if isinstance(value, bool) else "int64")


def where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Only the side that is chosen is evaluated, so it may guard a load."""
    return tirx.if_then_else(_like(condition), _like(yes, no), _like(no, yes))


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Both sides are evaluated."""
    condition, yes, no = _like(condition), _like(yes, no), _like(no, yes)
    if isinstance(condition, tirx.IntImm):
        return yes if condition.value else no
    return tirx.Select(condition, yes, no)


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    return tirx.max(tirx.min(_like(value), _like(high)), _like(low))


def _names(function: Callable[..., Any]) -> tuple[str, ...]:
    return function.__code__.co_varnames[: function.__code__.co_argcount]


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
        self._buffers: dict[str, Any] = {}
        self._scalars: dict[str, Any] = {}

    def number(self, name: str) -> Expr:
        """A named size, or an argument that is a number."""
        if self.fixed is not None:
            return tirx.const(int(self.fixed.get(name, 0)), "int64")
        return self._scalars.setdefault(name, tirx.Var(name, "int64"))

    def flag(self, name: str) -> Expr:
        return _like(self.number(name) != 0)

    def given(self, name: str) -> Expr:
        if self.fixed is not None:
            return _like(bool(self.fixed.get(name)))
        return self._scalars.setdefault(f"has_{name}", tirx.Var(f"has_{name}", "bool"))

    def shape(self, name: str) -> list[Expr]:
        axes = self.arguments[name].axes
        return [self.number(axis) if isinstance(axis, str) else _like(axis) for axis in axes]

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
        self, name: str, shape: Sequence[Expr], value: Callable[..., Expr], kept: bool = False
    ) -> Any:
        """`name[i, …] = value(i, …)`. With an argument's name, it writes that argument."""
        axes = self._axes(_names(value), shape, _SPATIAL)
        indices = [axis.var for axis in axes]
        if name in self.arguments:
            self._write(name, axes, True, indices, value(*indices))
            return self[name]
        result = _like(value(*indices))
        buffer = self._declare(name, shape, str(result.ty.dtype))
        self._add(name, axes, tirx.BufferStore(buffer, result, indices), kept=kept)
        return buffer

    def sum(
        self,
        name: str,
        shape: Sequence[Expr],
        over: Sequence[Expr],
        term: Callable[..., Expr],
        start: Callable[..., Expr] | None = None,
        kept: bool = False,
    ) -> Any:
        """`name[i, …] = start(i, …) + Σ term(i, …, k, …)`, for all `k, …` below `over`."""
        names = _names(term)
        axes = self._axes(names[: len(shape)], shape, _SPATIAL)
        indices = [axis.var for axis in axes]
        axes += self._axes(names[len(shape) :], over, _REDUCE)
        added = _like(term(*(axis.var for axis in axes)))
        buffer = self._declare(name, shape, str(added.ty.dtype))
        first = tirx.BufferStore(buffer, _like(start(*indices) if start else 0, added), indices)
        step = tirx.BufferStore(buffer, buffer[tuple(indices)] + added, indices)
        self._add(name, axes, step, first, kept)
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
        axes = self._axes(_names(start), shape, _SPATIAL)
        indices = [axis.var for axis in axes]
        axes += self._axes(_names(step)[-1:], [count], _ORDERED)
        buffer = self._declare(name, shape, "int64")
        turn = axes[-1].var
        so_far = where(turn == 0, start(*indices), buffer[tuple(indices)])
        self._add(name, axes, tirx.BufferStore(buffer, step(so_far, *indices, turn), indices))
        return buffer

    def scatter(self, name: str, shape: Sequence[Expr], body: Callable[..., Any]) -> None:
        """`body(i, …)` gives whether to write the argument `name`, at which indices, and what."""
        axes = self._axes(_names(body), shape, _SPATIAL)
        self._write(name, axes, *body(*(axis.var for axis in axes)))

    def _write(self, name: str, axes: list[Any], wanted: Expr, indices: Any, value: Expr) -> None:
        store = tirx.BufferStore(self[name], _like(value).astype(self[name].dtype), list(indices))
        wanted = _like(wanted)
        always = isinstance(wanted, tirx.IntImm) and wanted.value
        self._add(name, axes, store if always else tirx.IfThenElse(wanted, store, None))

    def _axes(self, names: Sequence[str], extents: Sequence[Expr], kind: int) -> list[Any]:
        return [
            tirx.IterVar(ir.Range.from_min_extent(_like(0), _like(n)), tirx.Var(v, "int64"), kind)
            for v, n in zip(names, extents, strict=True)
        ]

    def _declare(self, name: str, shape: Sequence[Expr], dtype: str) -> Any:
        self._buffers[name] = tirx.decl_buffer([*map(_like, shape)], dtype, name, layout=None)
        return self._buffers[name]

    def _add(
        self, name: str, axes: list[Any], body: Any, init: Any = None, kept: bool = False
    ) -> None:
        # TVM works out the regions that a block reads and writes.
        notes = {"tirx.script_parsing_detect_access": _like(3)} | ({KEPT: 1} if kept else {})
        self.blocks[name] = s_tir.SBlock(axes, [], [], name, body, init, annotations=notes)

    def needed(self, outputs: Sequence[str]) -> list[str]:
        """The blocks and arguments that `outputs` depend on, themselves included."""
        names = set(outputs)
        note = ir.TensorLoad, lambda load: names.add(load.source.name)
        for name, block in reversed(self.blocks.items()):
            if name in names:
                tvm_ffi.structural_walk(block, note)
        return [name for name in dict.fromkeys([*self.arguments, *self.blocks]) if name in names]

    def function(self) -> Any:
        """Its parameters are the tensors that it uses, in the signature's order, then scalars."""
        nests, wanted = {}, {}
        for name in self.blocks.keys() & self.arguments.keys():
            wanted[name] = self.given(name) if self.arguments[name].optional else _like(True)
        used = self.needed([n for n, c in wanted.items() if getattr(c, "value", True)])
        for name, block in self.blocks.items():
            loops = [tirx.Var(f"i{i}", "int64") for i in range(len(block.iter_vars))]
            nest = s_tir.SBlockRealize(loops, wanted.get(name, _like(True)), block)
            for var, axis in reversed(list(zip(loops, block.iter_vars, strict=True))):
                nest = tirx.For(var, _like(0), axis.dom.extent, tirx.ForKind.SERIAL, nest)
            nests[name] = nest
        body = [nest for name, nest in nests.items() if name in used]
        inner = [self[name] for name in used if name not in self.arguments]
        tensors = [self[name] for name in used if name in self.arguments]
        root = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*body), alloc_buffers=inner)
        function = tirx.PrimFunc(
            [*tensors, *self._scalars.values()], s_tir.SBlockRealize([], True, root)
        ).with_attr({"global_symbol": self.spec.op.replace("-", "_"), "s_tir": True})
        return tvm.get_global_func("script.Complete")(function, [], True)

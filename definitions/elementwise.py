"""The element-wise parts on either side of the convolution, and their derivatives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace

from tvm import ir, tirx

from ..core.formula import FUNCTIONS, SLOPES, Term, parse
from ..tracing.blocks import Blocks, Expr, select, where

Leaves = Mapping[str, Expr]

_PRIMITIVES = SimpleNamespace(
    where=select, sigmoid=tirx.sigmoid, exp=tirx.exp, tanh=tirx.tanh, erf=tirx.erf, log1p=tirx.log1p
)
_OPERATORS = {"+": tirx.Add, "-": tirx.Sub, "*": tirx.Mul, "/": tirx.Div}


def operands(f: Blocks, b: Expr, d: Expr, t: Expr) -> dict[str, Expr]:
    """x and the formula's other operands, at one element."""
    index = {"B": b, "D": d, "L": t}
    names = ["x", *(operand.name for operand in f.spec.formula.operands)]
    return {n: f.load(n, *(index[str(axis)] for axis in f.arguments[n].axes)) for n in names}


def _expression(f: Blocks, term: Term, leaves: Leaves) -> Expr:
    if term.op == "number":
        return f.real(term.value)
    if term.op in ("operand", "conv"):
        return leaves[str(term.value) if term.op == "operand" else "conv"]
    args = [_expression(f, arg, leaves) for arg in term.args]
    if term.op in _OPERATORS:
        return _OPERATORS[term.op](*args)
    return FUNCTIONS[term.op](_PRIMITIVES, *args)


def before(f: Blocks, leaves: Leaves) -> Expr:
    return _expression(f, f.spec.formula.before, leaves)


def after(f: Blocks, leaves: Leaves, take: Callable[[Expr], Expr] = lambda y: y) -> Expr:
    """`take` of the output. With no formula of its own, a kernel chooses between two as it runs."""
    own = take(_expression(f, f.spec.formula.after, leaves))
    if f.spec.fuse:
        return own
    return where(f.flag("silu"), take(_expression(f, parse("silu(conv(x))").after, leaves)), own)


def _is_silu(expr: Expr) -> bool:
    if not isinstance(expr, tirx.Mul) or not isinstance(expr.b, ir.Call):
        return False
    return bool(expr.b.op.name.endswith(".sigmoid") and expr.b.args[0].same_as(expr.a))


def _pass_back(expr: Expr, g: Expr) -> list[tuple[Expr, Expr]]:
    """Each input of one operation, with its part of the gradient `g` of the result."""
    if _is_silu(expr):
        # The product rule gives the same, in two more instructions.
        scaled = g * expr.b
        return [(expr.a, scaled + scaled * (expr.a - expr))]
    if isinstance(expr, tirx.Add):
        return [(expr.a, g), (expr.b, g)]
    if isinstance(expr, tirx.Sub):
        return [(expr.a, g), (expr.b, -g)]
    # Python's operators would fold g * 0, though g may be NaN, and refuse to divide by 0.
    if isinstance(expr, tirx.Mul):
        return [(expr.a, tirx.Mul(g, expr.b)), (expr.b, tirx.Mul(g, expr.a))]
    if isinstance(expr, tirx.Div):
        return [(expr.a, tirx.Div(g, expr.b)), (expr.b, tirx.Mul(tirx.Div(-g, expr.b), expr))]
    if isinstance(expr, tirx.Select):
        test = expr.condition
        return [(expr.true_value, select(test, g, 0)), (expr.false_value, select(test, 0, g))]
    if isinstance(expr, ir.Call):
        (argument,), slope = expr.args, SLOPES[expr.op.name.rpartition(".")[2]]
        return [(argument, g * slope(_PRIMITIVES, argument, expr))]
    return []


def derive(result: Expr, leaf: Expr, gradient: Expr) -> Expr | None:
    """The gradient of `leaf`, given that of `result`. None if `result` does not depend on it."""
    order: dict[int, Expr] = {}

    def visit(expr: Expr) -> None:
        if expr.__chandle__() not in order:
            for source, _ in _pass_back(expr, gradient):
                visit(source)
            order[expr.__chandle__()] = expr

    visit(result)
    parts = {result.__chandle__(): [gradient]}
    # Each expression comes after all that use it, so its gradient is complete by then.
    for expr in reversed(order.values()):
        if found := parts.get(expr.__chandle__()):
            total = functools.reduce(operator.add, found)
            if expr.same_as(leaf):
                return total
            for source, part in _pass_back(expr, total):
                parts.setdefault(source.__chandle__(), []).append(part)
    return None

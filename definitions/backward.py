"""The gradients of the causal convolution.

    g[t]       = dout[t] · ∂y/∂z
    du[t]      = Σ_k weight[k] · g[t + (W - 1 - k) · dilation]  +  dfinal_states at t
    dweight[k] = Σ_t g[t] · u[t - (W - 1 - k) · dilation]
    dbias      = Σ_t g[t]

Before a sequence's first token, du is dinitial_states. An operand v, x included, has the gradient
du · ∂u/∂v + dout · ∂y/∂v. All the partial derivatives are derived from the element-wise parts.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from tvm import tirx

from ..core.formula import CHANNELS, TOKENS
from ..tracing.blocks import Blocks, Expr, where
from .convolution import convolve, delay, signal
from .elementwise import after, before, derive, operands
from .sequences import Sequences

# For a block's first and last index: the sequence, the label and the position that they stand for.
_Place = Callable[[Expr, Expr], tuple[Expr, Expr, Expr]]


def backward(f: Blocks) -> None:
    tokens, history = f.shape("x"), f.spec.history
    rows, channels, length = tokens
    s = Sequences(f)
    signal(f)
    z = convolve(f, s.seen)

    def through_output(name: str, b: Expr, d: Expr, t: Expr) -> Expr:
        leaves, dout = operands(f, b, d, t) | {"conv": z[b, d, t]}, f.load("dout", b, d, t)
        return after(f, leaves, lambda y: _total(f, derive(y, leaves[name], dout)))

    def live(value: Expr, b: Expr, t: Expr) -> Expr:
        return where(s.label[b, t] >= 0, value, 0)

    dz = f.compute("dz", tokens, lambda b, d, t: through_output("conv", b, d, t))
    g = f.compute("g", tokens, lambda b, d, t: live(dz[b, d, t], b, t), kept=True)
    du = _signal_gradient(f, s, "du", tokens, lambda b, t: (s.sequence[b, t], s.label[b, t], t))
    states = f.shape("dinitial_states")
    dpast = _signal_gradient(
        f, s, "dpast", states, lambda n, j: (n, s.first[n], s.start[n] - history + j)
    )
    f.compute("dinitial_states", states, lambda n, d, j: dpast[n, d, j])

    def add_up(name: str, terms: Any) -> None:
        total = f.sum(f"{name}_sum", [channels], [rows, length], lambda d, b, t: terms[b, d, t])
        f.compute(name, [channels], lambda d: total[d])

    taps = f.shape("dweight")
    products = f.sum(
        "dweight_sum", taps, [rows, length], lambda d, k, b, t: g[b, d, t] * f["window"][b, d, t, k]
    )
    f.compute("dweight", taps, lambda d, k: products[d, k])
    add_up("dbias", g)

    def operand_gradient(name: str, axes: tuple[str, ...]) -> None:
        def term(b: Expr, d: Expr, t: Expr) -> Expr:
            leaves = operands(f, b, d, t)
            inward = derive(before(f, leaves), leaves[name], du[b, d, t])
            outside = any(leaf.value == name for leaf in f.spec.formula.after.walk())
            return live(_total(f, inward, through_output(name, b, d, t) if outside else None), b, t)

        terms = f.compute(f"d{name}_terms", tokens, term)
        if axes == CHANNELS:
            add_up(f"d{name}", terms)
        else:
            f.compute(f"d{name}", tokens, lambda b, d, t: terms[b, d, t])

    operand_gradient("x", TOKENS)
    for operand in f.spec.formula.operands:
        if operand.axes in (TOKENS, CHANNELS):
            operand_gradient(operand.name, operand.axes)


def _total(f: Blocks, *parts: Expr | None) -> Expr:
    return functools.reduce(operator.add, [p for p in parts if p is not None] or [f.real(0)])


def _signal_gradient(f: Blocks, s: Sequences, name: str, shape: list[Expr], place: _Place) -> Any:
    width, history = f.spec.width, f.spec.history

    def later(i: Expr, d: Expr, j: Expr, k: Expr) -> Expr:
        """g of the token whose tap k sees this sample."""
        n, label, position = place(i, j)
        row, t = s.row[n], position + delay(f.spec, k)
        inside = tirx.all(t >= s.start[n], t < s.end[n])
        return where(inside, where(s.id_at(row, t) == label, f["g"][row, d, t], 0), 0)

    def total(i: Expr, d: Expr, j: Expr) -> Expr:
        n, label, position = place(i, j)
        column, value = position - s.end[n] + history, summed[i, d, j]
        in_final = tirx.all(f.given("dfinal_states"), column >= 0, label == s.last[n])
        final = where(in_final, f.load("dfinal_states", n, d, column), 0)
        return where(label >= 0, value + final, 0)

    seen_by = f.compute(f"{name}_window", [*shape, width], later)
    summed = f.sum(
        f"{name}_sum",
        shape,
        [width],
        lambda i, d, j, k: f.load("weight", d, k) * seen_by[i, d, j, k],
    )
    return f.compute(name, shape, total)

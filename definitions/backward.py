"""The gradients of the causal convolution.

    g[t]       = Σ_i dout_i[t] · ∂result_i/∂z
    du[t]      = Σ_k weight[k] · g[t + delay(k)]  +  dfinal_states at t
    dweight[k] = Σ_t g[t] · u[t - delay(k)]
    dbias      = Σ_t g[t]

Before a sequence's first token, du is dinitial_states. An operand v, x included, has the gradient
du · ∂u/∂v + Σ_i dout_i · ∂result_i/∂v. All the partial derivatives are derived from the formula.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from ..core.derive import derive, total
from ..core.formula import CHANNELS, HEADS, POSITIONS, ROWS, TAPS, TOKENS, Tail
from ..core.terms import CONV, Term, number, operand
from ..tracing.blocks import Blocks, Expr, where
from .convolution import convolve, delay, signal, stored_tap
from .elementwise import Elementwise, Primitives, block, head_size, is_within
from .sequences import Sequences

# For a block's first and last index: the sequence, the label and the position that they stand for.
_Sample = Callable[[Expr, Expr], tuple[Expr, Expr, Expr]]


def backward(f: Blocks) -> None:
    tokens, history = f.shape("x"), f.spec.history
    s = Sequences(f)
    formula = Primitives(f)
    upstream = [_upstream(f, i, tail) for i, tail in enumerate(f.spec.formula.tails)]
    outward = derive(list(zip(formula.tails, upstream, strict=True)))
    inward = derive([(formula.before, block("du"))])
    through_silu = derive([(formula.silu, upstream[0])])[CONV] if formula.silu else None
    # The gradient at each element of x and of the operands, before any sum.
    input_axes = {"x": TOKENS} | {o.name: o.axes for o in f.spec.formula.operands if o.axes != TAPS}
    gradients = {
        name: total(
            [found[operand(name)] for found in (inward, outward) if operand(name) in found]
            or [number(0)]
        )
        for name in input_axes
        if f"d{name}" in f.arguments
    }
    dz = outward.get(CONV, number(0))
    terms = Elementwise(f, [formula.before, dz, *gradients.values(), *filter(None, [through_silu])])
    signal(f, terms, formula)
    convolve(f, s.seen)

    def through_results(b: Expr, d: Expr, t: Expr) -> Expr:
        own = terms.at(dz, b, d, t)
        return where(f.flag("silu"), terms.at(through_silu, b, d, t), own) if through_silu else own

    def live(value: Expr, b: Expr, t: Expr) -> Expr:
        return where(s.label[b, t] >= 0, value, 0)

    f.compute("dz", tokens, through_results)
    f.compute("g", tokens, lambda b, d, t: live(f["dz"][b, d, t], b, t))
    _signal_gradient(f, s, "du", tokens, lambda b, t: (s.sequence[b, t], s.label[b, t], t))
    states = f.shape("dinitial_states")
    _signal_gradient(f, s, "dpast", states, lambda n, j: (n, s.first[n], s.start[n] - history + j))
    f.compute("dinitial_states", states, lambda n, d, j: f["dpast"][n, d, j])
    _filter_gradients(f)

    for name, gradient in gradients.items():
        each = f.compute(f"d{name}_each", tokens, lambda b, d, t: terms.at(gradient, b, d, t))
        f.compute(f"d{name}_terms", tokens, lambda b, d, t: live(each[b, d, t], b, t))
        _operand_gradient(f, f"d{name}", f"d{name}_terms", input_axes[name])


def _upstream(f: Blocks, number: int, tail: Tail) -> Term:
    """The gradient of a tail at every channel: that of the result which has the channel."""

    def gathered(b: Expr, d: Expr, t: Expr) -> Expr:
        found = f.real(0)
        for result in tail.results:
            part = result.channels
            own = f.load(f"d{result.name}", b, d - (part.start if part else 0), t)
            found = where(is_within(d, [part]), own, found) if part else own
        return found

    f.compute(f"upstream{number}", f.shape("x"), gathered)
    return block(f"upstream{number}")


def _operand_gradient(f: Blocks, name: str, terms: str, axes: tuple[str, ...]) -> None:
    """Sum over the axes that the operand lacks."""
    rows, channels, length = tokens = f.shape("x")
    if axes == CHANNELS:
        summed = f.sum(f"{name}_sum", [channels], [rows, length], lambda d, b, t: f[terms][b, d, t])
        f.compute(name, [channels], lambda d: summed[d])
    elif axes == POSITIONS:
        summed = f.sum(f"{name}_sum", [rows, length], [channels], lambda b, t, d: f[terms][b, d, t])
        f.compute(name, [rows, length], lambda b, t: summed[b, t])
    elif axes == ROWS:
        summed = f.sum(f"{name}_sum", [rows, channels], [length], lambda b, d, t: f[terms][b, d, t])
        f.compute(name, [rows, channels], lambda b, d: summed[b, d])
    elif axes == HEADS:
        size = head_size(f)

        def term(b: Expr, t: Expr, h: Expr, j: Expr) -> Expr:
            return where(h * size + j < channels, f[terms][b, h * size + j, t], 0)

        summed = f.sum(f"{name}_sum", f.shape(name), [size], term)
        f.compute(name, f.shape(name), lambda b, t, h: summed[b, t, h])
    else:
        f.compute(name, tokens, lambda b, d, t: f[terms][b, d, t])


def _filter_gradients(f: Blocks) -> None:
    rows, _, length = f.shape("x")
    g, window, weights = f["g"], f["window"], f.shape("dweight")
    products = f.sum(
        "dweight_sum", weights, [rows, length], lambda d, k, b, t: g[b, d, t] * window[b, d, t, k]
    )
    f.compute("dweight", weights, lambda d, k: products[d, k])
    _operand_gradient(f, "dbias", "g", CHANNELS)
    if taps := f.spec.formula.taps:
        name, size = f"d{taps.name}", head_size(f)

        def term(b: Expr, t: Expr, h: Expr, k: Expr, j: Expr) -> Expr:
            d = h * size + j
            return where(d < f.number("D"), g[b, d, t] * window[b, d, t, k], 0)

        by_head = f.sum("dtoken_tap", f.shape(name), [size], term)
        f.compute(name, f.shape(name), lambda b, t, h, k: by_head[b, t, h, stored_tap(f.spec, k)])


def _signal_gradient(f: Blocks, s: Sequences, name: str, shape: list[Expr], at: _Sample) -> None:
    width, history = f.spec.width, f.spec.history

    def of_viewer(i: Expr, j: Expr, k: Expr, value: Callable[[Expr, Expr], Expr]) -> Expr:
        """`value(row, t)` of the token whose tap k sees this sample, if there is one."""
        n, label, position = at(i, j)
        row, t = s.row[n], position + delay(f.spec, k)
        inside = tirx.all(t >= s.start[n], t < s.end[n])
        seen = where(inside, where(s.id_at(row, t) == label, value(row, t), 0), 0)
        # Padding past the last offset has no sequence n.
        return where(label >= 0, seen, 0)

    viewers = f.compute(
        f"{name}_window",
        [*shape, width],
        lambda i, d, j, k: of_viewer(i, j, k, lambda row, t: f["g"][row, d, t]),
    )
    if f.spec.formula.taps:
        f.compute(
            f"{name}_tap",
            [*shape, width],
            lambda i, d, j, k: of_viewer(i, j, k, lambda row, t: f["token_tap"][row, d, t, k]),
        )

    def term(i: Expr, d: Expr, j: Expr, k: Expr) -> Expr:
        weight = f.load("weight", d, k)
        if f.spec.formula.taps:
            weight += f[f"{name}_tap"][i, d, j, k]
        return weight * viewers[i, d, j, k]

    summed = f.sum(f"{name}_sum", shape, [width], term)

    def with_final(i: Expr, d: Expr, j: Expr) -> Expr:
        n, label, position = at(i, j)
        column = position - s.end[n] + history
        in_final = tirx.all(f.given("dfinal_states"), column >= 0, label == s.last[n])
        final = where(in_final, f.load("dfinal_states", n, d, column), 0)
        return where(label >= 0, summed[i, d, j] + final, 0)

    f.compute(name, shape, with_final)

"""The formula that every causal operation shares.

    u[t]      = before(x[t], …)                  for a plain kernel, x[t]
    z[t]      = bias + Σ_k weight[k] · u[t - delay(k)]
    result[t] = after(z[t], …)                   for a plain kernel, z[t] or silu(z[t])

With per-token taps, token_tap[t, k] is added to weight[k]. Operations differ in their `window`:
what tap k of token t sees near the ends of a sequence.
"""

from __future__ import annotations

from collections.abc import Callable

from ..core.spec import Spec
from ..tracing.blocks import Blocks, Expr, where
from .elementwise import Elementwise, Primitives, head_size


def delay(spec: Spec, k: Expr) -> Expr:
    """How many tokens back tap k looks. It is negative for a tap that looks ahead."""
    return (spec.width - 1 - spec.formula.ahead - k) * spec.dilation


def signal(f: Blocks, terms: Elementwise, formula: Primitives) -> None:
    def u(b: Expr, d: Expr, t: Expr) -> Expr:
        value = terms.at(formula.before, b, d, t)
        # Rounded as an unfused model would, so that a state holds it exactly.
        return value if formula.before.op == "operand" else f.real(value.astype(f["x"].dtype))

    f.compute("u", f.shape("x"), u)


def stored_tap(spec: Spec, k: Expr) -> Expr:
    """Where the operand of per-token taps keeps tap k."""
    return spec.width - 1 - k if spec.formula.newest_tap_first else k


def convolve(f: Blocks, seen: Callable[..., Expr], materialized: bool = False) -> None:
    """`seen(b, d, t, back)` is the sample that token t sees, so many tokens back."""
    spec, tokens = f.spec, f.shape("x")
    each_tap = [*tokens, spec.width]
    window = f.compute("window", each_tap, lambda b, d, t, k: seen(b, d, t, delay(spec, k)))
    if taps := spec.formula.taps:
        f.compute(
            "token_tap",
            each_tap,
            lambda b, d, t, k: f.load(taps.name, b, t, d // head_size(f), stored_tap(spec, k)),
        )

    def term(b: Expr, d: Expr, t: Expr, k: Expr) -> Expr:
        weight = f.load("weight", d, k)
        return (weight + f["token_tap"][b, d, t, k] if taps else weight) * window[b, d, t, k]

    def bias(b: Expr, d: Expr, t: Expr) -> Expr:
        return where(f.given("bias"), f.load("bias", d), 0)

    f.sum("z", tokens, [spec.width], term, start=bias, materialized=materialized)


def finish(
    f: Blocks,
    terms: Elementwise,
    formula: Primitives,
    mask: Callable[..., Expr] = lambda y, b, t: y,
) -> None:
    """A block `result{i}` for each of the formula's tails: through `mask`, plus the residual."""
    for number, tail in enumerate(formula.tails):

        def result(b: Expr, d: Expr, t: Expr) -> Expr:
            y = terms.at(tail, b, d, t)
            if not formula.silu:
                return mask(y, b, t)
            y = mask(where(f.flag("silu"), terms.at(formula.silu, b, d, t), y), b, t)
            return where(f.given("residual"), y + f.load("residual", b, d, t), y)

        f.compute(f"result{number}", f.shape("x"), result)


def outputs(f: Blocks) -> dict[str, Callable[[Expr, Expr, Expr], Expr]]:
    """For each output, what gives its element (b, c, t). A part counts c from its own start."""

    def element(block: str, first: int) -> Callable[[Expr, Expr, Expr], Expr]:
        return lambda b, c, t: f[block][b, c + first, t]

    return {
        result.name: element(f"result{number}", result.channels.start if result.channels else 0)
        for number, tail in enumerate(f.spec.formula.tails)
        for result in tail.results
    }

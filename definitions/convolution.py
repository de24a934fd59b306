"""The formula that every causal operation shares.

    u[t] = before(x[t], …)                  for a plain kernel, x[t]
    z[t] = bias + Σ_k weight[k] · u[t - (W - 1 - k) · dilation]
    y[t] = after(z[t], …)                   for a plain kernel, z[t] or silu(z[t])

Operations differ in their `window`: what tap k of token t sees near the start of a sequence.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.spec import Spec
from ..tracing.blocks import Blocks, Expr, where
from .elementwise import after, before, operands


def delay(spec: Spec, k: Expr) -> Expr:
    """How many tokens back tap k looks."""
    return (spec.width - 1 - k) * spec.dilation


def signal(f: Blocks) -> Any:
    def u(b: Expr, d: Expr, t: Expr) -> Expr:
        value = before(f, operands(f, b, d, t))
        # Rounded as an unfused model would, so that a state holds it exactly.
        return (
            value if f.spec.formula.before.op == "operand" else f.real(value.astype(f["x"].dtype))
        )

    return f.compute("u", f.shape("x"), u)


def convolve(f: Blocks, seen: Callable[..., Expr], kept: bool = False) -> Any:
    """`seen(b, d, t, back)` is the sample that token t sees, so many tokens back."""
    tokens, width = f.shape("x"), f.spec.width
    window = f.compute(
        "window", [*tokens, width], lambda b, d, t, k: seen(b, d, t, delay(f.spec, k))
    )
    return f.sum(
        "z",
        tokens,
        [width],
        lambda b, d, t, k: f.load("weight", d, k) * window[b, d, t, k],
        start=lambda b, d, t: where(f.given("bias"), f.load("bias", d), 0),
        kept=kept,
    )


def finish(f: Blocks, z: Any, mask: Callable[..., Expr] = lambda y, b, t: y) -> Any:
    """y, through `mask`, and the residual."""
    tokens = f.shape("x")
    y = f.compute(
        "y", tokens, lambda b, d, t: after(f, operands(f, b, d, t) | {"conv": z[b, d, t]})
    )
    masked = f.compute("masked", tokens, lambda b, d, t: mask(y[b, d, t], b, t))

    def result(b: Expr, d: Expr, t: Expr) -> Expr:
        value = masked[b, d, t]
        if f.spec.fuse:
            return value
        return where(f.given("residual"), value + f.load("residual", b, d, t), value)

    return f.compute("result", tokens, result)

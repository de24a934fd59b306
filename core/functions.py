"""The functions that a formula may call, and the primitives that they are made of."""

from __future__ import annotations

import math
from collections.abc import Callable

from .terms import Group, Term, TermOrNumber, make, number, rewriter


def where(condition: Term, yes: TermOrNumber, no: TermOrNumber) -> Term:
    return make("where", condition, yes, no)


def sigmoid(v: Term) -> Term:
    return make("sigmoid", v)


def exp(v: Term) -> Term:
    return make("exp", v)


def rsqrt(v: Term) -> Term:
    return make("rsqrt", v)


def _sum(v: Term, n: Group) -> Term:
    return make("sum", v, value=n)


def _mean(v: Term, n: Group) -> Term:
    return _sum(v, n) / (n.size or make("channels"))


def _rms_norm(v: Term, n: Group, eps: float = 1e-6) -> Term:
    return v * rsqrt(_mean(v * v, n) + eps)


def _layer_norm(v: Term, n: Group, eps: float = 1e-5) -> Term:
    """The mean is rounded, and the norm would magnify what that leaves. So it is taken twice."""
    nearly_centred = v - _mean(v, n)
    return _rms_norm(nearly_centred - _mean(nearly_centred, n), n, eps)


def _at_least(v: Term, low: Term) -> Term:
    """NaN if either is. Only a NaN fails `low <= low`, so a constant bound pays nothing for it."""
    return where(low <= low, where(v < low, low, v), low)


def _at_most(v: Term, high: Term) -> Term:
    return where(high <= high, where(v > high, high, v), high)


def _either(a: Term, b: Term, if_less: Term, if_more: Term) -> Term:
    """On a tie each gets half of the gradient, as in PyTorch. A NaN takes that branch too."""
    return where(a < b, if_less, where(b < a, if_more, a * 0.5 + b * 0.5))


def _where(c: Term, yes: Term, no: Term) -> Term:
    """A comparison is 1 or 0. Anything else counts as true unless it is 0."""
    is_comparison = c.op == "where" and c.args[1:] == (number(1), number(0))
    return where(c.args[0] if is_comparison else c * c > 0, yes, no)


def _elu(v: Term) -> Term:
    """exp(v) - 1 would lose the digits of a small v."""
    low = where(v > 0, 0, v)
    return where(v > 0, v, where(v < -1, exp(low) - 1, make("tanh", low * 0.5) * (exp(low) + 1)))


def _erf(v: Term) -> Term:
    """The primitive's error is absolute, so a small v takes the Taylor series."""
    is_small = v * v < 2.0**-6
    small, series = where(is_small, v, 0), number(0)
    for n in reversed(range(8)):
        series = series * (small * small) + (-1) ** n / (math.factorial(n) * (2 * n + 1))
    return where(is_small, small * series * (2 / math.sqrt(math.pi)), make("erf", v))


def power(v: Term, exponent: float) -> Term:
    """A whole exponent is done by products, which allow a negative `v`."""
    if exponent == 0:
        return where(v < 0, 1, 1)
    if abs(exponent) == 0.5:
        return make("sqrt", v) if exponent > 0 else rsqrt(v)
    if exponent != int(exponent):
        return make("power", v, value=exponent)
    if exponent < 0:
        return power(1 / v, -exponent)
    if exponent == 1:
        return v
    root = power(v, exponent // 2)
    return root * root * v if exponent % 2 else root * root


# Each function, in terms of primitives. Kernels and their gradients follow from a row.
# A parameter `n` is a group of channels, and one with a default is a number.
FUNCTIONS: dict[str, Callable[..., Term]] = {
    "silu": lambda v: v * sigmoid(v),
    "sigmoid": sigmoid,
    "tanh": lambda v: make("tanh", v),
    "exp": exp,
    "relu": lambda v: where(v <= 0, 0, v),
    "gelu": lambda v: v * (make("erf", v * 0.5**0.5) * 0.5 + 0.5),
    "gelu_tanh": lambda v: v * sigmoid(v * (v * v * 0.07135481627260025 + 1.5957691216057308)),
    "softplus": lambda v: where(v > 0, v, 0) + make("log1p", exp(where(v > 0, -v, v))),
    "clamp": lambda v, low, high: _at_most(_at_least(v, low), high),
    "swish": lambda v: FUNCTIONS["silu"](v),
    "sqrt": lambda v: make("sqrt", v),
    "rsqrt": rsqrt,
    "log": lambda v: make("log", v),
    "abs": lambda v: where(v < 0, -v, where(v > 0, v, v * 0)),
    "sin": lambda v: make("sin", v),
    "cos": lambda v: make("cos", v),
    "maximum": lambda a, b: _either(a, b, b, a),
    "minimum": lambda a, b: _either(a, b, a, b),
    "where": _where,
    "sign": lambda v: where(v < 0, -1, where(v > 0, 1, 0)),
    "elu": _elu,
    "erf": _erf,
    "rounded": lambda v: make("rounded", v),
    "detach": lambda v: make("detach", v),
    "sum": _sum,
    "mean": _mean,
    "l2norm": lambda v, n, eps=1e-6: v * rsqrt(_sum(v * v, n) + eps),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
}
# These names were never operands. Any other function's name is one, where no call follows it.
RESERVED = (
    "conv",
    "silu",
    "sigmoid",
    "tanh",
    "exp",
    "relu",
    "gelu",
    "gelu_tanh",
    "softplus",
    "clamp",
)

# The derivative of each primitive of one argument, from that argument and the primitive's result.
SLOPES: dict[str, Callable[[Term, Term], Term]] = {
    "sigmoid": lambda v, y: y - y * y,
    "exp": lambda v, y: y,
    "tanh": lambda v, y: 1 - y * y,
    "erf": lambda v, y: exp(-v * v) * (2 / math.sqrt(math.pi)),
    "log1p": lambda v, y: 1 / (1 + v),
    "log": lambda v, y: 1 / v,
    "sqrt": lambda v, y: 0.5 / y,
    "sin": lambda v, y: make("cos", v),
    "cos": lambda v, y: -make("sin", v),
    "power": lambda v, y: power(v, y.value - 1) * y.value,
    "rounded": lambda v, y: number(1),
}


def expander() -> Callable[[Term], Term]:
    """A function that spells a formula's terms out in primitives."""

    def expand(term: Term, args: list[Term]) -> Term:
        if term.op == "**":
            return power(args[0], term.value)
        if term.op in ("less", "at_most"):
            return where(make("<" if term.op == "less" else "<=", *args), 1, 0)
        if term.op in FUNCTIONS:
            return FUNCTIONS[term.op](*args, **term.value)
        return make(term.op, *args, value=term.value)

    return rewriter(expand)

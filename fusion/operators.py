"""PyTorch's operators in the language of formulas, and the text of such terms."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..core.terms import Term, in_order, make
from .axes import CASTS
from .nodes import Refusal

REDUCTIONS = ("sum", "mean", "norm")
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Their term is that of their first input.
PASSING = (*CASTS, "expand", "expand_as")
_PLAIN = "sigmoid tanh exp log sqrt rsqrt abs sin cos sign erf maximum minimum"
_INFIX = ("+", "-", "*", "/", "**", *COMPARISONS.values())
# The parser takes a little more.
_MOST_NESTED_CALLS = 3


def _only(holds: bool, term: Term) -> Term:
    if not holds:
        raise TypeError
    return term


def _where(test: str, a: Any, b: Any, yes: Any, no: Any) -> Term:
    return make("where", make(test, a, b), yes, no)


def _clamp(input: Term, min: Any = None, max: Any = None) -> Term:
    if min is not None and max is not None:
        return make("clamp", input, min, max)
    test, bound = ("<", min) if max is None else (">", max)
    return _only(not isinstance(bound, Term), _where(test, input, bound, bound, input))


def _hardtanh(input: Term, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Term:
    """Unlike `clamp`, it has no gradient at its bounds."""
    capped = _where(">=", input, max_val, max_val, input)
    return _only(not inplace, _where("<=", input, min_val, min_val, capped))


def _scaled(term: Term, weight: Any, bias: Any = None) -> Term:
    term = term if weight is None else term * weight
    return term if bias is None else term + bias


def operators(group: Callable[[Any], str], dtype: torch.dtype) -> dict[str, Callable[..., Term]]:
    """By name, with PyTorch's parameters. A tensor is a term. A `TypeError` is a refusal.

    `group(dim)` is the text of a sum's `n`, and `dtype` is that of the result.
    """

    def plain(name: str) -> Callable[..., Term]:
        return lambda *args: make(name, *args)

    def activation(name: str) -> Callable[..., Term]:
        return lambda input, inplace=False: _only(not inplace, make(name, input))

    def over(name: str, v: Term, dim: Any, eps: float | None = None) -> Term:
        return make(name, v, value=group(dim) + ("" if eps is None else f", eps={eps!r}"))

    def norm(input: Term, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Term:
        """PyTorch gives it a gradient of 0 at 0."""
        total = over("sum", input * input, dim)
        root = make("sqrt", _where("<=", total, 0, 1, total))
        return _only(p in (2, "fro"), _where("<=", total, 0, 0, root))

    def layer_norm(
        input: Term, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Term:
        normed = over("layer_norm", input, -1, eps)
        return _only(isinstance(normalized_shape, int), _scaled(normed, weight, bias))

    def rms_norm(input: Term, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Term:
        default = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        normed = over("rms_norm", input, -1, default if eps is None else eps)
        return _only(isinstance(normalized_shape, int), _scaled(normed, weight))

    def add(input: Any, other: Any, *, alpha: float = 1) -> Term:
        return make("+", input, other if alpha == 1 else other * alpha)

    return {
        **{name: plain(name) for name in _PLAIN.split()},
        **{name: plain(sign) for name, sign in COMPARISONS.items()},
        **dict.fromkeys(("truediv", "div", "true_divide"), plain("/")),
        **dict.fromkeys(("clamp", "clip"), _clamp),
        "add": add,
        "sub": plain("-"),
        "mul": plain("*"),
        "neg": operator.neg,
        "square": lambda input: make("**", input, 2),
        "reciprocal": lambda input: 1 / input,
        "pow": lambda input, exponent: _only(
            not isinstance(exponent, Term), make("**", input, exponent)
        ),
        "addcmul": lambda input, tensor1, tensor2: input + tensor1 * tensor2,
        "where": plain("where"),
        "masked_fill": lambda input, mask, value: make("where", mask, value, input),
        "silu": activation("silu"),
        "relu": activation("relu"),
        "gelu": lambda input, approximate="none": make(
            "gelu" if approximate == "none" else "gelu_tanh", input
        ),
        "elu": lambda input, alpha=1.0, inplace=False: _only(
            alpha == 1 and not inplace, make("elu", input)
        ),
        "leaky_relu": lambda input, negative_slope=0.01, inplace=False: _only(
            not inplace, _where(">", input, 0, input, input * negative_slope)
        ),
        "softplus": lambda input, beta=1, threshold=20: _only(
            beta == 1 and threshold >= 20, make("softplus", input)
        ),
        "mish": lambda input, inplace=False: _only(
            not inplace, input * make("tanh", make("softplus", input))
        ),
        "hardtanh": _hardtanh,
        "clamp_min": _clamp,
        "clamp_max": lambda input, max: _clamp(input, None, max),
        "sum": lambda input, dim, keepdim=False: over("sum", input, dim),
        "mean": lambda input, dim, keepdim=False: over("mean", input, dim),
        "norm": norm,
        "normalize": lambda input, p=2, dim=1, eps=1e-12: input / _clamp(norm(input, p, dim), eps),
        "layer_norm": layer_norm,
        "rms_norm": rms_norm,
    }


NAMES = {*operators(str, torch.float32), *PASSING, "glu", "batch_norm"}


def part(whole: Term, sizes: Sequence[int], index: int) -> Term:
    return make("part", whole, value=(tuple(sizes), index))


def range_of(term: Term) -> range | None:
    """The channels that a term lies on, if not all. As in a formula, its first part decides."""
    ranges: dict[Term, range | None] = {}
    for each in in_order([term]):
        found = next(filter(None, map(ranges.get, each.args)), None)
        if each.op == "part":
            sizes, index = each.value
            start = (found.start if found else 0) + sum(sizes[:index])
            found = range(start, start + sizes[index])
        ranges[each] = found
    return ranges[term]


def spelt(results: Sequence[Term], leaves: Mapping[Term, str]) -> str:
    """The formula. `leaves` has the text of each operand."""
    terms = in_order(results)
    uses = Counter([*results, *(arg for term in terms for arg in term.args)])
    uses.subtract(term.args[0] for term in terms if term.op == "part")
    uses.update(whole for whole, _ in {(t.args[0], t.value[0]) for t in terms if t.op == "part"})
    texts, calls, statements = dict(leaves), Counter[Term](), list[str]()
    for term in terms:
        args = [texts[arg] for arg in term.args]
        if term in texts:
            continue
        if term.op == "number":
            if not abs(term.value) < 3.4e38:
                raise Refusal(f"a formula has no number {term.value}")
            texts[term] = f"({term.value!r})".replace(".0)", ")")
        elif term.op == "part":
            sizes = term.value[0]
            parts = [part(term.args[0], sizes, i) for i in range(len(sizes))]
            texts |= {each: f"p{len(statements) or ''}_{i}" for i, each in enumerate(parts)}
            names = ", ".join(texts[each] if uses[each] else "_" for each in parts)
            statements.append(f"{names} = split({args[0]}, {', '.join(map(str, sizes))})")
        else:
            is_infix = term.op in _INFIX
            call = f"{term.op}({', '.join(args)}{term.value or ''})"
            texts[term] = f"({f' {term.op} '.join(args)})" if is_infix else call
            calls[term] = max(calls[arg] for arg in term.args) + (not is_infix)
            if uses[term] > 1 or (calls[term] > _MOST_NESTED_CALLS and term not in results):
                name, calls[term] = f"v{len(statements) or ''}", 0
                statements.append(f"{name} = {texts[term]}")
                texts[term] = name
    return "; ".join([*statements, ", ".join(texts[result] for result in results)])

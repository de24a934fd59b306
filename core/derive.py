"""Reverse-mode differentiation of terms that are spelt out in primitives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from .functions import SLOPES, where
from .terms import Group, Term, in_order, make

# What a term depends on if it is the same for every channel.
_CONSTANT = Group(size=0)


def total(terms: Iterable[Term]) -> Term:
    return functools.reduce(operator.add, terms)


def _pass_back(term: Term, g: Term, for_tangents: bool) -> list[tuple[Term, Term]]:
    """Each input of one operation, with its part of the gradient `g` of the result."""
    if term.op == "*" and term.args[1] is make("sigmoid", term.args[0]) and not for_tangents:
        # SiLU, in two instructions fewer than the product rule takes. Transposed for a tangent,
        # it would multiply by a huge v before the sigmoid's 0, and overflow.
        v, sigmoid = term.args
        scaled = g * sigmoid
        return [(v, scaled + scaled * (v - term))]
    match term.op, term.args:
        case "+", (a, b):
            return [(a, g), (b, g)]
        case "-", (a, b):
            return [(a, g), (b, -g)]
        case "*", (a, b) if a is b:
            return [(a, (g + g) * a)]
        case "*", (a, b):
            return [(a, g * b), (b, g * a)]
        case "/", (a, b):
            return [(a, g / b), (b, -g / b * term)]
        case "where", (test, yes, no):
            return [(yes, where(test, g, 0)), (no, where(test, 0, g))]
        case "part", (whole,):
            # Outside the part, g may be anything, even NaN.
            return [(whole, where(make("within", value=term.value), g, 0))]
        case "shift", (part,):
            return [(part, make("shift", g, value=-term.value))]
        case "detach", _:
            return []
        case "sum", (summand,):
            return [(summand, g)]
        case "rsqrt", (v,):
            # The slope alone, a cube, underflows long before its product with g does.
            return [(v, g * term * -0.5 * term * term)]
        case _, (v,):
            return [(v, g * SLOPES[term.op](v, term))]
    return []


def _uniform_groups(order: Sequence[Term]) -> dict[Term, Group]:
    """The terms that have one value in each group of channels, such as `rsqrt(sum(v, n) + 1)`."""
    found: dict[Term, Group] = {}
    for term in order:
        if term.op == "sum":
            found[term] = term.value
        elif term.op in ("number", "channels"):
            found[term] = _CONSTANT
        elif (
            term.args
            and term.op not in ("part", "shift")
            and all(arg in found for arg in term.args)
        ):
            groups = {found[arg] for arg in term.args} - {_CONSTANT}
            if len(groups) <= 1:
                found[term] = next(iter(groups), _CONSTANT)
    return found


def derive(seeds: Sequence[tuple[Term, Term]], for_tangents: bool = False) -> dict[Term, Term]:
    """From some results, each with its gradient, the gradient of every leaf that they depend on.

    The gradient of a term that is uniform in a group is summed over the group where it arrives. So
    what lies between there and the sum is also done once for each group.
    """
    order = in_order(result for result, _ in seeds)
    uniform = _uniform_groups(order)
    of_channel: dict[Term, list[Term]] = {term: [] for term in order}
    of_group: dict[Term, list[Term]] = {term: [] for term in order}
    for result, gradient in seeds:
        of_channel[result].append(gradient)
    leaves = {}
    # Each term comes after all that use it, so its gradient is complete by then.
    for term in reversed(order):
        parts = of_channel[term]
        if uniform.get(term) == _CONSTANT or not (parts or of_group[term]):
            continue
        if term in uniform:
            summed = [make("sum", total(parts), value=uniform[term])] if parts else []
            parts = summed + of_group[term]
        if not term.args:
            leaves[term] = total(parts)
        stays_in_group = term in uniform and term.op != "sum"
        for source, part in _pass_back(term, total(parts), for_tangents):
            (of_group if stays_in_group else of_channel)[source].append(part)
    return leaves

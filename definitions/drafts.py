"""A request's tokens as a tree of speculative drafts, and the window that each one leaves.

Token 0 is the root. A token names its first child and its next sibling, both later than itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import tirx

from ..tracing.blocks import Blocks, Expr, where
from .step import Step

_WINDOWS = "intermediate_conv_window"


def ancestry(f: Blocks, requests: Expr) -> Callable[[Expr, Expr, Expr], Expr]:
    """For a request, a position and a number of generations, the position of that ancestor."""
    tree, tokens, history = f.given("retrieve_next_token"), f.number("T"), f.spec.history

    def search(found: Expr, r: Expr, t: Expr, back: Expr) -> Expr:
        """Going back from t, move to each elder sibling, until a token names that as its child.
        Then the search holds -1 - that token, and stays."""
        earlier = t - 1 - back
        sibling = where(f["retrieve_next_sibling"][r, earlier] == found, earlier, found)
        moved = where(f["retrieve_next_token"][r, earlier] == found, -1 - earlier, sibling)
        return where(tirx.all(earlier >= 0, found > 0), moved, found)

    found = f.scan("search", [requests, tokens], tokens, lambda r, t: t, search)
    parent = f.compute(
        "parent",
        [requests, tokens],
        lambda r, t: where(tirx.all(tree, f["real"][r]), tirx.max(-1 - found[r, t], 0), 0),
        materialized=True,
    )
    # The state's columns come before the root, at negative positions.
    previous = f.compute(
        "previous",
        [requests, f.number("L")],
        lambda r, t: where(tirx.all(tree, t > 0), parent[r, t], t - 1),
    )
    climbed = f.scan(
        "climbed",
        [requests, f.number("L"), history + 1],
        max(history, 1),
        lambda r, t, back: t,
        lambda at, r, t, back, i: where(i < back, where(at > 0, previous[r, at], at - 1), at),
    )
    ancestor = f.compute(
        "ancestor",
        [requests, f.number("L"), history + 1],
        lambda r, t, back: where(tree, climbed[r, t, back], t - back),
    )
    return lambda r, t, back: ancestor[r, t, back]


def save(f: Blocks, step: Step) -> None:
    """Each token's parent, and the state that the request would have if it ended at that token."""
    history = f.spec.history

    def exists(r: Expr, t: Expr) -> Expr:
        return tirx.all(f["live"][r], t < f["length"][r])

    def window(r: Expr, t: Expr, d: Expr, j: Expr) -> Any:
        slot = f.optional("intermediate_state_indices", r, r)
        return (
            exists(r, t),
            (slot, t, d, j),
            step.sample(r, d, f["ancestor"][r, t, history - 1 - j]),
        )

    f.scatter(
        "retrieve_parent_token",
        [step.requests, f.number("T")],
        lambda r, t: (exists(r, t), (r, t), tirx.max(f["previous"][r, t], 0)),
    )
    f.scatter(_WINDOWS, [step.requests, f.number("window_tokens"), f.number("D"), history], window)

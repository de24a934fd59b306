"""What the templates of `update` and `serving` assume. They take one request at a time.

Nothing is built here. `f.compute`, `f.sum` and `f.scatter` each describe a block of the definition
as the templates take it to be, and raise unless it is just that. `f.traced` and `elementwise` leave
a block's arithmetic free, and check only what it reads. `f["name"]` is an argument or a block.

The templates evaluate these blocks as they stand, for request r and its new state number i:

    live[r], empty[r]           whether it is served, and whether it starts from zeros
    source[r], past[r]          the slot of its old state, and the column after that state's newest
    ring[r]                     the column at which its ring begins, or -1
    leading_zeros[r]            how many of its first outputs are forced to 0; the rest are unmasked
    writes[r], wanted[r, i]     how many states it may write, and whether it does write this one
    target[r, i], stop[r, i]    the slot that gets it, and the column after its newest sample
    count[r, i], upto[r, i]     how many samples it has, and the position after its last
    previous[r, t]              in a tree of drafts, a token's parent

Request r has `length[r]` tokens of `row[r]`, from `start[r]` on. A *position* counts from its
first token, and negative ones lie in its old state. A pool of states is (slots, D channels, C
columns). u is the convolution's input, z its output, and `result{i}` an element-wise expression
of z that outputs take. `elementwise` stops checking at the blocks `held`, which the template
supplies. `f.optional(name, default, i)` is `name[i]`, or the default without that argument.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import tirx

from ...tracing.assumptions import Assumptions
from ...tracing.blocks import Expr, clamp, select, where
from .convolution import assume_convolution, elementwise, offsets_are_counted, results


def assume_update(f: Assumptions) -> None:
    rows, _, length = f.shape("x")
    f.compute("request", [rows, length], lambda b, t: b)
    f.compute("row", [rows], lambda r: r)
    f.compute("start", [rows], lambda r: 0)
    f.compute("length", [rows], lambda r: length)
    _outputs(f, "conv_state", lambda r, position, back: position - back)
    elsewhere = f.given("final_state_out")
    _states(f, {"final_state_out": elsewhere, "conv_state": tirx.Not(elsewhere)})


def assume_serving(f: Assumptions) -> None:
    _requests_cover_the_tokens(f)
    _outputs(f, "conv_states", lambda r, position, back: f["ancestor"][r, position, back])
    _states(f, {"conv_states": True})
    _drafts(f)


def _requests_cover_the_tokens(f: Assumptions) -> None:
    """Each row is a request, unless query_start_loc divides one row into requests.

    Then two more follow the real ones: the padding after the last offset, and the padding before
    the first. `passed[t]` is how many offsets are at or before t.
    """
    rows, _, length = f.shape("x")
    name = "query_start_loc"
    ragged, passed = f.given(name), f["passed"]
    real_count = select(ragged, f.number("offsets") - 1, rows)
    per_request = [real_count + select(ragged, 2, 0)]

    def request(b: Expr, t: Expr) -> Expr:
        return where(ragged, select(passed[t] > 0, passed[t] - 1, real_count + 1), b)

    def end(r: Expr) -> Expr:
        return where(
            r == real_count, length, f.optional(name, length, select(r > real_count, 0, r + 1))
        )

    offsets_are_counted(f, name)
    f.compute("request", [rows, length], request)
    f.compute("real", per_request, lambda r: r < real_count)
    f.compute("row", per_request, lambda r: select(ragged, 0, r))
    f.compute(
        "start",
        per_request,
        lambda r: clamp(where(r > real_count, 0, f.optional(name, 0, r)), 0, length),
    )
    f.compute("length", per_request, lambda r: clamp(end(r), f["start"][r], length) - f["start"][r])


def _sample(f: Assumptions, r: Expr, d: Expr, position: Expr) -> Expr:
    token = f["u"][f["row"][r], d, f["start"][r] + position]
    return where(position >= 0, token, f["remembered"][r, d, f["past"][r] + position])


def _outputs(f: Assumptions, pool: str, earlier: Callable[..., Expr]) -> None:
    """A window starts from the request's state, and slides over its tokens. Each of the formula's
    results is written for the tokens that are served.

    `earlier(r, position, back)` is the position that lies `back` tokens before another.
    """
    rows, channels, length = f.shape("x")
    requests, columns, ring = f["target"].shape[0], f.number("C"), f["ring"]

    def position(b: Expr, t: Expr) -> Expr:
        return t - f["start"][f["request"][b, t]]

    def served(b: Expr, t: Expr) -> Expr:
        r = f["request"][b, t]
        return tirx.all(f["live"][r], position(b, t) >= 0, position(b, t) < f["length"][r])

    def seen(b: Expr, d: Expr, t: Expr, back: Expr) -> Expr:
        r = f["request"][b, t]
        return where(f["served"][b, t], _sample(f, r, d, earlier(r, position(b, t), back)), 0)

    f.compute(
        "column",
        [requests, columns],
        lambda r, j: where(ring[r] >= 0, (ring[r] + j) % tirx.max(columns, 1), j),
    )
    f.compute(
        "remembered",
        [requests, channels, columns],
        lambda r, d, j: where(f["empty"][r], 0, f.load(pool, f["source"][r], d, f["column"][r, j])),
    )
    f.compute("served", [rows, length], served)
    f.compute(
        "unmasked",
        [rows, length],
        lambda b, t: position(b, t) >= f["leading_zeros"][f["request"][b, t]],
    )
    assume_convolution(f, seen)
    for number in range(len(f.spec.formula.tails)):
        elementwise(f, f"result{number}", held=("z", "unmasked"))
    for result, element in results(f):

        def output(b: Expr, d: Expr, t: Expr) -> Any:
            wanted = tirx.any(f["served"][b, t], tirx.Not(f.flag("keep_skipped")))
            return wanted, (b, d, t), where(f["served"][b, t], element(b, d, t), 0)

        f.scatter(result.name, f.shape(result.name), output)


def _states(f: Assumptions, pools: dict[str, Expr]) -> None:
    """A new state is a range of the request's samples, copied to a range of columns.

    `pools` gives each argument that may receive it, and the condition on which it does.
    """
    shape = [*f["target"].shape, f.number("D"), f.number("C")]
    count = f["count"]

    def written(r: Expr, i: Expr, j: Expr) -> Expr:
        planned = tirx.all(f["live"][r], i < f["writes"][r])
        return where(planned, tirx.all(f["wanted"][r, i], j < count[r, i]), False)

    def state(r: Expr, i: Expr, d: Expr, j: Expr) -> Expr:
        return where(written(r, i, j), _sample(f, r, d, f["upto"][r, i] - count[r, i] + j), 0)

    f.compute("new_state", shape, state)
    for pool, condition in pools.items():

        def store(r: Expr, i: Expr, d: Expr, j: Expr) -> Any:
            ring_advance = select(f["ring"][r] >= 0, f["length"][r], 0)
            at = (
                f["target"][r, i],
                d,
                f["column"][r, f["stop"][r, i] - count[r, i] + j + ring_advance],
            )
            return tirx.all(condition, written(r, i, j)), at, f["new_state"][r, i, d, j]

        f.scatter(pool, shape, store)


def _drafts(f: Assumptions) -> None:
    """Without a tree, a token's ancestors are the tokens before it.

    L, T and window_tokens are the token axes of x, of the tree's tables and of the windows.
    """
    requests, history, tree = f["target"].shape[0], f.spec.history, f.given("retrieve_next_token")

    def exists(r: Expr, t: Expr) -> Expr:
        return tirx.all(f["live"][r], t < f["length"][r])

    slots = "intermediate_state_indices"

    # The state that the request would have if it ended at token t, oldest column first.
    def window(r: Expr, t: Expr, d: Expr, j: Expr) -> Any:
        slot = where(f.given(slots), f[slots][r], r)
        return exists(r, t), (slot, t, d, j), _sample(f, r, d, f["ancestor"][r, t, history - 1 - j])

    # A token's newest sample is its own: no generations back is the token itself.
    f.scan(
        "climbed",
        [requests, f.number("L"), history + 1],
        max(history, 1),
        lambda r, t, back: t,
        lambda at, r, t, back, i: where(i < back, where(at > 0, f["previous"][r, at], at - 1), at),
    )
    f.compute(
        "ancestor",
        [requests, f.number("L"), history + 1],
        lambda r, t, back: where(tree, f["climbed"][r, t, back], t - back),
    )
    f.scatter(
        "retrieve_parent_token",
        [requests, f.number("T")],
        lambda r, t: (exists(r, t), (r, t), tirx.max(f["previous"][r, t], 0)),
    )
    windows = [requests, f.number("window_tokens"), f.number("D"), history]
    f.scatter("intermediate_conv_window", windows, window)

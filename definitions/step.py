"""One step of requests that keep their histories in a pool: what update and serving share.

Each of those defines these blocks first. For request r:

    row, start, length   its tokens;  request[b, t] is the request of a token
    live                 whether it runs at all
    source, past         position -1 is column past - 1 of the slot source
    empty                the history is zeros, whatever the source holds
    leading_zeros        how many first outputs are zeroed, before the residual
    ring                 the oldest column of a ring, or -1 where the columns shift
    writes               how many states it writes

Its write i, if wanted, fills the `count` columns before column `stop` of the slot `target` with the
samples before position `upto`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from ..tracing.blocks import Blocks, Expr, select, where
from .convolution import convolve, finish, outputs, signal
from .elementwise import Elementwise, Primitives


class Step:
    def __init__(self, f: Blocks, pool: str) -> None:
        self.f = f
        self.requests, self.writes = f["target"].shape
        self.columns = f.number("C")
        self.formula = Primitives(f)
        self.terms = Elementwise(f, self.formula.all)
        signal(f, self.terms, self.formula)
        # A host refuses a bad request with an error. A GPU overrides this, and gives it NaN.
        f.compute("refused", [self.requests], lambda r: False)
        shape = [self.requests, self.columns]
        size = tirx.max(self.columns, 1)
        # Where a column lies, counted from the oldest.
        self.column = f.compute(
            "column", shape, lambda r, j: where(f["ring"][r] >= 0, (f["ring"][r] + j) % size, j)
        )
        self.remembered = f.compute(
            "remembered",
            [self.requests, f.number("D"), self.columns],
            lambda r, d, j: where(
                tirx.any(f["empty"][r], tirx.Not(f["live"][r])),
                0,
                f.load(pool, f["source"][r], d, self.column[r, j]),
            ),
            materialized=True,
        )

    def sample(self, r: Expr, d: Expr, position: Expr) -> Expr:
        """u at a position that counts from the request's first token."""
        f = self.f
        token = f["u"][f["row"][r], d, f["start"][r] + position]
        return where(position >= 0, token, self.remembered[r, d, f["past"][r] + position])

    def local(self, b: Expr, t: Expr) -> tuple[Expr, Expr]:
        """A token's request, and its position there."""
        r = self.f["request"][b, t]
        return r, t - self.f["start"][r]

    def convolve(self, earlier: Callable[[Expr, Expr, Expr], Expr]) -> None:
        """`earlier(r, position, back)` is the position that lies `back` tokens before another."""
        f, (rows, _, length) = self.f, self.f.shape("x")

        def served(b: Expr, t: Expr) -> Expr:
            r, position = self.local(b, t)
            return tirx.all(f["live"][r], position >= 0, position < f["length"][r])

        def unmasked(b: Expr, t: Expr) -> Expr:
            r, position = self.local(b, t)
            return position >= f["leading_zeros"][r]

        def seen(b: Expr, d: Expr, t: Expr, back: Expr) -> Expr:
            r, position = self.local(b, t)
            return where(f["served"][b, t], self.sample(r, d, earlier(r, position, back)), 0)

        f.compute("served", [rows, length], served)
        f.compute("unmasked", [rows, length], unmasked)
        convolve(f, seen, materialized=True)
        finish(f, self.terms, self.formula, lambda y, b, t: select(f["unmasked"][b, t], y, 0))

    def write(self, *pools: tuple[str, Expr]) -> None:
        """The new states, to each pool whose condition holds, and then the outputs. They may
        overwrite the old states and x, so `remembered` and z are materialized beforehand."""
        f = self.f
        shape = [self.requests, self.writes, f.number("D"), self.columns]

        def written(r: Expr, i: Expr, j: Expr) -> Expr:
            planned = tirx.all(f["live"][r], i < f["writes"][r])
            return where(planned, tirx.all(f["wanted"][r, i], j < f["count"][r, i]), False)

        def state(r: Expr, i: Expr, d: Expr, j: Expr) -> Expr:
            position = f["upto"][r, i] - f["count"][r, i] + j
            return where(written(r, i, j), self.sample(r, d, position), 0)

        def into(pool: str, condition: Expr) -> None:
            def place(r: Expr, i: Expr, d: Expr, j: Expr) -> Any:
                turn = select(f["ring"][r] >= 0, f["length"][r], 0)
                column = self.column[r, f["stop"][r, i] - f["count"][r, i] + j + turn]
                at = f["target"][r, i], d, column
                return tirx.all(condition, written(r, i, j)), at, new_state[r, i, d, j]

            f.scatter(pool, shape, place)

        new_state = f.compute("new_state", shape, state)
        for pool in pools:
            into(*pool)
        for name, result in outputs(f).items():

            def output(b: Expr, d: Expr, t: Expr) -> Any:
                served, refused = f["served"][b, t], f["refused"][f["request"][b, t]]
                wanted = tirx.any(served, refused, tirx.Not(f.flag("keep_skipped")))
                skipped = select(refused, f.real(math.nan), 0)
                return wanted, (b, d, t), where(served, result(b, d, t), skipped)

            f.scatter(name, f.shape(name), output)

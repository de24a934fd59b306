"""Which tokens form a sequence, and what each sequence sees before its first token.

Sequence n is the tokens from start[n] to end[n] of its row, and has row n of the states. Within
it, a token sees only those with its own label. A negative label marks padding.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx

from ..tracing.blocks import Blocks, Expr, clamp, select, where


def offsets_passed(f: Blocks, name: str) -> Any:
    """For each position, how many of the offsets in the argument `name` are at or before it."""
    return f.sum(
        "passed",
        [f.number("L")],
        [f.number("offsets")],
        lambda t, i: select(f[name][i] <= t, 1, 0),
    )


class Sequences:
    def __init__(self, f: Blocks) -> None:
        self.f, self.history = f, f.spec.history
        rows, _, length = f.shape("x")
        packed, passed = f.given("cu_seqlens"), offsets_passed(f, "cu_seqlens")
        self.count = count = select(packed, f.number("offsets") - 1, rows)
        self.labelled = tirx.all(f.given("seq_idx"), length > 0)

        def stop(n: Expr) -> Expr:
            return f.optional("cu_seqlens", f.optional("lengths", length, n), n + 1)

        def label(b: Expr, t: Expr) -> Expr:
            n = self.sequence[b, t]
            inside = where(tirx.all(n >= 0, n < count), tirx.all(start[n] <= t, t < end[n]), False)
            return where(inside, self.id_at(b, t), -1)

        # The clamps matter only on a GPU, where nothing has checked the offsets.
        self.row = f.compute("row", [count], lambda n: select(packed, 0, n))
        self.start = start = f.compute(
            "start", [count], lambda n: clamp(f.optional("cu_seqlens", 0, n), 0, length)
        )
        self.end = end = f.compute("end", [count], lambda n: clamp(stop(n), start[n], length))
        self.sequence = f.compute(
            "sequence", [rows, length], lambda b, t: where(packed, passed[t] - 1, b)
        )
        self.label = f.compute("label", [rows, length], label)
        # The labels that the initial and the final state belong to.
        self.first = f.compute("first_label", [count], lambda n: self.id_at(n, 0))
        self.last = f.compute("last_label", [count], lambda n: self.id_at(n, length - 1))

    def id_at(self, b: Expr, position: Expr) -> Expr:
        """The initial state goes with the first token."""
        return where(self.labelled, self.f["seq_idx"][b, clamp(position, 0, self.f.number("L"))], 0)

    def sample(self, n: Expr, label: Expr, d: Expr, position: Expr) -> Expr:
        """What a token of sequence n with this label sees at another position."""
        f, row, start = self.f, self.row[n], self.start[n]
        initial = f.load("initial_states", n, d, position - start + self.history)
        value = where(
            position >= start,
            f["u"][row, d, position],
            where(f.given("initial_states"), initial, 0),
        )
        value = where(self.id_at(row, position) == label, value, 0)
        if f.spec.lookahead:
            value = where(position < self.end[n], value, 0)
        return where(label >= 0, value, 0)

    def seen(self, b: Expr, d: Expr, t: Expr, back: Expr) -> Expr:
        return self.sample(self.sequence[b, t], self.label[b, t], d, t - back)

"""Ragged batches over a state pool, with speculative rollback and prefix snapshots.

A left-aligned state (vLLM, SGLang) starts at column 0. A right-aligned one (torch_npu) ends at
column C. `step.py` says what each block means.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from ..tracing.blocks import Blocks, Expr, clamp, select, where
from . import drafts
from .sequences import offsets_passed
from .step import Step


def serving(f: Blocks) -> None:
    _tokens(f)
    _states(f)
    step = Step(f, "conv_states")
    step.convolve(drafts.ancestry(f, step.requests))
    drafts.save(f, step)
    step.write(("conv_states", True))


def _tokens(f: Blocks) -> None:
    """The padding after the last offset, and before the first, are two more requests."""
    (rows, _, length), name = f.shape("x"), "query_start_loc"
    ragged, passed = f.given(name), offsets_passed(f, name)
    real = select(ragged, f.number("offsets") - 1, rows)
    each = [real + select(ragged, 2, 0)]

    def end(r: Expr) -> Expr:
        return where(r == real, length, f.optional(name, length, select(r > real, 0, r + 1)))

    f.compute(
        "request",
        [rows, length],
        lambda b, t: where(ragged, select(passed[t] > 0, passed[t] - 1, real + 1), b),
    )
    f.compute("real", each, lambda r: r < real)
    f.compute("row", each, lambda r: select(ragged, 0, r))
    start = f.compute(
        "start", each, lambda r: clamp(where(r > real, 0, f.optional(name, 0, r)), 0, length)
    )
    f.compute("length", each, lambda r: clamp(end(r), start[r], length) - start[r])


def _states(f: Blocks) -> None:
    history, columns, size = f.spec.history, f.number("C"), f.number("block_size")
    each, length, right = f["length"].shape, f["length"], f.flag("right_aligned")
    blocks = tirx.max(f.number("blocks"), 1)
    tabled, rolls_back = f.given("block_idx_last_scheduled_token"), f.given("num_accepted_tokens")

    def entry(block: str, name: str, default: Callable[[Expr], Expr], used: Expr = True) -> Expr:
        there = tirx.all(used, f.given(name))
        return f.compute(
            block, each, lambda r: where(tirx.all(there, f["real"][r]), f[name][r], default(r))
        )

    def slot(r: Expr, block: Expr) -> Expr:
        return f.optional("cache_indices", r, r, clamp(block, 0, blocks - 1))

    def is_padding(slot: Expr) -> Expr:
        null = tirx.all(tirx.Not(right), tirx.any(slot < 0, slot == f.number("null_block_id")))
        return tirx.all(f.given("cache_indices"), tirx.any(slot == f.number("pad_slot_id"), null))

    # Columns of the table of slots.
    initial = entry("initial_block", "initial_state_idx", lambda r: 0, tabled)
    last = entry("last_block", "block_idx_last_scheduled_token", lambda r: 0)
    first = entry("first_block", "block_idx_first_scheduled_token", lambda r: last[r], tabled)
    computed = entry("computed", "num_computed_tokens", lambda r: 1)
    accepted = entry("accepted", "num_accepted_tokens", lambda r: 1)
    resumes = entry("resumes", "has_initial_state", lambda r: tirx.Not(f.flag("start_empty")))

    def live(r: Expr) -> Expr:
        busy = tirx.any(length[r] > 0, tirx.all(right, last[r] >= 0))
        return tirx.all(f["real"][r], busy, tirx.Not(is_padding(source[r])))

    def past_columns(r: Expr) -> Expr:
        resumed = select(rolls_back, history + accepted[r] - 1, select(right, columns, history))
        return select(empty[r], history, resumed)

    def new_columns(r: Expr) -> Expr:
        left = select(rolls_back, history - 1 + length[r], history)
        return select(right, tirx.min(columns, past[r] + length[r]), left)

    source = f.compute("source", each, lambda r: where(f["real"][r], slot(r, initial[r]), -1))
    f.compute("live", each, live)
    empty = f.compute(
        "empty", each, lambda r: tirx.any(tirx.Not(resumes[r]), tirx.all(right, computed[r] == 0))
    )
    past = f.compute("past", each, past_columns)
    f.compute(
        "leading_zeros",
        each,
        lambda r: select(f.flag("zero_first"), tirx.max(history - computed[r], 0), 0),
    )
    f.compute("ring", each, lambda r: -1)

    def snapshot_end(r: Expr, i: Expr) -> Expr:
        done = (computed[r] + length[r] - 1) // tirx.max(size, 1) * size
        return done - computed[r] - size * (i - 1)

    # Write 0 is the new state. Write i is the snapshot i blocks before it.
    write = [*each, blocks]
    f.compute("writes", each, lambda r: tirx.max(last[r] - first[r], 0) + 1)
    target = f.compute("target", write, lambda r, i: slot(r, last[r] - i))
    f.compute("wanted", write, lambda r, i: tirx.any(right, tirx.Not(is_padding(target[r, i]))))
    count = f.compute("count", write, lambda r, i: select(i > 0, history, new_columns(r)))
    f.compute("stop", write, lambda r, i: select(right, columns, count[r, i]))
    f.compute("upto", write, lambda r, i: where(i > 0, snapshot_end(r, i), length[r]))

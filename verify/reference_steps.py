"""The reference's state pools. Each function writes the new states into `pool`, and yields for
each live request its number, the index of its tokens, its history, and how many first outputs are
zeroed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.spec import Spec
from .accuracy import Array

Requests = Iterator[tuple[int, Any, Array, int]]
DRAFT_OUTPUTS = ("retrieve_parent_token", "intermediate_conv_window")


def _tail(array: Array, count: int) -> Array:
    return array[:, array.shape[1] - count :]


def update_requests(spec: Spec, a: Mapping[str, Any], x: Array, pool: Array) -> Requests:
    columns = pool.shape[2]
    for row, slot in enumerate(a.get("conv_state_indices", range(len(x)))):
        if slot < 0:
            continue
        seen = int(a["cache_seqlens"][row]) if "cache_seqlens" in a else None
        past = np.roll(a["conv_state"][slot], -(seen or 0), axis=1)
        newest = _tail(np.concatenate([past, x[row]], axis=1), columns)
        pool[slot] = newest if seen is None else np.roll(newest, seen + x.shape[2], axis=1)
        yield row, np.s_[row, :, :], _tail(past, spec.history), 0


def serving_requests(spec: Spec, a: Mapping[str, Any], x: Array, pool: Array) -> Requests:
    history, columns = spec.history, pool.shape[2]
    offsets, right = a.get("query_start_loc"), a.get("right_aligned")

    def padding(slot: int) -> bool:
        null = not right and (slot < 0 or slot == a.get("null_block_id", 0))
        return "cache_indices" in a and (slot == a.get("pad_slot_id", 0) or null)

    def own(name: str, r: int, default: int | None = None) -> Any:
        return int(a[name][r]) if name in a else default

    for r in range(len(x) if offsets is None else len(offsets) - 1):
        where = np.s_[r, :, :] if offsets is None else np.s_[0, :, offsets[r] : offsets[r + 1]]
        tokens = x[where]
        table = np.atleast_1d(a["cache_indices"][r] if "cache_indices" in a else r)
        length, last = tokens.shape[1], own("block_idx_last_scheduled_token", r)
        source = table[0 if last is None else a["initial_state_idx"][r]]
        if padding(source) or (length == 0 and (not right or (last or 0) < 0)):
            continue
        computed, accepted = own("num_computed_tokens", r), own("num_accepted_tokens", r)
        if not own("has_initial_state", r, not a.get("start_empty")) or (right and computed == 0):
            past = np.zeros((len(tokens), history))
        elif accepted is not None:
            past = pool[source][:, : history + accepted - 1].copy()
        else:
            past = pool[source][:, : columns if right else history].copy()
        u = np.concatenate([past, tokens], axis=1)
        kept = history if accepted is None else history - 1 + length
        writes = [(table[last or 0], _tail(u, min(columns, u.shape[1]) if right else kept))]
        if last is not None:
            for block in range(own("block_idx_first_scheduled_token", r, last), last):
                size, done = a["block_size"], computed or 0
                boundary = size * ((done + length - 1) // size) - done - (last - 1 - block) * size
                writes.append((table[block], _tail(u[:, : past.shape[1] + boundary], history)))
        for slot, values in writes:
            if not padding(slot):
                start = columns - values.shape[1] if right else 0
                pool[slot][:, start : start + values.shape[1]] = values
        muted = max(history - (computed or 0), 0) if a.get("zero_first") else 0
        yield r, where, _tail(past, history), muted


def draft_paths(
    spec: Spec, a: Mapping[str, Any], r: int, u: Array, saved: Mapping[str, Array]
) -> Array:
    """The columns of u that each token of request r convolves. It also fills in `saved`."""
    history, length = spec.history, u.shape[1] - spec.history
    parents = [max(t - 1, 0) for t in range(length)]
    if "retrieve_next_token" in a:
        parents = [0] * length
        for t in range(length):
            if (sibling := a["retrieve_next_sibling"][r, t]) >= 0:
                parents[sibling] = parents[t]
            if (child := a["retrieve_next_token"][r, t]) >= 0:
                parents[child] = t
    paths: list[list[int]] = []
    for t, parent in enumerate(parents):
        paths.append([*(paths[parent][1:] if t else range(history)), history + t])
        if "retrieve_parent_token" in saved:
            saved["retrieve_parent_token"][r, t] = parent
        if "intermediate_conv_window" in saved:
            slot = a["intermediate_state_indices"][r] if "intermediate_state_indices" in a else r
            saved["intermediate_conv_window"][slot, t] = u[:, paths[t][1:]]
    return np.array(paths, np.int64).reshape(length, spec.width)

"""A user's own call against the same thing in PyTorch. This runs in a child process."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..core.backends import Backend
from .tensors import listed
from .timing import Call, best_forms, clocks


class Race(NamedTuple):
    """`calls` has `convsmith`, and `torch` or its forms. Each gives tensors, which must agree."""

    name: str
    calls: dict[str, Call]
    formula: str | None = None
    # False where the other contender is only a yardstick, and computes something else.
    is_checked: bool = True


def _is_right(race: Race) -> bool:
    """The first of the other forms is the yardstick. Rounding errors are far below this."""
    ours, theirs = (listed(call()) for call in [*race.calls.values()][:2])
    pairs = ((a.float(), b.float()) for a, b in zip(ours, theirs, strict=True))
    return all(bool((a - b).norm() <= 0.03 * b.norm() + 1e-3) for a, b in pairs)


def timed(race: Race, threads: int, backend: Backend) -> dict[str, Any]:
    """One of a report's cases."""
    torch.set_num_threads(threads)
    is_right = not race.is_checked or _is_right(race)
    sample, seconds = [*clocks(backend).values()][-1]
    return {
        "name": race.name,
        "fuse": race.formula,
        "threads": threads,
        **best_forms(race.calls if is_right else {}, sample, seconds),
        "wrong": [] if is_right else ["convsmith"],
        "ok": is_right,
    }

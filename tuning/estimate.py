"""Ranking GPU candidates with no GPU: checked in the emulator, and timed by the cost model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ..core.backends import CUDA
from ..core.errors import InvalidValueError
from ..core.spec import Spec
from ..core.targets import Target, require_cpu
from ..records import lookup
from ..records.format import ESTIMATE, Trial
from . import cost, measure
from .candidates import Compilers
from .gpu_model import gpu_for
from .measure import Candidate
from .runners import Job, Runner
from .workloads import size_classes

# A shortlist is chosen from so many times as many candidates.
_SURPLUS = 2


class Estimator(Runner):
    """Its child process calls `rejection` and `times` here, in place of those that measure."""

    module = "tuning.estimate"
    # The model cannot tell closer candidates apart.
    margin = 1.03

    def __init__(self, target: Target) -> None:
        if target.backend != CUDA:
            raise InvalidValueError(
                f"--estimate is for a GPU, and target is {target.name}; expected one such as h100."
            )
        require_cpu(target)
        super().__init__()

    def describe(self, target: Target) -> dict[str, Any]:
        return {"device": ESTIMATE + gpu_for(target.sm).name}


rejection = functools.partial(measure.rejection, emulated=True)


@functools.cache
def _microseconds(spec: Spec, target: Target, library: Path, log: Path) -> list[float]:
    classes = size_classes(spec, CUDA)
    cases = tuple(case for size in classes for case in size.cases)
    found = dict(zip(cases, cost.count(spec, target, library, log, cases), strict=True))
    return [geometric_mean(found[case].estimated_us for case in size.cases) for size in classes]


def times(
    spec: Spec, target: Target, candidates: Sequence[Candidate], rounds: int
) -> list[list[float]]:
    return [_microseconds(spec, target, c.library, c.log) for c in candidates]


def shortlist(spec: Spec, compilers: Compilers, count: int) -> list[Candidate]:
    """Up to `count` candidates that are worth a measurement, the most promising first.

    The default and the schedules in use lead. For a GPU, the estimate chooses the rest.
    """
    from .search import Search

    target = compilers.target
    search = Search(spec, target, compilers.count)
    for schedule in lookup.schedules_for(spec, target, lookup.sources()):
        search.suggest(schedule.knobs)
    chosen = compilers.many(spec, [search.default, *search.propose(search.waiting)])
    if target.backend != CUDA or len(chosen) >= count:
        return (chosen + compilers.many(spec, search.propose(max(count - len(chosen), 0))))[:count]
    rated: list[tuple[Candidate, list[float]]] = []
    with closing(Estimator(target)) as estimator:
        batch = list(chosen)
        while batch:
            outcomes = estimator.run([Job(spec, target, (c,), 1, check=False) for c in batch])
            new = [(c, o[0]) for c, o in zip(batch, outcomes, strict=True) if isinstance(o, list)]
            search.learn([Trial(spec, target.name, "", "", c.knobs, us) for c, us in new])
            rated += new
            room = min(compilers.count, _SURPLUS * count - len(rated))
            batch = compilers.many(spec, search.propose(room))
    # The size classes take turns to name their next best.
    rankings = (
        [c for c, _ in sorted(rated, key=lambda pair: pair[1][i])]
        for i in range(len(size_classes(spec, CUDA)))
    )
    ranked = itertools.chain(chosen, *zip(*rankings, strict=True))
    return list({candidate.library: candidate for candidate in ranked}.values())[:count]

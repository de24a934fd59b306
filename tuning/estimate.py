"""Ranking GPU candidates with no GPU: checked in the emulator, and timed by the cost model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ..core.backends import CUDA
from ..core.errors import InvalidValueError
from ..core.spec import Spec
from ..core.targets import Target, require_cpu
from ..emulator.cost import cost_of
from ..emulator.gpu_model import gpu_for
from ..records import lookup
from ..records.format import ESTIMATE, Trial
from .candidates import Compilers
from .counting import profiles
from .measure import Candidate, Timing
from .runners import Failure, Job, Runner
from .workloads import size_classes

# A shortlist is chosen from so many more candidates. Compiling one costs more than measuring it.
_SURPLUS = 2


class Estimator(Runner):
    # The model cannot tell closer candidates apart.
    margin = 0.03
    emulated = True

    def __init__(self, target: Target) -> None:
        if target.backend != CUDA:
            raise InvalidValueError(
                f"--estimate is for a GPU, and target is {target.name}; expected one such as h100."
            )
        require_cpu(target)
        super().__init__()
        self._known: dict[object, list[Timing]] = {}

    def describe(self, target: Target) -> dict[str, Any]:
        return {"device": ESTIMATE + gpu_for(target.sm).name}

    def _times(self, job: Job) -> list[list[Timing]]:
        for candidate in job.candidates:
            if candidate.library not in self._known:
                self._known[candidate.library] = self._estimate(job, candidate)
        return [self._known[candidate.library] for candidate in job.candidates]

    def _estimate(self, job: Job, candidate: Candidate) -> list[Timing]:
        assert candidate.log
        log, gpu = candidate.log.read_text(), gpu_for(job.target.sm)
        classes = size_classes(job.spec, CUDA, job.model)
        cases = tuple(case for size in classes for case in size.cases)
        calls = self._child.call(profiles, job.spec, candidate.library, cases)
        found = {case: cost_of(call, log, gpu) for case, call in zip(cases, calls, strict=True)}
        return [Timing([found[case].estimated_us for case in size.cases]) for size in classes]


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

        def evaluate(points: Sequence[dict[str, int]]) -> list[Trial]:
            trials = []
            for candidate in compilers.many(spec, points):
                (outcome,) = estimator.run([Job(spec, target, (candidate,), 1, check=False)])
                if not isinstance(outcome, Failure):
                    us = [timing.us for timing in outcome[0]]
                    rated.append((candidate, us))
                    trials.append(Trial(spec, target.name, "", "", candidate.knobs, us))
            return trials

        search.learn(evaluate([candidate.knobs for candidate in chosen]))
        search.run(evaluate, lambda: min(compilers.count, count + _SURPLUS - len(rated)))
    # The size classes take turns to name their next best.
    rankings = (
        [c for c, _ in sorted(rated, key=lambda pair: pair[1][i])]
        for i in range(len(size_classes(spec, CUDA)))
    )
    ranked = itertools.chain(chosen, *zip(*rankings, strict=True))
    return list({candidate.library: candidate for candidate in ranked}.values())[:count]

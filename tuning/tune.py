"""`convsmith tune`: propose, compile, check, time, and keep what was learnt after every batch."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from ..artifacts.builder import check_supported, tool_versions
from ..core.spec import Spec
from ..core.targets import Target
from ..records import lookup
from ..records.format import Records, Trial, add_records, read_records
from .candidates import Compilers
from .runners import Contest, Runner
from .search import Search
from .summary import Summary

DEFAULT_TRIALS = 24


def tune(
    specs: Sequence[Spec],
    target: Target,
    path: Path,
    runner: Runner,
    trials: int | None = None,
    budget: float | None = None,
    tried: Callable[[Trial], None] = lambda trial: None,
) -> list[Summary]:
    """`trials` counts new candidates for each kernel; `budget` is seconds for all together."""
    for spec in specs:
        check_supported(spec, target)
    deadline = time.monotonic() + (budget or math.inf)
    limit = trials or (math.inf if budget else DEFAULT_TRIALS)
    add_records(path)
    measured_on = runner.describe(target) | tool_versions()
    distinct, summaries = list(dict.fromkeys(spec.tuned_as for spec in specs)), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Compilers(target, Path(folder))) as compilers,
    ):
        for done, spec in enumerate(distinct):
            stop = time.monotonic() + (deadline - time.monotonic()) / (len(distinct) - done)
            contest = Contest(spec, target, runner, compilers.one(spec, {}), measured_on)
            summaries[spec] = _search(contest, compilers, path, limit, stop, tried)
    return [summaries[spec.tuned_as].named(spec) for spec in specs]


def _search(
    contest: Contest,
    compilers: Compilers,
    path: Path,
    limit: float,
    stop: float,
    tried: Callable[[Trial], None],
) -> Summary:
    spec, target, kept = contest.spec, contest.target, read_records(path)
    batch = max(compilers.count, contest.runner.capacity)
    earlier = [trial for trial in kept.trials if trial.series == contest.trials[0].series]
    contest.resume(earlier)
    search = Search(spec, target, batch, seed=len(earlier))
    search.learn(contest.trials)
    for knobs in _hints(spec, target, kept):
        search.suggest(knobs)
    add_records(path, trials=contest.trials)
    resumed = len(contest.trials) if earlier else 0
    try:
        while (count := len(contest.trials) - resumed) < limit and (
            count < 2 or time.monotonic() < stop
        ):
            if not (points := search.propose(int(min(batch, limit - count)))):
                break
            new = contest.try_out(compilers.many(spec, points))
            add_records(path, trials=new)
            search.learn(new)
            for trial in new:
                tried(trial)
        records = contest.records(lambda knobs: compilers.one(spec, knobs))
    except BaseException:
        add_records(path, contest.records(None))
        raise
    add_records(path, records)
    return Summary(spec, tuple(contest.trials), tuple(records), resumed)


def _hints(spec: Spec, target: Target, kept: Records) -> list[dict[str, int]]:
    """The schedules in use now, then the latest winners for kernels of the same kind."""
    current = lookup.schedules_for(spec, target, [kept.records, *lookup.sources()])
    kin = [
        r
        for r in kept.records
        if (r.spec.op, r.spec.layout, r.target) == (spec.op, spec.layout, target.name)
    ]
    return [item.knobs for item in current] + [record.knobs for record in kin[-3:]]

"""`convsmith tune`: propose, compile, check, time, and keep what was learnt after every batch."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ..artifacts.builder import check_supported, tool_versions
from ..core.presets import Model
from ..core.spec import Spec
from ..core.targets import Target
from ..records import lookup
from ..records.format import Trial, add_records, read_records
from .candidates import Compilers
from .contest import Contest, trusted_records
from .runners import Runner
from .search import Search
from .summary import Summary

DEFAULT_TRIALS = 24
# About the least that compiling, checking and timing a kernel's present schedules takes.
_LEAST_SECONDS = 10


@dataclass(frozen=True)
class Limits:
    """`trials` counts new candidates for each kernel. `deadline` is for all kernels together, on
    the monotonic clock."""

    trials: float
    deadline: float


def tune(
    specs: Sequence[Spec],
    target: Target,
    model: Model | None,
    path: Path,
    runner: Runner,
    limits: Limits,
    tried: Callable[[Trial], None],
    warn: Callable[[str], None],
) -> list[Summary]:
    """Search, and keep the results in the record file `path`."""
    for spec in specs:
        check_supported(spec, target)
    distinct = list(dict.fromkeys(spec.tuned_as for spec in specs))
    warned = False

    def check_budget(seconds_each: float, kernels: int) -> None:
        nonlocal warned
        if not warned and time.monotonic() + seconds_each * kernels > limits.deadline:
            warned = True
            warn(
                f"The budget cannot be kept: timing the schedules in use takes about "
                f"{seconds_each:.0f} s for each of {len(distinct)} kernel(s). Give more time, or "
                "select fewer kernels."
            )

    check_budget(_LEAST_SECONDS, len(distinct))
    add_records(path)
    measured_on = runner.describe(target) | tool_versions()
    summaries = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Compilers(target, Path(folder))) as compilers,
    ):
        for done, spec in enumerate(distinct):
            began, left = time.monotonic(), len(distinct) - done
            stop = began + (limits.deadline - began) / left
            sources = [read_records(path).records, *lookup.sources()]
            in_use = lookup.schedules_for(spec, target, sources)
            compilers.many(spec, [{}, *(schedule.knobs for schedule in in_use)])
            compile_ = functools.partial(compilers.one, spec)
            contest = Contest(spec, target, runner, compile_, in_use, measured_on, model)
            check_budget(time.monotonic() - began, left - 1)
            summaries[spec] = _search(contest, compilers, path, Limits(limits.trials, stop), tried)
            if any(verdict.busy for verdict in summaries[spec].verdicts):
                warn(f"Other programs kept the cores busy, so {spec.name} keeps its schedules.")
    return [replace(summaries[spec.tuned_as], spec=spec) for spec in specs]


def _search(
    contest: Contest,
    compilers: Compilers,
    path: Path,
    limits: Limits,
    tried: Callable[[Trial], None],
) -> Summary:
    spec, target = contest.spec, contest.target
    kept = read_records(path)
    resumed = contest.resume(kept.trials)
    add_records(path, trials=contest.trials)
    batch = max(compilers.count, contest.runner.capacity)
    search = Search(spec, target, batch, seed=resumed)
    search.learn(contest.trials)
    # The latest winners for kernels of the same kind are likely to do well.
    kind = spec.op, spec.layout, target.name
    for record in [r for r in kept.records if (r.spec.op, r.spec.layout, r.target) == kind][-3:]:
        search.suggest(record.knobs)
    trial_seconds = 0.0

    def room() -> int:
        seconds_left = limits.deadline - time.monotonic() - contest.final_seconds
        in_time = seconds_left / trial_seconds if trial_seconds else float(seconds_left > 0)
        return int(min(batch, limits.trials - (len(contest.trials) - resumed), in_time))

    def evaluate(points: list[dict[str, int]]) -> list[Trial]:
        nonlocal trial_seconds
        began = time.monotonic()
        trials = contest.try_out(compilers.many(spec, points))
        add_records(path, trials=trials)
        for trial in trials:
            tried(trial)
        trial_seconds = (time.monotonic() - began) / len(points)
        return trials

    try:
        search.run(evaluate, room)
        verdicts = contest.final()
    except BaseException:
        add_records(path, trusted_records(contest.by_trials()))
        raise
    add_records(path, trusted_records(verdicts))
    return Summary(spec, tuple(contest.trials), tuple(verdicts), resumed)

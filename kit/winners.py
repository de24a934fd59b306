"""A kit's tuning stage, and artifacts of the candidates that won it."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from ..artifacts.assemble import assemble
from ..artifacts.manifest import Artifact, Entry, digest, stem
from ..core.errors import Error
from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Schedule, add_records, read_records
from ..tuning.contest import Contest, trusted_records
from ..tuning.measure import Candidate, rejection
from ..tuning.runners import Job, Runner
from ..tuning.summary import Summary
from . import contents
from .stages import Result, Run, failure

# So many kernels hold their timing inputs at once, which is over a GB for some.
_MAX_READY = 8
# A candidate whose check takes longer has hung.
_CHECK_SECONDS = 120
# Where the report keeps the candidates' checks. A rejected candidate does not fail the tuning.
_VERDICTS = "candidates"


def check_candidate(spec: Spec, target: Target, candidate: Candidate, default: Candidate) -> Result:
    reason = rejection(spec, target, candidate, default)
    return {"ok": reason is None} | ({"error": reason} if reason else {})


def _step(spec: Spec, candidate: Candidate) -> str:
    return f"{spec.name} {candidate.library.stem[:12]}"


class _Checked(Runner):
    """It checks only the candidates that have no verdict yet."""

    def __init__(self, verdicts: dict[str, Result]) -> None:
        super().__init__()
        self._verdicts = verdicts

    def _rejection(self, job: Job) -> str | None:
        verdict = self._verdicts.get(_step(job.spec, job.candidates[-1]))
        return verdict.get("error") if verdict else super()._rejection(job)


def tune(run: Run) -> None:
    """All cores check the candidates and make the inputs. Then one kernel at a time is timed."""
    target, settled = run.exported.target, run.settled()
    waiting = {
        spec: [contents.unpack(run.kit, item, run.work) for item in items]
        for spec, items in contents.read_index(run.kit).items()
        if stem(spec) not in settled
    }
    # Every kernel's first candidates come first, in case that time runs out.
    ranked = [(i, spec, c) for spec, found in waiting.items() for i, c in enumerate(found)]
    checks = {
        _step(spec, candidate): partial(check_candidate, spec, target, candidate, waiting[spec][0])
        for _, spec, candidate in sorted(ranked, key=lambda item: item[0])
    }
    verdicts = replace(run, stage=_VERDICTS)
    verdicts.side_by_side(
        checks, until=(time.monotonic() + run.deadline) / 2, timeout=_CHECK_SECONDS
    )
    specs, group = list(waiting), min(len(os.sched_getaffinity(0)), _MAX_READY)
    for first in range(0, len(specs), group):
        runners = {spec: _Checked(verdicts.steps()) for spec in specs[first : first + group]}
        # A first job makes the inputs. If it fails, so will the contest, which reports that.
        with ThreadPoolExecutor(group) as pool:
            for spec, runner in runners.items():
                pool.submit(runner.run, [Job(spec, target, (waiting[spec][0],), 1, check=False)])
        for number, (spec, runner) in enumerate(runners.items(), first):
            now = time.monotonic()
            stop = now + (run.deadline - now) / (len(specs) - number)
            try:
                result = _contest(run, spec, waiting[spec], runner, stop)
            except (Error, RuntimeError) as error:
                result = failure(error)
            run.save(stem(spec), result)
            runner.close()


def _contest(
    run: Run, spec: Spec, candidates: list[Candidate], runner: Runner, stop: float
) -> Result:
    artifact = run.exported
    measured_on = runner.describe(artifact.target) | artifact.tools
    by_knobs = {str(candidate.knobs): candidate for candidate in candidates}

    def exported(knobs: dict[str, int]) -> Candidate:
        """The default comes first, and stands in for a schedule that the kit had no room for."""
        return by_knobs.get(str(knobs), candidates[0])

    in_use = next(e.schedules for e in artifact.kernels if e.spec.tuned_as == spec)
    contest = Contest(spec, artifact.target, runner, exported, in_use, measured_on)
    if stem(spec) in run.steps() and run.results.exists():
        contest.resume([t for t in read_records(run.results).trials if str(t.knobs) in by_knobs])
    tried = [trial.knobs for trial in contest.trials]
    for candidate in candidates:
        if candidate.knobs not in tried and time.monotonic() < stop:
            contest.try_out([candidate])
    verdicts = contest.final()
    add_records(run.results, trusted_records(verdicts), contest.trials)
    summary = Summary(spec, tuple(contest.trials), tuple(verdicts)).to_json()
    return {"ok": True, "finished": len(contest.trials) >= len(by_knobs), "kernel": summary}


def chosen(run: Run) -> dict[Spec, list[dict[str, Any]]]:
    """Each tuned kernel's `min_bytes` and `knobs`, by size class."""
    steps = run.steps("tune")
    return {
        spec: steps[stem(spec)]["kernel"]["schedules"]
        for spec in contents.read_index(run.kit)
        if "kernel" in steps.get(stem(spec), {})
    }


def winners(run: Run, rank: int) -> Artifact:
    """The winners of one size class, and the exported kernels that were not tuned.

    One library with a schedule for each size class would need the compiler.
    """
    exported, index = run.exported, contents.read_index(run.kit)
    entries, sha256, tuned = [], {}, chosen(run)
    for spec, schedules in tuned.items():
        knobs = schedules[min(rank, len(schedules) - 1)]["knobs"]
        item = next(item for item in index[spec] if item.knobs == knobs)
        library = contents.unpack(run.kit, item, run.work).library
        checksum = digest(library.read_bytes())
        name = library.rename(run.work / f"{stem(spec)}-{checksum[:8]}.so").name
        sha256[name] = checksum
        entries.append(Entry(spec, (Schedule(0, knobs),), {"library": name}))
    rest = tuple(entry for entry in exported.kernels if entry.spec.tuned_as not in tuned)
    won = replace(exported, folder=run.work, kernels=tuple(entries), sha256=sha256)
    return assemble([won, replace(exported, kernels=rest)], run.work / f"class-{rank}")

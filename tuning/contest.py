"""One kernel's candidates against the schedules in use, which stay unless clearly beaten."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import CrashError
from ..core.presets import Model
from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Record, Schedule, Trial
from .measure import Candidate, Timing
from .runners import Failure, Job, Runner
from .workloads import size_classes

_TRIAL_ROUNDS = 3
_FINAL_ROUNDS = 9
_FINALISTS = 2
# How much slower than the schedule in use a winner may be on any one call.
_WORST_LOSS = 0.1
# With more of the cores taken by other programs, the timings decide nothing.
_MAX_OTHER_LOAD = 0.25

Knobs = dict[str, int]
Compile = Callable[[Knobs], Candidate]


@dataclass(frozen=True)
class Verdict:
    """What a search comes to in one size class."""

    record: Record
    timed_on: str
    # The time of the schedule that was in use, and the least gain that could be told from noise.
    before_us: float
    noise: float
    changed: bool
    busy: bool


def trusted_records(verdicts: Sequence[Verdict]) -> list[Record]:
    """Of one kernel. They replace all its schedules, so one busy size class voids them all."""
    return [] if any(v.busy for v in verdicts) else [v.record for v in verdicts]


def _key(knobs: Mapping[str, int]) -> object:
    return frozenset(knobs.items())


class Contest:
    """Making one checks and times the default schedule, and those `in_use`."""

    def __init__(
        self,
        spec: Spec,
        target: Target,
        runner: Runner,
        compile_: Compile,
        in_use: Sequence[Schedule],
        measured_on: Mapping[str, Any],
        model: Model | None = None,
    ) -> None:
        self.spec = spec
        self.target = target
        self.runner = runner
        self.model = model
        self.measured_on = dict(measured_on)
        self.classes = size_classes(spec, target.backend, model)
        self._compile = compile_
        self.default = compile_({})
        # The knobs that serve each size class now.
        self.incumbents = [
            compile_([s for s in in_use if s.min_bytes <= size.min_bytes][-1].knobs).knobs
            for size in self.classes
        ]
        (outcome,) = runner.run([self._job([self.default], _TRIAL_ROUNDS, check=True)])
        if isinstance(outcome, Failure):
            raise CrashError(
                f"The default schedule of {spec.name} fails on this machine. {outcome.reason}"
            )
        # This run's timings by knobs. Each is scaled to the default's first, which cancels drift.
        self._timings = {_key(self.default.knobs): outcome[0]}
        self._default_us = [timing.us for timing in outcome[0]]
        self.trials = [self._trial(self.default.knobs, self._default_us)]
        # What one candidate takes in one round.
        self._round_seconds = 0.0
        others = {_key(knobs): knobs for knobs in self.incumbents if knobs != self.default.knobs}
        self.try_out([compile_(knobs) for knobs in others.values()])

    def _job(self, candidates: Sequence[Candidate], rounds: int, check: bool) -> Job:
        return Job(self.spec, self.target, tuple(candidates), rounds, check, self.model)

    def _trial(self, knobs: Knobs, us: Sequence[float], rejected: str | None = None) -> Trial:
        # Only trials that were timed on the same calls can be resumed from.
        calls = f" on {self.model.channels} of {self.model.row}" if self.model else ""
        generator = self.measured_on["generator"] + calls
        rounded = [round(each, 2) for each in us]
        device = self.measured_on["device"]
        return Trial(self.spec, self.target.name, device, generator, knobs, rounded, rejected)

    def try_out(self, candidates: Sequence[Candidate]) -> list[Trial]:
        """Each is checked, and timed beside the default. One that a runner lost leaves no trial."""
        began = time.monotonic()
        jobs = [self._job([self.default, each], _TRIAL_ROUNDS, check=True) for each in candidates]
        trials = []
        for candidate, outcome in zip(candidates, self.runner.run(jobs), strict=True):
            if not isinstance(outcome, Failure):
                trials.append(self._keep(candidate.knobs, *outcome))
            elif outcome.lasting:
                trials.append(self._trial(candidate.knobs, [], outcome.reason))
        if jobs:
            self._round_seconds = (time.monotonic() - began) / (len(jobs) * 2 * _TRIAL_ROUNDS)
        self.trials += trials
        return trials

    def _keep(self, knobs: Knobs, default_now: list[Timing], own: list[Timing]) -> Trial:
        scaled = []
        default_first = self._timings[_key(self.default.knobs)]
        for first, now, timing in zip(default_first, default_now, own, strict=True):
            calls = zip(first.each_us, now.each_us, timing.each_us, strict=True)
            each_us = [us * at_first / beside for at_first, beside, us in calls]
            scaled.append(Timing(each_us, math.hypot(now.noise, timing.noise), timing.other_load))
        self._timings[_key(knobs)] = scaled
        classes = zip(self._default_us, default_now, own, strict=True)
        return self._trial(knobs, [usual * t.us / beside.us for usual, beside, t in classes])

    def resume(self, kept: Sequence[Trial]) -> int:
        """Take over the trials of an earlier such search, on its scale, and say how many."""
        earlier = [trial for trial in kept if trial.series == self.trials[0].series]
        default = next((trial for trial in earlier if trial.knobs == self.default.knobs), None)
        if default is None:
            return 0
        scales = [then / now for then, now in zip(default.us, self._default_us, strict=True)]
        tried = [trial.knobs for trial in earlier]
        fresh = [
            self._trial(t.knobs, [a * b for a, b in zip(t.us, scales, strict=False)], t.rejected)
            for t in self.trials
            if t.knobs not in tried
        ]
        self._default_us = default.us
        self.trials = [*earlier, *fresh]
        return len(earlier)

    def _finalists(self) -> list[Knobs]:
        """For each size class, the fastest trials that beat the schedule in use."""
        passed = [trial for trial in self.trials if not trial.rejected]
        found = []
        for number, size in enumerate(self.classes):
            ranked = sorted(passed, key=lambda trial: trial.us[number])
            admitted = [trial.knobs for trial in ranked if size.admits(trial.knobs)]
            incumbent = self.incumbents[number]
            ahead = admitted[: admitted.index(incumbent)] if incumbent in admitted else admitted
            found += ahead[:_FINALISTS]
        return found

    def _lineup(self) -> list[Knobs]:
        everyone = [self.default.knobs, *self.incumbents, *self._finalists()]
        return list({_key(knobs): knobs for knobs in everyone}.values())

    @property
    def final_seconds(self) -> float:
        """About how long `final` would take now. A trial's check makes this an upper bound."""
        return len(self._lineup()) * _FINAL_ROUNDS * self._round_seconds / 2

    def final(self) -> list[Verdict]:
        """Time the finalists again, since the best of many trials is partly the luckiest."""
        if not self._finalists():
            return self.by_trials()
        lineup = self._lineup()
        job = self._job([self._compile(knobs) for knobs in lineup], _FINAL_ROUNDS, check=False)
        (outcome,) = self.runner.run([job])
        if isinstance(outcome, Failure):
            return self.by_trials()
        return self._decide(dict(zip(map(_key, lineup), outcome, strict=True)), caution=1)

    def by_trials(self) -> list[Verdict]:
        """With no second timing, a winner must lead by twice the noise."""
        return self._decide(self._timings, caution=2)

    def _decide(self, timings: Mapping[object, list[Timing]], caution: int) -> list[Verdict]:
        verdicts = []
        for number, size in enumerate(self.classes):
            default = timings[_key(self.default.knobs)][number]
            chosen = self.incumbents[number]
            if _key(chosen) not in self._timings:
                # It failed its check on this machine.
                chosen = self.default.knobs
            before = best = timings[_key(chosen)][number]
            noise = max(caution * math.sqrt(2) * before.noise, self.runner.margin)
            busy = before.other_load > _MAX_OTHER_LOAD
            for knobs in self._lineup():
                if _key(knobs) not in timings or not size.admits(knobs):
                    continue
                timing = timings[_key(knobs)][number]
                busy |= timing.other_load > _MAX_OTHER_LOAD
                doubt = max(caution * math.hypot(before.noise, timing.noise), self.runner.margin)
                losses = (a / b - 1 for a, b in zip(timing.each_us, before.each_us, strict=True))
                wins = timing.us * (1 + doubt) < before.us and max(losses) <= _WORST_LOSS
                if wins and not busy and timing.us < best.us:
                    chosen, best, noise = knobs, timing, doubt
            record = Record(
                self.spec,
                self.target.name,
                size.min_bytes,
                chosen,
                best_us=round(best.us, 2),
                default_us=round(default.us, 2),
                measured_on=self.measured_on,
            )
            changed = chosen != self.incumbents[number]
            verdicts.append(Verdict(record, str(size), round(before.us, 2), noise, changed, busy))
        if any(verdict.busy for verdict in verdicts):
            return [replace(verdict, changed=False, busy=True) for verdict in verdicts]
        return verdicts

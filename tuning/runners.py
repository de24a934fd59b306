"""Where candidates are measured, and how measurements become records. No TVM is needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.child import LightChild
from ..core.errors import CrashError
from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Record, Trial
from .measure import Candidate
from .workloads import size_classes

_TRIAL_ROUNDS, _FINAL_ROUNDS, _FINALISTS = 2, 7, 2
_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Job:
    """Time the candidates together. With `check`, the last must first prove correct, and give
    the same bits as the first."""

    spec: Spec
    target: Target
    candidates: tuple[Candidate, ...]
    rounds: int
    check: bool


# Each candidate's time in each size class, or why the job's last candidate was rejected.
Outcome = list[list[float]] | str


class Runner:
    """This machine, through a child process that a bad candidate may crash."""

    # How many jobs it can take at a time.
    capacity = 1
    # Where the child finds `rejection` and `times`.
    module = "tuning.measure"
    # How many times faster a candidate must be to displace the default.
    margin = 1.0

    def __init__(self) -> None:
        self._child = LightChild()

    def describe(self, target: Target) -> dict[str, Any]:
        found: dict[str, Any] = self._child.call("tuning.measure:describe", target)
        return found

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        return [self._run_one(job) for job in jobs]

    def _run_one(self, job: Job) -> Outcome:
        def call(name: str, *arguments: Any) -> Any:
            return self._child.call(
                f"{self.module}:{name}", job.spec, job.target, *arguments, timeout=_TIMEOUT_SECONDS
            )

        try:
            outcome: Outcome = (
                job.check and call("rejection", job.candidates[-1], job.candidates[0])
            ) or call("times", job.candidates, job.rounds)
        except CrashError as error:
            return str(error)
        return outcome

    def close(self) -> None:
        self._child.close()


class Contest:
    """One spec's candidates against its default schedule."""

    def __init__(
        self,
        spec: Spec,
        target: Target,
        runner: Runner,
        default: Candidate,
        measured_on: Mapping[str, Any],
    ) -> None:
        self.spec, self.target, self.runner, self.default = spec, target, runner, default
        self.measured_on = dict(measured_on)
        (outcome,) = runner.run([Job(spec, target, (default,), _TRIAL_ROUNDS, check=True)])
        if isinstance(outcome, str):
            raise CrashError(
                f"The default schedule of {spec.name} fails on this machine. {outcome}"
            )
        self.default_us = outcome[0]
        self.trials = [self._trial(default, self.default_us)]

    def _trial(self, candidate: Candidate, us: list[float], rejected: str | None = None) -> Trial:
        where = self.target.name, self.measured_on["device"], self.measured_on["generator"]
        return Trial(self.spec, *where, candidate.knobs, [round(t, 2) for t in us], rejected)

    def try_out(self, candidates: Sequence[Candidate]) -> list[Trial]:
        """Each is timed beside the default, which cancels the machine's drift."""
        jobs = [
            Job(self.spec, self.target, (self.default, c), _TRIAL_ROUNDS, True) for c in candidates
        ]
        trials = []
        for candidate, outcome in zip(candidates, self.runner.run(jobs), strict=True):
            if isinstance(outcome, str):
                trials.append(self._trial(candidate, [], outcome))
            else:
                scaled = [
                    usual * own / beside
                    for usual, beside, own in zip(self.default_us, *outcome, strict=True)
                ]
                trials.append(self._trial(candidate, scaled))
        self.trials += trials
        return trials

    def resume(self, earlier: Sequence[Trial]) -> None:
        """Take over an earlier search's trials, which were scaled to its time for the default."""
        for trial in earlier:
            if trial.knobs == self.default.knobs:
                self.default_us, self.trials = trial.us, list(earlier)

    def records(self, compiled: Callable[[dict[str, int]], Candidate] | None) -> list[Record]:
        """The winners. With `compiled`, the finalists are timed again beside the default."""
        passed = [trial for trial in self.trials if not trial.rejected]
        classes = size_classes(self.spec, self.target.backend)
        knobs, us = [self.default.knobs], [self.default_us]
        for i, size in enumerate(classes):
            admitted = [trial for trial in passed if size.admits(trial.knobs)]
            for trial in sorted(admitted, key=lambda trial: trial.us[i])[:_FINALISTS]:
                if trial.knobs not in knobs:
                    knobs.append(trial.knobs)
                    us.append(trial.us)
        if compiled:
            job = Job(
                self.spec,
                self.target,
                (self.default, *map(compiled, knobs[1:])),
                _FINAL_ROUNDS,
                False,
            )
            (outcome,) = self.runner.run([job])
            us = us[:1] if isinstance(outcome, str) else outcome
        records = []
        for i, size in enumerate(classes):
            times = [round(row[i], 2) for row in us]
            best = min(
                (j for j, point in enumerate(knobs) if size.admits(point)), key=times.__getitem__
            )
            best = best if times[best] * self.runner.margin < times[0] else 0
            records.append(
                Record(
                    self.spec,
                    self.target.name,
                    size.min_bytes,
                    knobs[best],
                    times[best],
                    times[0],
                    self.measured_on,
                )
            )
        return records

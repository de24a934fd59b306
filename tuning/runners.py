"""Where candidates are checked and timed. No TVM is needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.child import LightChild
from ..core.errors import CrashError
from ..core.presets import Model
from ..core.spec import Spec
from ..core.targets import Target
from . import measure
from .measure import Candidate, Timing

_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Job:
    """Time the candidates together, on the sizes of `model` or on the usual ones. With `check`, the
    last must first prove correct, and give the same bits as the first."""

    spec: Spec
    target: Target
    candidates: tuple[Candidate, ...]
    rounds: int
    check: bool
    model: Model | None = None


@dataclass(frozen=True)
class Failure:
    reason: str
    # Whether the job's last candidate is to blame. If not, it may be tried again.
    lasting: bool = True


# Each candidate's timing in each size class.
Outcome = list[list[Timing]] | Failure


class Runner:
    """This machine, through a child process that a bad candidate may crash."""

    # How many jobs it can take at a time.
    capacity = 1
    # The least gain that counts, however quiet the timings are.
    margin = 0.02
    # Whether candidates are checked in the emulator.
    emulated = False

    def __init__(self) -> None:
        self._child = LightChild()

    def describe(self, target: Target) -> dict[str, Any]:
        return self._child.call(measure.describe, target)

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        return [self._run_one(job) for job in jobs]

    def _run_one(self, job: Job) -> Outcome:
        try:
            if job.check and (reason := self._rejection(job)) is not None:
                return Failure(reason)
            return self._times(job)
        except CrashError as error:
            return Failure(str(error))

    def _rejection(self, job: Job) -> str | None:
        arguments = job.spec, job.target, job.candidates[-1], job.candidates[0], self.emulated
        return self._child.call(measure.rejection, *arguments, timeout=_TIMEOUT_SECONDS)

    def _times(self, job: Job) -> list[list[Timing]]:
        arguments = job.spec, job.target, job.model, job.candidates, job.rounds
        return self._child.call(measure.times, *arguments, timeout=_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._child.close()

"""What a search found for one kernel."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

from ..core.spec import Spec
from ..records.format import Trial
from .contest import Verdict


@dataclass(frozen=True)
class Summary:
    """The first `resumed` of the trials come from earlier runs. The very first is the default."""

    spec: Spec
    trials: tuple[Trial, ...]
    verdicts: tuple[Verdict, ...]
    resumed: int = 0

    def progress(self) -> list[float]:
        """After each trial: the best time so far in each size class, as one geometric mean."""

        def better(best: list[float], trial: Trial) -> list[float]:
            return best if trial.rejected else list(map(min, best, trial.us))

        bests = itertools.accumulate(self.trials[1:], better, initial=self.trials[0].us)
        return [statistics.geometric_mean(best) for best in bests]

    def to_json(self) -> dict[str, Any]:
        new, progress = self.trials[self.resumed :], self.progress()
        records = [verdict.record for verdict in self.verdicts]
        return {
            **self.spec.to_json(),
            "name": self.spec.name,
            "estimated": self.trials[0].estimated,
            "trials": len(new),
            "resumed": self.resumed,
            "rejected": sum(bool(trial.rejected) for trial in new),
            "default_us": statistics.geometric_mean(record.default_us for record in records),
            "before_us": statistics.geometric_mean(v.before_us for v in self.verdicts),
            "best_us": statistics.geometric_mean(record.best_us for record in records),
            "within_5_percent_at": 1
            + next(i for i, us in enumerate(progress) if us <= 1.05 * progress[-1]),
            "progress_us": progress,
            "schedules": [
                {
                    "min_bytes": verdict.record.min_bytes,
                    "knobs": verdict.record.knobs,
                    "timed_on": verdict.timed_on,
                    "before_us": verdict.before_us,
                    "best_us": verdict.record.best_us,
                    "noise": verdict.noise,
                    "changed": verdict.changed,
                    "busy": verdict.busy,
                }
                for verdict in self.verdicts
            ],
        }

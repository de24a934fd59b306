"""Running a kit's stages so that no time on a borrowed machine is lost.

A stage is a number of steps. It runs in a child process with a time limit, and writes each step's
result into the report at once. A later run does only the steps that failed or were not reached.
"""

from __future__ import annotations

import math
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..artifacts.manifest import Artifact, read_manifest
from ..core.child import Child, LightChild, Pool
from ..core.documents import document, write_document
from ..core.errors import CrashError, Error
from .contents import ARTIFACT

FORMAT_VERSION = 1
_KIND = "kit report"
# Each of them opens the GPU, which takes some hundreds of MB.
_MAX_CHILDREN = 16

# A step's result has `ok`, or says why it was `skipped`.
Result = dict[str, Any]
_saving = threading.Lock()


def read_report(path: Path) -> dict[str, Any]:
    with document(path, _KIND, FORMAT_VERSION) as data:
        return {k: v for k, v in data.items() if k not in ("kind", "format_version", "written_by")}


def write_report(path: Path, report: dict[str, Any]) -> None:
    write_document(path, _KIND, FORMAT_VERSION, report)


def failure(error: Exception) -> Result:
    return {"ok": False, "error": str(error)[-2000:]}


def overall(parts: Collection[Result]) -> Result:
    """Of some steps or stages. `ok` is null if time ran out before anything failed."""
    finished = all(part.get("finished", True) for part in parts)
    failed = any(part.get("ok") is False for part in parts)
    return {"ok": False if failed else finished or None, "finished": finished}


@dataclass(frozen=True)
class Run:
    """What a stage is given. It should be done by `deadline`, on the monotonic clock."""

    stage: str
    kit: Path
    results: Path
    report: Path
    work: Path
    deadline: float

    @property
    def exported(self) -> Artifact:
        return read_manifest(self.kit / ARTIFACT)

    def steps(self, stage: str | None = None) -> dict[str, Result]:
        """The results so far, of this stage or of another."""
        return dict(read_report(self.report).get(stage or self.stage, {}).get("steps", {}))

    def settled(self) -> dict[str, Result]:
        """The steps that need not run again."""
        return {name: step for name, step in self.steps().items() if overall([step])["ok"]}

    def save(self, name: str, result: Result) -> None:
        with _saving:
            report = read_report(self.report)
            report.setdefault(self.stage, {"steps": {}})["steps"][name] = result
            write_report(self.report, report)

    def side_by_side(
        self,
        calls: Mapping[str, Callable[[], Result]],
        child: Callable[[], Child] = LightChild,
        until: float = math.inf,
        timeout: float | None = None,
        most: int = _MAX_CHILDREN,
    ) -> None:
        """Steps that time nothing, each in a child process, on all cores.

        None starts after `until`, each may take `timeout` seconds, and `most` run at a time.
        """
        settled = self.settled()

        def step(worker: Child, name: str) -> None:
            if time.monotonic() > until:
                return
            try:
                result = worker.call(calls[name], timeout=timeout)
            except (Error, RuntimeError) as error:
                result = failure(error)
            if result.get("ok") is False:
                # A fault leaves a GPU unusable for the rest of the process.
                worker.close()
            self.save(name, result)

        with closing(Pool(most, child)) as pool:
            pool.map(step, [name for name in calls if name not in settled])


@dataclass(frozen=True)
class Stage:
    """`function` takes a `Run`, and may return why the whole stage does not apply here."""

    name: str
    function: Callable[[Run], str | None]
    # The stages share the time in this proportion, and pass on what they do not use.
    weight: float
    # The report's fields for this stage, from its steps.
    summary: Callable[[dict[str, Result]], dict[str, Any]] = lambda steps: {}
    # A stage that can cut its work short aims to take no longer than this.
    budget: float = math.inf


def run_stages(
    stages: Sequence[Stage],
    kit: Path,
    results: Path,
    path: Path,
    limit: float,
    done: Callable[[Stage, Result], None],
) -> None:
    """Bring the report at `path` up to date, within `limit` seconds."""
    end, report = time.monotonic() + limit, read_report(path)
    waiting = [stage for stage in stages if not report.get(stage.name, {}).get("ok")]
    for stage in waiting:
        earlier = report.get(stage.name, {}).get("steps", {})
        report[stage.name] = {"ok": None, "finished": False, "steps": earlier}
    write_report(path, report)
    for number, stage in enumerate(waiting):
        start = time.monotonic()
        left = max(end - start, 0)
        share = left * stage.weight / sum(later.weight for later in waiting[number:])
        # A slow stage may borrow from the later ones, but one that hangs must leave them time.
        timeout = min(2 * share, (left + share) / 2)
        with tempfile.TemporaryDirectory() as work:
            run = Run(stage.name, kit, results, path, Path(work), start + min(share, stage.budget))
            outcome = _attempt(stage, run, timeout)
        report = read_report(path)
        steps, seconds = report[stage.name]["steps"], round(time.monotonic() - start, 1)
        report[stage.name] = _conclude(stage, outcome, steps) | {"seconds": seconds, "steps": steps}
        write_report(path, report)
        done(stage, report[stage.name])


def _conclude(stage: Stage, outcome: Result, steps: dict[str, Result]) -> Result:
    reasons = [step.get("skipped") for step in steps.values()]
    if "skipped" in outcome:
        return outcome
    if outcome["finished"] and reasons and all(reasons):
        return outcome | {"skipped": reasons[0]}
    return outcome | overall([outcome, *steps.values()]) | stage.summary(steps)


def _attempt(stage: Stage, run: Run, timeout: float) -> Result:
    start = time.monotonic()
    try:
        with LightChild() as child:
            reason = child.call(stage.function, run, timeout=None if timeout > 1e6 else timeout)
    except (Error, RuntimeError) as error:
        late = isinstance(error, CrashError) and time.monotonic() - start >= timeout
        return {"finished": False} | ({} if late else failure(error))
    return {"finished": True} | ({"skipped": reason} if reason else {})

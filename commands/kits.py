"""The `kit` commands."""

from __future__ import annotations

import math
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..core import targets
from ..core.errors import FileError
from ..core.selection import Selection
from ..kit import acceptance, contents
from ..kit.stages import Stage, read_report
from ..records import lookup
from . import tables
from .options import STAGES, Report
from .shared import progress

# So many failures of a stage are printed. The report has them all.
_SHOWN = 3


def kit_export(
    selection: Selection, target: str, out: Path, candidates: int, wheels: str | None
) -> Report:
    found = targets.resolve(target)
    specs = selection.specs(found)
    with progress("exported", len({spec.tuned_as for spec in specs})) as advance:
        return contents.export(specs, found, out, candidates, wheels, advance)


def kit_measure(
    folder: Path,
    out: Path | None,
    budget: float,
    full: bool,
    stages: Sequence[str],
    limit: float | None,
    restart: bool,
) -> Report:
    def done(stage: Stage, part: Report) -> None:
        print(f"after {part['seconds']} s, {_verdict(stage.name, part)}", file=sys.stderr)

    results = out or folder / contents.RESULTS
    with tempfile.TemporaryDirectory() as scratch:
        path = results.with_name(contents.REPORT)
        if not (full or stages):
            # Tuning alone keeps no report, and so starts afresh each time.
            path, stages, limit = Path(scratch, contents.REPORT), ["tune"], limit or math.inf
        report = acceptance.measure(
            folder, results, path, stages or None, budget, limit, restart, done
        )
        if path.parent == Path(scratch):
            report["ok"] = report["ok"] is not False
    steps = report.get("tune", {}).get("steps", {}).values()
    kernels = [step["kernel"] for step in steps if "kernel" in step]
    return report | {"records": str(results), "kernels": kernels}


def _verdict(name: str, part: Report) -> str:
    if "skipped" in part:
        return f"{name}: skipped; {part['skipped']}"
    word = {True: "ok", False: "FAILED", None: "unfinished"}[part["ok"]]
    kinds = {True: "passed", False: "failed", None: "skipped"}
    counts = Counter(kinds[step.get("ok")] for step in part["steps"].values())
    return (
        f"{name}: {word} ({', '.join(f'{n} {kind}' for kind, n in counts.items()) or 'no steps'})"
    )


def _failures(part: Report) -> list[str]:
    def cause(step: Report) -> str:
        if step.get("failures"):
            return "{name}: {detail}".format_map(step["failures"][0])
        if "error" in step:
            return str(step["error"]).strip()[-300:]
        return str(step["output"][:300] if "output" in step else "a wrong result")

    failed = {"the stage": part} if "error" in part else {}
    failed |= {name: step for name, step in part["steps"].items() if step.get("ok") is False}
    return [f"  {name}: {cause(step)}" for name, step in failed.items()][:_SHOWN]


def _timings(report: Report) -> Report:
    """Those of both stages that time. A case that both have is taken from the later."""
    parts = [part for name in ("headline", "bench") if (part := report.get(name, {})).get("cases")]
    cases = {case["name"]: case for part in parts for case in part["cases"]}
    return parts[-1] | {"cases": [*cases.values()]} if parts else {}


def summary(report: Report) -> None:
    """Print the tables, and each stage's verdict."""
    if report["kernels"]:
        tables.tune(report)
    if timed := _timings(report):
        tables.bench(timed)
    for name in STAGES:
        if part := report.get(name):
            print(_verdict(name, part), *_failures(part), sep="\n")
    if report["ok"] is None:
        print("Time ran out. Run the same command again to go on.")


def kit_report(source: Path) -> Report:
    path = source / contents.REPORT if source.is_dir() else source
    if not (timed := _timings(read_report(path))):
        raise FileError(f"{path} has no timings; expected a report whose bench stage has run.")
    return {key: value for key, value in timed.items() if key != "steps"} | {"suite": "headline"}


def kit_import(source: Path, records: Path | None) -> Report:
    path = records or lookup.user_file()
    return {"records": str(path), "imported": len(contents.import_results(source, path))}

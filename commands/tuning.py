"""`tune` and `worker`."""

from __future__ import annotations

import math
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ..core import targets
from ..core.errors import InvalidValueError
from ..core.selection import Selection
from ..records import lookup
from ..records.format import Record, Trial, read_records, remove_records
from .options import Report
from .shared import progress


def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def tune(
    selection: Selection,
    target: str,
    budget: float | None,
    trials: int | None,
    records: Path | None,
    rpc: str | None,
    estimate: bool = False,
) -> Report:
    deadline = time.monotonic() + (budget or math.inf)
    from ..tuning.estimate import Estimator
    from ..tuning.runners import Runner

    found, path = targets.resolve(target), records or lookup.user_file()
    specs = selection.specs(found)
    if estimate and rpc:
        raise InvalidValueError("--estimate and --rpc are both given; expected one of them.")
    if rpc:
        from ..tuning import rpc as fleet

        runner: Runner = fleet.FleetRunner(fleet.parse_address(rpc), found)
    else:
        runner = Estimator(found) if estimate else Runner()
    # Only now, as it takes seconds.
    from ..tuning import tune as tuner

    if not records:
        lookup.set_aside_if_damaged()
    limits = tuner.Limits(trials or (math.inf if budget else tuner.DEFAULT_TRIALS), deadline)
    total = None if budget else len(specs) * (int(limits.trials) - 1)
    with closing(runner), progress("tried", total) as advance:

        def tried(trial: Trial) -> None:
            knobs = " ".join(f"{name}={value}" for name, value in trial.knobs.items())
            outcome = (
                f"rejected: {trial.rejected}"
                if trial.rejected
                else f"{' / '.join(map(str, trial.us))} µs{', estimated' * estimate}"
            )
            advance(trial.spec, f"{knobs}: {outcome}")

        summaries = tuner.tune(specs, found, selection.model, path, runner, limits, tried, _warn)
    return {
        "target": found.name,
        "estimated": estimate,
        "records": str(path),
        "kernels": [s.to_json() | {"fuse": s.spec.fuse} for s in summaries],
    }


def worker(rpc: str, host: str, target: str) -> None:
    from ..tuning import rpc as fleet

    found = targets.resolve(target)
    targets.require_runnable(found)
    server = fleet.start_worker(fleet.parse_address(rpc), host, found)
    print(f"Listening on {host}:{server.port}", file=sys.stderr, flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        signal.pause()
    finally:
        server.terminate()


def _chooser(selection: Selection, target: str | None) -> Callable[[Record | Trial], bool]:
    name = targets.resolve(target).name if target else None
    return lambda item: name in (None, item.target) and selection.admits(item.spec)


def records_list(selection: Selection, target: str | None, records: Path | None) -> Report:
    path = records or lookup.user_file()
    found = read_records(path).records if records or path.exists() else []
    rows = [
        {
            "name": record.spec.name,
            "fuse": record.spec.fuse,
            "target": record.target,
            "device": record.measured_on["device"],
            "min_bytes": record.min_bytes,
            "knobs": record.knobs,
            "best_us": record.best_us,
        }
        for record in filter(_chooser(selection, target), found)
    ]
    return {"path": str(path), "records": rows}


def records_remove(
    selection: Selection, target: str | None, records: Path | None, everything: bool
) -> Report:
    if selection == Selection() and not target and not everything:
        raise InvalidValueError("Nothing is selected; expected flags such as --op, or --all.")
    is_chosen = _chooser(selection, target)
    if selection.model and not everything:
        count = len(records_list(selection, target, records)["records"])
        raise InvalidValueError(
            f"--model {selection.model.name} selects {count} record(s), which serve every model of "
            "its width. Give --all too, to remove them."
        )
    path = records or lookup.user_file()
    if records:
        read_records(records)
    removed = remove_records(path, is_chosen) if path.exists() else 0
    return {"path": str(path), "removed": removed}

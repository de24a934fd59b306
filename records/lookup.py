"""Which records a build uses."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

from ..artifacts import cache
from ..artifacts.manifest import Schedule
from ..core import targets
from ..core.documents import writing
from ..core.errors import FileError, MachineError, NewerFormatError
from ..core.spec import Spec
from .format import Record, read_records, shipped


def user_file() -> Path:
    """Where `convsmith tune` keeps its records unless told otherwise."""
    return cache.root() / "records.json"


def set_aside_if_damaged() -> None:
    """Let tuning go on without the user's own file, and without losing it."""
    path = user_file()
    try:
        if path.is_file():
            read_records(path)
    except NewerFormatError:
        raise
    except FileError as error:
        kept = path.with_name(f"records-{time.time_ns()}.damaged")
        with writing(path):
            path.rename(kept)
        warnings.warn(f"{error} It is now {kept}.", stacklevel=2)


def sources(named: Path | None = None) -> list[list[Record]]:
    """Records in order of precedence. A damaged file is an error only if the user named it."""
    found = [read_records(named).records] if named else []
    try:
        if user_file().is_file():
            found.append(read_records(user_file()).records)
    except (FileError, OSError) as error:
        warnings.warn(f"{error} Its records are not used.", stacklevel=2)
    return [*found, shipped()]


def local_device(target: targets.Target) -> str:
    with contextlib.suppress(MachineError):
        return target.backend.device_name()
    return ""


def schedules_for(
    spec: Spec, target: targets.Target, ranked: Sequence[Sequence[Record]]
) -> tuple[Schedule, ...]:
    """From the first source that has the spec, the records of the device nearest to this one.

    With none, mixed dtypes borrow the knobs of the plain spec, and are not called tuned.
    """
    spec = spec.tuned_as
    for wanted in (spec, spec.plain):
        for source in ranked:
            if matching := [r for r in source if r.spec == wanted and r.target == target.name]:
                here = set(local_device(target).split())
                devices = [r.measured_on["device"] for r in reversed(matching)]
                nearest = max(devices, key=lambda name: len(here & set(name.split())))
                chosen = [r for r in matching if r.measured_on["device"] == nearest]
                return tuple(
                    Schedule(
                        r.min_bytes if i else 0, r.knobs, r.measured_on if r.spec == spec else None
                    )
                    for i, r in enumerate(sorted(chosen, key=lambda r: r.min_bytes))
                )
    return (Schedule(0, {}),)

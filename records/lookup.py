"""Which records a build uses."""

from __future__ import annotations

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..core import targets
from ..core.backends import CUDA
from ..core.documents import began_as, writing
from ..core.errors import FileError, MachineError, NewerFormatError
from ..core.installation import cache_folder
from ..core.spec import Spec
from .format import KIND, Record, Schedule, read_records, shipped

_SAME_SIZE = {"float16": "bfloat16", "bfloat16": "float16"}


def user_file() -> Path:
    """Where `convsmith tune` keeps its records unless told otherwise."""
    return cache_folder() / "records.json"


def set_aside_if_damaged() -> None:
    """Let tuning go on without the user's own file, and without losing it."""
    path = user_file()
    try:
        if path.is_file():
            read_records(path)
    except NewerFormatError:
        raise
    except FileError as error:
        if not began_as(path, KIND):
            raise
        kept = path.with_name(f"records-{time.time_ns()}.damaged")
        with writing(path), contextlib.suppress(FileNotFoundError):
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


def _lenders(spec: Spec, target: targets.Target) -> Iterator[tuple[Spec, str]]:
    """The kernels whose records can serve this one: itself, then ever less alike."""
    specs, names = [spec, spec.plain], [target.name]
    if target.backend == CUDA:
        if twin := _SAME_SIZE.get(spec.dtype):
            specs.append(replace(spec, dtype=twin).plain)
        sms = targets.nearest_first(target.sm, targets.SMS)
        names += [targets.cuda_target(sm).name for sm in sms if sm != target.sm]
    return ((lender, name) for name in names for lender in specs)


def _from_nearest_device(records: Sequence[Record], target: targets.Target) -> list[Record]:
    here = set(local_device(target).split())
    devices = [record.measured_on["device"] for record in reversed(records)]
    nearest = max(devices, key=lambda name: len(here & set(name.split())))
    chosen = (record for record in records if record.measured_on["device"] == nearest)
    return sorted(chosen, key=lambda record: record.min_bytes)


def _portable(record: Record, target: targets.Target) -> dict[str, int]:
    """Streaming stores gain a tenth on one CPU and lose more on the next. Users' own records are
    for the machine that they deploy on, which need not be this one."""
    if record.knobs.get("stream") and record.measured_on["device"] != local_device(target):
        return record.knobs | {"stream": 0} if record in shipped() else record.knobs
    return record.knobs


def schedules_for(
    spec: Spec, target: targets.Target, ranked: Sequence[Sequence[Record]]
) -> tuple[Schedule, ...]:
    """The records of the most similar kernel: measured ones from any source before estimates.

    Only a kernel's own measurements make it tuned.
    """
    spec = spec.tuned_as
    for lender, name in _lenders(spec, target):
        for estimated, source in itertools.product((False, True), ranked):
            wanted = name, lender, estimated
            if matching := [r for r in source if (r.target, r.spec, r.estimated) == wanted]:
                tuned = wanted == (target.name, spec, False)
                return tuple(
                    Schedule(
                        record.min_bytes if i else 0,
                        _portable(record, target),
                        record.measured_on if tuned else None,
                        record.measured_on if estimated else None,
                    )
                    for i, record in enumerate(_from_nearest_device(matching, target))
                )
    return (Schedule(0, {}),)

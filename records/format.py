"""A record file: the best schedules found, and the trials from which a search resumes."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..core.documents import document, write_document, writing
from ..core.spec import Spec, whole

FORMAT_VERSION = 2
KIND = "record file"
# How the name of a device begins if it is the cost model's, and nothing was timed.
ESTIMATE = "estimate for "


@dataclass(frozen=True)
class Schedule:
    """It serves calls whose first tensor has `min_bytes` or more, up to the next schedule's."""

    min_bytes: int
    knobs: dict[str, int]
    # Where the schedule was tuned, or None if nobody measured it for this kernel.
    measured_on: dict[str, Any] | None = None
    # The cost model that chose it, if one did.
    estimated_by: dict[str, Any] | None = None


@dataclass(frozen=True)
class Record:
    """The best knobs for calls of `min_bytes` and up. `measured_on` has at least a `device`."""

    spec: Spec
    target: str
    min_bytes: int
    knobs: dict[str, int]
    best_us: float
    default_us: float
    measured_on: dict[str, Any]

    @property
    def estimated(self) -> bool:
        return str(self.measured_on["device"]).startswith(ESTIMATE)

    @property
    def key(self) -> object:
        return self.spec, self.target, self.min_bytes, self.measured_on["device"]


@dataclass(frozen=True)
class Trial:
    """One candidate: its time in each size class, or why it was rejected."""

    spec: Spec
    target: str
    device: str
    # A search resumes only from trials of the same generator.
    generator: str
    knobs: dict[str, int]
    us: list[float]
    rejected: str | None = None

    @property
    def estimated(self) -> bool:
        return self.device.startswith(ESTIMATE)

    @property
    def series(self) -> object:
        return self.spec, self.target, self.device, self.generator

    @property
    def key(self) -> object:
        return self.spec, self.target, self.device, tuple(sorted(self.knobs.items()))


@dataclass
class Records:
    records: list[Record] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)


def _knobs(data: dict[str, Any]) -> dict[str, int]:
    return {name: whole(name, value, -1) for name, value in data.items()}


def _record(data: dict[str, Any]) -> Record:
    origin = "estimated_by" if "estimated_by" in data else "measured_on"
    record = Record(
        Spec.from_json(data["spec"]),
        str(data["target"]),
        whole("min_bytes", data["min_bytes"], 0),
        _knobs(data["knobs"]),
        float(data["best_us"]),
        float(data["default_us"]),
        data[origin] | {"device": str(data[origin]["device"])},
    )
    if origin == "estimated_by" and not record.estimated:
        raise ValueError(f"the device of an estimate does not begin with {ESTIMATE!r}")
    return record


def _trial(data: dict[str, Any]) -> Trial:
    return Trial(
        Spec.from_json(data["spec"]),
        str(data["target"]),
        str(data["device"]),
        str(data["generator"]),
        _knobs(data["knobs"]),
        [float(us) for us in data["us"]],
        data["rejected"],
    )


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """It kept estimates, formulas and the later formulas in lists of their own."""

    def gathered(plain: str, *names: str) -> list[Any]:
        lists = [*names, *(f"extended_{name}" for name in names)]
        return [*data[plain], *(item for name in lists for item in data.get(name, []))]

    return {
        "records": gathered("records", "fused_records", "estimates"),
        "trials": gathered("trials", "fused_trials", "estimated_trials"),
    }


def read_records(path: Path) -> Records:
    with document(path, KIND, FORMAT_VERSION) as data:
        if data["format_version"] == 1:
            data = _from_version_1(data)
        return Records(list(map(_record, data["records"])), list(map(_trial, data["trials"])))


def _to_json(item: Record | Trial) -> dict[str, Any]:
    data = {f.name: getattr(item, f.name) for f in fields(item)} | {"spec": item.spec.to_json()}
    if isinstance(item, Record) and item.estimated:
        data["estimated_by"] = data.pop("measured_on")
    return data


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Records]:
    """The file's content, to be changed under its lock. Of two alike, the later one is written."""
    # Not at the top: loading an artifact reads this module, and needs no such package.
    import filelock

    # Through a link, it is the linked file that changes, under the one lock.
    path = Path(os.path.realpath(path))
    with writing(path), filelock.FileLock(path.with_name(f".{path.name}.lock")):
        found = read_records(path) if path.exists() else Records()
        yield found
        content = {
            name: [_to_json(item) for item in {item.key: item for item in items}.values()]
            for name, items in vars(found).items()
        }
        write_document(path, KIND, FORMAT_VERSION, content)


def add_records(path: Path, records: Iterable[Record] = (), trials: Iterable[Trial] = ()) -> None:
    """Merge into the file. A newer result replaces the same one from the same device."""
    with _editing(path) as found:
        found.records += records
        found.trials += trials


def remove_records(path: Path, chosen: Callable[[Record | Trial], bool]) -> int:
    """Returns how many records went. Their trials go too, or a search would resume from them."""
    with _editing(path) as found:
        count = sum(map(chosen, found.records))
        found.records = [record for record in found.records if not chosen(record)]
        found.trials = [trial for trial in found.trials if not chosen(trial)]
    return count


@functools.cache
def shipped() -> list[Record]:
    paths = sorted(Path(__file__).parent.glob("*.json"))
    return [record for path in paths for record in read_records(path).records]

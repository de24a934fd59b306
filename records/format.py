"""A record file: the best schedules found, and the trials from which a search resumes."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import filelock

from ..core.documents import document, write_document, writing
from ..core.spec import Spec, whole

FORMAT_VERSION = 1
_KIND = "record file"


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


def read_records(path: Path) -> Records:
    with document(path, _KIND, FORMAT_VERSION) as data:
        records = [
            Record(
                Spec.from_json(r["spec"]),
                str(r["target"]),
                whole("min_bytes", r["min_bytes"], 0),
                _knobs(r["knobs"]),
                float(r["best_us"]),
                float(r["default_us"]),
                r["measured_on"] | {"device": str(r["measured_on"]["device"])},
            )
            for r in data["records"]
        ]
        trials = [
            Trial(
                Spec.from_json(t["spec"]),
                str(t["target"]),
                str(t["device"]),
                str(t["generator"]),
                _knobs(t["knobs"]),
                [float(us) for us in t["us"]],
                t["rejected"],
            )
            for t in data["trials"]
        ]
        return Records(records, trials)


def _to_json(item: Record | Trial) -> dict[str, Any]:
    return {f.name: getattr(item, f.name) for f in fields(item)} | {"spec": item.spec.to_json()}


def add_records(path: Path, records: Iterable[Record] = (), trials: Iterable[Trial] = ()) -> None:
    """Merge into the file. A newer measurement replaces the same one from the same device."""
    with writing(path), filelock.FileLock(path.with_name(f".{path.name}.lock")):
        old = read_records(path) if path.exists() else Records()
        content = {
            "records": [_to_json(r) for r in {r.key: r for r in (*old.records, *records)}.values()],
            "trials": [_to_json(t) for t in {t.key: t for t in (*old.trials, *trials)}.values()],
        }
        write_document(path, _KIND, FORMAT_VERSION, content)


@functools.cache
def shipped() -> list[Record]:
    paths = sorted(Path(__file__).parent.glob("*.json"))
    return [record for path in paths for record in read_records(path).records]

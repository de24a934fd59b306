"""An artifact: a folder of shared libraries, and the manifest that describes and seals them."""

from __future__ import annotations

import hashlib
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..core.backends import CUDA
from ..core.documents import document, write_document
from ..core.errors import FileError
from ..core.spec import Spec, whole
from ..core.targets import Target
from ..records.format import Schedule

MANIFEST = "manifest.json"
# Version 2 added fused kernels, and a library that serves both layouts of a step. Version 3
# added formulas with names, sums, taps or lookahead.
FORMAT_VERSION = 3
KIND = "artifact manifest"
# How the name of a kernel's file ends: with digests of its spec and of its content.
KERNEL_FILE = re.compile(r"[\w.-]+-[0-9a-f]{4}-[0-9a-f]{8}\.(so|cu|ptx|log)")


@dataclass(frozen=True)
class Entry:
    """One kernel. `files` has its `library`, and for a GPU its `source`, `ptx` and `log`."""

    spec: Spec
    schedules: tuple[Schedule, ...]
    files: dict[str, str]

    @property
    def tuned(self) -> bool:
        return all(schedule.measured_on for schedule in self.schedules)

    @property
    def estimated(self) -> bool:
        return any(schedule.estimated_by for schedule in self.schedules)

    def to_json(self) -> dict[str, Any]:
        spec = self.spec.to_json()
        return {
            **{key: spec[key] for key in ("op", "dtype", "width", "layout")},
            "tuned": self.tuned,
            "estimated": self.estimated,
            "spec": spec,
            "files": self.files,
            "schedules": [asdict(schedule) for schedule in self.schedules],
        }


@dataclass(frozen=True)
class Artifact:
    folder: Path
    target: Target
    kernels: tuple[Entry, ...]
    sha256: dict[str, str]
    tools: dict[str, str] = field(default_factory=dict)

    @property
    def note(self) -> str | None:
        if self.target.backend != CUDA or all(entry.tuned for entry in self.kernels):
            return None
        note = "Kernels marked tuned: false have not been run or tuned on a GPU."
        if any(entry.estimated for entry in self.kernels):
            note += " Those marked estimated have schedules that a cost model chose."
        return note

    def path(self, entry: Entry, role: str = "library") -> Path:
        return self.folder / entry.files[role]

    def write_manifest(self) -> None:
        content = {
            "target": asdict(self.target),
            "note": self.note,
            "tools": self.tools,
            "kernels": [entry.to_json() for entry in self.kernels],
            "sha256": self.sha256,
        }
        write_document(self.folder / MANIFEST, KIND, FORMAT_VERSION, content)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def stem(spec: Spec) -> str:
    """How a kernel's file names begin. It ties each library to its whole spec."""
    return f"{spec.name}-{digest(repr(sorted(spec.to_json().items())).encode())[:4]}"


def _entry(data: dict[str, Any], sha256: dict[str, str]) -> Entry:
    spec = Spec.from_json(data["spec"])
    if any(data[key] != getattr(spec, key) for key in ("op", "dtype", "width", "layout")):
        raise ValueError(f"the summary of {spec.name} disagrees with its spec")
    files = data["files"]
    for name in (files["library"], *files.values()):
        if name not in sha256 or not name.startswith((stem(spec), stem(spec.tuned_as))):
            raise ValueError(f"{name!r} is not a file of {spec.name} in this folder")
    schedules = tuple(
        Schedule(
            whole("min_bytes", s["min_bytes"], 0),
            dict(s["knobs"]),
            s["measured_on"],
            s.get("estimated_by"),
        )
        for s in data["schedules"]
    )
    return Entry(spec, schedules, files)


def read_manifest(folder: Path) -> Artifact:
    """The manifest alone. Use `open_artifact` before trusting any file that it names."""
    if not (folder / MANIFEST).is_file():
        raise FileError(
            f"{folder} holds no {MANIFEST}; expected a folder written by `convsmith build --out`."
        )
    with document(folder / MANIFEST, KIND, FORMAT_VERSION) as data:
        sha256 = dict(data["sha256"])
        for name in sha256:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise ValueError(f"it names {name!r}, which is outside its folder")
        fields = data["target"]
        target = Target(
            str(fields["name"]),
            str(fields["machine"]),
            whole("vector_bytes", fields["vector_bytes"]),
            tuple(map(str, fields["requires"])),
            whole("sm", fields["sm"], 0),
        )
        kernels = tuple(_entry(entry, sha256) for entry in data["kernels"])
        return Artifact(folder, target, kernels, sha256, dict(data["tools"]))


def open_artifact(folder: Path) -> Artifact:
    """Read the manifest and check every file against it. This writes nothing and takes no lock."""
    artifact = read_manifest(folder.absolute())
    for name, expected in artifact.sha256.items():
        try:
            found = digest((folder / name).read_bytes())
        except OSError as error:
            raise FileError(
                f"The artifact {folder} is damaged: {name}: {error.strerror}. Build it again."
            ) from None
        if found != expected:
            raise FileError(
                f"The artifact {folder} is damaged: {name} has SHA-256 {found[:12]}; expected "
                f"{str(expected)[:12]}. Build it again."
            )
    return artifact

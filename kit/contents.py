"""Tuning on a machine with no compiler: export candidates here, measure them there, import here.

A kit is a folder: kit.json, the candidates, an artifact of the current schedules, and a copy of
convsmith that run.py starts, perhaps with wheels. Measuring it leaves results.json,
which is a record file.
"""

from __future__ import annotations

import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..artifacts import builder
from ..artifacts.manifest import Artifact, digest, open_artifact
from ..core.documents import document, write_document, write_whole, writing
from ..core.errors import FileError, InvalidValueError
from ..core.spec import Spec, whole
from ..core.targets import Target
from ..records.format import Record, add_records, read_records
from ..tuning.candidates import Compilers
from ..tuning.measure import Candidate
from . import wheels

FORMAT_VERSION = 3
INDEX, RESULTS, REPORT, ARTIFACT = "kit.json", "results.json", "report.json", "artifact"
MAX_BYTES = 50_000_000
# One more candidate, and the index, fit in this.
_HEADROOM = 2_000_000
# Even the smallest libraries would fill a kit before this.
_MAX_CANDIDATES = 4096
_RUN = '''"""Check, tune and time this kit's kernels on this machine."""

import sys
import tempfile
from pathlib import Path

from convsmith.kit import wheels

# Only the child processes need PyTorch, which tvm-ffi would spend seconds importing here.
sys.modules["torch"] = None
with tempfile.TemporaryDirectory() as packages:
    wheels.supply(Path(__file__).parent, packages)
    from convsmith.cli import main

    main(["kit", "measure", str(Path(__file__).parent), "--full", *sys.argv[1:]])
'''


@dataclass(frozen=True)
class _Packed:
    sha256: str
    knobs: dict[str, int]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _copy_package(folder: Path) -> None:
    """What measuring needs. An editable install has the whole repository around it."""
    root = Path(__file__).parents[1]
    packages = [path.parent for path in root.glob("*/__init__.py")]
    unneeded = ("definitions", "tracing", "schedules", "codegen", "tests")
    for source in (root, *(package for package in packages if package.name not in unneeded)):
        for path in (*source.glob("*.py"), *source.glob("*.json")):
            write_whole(folder / "convsmith" / path.relative_to(root), path.read_bytes())
    write_whole(folder / "run.py", _RUN.encode())


def export(
    specs: Sequence[Spec],
    target: Target,
    folder: Path,
    count: int,
    python: str | None = None,
    done: Callable[[Spec], None] = lambda spec: None,
) -> dict[str, Any]:
    """Up to `count` candidates for each kernel, the default first, within the size limit.

    With `python`, it holds the wheels that this version needs.
    """
    whole("candidates", count, 1, _MAX_CANDIDATES)
    if python is not None and not re.fullmatch(r"3\.[1-9][0-9]", python):
        raise InvalidValueError(f"wheels is {python!r}; expected a Python version such as 3.12.")
    for spec in specs:
        builder.check_supported(spec, target)
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FileError(f"The output {folder} is not empty; expected a new folder for the kit.")
    try:
        if python:
            wheels.download(folder, python, target.machine, for_gpu=target.sm > 0)
        _copy_package(folder)
        with tempfile.TemporaryDirectory() as work:
            shortlists = _shortlists(specs, target, Path(work), count, done)
            builder.build(specs, target, folder / ARTIFACT)
            # They are for C programs, and a copy of the kit would hold each library twice.
            for link in (folder / ARTIFACT).glob("libconvsmith_*.so"):
                link.unlink()
            kernels = _pack(shortlists, folder)
        write_document(folder / INDEX, "kit", FORMAT_VERSION, {"kernels": kernels})
    except BaseException:
        # Half a kit would only stand in the way of the next export.
        for part in (wheels.FOLDER, ARTIFACT, "convsmith", "candidates"):
            shutil.rmtree(folder / part, ignore_errors=True)
        (folder / "run.py").unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
        raise
    return {
        "path": str(folder.absolute()),
        "target": target.name,
        "candidates": sum(len(kernel["candidates"]) for kernel in kernels),
        "bytes": size_of(folder),
    }


def _shortlists(
    specs: Sequence[Spec], target: Target, work: Path, count: int, done: Callable[[Spec], None]
) -> dict[Spec, list[Candidate]]:
    """Each kernel's candidates, compiled into `work`. Choosing them leaves a core idle at times,
    so the kernel that the artifact needs is built into the cache meanwhile."""
    from ..tuning.estimate import shortlist

    shortlists = {}
    with closing(Compilers(target, work)) as compilers, ThreadPoolExecutor(1) as background:
        for spec in dict.fromkeys(spec.tuned_as for spec in specs):
            cached = background.submit(builder.kernel, spec, target)
            shortlists[spec] = shortlist(spec, compilers, count)
            cached.result()
            done(spec)
    return shortlists


def _pack(shortlists: Mapping[Spec, Sequence[Candidate]], folder: Path) -> list[dict[str, Any]]:
    """Write as many of each kernel's candidates as fit in its share of the kit."""
    kernels = []
    for number, (spec, candidates) in enumerate(shortlists.items()):
        room = (MAX_BYTES - _HEADROOM - size_of(folder)) // (len(shortlists) - number)
        packed = []
        for candidate in candidates:
            data = lzma.compress(candidate.library.read_bytes(), preset=2)
            if (room := room - len(data)) < 0:
                break
            packed.append(asdict(_Packed(digest(data), candidate.knobs)))
            write_whole(folder / "candidates" / f"{digest(data)}.xz", data)
        if not packed:
            raise FileError(
                f"{len(shortlists)} kernels need more than a kit's {MAX_BYTES} bytes; select fewer."
            )
        kernels.append({"spec": spec.to_json(), "candidates": packed})
    return kernels


def read_index(folder: Path) -> dict[Spec, list[_Packed]]:
    with document(folder / INDEX, "kit", FORMAT_VERSION) as data:
        return {
            Spec.from_json(kernel["spec"]): [
                _Packed(bytes.fromhex(item["sha256"]).hex(), dict(item["knobs"]))
                for item in (kernel["candidates"][0], *kernel["candidates"][1:])
            ]
            for kernel in data["kernels"]
        }


def _read(folder: Path, item: _Packed) -> bytes:
    path = folder / "candidates" / f"{item.sha256}.xz"
    if not path.is_file() or digest(data := path.read_bytes()) != item.sha256:
        raise FileError(
            f"The kit {folder} is damaged: {path.name} is missing or changed. Export it again."
        )
    return data


def verify(folder: Path) -> Artifact:
    """Check every file of a kit, and return its artifact."""
    for items in read_index(folder).values():
        for item in items:
            _read(folder, item)
    return open_artifact(folder / ARTIFACT)


def unpack(folder: Path, item: _Packed, work: Path) -> Candidate:
    library = work / f"{item.sha256}.so"
    with writing(library):
        library.write_bytes(lzma.decompress(_read(folder, item)))
    return Candidate(library, item.knobs)


def import_results(source: Path, destination: Path) -> list[Record]:
    """`source` is a measured kit, or its results file."""
    if source.is_dir() and not (source / RESULTS).exists():
        raise FileError(
            f"{source} has no {RESULTS}; expected a kit that `convsmith kit measure` has run on."
        )
    found = read_records(source / RESULTS if source.is_dir() else source)
    add_records(destination, found.records, found.trials)
    return found.records

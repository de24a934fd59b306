"""Tuning on a machine with no compiler: export candidates here, measure them there, import here.

A kit is a folder: kit.json, the candidates, an artifact of the current schedules, and a copy of
convsmith that run.py starts. Measuring it leaves results.json, which is a record file.
"""

from __future__ import annotations

import lzma
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..artifacts import builder
from ..artifacts.manifest import digest, read_manifest
from ..core.documents import document, write_document, write_whole, writing
from ..core.errors import FileError
from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Record, add_records, read_records
from .candidates import Compilers
from .measure import Candidate
from .runners import Contest, Runner
from .summary import Summary

FORMAT_VERSION = 1
INDEX, RESULTS, ARTIFACT = "kit.json", "results.json", "artifact"
MAX_BYTES = 50_000_000
# One more candidate, and the index, fit in this.
_HEADROOM = 2_000_000
_RUN = '''"""Check, tune and time this kit's kernels on this machine."""

import sys
from pathlib import Path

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
    done: Callable[[Spec], None] = lambda spec: None,
) -> dict[str, Any]:
    """Up to `count` candidates for each kernel, the default first, within the size limit."""
    from .search import Search

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileError(f"The output {folder} is not empty; expected a new folder for the kit.")
    distinct = list(dict.fromkeys(spec.tuned_as for spec in specs))
    builder.build(specs, target, folder / ARTIFACT)
    _copy_package(folder)
    kernels = []
    with tempfile.TemporaryDirectory() as work, closing(Compilers(target, Path(work))) as compilers:
        for number, spec in enumerate(distinct):
            room = (MAX_BYTES - _HEADROOM - size_of(folder)) // (len(distinct) - number)
            search, packed = Search(spec, target, count), []
            for candidate in compilers.many(spec, [search.default, *search.propose(count - 1)]):
                data = lzma.compress(candidate.library.read_bytes(), preset=2)
                if (room := room - len(data)) < 0:
                    break
                packed.append(_Packed(digest(data), candidate.knobs))
                write_whole(folder / "candidates" / f"{digest(data)}.xz", data)
            if not packed:
                shutil.rmtree(folder)
                raise FileError(
                    f"{len(specs)} kernels need more than a kit's {MAX_BYTES} bytes; select fewer."
                )
            kernels.append(
                {"spec": spec.to_json(), "candidates": [asdict(item) for item in packed]}
            )
            done(spec)
    write_document(folder / INDEX, "kit", FORMAT_VERSION, {"kernels": kernels})
    total = sum(len(kernel["candidates"]) for kernel in kernels)
    return {
        "path": str(folder.absolute()),
        "target": target.name,
        "candidates": total,
        "bytes": size_of(folder),
    }


def read_index(folder: Path) -> dict[Spec, list[_Packed]]:
    with document(folder / INDEX, "kit", FORMAT_VERSION) as data:
        return {
            Spec.from_json(kernel["spec"]): [
                _Packed(bytes.fromhex(item["sha256"]).hex(), dict(item["knobs"]))
                for item in (kernel["candidates"][0], *kernel["candidates"][1:])
            ]
            for kernel in data["kernels"]
        }


def _unpack(folder: Path, item: _Packed, work: Path) -> Candidate:
    path, library = folder / "candidates" / f"{item.sha256}.xz", work / f"{item.sha256}.so"
    if not path.is_file() or digest(data := path.read_bytes()) != item.sha256:
        raise FileError(
            f"The kit {folder} is damaged: {path.name} is missing or changed. Export it again."
        )
    with writing(library):
        library.write_bytes(lzma.decompress(data))
    return Candidate(library, item.knobs)


def measure(
    folder: Path, results: Path, budget: float, done: Callable[[Spec], None] = lambda spec: None
) -> list[Summary]:
    """Each kernel gets an equal share of `budget` seconds; candidates past it are left out."""
    index, artifact = read_index(folder), read_manifest(folder / ARTIFACT)
    deadline, summaries = time.monotonic() + budget, []
    with tempfile.TemporaryDirectory() as work, closing(Runner()) as runner:
        measured_on = runner.describe(artifact.target) | artifact.tools
        unpacked = {
            spec: [_unpack(folder, item, Path(work)) for item in items]
            for spec, items in index.items()
        }
        for number, (spec, candidates) in enumerate(unpacked.items()):
            stop = time.monotonic() + (deadline - time.monotonic()) / (len(index) - number)
            contest = Contest(spec, artifact.target, runner, candidates[0], measured_on)
            for candidate in candidates[1:]:
                if time.monotonic() < stop:
                    contest.try_out([candidate])
            by_knobs = {str(candidate.knobs): candidate for candidate in candidates}
            records = contest.records(lambda knobs: by_knobs[str(knobs)])  # noqa: B023
            add_records(results, records, contest.trials)
            summaries.append(Summary(spec, tuple(contest.trials), tuple(records)))
            done(spec)
    return summaries


def import_results(source: Path, destination: Path) -> list[Record]:
    """`source` is a measured kit, or its results file."""
    if source.is_dir() and not (source / RESULTS).exists():
        raise FileError(
            f"{source} has no {RESULTS}; expected a kit that `convsmith kit measure` has run on."
        )
    found = read_records(source / RESULTS if source.is_dir() else source)
    add_records(destination, found.records, found.trials)
    return found.records

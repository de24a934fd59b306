"""`build`, `inspect`, `snapshot` and `cache`."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..artifacts import builder, cache, wheels
from ..artifacts.manifest import Artifact, Entry, open_artifact, stem
from ..core import targets
from ..core.backends import CUDA
from ..core.child import LightChild
from ..core.documents import write_whole
from ..core.engine_calls import CALLS
from ..core.errors import InvalidValueError
from ..core.installation import cache_folder
from ..core.selection import Selection
from ..records import lookup
from .options import Report
from .shared import build_with_progress, progress, selected
from .tuning import tune


def _describe(artifact: Artifact, entries: Sequence[Entry]) -> Report:
    kernels = [{"name": e.spec.name, "fuse": e.spec.fuse, **e.to_json()} for e in entries]
    return {
        "path": str(artifact.folder),
        "target": artifact.target.name,
        "note": artifact.note,
        "tools": artifact.tools,
        "kernels": kernels,
    }


def build(
    selection: Selection,
    target: str,
    seconds: float | None,
    records: Path | None,
    out: Path | None,
    add: bool,
    replace: bool,
) -> Report:
    found = targets.resolve(target)
    specs = selection.specs(found)
    if add and replace:
        raise InvalidValueError("--add and --replace are both given; expected one of them.")
    if (add or replace) and not out:
        flag = "--add" if add else "--replace"
        raise InvalidValueError(f"{flag} is given with no --out; expected both.")
    others: builder.Others = "keep" if add else "drop" if replace else "refuse"
    if out:
        builder.check_output(out, specs, found, others)
    else:
        # Otherwise the artifact would be in a folder that ends with this process.
        cache.writable_root()
    if seconds:
        tune(selection, target, seconds, None, records, None)
    built = build_with_progress(specs, found, out, records, others)
    report = _describe(built.artifact, built.artifact.kernels)
    origins = {True: "cached", False: "built", None: "kept"}
    for entry, kernel in zip(built.artifact.kernels, report["kernels"], strict=True):
        kernel["origin"] = origins[built.was_cached.get(entry.spec)]
    return report | {"removed": built.removed}


def wheel(folder: Path, out: Path, name: str | None) -> Report:
    artifact = open_artifact(folder)
    path = wheels.pack(artifact, out, name)
    return {"path": str(path), "target": artifact.target.name, "kernels": len(artifact.kernels)}


def inspect(
    folder: Path,
    selection: Selection,
    show: str | None,
    length: int | None,
    call: str | None,
    shape: tuple[int, ...] | None,
    heads: int | None,
) -> Report:
    if length and shape:
        raise InvalidValueError("--length and --shape are both given; expected one of them.")
    flags = {"--length": length, "--call": call, "--shape": shape, "--heads": heads}
    for flag, value in flags.items():
        if value and show != "cost":
            raise InvalidValueError(f"{flag} is {value} with no --show cost; expected both.")
    artifact = open_artifact(folder)
    entries = selected(artifact, selection)
    if call and not (entries := [e for e in entries if e.spec.op in CALLS[call].ops]):
        raise InvalidValueError(
            f"--call is {call}, for which no kernel is selected; expected one whose op is "
            f"{' or '.join(CALLS[call].ops)}."
        )
    report: Report = _describe(artifact, entries) | {"show": show}
    measured = {s.measured_on["device"] for e in entries for s in e.schedules if s.measured_on}
    report["other_devices"] = sorted(measured - {lookup.local_device(artifact.target)})
    kernels = zip(entries, report["kernels"], strict=True)
    if show == "cost":
        from ..tuning.counting import costs, workload

        with LightChild() as child:
            for entry, kernel in kernels:
                (cost,) = costs(
                    artifact, entry, [workload(entry.spec, length, call, shape, heads)], child
                )
                kernel["cost"] = asdict(cost)
    elif show in ("source", "asm") and artifact.target.backend == CUDA:
        for entry, kernel in kernels:
            kernel["listing"] = artifact.path(entry, "ptx" if show == "asm" else show).read_text()
    elif show and show != "schedule":
        if artifact.tools.get("generator") != builder.generator_digest():
            report["note"] = "Another version built this artifact; the listings are this version's."
        for entry, kernel in kernels:
            kernel["listing"] = builder.listing(entry.spec, artifact.target, entry.schedules, show)
    return report


def snapshot(folder: Path, selection: Selection, target: str, show: str, update: bool) -> Report:
    """Compare the kernels that this source generates with those kept in `folder`."""
    found, kernels, sources = targets.resolve(target), [], lookup.sources()
    specs = selection.specs(found)
    with progress("generated", len(specs)) as advance:
        for spec in specs:
            builder.check_supported(spec, found)
            path = folder / f"{stem(spec)}-{found.name}.{show}"
            text = builder.listing(spec, found, lookup.schedules_for(spec, found, sources), show)
            old = path.read_text() if path.is_file() else None
            lines = difflib.unified_diff(
                (old or text).splitlines(), text.splitlines(), str(path), "now", lineterm=""
            )
            state = "new" if old is None else "same" if old == text else "changed"
            kernels.append({"name": spec.title, "state": state, "diff": "\n".join(lines)})
            if old is None or update:
                write_whole(path, text.encode())
            advance(spec)
    return {"path": str(folder), "kernels": kernels}


def cache_list() -> Report:
    kernels = []
    for artifact in cache.entries():
        size = sum((artifact.folder / name).stat().st_size for name in artifact.sha256)
        facts = {"target": artifact.target.name, "bytes": size}
        kernels += [each | facts for each in _describe(artifact, artifact.kernels)["kernels"]]
    return {"path": str(cache_folder()), "kernels": kernels}


def cache_clear() -> Report:
    return {"path": str(cache_folder()), "removed": cache.clear()}

"""`kit export`, `kit measure` and `kit import`."""

from __future__ import annotations

from pathlib import Path

from ..core import targets
from ..core.documents import write_document
from ..core.selection import Selection
from ..records import lookup
from .shared import Report, progress


def kit_export(selection: Selection, target: str, out: Path, candidates: int) -> Report:
    from ..tuning import kit

    found = targets.resolve(target)
    specs = selection.specs(found)
    with progress("exported", len({spec.tuned_as for spec in specs})) as advance:
        return kit.export(specs, found, out, candidates, advance)


def kit_measure(folder: Path, out: Path | None, budget: float, full: bool) -> Report:
    from ..tuning import acceptance, kit

    results = out or folder / kit.RESULTS
    count = len(kit.read_index(folder))
    checks = acceptance.accept(folder / kit.ARTIFACT) if full else {}
    ok = all(part.get("ok", True) for part in checks.values())
    if full:
        write_document(results.with_name("report.json"), "kit report", 1, {"ok": ok, **checks})
    with progress("measured", count) as advance:
        summaries = kit.measure(folder, results, budget, advance) if ok else []
    return {
        "ok": ok,
        "records": str(results),
        "kernels": [s.to_json() for s in summaries],
        **checks,
    }


def kit_import(source: Path, records: Path | None) -> Report:
    from ..tuning import kit

    path = records or lookup.user_file()
    return {"records": str(path), "imported": len(kit.import_results(source, path))}

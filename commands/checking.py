"""`compare` and `bench`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..artifacts import builder
from ..artifacts.manifest import open_artifact
from ..bench import run, workloads
from ..core import targets
from ..core.backends import CUDA
from ..core.engine_calls import CALLS
from ..core.errors import InvalidValueError
from ..core.parser import parse
from ..core.selection import Selection
from ..core.spec import CAUSAL_OPS, Spec
from .options import Report
from .shared import build_with_progress, progress, selected

_MAX_CHANNELS = 1 << 18
_TVM_TRIALS = 32


def _require_checkable(selection: Selection) -> None:
    """Before anything is built."""
    from ..verify.cases import require_checkable

    if selection.model and selection.model.channels > _MAX_CHANNELS:
        raise InvalidValueError(
            f"The model has {selection.model.channels} channels; expected at most {_MAX_CHANNELS}."
        )
    for text in selection.formulas:
        formula = parse(text)
        if (channels := formula.channels or formula.channel_multiple) > _MAX_CHANNELS:
            raise InvalidValueError(
                f"The formula needs {channels} channels; expected at most {_MAX_CHANNELS}."
            )
    for spec in selection.exact:
        require_checkable(spec)


def compare(
    folder: Path | None,
    selection: Selection,
    target: str,
    source: Path | None,
    emulate: bool,
    scalar: bool,
) -> Report:
    from ..verify import compare as comparing

    _require_checkable(selection)
    inputs = comparing.read_inputs(source) if source else None

    def fitted(spec: Spec) -> Spec:
        return comparing.spec_for_inputs(spec, inputs) if inputs else spec

    if folder:
        artifact = open_artifact(folder)
        entries = selected(artifact, selection)
    else:
        found = targets.resolve(target)
        specs = list(dict.fromkeys(map(fitted, selection.specs(found))))
        artifact = build_with_progress(specs, found).artifact
        entries = list(artifact.kernels)
    if inputs:
        entries = [e for e in entries if e.spec.op in CAUSAL_OPS and fitted(e.spec) == e.spec]
        if not entries:
            wanted = fitted(Spec.of("forward")).name
            raise InvalidValueError(
                f"{artifact.folder} has no kernel for the input; expected one like {wanted}."
            )
    channels = selection.model.channels if selection.model else None
    scalar_kernel = (lambda spec: builder.kernel(spec, artifact.target, ())) if scalar else None
    with progress("compared", len(entries)) as advance:
        results = comparing.compare(
            artifact, entries, emulate, channels, inputs, scalar_kernel, advance
        )
    ok = all(result.ok for result in results)
    return {
        "ok": ok,
        "emulated": emulate,
        "target": artifact.target.name,
        "cases": [r.to_json() for r in results],
    }


def bench(
    folder: Path | None,
    selection: Selection,
    target: str,
    threads: int | None,
    suite: str,
    tvm: bool,
    tvm_trials: int | None,
    calls: Sequence[str],
    seed: int,
) -> Report:
    _require_checkable(selection)
    artifact, specs = open_artifact(folder) if folder else None, None
    found = artifact.target if artifact else targets.resolve(target)
    targets.require_runnable(found)
    counts = [threads] if threads else found.backend.thread_counts()
    counts = {"quick": counts[-1:], "headline": counts[-1:], "watched": counts[:1]}.get(
        suite, counts
    )
    if suite in ("awkward", "watched"):
        if artifact or calls or selection != Selection():
            raise InvalidValueError(
                f"suite is {suite}, which has its own calls; expected no selection."
            )
        with progress("timed", None) as advance:
            return run.race(suite, seed, found, counts, advance)
    if artifact:
        specs = [entry.spec for entry in selected(artifact, selection)]
        selection = Selection(model=selection.model, exact=tuple(specs))
    elif selection != Selection():
        specs = selection.specs(found)
    if calls:
        if suite != "quick":
            raise InvalidValueError(f"suite is {suite}; expected none beside --call.")
        if not artifact:
            ops = dict.fromkeys(op for name in calls for op in CALLS[name].ops)
            specs = replace(selection, ops=selection.ops or tuple(ops)).specs(found)
        chosen = [*dict.fromkeys(w for spec in specs or () for w in workloads.named(spec, calls))]
    else:
        chosen = workloads.workloads(suite, selection, specs, found.backend)
    if not chosen:
        wanted = f"the call {', '.join(calls)}" if calls else f"the suite {suite}"
        raise InvalidValueError(f"The selection matches no workload of {wanted}.")
    if not artifact:
        needed = [w.spec for w in chosen]
        if suite != "sweep":
            needed += [replace(spec, op="forward") for spec in needed if spec.op == "backward"]
            baselines = (workloads.baseline(w, found.backend == CUDA) for w in chosen)
            needed += [w.spec for w in baselines if w]
        artifact = build_with_progress(list(dict.fromkeys(needed)), found).artifact
    if suite == "sweep":
        with progress("timed", len(chosen) * len(counts) * len(run.SWEPT_AXES)) as advance:
            return run.sweep(chosen, found, counts, artifact, advance)
    with progress("timed", len(chosen) * len(counts)) as advance:
        trials = tvm_trials or (_TVM_TRIALS if tvm else 0)
        report = run.bench(chosen, found, counts, artifact, advance, trials)
    if suite == "headline" and specs is None:
        with progress("timed", None) as advance:
            awkward = run.race("awkward", seed, found, counts, advance)
        report |= {"awkward": awkward["cases"], "ok": report["ok"] and awkward["ok"]}
    return report

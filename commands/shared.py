"""What the commands share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from ..artifacts import builder
from ..artifacts.manifest import Artifact, Entry
from ..core import targets
from ..core.errors import InvalidValueError
from ..core.selection import Selection
from ..core.spec import Spec
from .options import Report


@contextmanager
def progress(verb: str, total: int | None) -> Iterator[Callable[..., None]]:
    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(verb, total=total)

        def advance(item: Spec | Report, text: str = "", verb: str = verb) -> None:
            title = item.title if isinstance(item, Spec) else item["name"]
            print(f"{verb} {title} {text}".rstrip(), file=sys.stderr)
            bar.advance(task)

        yield advance


def build_with_progress(
    specs: Sequence[Spec],
    target: targets.Target,
    out: Path | None = None,
    records: Path | None = None,
    others: builder.Others = "refuse",
) -> builder.Built:
    with progress("built", len(specs)) as advance:

        def done(spec: Spec, was_cached: bool) -> None:
            advance(spec, verb="cached" if was_cached else "built")

        return builder.build(specs, target, out, records, done, others)


def selected(artifact: Artifact, selection: Selection) -> list[Entry]:
    if entries := [entry for entry in artifact.kernels if selection.admits(entry.spec)]:
        return entries
    names = ", ".join(entry.spec.title for entry in artifact.kernels)
    raise InvalidValueError(
        f"The selection matches no kernel in {artifact.folder}; expected one of {names}."
    )

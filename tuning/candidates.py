"""Compiling candidates, on all cores."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..artifacts.builder import compile_kernel
from ..artifacts.compiler import Compiler
from ..core.child import Child, Pool
from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Schedule
from .measure import Candidate

# Each compiler holds hundreds of MB.
_MAX_COMPILERS = 8


class Compilers:
    def __init__(self, target: Target, folder: Path) -> None:
        self.target = target
        self.folder = folder
        self._pool = Pool(_MAX_COMPILERS, Compiler)
        self.count = self._pool.size
        self._built: dict[object, Candidate] = {}

    def one(self, spec: Spec, knobs: Mapping[str, int]) -> Candidate:
        return self.many(spec, [knobs])[0]

    def many(self, spec: Spec, points: Sequence[Mapping[str, int]]) -> list[Candidate]:
        def build(child: Child, knobs: Mapping[str, int]) -> Candidate:
            key = spec, frozenset(knobs.items())
            if key not in self._built:
                folder = Path(tempfile.mkdtemp(dir=self.folder))
                schedules = [Schedule(0, dict(knobs))]
                artifact = compile_kernel(spec, self.target, schedules, folder, child)
                (entry,) = artifact.kernels
                log = artifact.path(entry, "log") if "log" in entry.files else None
                self._built[key] = Candidate(artifact.path(entry), entry.schedules[0].knobs, log)
            return self._built[key]

        return self._pool.map(build, points)

    def close(self) -> None:
        self._pool.close()

"""Compiling candidates, one child process for each core."""

from __future__ import annotations

import os
import queue
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..artifacts.builder import compile_kernel
from ..artifacts.manifest import Schedule
from ..core.child import Child, LightChild
from ..core.spec import Spec
from ..core.targets import Target
from .measure import Candidate


class Compilers:
    def __init__(self, target: Target, folder: Path) -> None:
        self.target, self.folder = target, folder
        self.count = min(len(os.sched_getaffinity(0)), 8)
        self._children = [LightChild() for _ in range(self.count)]
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for child in self._children:
            self._idle.put(child)
        self._built: dict[object, Candidate] = {}

    def one(self, spec: Spec, knobs: dict[str, int]) -> Candidate:
        key = spec, tuple(sorted(knobs.items()))
        if key not in self._built:
            child, folder = self._idle.get(), Path(tempfile.mkdtemp(dir=self.folder))
            try:
                artifact = compile_kernel(
                    spec, self.target, [Schedule(0, knobs)], folder, child.call
                )
            finally:
                self._idle.put(child)
            (entry,) = artifact.kernels
            log = artifact.path(entry, "log") if "log" in entry.files else None
            self._built[key] = Candidate(artifact.path(entry), entry.schedules[0].knobs, log)
        return self._built[key]

    def many(self, spec: Spec, points: Sequence[dict[str, int]]) -> list[Candidate]:
        with ThreadPoolExecutor(self.count) as pool:
            return list(pool.map(lambda knobs: self.one(spec, knobs), points))

    def close(self) -> None:
        for child in self._children:
            child.close()

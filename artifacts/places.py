"""The artifacts that a process searches by itself: those that it is told of, then its wheels."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..core import targets
from ..core.backends import CPU, CUDA
from ..core.errors import FileError, MachineError
from ..core.spec import SAME_BITS_OPS, Spec
from . import builder, wheels
from .manifest import Artifact, open_artifact, read_manifest


@functools.lru_cache(64)
def _remembered(read: Callable[[Path], Artifact], folder: Path, stamps: object) -> Artifact:
    return read(folder)


@dataclass(frozen=True)
class Place:
    """A folder of CONVSMITH_ARTIFACTS, or else that of the installed `package`."""

    folder: Path
    package: str | None = None

    def manifest(self) -> Artifact:
        return self._read(read_manifest)

    def open(self) -> Artifact:
        return self._read(open_artifact)

    def _read(self, read: Callable[[Path], Artifact]) -> Artifact:
        """It is read again only when one of its files has changed."""
        try:
            stats = {path.name: path.stat() for path in self.folder.iterdir()}
        except OSError:
            stats = {}
        stamps = frozenset((n, s.st_ino, s.st_size, s.st_ctime_ns) for n, s in stats.items())
        try:
            return _remembered(read, self.folder, stamps)
        except FileError as error:
            if self.package:
                raise FileError(f"The package {self.package} cannot be used. {error}") from None
            raise


def named() -> list[Place]:
    folders = os.environ.get("CONVSMITH_ARTIFACTS", "").split(os.pathsep)
    return [Place(Path(folder).absolute()) for folder in folders if folder]


def installed() -> tuple[list[Place], dict[Place, FileError]]:
    """The wheels, the most demanding first and then by name; and those that cannot be read."""
    demands, unreadable = {}, {}
    for package, folder in wheels.installed():
        place = Place(folder, package)
        try:
            target = place.manifest().target
            demands[place] = target.sm, len(target.requires)
        except FileError as error:
            unreadable[place] = error
    return sorted(demands, key=demands.__getitem__, reverse=True), unreadable


def runs_on(place: Place, device: int | None) -> bool:
    target = place.manifest().target
    try:
        if target.backend == (CPU if device is None else CUDA):
            targets.require_runnable(target, device or 0)
            return True
    except MachineError:
        pass
    return False


def _ops_of_layer(place: Place, spec: Spec) -> set[str]:
    """The operations in `place` that must give the bits that `spec` gives."""

    def layer(each: Spec) -> object:
        return each.op in SAME_BITS_OPS, each.fuse, each.dtype, each.width, each.dilation

    alike = {e.spec.op for e in place.manifest().kernels if layer(e.spec) == layer(spec)}
    return alike & set(SAME_BITS_OPS)


@dataclass(frozen=True)
class Search:
    """Where a kernel is looked for once no named artifact has it."""

    wheels: list[Place]
    # For the cache and the compiler.
    target: targets.Target
    # These round otherwise, so they serve only what cannot be compiled.
    other_wheels: list[Place]


def search(spec: Spec, device: int | None) -> Search:
    """The first artifact that has any of a layer's kernels sets the target for the rest of them.

    Otherwise its prefill and its decode could differ in their last bits.
    """

    def arithmetic(place: Place) -> object:
        return place.manifest().target, place.manifest().tools.get("generator")

    def is_stale_half(place: Place) -> bool:
        """Its other half would have to come from this version's generator."""
        return (
            len(_ops_of_layer(place, spec) & {"forward", "update"}) == 1
            and place.manifest().tools.get("generator") != builder.generator_digest()
            and not builder.obstacle(place.manifest().target)
        )

    usable = [p for p in installed()[0] if runs_on(p, device) and not is_stale_half(p)]
    for first in (*named(), *usable):
        if _ops_of_layer(first, spec) and runs_on(first, device):
            alike = [place for place in usable if arithmetic(place) == arithmetic(first)]
            return Search(alike, first.manifest().target, [p for p in usable if p not in alike])
    return Search(usable, host(device), [])


def host(device: int | None) -> targets.Target:
    return targets.host_cpu() if device is None else targets.host_gpu(device)

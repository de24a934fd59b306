"""Where kernels come from: one artifact, or else named artifacts, the cache and the compiler."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..artifacts import builder, places
from ..artifacts.manifest import Artifact, open_artifact
from ..core import targets
from ..core.errors import Error, FileError, InvalidValueError, MissingKernelError
from ..core.installation import require_linux
from ..core.spec import LAYOUTS, Spec
from . import calls, plans
from .library import Kernel
from .requests import Need

_LOG = logging.getLogger("convsmith")


class Source(ABC):
    """It looks for each kernel once."""

    def __init__(self) -> None:
        self.found: dict[Need, Kernel] = {}
        # What has been asked for, in order, since `warmup` last cleared it.
        self.asked: dict[Need, None] = {}
        self.entry = functools.cache(self._entry)

    @abstractmethod
    def find(self, need: Need) -> Kernel: ...

    def provide(self, need: Need) -> Kernel:
        self.asked[need] = None
        if need not in self.found:
            self.found[need] = self.find(need)
        return self.found[need]

    def _entry(self, op: str, formula: str | None = None) -> calls.Generated:
        """The function that runs an operation on any arrays."""
        return calls.entry(plans.operation(op, formula), self.provide, calls.Caller())


def _first_match(artifacts: Sequence[Artifact], need: Need) -> Kernel | None:
    for artifact in artifacts:
        if artifact.target.backend == need.backend:
            matching = [entry for entry in artifact.kernels if need.met_by(entry.spec)]
            if matching:
                targets.require_runnable(artifact.target, need.device or 0)
                return Kernel(artifact, max(matching, key=lambda entry: entry.spec == need.spec()))
    return None


class OneArtifact(Source):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        require_linux()
        self.folder = folder
        self.artifact = open_artifact(folder)
        targets.require_cpu(self.artifact.target)
        self.artifact.target.backend.require_driver()
        # Now, so that a later build into the same folder cannot take the files away.
        for entry in self.artifact.kernels:
            Kernel(self.artifact, entry)

    def __reduce__(self) -> tuple[object, ...]:
        return OneArtifact, (self.artifact.folder,)

    def find(self, need: Need) -> Kernel:
        if found := _first_match([self.artifact], need):
            return found
        backend = self.artifact.target.backend
        if backend != need.backend:
            where = "cpu" if need.device is None else f"cuda:{need.device}"
            raise InvalidValueError(
                f"x is on {where}; expected {backend.name}, which {self.folder} was built for."
            )
        raise MissingKernelError(
            f"{self.folder} has no kernel {need.spec().title}. Add it, and load the folder again: "
            f"{need.build_line(self.artifact.target.name, self.artifact.folder)}"
        )


class Environment(Source):
    """The artifacts in CONVSMITH_ARTIFACTS, then installed wheels, the cache and the compiler."""

    def __init__(self) -> None:
        super().__init__()
        self._compiled, self._seconds = 0, 0.0

    def __reduce__(self) -> str:
        return "ENVIRONMENT"

    def find(self, need: Need) -> Kernel:
        if found := _built(need):
            return found
        search = places.search(need.spec(), need.device)
        if not (obstacle := builder.obstacle(search.target)):
            (artifact,) = self._compile([need])
            return Kernel(artifact, artifact.kernels[0])
        host = places.host(need.device)
        line = need.build_line(None if search.target == host else search.target.name)
        if found := _first_in(search.other_wheels, need) or _cached(need, host):
            _LOG.warning(
                "%s is from another target or version than the rest of its layer, so their last "
                "bits may differ. %s Build one that agrees with: %s",
                *(found.path, obstacle, line),
            )
            return found
        damage = "".join(f" {error}" for error in places.installed()[1].values())
        raise MissingKernelError(
            f"No kernel {need.spec().title} is built.{damage} {obstacle} Build it with: {line}"
        )

    def provide_for_training(self, need: Need) -> Kernel:
        """Its gradients' kernels are compiled meanwhile, on other cores."""
        if need not in self.found and not _built(need):
            self.prepare([need, *need.gradients()])
        return self.provide(need)

    def prepare(self, needs: Iterable[Need], done: Callable[[Spec], None] | None = None) -> None:
        """Compile side by side whichever of these kernels are not built yet.

        It raises nothing: a kernel that cannot be had is the error of the call that needs it.
        With `done`, which hears of each compiled kernel, the caller shows the progress itself.
        """
        with contextlib.suppress(Error):
            missing = [need for need in needs if need not in self.found and not _built(need)]
            if missing := [need for need in missing if not builder.obstacle(_target(need))]:
                self._compile(missing, done)

    def _compile(
        self, needs: Sequence[Need], done: Callable[[Spec], None] | None = None
    ) -> list[Artifact]:
        orders = [*dict.fromkeys(builder.Order(need.spec(), _target(need)) for need in needs)]
        if done:
            return builder.kernels(orders, done)
        _LOG.warning("convsmith is compiling %s, once.", " and ".join(o.spec.title for o in orders))
        start = time.monotonic()
        artifacts = builder.kernels(orders)
        self._compiled += len(orders)
        self._seconds += time.monotonic() - start
        if self._compiled > 1:
            _LOG.warning(
                "convsmith has compiled %d kernels in %.0f s. convsmith.warmup(model, *inputs) "
                "builds a model's kernels ahead, on every core.",
                self._compiled,
                self._seconds,
            )
        return artifacts


def _target(need: Need) -> targets.Target:
    return places.search(need.spec(), need.device).target


def _built(need: Need) -> Kernel | None:
    require_linux()
    if found := _first_match([place.open() for place in places.named()], need):
        return found
    search = places.search(need.spec(), need.device)
    return _first_in(search.wheels, need) or _cached(need, search.target)


def _first_in(wheels: Sequence[places.Place], need: Need) -> Kernel | None:
    """A damaged wheel is an error only if it alone has the kernel."""
    errors = []
    for place in wheels:
        if any(need.met_by(entry.spec) for entry in place.manifest().kernels):
            try:
                return _first_match([place.open()], need)
            except FileError as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return None


def _cached(need: Need, target: targets.Target) -> Kernel | None:
    for layout in [need.layout] if need.layout else [None, *LAYOUTS]:
        if artifact := builder.cached(need._replace(layout=layout).spec(), target):
            return Kernel(artifact, artifact.kernels[0])
    return None


ENVIRONMENT = Environment()

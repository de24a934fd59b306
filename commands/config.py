"""`config`."""

from __future__ import annotations

import importlib.metadata
import os
import platform

from .. import __version__
from ..artifacts import builder, cache, places
from ..core.errors import Error
from ..core.installation import cache_folder
from .options import Report

_PACKAGES = ("torch", "apache-tvm", "apache-tvm-ffi", "nvidia-cuda-nvrtc", "transformers")
_VARIABLES = ("ARTIFACTS", "CACHE", "COMPILER", "CUDA", "ENGINES", "JIT")


def _source(place: places.Place) -> Report:
    found = {"source": place.package or "CONVSMITH_ARTIFACTS", "path": str(place.folder)}
    try:
        artifact = place.open()
    except Error as error:
        return found | {"kernels": [], "note": str(error)}
    runs = any(places.runs_on(place, device) for device in (None, 0))
    note = f"for {artifact.target.name}" + ("" if runs else ", which does not run here")
    return found | {"kernels": [entry.spec.title for entry in artifact.kernels], "note": note}


def config() -> Report:
    try:
        targets = [places.host(None), places.host(0)]
    except Error:
        targets = [places.host(None)]
    wheels, unreadable = places.installed()
    sources = [_source(place) for place in (*places.named(), *wheels, *unreadable)]
    cached = [e.spec.title for a in cache.entries() if a.target in targets for e in a.kernels]
    sources.append({"source": "the cache", "path": str(cache_folder()), "kernels": cached})
    sources += [
        {"source": f"the compiler, for {each.name}", "note": builder.obstacle(each) or "ready"}
        for each in targets
    ]
    installed = {n: next(iter(importlib.metadata.distributions(name=n)), None) for n in _PACKAGES}
    return {
        "versions": {"convsmith": __version__, "python": platform.python_version()}
        | {name: found and found.version for name, found in installed.items()},
        "devices": {target.name: target.backend.device_name() for target in targets},
        "variables": {f"CONVSMITH_{n}": os.environ.get(f"CONVSMITH_{n}") for n in _VARIABLES},
        "sources": sources,
    }

"""Building through another environment's convsmith, which CONVSMITH_COMPILER names."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from .. import __version__
from ..core.errors import MachineError
from .manifest import Artifact, open_artifact

VARIABLE = "CONVSMITH_COMPILER"
# The other environment must neither pass the work on nor import this one's packages.
_DROPPED = (VARIABLE, "PYTHONPATH", "PYTHONHOME")
_ADVICE = "Install both environments from the same source."


def _run(cache: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    kept = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    try:
        return subprocess.run(
            [os.path.expanduser(os.environ[VARIABLE]), *arguments],
            env=kept | {"CONVSMITH_CACHE": str(cache)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise _refusal(
            f"cannot be run ({error.strerror}); expected a convsmith executable."
        ) from None


def _refusal(problem: str) -> MachineError:
    return MachineError(f"{VARIABLE} is {os.environ[VARIABLE]!r}, which {problem}")


def build(request: dict[str, Any], cache: Path) -> Artifact:
    """Have the other convsmith run `builder.serve_request`, with this `cache`."""
    wanted, found = f"convsmith, version {__version__}", _run(cache, "--version").stdout.strip()
    if found != wanted:
        raise _refusal(f"gives the version {found[:100]!r}; expected {wanted!r}. {_ADVICE}")
    done = _run(cache, "compile", json.dumps(request))
    if "No such command" in done.stderr:
        raise _refusal(f"is a version too old to build for another environment. {_ADVICE}")
    if done.returncode or not done.stdout.strip():
        raise _refusal(f"failed. {done.stderr.strip().removeprefix('Error: ')[-2000:]}")
    return open_artifact(Path(done.stdout.splitlines()[-1]))


def require_same_generator(theirs: str, ours: str) -> None:
    """Another generator's kernels may take other arguments, and have other keys in the cache."""
    if theirs != ours:
        raise MachineError(
            f"Its kernel generator has the version {ours}; expected {theirs}. {_ADVICE}"
        )

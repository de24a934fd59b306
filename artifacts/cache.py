"""The user's cache: one small artifact for each kernel that has been built."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from ..core.documents import writing
from ..core.errors import FileError
from ..core.installation import cache_folder
from .manifest import Artifact, open_artifact


def writable_root() -> Path:
    with writing(cache_folder() / "kernels" / "any"):
        tempfile.TemporaryFile(dir=cache_folder() / "kernels").close()
    return cache_folder()


def lookup(key: str, base: Path | None = None) -> Artifact | None:
    """A damaged entry counts as a missing one."""
    try:
        return open_artifact((base or cache_folder()) / "kernels" / key)
    except (FileError, OSError):
        return None


def store(key: str, fill: Callable[[Path], None], base: Path | None = None) -> Artifact:
    """Have `fill` write the entry, unless another process gets there first."""
    entry = (base or cache_folder()) / "kernels" / key
    with writing(entry), filelock.FileLock(entry.with_name(f".{key}.lock")):
        if found := lookup(key, base):
            return found
        for leftover in (entry, *entry.parent.glob(f".{key}.staging*")):
            shutil.rmtree(leftover, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{key}.staging", dir=entry.parent))
        try:
            fill(staging)
            staging.chmod(0o755)
            staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return open_artifact(entry)


def entries() -> list[Artifact]:
    found = (lookup(path.name) for path in sorted(cache_folder().glob("kernels/[!.]*")))
    return [artifact for artifact in found if artifact]


def clear() -> int:
    """Remove the built kernels, and say how many there were. Tuning records stay."""
    count = len(entries())
    for folder in ("kernels", "selections", "emulator"):
        with writing(cache_folder() / folder), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(cache_folder() / folder)
    return count

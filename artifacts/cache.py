"""The user's cache: one small artifact for each kernel that has been built."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..core.c_interface import HEADER
from ..core.documents import locked, writing
from ..core.errors import FileError
from ..core.installation import cache_folder
from ..core.spec import OPS
from .assemble import is_stable_name
from .manifest import KERNEL_FILE, MANIFEST, Artifact, open_artifact

# The cache may be a folder that holds other things, so it knows its own by their exact names.
_DIGEST = re.compile("[0-9a-f]{16}")
_KEY = re.compile(rf"({'|'.join(OPS)})-[\w-]+-{_DIGEST.pattern}")
_FILES = (MANIFEST, HEADER, "libcuda.so.1", "libcuda.so.lock")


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


@contextlib.contextmanager
def _holding(entry: Path) -> Iterator[None]:
    """Hold an entry's lock, and remove what a killed build left of it."""
    # Not at the top: loading an artifact needs no such package.
    import filelock

    with writing(entry), filelock.FileLock(entry.with_name(f".{entry.name}.lock")):
        for leftover in entry.parent.glob(f".{entry.name}.staging*"):
            shutil.rmtree(leftover, ignore_errors=True)
        yield


def store(key: str, fill: Callable[[Path], None], base: Path | None = None) -> Artifact:
    """Have `fill` write the entry, unless another process gets there first."""
    entry = (base or cache_folder()) / "kernels" / key
    with _holding(entry):
        if found := lookup(key, base):
            return found
        shutil.rmtree(entry, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{key}.staging", dir=entry.parent))
        try:
            fill(staging)
            staging.chmod(0o755)
            staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return open_artifact(entry)


def _keys() -> list[str]:
    """Of the entries, and of the builds that left only a lock or a staging folder."""
    names = (path.name.lstrip(".").partition(".")[0] for path in cache_folder().glob("kernels/*"))
    return sorted(set(filter(_KEY.fullmatch, names)))


def entries() -> list[Artifact]:
    return list(filter(None, map(lookup, _keys())))


def _remove(folder: Path) -> None:
    """The folder stays if anything else is in it."""
    if folder.is_dir() and not folder.is_symlink():
        for path in folder.iterdir():
            if path.name in _FILES or KERNEL_FILE.fullmatch(path.name) or is_stable_name(path):
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


def clear() -> int:
    """Remove the built kernels, and say how many there were. Tuning records stay."""
    count, root = len(entries()), cache_folder()
    keyed = [root / "kernels" / key for key in _keys()]
    others = [*root.glob("selections/*"), *root.glob("emulator/*")]
    others = [path for path in others if _DIGEST.fullmatch(path.name) and path.is_dir()]
    for entry in keyed:
        with _holding(entry):
            _remove(entry)
            entry.with_name(f".{entry.name}.lock").unlink(missing_ok=True)
    for folder in others:
        with locked(folder):
            _remove(folder)
    for parent in {path.parent for path in (*keyed, *others)}:
        with contextlib.suppress(OSError):
            parent.rmdir()
    return count

"""Versioned JSON documents, read with care and written whole or not at all."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import __version__
from .errors import FileError, NewerFormatError

MAX_BYTES = 64 << 20


def read_json(path: Path, what: str) -> Any:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise FileError(f"The {what} {path} has {size} bytes; expected at most {MAX_BYTES}.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(f"The {what} {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"The {what} {path} is damaged; expected JSON ({error}).") from None


@contextmanager
def document(path: Path, kind: str, version: int) -> Iterator[dict[str, Any]]:
    """The content of a file of any version up to `version`.

    Whatever the body finds missing or malformed counts as damage.
    """
    data = read_json(path, kind)
    if not isinstance(data, dict) or data.get("kind") != f"convsmith {kind}":
        raise FileError(f"{path} is damaged or another program's; expected a convsmith {kind}.")
    found = data.get("format_version")
    if type(found) is int and found > version:
        raise NewerFormatError(
            f"The {kind} {path} has format version {found}, and this convsmith ({__version__}) "
            f"reads up to {version}. It needs a release that reads version {found}; it was written "
            f"by convsmith {data.get('written_by')}."
        )
    try:
        if type(found) is not int or found < 1:
            raise ValueError(f"format_version is {found!r}")
        yield data
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FileError(f"The {kind} {path} is damaged: {cause}") from None


def write_document(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    header = {"kind": f"convsmith {kind}", "format_version": version, "written_by": __version__}

    def text(value: Any) -> str:
        # One list entry per line keeps large files short and their diffs readable.
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    fields = (f" {json.dumps(key)}: {text(value)}" for key, value in (header | content).items())
    write_whole(path, ("{\n" + ",\n".join(fields) + "\n}\n").encode())


def began_as(path: Path, kind: str) -> bool:
    """Whether a file that cannot be read is what remains of a document of this kind."""
    start = f'{{"kind":"convsmith{kind}"'.replace(" ", "").encode()
    with suppress(OSError), path.open("rb") as file:
        return start.startswith(b"".join(file.read(128).split())[: len(start)])
    return False


def write_whole(path: Path, data: bytes) -> None:
    """A file that is there keeps its mode, and if it has this content already, its date."""
    staging = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with writing(path):
        if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
            return
        try:
            with staging.open("xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, staging)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            staging.replace(path)
        finally:
            staging.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a folder, and wait for any other command that writes there. No lock file is left."""
    # Not at the top: another system must get as far as being told that it is not supported.
    import fcntl

    with writing(folder):
        folder.mkdir(exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder that holds `path`, and report a failure to write there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise FileError(f"{path} cannot be written: {error.strerror or error}.") from None

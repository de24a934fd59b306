"""Gathering kernels into a folder that the user named."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..core import c_interface
from ..core.documents import write_whole, writing
from ..core.errors import FileError, NewerFormatError
from ..core.spec import Spec
from .manifest import MANIFEST, Artifact, digest, read_manifest


def previous_files(folder: Path) -> dict[str, str]:
    """What an earlier build wrote into `folder`. Refuses a folder that is not safe to build in."""
    if folder.exists() and not folder.is_dir():
        raise FileError(f"The output {folder} is a file; expected a folder.")
    header = folder / c_interface.HEADER
    with contextlib.suppress(OSError):
        if not header.read_bytes().startswith(c_interface.BANNER.encode()):
            raise FileError(
                f"{header} is not convsmith's. It was left alone: remove it, or choose another "
                "folder."
            )
    if not (folder / MANIFEST).exists():
        return {}
    try:
        return read_manifest(folder).sha256
    except NewerFormatError:
        raise
    except FileError as error:
        with contextlib.suppress(OSError), (folder / MANIFEST).open("rb") as file:
            if b'"convsmith artifact' in file.read(64):
                return {}
        raise FileError(
            f"{error} It was left alone: remove it, or choose another folder."
        ) from None


def assemble(parts: Sequence[Artifact], folder: Path) -> Artifact:
    """Copy the kernels of `parts` into one artifact.

    Files are named by their content and the manifest is replaced last, so the folder holds the
    old artifact or the new one at every moment.
    """
    previous = previous_files(folder)
    sha256: dict[str, str] = {}
    for part in parts:
        for name in part.sha256:
            write_whole(folder / name, (part.folder / name).read_bytes())
        sha256 |= part.sha256
    kernels = tuple(entry for part in parts for entry in part.kernels)
    artifact = replace(parts[0], folder=folder.absolute(), kernels=kernels, sha256=sha256)
    artifact.write_manifest()
    # Its name is fixed, so sealing it in the manifest would leave a moment when the two disagree.
    libraries = {entry.spec: entry.files["library"] for entry in kernels}
    header = c_interface.header(libraries, artifact.target.backend)
    write_whole(folder / c_interface.HEADER, header.encode())
    _link(folder, c_interface.links(libraries, artifact.target.backend), previous.keys())
    for name in previous.keys() - sha256.keys():
        with contextlib.suppress(OSError):
            if digest((folder / name).read_bytes()) == previous[name]:
                (folder / name).unlink()
    return artifact


def _link(folder: Path, links: Mapping[str, str], previous: Collection[str]) -> None:
    """Point each stable name at its file, and remove those of the `previous` files."""
    with writing(folder / MANIFEST):
        for name, file in links.items():
            staging = folder / f".{name}.{secrets.token_hex(4)}"
            staging.symlink_to(file)
            staging.replace(folder / name)
        for path in folder.glob("libconvsmith_*.so"):
            if path.name not in links and path.is_symlink() and str(path.readlink()) in previous:
                path.unlink(missing_ok=True)


def without(artifact: Artifact, specs: Collection[Spec]) -> Artifact:
    """The part of an artifact that has none of `specs`."""
    kernels = tuple(entry for entry in artifact.kernels if entry.spec not in specs)
    files = (name for entry in kernels for name in entry.files.values())
    return replace(artifact, kernels=kernels, sha256={n: artifact.sha256[n] for n in files})

"""Gathering kernels into a folder that the user named."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..core import c_interface
from ..core.backends import Backend
from ..core.documents import began_as, write_whole, writing
from ..core.errors import FileError, NewerFormatError
from ..core.spec import Spec
from .manifest import KERNEL_FILE, KIND, MANIFEST, Artifact, digest, read_manifest


def previous_artifact(folder: Path, specs: Iterable[Spec], backend: Backend) -> Artifact | None:
    """What an earlier build left in `folder`, unless its manifest is damaged.

    Refuses a folder in which building `specs` would overwrite something else.
    """

    def refusal(path: Path) -> FileError:
        return FileError(
            f"{path} is not convsmith's. It was left alone: remove it, or choose another folder."
        )

    if folder.exists() and not folder.is_dir():
        raise FileError(f"The output {folder} is a file; expected a folder.")
    header, previous = folder / c_interface.HEADER, None
    if os.path.lexists(header) and not (
        header.is_file() and header.read_bytes().startswith(c_interface.BANNER.encode())
    ):
        raise refusal(header)
    if os.path.lexists(folder / MANIFEST):
        try:
            previous = read_manifest(folder)
        except NewerFormatError:
            raise
        except FileError:
            if not began_as(folder / MANIFEST, KIND):
                raise refusal(folder / MANIFEST) from None
    known = previous.sha256.values() if previous else ()
    for name in c_interface.links(dict.fromkeys(specs, ""), backend):
        path = folder / name
        # A copy of an artifact may have the library itself in place of the link.
        is_copy = path.is_file() and digest(path.read_bytes()) in known
        if os.path.lexists(path) and not (is_stable_name(path) or is_copy):
            raise refusal(path)
    return previous


def is_stable_name(path: Path) -> bool:
    """Whether it is one of the links by which C programs find a library."""
    is_link = path.match("libconvsmith_*.so") and path.is_symlink()
    return is_link and bool(KERNEL_FILE.fullmatch(str(path.readlink())))


def assemble(parts: Sequence[Artifact], folder: Path) -> Artifact:
    """Copy the kernels of `parts` into one artifact.

    Files are named by their content and the manifest is replaced last, so the folder holds the
    old artifact or the new one at every moment. The caller holds the folder's lock.
    """
    kernels = tuple(entry for part in parts for entry in part.kernels)
    earlier = previous_artifact(folder, (entry.spec for entry in kernels), parts[0].target.backend)
    previous = earlier.sha256 if earlier else {}
    sha256: dict[str, str] = {}
    for part in parts:
        for name in part.sha256:
            write_whole(folder / name, (part.folder / name).read_bytes())
        sha256 |= part.sha256
    artifact = replace(parts[0], folder=folder.absolute(), kernels=kernels, sha256=sha256)
    artifact.write_manifest()
    # Its name is fixed, so sealing it in the manifest would leave a moment when the two disagree.
    libraries = {entry.spec: entry.files["library"] for entry in kernels}
    header = c_interface.header(libraries, artifact.target.backend)
    write_whole(folder / c_interface.HEADER, header.encode())
    _link(folder, c_interface.links(libraries, artifact.target.backend))
    for name in previous.keys() - sha256.keys():
        with contextlib.suppress(OSError):
            if digest((folder / name).read_bytes()) == previous[name]:
                (folder / name).unlink()
    return artifact


def _link(folder: Path, links: Mapping[str, str]) -> None:
    """Point each stable name at its file, and remove those that no kernel has now."""
    with writing(folder / MANIFEST):
        for name, file in links.items():
            staging = folder / f".{name}.{secrets.token_hex(4)}"
            staging.symlink_to(file)
            staging.replace(folder / name)
        for path in folder.glob("libconvsmith_*.so"):
            if path.name not in links and is_stable_name(path):
                path.unlink(missing_ok=True)


def without(artifact: Artifact, specs: Collection[Spec]) -> Artifact:
    """The part of an artifact that has none of `specs`."""
    kernels = tuple(entry for entry in artifact.kernels if entry.spec not in specs)
    files = (name for entry in kernels for name in entry.files.values())
    return replace(artifact, kernels=kernels, sha256={n: artifact.sha256[n] for n in files})

"""An artifact as a Python wheel: packing one, and finding those that are installed."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.metadata
import io
import re
import zipfile
from datetime import datetime, timezone
from pathlib import Path

from .. import __version__
from ..core.documents import write_whole
from ..core.errors import InvalidValueError
from .manifest import MANIFEST, Artifact, digest

# A wheel's entry point in this group names the folder of its artifact.
_GROUP = "convsmith.kernels"
_TAKEN = ("convsmith", "convsmith_slim", "causal_conv1d")


@functools.cache
def installed() -> list[tuple[str, Path]]:
    """Each package's name and the folder of its artifact, by name."""
    points = importlib.metadata.entry_points(group=_GROUP)
    return sorted({(p.dist.name, Path(str(p.dist.locate_file(p.value)))) for p in points if p.dist})


def _version(artifact: Artifact) -> str:
    """A later build has a higher one, and other contents have another."""
    manifest = artifact.folder / MANIFEST
    built = datetime.fromtimestamp(manifest.stat().st_mtime, timezone.utc)
    # The letter keeps a digest of digits alone from being read as a number.
    return (
        f"{__version__}.post{built:%Y%m%d%H%M%S%f}"[:-3] + f"+k{digest(manifest.read_bytes())[:8]}"
    )


def _package_name(name: str) -> str:
    package = re.sub(r"[-_.]+", "_", name).lower()
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", package) or package in _TAKEN:
        raise InvalidValueError(
            f"name is {name!r}; expected a new name of letters, digits and hyphens, such as "
            "my-kernels."
        )
    return package


def _record_line(path: str, data: bytes) -> str:
    checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{path},sha256={checksum},{len(data)}\n"


def pack(artifact: Artifact, folder: Path, name: str | None = None) -> Path:
    """Write the wheel into `folder`, and return its path."""
    target = artifact.target
    name = name or f"convsmith-kernels-{target.name}"
    package, version = _package_name(name), _version(artifact)
    # Not manylinux: the libraries need the build machine's glibc, and on a CPU libgomp.
    tag = f"py3-none-linux_{target.machine}"
    info = f"{package}-{version}.dist-info"
    texts = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        f"Summary: convsmith kernels for {target.name}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: convsmith\nRoot-Is-Purelib: false\n"
        f"Tag: {tag}\n",
        f"{info}/entry_points.txt": f"[{_GROUP}]\n{package} = {package}\n",
    }
    files = {
        f"{package}/{file}": (artifact.folder / file).read_bytes()
        for file in (MANIFEST, *artifact.sha256)
    }
    files |= {path: text.encode() for path, text in texts.items()}
    record = "".join(_record_line(path, data) for path, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, data in files.items():
            # With no date, the same artifact always gives the same file.
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    wheel = folder / f"{package}-{version}-{tag}.whl"
    write_whole(wheel, content.getvalue())
    return wheel

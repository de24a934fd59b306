"""The packages that a kit carries for a machine with no network. It imports none of them."""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from ..core.errors import MachineError

FOLDER = "wheels"
_NEEDED = ("click>=8.2", "filelock", "ml_dtypes!=0.7.0", "platformdirs", "rich")
_GLIBCS = ("2_17", "2_24", "2_27", "2_28")


def download(kit: Path, python: str, machine: str) -> None:
    """For the version `python` on the architecture `machine`."""
    ffi = f"apache-tvm-ffi=={importlib.metadata.version('apache-tvm-ffi')}"
    tags = (f"manylinux2014_{machine}", *(f"manylinux_{glibc}_{machine}" for glibc in _GLIBCS))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={tag}" for tag in tags)]
    command += ["--dest", str(kit / FOLDER), ffi, *_NEEDED]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MachineError(f"pip got no wheels for Python {python}. {done.stderr.strip()[-1000:]}")
    # It would take a third of the kit, and comes with every PyTorch installation.
    for wheel in (kit / FOLDER).glob("numpy-*"):
        wheel.unlink()


def supply(kit: Path, folder: str) -> None:
    """Unpack the wheels that this Python lacks into `folder`, and import from there."""
    for wheel in (kit / FOLDER).glob("*.whl"):
        if not any(importlib.metadata.distributions(name=wheel.name.split("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    sys.path.append(folder)

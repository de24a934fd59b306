"""The packages that a kit carries for a machine with no network. It imports none of them."""

from __future__ import annotations

import importlib.metadata
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from ..core.errors import MachineError

FOLDER = "wheels"
_NEEDED = ("click>=8.2", "filelock", "ml_dtypes!=0.7.0", "platformdirs", "rich")
# flash-linear-attention's kernels, for `bench`. They need only the Triton that PyTorch brings.
_RIVALS = ("fla-core",)
# The versions that convsmith-slim requires.
_OLDEST = {"apache_tvm_ffi": "0.1.9", "click": "8.2", "filelock": "3.13", "ml_dtypes": "0.5"}
_OLDEST |= {"platformdirs": "4", "rich": "13"}
_GLIBCS = ("2_17", "2_24", "2_27", "2_28")


def download(kit: Path, python: str, machine: str, for_gpu: bool) -> None:
    """For the version `python` on the architecture `machine`."""
    ffi = f"apache-tvm-ffi=={importlib.metadata.version('apache-tvm-ffi')}"
    tags = (f"manylinux2014_{machine}", *(f"manylinux_{glibc}_{machine}" for glibc in _GLIBCS))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={tag}" for tag in tags)]
    command += ["--dest", str(kit / FOLDER), ffi, *_NEEDED, *(_RIVALS if for_gpu else ())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MachineError(f"pip got no wheels for Python {python}. {done.stderr.strip()[-1000:]}")
    # It would take a third of the kit, and comes with every PyTorch installation.
    for wheel in (kit / FOLDER).glob("numpy-*"):
        wheel.unlink()


def supply(kit: Path, folder: str) -> None:
    """Unpack the wheels that this Python lacks, or has too old, into `folder`, and use those."""
    for wheel in (kit / FOLDER).glob("*.whl"):
        name = wheel.name.split("-")[0].lower()
        installed = [
            _release(found.version) for found in importlib.metadata.distributions(name=name)
        ]
        if not installed or installed[0] < _release(_OLDEST.get(name, "0")):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    sys.path.insert(0, folder)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]

"""The packages that a kit carries for a machine with no network. It must start without them."""

from __future__ import annotations

import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

from ..core.errors import MachineError

FOLDER = "wheels"
# The versions that convsmith-slim requires, and `packaging` to compare them with those installed.
_NEEDED = {"apache_tvm_ffi": ">=0.1.9", "click": ">=8.2", "filelock": ">=3.13", "rich": ">=13"}
_NEEDED |= {"ml_dtypes": ">=0.5", "platformdirs": ">=4", "packaging": ""}
# flash-linear-attention's kernels, for `bench`. They need only the Triton that PyTorch brings.
_RIVALS = ("fla-core",)
_GLIBCS = ("2_17", "2_24", "2_27", "2_28")


def download(kit: Path, python: str, machine: str, for_gpu: bool) -> None:
    """For the version `python` on the architecture `machine`."""
    ffi = f"apache-tvm-ffi=={importlib.metadata.version('apache-tvm-ffi')}"
    tags = (f"manylinux2014_{machine}", *(f"manylinux_{glibc}_{machine}" for glibc in _GLIBCS))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python}", *(f"--platform={tag}" for tag in tags)]
    needed = [ffi, "ml_dtypes!=0.7.0", *(name + oldest for name, oldest in _NEEDED.items())]
    command += ["--dest", str(kit / FOLDER), *needed, *(_RIVALS if for_gpu else ())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise MachineError(f"pip got no wheels for Python {python}. {done.stderr.strip()[-1000:]}")
    # It would take a third of the kit, and comes with every PyTorch installation.
    for wheel in (kit / FOLDER).glob("numpy-*"):
        wheel.unlink()


def supply(kit: Path, folder: str) -> None:
    """Unpack the wheels that this Python lacks, or has too old, into `folder`, and use those."""
    # Python imports it straight from its wheel, if the machine has none.
    sys.path += map(str, (kit / FOLDER).glob("packaging-*.whl"))
    for wheel in (kit / FOLDER).glob("*.whl"):
        if not _is_installed(wheel.name.split("-")[0].lower()):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    sys.path.insert(0, folder)


def _is_installed(name: str) -> bool:
    from packaging.specifiers import SpecifierSet

    found = next(iter(importlib.metadata.distributions(name=name)), None)
    wanted = SpecifierSet(_NEEDED.get(name, ""), prereleases=True)
    return found is not None and (not wanted or found.version in wanted)

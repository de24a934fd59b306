"""Installed outside the checkout, on each Python, and deployed with the runtime alone."""

import importlib.metadata
import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, run

from convsmith.core import targets
from convsmith.records.format import shipped

USE = """
import sys, convsmith, numpy as np
assert convsmith.__file__.startswith(sys.prefix)
print(convsmith.load(sys.argv[1]).update(np.ones((1, 2), "f"), np.ones((1, 2, 3), "f"), np.ones((2, 4), "f")))
"""
UPDATE = ["--op", "update", "--layout", "last"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    repository, ignored = (
        folder / "repository",
        shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"),
    )
    shutil.copytree(ROOT, repository, ignore=ignored)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy"],
    ):
        run("git", *command, cwd=repository)
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{repository}",
        "dropin": repository / "dropin",
    }


def environment(folder, interpreter, *installs):
    run(interpreter, "-m", "venv", "--without-pip", folder)
    for packages in installs:
        run(
            sys.executable,
            "-m",
            "pip",
            "--python",
            folder / "bin/python",
            "install",
            "--no-compile",
            *packages,
        )
    return folder / "bin"


def build_load_and_compare(programs, folder):
    options = {"cwd": folder, "env": {"CONVSMITH_CACHE": str(folder / "cache")}}
    (kernel,) = json.loads(
        run(programs / "convsmith", "build", *UPDATE, "--out", "built", "--json", **options).stdout
    )["kernels"]
    assert kernel["tuned"] == any(record.target == targets.host_cpu().name for record in shipped())
    run(programs / "convsmith", "compare", "built", **options)
    assert run(programs / "python", "-c", USE, "built", **options).stdout == "[[4. 4.]]\n"


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_an_install_beside_these_dependencies(sources, source, tmp_path):
    programs = environment(
        tmp_path / "env", sys.executable, ["--no-deps", sources[source], sources["dropin"]]
    )
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    build_load_and_compare(programs, tmp_path)
    program = """
import causal_conv1d, importlib.metadata, torch
print(importlib.metadata.version("causal-conv1d"), causal_conv1d.causal_conv1d_update(torch.ones(1, 1), torch.ones(1, 1, 3), torch.ones(1, 4)))
"""
    assert (
        run(programs / "python", "-c", program, cwd=tmp_path).stdout
        == "1.7.0+convsmith tensor([[4.]])\n"
    )


def interpreter(version):
    found = [
        *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
        shutil.which(f"python{version}"),
    ]
    return found[0] or pytest.skip(f"needs Python {version}")


@pytest.mark.parametrize("version", ["3.10", "3.12"])
def test_the_wheel_on_other_pythons(sources, version, tmp_path):
    """Without PyTorch, whose build for these is several GB; its modules are only compiled."""
    needs = [
        n
        for n in importlib.metadata.requires("convsmith")
        if ";" not in n and not n.startswith(("torch", "matplotlib"))
    ]
    programs = environment(
        tmp_path / "env", interpreter(version), ["--no-deps", sources["wheel"]], needs
    )
    build_load_and_compare(programs, tmp_path)
    run(
        programs / "python",
        "-m",
        "compileall",
        "-q",
        next(tmp_path.glob("env/lib/*/site-packages/convsmith")),
    )


def test_a_deployment_with_the_runtime_alone(sources, artifact, tmp_path):
    """The newest tvm-ffi, no compiler, a moved artifact, and nothing written anywhere."""
    programs = environment(
        tmp_path / "env",
        sys.executable,
        ["--no-deps", sources["wheel"]],
        ["apache-tvm-ffi", "numpy"],
    )
    moved = shutil.copytree(artifact, tmp_path / "moved elsewhere")
    guard = """
import os, sys
def refuse(event, arguments):
    if event in ("os.mkdir", "subprocess.Popen") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        os._exit(9)
sys.addaudithook(refuse)
"""
    done = run(
        programs / "python",
        "-B",
        "-c",
        guard + USE,
        moved,
        cwd=tmp_path,
        env={"PATH": "", "HOME": "/nonexistent"},
    )
    assert done.stdout == "[[4. 4.]]\n"

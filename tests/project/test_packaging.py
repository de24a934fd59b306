"""Installed outside the checkout, on each Python, and deployed with the runtime alone."""

import importlib.metadata
import importlib.util
import json
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support import CLI, ROOT, cli, python, run

from convsmith.core import targets
from convsmith.records.format import shipped

pytestmark = pytest.mark.exhaustive
USE = """
import sys, convsmith, numpy as np
assert convsmith.__file__.startswith(sys.prefix)
print(convsmith.load(sys.argv[1]).update(np.ones((1, 2), "f"), np.ones((1, 2, 3), "f"), np.ones((2, 4), "f")))
"""
UPDATE = ["--op", "update", "--layout", "last"]
PACKAGES = Path(importlib.util.find_spec("torch").origin).parents[1]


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
        "slim": repository / "slim",
        "slim from git": f"git+file://{repository}#subdirectory=slim",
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
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(str(PACKAGES))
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
        ["--no-deps", sources["slim from git"]],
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


@pytest.fixture(scope="module")
def slim(sources, tmp_path_factory):
    """A clean environment with convsmith-slim and the oldest tvm-ffi that it takes."""
    folder = tmp_path_factory.mktemp("slim") / "env"
    # As an earlier install of other sources leaves it.
    (stale := sources["slim"] / "build/lib/convsmith/definitions").mkdir(parents=True)
    (stale / "deleted.py").touch()
    return environment(folder, sys.executable, [sources["slim"], "apache-tvm-ffi==0.1.9"])


def test_slim_is_the_whole_package_without_the_compiler(slim, sources):
    run(sys.executable, "-m", "pip", "--python", slim / "python", "check")
    (packages,) = slim.parent.glob("lib/*/site-packages")
    assert not {"tvm", "torch"} & {path.name for path in packages.iterdir()}
    files = (path for path in packages.glob("convsmith/**/*") if "__pycache__" not in path.parts)
    whole = [n for n in zipfile.ZipFile(sources["wheel"]).namelist() if n.startswith("convsmith/")]
    assert {str(path.relative_to(packages)) for path in files if path.is_file()} == set(whole)


def test_slim_runs_what_needs_no_compiler_and_explains_the_rest(slim, artifact, tmp_path):
    options = {"cwd": tmp_path, "env": {"CONVSMITH_CACHE": str(tmp_path / "cache")}}
    assert run(slim / "python", "-c", USE, artifact, **options).stdout == "[[4. 4.]]\n"
    for command in (["compare", artifact, *UPDATE], ["inspect", artifact], ["cache", "list"]):
        run(slim / "convsmith", *command, **options)
    for remedy, *command in (
        ("CONVSMITH_COMPILER", "build"),
        ("pip install .", "tune"),
        ("pip install .", "inspect", artifact, "--show", "tir"),
        ("pip install .", "kit", "export", "--out", "kit"),
        ("pip install torch", "bench", artifact),
        ("pip install matplotlib", "compare", artifact, "--plot", "errors.png"),
    ):
        assert remedy in run(slim / "convsmith", *command, status=3, **options).stderr


def test_slim_compiles_through_another_environment(slim, tmp_path):
    """PyTorch is borrowed from the tests' environment, as an engine would bring it."""
    beside = tmp_path / "engine"
    beside.mkdir()
    for path in PACKAGES.iterdir():
        if not path.name.startswith(("tvm", "apache_tvm", "convsmith", "__editable__")):
            (beside / path.name).symlink_to(path)
    program = """
import torch, convsmith, tvm_ffi
from convsmith.compat import vllm
x, weight = torch.ones(1, 2, 3, requires_grad=True), torch.ones(2, 4)
convsmith.causal_conv1d_fn(x, weight).sum().backward()
step = vllm.causal_conv1d_update(torch.ones(1, 2), torch.ones(1, 2, 3), weight)
print(tvm_ffi.__version__, x.grad[0, 0].tolist(), step.tolist())
"""
    env = {"CONVSMITH_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(beside)}
    compiler = {"CONVSMITH_COMPILER": str(Path(sys.executable).with_name("convsmith"))}
    # The second time, the kernels are in the cache.
    for extra in (compiler, {}):
        printed = run(slim / "python", "-c", program, cwd=tmp_path, env=env | extra).stdout
        assert printed == "0.1.9 [3.0, 2.0, 1.0] [[4.0, 4.0]]\n"
    assert len(cli("cache", "list", env=env)["kernels"]) == 3


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "cannot be run"),
        ("echo convsmith, version 9.0", "gives the version 'convsmith, version 9.0'"),
        ('[ $1 = --version ] || set -- unknown; exec CLI "$@"', "too old"),
        (
            '''[ $1 = --version ] || set -- $1 '{"generator": "abc"}'; exec CLI "$@"''',
            "expected abc",
        ),
    ],
)
def test_a_compiler_that_cannot_be_used(script, message, tmp_path):
    path = tmp_path / "convsmith"
    if script:
        path.write_text(f"#!/bin/sh\n{script.replace('CLI', shlex.join(CLI))}\n")
        path.chmod(0o755)
    env = {"CONVSMITH_COMPILER": str(path), "CONVSMITH_CACHE": str(tmp_path / "cache")}
    assert message in cli("build", *UPDATE, status=3, env=env)


def test_cuda_12_kernels_run_where_cuda_13_kernels_are_refused(tmp_path):
    needs = json.loads(re.search(r"cuda12 = (.*)", (ROOT / "pyproject.toml").read_text())[1])
    run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", tmp_path / "12", *needs)
    for major in ("12", "13"):
        env = {"CONVSMITH_CUDA": major, "PYTHONPATH": str(tmp_path / "12")}
        built = cli(
            "build", *UPDATE, "--target", "h100", "--out", tmp_path / f"for-{major}", env=env
        )
        assert built["tools"]["cuda_driver"] == f"{major}.0"
    program = """
        import sys
        sys.modules["torch"] = None
        from pathlib import Path
        from convsmith import Error
        from convsmith.artifacts.manifest import open_artifact
        from convsmith.core.backends import CUDA
        from convsmith.emulator import driver
        from convsmith.verify import cases, check

        driver.activate(driver_version=12090)
        for artifact in map(open_artifact, map(Path, sys.argv[1:])):
            (entry,) = artifact.kernels
            subject = check.Subject(entry.spec, artifact.path(entry), CUDA)
            try:
                print(check.check(subject, cases.Case(2, 8, 1)).error_to_bound <= 1)
            except Error as error:
                print(error)
    """
    runs, refused = python(program, tmp_path / "for-12", tmp_path / "for-13").splitlines()
    assert runs == "True"
    assert "runs CUDA 12.9; these kernels need one for CUDA 13.0 or newer" in refused


def test_two_installs_serve_with_no_compiler_and_no_variables(sources, artifact, tmp_path):
    other = "x86-64-v2" if targets.host_cpu().name != "x86-64-v2" else "x86-64-v3"
    cli(
        "build",
        "--op",
        "serving",
        "--layout",
        "last",
        "--target",
        other,
        "--out",
        tmp_path / "more",
    )
    packed = [
        cli("wheel", folder, "--out", tmp_path)["path"] for folder in (artifact, tmp_path / "more")
    ]
    assert all(path.endswith(f"-linux_{targets.host_cpu().machine}.whl") for path in packed)
    programs = environment(
        tmp_path / "env", sys.executable, ["--no-deps", sources["slim"], sources["dropin"], *packed]
    )
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for path in PACKAGES.iterdir():
        if (
            not path.name.startswith(("tvm", "apache_tvm-", "convsmith", "__editable__"))
            or path.name == "tvm_ffi"
        ):
            (packages / path.name).symlink_to(path)
    program = """
import torch, causal_conv1d, importlib.metadata
from convsmith.compat import vllm
importlib.metadata.entry_points(group="vllm.general_plugins")["convsmith"].load()
x, weight = torch.ones(1, 2, 3, requires_grad=True), torch.ones(2, 4)
causal_conv1d.causal_conv1d_fn(x, weight).sum().backward()
print(x.grad[0, 0].tolist(), vllm.causal_conv1d_update(torch.ones(1, 2), torch.ones(1, 2, 3), weight).tolist())
"""
    bare = ["/usr/bin/env", "-i", f"HOME={tmp_path}", f"PATH={programs}"]
    done = run(*bare, programs / "python", "-c", program, cwd=tmp_path)
    assert done.stdout == "[3.0, 2.0, 1.0] [[4.0, 4.0]]\n"

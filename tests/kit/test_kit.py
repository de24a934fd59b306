"""A kit's stages, and the PyTorch checks that it shares with these tests."""

import json
import os
import shlex
import sys
import zipfile
from pathlib import Path

import packaging
import pytest
from support import ROOT, cli, ignore_other_load, run

from convsmith.core import targets
from convsmith.core.errors import InvalidTypeError
from convsmith.core.spec import Spec
from convsmith.emulator import driver
from convsmith.kit import contents, pytorch_checks, wheels
from convsmith.kit.acceptance import _PYTORCH_MODES, try_pytorch
from convsmith.records.format import read_records

KERNELS = [(op, "last") for op in ("forward", "backward", "update", "serving")]
KERNELS += [("forward", "first"), ("backward", "first")]
# Few tokens, so that a rehearsal takes little time.
SHORT = """
def for_spec(*arguments, whole=for_spec):
    return [replace(w, size=tuple(min(n, 16) for n in w.size)) for w in whole(*arguments)]
"""
# The emulator runs at a millionth of a GPU's speed, so its timing inputs are made tiny.
SHRINK = """
from . import workloads
_ROTATION_BYTES = 1
workloads._case = lambda *_: workloads.Case(2, 64, 1)
"""


@pytest.mark.parametrize(("op", "layout"), KERNELS)
@pytest.mark.parametrize("mode", ["eager", "compile"])
def test_pytorch_on_the_cpu(op, layout, mode):
    assert pytorch_checks.attempt(Spec.of(op, layout=layout), mode, "cpu") == {"ok": True}


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "layout"), KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", _PYTORCH_MODES)
def test_pytorch_on_the_gpu(op, layout, dtype, mode):
    result = try_pytorch(Spec.of(op, dtype, layout=layout), mode, "cuda")
    if "skipped" in result:
        pytest.skip(result["skipped"])
    assert result == {"ok": True}


def test_the_pytorch_checks_notice_a_state_that_is_not_written(monkeypatch):
    real = pytorch_checks.causal_conv1d_update
    monkeypatch.setattr(
        pytorch_checks, "causal_conv1d_update", lambda x, state, *rest: real(x, state + 0, *rest)
    )
    assert "Result 1 is off" in pytorch_checks.attempt(Spec.of("update"), "eager", "cpu")["error"]


def test_a_missing_kernel_fails_the_pytorch_checks(monkeypatch):
    monkeypatch.setenv("CONVSMITH_JIT", "0")
    result = pytorch_checks.attempt(Spec.of("update", "float16", 23), "eager", "cpu")
    assert result["ok"] is False
    assert "convsmith build" in result["error"]


def test_a_kit_unpacks_only_the_wheels_that_the_machine_lacks(tmp_path):
    """The machine has no `packaging` either."""
    installed = {"click": "8.10.0", "filelock": "3.9.0", "rich": "14.0rc1", "mdurl": "any"}
    installed |= {"apache_tvm_ffi": "0.1.14.post1"}
    for name, version in installed.items():
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (carried := tmp_path / wheels.FOLDER).mkdir()
    for name in (*installed, "platformdirs", "einops"):
        with zipfile.ZipFile(carried / f"{name}-99-py3-none-any.whl", "w") as archive:
            archive.writestr(name, "")
    with zipfile.ZipFile(carried / "packaging-99-py3-none-any.whl", "w") as archive:
        archive.writestr("packaging-99.dist-info/METADATA", "Name: packaging\nVersion: 99\n")
        for path in Path(packaging.__file__).parent.glob("*.py"):
            archive.write(path, f"packaging/{path.name}")
    (tmp_path / "convsmith").symlink_to(ROOT)
    program = "from convsmith.kit.wheels import Path, supply; supply(Path(), 'unpacked')"
    run(sys.executable, "-S", "-E", "-c", program, cwd=tmp_path)
    assert sorted(os.listdir(tmp_path / "unpacked")) == ["einops", "filelock", "platformdirs"]


def sanitizer(folder, script):
    path = folder / "compute-sanitizer"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.exhaustive
def test_an_emulated_kit_on_a_bare_python(tmp_path):
    """The machine has NumPy alone, and a sanitizer that finds a fault, hangs, then refuses."""
    kit, version = tmp_path / "kit", "{}.{}".format(*sys.version_info)
    selection = ["--op", "update", "--dtype", "bfloat16", "--layout", "last", "--target", "h100"]
    cli("kit", "export", *selection, "--candidates", 2, "--wheels", version, "--out", kit)
    with (kit / "convsmith" / "tuning" / "measure.py").open("a") as file:
        file.write(SHRINK)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "numpy")
    env = driver.environment() | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def measure(*flags, status=0):
        printed = run(python, kit / "run.py", *flags, env=env, status=status).stdout
        return printed, json.loads((kit / "report.json").read_text())

    # It runs the program that follows its six arguments, which must work.
    sanitizer(
        tmp_path, 'tool=$2; shift 6; "$@" || exit 0; echo Invalid write; [ $tool != memcheck ]'
    )
    printed, first = measure(status=1)
    assert (first["compare"]["ok"], first["tune"]["ok"], first["ok"]) == (True, True, False)
    assert first["compare"]["cases"] > 20
    assert first["sanitizer"]["memcheck"] == {"ok": False, "output": "Invalid write\n"}
    assert first["sanitizer"]["racecheck"]["ok"]
    assert "pytorch: skipped; it needs PyTorch" in printed
    assert "no timings" in cli("kit", "report", kit, status=2)
    assert [trial.rejected for trial in read_records(kit / "results.json").trials] == [None, None]

    sanitizer(tmp_path, "sleep 300")
    (kit / "report.json").write_text(json.dumps(first | {"sanitizer": {"steps": {}}}))
    printed, second = measure("--limit", 4, "--stage", "compare", "--stage", "sanitizer")
    assert (second["compare"], second["tune"]) == (first["compare"], first["tune"])
    assert (second["finished"], second["ok"]) == (False, None)
    assert "sanitizer: unfinished" in printed

    sanitizer(tmp_path, "echo Device not supported; exit 1")
    printed, third = measure("--stage", "sanitizer")
    assert (third["finished"], third["ok"]) == (True, True)
    assert "sanitizer: skipped; compute-sanitizer does not support" in printed


def test_bench_times_the_winners_and_a_failed_stage_stops_no_other(tmp_path):
    kit = tmp_path / "kit"
    cli("kit", "export", "--op", "update", "--layout", "last", "--candidates", 2, "--out", kit)
    with (kit / "convsmith" / "verify" / "compare.py").open("a") as file:
        file.write("\ndef compare(*arguments): raise KeyError('planted')")
    ignore_other_load(kit)
    stages = [flag for name in ("compare", "tune", "bench") for flag in ("--stage", name)]
    report = json.loads(run(sys.executable, kit / "run.py", *stages, "--json", status=1).stdout)
    assert [report[name]["ok"] for name in ("compare", "tune", "bench")] == [False, True, True]
    assert "planted" in str(report["compare"]["steps"])
    (record,) = read_records(kit / "results.json").records
    assert [case["knobs"] for case in report["bench"]["cases"]] == [record.knobs] * 2
    shown = cli("kit", "report", kit, "--plot", tmp_path / "speed.png")
    assert shown["cases"] == report["bench"]["cases"]
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
def test_every_stage_of_a_kit_gives_a_full_table_with_no_compiler(tmp_path):
    """The kinds of kernel that `make kit` has, for this CPU."""
    listed = run(
        "make", "-n", "--no-print-directory", "-o", ".venv/installed", "kit", "ARGS=", cwd=ROOT
    ).stdout.replace("\\\n", "")
    words = shlex.split(listed[listed.index("--candidates") :])[2:]
    kit, layouts = tmp_path / "kit", ["--layout", "last"]
    cli("kit", "export", *words, *layouts, "--candidates", 1, "--out", kit)
    with (kit / "convsmith" / "bench" / "workloads.py").open("a") as file:
        file.write(SHORT)
    bare = {"PATH": str(tmp_path / "nothing"), "CONVSMITH_CACHE": str(tmp_path / "cache")}
    flags = ["--budget", 10, "--limit", 900, "--json"]
    report = json.loads(run(sys.executable, kit / "run.py", *flags, env=bare).stdout)
    assert report["ok"] is True
    headline = [(case["op"], bool(case["fuse"])) for case in report["headline"]["cases"]]
    assert headline == [
        ("forward", True),
        ("forward", False),
        ("backward", False),
        ("update", False),
    ]
    assert all(
        {"convsmith", "copy", "torch"} <= c["us"].keys() for c in report["headline"]["cases"]
    )
    timed = {
        (case["op"], case["dtype"], case["fuse"]) for case in cli("kit", "report", kit)["cases"]
    }
    assert timed == {(spec.op, spec.dtype, spec.fuse) for spec in contents.read_index(kit)}


@pytest.mark.parametrize("flags", [["--candidates", 10**9], ["--wheels", "new"]])
def test_an_impossible_kit_is_refused_and_leaves_nothing(flags, tmp_path):
    assert flags[0][2:] in cli("kit", "export", *flags, "--out", tmp_path / "kit", status=2)
    assert not (tmp_path / "kit").exists()


def test_an_unsupported_kernel_is_refused_before_any_is_compiled(tmp_path):
    specs = [Spec.of("update", dtype) for dtype in ("float32", "float64")]
    finished = []
    with pytest.raises(InvalidTypeError, match="float64 runs on a CPU only"):
        contents.export(specs, targets.resolve("h100"), tmp_path / "kit", 1, done=finished.append)
    assert finished == []
    assert not (tmp_path / "kit").exists()

"""Adding to an artifact, packing it, and removing records."""

import json
import pickle
import re
import shlex
import sys

import numpy as np
import pytest
from support import CLI, ROOT, cli, run

import convsmith
from convsmith.core.presets import PRESETS
from convsmith.core.selection import Selection
from convsmith.core.spec import Spec
from convsmith.core.targets import host_cpu
from convsmith.records.format import Record, Trial, add_records, read_records
from convsmith.runtime.sources import Environment

UPDATE = ["--op", "update", "--layout", "last"]
X, WEIGHT = np.ones((1, 2, 5), "f"), np.ones((2, 4), "f")


def test_the_command_in_a_missing_kernel_error_cures_it(tmp_path):
    folder = tmp_path / "my kernels"
    assert [k["origin"] for k in cli("build", *UPDATE, "--out", folder)["kernels"]] != ["kept"]
    with pytest.raises(convsmith.Error, match="no kernel") as caught:
        convsmith.load(folder).forward(X, WEIGHT)
    report = cli(*shlex.split(str(caught.value).partition("convsmith ")[2]))
    assert (report["removed"], report["kernels"][-1]["origin"]) == (0, "kept")
    kernels = pickle.loads(pickle.dumps(convsmith.load(folder)))
    assert kernels.forward(X, WEIGHT)[0, 0].tolist() == [1, 2, 3, 4, 4]
    assert kernels.update(X[..., 0], X[..., :3].copy(), WEIGHT).tolist() == [[4, 4]]

    assert "--replace" in cli("build", *UPDATE, "--out", folder, status=2)
    report = cli("build", *UPDATE, "--replace", "--out", folder)
    assert (report["removed"], [k["origin"] for k in report["kernels"]]) == (1, ["cached"])
    assert all(path.exists() and "update" in path.name for path in folder.glob("*.so"))


def test_adding_needs_a_folder_of_the_same_target(own_artifact):
    assert "no --out" in cli("build", "--add", status=2)
    before = (own_artifact / "manifest.json").read_text()
    assert "target is sm_90" in cli(
        "build", "--add", "--out", own_artifact, "--target", "h100", status=2
    )
    assert (own_artifact / "manifest.json").read_text() == before


def test_a_linked_program_survives_a_move_and_a_new_build(tmp_path):
    flags = ["--op", "update", "--dtype", "fp16", "--layout", "last"]
    cli("build", *flags, "--out", tmp_path / "here")
    link = [f"-I{tmp_path}/here", f"-L{tmp_path}/here", "-lconvsmith_cpu_update_float16_w4"]
    run("gcc", ROOT / "examples/decode_step.c", *link, "-o", tmp_path / "step")
    assert "SONAME" in run("readelf", "-d", next(tmp_path.glob("here/update*.so"))).stdout
    (tmp_path / "here").rename(tmp_path / "there")
    cli("build", *flags, "--op", "forward", "--out", tmp_path / "there")
    assert run(tmp_path / "step", env={"LD_LIBRARY_PATH": str(tmp_path / "there")}).stdout


@pytest.mark.parametrize("name", ["my kernels", "convsmith", "../up", "a\nVersion: 2"])
def test_a_bad_wheel_name(name, artifact, tmp_path):
    assert "name is" in cli("wheel", artifact, "--out", tmp_path, "--name", name, status=2)
    assert not [*tmp_path.iterdir()]


def test_load_with_no_folder_finds_its_kernels():
    kernels = pickle.loads(pickle.dumps(convsmith.load()))
    assert isinstance(kernels, convsmith.Kernels)
    assert kernels.forward(X, WEIGHT)[0, 0].tolist() == [1, 2, 3, 4, 4]


def test_another_system_is_told_so(artifact, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    for call in (
        lambda: convsmith.load(artifact),
        lambda: convsmith.Kernels(Environment()).forward(X, WEIGHT),
    ):
        with pytest.raises(convsmith.Error, match="macOS; convsmith supports only Linux"):
            call()


def test_records_can_be_listed_and_removed(tmp_path):
    path, specs = tmp_path / "r.json", [Spec.of("forward"), Spec.of("update", fuse="g * conv(x)")]
    add_records(
        path,
        [Record(spec, "x86-64-v3", 0, {}, 1, 2, {"device": "a chip"}) for spec in specs],
        [Trial(spec, "x86-64-v3", "a chip", "0", {}, [1]) for spec in specs],
    )
    listing = run(*CLI, "records", "list", "--records", path).stdout
    assert re.search(r"fused-\w+ is g \* conv\(x\)", listing)
    assert "--all" in cli("records", "remove", "--records", path, status=2)
    assert cli("records", "remove", "--records", path, "--target", "h100")["removed"] == 0
    assert cli("records", "remove", "--records", path, "--op", "update")["removed"] == 1
    left = read_records(path)
    assert [item.spec for item in (*left.records, *left.trials)] == specs[:1] * 2


def test_a_model_gets_the_dtypes_that_engines_mix():
    specs = Selection(model=PRESETS["qwen3.5"]).specs(host_cpu())
    found = {(s.op, s.dtype, s.weight_dtype, s.state_dtype) for s in specs}
    assert found >= {
        ("serving", "float16", "float16", "bfloat16"),
        ("serving", "float32", "float32", "bfloat16"),
        ("serving", "bfloat16", "bfloat16", "float32"),
        ("update", "float16", "float16", "float16"),
        ("update", "bfloat16", "float32", "float32"),
    }


def test_a_family_with_no_row_is_read_from_its_layers(tmp_path):
    config = {"model_type": "falcon_h1", "num_hidden_layers": 1, "mamba_d_conv": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (kernel,) = cli("build", "--model", tmp_path, *UPDATE, "--dtype", "float32")["kernels"]
    assert kernel["width"] == 3

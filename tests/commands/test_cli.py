import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support import CLI, ROOT, cli, python, run

import convsmith
from convsmith.bench import workloads
from convsmith.cli import main
from convsmith.commands import tables
from convsmith.core.presets import PRESETS, find_model
from convsmith.core.selection import Selection
from convsmith.core.spec import Spec
from convsmith.verify.compare import read_inputs

ONE = ["--op", "forward", "--layout", "channel-last"]
CONFIG = {
    "model_type": "mamba2",
    "hidden_size": 768,
    "n_groups": 1,
    "conv_kernel": 3,
    "time_step_limit": [0, float("inf")],
}


def test_help_imports_nothing_heavy():
    program = "import sys, convsmith.cli; print(sorted({'numpy', 'rich', 'torch', 'tvm', 'tvm_ffi'} & set(sys.modules)))"
    assert python(program) == "[]\n"
    assert "Usage" in run(CLI[0], ROOT / "cli.py", "--help").stdout


SELECTION = "--model --op --dtype --width --layout --spec"
# The command line of 0.1.0. Only add here.
RELEASED = {
    "build": f"{SELECTION} --target --tune --records --out --json",
    "tune": f"{SELECTION} --target --budget --trials --records --rpc --plot --json",
    "compare": f"folder {SELECTION} --target --input --emulate --scalar --plot --json",
    "bench": f"folder {SELECTION} --target --threads --suite=quick --suite=goals --suite=full "
    "--plot --json",
    "inspect": f"folder {SELECTION} --show=tir --show=schedule --show=source --show=asm --json",
    "snapshot": f"folder {SELECTION} --target --show=tir --show=source --show=asm --update --json",
    "cache list": "--json",
    "cache clear": "--json",
    "kit export": f"{SELECTION} --target --out --candidates --trials --json",
    "kit measure": "folder --out --budget --full --json",
    "kit import": "source --records --json",
    "worker": "--rpc --host --target",
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_flags_remain(name):
    command, offered, released = main, set(), set(RELEASED[name].split())
    for word in name.split():
        command = command.commands[word]
    for parameter in command.params:
        choices = [f"={choice}" for choice in getattr(parameter.type, "choices", ())] or [""]
        forms = {flag + choice for flag in parameter.opts for choice in choices}
        assert forms & released or not parameter.required
        offered |= forms
    assert released <= offered


def test_build_and_inspect_describe_the_same_kernels(tmp_path):
    built = cli("build", "--model", "Mamba-130M", "--dtype", "FP32", "--out", tmp_path)
    assert built["path"] == str(tmp_path)
    summary = {(k["op"], k["dtype"], k["width"], k["layout"]) for k in built["kernels"]}
    assert summary == {
        (op, "float32", 4, f"channel-{end}")
        for op in ("forward", "update", "backward")
        for end in ("first", "last")
    }
    assert {kernel.pop("origin") for kernel in built["kernels"]} <= {"built", "cached"}
    assert cli("inspect", tmp_path)["kernels"] == built["kernels"]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("tir", "@T.prim_func"),
        ("schedule", "rows="),
        ("source", "@llvm.fmuladd"),
        ("asm", "cs_forward0:"),
    ],
)
def test_inspect_shows(artifact, form, text):
    assert text in run(*CLI, "inspect", artifact, *ONE, "--show", form).stdout


def test_a_formula_is_selected_in_any_spelling(tmp_path):
    step = ["--op", "update", "--width", 2, "--layout", "last", "--out", tmp_path]
    cli("build", *step, "--fuse", "c*conv(x)")
    (kernel,) = cli("inspect", tmp_path, "--fuse", "c * conv( x )")["kernels"]
    assert kernel["spec"]["fuse"] == "c * conv(x)"
    np.savez(tmp_path / "own.npz", x=np.ones((1, 3, 5), "f"), weight=np.ones((3, 2), "f"))
    (case,) = cli("compare", tmp_path, "--input", tmp_path / "own.npz")["cases"]
    assert (case["ok"], case["kernel"]) == (True, kernel["name"])
    assert "matches no kernel" in cli("inspect", tmp_path, "--fuse", "b * conv(x)", status=2)


def test_compare_says_where_the_worst_element_is(artifact, tmp_path):
    report = cli("compare", artifact, "--plot", tmp_path / "errors.svg")
    assert (report["ok"], report["emulated"]) == (True, False)
    worst = max(report["cases"], key=lambda case: case["error_to_bound"])
    assert 0 < worst["error_to_bound"] <= 1
    assert worst["detail"].startswith(f"{worst['worst']['tensor']}{worst['worst']['index']} is ")
    assert "<svg" in (tmp_path / "errors.svg").read_text()
    assert (
        "OK: 1 kernel(s) meet"
        in run(*CLI, "compare", "--op", "update", "--layout", "last", "--scalar").stdout
    )


def test_compare_on_the_users_own_tensors(artifact, tmp_path):
    x, weight = torch.randn(2, 6, 11), torch.randn(6, 1, 4)
    np.savez(tmp_path / "own.npz", x=x, weight=weight, bias=weight[:, 0, 0])
    report = cli("compare", artifact, "--input", tmp_path / "own.npz")
    assert len(report["cases"]) == 12
    assert all(case["ok"] and case["name"].startswith("2x6x11") for case in report["cases"])
    path = tmp_path / "own.safetensors"
    safetensors.torch.save_file({"x": x.bfloat16(), "weight": weight}, path)
    assert (
        "bfloat16-w4-channel-last-weight-float32"
        in cli("compare", *ONE, "--input", path)["cases"][0]["kernel"]
    )
    assert "no kernel for the input" in cli("compare", artifact, "--input", path, status=2)
    for tensors, message in (
        ({"x": x}, "has no weight"),
        ({"x": x, "weight": weight[1:]}, "weight (5, 4)"),
    ):
        safetensors.torch.save_file(tensors, path)
        assert message in cli("compare", "--input", path, status=2)
    path.write_text("not tensors")
    assert "cannot be read" in cli("compare", "--input", path, status=2)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.5, 0.97])
def test_a_damaged_compressed_input_is_refused(share, tmp_path):
    path = tmp_path / "own.npz"
    np.savez_compressed(path, x=np.arange(900.0).reshape(1, 9, 100), weight=np.ones((9, 4)))
    data = bytearray(path.read_bytes())
    at = int(share * len(data))
    data[at : at + 40] = b"\xff" * 40
    path.write_bytes(data)
    with pytest.raises(convsmith.Error, match=r"own\.npz"):
        read_inputs(path)


def test_a_model_too_large_to_check_is_refused(artifact, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba", "hidden_size": 100000000000}')
    assert "expected" in cli("compare", artifact, "--model", tmp_path, status=2)


def test_bench_reports_each_contender(tmp_path, capsys):
    report = cli(
        "bench",
        *ONE,
        "--op",
        "update",
        "--op",
        "backward",
        "--op",
        "serving",
        "--threads",
        1,
        "--plot",
        tmp_path / "speed.png",
    )
    assert report["threads"] == 1
    assert {case["op"] for case in report["cases"]} == {"forward", "update", "backward", "serving"}
    for case in report["cases"]:
        assert case["wrong"] == []
        assert {"convsmith", "kernel", "copy"} <= case["us"].keys()
        assert "torch" in case["us"] or case["variant"] == "ragged"
    assert (tmp_path / "speed.png").stat().st_size > 5000
    for suite in ("quick", "goals"):
        tables.bench(report | {"suite": suite, "path": "built"})
        printed = capsys.readouterr().out
        assert max(map(len, printed.splitlines())) <= 100
        assert ("within" in printed) == (suite == "goals")
        # No contender of this run fills that column.
        assert "TVM" not in printed
        # Nor did the strong peers run.
        assert "best peer" not in printed
        assert "times as fast as PyTorch eager" in printed
        assert printed.endswith("convsmith.load('built')\n")


def test_bench_does_not_time_a_wrong_contender():
    from convsmith.bench import contests, measure

    workload = workloads.Workload(Spec.of("forward"), PRESETS["mamba-130m"], 1, (16,))
    found = contests.contest(workload, torch.device("cpu"))
    right = found.calls["kernel"]
    found.calls |= {"late": lambda: right().roll(1, -1), "kernel": lambda: right() * 1.00001}
    assert measure.wrong_contenders(workload, found) == ["kernel", "late"]


def test_the_full_suite_has_every_preset():
    assert {w.model.name for w in workloads.workloads("full", Selection(), None)} >= PRESETS.keys()


def test_cache_list_and_clear(tmp_path):
    environment, record = {"CONVSMITH_CACHE": str(tmp_path)}, tmp_path / "notes.txt"
    record.write_text("mine")
    assert cli("cache", "list", env=environment)["kernels"] == []
    cli("build", "--op", "update", "--layout", "last", env=environment)
    assert [kernel["op"] for kernel in cli("cache", "list", env=environment)["kernels"]] == [
        "update"
    ]
    assert cli("cache", "clear", env=environment)["removed"] == 1
    assert list(tmp_path.iterdir()) == [record]


def test_snapshot_shows_a_change(tmp_path):
    def state():
        (kernel,) = cli("snapshot", tmp_path, "--op", "update", "--layout", "last")["kernels"]
        return kernel["state"], kernel["diff"]

    assert [state(), state()] == [("new", ""), ("same", "")]
    (kept,) = tmp_path.iterdir()
    kept.write_text("an old line\n" + kept.read_text())
    changed, diff = state()
    assert changed == "changed"
    assert "\n-an old line\n" in diff


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "--target", "h1000"], "target is 'h1000'; expected one of cpu"),
        (["build", "--dtype", "int8"], "dtype is 'int8'"),
        (["build", "--width", "129"], "width is 129; expected 1 to 128"),
        (["build", "--model", "gpt"], "model is 'gpt'"),
        (["build", "--model", "lfm2", "--width", "4"], "width is 4; expected 3"),
        (["build", "--spec", "{"], "expected a JSON object"),
        (
            ["build", "--spec", '{"op": "forward", "size": 3}'],
            "expected an object with keys from op",
        ),
        (["build", "--spec", '{"op": "conv"}'], "geometry is None"),
        (["build", "--records", "absent.json"], "absent.json cannot be read"),
        (["build", "--out", __file__], "is a file; expected a folder"),
        (["tune", "--budget", "nan"], "not a positive number"),
        (["tune", "--rpc", "nowhere"], "expected HOST:PORT"),
        (["compare", "absent"], "holds no manifest.json"),
        (["compare", *ONE, "--emulate"], "--emulate is for GPU kernels"),
        (["bench", "--plot", "speed.txt"], "not a .png"),
        (["build", "--model", ""], "'--model': it is empty"),
        (["build", "--out", ""], "'--out': it is empty"),
        (["build", "--out", "x" * 300], "name too long"),
        (["tune", "--trials", 10**12], "1<=x<=10000"),
        (["kit", "export", "--out", "kit", "--candidates", 10**9], "1<=x<=10000"),
        (["tune", "--estimate", "--records", "r.json"], "--estimate is for a GPU"),
        (
            ["tune", "--target", "h100", "--estimate", "--rpc", "127.0.0.1:1"],
            "expected one of them",
        ),
        (["inspect", "absent", "--length", 7], "--length is 7 with no --show cost"),
        (["kit", "measure", "absent"], "cannot be read"),
    ],
)
def test_a_mistake_exits_with_2(arguments, message, tmp_path):
    assert message in cli(*arguments, status=2, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_no_compiler_exits_with_3(tmp_path):
    environment = {"CONVSMITH_CACHE": str(tmp_path / "cache"), "PATH": str(tmp_path)}
    assert "No C compiler" in cli(
        "build", *ONE, "--out", tmp_path / "out", status=3, env=environment
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    for path in (tmp_path, tmp_path / "config.json"):
        model = find_model(str(path))
        assert (model.channels, model.width) == (1792, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(CONFIG | {"model_type": "llama"}), "model_type 'llama'"),
        (json.dumps(CONFIG | {"conv_kernel": 500}), "is 500; expected 1 to 128"),
        (json.dumps(CONFIG | {"hidden_size": "wide"}), "is 'wide'; expected an integer"),
        (json.dumps(CONFIG | {"hidden_size": None}), "is None; expected an integer"),
        ("[]", "expected a JSON object"),
        ("{", "expected JSON"),
        (None, "expected at most 67108864"),
    ],
)
def test_a_bad_config(text, message, tmp_path):
    with (tmp_path / "config.json").open("w") as file:
        file.write(text) if text else file.truncate(1 << 30)
    assert message in cli("build", "--model", tmp_path, status=2)


def test_a_formula_too_large_to_check_is_bad_usage():
    formula = "a, b = split(conv(x), 8000000, 8000000); a, b"
    assert "16000000 channels" in cli("compare", "--fuse", formula, status=2)


def test_a_greek_operand_on_an_ascii_terminal(tmp_path):
    formula = "\N{GREEK SMALL LETTER ALPHA} * conv(x)"
    cli(
        "build",
        "--op",
        "update",
        "--width",
        2,
        "--layout",
        "last",
        "--fuse",
        formula,
        "--out",
        tmp_path,
    )
    assert "* conv(x)" in run(*CLI, "inspect", tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout

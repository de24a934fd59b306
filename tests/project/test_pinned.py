"""What 1b8feae wrote opens, whole. Never write these files again.

They are of width 2: a formula's four kernels for x86-64-v2 and their wheel, a norm's step for sm_80,
a measured kit less its copy of convsmith, estimates, pickled layers and exported programs.
"""

import platform
import shutil
from pathlib import Path

import pytest
import torch
from support import cli, close, python

import convsmith
import convsmith.nn
from convsmith.compat import sglang
from convsmith.records.format import read_records

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "released" / "1b8feae"
FORMULA = "q, v = split(conv(x, delta[t, h, -k]), 16, 16); l2norm(q, 16), g[d] * v"
STEP = "--fuse", "rms_norm(conv(x), 8)", "--op", "update", "--width", 2, "--layout", "last"


@pytest.fixture
def stored(tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 CPU")
    shutil.unpack_archive(TESTS / "fixtures" / "v3" / "1b8feae.tar.xz", tmp_path)
    return tmp_path


def test_libraries_pass_compare(stored):
    cases = cli("compare", stored / "artifact")["cases"]
    assert {case["op"] for case in cases} == {"forward", "backward", "update", "serving"}
    assert cli("compare", stored / "sm_80", "--emulate")["ok"]


def test_a_wheel_serves_with_no_compiler(stored):
    (wheel,) = stored.glob("dist/*.whl")
    shutil.unpack_archive(wheel, stored / "site", "zip")
    program = """
        import sys
        sys.path.append(sys.argv[1])
        import convsmith, numpy as np
        x, taps = np.ones((1, 3, 32), "f").mT, np.ones((1, 3, 2, 2), "f")
        block = convsmith.load().fuse(sys.argv[2])
        q, v = block.forward(x, np.ones((32, 2), "f"), delta=taps, g=np.full(32, 3, "f"))
        print(round(float(q[0, 0, 0]), 3), v[0, 0].tolist())
    """
    env = {"CONVSMITH_JIT": "0", "CONVSMITH_CACHE": str(stored / "empty")}
    assert python(program, stored / "site", FORMULA, env=env) == "0.25 [6.0, 12.0, 12.0]\n"


def test_a_kit_is_imported_and_measured(stored):
    kit = stored / "kit"
    assert cli("kit", "import", kit, "--records", stored / "mine.json")["imported"] == 1
    (kernel,) = cli("kit", "measure", kit, "--out", stored / "again.json")["kernels"]
    assert (kernel["trials"], kernel["rejected"]) == (2, 0)


def test_records_of_newer_formulas_tune_a_build(stored):
    records = stored / "kit" / "results.json"
    (record,), trials = read_records(records).records, read_records(records).trials
    assert len(trials) == 2
    (kernel,) = cli("build", *STEP, "--target", "x86-64-v2", "--records", records)["kernels"]
    assert kernel["tuned"]
    assert kernel["schedules"][0]["knobs"].items() >= record.knobs.items()
    (estimate,) = read_records(stored / "estimates.json").records
    assert (estimate.target, estimate.spec.fuse) == ("sm_80", STEP[1])


@torch.no_grad()
def test_pickled_layers(kernels_run):
    saved = torch.load(RELEASED / "layers.pt", weights_only=False)
    x, layer, operands = saved["x"], saved["layer"], {name: saved[name] for name in ("delta", "g")}
    torch.testing.assert_close(layer(x, **operands), saved["layer_out"])
    got = saved["block"](x, layer.weight.flatten(1), layer.bias, **operands)
    torch.testing.assert_close(got, saved["layer_out"])
    assert kernels_run == ["forward", "forward"]
    close(saved["dynamic"](x.mT, saved["source"]), saved["dynamic_out"])
    close(saved["patched"](x), saved["patched_out"])


@pytest.mark.parametrize("name", ["formula", "functional"])
def test_exported_programs(name):
    def model(x, state, spare, pool, weight, delta, g):
        f = convsmith.fuse(FORMULA)
        return (
            *f(x, weight, delta=delta, g=g),
            *f.update(x, state, weight, delta=delta, g=g, final_state_out=spare),
            *f.update(x, state, weight, delta=delta, g=g),
            sglang.causal_conv1d_update(x, pool, weight),
        )

    shapes = [(2, 32, 5), *[(2, 32, 1)] * 3, (32, 2), (2, 5, 2, 2), (32,)]
    ours = [torch.randn(shape) for shape in shapes]
    theirs = [tensor.clone() for tensor in ours]
    want = model(*ours)
    got = torch.export.load(RELEASED / f"{name}.pt2").module()(*theirs)
    torch.testing.assert_close((got, theirs), (want, ours))

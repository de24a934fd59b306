"""What users have stored, and the programs they have written, keep working. Only add here."""

import ast
import inspect
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, cli

import convsmith
from convsmith.artifacts import builder
from convsmith.artifacts.manifest import read_manifest
from convsmith.core.signatures import signature
from convsmith.core.spec import Geometry, Spec
from convsmith.records.format import read_records

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def released(tmp_path):
    """An artifact of every operation and a measured kit, less its copy of convsmith, as 0.1.0
    wrote them for x86-64-v2 at width 2. Never build these again."""
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 CPU")
    shutil.unpack_archive(FIXTURES / "v1" / "0.1.0.tar.xz", tmp_path)
    return tmp_path


def test_released_libraries_still_pass_compare(released):
    cases = cli("compare", released / "artifact")["cases"]
    assert len({case["op"] for case in cases}) == 7
    assert all(case["ok"] for case in cases)


def test_released_libraries_still_run(released):
    kernels = convsmith.load(released / "artifact")
    x, weight = np.ones((1, 3, 2), "f").transpose(0, 2, 1), np.array([[1, 10]] * 2, "f")
    assert kernels.forward(x, weight)[0, 0].tolist() == [10, 11, 11]
    assert kernels.backward(x, weight, None, x).dweight[0].tolist() == [2, 3]
    for step in (kernels.update, kernels.serving):
        state = np.full((1, 2, 1), 5, "f")
        assert step(x, state, weight)[0, 0].tolist() == [15, 11, 11]
        assert state.ravel().tolist() == [1, 1]
    image, taps = np.ones((1, 3, 64), "f").transpose(0, 2, 1), np.ones((64, 64, 2), "f")
    assert kernels.conv(image, taps, padding="causal")[0, 0].tolist() == [64, 128, 128]


def test_released_records_still_tune_a_build(released):
    records, spec = released / "kit" / "results.json", ["--op", "update", "--width", 2]
    built = cli("build", *spec, "--layout", "last", "--target", "x86-64-v2", "--records", records)
    (record,), (kernel,) = read_records(records).records, built["kernels"]
    assert kernel["tuned"]
    assert kernel["schedules"][0]["knobs"]["lanes"] == record.knobs["lanes"]


def test_a_released_kit_is_still_imported_and_measured(released):
    kit = released / "kit"
    assert cli("kit", "import", kit, "--records", released / "mine.json")["imported"] == 1
    (kernel,) = cli("kit", "measure", kit, "--out", released / "again.json")["kernels"]
    assert (kernel["trials"], kernel["rejected"]) == (2, 0)


def test_the_generators_digest_covers_all_that_shapes_a_kernel():
    """Otherwise the cache would serve stale kernels. It follows the compiler's imports."""
    # These hold messages, file handling and questions to the machine.
    harmless = {"core/documents.py", "core/errors.py", "core/machine.py"}
    waiting, reached = [*ROOT.glob("codegen/*.py"), *ROOT.glob("schedules/*/*.py")], set()
    while waiting:
        reached.add(path := waiting.pop())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                files = [base, *(base / alias.name for alias in node.names)]
                waiting += {f.with_suffix(".py") for f in files if f.with_suffix(".py").is_file()}
        waiting = list(set(waiting) - reached)
    reached |= set(ROOT.glob("codegen/native/*"))
    missing = {str(path.relative_to(ROOT)) for path in reached - set(builder.generator_sources())}
    assert ROOT / "tracing" / "program.py" in reached
    assert missing <= harmless


def test_a_version_1_manifest_opens():
    artifact = read_manifest(FIXTURES / "v1")
    assert artifact.target.name == "x86-64-v3"
    assert [(entry.spec, entry.tuned) for entry in artifact.kernels] == [
        (Spec.of("update", width=2), True),
        (Spec.of("forward", "bfloat16", 3, "first", 2, weight_dtype="float32"), False),
        (Spec.of("conv", geometry=Geometry.of(4, 6, 3, padding="causal")), False),
    ]
    assert all(
        entry.files["library"] in artifact.sha256 and entry.schedules[0].knobs
        for entry in artifact.kernels
    )


def test_a_version_1_record_file_opens():
    stored = read_records(FIXTURES / "v1" / "records.json")
    (record,) = stored.records
    assert (record.spec, record.target, len(stored.trials)) == (
        Spec.of("update", width=2),
        "x86-64-v3",
        2,
    )
    assert record.knobs in [trial.knobs for trial in stored.trials]


def test_libraries_keep_their_argument_order():
    step = "weight bias out silu keep_skipped residual"
    released = {
        "forward": "x weight bias out silu residual seq_idx cu_seqlens initial_states final_states_out",
        "backward": "x weight bias dout dx dweight dbias silu seq_idx cu_seqlens initial_states dfinal_states dinitial_states",
        "update": f"x conv_state {step} cache_seqlens conv_state_indices final_state_out",
        "serving": f"x conv_states {step} query_start_loc cache_indices has_initial_state num_accepted_tokens "
        "num_computed_tokens block_idx_first_scheduled_token block_idx_last_scheduled_token initial_state_idx "
        "block_size pad_slot_id null_block_id right_aligned start_empty zero_first",
        "conv": "x weight bias out",
        "conv-backward-data": "dout weight dx",
        "conv-backward-weight": "x dout dweight dbias",
    }
    for op, names in released.items():
        spec = Spec.of(op, geometry=Geometry.of(1, 1, 1) if op.startswith("conv") else None)
        found = [argument.name for argument in signature(spec)]
        assert found[: len(names.split())] == names.split()


def test_the_public_names():
    names = {
        convsmith: "Error causal_conv1d_fn causal_conv1d_update conv conv_backward_data "
        "conv_backward_weight load patch unpatch",
        convsmith.nn: "CausalConv1d",
        convsmith.compat.vllm: "causal_conv1d_fn causal_conv1d_update",
        convsmith.compat.npu: "npu_fused_causal_conv1d npu_fused_causal_conv1d_v2",
    }
    for module, released in names.items():
        assert set(released.split()) <= set(module.__all__)
        assert all(callable(getattr(module, name)) for name in released.split())


def test_functions_keep_their_argument_order():
    positions = {
        convsmith.causal_conv1d_fn: "x weight bias seq_idx initial_states return_final_states final_states_out activation",
        convsmith.causal_conv1d_update: "x conv_state weight bias activation cache_seqlens conv_state_indices",
        convsmith.conv: "x weight bias",
        convsmith.conv_backward_data: "dout weight input_shape",
        convsmith.conv_backward_weight: "x dout weight_shape",
        convsmith.compat.vllm.causal_conv1d_fn: "x weight bias conv_states query_start_loc cache_indices "
        "has_initial_state activation pad_slot_id null_block_id block_idx_first_scheduled_token "
        "block_idx_last_scheduled_token initial_state_idx num_computed_tokens block_size_to_align metadata validate_data",
        convsmith.compat.vllm.causal_conv1d_update: "x conv_state weight bias activation conv_state_indices "
        "num_accepted_tokens query_start_loc max_query_len null_block_id block_idx_last_scheduled_token "
        "initial_state_idx validate_data out",
        convsmith.nn.CausalConv1d: "channels width bias activation dilation device dtype",
    }
    for function, names in positions.items():
        found = list(inspect.signature(function).parameters)
        assert found[: len(names.split())] == names.split()


@pytest.fixture
def second(tmp_path):
    """As 845be3c wrote them at width 2: a formula's kernels for x86-64-v2 and for sm_80, a step
    whose layouts share a library, a measured kit less its copy of convsmith, and estimates."""
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 CPU")
    shutil.unpack_archive(FIXTURES / "v2" / "845be3c.tar.xz", tmp_path)
    return tmp_path


@pytest.mark.parametrize("arguments", [["artifact"], ["shared"], ["sm_80", "--emulate"]])
def test_the_second_releases_libraries_still_pass_compare(second, arguments):
    assert cli("compare", *arguments, cwd=second)["ok"]


def test_a_released_formula_still_runs(second):
    fused = convsmith.load(second / "artifact").fuse("c*conv(b*x)*m[t] + s[d]")
    x, weight = np.ones((1, 3, 2), "f").transpose(0, 2, 1), np.array([[1, 10]] * 2, "f")
    operands = {"b": x, "c": 2 * x, "m": np.array([[1, 1, 0]], bool), "s": np.ones(2, "f")}
    assert fused.forward(x, weight, **operands)[0, 0].tolist() == [21, 23, 1]
    assert fused.backward(x, weight, None, x, **operands).doperands["s"].tolist() == [3, 3]


def test_the_second_releases_kit_and_estimates(second):
    assert cli("kit", "import", "kit", "--records", "mine.json", cwd=second)["imported"] == 1
    (kernel,) = cli("kit", "measure", "kit", "--out", "again.json", cwd=second)["kernels"]
    assert (kernel["trials"], kernel["rejected"]) == (2, 0)
    selection = "--op", "update", "--width", 2, "--layout", "last", "--dtype", "bf16"
    built = cli("build", *selection, "--target", "sm_80", "--records", "estimates.json", cwd=second)
    (record,) = read_records(second / "estimates.json").records
    assert built["kernels"][0]["schedules"][0]["knobs"].items() >= record.knobs.items()

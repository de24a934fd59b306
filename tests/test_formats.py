"""What users have stored, and the programs they have written, keep working. Only add here."""

import inspect
from pathlib import Path

import convsmith
from convsmith.artifacts.manifest import read_manifest
from convsmith.core.signatures import signature
from convsmith.core.spec import Geometry, Spec
from convsmith.records.format import read_records

FIXTURES = Path(__file__).parent / "fixtures"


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
        assert [argument.name for argument in signature(spec)] == names.split()


def test_the_public_names():
    assert all(callable(getattr(convsmith, name)) for name in convsmith.__all__)
    positions = {
        convsmith.compat.vllm.causal_conv1d_fn: "x weight bias conv_states query_start_loc cache_indices "
        "has_initial_state activation pad_slot_id null_block_id block_idx_first_scheduled_token "
        "block_idx_last_scheduled_token initial_state_idx num_computed_tokens block_size_to_align metadata validate_data",
        convsmith.compat.vllm.causal_conv1d_update: "x conv_state weight bias activation conv_state_indices "
        "num_accepted_tokens query_start_loc max_query_len null_block_id block_idx_last_scheduled_token "
        "initial_state_idx validate_data out",
        convsmith.nn.CausalConv1d: "channels width bias activation dilation device dtype",
    }
    for function, names in positions.items():
        assert list(inspect.signature(function).parameters) == names.split()

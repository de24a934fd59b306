"""What users have from the releases keeps working. They wrote `released/`: 7f5b095 its top level,
and 845be3c the folder of that name."""

import inspect
import json
import operator
import platform
import shutil
from pathlib import Path

import pytest
import torch
from support import close, python

import convsmith
import convsmith.nn
from convsmith.compat import sglang

RELEASED = Path(__file__).parents[1] / "released"
PARAMETERS = {
    "causal_conv1d_fn": "x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, final_states_out=None, activation=None, *, cu_seqlens=None, residual=None, dilation=1",
    "causal_conv1d_update": "x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, conv_state_indices=None, *, residual=None, dilation=1, final_state_out=None",
    "conv": "x, weight, bias=None, **geometry",
    "conv_backward_data": "dout, weight, input_shape, **geometry",
    "conv_backward_weight": "x, dout, weight_shape, **geometry",
    "load": "folder",
    "patch": "model",
    "unpatch": "model",
    "nn.CausalConv1d": "channels, width, bias=True, activation=None, dilation=1, *, device=None, dtype=None",
    "nn.CausalConv1d.forward": "self, x, **options",
    "nn.CausalConv1d.step": "self, x, state, **options",
    "nn.CausalConv1d.new_state": "self, batch",
    "nn.CausalConv1d.reset_parameters": "self",
    "compat.vllm.causal_conv1d_fn": "x, weight, bias, conv_states, query_start_loc, cache_indices=None, has_initial_state=None, activation='silu', pad_slot_id=-1, null_block_id=0, block_idx_first_scheduled_token=None, block_idx_last_scheduled_token=None, initial_state_idx=None, num_computed_tokens=None, block_size_to_align=0, metadata=None, validate_data=False",
    "compat.vllm.causal_conv1d_update": "x, conv_state, weight, bias=None, activation=None, conv_state_indices=None, num_accepted_tokens=None, query_start_loc=None, max_query_len=-1, null_block_id=0, block_idx_last_scheduled_token=None, initial_state_idx=None, validate_data=False, out=None",
    "compat.npu.npu_fused_causal_conv1d": "x, weight, conv_states, *, query_start_loc=None, cache_indices=None, initial_state_mode=None, bias=None, num_accepted_tokens=None, activation='None', pad_slot_id=-1, run_mode=0, residual_connection=0, max_query_len=-1, num_computed_tokens=None, block_idx_first_scheduled_token=None, block_idx_last_scheduled_token=None, initial_state_idx=None, block_size=128, conv_mode='default'",
    "compat.npu.npu_fused_causal_conv1d_v2": "x, weight, conv_states, *, query_start_loc=None, cache_indices=None, initial_state_mode=None, bias=None, num_accepted_tokens=None, activation='None', pad_slot_id=-1, run_mode=0, residual_connection=0, max_query_len=-1, num_computed_tokens=None, block_idx_first_scheduled_token=None, block_idx_last_scheduled_token=None, initial_state_idx=None, block_size=128, conv_mode='default'",
}
METHODS = {
    "forward": "x, weight, bias=None, *, activation=None, seq_idx=None, cu_seqlens=None, initial_states=None, return_final_states=False, final_states_out=None, residual=None, dilation=1, out=None",
    "backward": "x, weight, bias, dout, *, activation=None, seq_idx=None, cu_seqlens=None, initial_states=None, dfinal_states=None, residual=None, dilation=1, out=None",
    "update": "x, conv_state, weight, bias=None, *, activation=None, cache_seqlens=None, conv_state_indices=None, residual=None, dilation=1, final_state_out=None, out=None",
    "serving": "x, conv_states, weight, bias=None, *, activation=None, query_start_loc=None, cache_indices=None, has_initial_state=None, num_accepted_tokens=None, num_computed_tokens=None, block_idx_first_scheduled_token=None, block_idx_last_scheduled_token=None, initial_state_idx=None, block_size=0, pad_slot_id=-1, null_block_id=-1, right_aligned=False, start_empty=False, zero_first=False, residual=None, out=None",
    "conv": "x, weight, bias=None, *, out=None, **geometry",
    "conv_backward_data": "dout, weight, input_shape, *, out=None, **geometry",
    "conv_backward_weight": "x, dout, weight_shape, *, out=None, **geometry",
}


def assert_still_takes(function, released):
    """New parameters need a default, and may not move a released one."""
    before = inspect.signature(eval(f"lambda {released}: None")).parameters
    now = inspect.signature(function).parameters
    # SGLang's prefill swallowed unknown keywords, and now refuses them.
    before = {name: old for name, old in before.items() if name != "kwargs"}
    for name, old in before.items():
        assert now[name].kind == old.kind, name
        assert old.default in (old.empty, now[name].default), name
    positional = [name for name, old in before.items() if old.kind == old.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional
    new = [p for n, p in now.items() if n not in before and p.kind is not p.VAR_KEYWORD]
    assert [p.name for p in new if p.default is p.empty] == []


def test_names():
    released = ["Error", *(name for name in PARAMETERS if "." not in name)]
    assert set(released) <= set(convsmith.__all__)
    assert issubclass(convsmith.Error, Exception)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    assert_still_takes(operator.attrgetter(name)(convsmith), PARAMETERS[name])


def test_the_runtimes_methods(artifact):
    kernels = convsmith.load(artifact)
    for name, released in METHODS.items():
        assert_still_takes(getattr(kernels, name), released)
    x = torch.ones(1, 2, 3)
    gradients = kernels.backward(x, torch.ones(2, 4), None, x)
    assert gradients._fields == ("dx", "dweight", "dbias", "dinitial_states")


def test_a_pickled_layer():
    layer, x, want = torch.load(RELEASED / "layer.pt", weights_only=False)
    close(layer(x), want)
    close(layer.step(x, layer.new_state(2)), want)


def test_a_pickled_patched_model(kernels_run):
    model, tokens, want = torch.load(RELEASED / "patched.pt", weights_only=False)
    with torch.no_grad():
        close(model(tokens).logits, want)
        model.generate(tokens, min_new_tokens=2, max_new_tokens=2)
        assert kernels_run == ["forward", "forward", "update"]
        assert convsmith.patch(model) == 1
        convsmith.unpatch(model)
        close(model(tokens).logits, want)
    assert len(kernels_run) == 3


def test_an_exported_program():
    def model(x, state, spare, weight, filters):
        y = convsmith.causal_conv1d_fn(x, weight, activation="silu")
        steps = convsmith.causal_conv1d_update(x, state, weight, final_state_out=spare)
        steps = steps + convsmith.causal_conv1d_update(x, state, weight)
        z = convsmith.conv(x, filters, padding="causal")
        dx = convsmith.conv_backward_data(z, filters, x.shape, padding="causal")
        dfilters = convsmith.conv_backward_weight(x, z, filters.shape, padding="causal")
        return y, steps, z, dx, dfilters

    ours = [torch.randn(shape) for shape in [(2, 8, 6), (2, 8, 3), (2, 8, 3), (8, 4), (4, 8, 3)]]
    theirs = [tensor.clone() for tensor in ours]
    want = model(*ours)
    got = torch.export.load(RELEASED / "program.pt2").module()(*theirs)
    torch.testing.assert_close((got, theirs), (want, ours), rtol=0, atol=0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
def test_a_released_library_serves_all_but_the_newer_arguments(tmp_path):
    shutil.unpack_archive(RELEASED.parent / "fixtures/v1/0.1.0.tar.xz", tmp_path)
    serving = convsmith.load(tmp_path / "artifact").serving
    x, pool, weight = torch.ones(1, 2, 1), torch.ones(1, 2, 1), torch.ones(2, 2)
    with pytest.raises(
        convsmith.Error, match=r"not take intermediate_conv_window\. Build it again"
    ):
        serving(2 * x, pool, weight, intermediate_conv_window=torch.zeros(1, 1, 2, 1))
    assert serving(x, pool, weight).tolist() == [[[2], [2]]]


def test_the_second_releases_parameters_and_operators(artifact):
    pinned = json.loads((RELEASED / "845be3c/signatures.json").read_text())
    kernels = convsmith.load(artifact)
    for part, owner in {
        "functions": convsmith,
        "fused": convsmith.fuse("conv(x)"),
        "kernels": kernels,
        "fused kernels": kernels.fuse("conv(x)"),
    }.items():
        for name, released in pinned[part].items():
            assert_still_takes(operator.attrgetter(name)(owner), released)
    assert set(pinned["operators"]) <= set(map(str, torch._C._jit_get_all_schemas()))


def test_pickled_fused_and_patched_layers(kernels_run):
    saved = torch.load(RELEASED / "845be3c/layers.pt", weights_only=False)
    close(saved["fused"](saved["x"], b=saved["b"], c=saved["c"]), saved["fused_out"])
    close(saved["patched"](saved["x"]), saved["patched_out"])
    assert len(kernels_run) == 2


def test_an_exported_formula():
    def model(x, state, spare, pool, weight, b, lengths):
        f = convsmith.fuse("conv(b * x)")
        return (
            f(x, weight, b=b, lengths=lengths),
            f.update(x, state, weight, b=b, final_state_out=spare),
            f.update(x, state, weight, b=b),
            sglang.causal_conv1d_update(x, pool, weight),
        )

    shapes = [(2, 8, 5), (2, 8, 1), (2, 8, 1), (2, 8, 1), (8, 2), (2, 8, 5)]
    ours = [*map(torch.randn, shapes), torch.tensor([5, 3])]
    theirs = [tensor.clone() for tensor in ours]
    for tensors in (ours, theirs):
        tensors[5].requires_grad_()
    want = model(*ours)
    got = torch.export.load(RELEASED / "845be3c/fused.pt2").module()(*theirs)
    for results in (want, got):
        results[0].sum().backward()
    torch.testing.assert_close((got, theirs, theirs[5].grad), (want, ours, ours[5].grad))


def test_importing_the_layer_registers_every_operator():
    program = "import sys, torch, convsmith.nn; print(len(torch.export.load(sys.argv[1]).graph.nodes) > 0)"
    assert python(program, RELEASED / "845be3c/fused.pt2") == "True\n"

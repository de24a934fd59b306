"""The engines' plugins, on stand-ins for the engines. `make engines` uses the real ones."""

import importlib.metadata
import sys
import types

import pytest
import tomllib
import torch
from support import ROOT, close, plain_conv, python

from convsmith.compat import _plugins, sglang, vllm

SERVES = "convsmith serves vllm's causal_conv1d_fn, causal_conv1d_update.\n"
OPS = "vllm.model_executor.layers.mamba.ops"


def their_prefill(x, weight, bias, conv_states, query_start_loc, cache_indices=None, **kwargs):
    raise NotImplementedError


def their_step(x, conv_state, weight, bias=None, activation=None, out=None, enable_pdl=False):
    raise NotImplementedError


def newer_step(x, conv_state, weight, rotate=False):
    raise NotImplementedError


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setenv("CONVSMITH_ENGINES", "1")

    def install(name, **members):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        vars(sys.modules[name]).update(members)
        return sys.modules[name]

    install("vllm.platforms", current_platform=types.SimpleNamespace(is_cpu=lambda: False))
    return install


def test_vllm_is_routed_wherever_it_has_imported_the_functions(module, capsys):
    module(f"{OPS}.causal_conv1d", causal_conv1d_fn=their_prefill, causal_conv1d_update=their_step)
    layer = module("vllm.layer", step=their_step)
    _plugins.vllm()
    assert capsys.readouterr().err == SERVES
    x, state, weight = torch.randn(2, 8), torch.randn(2, 8, 3), torch.randn(8, 4)
    want, out = plain_conv(x[..., None], weight, past=state)[..., 0], torch.empty_like(x)
    # By the engine's order of parameters, which is not ours.
    layer.step(x, state, weight, None, None, out, True)
    close(out, want)


def test_an_unknown_parameter_leaves_that_function_to_the_engine(module, capsys):
    theirs = module(
        f"{OPS}.causal_conv1d", causal_conv1d_fn=their_prefill, causal_conv1d_update=newer_step
    )
    _plugins.vllm()
    assert theirs.causal_conv1d_update is newer_step
    assert theirs.causal_conv1d_fn is not their_prefill
    assert "does not know rotate" in capsys.readouterr().err


def test_vllms_cpu_prefill_has_no_null_block(module):
    def cpu_prefill(x, weight, bias, conv_states, query_start_loc, cache_indices=None, **kwargs):
        raise NotImplementedError

    module("vllm.platforms", current_platform=types.SimpleNamespace(is_cpu=lambda: True))
    module(f"{OPS}.causal_conv1d", causal_conv1d_fn=their_prefill, causal_conv1d_update=their_step)
    cpu = module(
        f"{OPS}.cpu.causal_conv1d",
        causal_conv1d_fn_cpu=cpu_prefill,
        causal_conv1d_update_cpu=newer_step,
    )
    _plugins.vllm()
    x, pool = torch.randn(5, 8).T, torch.zeros(1, 8, 3)
    cpu.causal_conv1d_fn_cpu(
        x, torch.randn(8, 4), None, pool, torch.tensor([0, 5]), torch.tensor([0])
    )
    assert torch.equal(pool[0], x[:, 2:])


def test_a_cpu_function_that_is_the_usual_one_again_gets_one_true_line(module, capsys):
    module("vllm.platforms", current_platform=types.SimpleNamespace(is_cpu=lambda: True))
    module(f"{OPS}.causal_conv1d", causal_conv1d_fn=their_prefill, causal_conv1d_update=their_step)
    functions = {"causal_conv1d_fn_cpu": their_prefill, "causal_conv1d_update_cpu": their_step}
    module(f"{OPS}.cpu.causal_conv1d", **functions)
    for _ in range(2):
        _plugins.vllm()
        (line,) = capsys.readouterr().err.splitlines()
        assert "causal_conv1d_update_cpu" in line
        assert "leaves" not in line


def test_the_engines_own_defaults_hold(module):
    def step(x, conv_state, weight, activation="silu", conv_state_indices=None, pad_slot_id=-1):
        raise NotImplementedError

    theirs = module(
        f"{OPS}.causal_conv1d", causal_conv1d_fn=their_prefill, causal_conv1d_update=step
    )
    _plugins.vllm()
    x, pool, weight = torch.ones(1, 8), torch.zeros(1, 8, 3), torch.ones(8, 4)
    y = theirs.causal_conv1d_update(x, pool, weight, conv_state_indices=torch.tensor([0]))
    close(y, torch.nn.functional.silu(torch.ones(1, 8)))


def test_the_engine_takes_a_call_that_has_no_kernel(module, monkeypatch, capsys):
    def step(x, conv_state, weight):
        return "the engine's"

    theirs = module(
        f"{OPS}.causal_conv1d", causal_conv1d_fn=their_prefill, causal_conv1d_update=step
    )
    monkeypatch.setenv("CONVSMITH_JIT", "0")
    _plugins.vllm()
    arguments = torch.ones(1, 8), torch.zeros(1, 8, 22), torch.ones(8, 23)
    assert [theirs.causal_conv1d_update(*arguments) for _ in range(2)] == ["the engine's"] * 2
    said = capsys.readouterr().err
    assert (said.count("Warning"), said.count("convsmith build")) == (1, 1)


@pytest.mark.parametrize("is_known", [True, False])
def test_sglang_leaves_its_cuda_kernels_only_if_both_functions_are_ours(module, is_known):
    hooks = {}
    registry = types.SimpleNamespace(
        register=lambda target, hook, kind: hooks.update({target: kind})
    )
    kinds = types.SimpleNamespace(REPLACE="replace")
    module("sglang.srt.plugins.hook_registry", HookRegistry=registry, HookType=kinds)
    step = their_step if not is_known else sglang.causal_conv1d_update
    module(_plugins._SGLANG, causal_conv1d_fn=sglang.causal_conv1d_fn, causal_conv1d_update=step)
    wrapper = module(
        "sglang.srt.layers.attention.mamba.causal_conv1d",
        _HAS_CONV1D_KERNEL=True,
        _get_seq_lens_cpu=lambda offsets, x: "waited for the GPU",
    )
    _plugins.sglang()
    served = ["causal_conv1d_fn", "causal_conv1d_update"][: 1 + is_known]
    assert hooks == {f"{_plugins._SGLANG}.{name}": "replace" for name in served}
    assert wrapper._HAS_CONV1D_KERNEL is not is_known
    assert (wrapper._get_seq_lens_cpu(None, None) is None) is is_known


def test_without_the_variable_they_import_nothing():
    program = """
        import importlib.metadata, sys
        for group in ("vllm.general_plugins", "sglang.srt.plugins"):
            importlib.metadata.entry_points(group=group)["convsmith"].load()()
        print({"torch", "vllm", "sglang"} & set(sys.modules))
    """
    assert python(program, env={"CONVSMITH_ENGINES": ""}) == "set()\n"


@pytest.mark.parametrize(
    "group", ["vllm.general_plugins", "sglang.srt.plugins", "torch_dynamo_backends"]
)
def test_slim_declares_the_same_plugins(group):
    point = importlib.metadata.entry_points(group=group)["convsmith"]
    assert tomllib.loads((ROOT / "slim/pyproject.toml").read_text())["project"]["entry-points"][
        group
    ] == {"convsmith": point.value}


def test_split_outputs_are_written_in_place(monkeypatch):
    x, weight, pools = torch.randn(9, 24).T, torch.randn(24, 4), torch.zeros(2, 3, 24, 3)
    options = {"cache_indices": torch.tensor([2, -1]), "seq_lens_cpu": None}
    options["query_start_loc"] = torch.tensor([0, 7, 9])
    whole = vllm.causal_conv1d_fn(
        x, weight, None, pools[0], options["query_start_loc"], options["cache_indices"]
    )
    want = whole.unflatten(0, (3, 8)).mT.contiguous()
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda self: pytest.fail("it copied"))
    got = sglang.causal_conv1d_fn(x, weight, None, pools[1], output_split_size=8, **options)
    assert torch.equal(got, want)
    assert torch.equal(*pools)

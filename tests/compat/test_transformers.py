import copy
import importlib
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from models import DELTA, FAMILIES, convolutions, generate, make
from support import cli, python

import convsmith
from convsmith.compat._model_layers import read_model
from convsmith.core.presets import find_model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_gives_the_same_numbers(family, kernels_run):
    stock, tokens = make(family), torch.randint(3, 64, (2, 7))
    patched, mask = copy.deepcopy(stock), torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
    layers = convsmith.patch(patched)
    assert layers == len(convolutions(stock)) == convsmith.patch(patched)

    def results(model):
        output = model.train()(tokens, labels=tokens, use_cache=False)
        gradients = torch.autograd.grad(
            output.loss, list(model.parameters()), allow_unused=True, materialize_grads=True
        )
        model.eval()
        return (
            output.logits,
            gradients,
            generate(model, tokens, mask),
            generate(model, tokens[:, :2]),
        )

    want = results(stock)
    assert kernels_run == []
    torch.testing.assert_close(results(patched), want, rtol=1e-4, atol=1e-6)
    assert [kernels_run.count(op) for op in ("forward", "backward", "update")] == [
        3 * layers,
        layers,
        6 * layers,
    ]
    kernels_run.clear()
    convsmith.unpatch(patched)
    assert torch.equal(patched(tokens).logits, stock(tokens).logits)
    assert kernels_run == []


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_file_gives_the_models_convolution(family, tmp_path):
    model = make(family)
    model.config.save_pretrained(tmp_path)
    found, conv = find_model(str(tmp_path)), convolutions(model)[0]
    assert (found.channels, found.width, found.bias) == (
        conv.in_channels,
        conv.kernel_size[0],
        conv.bias is not None,
    )


MIXERS = {
    "mamba": "MambaMixer",
    "falcon_mamba": "FalconMambaMixer",
    "mamba2": "Mamba2Mixer",
    "jamba": "JambaMambaMixer",
    "bamba": "BambaMixer",
    "granitemoehybrid": "GraniteMoeHybridMambaLayer",
    "nemotron_h": "NemotronHMamba2Mixer",
    "zamba2": "Zamba2MambaMixer",
    "lfm2": "Lfm2ShortConv",
    "lfm2_moe": "Lfm2MoeShortConv",
    "qwen3_next": "Qwen3NextGatedDeltaNet",
    "qwen3_5_text": "Qwen3_5GatedDeltaNet",
    "qwen3_5_moe_text": "Qwen3_5MoeGatedDeltaNet",
}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"mamba_d_conv": 3, "mamba_conv_bias": False, "mamba_n_groups": 2, "n_groups": 4},
        {"conv_kernel": 2, "use_conv_bias": False, "hidden_act": "gelu", "intermediate_size": 96},
        {"mamba_hidden_act": "gelu", "conv_bias": True},
    ],
    ids=["defaults", "legacy keys", "other keys", "rarer keys"],
)
@pytest.mark.parametrize("kind", MIXERS)
def test_a_sparse_config_is_read_as_transformers_reads_it(kind, keys, tmp_path):
    required = {"layer_types": ["conv"] * 32} if kind == "lfm2_moe" else {}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **required, **keys}))
    package = kind.removesuffix("_text")
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    with torch.device("meta"):
        mixer = getattr(module, MIXERS[kind])(transformers.AutoConfig.from_pretrained(tmp_path), 0)
    found, (conv,) = find_model(str(tmp_path)), convolutions(mixer)
    assert (found.channels, found.width, found.bias, found.silu) == (
        conv.in_channels,
        conv.kernel_size[0],
        conv.bias is not None,
        getattr(mixer, "activation", None) == "silu",
    )


def test_a_nested_text_config(tmp_path):
    transformers.Qwen3_5Config(
        text_config=DELTA | {"num_hidden_layers": 2, "linear_conv_kernel_dim": 3}
    ).save_pretrained(tmp_path)
    found = find_model(str(tmp_path / "config.json"))
    assert (found.channels, found.width) == (64, 3)


def test_an_activation_in_capitals(tmp_path):
    config = transformers.MambaConfig().to_dict() | {"hidden_act": "SiLU"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert find_model(str(tmp_path / "config.json")).silu


@pytest.mark.parametrize("keyword", ["cu_seqlens", "cu_seq_lens_q"])
def test_lfm2_keeps_packed_sequences_apart(keyword):
    stock = make("Lfm2").model.layers[0].conv
    patched, hidden = copy.deepcopy(stock), torch.randn(1, 12, 32)
    convsmith.patch(patched)
    apart = torch.cat([stock(piece) for piece in hidden.split([5, 7], dim=1)], dim=1)
    torch.testing.assert_close(patched(hidden, **{keyword: torch.tensor([0, 5, 12])}), apart)
    with pytest.raises(convsmith.Error, match=f"{keyword} runs from 0 to 13"):
        patched(hidden, **{keyword: torch.tensor([0, 5, 13])})


def test_mamba_130m_runs_from_an_artifact_without_compiling(tmp_path):
    cli("build", "--model", "mamba-130m", "--dtype", "float32", "--out", tmp_path / "kernels")
    program = """
        import sys, torch, transformers, convsmith
        torch.manual_seed(0)
        config = transformers.MambaConfig(hidden_size=768, num_hidden_layers=2, vocab_size=512)
        model, tokens = transformers.MambaForCausalLM(config).eval(), torch.randint(512, (1, 9))
        for layer in model.backbone.layers:
            for parameter in layer.mixer.conv1d.parameters():
                torch.nn.init.normal_(parameter)

        def generate():
            output = model.generate(tokens, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
            return output.sequences, output.logits

        before = generate()
        assert convsmith.patch(model) == 2
        torch.testing.assert_close(generate(), before, rtol=1e-4, atol=1e-4)
        assert "tvm" not in sys.modules
        print(open("/proc/self/maps").read())
    """
    environment = {
        "CONVSMITH_JIT": "0",
        "CONVSMITH_ARTIFACTS": str(tmp_path / "kernels"),
        "CONVSMITH_CACHE": str(tmp_path / "empty"),
    }
    mapped = python(program, env=environment)
    assert all(f"{tmp_path}/kernels/{op}-" in mapped for op in ("forward", "update"))


def test_an_activation_that_is_not_fused(kernels_run):
    model, tokens = make("Mamba", hidden_act="gelu"), torch.randint(3, 64, (2, 7))
    want = generate(model, tokens)
    convsmith.patch(model)
    torch.testing.assert_close(generate(model, tokens), want)
    assert set(kernels_run) == {"forward", "update"}


def test_a_cached_step_keeps_its_gradient():
    model, tokens = make("Lfm2"), torch.randint(3, 64, (2, 7))

    def gradient():
        with torch.no_grad():
            cache = model(tokens, use_cache=True).past_key_values
        return torch.autograd.grad(
            model(tokens[:, :1], past_key_values=cache).logits.sum(), convolutions(model)[0].weight
        )

    want = gradient()
    convsmith.patch(model)
    torch.testing.assert_close(gradient(), want)


def test_copies_of_a_patched_model_stay_patched(kernels_run):
    model = make("Mamba")
    convsmith.patch(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(torch.randint(3, 64, (2, 7)))
    assert kernels_run == ["forward"] * 4


def test_a_model_with_nothing_to_patch():
    with pytest.raises(convsmith.Error, match="Linear with nothing to patch"):
        convsmith.patch(torch.nn.Linear(2, 2))


def test_layers_whose_functions_are_globals():
    """As in transformers 5.17, and in any version without `kernels`."""
    program = """
        import copy
        import torch, transformers, convsmith
        from convsmith.compat import _transformers as ours
        from transformers.models.lfm2 import modeling_lfm2 as module

        # Make the layer's functions plain globals, and its slots unused.
        module.Lfm2ShortConv.forward = module.Lfm2ShortConv.forward.__wrapped__
        calls, original = [], module.causal_conv1d_fn
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            counted = lambda *a, f=getattr(ours, name), **k: calls.append(f.__name__[14:]) or f(*a, **k)
            setattr(ours, name, counted)
        sizes = dict(vocab_size=64, hidden_size=32, num_attention_heads=4, num_key_value_heads=2)
        config = transformers.Lfm2Config(**sizes, num_hidden_layers=2, layer_types=["conv", "full_attention"])
        stock, tokens = transformers.Lfm2ForCausalLM(config).eval(), torch.randint(3, 64, (1, 7))
        torch.nn.init.normal_(stock.model.layers[0].conv.conv.weight)
        patched = copy.deepcopy(stock)

        def generate(model):
            calls.clear()
            options = dict(output_logits=True, return_dict_in_generate=True)
            logits = model.generate(tokens, min_new_tokens=2, max_new_tokens=2, **options).logits
            print(calls)
            return logits

        print(convsmith.patch(patched), convsmith.patch(patched))
        twin = copy.deepcopy(patched)
        torch.testing.assert_close(generate(patched), generate(stock))
        convsmith.unpatch(patched)
        assert module.causal_conv1d_fn is original
        generate(patched), generate(twin)
        # As in 4.57.
        module.causal_conv1d_fn = None
        try:
            convsmith.patch(stock)
        except convsmith.Error as error:
            print(str(error).partition("; ")[2])
    """
    served = "['fn', 'update']"
    refusal = "expected transformers 5.17 or later."
    assert python(program).splitlines() == ["1 1", served, "[]", "[]", served, refusal]


MODELS = Path(transformers.__file__).parent / "models"
SERVED = sorted(
    path.parent.name
    for path in MODELS.glob("*/modeling_*.py")
    if "causal_conv1d_fn(" in path.read_text()
)

# A name that is not its folder's, and sizes that have no defaults.
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 64, "compress_ratio": 4}
NEEDED = {
    "inkling": {"model_type": "inkling_text"},
    "qwen4_exp": {"text_config": {f"indexer_{name}": size for name, size in INDEXER.items()}},
}


@pytest.mark.parametrize("kind", SERVED)
def test_every_family_that_patch_serves_has_a_model(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | NEEDED.get(kind, {})))
    found = find_model(str(tmp_path), read_model)
    assert found.channels >= 64
    assert 2 <= found.width <= 9

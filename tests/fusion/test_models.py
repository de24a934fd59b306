"""Unedited layers of transformers are fused whole, and give what they gave."""

import pytest
import torch
import transformers
from models import generate, make
from transformers.models.gemma3n import modeling_gemma3n as gemma3n
from transformers.models.gemma4 import modeling_gemma4 as gemma4
from transformers.models.inkling2 import modeling_inkling2 as inkling
from transformers.models.parakeet import modeling_parakeet as parakeet
from transformers.models.vibevoice_acoustic_tokenizer import (
    modeling_vibevoice_acoustic_tokenizer as vibe,
)
from transformers.models.wav2vec2_bert import modeling_wav2vec2_bert as bert

import convsmith

# Each layer, and what its formula must have.
LAYERS = {
    "LFM2": (lambda: make("Lfm2").model.layers[0].conv, "b * conv(x * a)"),
    "Mamba2": (lambda: make("Mamba2").backbone.layers[0].mixer, "split(silu(conv(x)), 64, 8, 8)"),
    "Qwen3.5": (lambda: make("Qwen3_5").model.layers[0].linear_attn, "rsqrt(sum(p_1 * p_1, 8)"),
    "Inkling 2": (lambda: inkling.Inkling2ShortConvolution(32, 4, 0, 0), "(conv(x) + x) /"),
    "Inkling 2, dynamic": (
        lambda: inkling.Inkling2DynamicShortConvolution(32, 32, 2, 4, 0, 0),
        "(conv(x, taps[t, h, -k]) + x) /",
    ),
    "Gemma 3n": (
        lambda: gemma3n.Gemma3nAudioConformerLightConv1d(
            transformers.Gemma3nAudioConfig(hidden_size=32)
        ),
        "silu(v * (mean(v ** 2)",
    ),
    "Gemma 4": (
        lambda: gemma4.Gemma4AudioLightConv1d(transformers.Gemma4AudioConfig(hidden_size=32)),
        "silu(v * (mean(v ** 2)",
    ),
    "Parakeet": (
        lambda: parakeet.ParakeetEncoderConvolutionModule(
            transformers.ParakeetEncoderConfig(hidden_size=32)
        ),
        "silu((conv(x * sigmoid(a), ahead=4) - b[d]) * c[d] + e[d])",
    ),
    "w2v-bert": (
        lambda: bert.Wav2Vec2BertConvolutionModule(transformers.Wav2Vec2BertConfig(hidden_size=32)),
        "silu(layer_norm(conv(x * sigmoid(a))",
    ),
    "VibeVoice": (
        lambda: vibe.VibeVoiceAcousticTokenizerConvNext1dLayer(
            transformers.VibeVoiceAcousticTokenizerConfig(), 32
        ),
        "x + conv(a[d] * (x * rsqrt(mean(x ** 2)",
    ),
}


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="convsmith", options={"rest": "eager"})


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.exhaustive
def test_a_layer_is_fused_whole(name, kernels_run):
    layer, x = LAYERS[name][0]().eval(), torch.randn(2, 11, 32, requires_grad=True)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    inputs = [x.mT] if name == "VibeVoice" else [x] * (1 + name.endswith("dynamic"))
    want, leaves = layer(*inputs), [x, *layer.parameters()]
    (found,) = convsmith.explain(layer, *inputs)
    assert found.is_whole, found
    assert LAYERS[name][1] in found.formula
    got, dout = compiled(layer)(*inputs), torch.randn_like(want)
    assert got.stride() == want.stride()
    both = ([y, *torch.autograd.grad(y, leaves, dout)] for y in (got, want))
    torch.testing.assert_close(*both, rtol=1e-3, atol=3e-4)
    assert kernels_run == ["forward", "backward"]


def test_a_patched_layer_gets_its_formula():
    layer = LAYERS["LFM2"][0]()
    x = torch.randn(2, 11, 32)
    want = layer(x)
    convsmith.patch(layer)
    assert [found.formula for found in convsmith.explain(layer, x)] == ["b * conv(x * a)"]
    torch.testing.assert_close(compiled(layer)(x), want)


@pytest.mark.parametrize("family", ["Lfm2", pytest.param("Mamba2", marks=pytest.mark.exhaustive)])
def test_generate_with_a_cache(family, kernels_run):
    model, tokens = make(family), torch.randint(1, 64, (2, 7))
    want = generate(model, tokens)
    model.forward = compiled(model.forward)
    torch.testing.assert_close(generate(model, tokens), want, rtol=1e-4, atol=1e-4)
    assert len(kernels_run) >= 4

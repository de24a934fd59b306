"""Each formula in the manual's table of models, against transformers' own code for that layer."""

import re
import runpy

import pytest
import torch
import transformers
from models import make
from support import ROOT
from transformers.models.inkling2 import modeling_inkling2 as inkling
from transformers.models.parakeet import modeling_parakeet as parakeet
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import convsmith

TABLE = dict(
    re.findall(r"^\| (.+?) \| `(.*conv\(.*)` \|$", (ROOT / "docs/formulas.md").read_text(), re.M)
)
CHECKED = {}


def checks(model):
    return lambda function: CHECKED.setdefault(model, function)


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module.eval()


def tokens(channels):
    return torch.randn(2, 11, channels, requires_grad=True)


def taps_of(conv):
    return conv.weight.squeeze(1)


# Each returns transformers' results, (B, L, channels), and a function that gives the formula's from
# `run`, which takes the arguments of a formula. Last come the tensors that have gradients.


@checks("Qwen3.5, Qwen3-Next, Kimi Linear")
def gated_deltanet():
    x, weight = tokens(8192), torch.randn(8192, 4, requires_grad=True)
    q, k, v = qwen.causal_conv1d_fn(x.mT, weight, None, "silu").mT.split([2048, 2048, 4096], -1)
    normed = [qwen.l2norm(each.unflatten(-1, (-1, 128))).flatten(-2) for each in (q, k)]
    return [*normed, v], lambda run: run(x, weight), [x, weight]


@checks("Mamba2, with dense outputs")
def mamba2():
    from transformers.models.mamba2.modeling_mamba2 import causal_conv1d_fn

    x, conv = tokens(5376), torch.nn.Conv1d(5376, 5376, 4, groups=5376)
    y = causal_conv1d_fn(x.mT, taps_of(conv), conv.bias, "silu").mT
    leaves = [x, *conv.parameters()]
    return y.split([5120, 128, 128], -1), lambda run: run(x, taps_of(conv), conv.bias), leaves


@checks("LFM2")
def lfm2():
    layer, hidden = make("Lfm2").model.layers[0].conv, tokens(32)

    def ours(run):
        b, c, x = layer.in_proj(hidden).chunk(3, -1)
        return [layer.out_proj(*run(x, taps_of(layer.conv), b=b, c=c))]

    return [layer(hidden)], ours, [hidden, *layer.parameters()]


def dynamic_layer():
    return randomised(inkling.Inkling2DynamicShortConvolution(32, 8, 2, 4, 0, 0))


@checks("Inkling 2")
def inkling2():
    layer, x, source = dynamic_layer(), tokens(32), tokens(8)

    def ours(run):
        delta = layer.weight_proj(source).unflatten(-1, (2, 4))
        return run(x, layer.static_weight.flip(0).T, delta=delta)

    return [layer(x, source)], ours, [x, source, *layer.parameters()]


@checks("Parakeet, with its batch norm folded")
def centred_conformer():
    config = transformers.ParakeetEncoderConfig(hidden_size=32, conv_kernel_size=9)
    layer, hidden = randomised(parakeet.ParakeetEncoderConvolutionModule(config)), tokens(32)
    mask = torch.arange(11) < torch.tensor([[11], [7]])

    def ours(run):
        x, a = layer.pointwise_conv1(hidden.mT).mT.chunk(2, -1)
        norm, conv = layer.norm, layer.depthwise_conv
        s = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        (y,) = run(
            x, taps_of(conv), conv.bias, a=a, mask=mask, s=s, b=norm.bias - s * norm.running_mean
        )
        return [layer.pointwise_conv2(y.mT).mT]

    pairs = mask[:, None, :, None] & mask[:, None, None, :]
    return [layer(hidden, pairs)], ours, [hidden, *layer.parameters()]


@checks("Gemma 4 audio")
def gemma4_audio():
    from transformers.models.gemma4 import modeling_gemma4 as gemma

    config = transformers.Gemma4AudioConfig(hidden_size=32, use_clipped_linears=False)
    layer, hidden = randomised(gemma.Gemma4AudioLightConv1d(config)), tokens(32)

    def ours(run):
        x, a = layer.linear_start(layer.pre_layer_norm(hidden)).chunk(2, -1)
        (y,) = run(x, taps_of(layer.depthwise_conv1d), a=a, g=layer.conv_norm.weight)
        return [layer.linear_end(y) + hidden]

    return [layer(hidden)], ours, [hidden, *layer.parameters()]


@checks("VibeVoice")
def vibevoice():
    from transformers.models.vibevoice_acoustic_tokenizer import (
        modeling_vibevoice_acoustic_tokenizer as vibe,
    )

    config = transformers.VibeVoiceAcousticTokenizerConfig()
    layer, x = randomised(vibe.VibeVoiceAcousticTokenizerConvNext1dLayer(config, 32)), tokens(32)
    conv, mixed = layer.mixer.conv, []
    layer.ffn_norm.register_forward_pre_hook(lambda module, inputs: mixed.append(inputs[0]))
    layer(x.mT)
    operands = {"gamma": layer.gamma, "g": layer.norm.weight}
    leaves = [x, *conv.parameters(), *operands.values()]
    return mixed, lambda run: run(x, taps_of(conv), conv.bias, **operands), leaves


@checks("RWKV's token shift")
def rwkv():
    from transformers.models.rwkv.modeling_rwkv import RwkvSelfAttention

    layer = randomised(
        RwkvSelfAttention(transformers.RwkvConfig(hidden_size=32, num_hidden_layers=2))
    )
    x, mixed = tokens(32), []
    for linear in (layer.receptance, layer.key, layer.value):
        linear.register_forward_pre_hook(lambda module, inputs: mixed.append((module, inputs[0])))
    layer.extract_key_value(x)
    mixes = {"r": layer.time_mix_receptance, "k": layer.time_mix_key, "v": layer.time_mix_value}

    def ours(run):
        previous_token = torch.tensor([1.0, 0.0]).expand(32, 2)
        return run(x, previous_token, **{name: 1 - mix.flatten() for name, mix in mixes.items()})

    theirs = [dict(mixed)[linear] for linear in (layer.receptance, layer.key, layer.value)]
    return theirs, ours, [x, *mixes.values()]


def as_list(results):
    return [*results] if isinstance(results, tuple) else [results]


def whole(fused):
    def run(x, weight, bias=None, **operands):
        operands = {name: t.mT if t.ndim == 3 else t for name, t in operands.items()}
        return [y.mT for y in as_list(fused(x.mT, weight, bias, **operands))]

    return run


def token_by_token(fused):
    def run(x, weight, bias=None, **operands):
        state, steps = torch.zeros(len(x), len(weight), weight.shape[1] - 1), []
        for t in range(x.shape[1]):
            now = {name: o[:, t] if o.ndim > 1 else o for name, o in operands.items()}
            steps.append(as_list(fused.update(x[:, t], state, weight, bias, **now)))
        return [torch.stack(result, 1) for result in zip(*steps, strict=True)]

    return run


@pytest.mark.parametrize("model", TABLE)
@pytest.mark.exhaustive
def test_outputs_gradients_and_decode(model):
    fused, (want, ours, leaves) = convsmith.fuse(TABLE[model]), CHECKED[model]()
    got, douts = ours(whole(fused)), [torch.randn_like(result) for result in want]
    found = [[*r, *torch.autograd.grad(r, leaves, douts)] for r in (got, want)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=2e-4)
    if "ahead" not in fused.formula:
        with torch.no_grad():
            torch.testing.assert_close(ours(token_by_token(fused)), [*want], rtol=1e-4, atol=2e-4)


def test_the_table_has_every_checked_model():
    assert TABLE.keys() == CHECKED.keys()


def test_patch_serves_inklings_dynamic_convolution(kernels_run):
    layer, x, source = dynamic_layer(), tokens(32), tokens(8)
    want = layer(x, source)
    assert convsmith.patch(layer) == 1
    got = layer(x, source)
    leaves = [x, source, *layer.parameters()]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), leaves)] for y in (got, want)))
    assert kernels_run == ["forward", "backward"]
    # In decode, the cache puts the last tokens in front of the new one.
    taps = layer.weight_proj(source[:, -1:]).unflatten(-1, (2, 4))
    route = convsmith.compat._transformers._ROUTES["dynamic_causal_conv1d_update"]
    arguments = x.mT[..., -4:], layer.static_weight, taps
    torch.testing.assert_close(
        route(inkling.dynamic_causal_conv1d_fn, *arguments),
        inkling.dynamic_causal_conv1d_fn(*arguments),
    )


@pytest.mark.parametrize("example", ["qwen_front_end", "jax_callback"])
def test_an_example(example, capsys):
    runpy.run_path(str(ROOT / f"examples/{example}.py"), run_name="__main__")
    assert re.search("same bits|agree with", capsys.readouterr().out)

import copy

import pytest
import torch
from models import generate, make
from torch import nn

import convsmith
from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.selection import Selection
from convsmith.core.spec import Spec
from convsmith.records import lookup
from convsmith.records.format import shipped
from convsmith.runtime import calls, sources


@pytest.fixture
def fetched(monkeypatch):
    """Each kernel that is taken from the cache or built, starting with none loaded."""
    calls.forget_plans()
    sources.ENVIRONMENT.found.clear()
    found, original = [], sources.Kernel

    def recorded(artifact, entry):
        found.append(entry.spec)
        return original(artifact, entry)

    monkeypatch.setattr(sources, "Kernel", recorded)
    return found


def test_a_language_model_needs_nothing_more_under_autocast(fetched, capsys):
    model, tokens = make("Mamba"), torch.randint(3, 64, (2, 7))
    convsmith.patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        # A call before it must not hide what the model needs.
        model(tokens)
        convsmith.warmup(model, tokens, labels=tokens)
        warmed = set(fetched)
        loss = model(tokens, labels=tokens).loss
        generate(model, tokens), generate(model, tokens[:, :2])
    loss.backward()
    assert set(fetched) == warmed
    assert {spec.op for spec in warmed} == {"forward", "backward", "update"}
    assert "warming up" in capsys.readouterr().err


def test_the_model_and_the_random_generator_are_unchanged(fetched):
    conv = nn.Conv1d(16, 16, 3, padding=1, groups=16)
    model, x = nn.Sequential(conv, nn.BatchNorm1d(16), nn.Dropout()), torch.randn(2, 16, 9)
    convsmith.patch(model)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    convsmith.warmup(model, x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert conv.weight.grad is None
    warmed = set(fetched)
    model(x.requires_grad_()).sum().backward()
    assert set(fetched) == warmed


def test_a_call_that_compiles_says_so_once(fetched, monkeypatch, caplog):
    x, weight = torch.ones(1, 2, 5), torch.ones(2, 4)
    monkeypatch.setattr(sources.ENVIRONMENT, "_compiled", 0)
    monkeypatch.setattr(builder, "cached", lambda spec, target: None)
    for length in (5, 4):
        convsmith.causal_conv1d_fn(x[..., :length], weight)
    assert caplog.messages == ["convsmith is compiling forward-float32-w4-channel-first, once."]


def test_a_models_selection_has_the_kernels_that_autocast_needs():
    specs = Selection.parse([], [], [], [], "lfm2", []).specs(targets.resolve("x86-64-v4"))
    for op in ("forward", "update", "backward"):
        assert Spec.of(op, "bfloat16", 3, weight_dtype="float32") in specs
    mixed = Spec.of("forward", "bfloat16", 3, weight_dtype="float32")
    borrowed, own = (
        [s.knobs for s in lookup.schedules_for(spec, targets.resolve("x86-64-v4"), [shipped()])]
        for spec in (mixed, mixed.plain)
    )
    assert borrowed == own != [{}]


def test_a_mask_that_needs_a_gradient_gets_its_kernel(fetched):
    layer = convsmith.nn.CausalConv1d(8, 2, fuse="conv(x * m[t])")
    x, mask = torch.randn(2, 8, 5), torch.rand(2, 5, requires_grad=True)
    convsmith.warmup(layer, x, m=mask)
    assert any(spec.position_gradients for spec in fetched)

"""`patch` on plain depthwise `nn.Conv1d` layers."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import depthwise
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.parametrizations import weight_norm

import convsmith


def assert_same_with_gradients(patched, stock, run):
    def results(model):
        y = run(model)
        torch.manual_seed(1)
        options = {"allow_unused": True, "materialize_grads": True}
        return (
            y,
            y.stride(),
            torch.autograd.grad(y, [*model.parameters()], torch.randn_like(y), **options),
        )

    torch.testing.assert_close(results(patched), results(stock), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"padding": "valid", "bias": False},
        {"padding": "same", "width": 4},
        {"padding": 2, "dilation": 2},
        *({"padding": 2, "padding_mode": mode} for mode in ("reflect", "replicate")),
        {"padding": "same", "padding_mode": "circular"},
    ],
    ids=str,
)
def test_every_geometry(options, kernels_run):
    stock, x = depthwise(**options), torch.randn(2, 11, 16).mT
    patched = copy.deepcopy(stock)
    assert convsmith.patch(patched) == convsmith.patch(patched) == 1
    assert_same_with_gradients(patched, stock, lambda model: model(x))
    torch.testing.assert_close(patched(x[0]), stock(x[0]))
    assert kernels_run == ["forward", "backward", "forward"]


def test_a_layer_that_we_could_slow_down_stays_pytorchs(kernels_run):
    model = nn.Sequential(depthwise(padding=1), depthwise(stride=2))
    assert (convsmith.patch(model), convsmith.served(model)) == (1, ["0"])
    model(torch.randn(2, 16, 11))
    assert kernels_run == ["forward"]


def test_autocast():
    stock, x = depthwise(padding=1), torch.randn(2, 16, 11)
    convsmith.patch(patched := copy.deepcopy(stock))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(patched(x), stock(x), atol=0.02, rtol=0.02)


def test_hooks_parametrisations_copies_and_unpatch(kernels_run):
    model, x, seen = nn.Sequential(weight_norm(depthwise(padding=1))), torch.randn(2, 16, 11), []
    stock = copy.deepcopy(model)
    model[0].register_forward_hook(lambda *_: seen.append(len(kernels_run)))
    convsmith.patch(model)
    model.load_state_dict(stock.state_dict())
    assert_same_with_gradients(model, stock, lambda model: model(x))
    assert seen == [1]
    convsmith.unpatch(model)
    kernels_run.clear()
    assert torch.equal(model(x), stock(x))
    convsmith.patch(layer := depthwise(padding=1))
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled):
        torch.testing.assert_close(twin(x), F.conv1d(x, layer.weight, layer.bias, 1, 1, 1, 16))
    assert kernels_run == ["forward"] * 3


class Trimmed(nn.Conv1d):
    def forward(self, x):
        return super().forward(x)[..., :-1]


class Inlined(nn.Conv1d):
    def forward(self, x):
        return F.conv1d(x, self.weight, groups=16)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.served = self.again = Trimmed(16, 16, 3, padding=1, groups=16)
        self.inlined, self.read = Inlined(16, 16, 3, groups=16), depthwise()
        self.others = nn.Sequential(nn.Conv1d(16, 16, 3, groups=8), depthwise(stride=4))

    def forward(self, x):
        return self.others(F.conv1d(self.inlined(self.served(x)), self.read.weight, groups=16))


def test_a_user_sees_which_layers_are_served(kernels_run, caplog):
    model = Mixed()
    assert convsmith.patch(model) == 3
    assert convsmith.served(model) == ["served", "inlined", "read"]
    model(torch.randn(1, 16, 20))
    assert kernels_run == ["forward"]
    assert [message for message in caplog.messages if "compiling" not in message] == [
        "convsmith leaves others.1 alone: at its stride of 4, convsmith can be slower."
    ]


SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
SPEECH = SIZES | {"conv_depthwise_kernel_size": 3}
MODELS = {
    "Wav2Vec2ConformerModel": (
        SPEECH
        | {
            "conv_dim": [8],
            "conv_stride": [2],
            "conv_kernel": [4],
            "num_conv_pos_embedding_groups": 2,
        },
        lambda: torch.randn(2, 40),
    ),
    "Wav2Vec2BertModel": (
        SPEECH | {"feature_projection_input_dim": 8},
        lambda: torch.randn(2, 11, 8),
    ),
    "ParakeetEncoder": (
        SIZES | {"conv_kernel_size": 3, "num_mel_bins": 16, "subsampling_conv_channels": 4},
        lambda: torch.randn(2, 64, 16),
    ),
    "RecurrentGemmaModel": (
        SIZES | {"vocab_size": 32, "lru_width": 16, "conv1d_width": 3, "num_hidden_layers": 3},
        lambda: torch.randint(32, (2, 11)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_against_stock(name, kernels_run):
    kind, (config, inputs) = getattr(transformers, name), MODELS[name]
    stock, x = kind(kind.config_class(**config)).eval(), inputs()
    # Some of the default weights are so small that a wrong convolution would not show.
    for layer in stock.modules():
        if isinstance(layer, nn.Conv1d) and layer.groups == 16:
            nn.init.normal_(layer.weight)
    patched = copy.deepcopy(stock)
    assert convsmith.patch(patched) == 2
    assert_same_with_gradients(patched, stock, lambda model: model(x).last_hidden_state)
    assert kernels_run == ["forward"] * 2 + ["backward"] * 2


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv_takes_pytorchs_names_for_padding():
    x, weight = torch.randn(2, 16, 9), torch.randn(16, 1, 4)
    for padding, taps in (("same", weight), ("valid", weight[..., :3])):
        options = {"padding": padding, "groups": 16}
        torch.testing.assert_close(convsmith.conv(x, taps, **options), F.conv1d(x, taps, **options))
    with pytest.raises(convsmith.Error, match="expected 1 with padding='same'"):
        convsmith.conv(x, weight, padding="same", stride=2, groups=16)


def set_on(layer, **attributes):
    vars(layer).update(attributes)
    return layer


def with_buffer_weight():
    layer = depthwise(bias=False)
    weight = layer.weight.detach()
    del layer.weight
    layer.register_buffer("weight", weight)
    return layer


class Padding(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(input=F.pad(x, (2, 0)), weight=self.weight, bias=self.bias)


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = depthwise()

    def forward(self, x):
        return sum(self.conv(v.to(self.conv.weight.dtype)) for v in (x, -2 * x))


ODD_LAYERS = {
    "its own padding": lambda: set_on(
        depthwise(padding=1, padding_mode="replicate"), _reversed_padding_repeated_twice=[2, 0]
    ),
    "numbers for tuples": lambda: set_on(depthwise(), padding=0, stride=1, dilation=1),
    "a buffer for a weight": with_buffer_weight,
    "keywords": lambda: Padding(16, 16, 3, groups=16),
    "called in a comprehension": Indirect,
}


@pytest.mark.parametrize("kind", ODD_LAYERS)
def test_an_odd_layer_is_served_with_the_same_result(kind, kernels_run):
    layer, x = ODD_LAYERS[kind](), torch.randn(2, 16, 11)
    want = layer(x)
    assert convsmith.patch(layer) == 1
    torch.testing.assert_close(layer(x), want)
    assert kernels_run


def test_what_knows_only_pytorchs_convolution_gets_it_with_a_warning(caplog):
    stock, x = Padding(16, 16, 3, groups=16), torch.randn(2, 16, 11)
    convsmith.patch(layer := copy.deepcopy(stock))
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(x), stock(x))
    assert "leaves a call of a patched layer to PyTorch: it got a Proxy" in caplog.text
    convsmith.patch(layer := copy.deepcopy(stock := depthwise()))
    for each in (layer, stock):
        call_for_per_sample_grads(each)(x).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad_sample, stock.weight.grad_sample)


def test_a_patched_layer_is_freed_at_once():
    convsmith.patch(layer := depthwise())
    alive = weakref.ref(layer)
    del layer
    assert alive() is None

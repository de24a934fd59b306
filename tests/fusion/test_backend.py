"""Whatever a module does, the back end gives what eager PyTorch does."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import convsmith
from convsmith.fusion import backend

D = 16


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def formulas(monkeypatch):
    """Those that the back end has put into graphs."""
    seen, rewrite = [], backend.rewrite
    monkeypatch.setattr(backend, "rewrite", lambda *a: (seen.append(a[1]), rewrite(*a)))
    return seen


def tensors(dtype=torch.float32, batch=2, length=D):
    """By default the length equals the channels, so that axes can be mistaken."""
    shapes = {"x": (batch, D, length), "w": (D, 1, 3), "p": (D, 1), "q": (D,), "r": (batch, D, 1)}
    found = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    found["z"] = torch.randn(batch, length, D, dtype=dtype).mT
    found["h"] = torch.randn(batch, 2, 1, length, dtype=dtype)
    return {name: t.requires_grad_() for name, t in found.items()} | {
        "m": torch.rand(batch, 1, length) < 0.7
    }


def function_of(*lines):
    scope = {"torch": torch, "F": F, "D": D}
    scope["causal"] = lambda v, w: F.conv1d(v, w, padding=2, groups=D)[..., : v.shape[-1]]
    body = "\n    ".join(["v = x", *lines[:-1], f"return {lines[-1]}"])
    exec(f"def layer(x, w, p, q, r, z, h, m):\n    {body}", scope)
    return scope["layer"]


def outcome(function, given):
    torch.manual_seed(1)
    results = function(**given)
    results = [*results] if isinstance(results, tuple) else [results]
    leaves = [t for t in given.values() if t.requires_grad]
    loss = sum((y.float() * torch.arange(y.numel()).cos().view(y.shape)).sum() for y in results)
    gradients = (
        torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()
    )
    return results, gradients


def assert_same(function, given, rest="eager", tolerance=2e-4, compiled=None):
    compiled = compiled or torch.compile(function, backend="convsmith", options={"rest": rest})
    (got, got_gradients), (want, want_gradients) = (
        outcome(compiled, given),
        outcome(function, given),
    )
    for ours, theirs in zip([*got, *got_gradients], [*want, *want_gradients], strict=True):
        scale = tolerance * max(theirs.abs().max().item(), 1)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=scale)
    assert [y.squeeze().dim_order() for y in got] == [y.squeeze().dim_order() for y in want]


# Each is a program's lines, and the formula that it must get.
CASES = {
    "causal(x, w)": "conv(x)",
    "F.conv1d(F.pad(x, (2, 0)), w, q, groups=D)": "conv(x)",
    "F.conv1d(F.pad(x.mT, (0, 0, 2, 0)).permute(0, 2, 1), w, groups=D)": "conv(x)",
    "F.conv1d(x, w, padding=2, groups=D).narrow(2, 0, x.size(2))": "conv(x)",
    "F.silu(F.conv1d(x, w, padding=2, groups=D))[:, :, :-2]": "silu(conv(x))",
    "F.conv1d(x, w, padding='same', dilation=2, groups=D)": "conv(x, ahead=1)",
    "F.conv1d(x[0], w, padding=1, groups=D)": "conv(x, ahead=1)",
    "(F.pad(x, (2, 0)).unfold(-1, 3, 1).flip(-1) * w).sum(-1)": "conv(x)",
    "z * causal(x * x.sigmoid(), w)": "a * conv(x * sigmoid(x))",
    "a, b = causal(x, w).chunk(2, 1); F.silu(a) * b": (
        "p_0, p_1 = split(conv(x), 8, 8); silu(p_0) * p_1"
    ),
    "causal(x.masked_fill(~m, 0), w) + r": "conv(where(a[t], 0, x)) + b[b, d]",
    "causal(x, w).unflatten(1, (2, 8)) * h": "conv(x) * a[t, h]",
    "causal(x, w) * (p.exp() + 1).reciprocal()": "conv(x) * a[d]",
    # Traps.
    "F.conv1d(F.pad(x, (2, 0), 'reflect'), w, groups=D)": "conv(x)",
    "F.conv1d(F.pad(x * z, (2, 0), value=1.0), w, groups=D)": "conv(x)",
    "F.conv1d(F.pad(x, (2, 0)).sigmoid(), w, groups=D)": "conv(x)",
    "F.conv1d(torch.cat([r, r, x], 2), w, groups=D)": "conv(x)",
    "F.conv1d(x, w, padding=5, groups=D)": "conv(x)",
    "y = F.conv1d(x, w, padding=2, groups=D); y[..., :-2], y[..., 2:]": "conv(x)",
    "y = causal(x, w); y - y.mean(-1, keepdim=True)": "conv(x)",
    "causal(x - x.mean(-1, keepdim=True), w)": "conv(x - a[b, d])",
    "(F.pad(x, (2, 0)).unfold(-1, 3, 1).flip(-1, 2) * w).sum(-1)": None,
    "causal((x.double() + 1).float(), w)": "conv(x)",
    "y = causal(x, w); y * y.mT": "conv(x)",
    "y = causal(x, w); y + y * y.mT": "conv(x)",
    "y = causal(x, w); c = y.contiguous(); c.mul_(2); y + c": "conv(x)",
    "y = causal(z, w); c = y.mT.contiguous(); F.relu(c, True); y + c.mT": "conv(x)",
    "causal(x.double().float(), w) * torch.tensor(0.1, dtype=torch.float64)": "conv(x) * a[d]",
    "causal(x, w) * q": "conv(x) * a[t]",
    "u = x * z; causal(u, w), u": "conv(x)",
    "u = x.clone(); t = u + z; u.mul_(2); causal(t, w) + u": "conv(x) + a",
    "y = causal(x, w); t = y.sigmoid(); y += 1; t * y": None,
    "y = causal(x, w); a = y[:, :8]; y.mul_(2); a + y[:, 8:]": None,
    "F.dropout(causal(z, w), 0.5, True)": "conv(x)",
    "F.batch_norm(causal(x, w), None, None, training=True)": "conv(x)",
    "causal(x, w).half().float()": "conv(x)",
    "causal(z, w).contiguous().view(2, -1)": "conv(x)",
    "F.conv1d(z, w, padding=1, groups=D).view(2, -1)": "conv(x, ahead=1)",
}


@pytest.mark.parametrize("program", CASES)
def test_a_spelling_or_a_trap(program, formulas):
    assert_same(function_of(*program.split("; ")), tensors())
    assert CASES[program] is None or formulas == [CASES[program]]


STEPS = """v * z | v + p | v * m | v / (p * p + 1) | 1 - v | -v | v * r | torch.sin(v) | v.tanh() | v.square()
F.silu(v) | F.gelu(v) | F.gelu(v, approximate="tanh") | F.elu(v) | F.leaky_relu(v, 0.2) | F.mish(v)
F.softplus(v) | v.clamp(-1, 1) | v.clamp(min=0.1) | F.hardtanh(v) | torch.add(v, z, alpha=2) | v.erf()
torch.where(v > 0, v, z) | v.where(m, z) | v.masked_fill(m, 2.0) | torch.maximum(v, z) | v * v.sign()
v * torch.rsqrt(v.pow(2).mean(1, keepdim=True) + 1e-3) | v - v.mean(2, keepdim=True) | v.cumsum(2)
F.layer_norm(v.mT, (D,), q).mT | F.rms_norm(v.transpose(1, 2), [D], q, 1e-3).permute(0, 2, 1)
F.normalize(v, dim=1) | v / (v.abs().sum(1).unsqueeze(1) + 1) | F.dropout(v, 0.5, False) | v + x
F.normalize(v.reshape(v.shape[0], 2, 8, -1), dim=2).flatten(1, 2) | v.double().float() | v.flip(1)
F.batch_norm(v, q.detach(), q.detach().exp(), q, q) | v.contiguous() | (v + 1).relu_() | v.detach() + v
F.glu(torch.cat([v, z], 1), 1) | (v.unflatten(1, (2, 8)) * h).flatten(1, 2) | v / v.shape[-1]"""
CONVOLUTIONS = """causal(v, w) | F.conv1d(F.pad(v, (4, 0)), w, q, dilation=2, groups=D)
F.conv1d(v, w, q, 1, 1, 1, D) | F.conv1d(F.pad(v, (1, 1), "replicate"), w, groups=D)
F.conv1d(F.pad(v, (1, 0)), w, padding=2, groups=D)[..., 1:-2]"""
ENDS = """v | v.mT | v, u | v.split([4, 12], 1) | F.glu(v, 1) | v[:, 2:9] * p[:7] | v[..., 1:] | v.sum(1)
v.mT.reshape(-1, D) | v.unflatten(1, (2, 8)).repeat_interleave(2, dim=1) * 3"""


def drawn(seed):
    draw = random.Random(seed)

    def some(choices, count):
        return [draw.choice(choices.replace("\n", " | ").split(" | ")) for _ in range(count)]

    lines = [
        *some(STEPS, draw.randint(0, 2)),
        *some(CONVOLUTIONS, 1),
        *some(STEPS, draw.randint(1, 3)),
    ]
    lines = [f"v = {line}" for line in lines]
    lines.insert(draw.randint(0, len(lines)), "u = v")
    return [*lines, *some(ENDS, 1)], draw.choice([(2, D), (1, 5), (3, 1), (1, 1)])


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(4, 8))]
)
def test_a_random_module(seed, formulas):
    lines, (batch, length) = drawn(seed)
    assert_same(function_of(*lines), tensors(batch=batch, length=length))
    assert len(formulas) == 1, lines


def test_with_inductor_one_graph_serves_every_shape(formulas, kernels_run):
    layer = function_of("y = causal(x * x.sigmoid(), w)", "(z * y).cumsum(1) / y.shape[-1]")
    compiled = torch.compile(layer, backend="convsmith", dynamic=True)
    for batch, length in [(4, 9), (5, 21)]:
        assert_same(layer, tensors(batch=batch, length=length), compiled=compiled)
    assert formulas == ["a * conv(x * sigmoid(x))"]
    assert kernels_run == ["forward", "backward"] * 2


def test_under_autocast_a_float32_residual_stays_float32(formulas):
    layer, given = function_of("z + causal(x.bfloat16()[:, :, :].cumsum(0), w)"), tensors()
    with torch.autocast("cpu"):
        assert_same(layer, given, tolerance=2e-2)
    assert formulas == ["a + conv(x)"]


def test_float16_does_not_overflow_where_eager_works_in_float32():
    layer = function_of("(causal(x, w).float() * 300).square()")
    assert_same(layer, {n: t.detach() for n, t in tensors(torch.float16).items()}, tolerance=2e-2)


def test_it_fuses_inside_a_checkpoint(formulas):
    inner = "lambda v, w: causal(v, w).relu()"
    assert_same(
        function_of(f"torch.utils.checkpoint.checkpoint({inner}, x, w, use_reentrant=False)"),
        tensors(),
    )
    assert formulas == ["relu(conv(x))"]


def test_a_gpu_graph_gets_the_same_formula_and_leaves_long_histories():
    def found(dilation):
        with FakeTensorMode():
            x, w = torch.empty(2, D, 99, device="cuda"), torch.empty(D, 1, 3, device="cuda")
            graph = torch.fx.Graph()
            inputs = graph.placeholder("x"), graph.placeholder("w")
            conv = graph.call_function(torch.conv1d, (*inputs, None, 1, dilation, dilation, D))
            y = graph.call_function(F.silu, (conv,))
            graph.output((y,))
            for node, value in zip(
                [*inputs, conv, y], [x, w, x.new_empty(x.shape), x.new_empty(x.shape)], strict=True
            ):
                node.meta["example_value"] = value
            module = torch.fx.GraphModule({}, graph)
            (entry,) = backend.fuse_graph(module)
            return entry, entry.formula and module(x, w)[0]

    entry, y = found(1)
    assert entry.formula, entry
    assert (entry.formula, y.shape, y.device.type) == ("silu(conv(x, ahead=1))", (2, D, 99), "cuda")
    assert "can be slower" in found(16)[0].reason


def test_explain_builds_nothing_and_changes_nothing(kernels_run):
    conv = torch.nn.Conv1d(D, D, 3, padding=1, groups=D)
    strided = torch.nn.Conv1d(D, D, 3, stride=2, groups=D)
    model = torch.nn.Sequential(
        conv, torch.nn.SiLU(), torch.nn.BatchNorm1d(D), strided, torch.nn.Dropout()
    )
    x = torch.randn(2, D, 9)
    convsmith.patch(model)
    before = {n: t.clone() for n, t in model.state_dict().items()}, torch.get_rng_state()
    first, second = convsmith.explain(model, x)
    torch.testing.assert_close((dict(model.state_dict()), torch.get_rng_state()), before)
    assert kernels_run == []
    assert (first.formula, first.width, first.layout) == (
        "silu(conv(x, ahead=1))",
        3,
        "channel-first",
    )
    assert "batch_norm is in training" in str(first)
    assert second.formula is None
    assert "stride of 2" in str(second)
    y = convsmith.fuse(first.formula)(x, conv.weight[:, 0], conv.bias)
    torch.testing.assert_close(y, model[:2](x))


def test_a_bad_option_is_named():
    with pytest.raises(Exception, match="expected rest to be 'inductor'"):
        torch.compile(torch.sin, backend="convsmith", options={"rest": "fast"})(torch.ones(1))


def test_on_a_gpu_a_norm_that_no_template_takes_stays_outside():
    def formula(channel_last):
        graph = torch.fx.Graph()
        x, w = graph.placeholder("x"), graph.placeholder("w")
        conv = graph.call_function(torch.conv1d, (x, w, None, 1, 1, 1, D))
        y = graph.call_function(F.normalize, (conv,))
        graph.output((y,))
        with FakeTensorMode():
            shapes = {x: (2, D, 99), w: (D, 1, 3), conv: (2, D, 99), y: (2, D, 99)}
            for node, shape in shapes.items():
                order = (0, 2, 1) if channel_last and node is x else (0, 1, 2)
                node.meta["example_value"] = torch.empty_permuted(shape, order, device="cuda")
            return backend.fuse_graph(torch.fx.GraphModule({}, graph))[0].formula

    assert ("sum(" in formula(True), formula(False)) == (True, "conv(x, ahead=1)")

"""On inputs that magnify rounding, a formula is never clearly less accurate than PyTorch's own
float32 operators. The measure is PyTorch in float64, which shares nothing with our accuracy rule."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import channel_last

import convsmith
from convsmith.bench.torch_formula import TorchFormula
from convsmith.core.parser import parse

SHAPE = 2, 64, 7
INPUTS = {
    "usual": lambda: torch.randn(SHAPE),
    "constant rows": lambda: torch.full(SHAPE, 12345.678),
    "large mean": lambda: 3000 + torch.randn(SHAPE),
    "zeros": lambda: torch.zeros(SHAPE),
    "some zeros": lambda: torch.randn(SHAPE).relu(),
    "1e14": lambda: 1e14 * torch.randn(SHAPE).sign(),
    "1e16": lambda: 1e16 * torch.randn(SHAPE).sign(),
    "small": lambda: 1e-12 * torch.randn(SHAPE),
}


def by_pytorch(formula):
    def run(x, weight):
        def conv(u):
            return F.conv1d(F.pad(u, (1, 0)), weight[:, None], groups=len(weight))

        return TorchFormula(parse(formula))(x, {}, conv)

    return run


def results_and_gradients(run, x, weight, douts):
    """A result whose `dout` is None is not used."""
    leaves = x.clone().requires_grad_(), weight.to(x.dtype).clone().requires_grad_()
    results = run(*leaves)
    results = [results] if torch.is_tensor(results) else results
    used = [(r, d.to(r.dtype)) for r, d in zip(results, douts, strict=True) if d is not None]
    outputs, upstream = zip(*used, strict=True)
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def assert_as_accurate(formula, uses):
    ours, theirs = convsmith.fuse(formula), by_pytorch(formula)
    torch.manual_seed(0)
    # The first filter passes x on, so that what follows the convolution meets those inputs too.
    weights = torch.tensor([0.0, 1.0]).repeat(SHAPE[1], 1), torch.randn(SHAPE[1], 2)
    for (name, make), weight in itertools.product(INPUTS.items(), weights):
        x = channel_last(make())
        douts = [
            channel_last(x.sign() + torch.randn(SHAPE)) if is_used else None for is_used in uses
        ]
        calls = (ours, x), (theirs, x), (theirs, x.double())
        found = (results_and_gradients(run, v, weight, douts) for run, v in calls)
        for number, (got, pytorch, exact) in enumerate(zip(*found, strict=True)):
            counts = pytorch.isfinite() & exact.isfinite()
            error, their_error, size = (
                v.where(counts, 0).abs().max().item() for v in (got - exact, pytorch - exact, exact)
            )
            assert error <= 10 * their_error + 1e-5 * size + 1e-37, (name, number)


@pytest.mark.parametrize("norm", ["layer_norm", "l2norm"])
def test_norms(norm):
    assert_as_accurate(f"{norm}(conv(x))", [True])


def test_an_angle_gives_its_sine_or_nan():
    x = torch.tensor([[[0.5, 1e5, 1e9, 2e9, 1e20]]])
    both = convsmith.fuse("y = conv(x); sin(y), cos(y)")(x, torch.ones(1, 1))
    for got, want in zip(both, (x.sin(), x.cos()), strict=True):
        torch.testing.assert_close(got[..., :3], want[..., :3], atol=1e-6, rtol=0)
        assert got[..., 3:].isnan().all()


STEPS = st.sampled_from(
    [
        *("{}", "silu({})", "tanh({})", "gelu({})", "softplus({})", "relu({})", "sqrt(abs({}))"),
        *("layer_norm({})", "layer_norm({}, 16)", "rms_norm({})", "l2norm({}, 8)"),
        *("({0} - mean({0}))", "({} * sigmoid(x))"),
    ]
)


@pytest.mark.exhaustive
@settings(max_examples=6, phases=[Phase.generate])
@given(st.tuples(STEPS, STEPS, STEPS), st.sampled_from([(1, 0), (0, 1), (1, 1)]))
def test_random_formulas_with_some_results_used(steps, uses):
    before, first, second = steps
    formula = f"y = conv({before.format('x')}); {first.format('y')} * 2, {second.format('y')}"
    assert_as_accurate(formula, uses)

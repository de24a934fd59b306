import pytest
import torch
from hypothesis import given
from problems import LAYOUTS, problems
from support import assert_meets_rule, channel_last, close, plain_conv

from convsmith import causal_conv1d_fn
from convsmith.core.spec import Spec
from convsmith.runtime.kernels import kernels


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@given(problems())
def test_the_adjoint_identity(problem):
    x, weight = (tensor.round() for tensor in problem[:2])
    dout = torch.randn_like(x).round()
    gradients, product = (
        kernels.backward(x, weight, None, dout),
        (causal_conv1d_fn(x, weight) * dout).sum(),
    )
    assert product == (gradients.dx * x).sum() == (gradients.dweight * weight).sum()


@LAYOUTS
@pytest.mark.parametrize(
    ("batch", "states", "options"),
    [
        (2, 2, {}),
        (2, 2, {"seq_idx": torch.tensor([[0, 0, 1, 1, 1, 2, 2], [3, 3, 3, 3, -1, -1, -1]])}),
        (2, 2, {"seq_idx": torch.tensor([[0, 1, 0, 0, 2, 0, 2], [-1, 3, -1, 3, 3, 1, 3]])}),
        (1, 4, {"cu_seqlens": torch.tensor([0, 1, 3, 3, 7])}),
    ],
    ids=["plain", "seq_idx", "returning ids", "cu_seqlens"],
)
def test_gradcheck(lay_out, batch, states, options):
    def function(x, weight, bias, initial, residual):
        return causal_conv1d_fn(
            lay_out(x),
            weight,
            bias,
            initial_states=initial,
            return_final_states=True,
            activation="silu",
            residual=residual,
            **options,
        )

    tokens = (batch, 3, 7)
    assert torch.autograd.gradcheck(
        function, leaves(tokens, (3, 4), 3, (states, 3, 3), tokens, dtype=torch.float64)
    )


@LAYOUTS
def test_an_expanded_dout(lay_out):
    x, weight, bias, state = inputs = leaves((2, 8, 5), (8, 4), 8, (2, 8, 3))
    y = causal_conv1d_fn(lay_out(x), weight, bias, initial_states=state, activation="silu")
    want = torch.autograd.grad(plain_conv(x, weight, bias, True, state).sum(), inputs)
    for pair in zip(torch.autograd.grad(y.sum(), inputs), want, strict=True):
        close(*pair)


def test_tiny_pieces_with_initial_states():
    x, weight, states = inputs = leaves((1, 8, 12), (8, 4), (4, 8, 3))
    y = causal_conv1d_fn(
        x,
        weight,
        initial_states=states,
        activation="silu",
        cu_seqlens=torch.tensor([0, 1, 3, 3, 12]),
    )
    pieces = zip(x.split([1, 2, 0, 9], -1), states.split(1), strict=True)
    want = torch.cat(
        [plain_conv(piece, weight, None, True, past) for piece, past in pieces if piece.numel()], -1
    )
    dout = torch.randn_like(y)
    for pair in zip(
        torch.autograd.grad(y, inputs, dout),
        torch.autograd.grad(want, inputs, dout.double()),
        strict=True,
    ):
        close(*pair)


def test_float16_swish_without_a_bias():
    x, weight = leaves((4, 16, 50), (16, 4), dtype=torch.float16)
    dout = torch.randn_like(x)
    causal_conv1d_fn(x, weight, activation="swish").backward(dout)
    results = {"dx": x.grad, "dweight": weight.grad}
    assert_meets_rule(
        Spec.of("backward", "float16"), results, x=x, weight=weight, dout=dout, silu=True
    )


@LAYOUTS
def test_the_same_bits_on_any_number_of_threads(lay_out):
    x, dout = (lay_out(torch.randn(4, 64, 4096).bfloat16()) for _ in range(2))
    weight, bias, usual, runs = torch.randn(64, 4), torch.randn(64), torch.get_num_threads(), []
    for i in range(20):
        torch.set_num_threads(1 + i % 4)
        runs.append(kernels.backward(x, weight, bias, dout, activation="silu")[:3])
    torch.set_num_threads(usual)
    assert all(
        torch.equal(a, b) for gradients in runs for a, b in zip(gradients, runs[0], strict=True)
    )


@LAYOUTS
def test_long_sums_of_equal_terms_meet_the_rule(lay_out):
    x, weight, bias = lay_out(torch.full((1, 2, 400_000), 0.1)), torch.ones(2, 4), torch.ones(2)
    gradients = kernels.backward(x, weight, bias, x)
    results = {"dweight": gradients.dweight, "dbias": gradients.dbias}
    assert_meets_rule(Spec.of("backward"), results, x=x, weight=weight, bias=bias, dout=x)


def test_dout_laid_out_unlike_x():
    x, weight, dout = (
        channel_last(torch.randn(2, 40, 33)),
        torch.randn(40, 4),
        torch.randn(2, 40, 33),
    )
    dx = kernels.backward(x, weight, None, dout).dx
    assert torch.equal(dx, kernels.backward(x, weight, None, channel_last(dout)).dx)
    assert dx.stride() == x.stride()


def test_final_states_may_overwrite_the_initial_ones():
    x, weight, start = inputs = leaves((2, 8, 2), (8, 4), (2, 8, 3))
    state = start.clone()
    y, final = causal_conv1d_fn(x, weight, None, None, state, True, state, "silu")
    assert final is state
    want = (
        plain_conv(x, weight, None, True, start).sum()
        + torch.cat([start, x], -1)[..., -3:].square().sum()
    )
    for pair in zip(
        torch.autograd.grad(y.sum() + state.square().sum(), inputs),
        torch.autograd.grad(want, inputs),
        strict=True,
    ):
        close(*pair)

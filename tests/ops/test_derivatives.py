"""Forward mode, torch.func and second derivatives."""

import pytest
import torch
import torch.nn.functional as F
from problems import assert_every_derivative, leaves
from support import close, plain_conv
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import convsmith
import convsmith.nn  # It registers the operators that stored programs name.
from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.compat import sglang

ones, ints = torch.ones, torch.tensor


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("batch", "sequences"),
    [
        (2, {}),
        (2, {"seq_idx": ints([[0, 0, 1, 1, 1], [3, 3, 3, -1, -1]])}),
        (1, {"cu_seqlens": ints([0, 1, 4])}),
        (2, {"lengths": ints([4, 0])}),
    ],
    ids=["plain", "seq_idx", "cu_seqlens", "lengths"],
)
def test_the_causal_function(batch, sequences, activation):
    def function(x, weight, bias, state, residual):
        options = {"residual": residual, "activation": activation, "return_final_states": True}
        return causal_conv1d_fn(x, weight, bias, initial_states=state, **options, **sequences)

    assert_every_derivative(function, leaves((batch, 2, 5), (2, 4), (2,), (2, 2, 4), (batch, 2, 5)))


def test_the_causal_function_with_no_options():
    assert_every_derivative(causal_conv1d_fn, leaves((2, 2, 5), (2, 4)))


def test_dense_convolution():
    x, weight, bias, dout = leaves((2, 2, 5), (3, 2, 2), (3,), (2, 3, 5))
    causal = {"padding": "causal"}
    assert_every_derivative(lambda *a: convsmith.conv(*a, **causal), (x, weight, bias))
    assert_every_derivative(
        lambda *a: convsmith.conv_backward_data(*a, x.shape, **causal), (dout, weight)
    )
    assert_every_derivative(
        lambda *a: convsmith.conv_backward_weight(*a, weight.shape, **causal), (x, dout)
    )


def test_known_values():
    x, weight = ones(1, 2, 4), ones(2, 4)
    assert jvp(lambda v: causal_conv1d_fn(v, weight), (x,), (x,))[1][0, 0].tolist() == [1, 2, 3, 4]
    assert grad(lambda v: causal_conv1d_fn(v, weight).sum())(x)[0, 0].tolist() == [4, 3, 2, 1]
    causal_conv1d_fn(x, weight)
    with forward_ad.dual_level():
        y = causal_conv1d_fn(forward_ad.make_dual(x, x), weight)
        assert forward_ad.unpack_dual(y).tangent[0, 0].tolist() == [1, 2, 3, 4]


PAIRS = {
    "causal": (
        lambda x, w, b: causal_conv1d_fn(x, w, b, activation="silu"),
        lambda x, w, b: plain_conv(x, w, b, True),
        [(2, 2, 5), (2, 4), (2,)],
    ),
    "dense": (
        lambda x, w, b: convsmith.conv(x, w, b, padding="causal"),
        lambda x, w, b: F.conv1d(F.pad(x, (1, 0)), w, b),
        [(2, 2, 5), (3, 2, 2), (3,)],
    ),
}
ALL = (0, 1, 2)


def loss(f):
    return lambda *inputs: f(*inputs).square().sum()


def stacked(tensor):
    return torch.stack([tensor, 2 * tensor, -tensor], -1)


TRANSFORMS = {
    "jacrev": lambda f, *a: jacrev(f, ALL)(*a),
    "jacfwd": lambda f, *a: jacfwd(f, ALL)(*a),
    "vjp under no_grad": lambda f, *a: torch.no_grad(vjp(f, *a)[1])(f(*a)),
    "vjp of grad": lambda f, *a: vjp(grad(loss(f), ALL), *a)[1](a),
    "hessian": lambda f, *a: hessian(loss(f), ALL)(*a),
    "forward over forward": lambda f, *a: jacfwd(jacfwd(loss(f), ALL), ALL)(*a),
    "reverse over forward": lambda f, *a: jacrev(jacfwd(loss(f), ALL), ALL)(*a),
    "third": lambda f, *a: jacrev(hessian(loss(f), 1), 2)(*a),
    "per sample": lambda f, x, *a: vmap(grad(loss(f), ALL), (0, None, None))(x[:, None], *a),
    "mapped x": lambda f, x, *a: vmap(f, (-1, None, None))(stacked(x), *a),
    "ensemble": lambda f, x, *a: vmap(f, (None, -1, -1))(x, *map(stacked, a)),
    "grad of vmap": lambda f, x, *a: grad(loss(vmap(f, (-1, None, None))), ALL)(stacked(x), *a),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("pair", PAIRS)
def test_transforms_agree_with_pytorchs_convolution(pair, transform):
    ours, theirs, shapes = PAIRS[pair]
    inputs = [leaf.detach() for leaf in leaves(*shapes)]
    torch.testing.assert_close(*(TRANSFORMS[transform](f, *inputs) for f in (ours, theirs)))


def test_mapping_over_sequence_ids():
    x, weight, ids = (
        torch.randn(1, 2, 4),
        torch.randn(2, 4),
        ints([[[0, 0, 1, 1]], [[0, 1, 1, -1]]]),
    )
    want = torch.stack([causal_conv1d_fn(x, weight, None, row) for row in ids])
    assert torch.equal(vmap(lambda row: causal_conv1d_fn(x, weight, None, row))(ids), want)


def test_first_gradients_take_one_pass_however_they_are_asked_for(kernels_run):
    f, _, shapes = PAIRS["causal"]
    x, weight, bias = leaves(*shapes)
    f(x, weight, bias).sum().backward()
    vmap(grad(loss(f), ALL), (0, None, None))(x[:, None], weight, bias)
    assert kernels_run == ["forward", "backward"] * 2


def test_transforms_inside_a_compiled_function():
    def tangent(x, weight):
        return jvp(lambda v: causal_conv1d_fn(v, weight), (x,), (x,))[1]

    def gradient(x, weight):
        return grad(lambda v: causal_conv1d_fn(v, weight).sum())(x)

    def mapped(x, weight):
        return vmap(causal_conv1d_fn, (0, None))(x[None], weight)

    x, weight = torch.randn(1, 2, 4), torch.randn(2, 4)
    for function in (tangent, gradient, mapped):
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=function is mapped, backend="aot_eager")
        close(compiled(x, weight), function(x, weight))
    torch.compiler.reset()


def operator_by_name(x, state, weight):
    return torch.ops.convsmith.forward(x, weight, *[None] * 5, False, 1, None)[0]


@pytest.mark.parametrize(
    "function", [causal_conv1d_update, sglang.causal_conv1d_update, operator_by_name]
)
def test_what_has_no_derivative_says_so(function):
    x, state, weight = ones(1, 2, 1), torch.zeros(1, 2, 3), ones(2, 4)
    function(x, state.clone(), weight)
    for transform in (jacfwd, lambda f: lambda v: jvp(f, (v,), (v,))):
        with pytest.raises(convsmith.Error, match=r"no derivative|Forward mode cannot"):
            transform(lambda v: function(v, state, weight))(x)
    with forward_ad.dual_level(), pytest.raises(convsmith.Error):
        function(forward_ad.make_dual(x, x), state, weight)
    with pytest.raises(RuntimeError):
        grad(lambda v: function(v, state, weight).sum())(x)
    assert not state.any()


def test_silus_tangent_is_zero_far_below_zero_however_large_the_move():
    x = torch.full((1, 2, 3), -1e25)
    _, tangent = jvp(lambda x: causal_conv1d_fn(x, ones(2, 4), activation="silu"), (x,), (-x,))
    assert torch.equal(tangent, torch.zeros_like(x))

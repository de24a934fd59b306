import importlib
import inspect
import sys

import pytest
import torch
from support import ROOT, channel_last, close, plain_conv


@pytest.fixture
def dropin(monkeypatch):
    """Importable for one test only: transformers would otherwise find it too."""
    monkeypatch.syspath_prepend(ROOT / "dropin")
    for name in ("causal_conv1d_varlen", "cpp_functions"):
        importlib.import_module(f"causal_conv1d.{name}")
    yield sys.modules["causal_conv1d"]
    for name in [name for name in sys.modules if name.startswith("causal_conv1d")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("module", "name", "positional"),
    [
        (
            "causal_conv1d_interface",
            "causal_conv1d_fn",
            "x weight bias seq_idx initial_states return_final_states final_states_out activation",
        ),
        (
            "causal_conv1d_interface",
            "causal_conv1d_ref",
            "x weight bias initial_states return_final_states final_states_out activation seq_idx",
        ),
        (
            "causal_conv1d_interface",
            "causal_conv1d_update",
            "x conv_state weight bias activation cache_seqlens conv_state_indices",
        ),
        (
            "causal_conv1d_interface",
            "causal_conv1d_update_ref",
            "x conv_state weight bias activation cache_seqlens",
        ),
        ("causal_conv1d_varlen", "causal_conv1d_varlen_states", "x cu_seqlens state_len"),
        ("causal_conv1d_varlen", "causal_conv1d_varlen_states_ref", "x cu_seqlens state_len"),
        (
            "cpp_functions",
            "causal_conv1d_fwd_function",
            "x weight bias seq_idx initial_states final_states_out silu_activation",
        ),
        (
            "cpp_functions",
            "causal_conv1d_update_function",
            "x conv_state weight bias silu_activation cache_seqlens conv_state_indices",
        ),
        (
            "cpp_functions",
            "causal_conv1d_bwd_function",
            "x weight bias dout seq_idx initial_states dfinal_states dx return_dinitial_states silu_activation",
        ),
    ],
)
def test_signatures_are_those_of_causal_conv1d_1_7(dropin, module, name, positional):
    parameters = inspect.signature(getattr(getattr(dropin, module), name)).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == positional.split()


@pytest.mark.parametrize("lay_out", [torch.clone, channel_last])
@pytest.mark.parametrize("ids", [None, torch.tensor([[0, 0, 0, 0, 1, 1], [2, 2, 2, 2, -1, -1]])])
def test_it_accepts_what_the_original_refuses(dropin, lay_out, ids):
    x, weight, bias, state = (
        lay_out(torch.randn(2, 7, 6)),
        torch.randn(7, 4),
        torch.randn(7),
        torch.randn(2, 7, 3),
    )
    options = {
        "seq_idx": ids,
        "initial_states": state,
        "return_final_states": True,
        "activation": "swish",
    }
    torch.testing.assert_close(
        dropin.causal_conv1d_fn(x, weight, bias, **options),
        dropin.causal_conv1d_ref(x, weight, bias, **options),
    )


@pytest.mark.parametrize("seen", [None, torch.tensor([0, 13])])
@pytest.mark.parametrize("shape", [(2, 7), (2, 7, 3), (2, 7, 9)])
def test_update_equals_its_reference(dropin, seen, shape):
    x, weight, ours = torch.randn(shape), torch.randn(7, 4), torch.randn(2, 7, 5)
    theirs = ours.clone()
    want = dropin.causal_conv1d_update_ref(x, theirs, weight, None, "silu", seen)
    close(
        dropin.cpp_functions.causal_conv1d_update_function(x, ours, weight, None, True, seen, None),
        want,
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("lay_out", [torch.clone, channel_last])
def test_the_calls_that_mamba_ssm_makes(dropin, lay_out, compiled):
    """A slice of a projection, float32 weights, and dx written into a slice of its gradient."""
    forward, backward = (
        dropin.cpp_functions.causal_conv1d_fwd_function,
        dropin.cpp_functions.causal_conv1d_bwd_function,
    )
    if compiled:
        forward, backward = (
            torch.compile(f, fullgraph=True, backend="aot_eager") for f in (forward, backward)
        )
    xz, weight, bias = (
        lay_out(torch.randn(2, 16, 9).bfloat16()),
        torch.randn(8, 4, requires_grad=True),
        torch.randn(8),
    )
    x, dxz, dout = xz[:, :8], torch.zeros_like(xz), torch.randn(2, 8, 9).bfloat16()
    leaf, past = x.double().requires_grad_(), torch.zeros(2, 8, 3, requires_grad=True)
    y = plain_conv(leaf, weight, bias, True, past)
    close(forward(x, weight, bias, None, None, None, True), y)
    dx, dweight, dbias, dinitial = backward(
        x, weight, bias, dout, None, None, None, dxz[:, :8], True, True
    )
    for pair in zip(
        (dxz[:, :8], dweight, dinitial),
        torch.autograd.grad(y, (leaf, weight, past), dout.double()),
        strict=True,
    ):
        close(*pair)
    assert (dx.data_ptr(), dbias.dtype, dxz[:, 8:].any()) == (dxz.data_ptr(), torch.float32, False)


def test_varlen_states(dropin):
    x, offsets = torch.arange(1.0, 7)[:, None], torch.tensor([0, 1, 1, 6])
    module = dropin.causal_conv1d_varlen
    for function in (module.causal_conv1d_varlen_states, module.causal_conv1d_varlen_states_ref):
        assert function(x, offsets, 3).tolist() == [[[0, 0, 1]], [[0, 0, 0]], [[4, 5, 6]]]


def test_an_unknown_activation(dropin):
    for function in (dropin.causal_conv1d_fn, dropin.causal_conv1d_ref):
        with pytest.raises(NotImplementedError):
            function(torch.ones(1, 2, 3), torch.ones(2, 4), activation="gelu")

"""Inputs and checks that tests of several parts share."""

import pytest
import torch
from hypothesis import strategies as st
from support import channel_last
from torch.autograd import gradcheck, gradgradcheck

LAYOUTS = pytest.mark.parametrize("lay_out", [torch.clone, channel_last], ids=["first", "last"])


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    channels, length = draw(st.integers(2, 40)), draw(st.integers(1, 150))
    x = draw(st.sampled_from([torch.clone, channel_last]))(
        torch.randn(draw(st.integers(1, 3)), channels, length)
    )
    return x, torch.randn(channels, 4), torch.randn(channels), draw(st.integers(0, length))


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_every_derivative(function, inputs):
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **batched)


WHOLE = [(op, layout) for op in ("forward", "backward") for layout in ("first", "last")]
KINDS = [*WHOLE, ("update", "last"), ("serving", "last")]


CONFORMER = "silu(scale[d] * conv(x * sigmoid(g) * mask[t]) + shift[d])"

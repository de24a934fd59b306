import mmap

import numpy as np
import pytest
import torch
from hypothesis import given
from problems import LAYOUTS, problems
from support import assert_meets_rule, close, plain_conv

from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.core.spec import Spec
from convsmith.runtime.kernels import kernels


@given(problems())
def test_the_future_never_changes_the_past(problem):
    x, weight, bias, cut = problem
    before = causal_conv1d_fn(x, weight, bias, activation="silu")
    x[..., cut:] = torch.nan
    assert torch.equal(
        causal_conv1d_fn(x, weight, bias, activation="silu")[..., :cut], before[..., :cut]
    )


@given(problems())
def test_chunked_equals_whole(problem):
    x, weight, bias, cut = problem
    whole, final = causal_conv1d_fn(x, weight, bias, return_final_states=True, activation="silu")
    first, state = causal_conv1d_fn(
        x[..., :cut], weight, bias, return_final_states=True, activation="silu"
    )
    second = causal_conv1d_fn(x[..., cut:], weight, bias, None, state, False, state, "silu")
    assert torch.equal(torch.cat([first, second], -1), whole)
    assert torch.equal(state, final)


@given(problems())
def test_prefill_then_decode_equals_prefill(problem):
    x, weight, bias, cut = problem
    y, state = causal_conv1d_fn(
        x[..., :cut], weight, bias, return_final_states=True, activation="silu"
    )
    steps = [
        causal_conv1d_update(token, state, weight, bias, "silu")
        for token in x[..., cut:].unbind(-1)
    ]
    assert torch.equal(
        torch.cat([y, *(s[..., None] for s in steps)], -1),
        causal_conv1d_fn(x, weight, bias, activation="silu"),
    )


@given(problems())
def test_packed_equals_separate(problem):
    x, weight, bias, cut = problem
    x, length = x[:1], x.shape[2]
    separate = torch.cat(
        [causal_conv1d_fn(part, weight, bias) for part in x.tensor_split([cut], -1)], -1
    )
    assert torch.equal(
        causal_conv1d_fn(x, weight, bias, (torch.arange(length) >= cut).int()[None]), separate
    )
    assert torch.equal(
        causal_conv1d_fn(x, weight, bias, cu_seqlens=torch.tensor([0, cut, cut, length])), separate
    )


def test_an_odd_pitch_and_an_odd_address():
    sliced, weight = torch.randn(2, 16, 514)[..., 128:512].transpose(1, 2), torch.randn(384, 4)
    y = causal_conv1d_fn(sliced, weight)
    assert torch.equal(y, causal_conv1d_fn(sliced.contiguous(), weight))
    assert y.stride(1) == 1
    shifted, weight = torch.randn(200).half()[1:129].view(1, 8, 16), torch.randn(8, 4).half()
    close(causal_conv1d_fn(shifted, weight), plain_conv(shifted, weight))


def test_offsets_past_32_bits():
    def spread(shape, strides):
        size = 2 * (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)))
        view = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.bfloat16)
        return view.as_strided(shape, strides).copy_(torch.randn(shape))

    x, weight = spread((1, 8, 3), (0, 1, 2**30)), torch.randn(8, 4).bfloat16()
    close(causal_conv1d_fn(x, weight), plain_conv(x, weight))
    pool, token = spread((3, 8, 3), (2**30, 3, 1)), x[..., :1]
    want = plain_conv(token, weight, past=pool[2:])
    close(causal_conv1d_update(token, pool, weight, conv_state_indices=torch.tensor([2])), want)
    assert torch.equal(pool[2, :, -1], token[0, :, 0])


@pytest.mark.huge
@LAYOUTS
def test_more_than_2_to_the_31_elements(lay_out):
    channels, length = 64, 2**25 + 77
    x = torch.ones(1, channels, length, dtype=torch.bfloat16)
    x = x if lay_out is torch.clone else x.view(1, length, channels).mT
    x[..., -40:] = torch.randn(channels, 40)
    weight = torch.full((channels, 4), 0.25, dtype=torch.bfloat16)
    y = causal_conv1d_fn(x, weight)
    close(y[..., -40:], plain_conv(x[..., -43:], weight)[..., 3:])
    assert all(bool((part == 1).all()) for part in y[..., 3:-40].split(2**20, -1))


@LAYOUTS
@pytest.mark.parametrize(
    "shape",
    [(1, 65536, 4), (65536, 2, 4), (1, 2, 300_000), *((1, 3, n) for n in range(1023, 1028))],
)
def test_extreme_shapes_and_tile_edges(lay_out, shape):
    x, weight = lay_out(torch.randn(shape)), torch.randn(shape[1], 4)
    y, final = causal_conv1d_fn(x, weight, return_final_states=True)
    assert_meets_rule(Spec.of("forward"), {"out": y, "final_states_out": final}, x=x, weight=weight)


@pytest.mark.parametrize("shape", [(0, 8, 5), (2, 8, 0)])
def test_an_empty_input_changes_nothing(shape):
    weight, state = torch.randn(8, 4), torch.randn(shape[0], 8, 3)
    y, final = causal_conv1d_fn(
        torch.empty(shape), weight, initial_states=state, return_final_states=True
    )
    assert y.shape == causal_conv1d_update(torch.empty(shape), state, weight).shape == shape
    assert torch.equal(final, state)
    x = torch.randn(2, 8, 5)
    close(causal_conv1d_fn(x, weight), plain_conv(x, weight))


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_values_stay_finite(lay_out, dtype):
    weight = torch.full((8, 4), 0.25, dtype=dtype)
    for value in (1e5, 100, -100, 1e30, -1e30):
        x = lay_out(torch.full((1, 8, 70), value, dtype=dtype))
        y = causal_conv1d_fn(x, weight, activation="silu")[..., 3:]
        close(y, x[..., 3:].clamp(min=0))


@LAYOUTS
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_nan_with_every_bit_set_stays_a_nan(lay_out, activation):
    weight = torch.full((40, 4), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert (
        causal_conv1d_fn(lay_out(torch.ones(1, 40, 150).bfloat16()), weight, activation=activation)
        .isnan()
        .all()
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_silu_meets_the_rule_over_its_whole_range(dtype):
    """Every 16-bit value, through a filter that only passes it on."""
    x = (
        np.arange(1 << 16, dtype=np.uint16)
        .view("float16" if dtype == "float32" else dtype)
        .astype(dtype)
    )
    x, weight = x.reshape(1, 1, -1).mT, np.tile(np.array([0, 0, 0, 1], dtype), (1 << 16, 1))
    y = kernels.forward(x, weight, activation="silu")
    assert_meets_rule(Spec.of("forward", dtype), {"out": y}, x=x, weight=weight, silu=True)


@pytest.mark.parametrize("state", [None, torch.randn(1, 8, 3)])
def test_seq_idx_in_the_contiguous_layout(state):
    x, weight, ids = torch.randn(1, 8, 6), torch.randn(8, 4), torch.tensor([[0, 0, 0, 1, 1, 1]])
    before = causal_conv1d_fn(x, weight, None, ids, state)
    x[..., 2] = torch.inf
    assert torch.equal(causal_conv1d_fn(x, weight, None, ids, state)[..., 3:], before[..., 3:])


def test_a_tap_counts_when_an_id_returns():
    x, ids = torch.tensor([[[1.0, 10, 100, 1000]]]), torch.tensor([[0, 1, 0, -1]])
    assert causal_conv1d_fn(x, torch.ones(1, 4), seq_idx=ids).tolist() == [[[1, 10, 101, 0]]]


@LAYOUTS
def test_the_thread_count_changes_no_bit(lay_out):
    x, weight, state = lay_out(torch.randn(3, 70, 900)), torch.randn(70, 4), torch.randn(3, 70, 3)
    ids, usual, results = (torch.rand(3, 900) < 0.1).cumsum(1), torch.get_num_threads(), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(causal_conv1d_fn(x, weight, None, ids, state, activation="silu"))
    torch.set_num_threads(usual)
    assert all(torch.equal(result, results[0]) for result in results)
    arguments = {"x": x, "weight": weight, "seq_idx": ids, "initial_states": state, "silu": True}
    assert_meets_rule(Spec.of("forward"), {"out": results[0]}, **arguments)


def test_padding_gives_zeros_and_each_row_its_own_final_state():
    x, weight = torch.arange(1.0, 9).repeat(3, 2, 1), torch.ones(2, 4)
    x[..., 6:] = torch.nan
    # One column more than the history, as a conv_state may have.
    state = torch.tensor([99.0, -3, -2, -1]).repeat(3, 2, 1)
    options = {"initial_states": state, "return_final_states": True}
    y, final = causal_conv1d_fn(x, weight, lengths=torch.tensor([6, 1, 0]), **options)
    assert y[:, 0].tolist() == [[-5, 0, 5, 10, 14, 18, 0, 0], [-5] + [0] * 7, [0] * 8]
    assert final[:, 0].tolist() == [[4, 5, 6], [-2, -1, 1], [-3, -2, -1]]
    y = causal_conv1d_fn(x[:1], weight, cu_seqlens=torch.tensor([0, 3, 6]))
    assert y[0, 0].tolist() == [1, 3, 6, 4, 9, 15, 0, 0]

"""The adapters take what the engines' own kernels take, can be traced, and have no gradient."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import close, plain_conv, refused

import convsmith
from convsmith.compat import npu, sglang, vllm

ints, ones = torch.tensor, torch.ones


def test_a_padded_speculative_batch_runs_as_many_requests_as_it_has_slots():
    x, pool, weight = torch.randn(6, 8), torch.randn(7, 8, 5), torch.randn(8, 4)
    want, after = x.clone(), pool.clone()
    want[:3] = plain_conv(x[:3].T[None], weight, past=pool[4:5, :, 1:4])[0].T
    after[4] = torch.cat([pool[4, :, 2:4], x[:3].T], 1)
    vllm.causal_conv1d_update(
        x, pool, weight, None, None, ints([4]), ints([2, 1]), ints([0, 3, 3]), 3
    )
    close(x, want)
    assert torch.equal(pool, after)


def sglang_fn(x, weight, bias, pool, offsets, *others, **options):
    return sglang.causal_conv1d_fn(x, weight, bias, pool, offsets, None, *others, **options)


@pytest.mark.parametrize("prefill", [vllm.causal_conv1d_fn, sglang_fn])
@pytest.mark.parametrize(
    ("offsets", "slots", "resumes"),
    [
        (ints([0, 2, 5]), ints([1, 2, 0]), ints([True, False, True])),
        (ints([0, 2, 5, 5, 5]), ints([1, 2]), ints([True, False, True])),
        (ints([0, 2, 5]).short(), ints([1, 2]).byte(), ints([2, 0]).byte()),
        (ints([0, 2, 5]).int(), ints([1, 2]).char(), ints([1.0, 0.0])),
    ],
    ids=["spare slots", "spare offsets", "narrow integers", "float flags"],
)
def test_prefill_tables_as_triton_reads_them(prefill, offsets, slots, resumes):
    x, pool, weight = torch.randn(8, 5), torch.randn(3, 8, 3), torch.randn(8, 4)
    parts = plain_conv(x[None, :, :2], weight, past=pool[1:2]), plain_conv(x[None, :, 2:], weight)
    after = torch.stack([pool[0], torch.cat([pool[1, :, 2:], x[:, :2]], 1), x[:, 2:]])
    close(prefill(x, weight, None, pool, offsets, slots, resumes, None), torch.cat(parts, 2)[0])
    assert torch.equal(pool, after)


def test_a_prefill_with_tokens_and_no_slot_is_refused():
    arguments = {"x": ones(8, 5), "weight": ones(8, 4), "bias": None, "conv_states": ones(3, 8, 3)}
    arguments |= {"query_start_loc": ints([0, 2, 5]), "cache_indices": ints([1])}
    refused(vllm.causal_conv1d_fn, arguments, ValueError, "has 1 rows; expected 2")


def test_pad_slot_id_takes_the_place_of_the_null_block():
    x, pool = ones(3, 8), torch.zeros(2, 8, 3)
    vllm.causal_conv1d_update(
        x, pool, 2 * ones(8, 4), conv_state_indices=ints([0, -1, 1, 1]), pad_slot_id=-1
    )
    assert x[:, 0].tolist() == [2, 1, 2]
    assert pool[:, 0].tolist() == [[0, 0, 1]] * 2


def test_the_arguments_that_change_nothing():
    x, pool, weight, out = ones(1, 8), torch.zeros(2, 8, 3), 2 * ones(8, 4), torch.zeros(1, 8)
    slots, metadata = ints([1]), object()
    y = vllm.causal_conv1d_fn(
        x.T,
        weight,
        None,
        pool,
        ints([0, 1]),
        slots,
        None,
        None,
        -1,
        0,
        metadata=metadata,
        validate_data=True,
    )
    step = vllm.causal_conv1d_update(
        x, pool, weight, None, None, slots, None, None, -1, 0, validate_data=True, out=out
    )
    assert step is out
    assert (y[0, 0], out[0, 0], x[0, 0]) == (2, 4, 1)


@pytest.mark.parametrize("adapter", [vllm, sglang])
def test_padding_rows_may_share_a_slot(adapter):
    x, pool, weight = torch.randn(3, 8), torch.randn(4, 8, 3), torch.randn(8, 4)
    want, after = plain_conv(x[:1, :, None], weight, past=pool[1:2])[0, :, 0], pool.clone()
    after[1] = torch.cat([pool[1, :, 1:], x[:1].T], 1)
    close(
        adapter.causal_conv1d_update(x, pool, weight, conv_state_indices=ints([1, 0, 0]))[0], want
    )
    assert torch.equal(pool[1:], after[1:])
    with pytest.raises(convsmith.Error, match="the same slot, 3"):
        adapter.causal_conv1d_update(x, pool, weight, conv_state_indices=ints([1, 3, 3]))


def test_sglang_has_no_null_slot_and_leaves_x_alone():
    x, pool = ones(2, 8), torch.zeros(2, 8, 3)
    y = sglang.causal_conv1d_update(x, pool, 2 * ones(8, 4), None, False, None, ints([0, -1]))
    assert (x[:, 0].tolist(), y[:, 0].tolist()) == ([1, 1], [2, 0])
    assert pool[:, 0].tolist() == [[0, 0, 1], [0, 0, 0]]


def test_sglang_splits_its_output():
    arguments = {"x": torch.randn(5, 12).T, "weight": torch.randn(12, 4), "bias": None}
    arguments |= {
        "conv_states": ones(1, 12, 3),
        "query_start_loc": ints([0, 5]),
        "seq_lens_cpu": [5],
    }
    refused(sglang.causal_conv1d_fn, arguments | {"output_split_size": 5}, ValueError, "divisor")
    for wrong in ({"has_initial_states": ints([1])}, {"dilation": 2}):
        with pytest.raises(TypeError, match=next(iter(wrong))):
            sglang.causal_conv1d_fn(**arguments, **wrong)
    parts = sglang.causal_conv1d_fn(**arguments, output_split_size=4)
    assert parts.is_contiguous()
    assert torch.equal(parts, torch.stack(sglang.causal_conv1d_fn(**arguments).T.split(4, 1)))


def drafts():
    return {
        "x": ints([[[10.0, 20, 30, 40]]]),
        "conv_state": ints([[[1.0, 2, 3]]]),
        "weight": ones(1, 4),
        "conv_state_indices": ints([0]),
        "intermediate_conv_window": torch.zeros(2, 4, 1, 3),
        "intermediate_state_indices": ints([1]),
        "retrieve_next_token": ints([[1, -1, 3, -1]]),
        "retrieve_next_sibling": ints([[-1, 2, -1, -1]]),
        "retrieve_parent_token": torch.full((1, 4), 9),
    }


def test_a_tree_of_drafts():
    a = drafts()
    assert sglang.causal_conv1d_update(**a).tolist() == [[[16, 35, 45, 83]]]
    assert a["retrieve_parent_token"].tolist() == [[0, 0, 0, 2]]
    windows = [[2, 3, 10], [3, 10, 20], [3, 10, 30], [10, 30, 40]]
    assert a["intermediate_conv_window"][:, :, 0].tolist() == [[[0] * 3] * 4, windows]
    assert a["conv_state"].tolist() == [[[20, 30, 40]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"retrieve_next_token": ints([[1, -1, 4, -1]])}, "retrieve_next_token"),
        ({"retrieve_next_sibling": ints([[-1, 1, -1, -1]])}, "retrieve_next_sibling"),
        ({"retrieve_next_sibling": None}, "retrieve_next_sibling is None"),
        ({"intermediate_state_indices": ints([2])}, "intermediate_state_indices"),
        ({"intermediate_conv_window": torch.zeros(2, 3, 1, 3)}, "intermediate_conv_window"),
        ({"num_accept_tokens": ints([0])}, r"num_accept_tokens\[0\] is 0"),
    ],
)
def test_a_bad_tree_changes_nothing(change, message):
    refused(sglang.causal_conv1d_update, drafts() | change, ValueError, message)


def overlapping_windows(slots, length, channels, history):
    """SGLang's store for chains, where token t's window starts at column t."""
    return torch.zeros(slots, channels, length + history - 1).unfold(2, history, 1).transpose(1, 2)


@given(st.data())
def test_random_drafts(data):
    length, tree = data.draw(st.integers(1, 6)), data.draw(st.booleans())
    slots = ints(data.draw(st.permutations([-1, 0, 1, 3]))[:3])
    x, pool = torch.randn(3, length, 20).mT, torch.randn(4, 3, 20).mT
    weight, bias, before = torch.randn(20, 4), torch.randn(20), pool.clone()
    # The tables are as large as the engine's largest batch, and hold junk beyond this one.
    children, siblings, parents = torch.full((3, 5, 8), -1, dtype=torch.int32)
    children[3:] = siblings[3:] = 0
    windows = torch.zeros(5, 8, 3, 20).mT if tree else overlapping_windows(5, 8, 20, 3)
    rows, paths = ints([4, 0, 2, 1, 3]), [[[0]] for _ in slots]
    for b, known in enumerate(paths):
        for t in range(1, length):
            parent = data.draw(st.integers(0, t - 1)) if tree else t - 1
            elder = [s for s in range(1, t) if known[s][-2] == parent]
            (siblings if elder else children)[b, elder[-1] if elder else parent] = t
            known.append([*known[parent], t])
    links = (children if tree else None, siblings, parents)
    y = sglang.causal_conv1d_update(
        x, pool, weight, bias, "silu", None, slots, None, windows, rows, *links
    )
    for b, slot in enumerate(slots):
        if slot < 0:
            assert not (y[b].any() or windows[rows[b]].any() or (parents[b] != -1).any())
            continue
        for t, path in enumerate(paths[b]):
            u = torch.cat([before[slot], x[b, :, path]], 1)
            close(y[b, :, t], plain_conv(u[None], weight, bias, True)[0, :, -1])
            assert torch.equal(windows[rows[b], t], u[:, -3:])
            assert parents[b, t] == (path[-2:][0] if tree else -1)
        assert torch.equal(pool[slot], torch.cat([before[slot], x[b]], 1)[:, -3:])
    assert torch.equal(pool[2], before[2])


def layers(x, pool, weight, slots, offsets, windows, parents):
    """Each adapter in turn, on x (2 * batch, 8), so that each sees what the one before wrote."""
    pairs, chain = x.view(-1, 2, 8), ints([1, -1]).expand(len(slots), 2)
    results = [
        vllm.causal_conv1d_fn(x.T, weight, None, pool, offsets, slots, slots > 1),
        sglang.causal_conv1d_fn(x.T, weight, None, pool, offsets, None, slots, output_split_size=4),
        vllm.causal_conv1d_update(x, pool, weight, None, "silu", slots, None, offsets, 2).clone(),
        vllm.causal_conv1d_update(pairs[:, 0], pool, weight, None, True, slots).clone(),
        vllm.causal_conv1d_update(pairs.mT, pool, weight, None, None, slots, out=pairs.mT * 0),
        npu.npu_fused_causal_conv1d(pairs, weight.T, pool.mT, cache_indices=slots),
        npu.npu_fused_causal_conv1d_v2(
            x,
            weight.T,
            pool.mT,
            query_start_loc=offsets,
            cache_indices=slots,
            residual_connection=1,
        ).clone(),
    ]
    common = pairs.mT, pool, weight, None, None, None, slots, None
    tree = chain, torch.full_like(chain, -1), parents
    return [
        *results,
        sglang.causal_conv1d_update(*common, windows, slots),
        sglang.causal_conv1d_update(*common, None, None, *tree),
    ]


def layer_arguments(batch):
    torch.manual_seed(batch)
    return [
        torch.randn(2 * batch, 8),
        torch.randn(9, 3, 8).mT,
        torch.randn(8, 4) / 2,
        torch.arange(batch) + 1,
        torch.arange(batch + 1) * 2,
        overlapping_windows(9, 2, 8, 3),
        torch.full((batch, 2), 9),
    ]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_declares_every_mutation(backend):
    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=backend)
    for batch, stance in ((5, "default"), (7, "fail_on_recompile")):
        ours, theirs = layer_arguments(batch), layer_arguments(batch)
        with torch.compiler.set_stance(stance):
            got = compiled(*ours)
        torch.testing.assert_close((got, ours), (layers(*theirs), theirs), rtol=0, atol=0)


def test_meta_tensors():
    real = layer_arguments(3)
    metas = layers(*(torch.empty_like(tensor, device="meta") for tensor in real))
    assert [y.shape for y in metas] == [y.shape for y in layers(*real)]


ADAPTERS = {
    "vllm update": lambda x, pool, w: vllm.causal_conv1d_update(x, pool, w),
    "vllm update, read from x": lambda x, pool, w: (vllm.causal_conv1d_update(x, pool, w), x)[1],
    "vllm ragged update": lambda x, pool, w: vllm.causal_conv1d_update(
        x, pool, w, query_start_loc=ints([0, 1])
    ),
    "vllm prefill": lambda x, pool, w: (
        vllm.causal_conv1d_fn(x.T, w, None, pool, ints([0, 1]), activation=None).T
    ),
    "sglang update": lambda x, pool, w: sglang.causal_conv1d_update(x, pool, w),
    "npu in place": lambda x, pool, w: npu.npu_fused_causal_conv1d_v2(x[None], w.T, pool.mT)[0],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_gradient_through_an_adapter_is_an_error(name, compiled):
    def model(a, pool, weight):
        return ADAPTERS[name](a * 1, pool, weight) + a + weight[:, 0]

    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    for which in (0, 2):
        arguments = ones(1, 2), torch.zeros(1, 2, 3), 5 * ones(2, 4)
        arguments[which].requires_grad_()
        y, pool = run(*arguments), arguments[1]
        assert (y.tolist(), pool.tolist(), pool.requires_grad) == (
            [[11, 11]],
            [[[0, 0, 1]] * 2],
            False,
        )
        with pytest.raises(convsmith.Error, match="A gradient reached"):
            y.sum().backward()
        assert arguments[which].grad is None


def test_a_leaf_that_requires_a_gradient_is_not_overwritten():
    arguments = {
        "x": ones(1, 2, requires_grad=True),
        "conv_state": ones(1, 2, 3),
        "weight": ones(2, 4),
    }
    refused(
        vllm.causal_conv1d_update, arguments, ValueError, "x is a leaf that requires a gradient"
    )

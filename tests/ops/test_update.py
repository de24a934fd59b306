import numpy as np
import pytest
import torch
from support import ROOT, cli, close, plain_conv, python, qwen_step, run
from tvm_ffi import libinfo

import convsmith
from convsmith import causal_conv1d_update
from convsmith.runtime.kernels import kernels


def test_two_rows_cannot_share_a_slot():
    x, state, weight = torch.tensor([[100.0], [1.0], [2.0]]), torch.zeros(3, 1, 3), torch.ones(1, 4)
    with pytest.raises(ValueError, match="rows 0 and 2 the same slot, 1"):
        convsmith.causal_conv1d_update(x, state, weight, conv_state_indices=torch.tensor([1, 0, 1]))
    assert not state.any()
    padded = torch.tensor([-1, 1, -1])
    convsmith.causal_conv1d_update(x, state, weight, conv_state_indices=padded)
    assert state.flatten().tolist() == [0, 0, 0, 0, 0, 1, 0, 0, 0]


def test_one_step_of_1024_channels():
    x, state, weight, bias = (
        torch.randn(1, 1024, 1),
        torch.randn(1, 1024, 4),
        torch.randn(1024, 4),
        torch.randn(1024),
    )
    theirs = state.clone()
    close(
        causal_conv1d_update(x, state, weight, bias, "silu"),
        plain_conv(x, weight, bias, True, theirs[..., 1:]),
    )
    assert torch.equal(state, torch.cat([theirs[..., 1:], x], -1))


def test_a_ring_writes_at_the_count_of_tokens_seen():
    state, weight = torch.tensor([[[1.0, 2, 3, 4, 5]]]), torch.tensor([[1000.0, 100, 10, 1]])
    y = causal_conv1d_update(
        torch.tensor([[[6.0, 7]]]), state, weight, cache_seqlens=torch.tensor([9])
    )
    assert y.tolist() == [[[2346, 3467]]]
    assert state.tolist() == [[[7, 2, 3, 4, 6]]]


@pytest.mark.parametrize("drop_axis", [False, True])
def test_the_qwen_step_is_correctly_rounded(drop_axis):
    x, weight, state, want, after = map(torch.from_numpy, qwen_step())
    x, want = (x[..., 0], want[..., 0]) if drop_axis else (x, want)
    before, new = state.clone(), torch.empty_like(state)
    y = causal_conv1d_update(x, state, weight, activation="silu", final_state_out=new)
    assert torch.equal(y, want)
    assert torch.equal(y.view(torch.int16), want.view(torch.int16))
    assert torch.equal(new.view(torch.int16), after.view(torch.int16))
    assert torch.equal(state, before)
    with pytest.raises(convsmith.Error, match="conv_state has a batch of 1; expected 2"):
        causal_conv1d_update(
            torch.cat([x, x]), state, weight, activation="silu", final_state_out=new
        )


def test_the_cpp_example(tmp_path):
    report = cli(
        "build",
        "--model",
        "qwen3.5",
        "--op",
        "update",
        "--dtype",
        "fp16",
        "--layout",
        "last",
        "--out",
        tmp_path,
    )
    libraries = libinfo.find_libtvm_ffi().rpartition("/")[0]
    includes = [
        f"-I{folder}"
        for folder in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    ]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltvm_ffi"]
    run(
        "g++",
        "-std=c++17",
        *includes,
        ROOT / "examples/decode_step.cpp",
        *linking,
        "-o",
        tmp_path / "step",
    )
    printed = run(tmp_path / "step", tmp_path / report["kernels"][0]["files"]["library"]).stdout
    want = np.concatenate([array.ravel() for array in qwen_step()[3:]])
    assert np.array_equal(np.array(printed.split(), float).astype(np.float16), want)


@pytest.mark.parametrize(
    ("dtype", "pool_dtype"), [(torch.bfloat16, torch.float32), (torch.float16, torch.bfloat16)]
)
def test_a_pool_of_another_dtype(dtype, pool_dtype):
    x, pool, weight = (
        torch.randn(2, 40, 1).to(dtype),
        torch.randn(2, 40, 3).to(pool_dtype),
        torch.randn(40, 4).to(dtype),
    )
    want = plain_conv(x, weight, past=pool)
    y = causal_conv1d_update(x, pool, weight)
    close(y, want)
    assert y.dtype == dtype
    assert torch.equal(pool[..., -1:], x.to(pool_dtype))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("size", "picks"), [(3, [2, -1, 0, -1]), (5, [1, 2, 3, -1, -1, -1, -1, -1])]
)
def test_padding_rows(index_dtype, size, picks):
    slots, weight = torch.tensor(picks, dtype=index_dtype), torch.randn(8, 4)
    x, pool = torch.randn(len(picks), 8), torch.randn(size, 8, 3)
    before = pool.clone()
    torch.full_like(x, torch.nan)
    y = causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
    assert (y[slots < 0] == 0).all()
    assert (pool != before).flatten(1).any(1).nonzero().flatten().tolist() == sorted(
        p for p in picks if p >= 0
    )
    given = kernels.update(x, before, weight, conv_state_indices=slots, out=torch.full_like(x, 7))
    assert (given[slots < 0] == 7).all()
    assert torch.equal(given[slots >= 0], y[slots >= 0])


def test_memory_is_flat_over_a_million_steps():
    # In a process of its own: Linux may at any time back other tests' heap with huge pages.
    growth = python("""
        import resource, torch
        from convsmith import causal_conv1d_update

        x, pool, weight = torch.randn(1, 16), torch.randn(2, 16, 4), torch.randn(16, 4)
        slots = torch.tensor([1])

        def resident_after(steps):
            for _ in range(steps):
                causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * resource.getpagesize()

        start = resident_after(1000)
        print(resident_after(1_000_000) - start)
    """)
    assert int(growth) < 4 << 20


def test_a_step_never_drops_its_gradient_in_silence():
    z, state = torch.ones(1, 2, requires_grad=True), torch.zeros(1, 2, 3)
    y = causal_conv1d_update(z, state, torch.ones(2, 4))
    assert not state.requires_grad
    with pytest.raises(convsmith.Error, match="gradient"):
        (y + z).sum().backward()

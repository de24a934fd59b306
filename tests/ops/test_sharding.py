"""DTensors and FSDP2, on two ranks."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import convsmith
from convsmith import causal_conv1d_fn, causal_conv1d_update
from convsmith.nn import CausalConv1d

gated = convsmith.fuse("silu(conv(x * g) * s[d]) * m[t]")
CALLS = {
    "plain": lambda x, w, b, g: causal_conv1d_fn(x, w, b, activation="silu", residual=g),
    "formula": lambda x, w, b, g: gated(x, w, g=g, s=b, m=torch.arange(15).view(3, 5) % 4 > 0),
    "dense": lambda x, w, b, g: convsmith.conv(x * g, w[:, None], b, padding="causal", groups=8),
}
# Of the tensors shaped like x, and of the weight and the bias. Three rows do not divide evenly.
PLACEMENTS = {
    "replicated": (Replicate(), Replicate()),
    "by batch": (Shard(0), Replicate()),
    "by channel": (Shard(1), Shard(0)),
    "by token": (Shard(2), Replicate()),
}


def results_and_gradients(mesh):
    whole = [torch.randn(shape) for shape in [(3, 8, 5), (8, 4), (8,), (3, 8, 5)]]
    dout = torch.randn(3, 8, 5)
    for name, call in CALLS.items():
        leaves = [tensor.clone().requires_grad_() for tensor in whole]
        want = call(*leaves)
        want = want, *torch.autograd.grad(want, leaves, dout)
        for kind, (tokens, filters) in PLACEMENTS.items():
            places = zip(whole, (tokens, filters, filters, tokens), strict=True)
            shards = [distribute_tensor(t, mesh, [p]).requires_grad_() for t, p in places]
            incoming = distribute_tensor(dout, mesh, [tokens])
            with CommDebugMode() as messages:
                y = call(*shards)
                got = y, *torch.autograd.grad(y, shards, incoming)
            assert (messages.get_total_counts() > 0) == (kind == "by token"), (name, kind)
            torch.testing.assert_close([t.full_tensor() for t in got], list(want))


def steps(mesh):
    x, state, weight = torch.randn(3, 8, 1), torch.randn(3, 8, 3), torch.randn(8, 4)
    after = state.clone()
    want = causal_conv1d_update(x, after, weight)
    for tokens, filters in PLACEMENTS.values():
        places = (x, tokens), (state, tokens), (weight, filters)
        shards = [distribute_tensor(t.clone(), mesh, [p]) for t, p in places]
        assert torch.equal(causal_conv1d_update(*shards).full_tensor(), want)
        assert torch.equal(shards[1].full_tensor(), after)
    with pytest.raises(convsmith.Error, match="weight is a plain tensor; expected a DTensor"):
        causal_conv1d_update(*shards[:2], weight)
    with pytest.raises(convsmith.Error, match="conv_state is Partial"):
        causal_conv1d_update(shards[0], DTensor.from_local(state, mesh, [Partial()]), shards[2])


def fsdp2(mesh):
    alone = torch.nn.Sequential(
        CausalConv1d(8, 4, activation="silu"), torch.nn.Conv1d(8, 8, 4, padding=3, groups=8)
    )
    sharded, x = copy.deepcopy(alone), torch.randn(4, 8, 5)
    convsmith.patch(sharded)
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    alone(x).square().mean().backward()
    sharded(x.chunk(2)[dist.get_rank()]).square().mean().backward()
    for mine, whole in zip(sharded.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.full_tensor(), whole.grad)


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    for check in (results_and_gradients, steps, fsdp2):
        check(mesh)
    dist.destroy_process_group()


def test_two_ranks_agree_with_one_process(tmp_path):
    torch.multiprocessing.spawn(rank_main, [tmp_path], nprocs=2)

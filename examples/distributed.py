"""Two processes on gloo: data-parallel training, and one packed row split between them.

Run it with `python examples/distributed.py`. Each result is checked against one process.
"""

import copy
import os
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from convsmith.nn import CausalConv1d

RANKS, CHANNELS, WIDTH = 2, 32, 4


def data_parallel(rank):
    alone = CausalConv1d(CHANNELS, WIDTH, activation="silu")
    shared = DistributedDataParallel(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (alone, shared)]
    for _ in range(5):
        x = torch.randn(2 * RANKS, CHANNELS, 64)
        for model, batch in ((shared, x.chunk(RANKS)[rank]), (alone, x)):
            model.zero_grad()
            (model(batch) - batch).square().mean().backward()
        for mine, whole in zip(shared.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, whole.grad)
        for optimizer in optimizers:
            optimizer.step()


def split_sequence(rank, cut):
    """Packed documents of 37, 51 and 40 tokens, of which rank 0 has the first `cut` tokens.

    The first part's final state goes forward, and its gradient comes back.
    """
    layer = CausalConv1d(CHANNELS, WIDTH, activation="silu")
    documents = torch.arange(3).repeat_interleave(torch.tensor([37, 51, 40]))[None]
    x, dout = torch.randn(1, CHANNELS, 128, requires_grad=True), torch.randn(1, CHANNELS, 128)
    whole = torch.autograd.grad(layer(x, seq_idx=documents), [x, *layer.parameters()], dout)

    mine = slice(cut) if rank == 0 else slice(cut, None)
    part, message = x.detach()[..., mine].requires_grad_(), layer.new_state(1)
    if rank == 0:
        y, final = layer(part, seq_idx=documents[:, mine], return_final_states=True)
        dist.send(final.detach().contiguous(), dst=1)
        dist.recv(message, src=1)
        torch.autograd.backward([y, final], [dout[..., mine], message])
    else:
        dist.recv(message, src=0)
        # An initial state goes with the first token, so a document that begins here gets zeros.
        continues = documents[:, cut - 1] == documents[:, cut]
        initial = message.requires_grad_().masked_fill(~continues[:, None, None], 0)
        layer(part, seq_idx=documents[:, mine], initial_states=initial).backward(dout[..., mine])
        dist.send(message.grad.contiguous(), dst=0)

    torch.testing.assert_close(part.grad, whole[0][..., mine])
    for parameter, expected in zip(layer.parameters(), whole[1:], strict=True):
        dist.all_reduce(parameter.grad)
        torch.testing.assert_close(parameter.grad, expected, rtol=1e-4, atol=1e-4)


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    data_parallel(rank)
    # Between two documents, just after that, and in the middle of one.
    for cut in (37, 38, 64):
        split_sequence(rank, cut)
    print(f"rank {rank}: gradients match one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, [folder], nprocs=RANKS)

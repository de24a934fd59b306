"""Train Qwen3.5's front end as one kernel, and then decode with it, token by token."""

import torch

import convsmith

KEYS, VALUES, HEAD = 256, 512, 128
FORMULA = f"""
    q, k, v = split(silu(conv(x)), {KEYS}, {KEYS}, {VALUES})
    l2norm(q, {HEAD}), l2norm(k, {HEAD}), v
"""


def front_end():
    return convsmith.nn.CausalConv1d(2 * KEYS + VALUES, 4, bias=False, fuse=FORMULA)


def tokens(length):
    """(B, D, L), channel-last, as a projection gives it."""
    return torch.randn(4, length, 2 * KEYS + VALUES).mT


def train(student, teacher):
    optimizer = torch.optim.Adam(student.parameters(), lr=0.03)
    for step in range(121):
        x = tokens(64)
        with torch.no_grad():
            targets = teacher(x)
        loss = sum(map(torch.nn.functional.mse_loss, student(x), targets))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 40 == 0:
            print(f"step {step:3}: loss {loss.item():.5f}")


@torch.no_grad()
def decode(layer):
    x = tokens(16)
    _, state = layer(x[..., :12], return_final_states=True)
    steps = [layer.step(x[..., t], state) for t in range(12, 16)]
    for whole, *stepped in zip(layer(x), *steps, strict=True):
        assert torch.equal(whole[..., 12:], torch.stack(stepped, -1))
    print("Decoding gives q, k and v with the same bits as the whole sequence.")


if __name__ == "__main__":
    torch.manual_seed(0)
    student = front_end()
    train(student, front_end())
    decode(student)

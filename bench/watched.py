"""`bench --suite watched`: calls so small that Python is all of their time.

`torch` is PyTorch's own way to do the same. `baseline` is a yardstick that the name describes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat import vllm
from ..ops.causal import causal_conv1d_fn
from ..ops.update import causal_conv1d_update
from .races import Race


def _our_step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return causal_conv1d_update(x, state, weight, bias, "silu")


def _their_step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    window = torch.cat([state, x[..., None]], -1)
    state.copy_(window[..., 1:])
    return F.silu((window * weight).sum(-1) + bias)


def _steps(device: str) -> Iterator[Race]:
    x, state, weight, bias = (
        torch.randn(s, device=device) for s in [(1, 256), (1, 256, 3), (256, 4), (256,)]
    )

    def race(name: str, wrap: Callable[..., Any]) -> Race:
        forms = {"convsmith": _our_step, "torch": _their_step}
        return Race(
            name, {n: partial(wrap(f), x, state.clone(), weight, bias) for n, f in forms.items()}
        )

    yield race("step of 256 channels", lambda step: step)
    yield race("the same, compiled", torch.compile)
    with torch.profiler.profile():
        yield race("the same, profiled", lambda step: step)


class _OnlyAllocates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _training(device: str) -> Iterator[Race]:
    leaves = [
        torch.randn(s, device=device, requires_grad=True) for s in [(1, 64, 16), (64, 4), (64,)]
    ]
    dout = torch.randn_like(leaves[0])

    def train(function: Callable[..., Any]) -> object:
        return torch.autograd.grad(function(*leaves), leaves, dout)

    forms: dict[str, Any] = {"convsmith": causal_conv1d_fn, "baseline": _OnlyAllocates.apply}
    name = "training on 1x64x16, over only allocating"
    yield Race(name, {n: partial(train, f) for n, f in forms.items()}, is_checked=False)


def _engines(device: str) -> Iterator[Race]:
    x, weight, bias = (torch.randn(s, device=device) for s in [(1, 2048), (2048, 4), (2048,)])
    pool, slots = torch.zeros(4, 3, 2048, device=device).mT, torch.tensor([2], device=device).int()
    out = torch.empty_like(x)
    calls = {
        "convsmith": partial(
            vllm.causal_conv1d_update, x, pool, weight, bias, "silu", slots, out=out
        ),
        "baseline": partial(causal_conv1d_update, x, pool, weight, bias, "silu", None, slots),
    }
    yield Race("vLLM's step, over ours with slots", dict(calls), is_checked=False)

    offsets = torch.tensor([0, 4], device=device).int()
    arguments = weight[:1], bias[:1], pool[:, :1], offsets, slots
    # There are more lengths than plans are kept. The tokens after the first four are padding.
    prompts = [torch.randn(2048 + i, 1, device=device).T for i in range(2048)]

    def prefill(prompt: Iterator[Tensor]) -> Tensor:
        return vllm.causal_conv1d_fn(next(prompt), *arguments)

    forms = {"convsmith": itertools.cycle(prompts), "baseline": itertools.repeat(prompts[1024])}
    calls = {name: partial(prefill, prompt) for name, prompt in forms.items()}
    yield Race("vLLM's prefill of a new length, over a known one", dict(calls), is_checked=False)


def groups(seed: int, device: str) -> list[Callable[[], Iterator[Race]]]:
    return [partial(group, device) for group in (_steps, _training, _engines)]

"""`bench --suite awkward`: the calls that templates like least, beside eager PyTorch."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat._patch import patch
from ..core.formula import CHANNELS, POSITIONS, TAPS, TOKENS
from ..core.parser import parse
from ..ops.causal import causal_conv1d_fn
from ..ops.fused import fuse
from .races import Race
from .tensors import listed
from .torch_formula import TorchFormula, token_taps

_PLAIN = "silu(conv(x))"
_TAPS = "conv(x, taps[t, h, k])"
_DRAWN = 10
_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class _Layer:
    """`packing` is `documents`, `a gap` of one -1 inside a sequence, or `scattered` ids."""

    name: str
    formula: str
    shape: tuple[int, int, int]
    width: int = 4
    dilation: int = 1
    channel_last: bool = True
    head: int = 1
    packing: str = ""
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        facts = (
            "x".join(map(str, self.shape)),
            f"w{self.width}",
            "last" if self.channel_last else "first",
        )
        return " ".join([self.name, *facts, *filter(None, [self.packing])])


_NAMED = [
    _Layer("a head for each channel", _TAPS, (1, 1024, 512)),
    _Layer("heads of 4", _TAPS, (1, 1024, 512), head=4),
    _Layer("plain", _PLAIN, (1, 1024, 512), packing="a gap"),
    _Layer("plain", _PLAIN, (1, 1024, 512), channel_last=False, packing="a gap"),
    _Layer("three channels", _PLAIN, (1, 3, 200_000)),
    _Layer("short rows", _PLAIN, (128, 1024, 16), channel_last=False),
    _Layer("uneven split", f"a, b = split({_PLAIN}, 1026, 1022); a, b", (1, 2048, 512)),
    _Layer("odd groups", "l2norm(conv(x), 3)", (1, 1023, 512)),
]
# Each with the arguments of a depthwise Conv1d, and the shape of its input.
_PATCHED = {
    "streaming chunk": ({"kernel_size": 31}, (1, 256, 46)),
    "tiny": ({"kernel_size": 3, "padding": 1}, (1, 16, 8)),
    "dilation 9": ({"kernel_size": 7, "dilation": 9, "padding": 27}, (1, 96, 12_000)),
}


def _drawn(number: int, rng: random.Random) -> _Layer:
    group = rng.choice([2, 3, 5, 12, 24, 40, 100, 128])
    first, second = (group * rng.randint(1, 600 // group) for _ in range(2))
    before = rng.choice(["x", "x", "b * x", "x * sigmoid(a)", f"rms_norm(x, {group})", "x * m[t]"])
    z = f"conv({before}{rng.choice(['', '', '', ', taps[t, h, -k]', ', ahead=1'])})"
    after = [
        f"gelu({z})",
        f"c * {z} + x",
        f"g[d] * layer_norm({z}, {group})",
        f"silu(rms_norm({z}))",
        f"q, v = split(silu({z}), {first}, {second}); l2norm(q, {group}), v",
    ]
    channels, batch = first + second, rng.choice([1, 1, 4, 32])
    return _Layer(
        f"drawn {number}",
        rng.choice(after),
        (batch, channels, max(_ELEMENTS // (batch * channels), 2) + rng.randrange(3)),
        rng.choice([2, 3, 4, 4, 7, 9, 15]),
        rng.choice([1, 1, 1, 3]),
        rng.random() < 0.6,
        rng.choice([1, group, channels]),
        rng.choice(["", "", "documents", "a gap", "scattered"]),
        rng.choice([torch.float32, torch.float32, torch.bfloat16]),
    )


def _ids(layer: _Layer, device: str) -> Tensor | None:
    batch, _, length = layer.shape
    tokens = torch.arange(length, device=device).expand(batch, -1)
    kinds = {
        "documents": tokens // 100,
        "a gap": -(tokens == length // 2).long(),
        "scattered": torch.randint(3, tokens.shape, device=device),
    }
    return kinds.get(layer.packing)


def _in_pytorch(layer: _Layer, ids: Tensor | None, by_shifts: bool) -> Callable[..., list[Tensor]]:
    """As a model would write it. Only shifted copies can keep packed sequences apart."""
    formula = parse(layer.formula)
    evaluate, length, step = TorchFormula(formula), layer.shape[2], layer.dilation
    sides = (layer.width - 1 - formula.ahead) * step, formula.ahead * step

    def padded(u: Tensor) -> Tensor:
        return F.pad(u.mT, (0, 0, *sides)).mT if layer.channel_last else F.pad(u, sides)

    def run(x: Tensor, weight: Tensor, bias: Tensor, **operands: Tensor) -> list[Tensor]:
        taps = operands[formula.taps.label] if formula.taps else None

        def convolve(u: Tensor) -> Tensor:
            if not by_shifts:
                z = F.conv1d(padded(u), weight[:, None], bias, dilation=step, groups=len(weight))
                return (
                    z
                    if taps is None
                    else z + token_taps(padded(u), taps, formula.newest_tap_first, step)
                )
            window, z = padded(u), bias[:, None]
            for k in range(layer.width):
                seen, factor = window[..., k * step :][..., :length], weight[:, k, None]
                if ids is not None:
                    seen = seen * (F.pad(ids, sides)[:, k * step :][:, :length] == ids)[:, None]
                if taps is not None:
                    own = taps[..., -1 - k if formula.newest_tap_first else k]
                    factor = factor + own.repeat_interleave(layer.head, 2).mT
                z = z + seen * factor
            return z

        results = evaluate(x, operands, convolve)
        return (
            [y * (ids >= 0)[:, None] for y in results]
            if ids is not None and layer.packing == "a gap"
            else results
        )

    return run


def _both_ways(
    name: str, formula: str | None, forms: dict[str, Callable[[], Any]], leaves: Sequence[Tensor]
) -> Iterator[Race]:
    yield Race(f"{name} forward", {n: torch.no_grad()(f) for n, f in forms.items()}, formula)
    douts = [torch.randn_like(y) for y in listed(forms["convsmith"]())]

    def train(form: Callable[[], Any]) -> Sequence[Tensor]:
        return torch.autograd.grad(listed(form()), leaves, douts)

    yield Race(f"{name} training", {n: partial(train, f) for n, f in forms.items()}, formula)


def _of_layer(layer: _Layer, device: str) -> Iterator[Race]:
    (batch, channels, length), ids = layer.shape, _ids(layer, device)

    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=layer.dtype)

    makers: dict[tuple[str, ...], Callable[[], Tensor]] = {
        TOKENS: lambda: (
            leaf(batch, length, channels).mT if layer.channel_last else leaf(*layer.shape)
        ),
        CHANNELS: lambda: leaf(channels),
        POSITIONS: lambda: leaf(batch, length) > -1,
        TAPS: lambda: leaf(batch, length, channels // layer.head, layer.width),
    }
    inputs = makers[TOKENS](), leaf(channels, layer.width), leaf(channels)
    operands = {each.label: makers[each.axes]() for each in parse(layer.formula).operands}
    leaves = [t.requires_grad_() for t in (*inputs, *operands.values()) if t.is_floating_point()]
    ours: Any = (
        partial(causal_conv1d_fn, activation="silu")
        if layer.formula == _PLAIN
        else fuse(layer.formula)
    )
    forms = {"convsmith": partial(ours, *inputs, ids, dilation=layer.dilation, **operands)}
    for name in ("shifts",) if layer.packing else ("shifts", "conv1d"):
        forms[f"torch/{name}"] = partial(
            _in_pytorch(layer, ids, name == "shifts"), *inputs, **operands
        )
    yield from _both_ways(str(layer), layer.formula, dict(forms), leaves)


def _of_patched(name: str, device: str) -> Iterator[Race]:
    options, shape = _PATCHED[name]
    stock = torch.nn.Conv1d(shape[1], shape[1], groups=shape[1], device=device, **options)  # type: ignore[arg-type]
    patched, x = copy.copy(stock), torch.randn(shape, device=device, requires_grad=True)
    patch(patched)
    forms: dict[str, Callable[[], Any]] = {
        "convsmith": partial(patched, x),
        "torch": partial(stock, x),
    }
    yield from _both_ways(
        f"patched, {name} {'x'.join(map(str, shape))}", None, forms, [x, *stock.parameters()]
    )


def groups(seed: int, device: str) -> list[Callable[[], Iterator[Race]]]:
    """Each makes its tensors only when it is called."""
    rng = random.Random(seed)
    layers = [*_NAMED, *(_drawn(number, rng) for number in range(_DRAWN))]
    patched = [partial(_of_patched, name, device) for name in _PATCHED]
    return [*patched, *(partial(_of_layer, layer, device) for layer in layers)]

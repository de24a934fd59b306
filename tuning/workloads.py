"""The representative calls that candidates are timed on. Each size class gets its own schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..core.backends import CUDA, Backend
from ..core.presets import Model
from ..core.spec import DTYPES, Spec
from ..verify.cases import Case, named_case

_MB = 1 << 20


@dataclass(frozen=True)
class SizeClass:
    min_bytes: int
    cases: tuple[Case, ...]
    # The output fits in the cache, where the next layer expects it. Streaming it to memory could
    # win the timing of this kernel alone and still slow the model, so it may not.
    cached: bool = False

    def __str__(self) -> str:
        sizes = ("x".join(map(str, case.sizes)) for case in self.cases)
        return ", ".join(dict.fromkeys(sizes))

    def admits(self, knobs: Mapping[str, int]) -> bool:
        return not (self.cached and knobs.get("stream"))


def _case(batch: int, channels: int, length: int, options: str, memory: str = "tight") -> Case:
    return Case(batch, channels, length, frozenset(options.split()), memory)


def size_classes(spec: Spec, backend: Backend, model: Model | None = None) -> list[SizeClass]:
    def fitted(case: Case) -> Case:
        return (_as_in(model, case) if model and not spec.geometry else case).for_spec(spec)

    return [
        replace(size, cases=tuple(dict.fromkeys(map(fitted, size.cases))))
        for size in _size_classes(spec, backend)
    ]


def _as_in(model: Model, case: Case) -> Case:
    """The model's channels, rows and options, in a call of about the same number of elements."""
    length = case.length
    if length >= 256:
        length = max(length * case.channels // model.channels // 32 * 32, 32)
    own = {name for name, has in (("silu", model.silu), ("bias", model.bias)) if has}
    options = case.options - {"silu", "bias"} | own
    return replace(
        case,
        channels=model.channels,
        length=length,
        options=options,
        memory="tight",
        pitch=model.row,
    )


def _size_classes(spec: Spec, backend: Backend) -> list[SizeClass]:
    if spec.geometry:
        return [SizeClass(0, (_dense(spec),))]
    if spec.op == "update":
        return [SizeClass(0, tuple(_case(batch, 2048, 1, "silu bias") for batch in (1, 16, 256)))]
    if spec.op == "serving" and backend == CUDA:
        steps = tuple(map(named_case, ("decode", "ragged-decode", "speculative", "drafts")))
        prompts = tuple(map(named_case, ("prefill", "mixed")))
        return [SizeClass(0, steps), SizeClass(16 * _MB, prompts)]
    if spec.op == "serving":
        options = "silu bias slots all_live transposed shortest"
        short = _case(8, 2048, 32, f"{options} ragged"), _case(256, 2048, 1, options)
        long = (_case(32, 2048, 128, f"{options} ragged", "half"),)
        return [SizeClass(0, short, cached=True), SizeClass(5 * _MB, long)]
    if spec.width > 16:
        return [SizeClass(0, (_case(1, 512, 2048, "silu bias"),))]

    def pair(channels: int, length: int) -> tuple[Case, ...]:
        return _case(1, channels, length, "silu bias", "half"), _case(
            1, channels + 256, length, "", "sliced"
        )

    # Within the caches, around the size of the last-level cache, and far beyond it.
    length = 8192 // DTYPES[spec.dtype].itemsize
    small = SizeClass(0, (_case(1, 1536, 16, "silu bias"), *pair(1536, 256)), cached=True)
    if backend == CUDA:
        # Few prompts have a length that wide accesses divide.
        large = _case(1, 5120, 2 * length, "silu bias", "half"), _case(2, 5376, length - 1, "bias")
        return [small, SizeClass(8 * _MB, large)]
    return [small, SizeClass(5 * _MB, pair(1536, 2048)), SizeClass(16 * _MB, pair(4608, length))]


def _dense(spec: Spec) -> Case:
    g = spec.geometry
    assert g
    # Some hundreds of millions of multiply-adds, within a plausible image.
    positions = min(max((1 << 28) // math.prod(g.weight_shape), 512), 1 << 14)
    side = round(positions ** (1 / len(g.kernel)))
    sizes = [side * s + (k - 1) * d for s, k, d in zip(g.stride, g.kernel, g.dilation, strict=True)]
    return Case(1, g.in_channels, sizes[-1], rows=sizes[0] if len(sizes) == 2 else 1)

"""One generator of cases, for `compare`, the tuner and the tests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.engine_calls import CALLS
from ..core.errors import InvalidValueError
from ..core.spec import DTYPES, LAST, STEP_OPS, Spec
from ..records.format import Schedule


@dataclass(frozen=True)
class Case:
    """Sizes and options. Memory is `tight`, `sliced` from wider rows or `half` of them, `odd` in
    address and pitch, `pitched` where only x is so, or `mixed`, which gives every tensor strides of
    its own."""

    batch: int
    channels: int
    length: int
    options: frozenset[str] = frozenset()
    memory: str = "tight"
    seed: int = 0
    # The first of a dense operation's two spatial axes.
    rows: int = 1
    # The channels of the wider rows that a channel-last x is a slice of.
    pitch: int | None = None
    # How many ranges of channels have per-token taps of their own.
    heads: int = 1

    def for_spec(self, spec: Spec) -> Case:
        """The nearest case that the spec's formula takes."""
        formula = spec.formula
        if not spec.fuse:
            return self
        options = self.options - _UNFUSED - (_STATES if formula.ahead else set())
        # Mostly heads that the templates take, which are whole vectors.
        multiple = math.lcm(
            formula.channel_multiple, 16 if formula.with_heads and self.seed % 4 != 3 else 1
        )
        channels = formula.channels or -(-self.channels // multiple) * multiple
        length = self.length
        if channels > self.channels:
            most = max(self.channels * length, _SMALL // max(self.batch, 1))
            length = min(length, max(most // channels, 1))
        heads = max(channels // math.gcd(channels, 16 if self.seed % 2 else 128), 1)
        return replace(self, options=options, channels=channels, length=length, heads=heads)

    @property
    def sizes(self) -> tuple[int, ...]:
        spatial = (self.rows, self.length) if self.rows > 1 else (self.length,)
        return self.batch, self.channels, *spatial

    def __str__(self) -> str:
        memory = f"pitch {self.pitch}" if self.pitch else self.memory
        return " ".join(["x".join(map(str, self.sizes)), memory, *sorted(self.options)])


def named_case(name: str) -> Case:
    call = CALLS[name]
    options = frozenset(f"silu bias {call.options}".split())
    return Case(call.batch, call.channels, call.length, options, pitch=call.pitch)


def _sets(*texts: str) -> list[frozenset[str]]:
    return [frozenset(text.split()) for text in texts]


_WHOLE = _sets(
    "silu bias",
    "",
    "silu initial final",
    "bias residual final",
    "silu bias seq_idx initial final residual",
    "silu cu_seqlens initial final",
    "integers bias initial",
    "bias seq_idx padding final",
    "silu seq_idx irregular padding initial final",
    "bias cu_seqlens residual",
    "silu bias seq_idx nan",
    "silu initial final in_place",
    "silu extremes",
    "silu bias lengths initial final residual",
    "silu cu_seqlens short final",
)
_OPTIONS = {
    "forward": _WHOLE,
    "backward": _WHOLE,
    "update": _sets(
        "silu bias",
        "shortest",
        "silu bias slots residual",
        "ring long bias",
        "silu final",
        "integers bias slots keep long",
        "silu in_place transposed",
        "ring slots final silu",
        "shortest transposed slots in_place",
        "silu extremes",
    ),
    "serving": _sets(
        "silu bias ragged slots resumes transposed shortest",
        "slots in_place keep transposed shortest",
        "silu ragged slots drafts bias",
        "ragged prefix resumes silu in_place",
        "right ragged slots pangu residual long",
        "right drafts prefix residual bias in_place",
        "right ragged prefix pangu transposed",
        "integers right slots bias",
        "ragged slots drafts right keep",
        "silu drafts prefix",
        "silu bias slots tree windows",
        "slots drafts windows transposed",
        "",
    ),
}
# A formula has no such options, is not exact on integers, and may overflow on extremes.
_UNFUSED = {"silu", "residual", "integers", "extremes"}
_STATES = {"initial", "final", "in_place"}
_MAX_ELEMENTS = 1 << 25
# A case that a formula makes wider may grow to so many elements, and then gets shorter.
_SMALL = 1 << 17
_DENSE = _sets("bias", "", "integers bias")
_MEMORIES = ("tight", "sliced", "odd", "tight", "mixed", "pitched", "half")


def _around(*tiles: int) -> list[int]:
    return sorted({max(tile + step, 1) for tile in tiles for step in (-1, 0, 1)})


def _sizes(spec: Spec, knobs: dict[str, int]) -> tuple[list[int], list[int]]:
    """Channel counts and lengths on both sides of the schedule's tiles."""
    lanes, rows = knobs.get("lanes", 8), knobs.get("rows", 8)
    team = rows * knobs.get("team", 1) * knobs.get("repeat", 1)
    if spec.layout == LAST or spec.op in STEP_OPS:
        channels, tiles = [3, *_around(lanes), 4 * lanes, 5 * lanes + 3], [rows, 3 * rows, team]
    else:
        channels, tiles = [1, 2, 3, 5], [lanes, lanes * rows, 3 * lanes * rows, team]
    short = sorted({1, max(spec.history - 1, 1), spec.history + 1})
    return channels, [
        *short,
        *_around(*(min(tile, 1024) for tile in tiles)),
        2 * spec.history + 131,
    ]


def edge_cases(spec: Spec, knobs: dict[str, int], seed: int = 0) -> list[Case]:
    """Small cases that between them have every option, memory form and tile edge."""
    if spec.geometry:
        return _dense_cases(spec, knobs, seed)
    channels, lengths = _sizes(spec, knobs)
    options, cases = _OPTIONS[spec.op], []
    for i in range(2 * len(options) + 1):
        size = (
            channels[(i + seed) % len(channels)],
            lengths[(3 * i + seed + i // len(lengths)) % len(lengths)],
        )
        memory = _MEMORIES[(i + seed) % len(_MEMORIES)]
        cases.append(Case(2 + i % 2, *size, options[i % len(options)], memory, seed + i))
    wide = min(knobs.get("strip", 256), 4096) + 64 if len(channels) > 4 else 8
    cases += [Case(2, channels[-2], length, options[0], seed=seed + length) for length in lengths]
    cases += [
        Case(2, wide, min(lengths[-1], 40), options[2]),
        Case(1, 16, 1024 + 64, options[4], "sliced"),
    ]
    if short := knobs.get("short"):
        # Short rows have a schedule of their own.
        cases += [replace(c, length=c.length + short) for c in cases if c.length <= short]
        cases += [Case(2, 515, 21, options[4]), Case(1, 19, short, options[2], "sliced")]
    if spec.op in STEP_OPS:
        cases += [
            Case(3, channels[-1 - i % 2], 1, option, seed=i) for i, option in enumerate(options)
        ]
        # Long requests, and enough short ones for the threads to share them out.
        cases += [Case(3, 40, 300, option, seed=2) for option in (options[0], *options[3:7:3])]
        cases += [Case(150, 515, 2, option, seed=1) for option in options[2:4]]
    if spec.op == "serving":
        # Engines' calls, with rows that are aligned and do not fill a block.
        calls = (named_case(name) for name, call in CALLS.items() if spec.op in call.ops)
        for i, call in enumerate(calls):
            batch, length = min(call.batch, 5), min(call.length, 70)
            cases.append(Case(batch, 136, length, call.options, seed=seed + i))
    if knobs.get("repeat", 1) > 1:
        # A GPU thread takes several tiles only where there are this many for all together.
        length = (1 << 18) // knobs["threads"] * knobs["team"] * knobs["rows"] + 37
        cases.append(
            Case(1, knobs.get("lanes", 1), length, options[5 * (spec.width % 2)], seed=seed)
        )
    if spec.formula.mixes_channels and not spec.formula.channels:
        # Rows that are several warps of a GPU.
        cases += [Case(2, 512, 21, option, seed=i) for i, option in enumerate(options[:6])]
    if spec.formula.mixes_channels:
        cases.append(Case(2, 48, 9, options[0] | {"level"}))
    empty = [(0, 8, 5), (2, 0, 5), (2, 8, 0)]
    cases += [Case(*size, options[2]) for size in empty]
    return [case.for_spec(spec) for case in cases]


def require_checkable(spec: Spec) -> None:
    """Refuse a dense layer whose weight, or whose smallest padded input, would fill the memory."""
    if g := spec.geometry:
        axes = zip(g.kernel, g.dilation, g.padding, strict=True)
        positions = math.prod(max(k * d, sum(sides)) + 32 for k, d, sides in axes)
        size = max(math.prod(g.weight_shape), positions * max(g.in_channels, g.out_channels))
        if size > _MAX_ELEMENTS:
            raise InvalidValueError(
                f"The channels, padding and dilation of {spec.name} need a tensor of {size} "
                f"elements to check it; expected at most {_MAX_ELEMENTS}."
            )


def _dense_cases(spec: Spec, knobs: dict[str, int], seed: int) -> list[Case]:
    require_checkable(spec)
    g = spec.geometry
    assert g
    least = [
        max((k - 1) * d + 1 - sum(p), 1)
        for k, d, p in zip(g.kernel, g.dilation, g.padding, strict=True)
    ]
    extras = [(0, 0), (1, 15), (2, 16 * g.stride[-1]), (5, 33), (0, 70), (1, 2), (11, 7)]
    if len(least) == 1:
        extras.append((0, knobs.get("tile", 64) * g.stride[-1] + 9))
    cases = [
        Case(
            1 + i % 2,
            g.in_channels,
            least[-1] + across,
            _DENSE[i % len(_DENSE)],
            _MEMORIES[(i + seed) % len(_MEMORIES)],
            seed + i,
            least[0] + down if len(least) == 2 else 1,
        )
        for i, (down, across) in enumerate(extras)
    ]
    return [*cases, replace(cases[0], batch=0)]


def cases_for(spec: Spec, schedules: Sequence[Schedule], channels: int | None = None) -> list[Case]:
    """The edge cases, one at a model's `channels`, and one that reaches each further schedule."""
    cases = edge_cases(spec, schedules[0].knobs if schedules else {})
    usual = replace(cases[0], memory="sliced", batch=1)
    if channels and not spec.geometry:
        cases.append(replace(usual, channels=channels, length=1 if spec.op == "update" else 67))
    for earlier, schedule in itertools.pairwise(schedules):
        if schedule.knobs != earlier.knobs:
            width = usual.channels if spec.geometry else 272
            tokens = -(-schedule.min_bytes // (width * usual.rows * DTYPES[spec.dtype].itemsize))
            if spec.op == "update":
                cases.append(replace(usual, batch=tokens, channels=width, length=1, memory="tight"))
            else:
                length = -(-(tokens + usual.length) // 32) * 32
                cases.append(replace(usual, channels=width, length=length, memory="tight"))
    return [case.for_spec(spec) for case in cases]

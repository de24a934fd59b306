"""The speed goals, and where a run stands against each."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.backends import CPU, CUDA, Backend
from ..core.spec import LAST
from .workloads import LARGE_ELEMENTS, OPTIONS

Case = dict[str, Any]
PEERS = ("compile", "onednn", "torch-conv2d", "onnxruntime", "mojo", "dao")


def to_copy(case: Case) -> float:
    return float(case["us"]["kernel"] / case["us"]["copy"])


def to_baseline(case: Case) -> float:
    return float(case["us"]["kernel"] / case["us"]["baseline"] / case["bytes_to_baseline"])


def over_torch(case: Case) -> float:
    return float(case["us"]["torch"] / case["us"]["convsmith"])


def over_conv2d(case: Case) -> float:
    return float(case["us"]["torch-conv2d"] / case["us"]["convsmith"])


def over_tvm(case: Case) -> float:
    return float(case["us"]["tvm"] / case["us"]["kernel"])


def over_compile(case: Case) -> float:
    return float(case["us"]["compile"] / case["us"]["convsmith"])


def over_peers(case: Case) -> float:
    """Eager counts too: with no fast path for a dtype, every peer can be far slower than it."""
    times = [case["us"][peer] for peer in PEERS if peer in case["us"]] or [case["us"]["compile"]]
    return float(min(*times, case["us"].get("torch", math.inf)) / case["us"]["convsmith"])


@dataclass(frozen=True)
class _Time:
    """One contender's time over another's."""

    contender: str
    other: str

    def __call__(self, case: Case) -> float:
        return float(case["us"][self.contender] / case["us"][self.other])


def ratio_of(ratio: Callable[[Case], float], case: Case) -> float | None:
    """None where the case lacks one of the contenders."""
    try:
        return ratio(case)
    except KeyError:
        return None


@dataclass(frozen=True)
class Goal:
    """`each` caps a time ratio, or floors a speed-up, whose average must also reach `mean`."""

    text: str
    applies: Callable[[Case], bool]
    ratio: Callable[[Case], float]
    each: float
    mean: float = 0.0
    # Whether it is for the cases with a formula, or for the others.
    fused: bool = False


def _plain(case: Case, *ops: str) -> bool:
    return case["op"] in ops and not case["variant"] and case["width"] <= 4


def _long(case: Case, op: str, halves: bool) -> bool:
    return _plain(case, op) and case["shape"][2] == 2048 and case["dtype"].endswith("16") == halves


def _large(case: Case, op: str) -> bool:
    return _plain(case, op) and math.prod(case["shape"]) > LARGE_ELEMENTS // 2


def _short(case: Case) -> bool:
    return bool(case["variant"] == "short")


def _gradient(case: Case) -> bool:
    return bool(case["op"].startswith("conv-backward"))


_STOCK = Goal("speed-up over stock TVM", lambda c: "tvm" in c["us"], over_tvm, 1.0)
_FUSED = (
    Goal(
        "fused forward, time / one pass", lambda c: c["op"] == "forward", to_copy, 1.25, fused=True
    ),
    Goal(
        "fused forward, speed-up over torch.compile",
        lambda c: c["op"] == "forward",
        over_compile,
        1.3,
        fused=True,
    ),
    Goal(
        "the same, with the backward pass",
        lambda c: c["op"] == "backward",
        over_compile,
        1.3,
        fused=True,
    ),
    Goal(
        "fused decode step, speed-up over PyTorch",
        lambda c: c["op"] == "update",
        over_torch,
        3.0,
        fused=True,
    ),
)
_CPU = (
    Goal("float32 forward, time / copy", lambda c: _long(c, "forward", False), to_copy, 1.15),
    Goal(
        "16-bit forward with SiLU, time / float32",
        lambda c: _long(c, "forward", True),
        to_baseline,
        1.0,
    ),
    Goal(
        "16-bit forward, no activation, time / copy",
        lambda c: _long(c, "forward", True) and not c["silu"],
        to_copy,
        1.3,
    ),
    Goal("float32 backward, time / copy", lambda c: _long(c, "backward", False), to_copy, 1.4),
    Goal(
        "speed-up over PyTorch eager",
        lambda c: _plain(c, "forward", "backward"),
        over_torch,
        1.0,
        8.0,
    ),
    Goal(
        "speed-up over eager rewritten as channels-last conv2d",
        lambda c: _plain(c, "forward", "backward"),
        over_conv2d,
        1.0,
    ),
    Goal(
        "speed-up over oneDNN with fused swish",
        lambda c: _plain(c, "forward"),
        lambda c: c["us"]["onednn"] / c["us"]["convsmith"],
        1.5,
    ),
    Goal(
        "speed-up over the best other peer",
        lambda c: _plain(c, "forward", "backward") and "compile" in c["us"],
        over_peers,
        1.0,
        2.0,
    ),
    Goal(
        "decode step, speed-up over PyTorch",
        lambda c: c["op"] == "update" and c["shape"][0] == 1,
        over_torch,
        6.0,
    ),
    Goal("options, time / plain, per byte", lambda c: c["variant"] in OPTIONS, to_baseline, 1.2),
    Goal(
        "wide filters, speed-up over PyTorch",
        lambda c: c["op"] in ("forward", "backward") and c["width"] > 4,
        over_torch,
        1.0,
    ),
    Goal("ten times the length, time / copy", lambda c: c["variant"] == "long", to_copy, 1.15),
    Goal(
        "ragged batch, time / dense forward", lambda c: c["variant"] == "ragged", to_baseline, 1.2
    ),
    Goal(
        "serving decode, speed-up over PyTorch",
        lambda c: c["variant"] == "decode",
        over_torch,
        10.0,
    ),
    Goal("short call, time / its library's", _short, _Time("convsmith", "library"), 1.5),
    Goal(
        "short channel-first rows, time / channel-last", _short, _Time("library", "baseline"), 1.5
    ),
    Goal(
        "decode step through an adapter, time / update",
        lambda c: c["variant"] == "engine",
        _Time("adapter", "convsmith"),
        1.2,
    ),
    Goal(
        "depthwise conv, channel-last, speed-up over F.conv1d",
        lambda c: c["op"] == "conv" and c["layout"] == LAST,
        lambda c: c["us"]["torch-conv1d"] / c["us"]["convsmith"],
        4.0,
    ),
    Goal("conv, speed-up over PyTorch", lambda c: c["op"] == "conv", over_torch, 1.0),
    Goal("dense gradients, speed-up over PyTorch", _gradient, over_torch, 1.0),
    Goal(
        "the same, with at most 16 input channels",
        lambda c: _gradient(c) and c["shape"][1] <= 16,
        over_torch,
        0.0,
        1.5,
    ),
)
_GPU = (
    Goal("large forward, time / copy", lambda c: _large(c, "forward"), to_copy, 1 / 0.9),
    Goal("large backward, time / copy", lambda c: _large(c, "backward"), to_copy, 1 / 0.85),
    Goal(
        "speed-up over torch.compile",
        lambda c: "compile" in c["us"],
        over_compile,
        1.0,
    ),
    Goal(
        "speed-up over cuDNN, as channels-last conv2d",
        lambda c: _plain(c, "forward", "backward"),
        over_conv2d,
        1.0,
    ),
    Goal(
        "decode step with Python's time, speed-up over PyTorch",
        lambda c: c["op"] == "update" or c["variant"] == "decode",
        lambda c: c["eager_us"]["torch"] / c["eager_us"]["convsmith"],
        1.0,
    ),
    Goal("dense forward, speed-up over cuDNN", lambda c: c["op"] == "conv", over_torch, 0.0, 1.0),
    Goal("dense gradients, speed-up over cuDNN", _gradient, over_torch, 0.0, 1.0),
    Goal(
        "speed-up over Dao's kernels",
        lambda c: "dao" in c["us"],
        lambda c: c["us"]["dao"] / c["us"]["convsmith"],
        1.0,
        1.2,
    ),
)


def verdicts(cases: Sequence[Case], backend: Backend) -> list[dict[str, Any]]:
    found = []
    for goal in (*{CPU: _CPU, CUDA: _GPU}[backend], *_FUSED, _STOCK):
        fitting = (c for c in cases if bool(c.get("fuse")) == goal.fused and goal.applies(c))
        ratios = [r for case in fitting if (r := ratio_of(goal.ratio, case))]
        if not ratios:
            continue
        mean = statistics.geometric_mean(ratios)
        is_time = goal.ratio in (to_copy, to_baseline) or isinstance(goal.ratio, _Time)
        held = sum(ratio <= goal.each if is_time else ratio >= goal.each for ratio in ratios)
        wants = [f"each {'≤' if is_time else '≥'} {goal.each:.3g}"] * bool(goal.each)
        wants += [f"mean ≥ {goal.mean:g}"] * bool(goal.mean)
        found.append(
            {
                "goal": goal.text,
                "target": ", ".join(wants),
                "mean": mean,
                "worst": max(ratios) if is_time else min(ratios),
                "cases": len(ratios),
                "cases_held": held,
                "met": held == len(ratios) and mean >= goal.mean,
            }
        )
    return found

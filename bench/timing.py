"""Interleaved timing."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core.backends import CUDA, Backend

Call = Callable[[], object]
# The seconds that one call takes, given how often it may be repeated.
Sampler = Callable[[Call, int], float]

_SAMPLE_SECONDS = 2e-3
_ROUNDS = range(5, 42)
_FLUSH_BYTES = 512 << 20


def _wall_clock(finish: Call) -> Sampler:
    def sample(call: Call, repeats: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        finish()
        return (time.perf_counter() - start) / repeats

    return sample


class _DeviceClock:
    """The GPU's own time for one call, from an empty L2. The host's time is left out."""

    def __init__(self) -> None:
        self.flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda").sum
        self.flush()
        self.flush_seconds = _wall_clock(torch.cuda.synchronize)(self.flush, 4)
        self.host_seconds: dict[Call, float] = {}

    def __call__(self, call: Call, _: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The flushes outlast the host's work, so the GPU finds all of the call's kernels queued.
        for _ in range(1 + math.ceil(self.host_seconds.get(call, 0) / self.flush_seconds)):
            self.flush()
        began = time.perf_counter()
        start.record()
        call()
        end.record()
        self.host_seconds[call] = time.perf_counter() - began
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


def clocks(backend: Backend) -> dict[str, tuple[Sampler, float]]:
    """By its field in the report, each way of timing, and the seconds that a contender gets.

    A small call on a GPU is bound by Python, which device time hides. So `eager_us` is the wall
    clock over calls made one after another, until the GPU has finished them.
    """
    if backend == CUDA:
        return {
            "us": (_DeviceClock(), 0.02),
            "eager_us": (_wall_clock(torch.cuda.synchronize), 0.02),
        }
    return {"us": (_wall_clock(lambda: None), 0.25)}


def interleave(
    calls: Mapping[str, Call], sample: Sampler, seconds: float
) -> dict[str, tuple[float, float]]:
    """Each call's median in microseconds, and its interquartile range as a fraction of that.

    Every round takes the calls in a new order. A short call is repeated, after one untimed run.
    A long one sits out the later rounds once it has had its share of `seconds`.
    """
    order = random.Random(0)
    once = {name: min(sample(call, 1) for _ in range(2)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent = dict.fromkeys(calls, 0.0)
    for done in range(_ROUNDS.stop - 1):
        for name in order.sample(list(calls), len(calls)):
            if done >= _ROUNDS.start and spent[name] > seconds:
                continue
            start = time.perf_counter()
            if once[name] < 10 * _SAMPLE_SECONDS:
                calls[name]()
            samples[name].append(sample(calls[name], int(_SAMPLE_SECONDS / once[name]) + 1))
            spent[name] += time.perf_counter() - start
    quartiles = {name: statistics.quantiles(times) for name, times in samples.items()}
    return {
        name: (middle * 1e6, (high - low) / middle)
        for name, (low, middle, high) in quartiles.items()
    }


def best_forms(calls: Mapping[str, Call], sample: Sampler, seconds: float) -> dict[str, Any]:
    """A case's fields with the time, spread and name of each contender's fastest form."""
    best: dict[str, tuple[float, float, str]] = {}
    for name, (us, spread) in interleave(calls, sample, seconds).items():
        peer, _, form = name.partition("/")
        best[peer] = min(best.get(peer, (us, spread, form)), (us, spread, form))
    return {
        "us": {peer: us for peer, (us, _, _) in best.items()},
        "spread": {peer: spread for peer, (_, spread, _) in best.items()},
        "forms": {peer: form for peer, (_, _, form) in best.items() if form},
    }

"""Interleaved timing."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from ..core.backends import CUDA, Backend

Call = Callable[[], object]

_SAMPLE_SECONDS = 2e-3
_ROUNDS = range(5, 42)
_FLUSH_BYTES = 512 << 20


def _cpu_sample(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _gpu_sampler() -> Callable[[Call, int], float]:
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")

    def sample(call: Call, _: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Reading this much empties L2, and keeps the GPU busy while Python queues the call.
        flush.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return sample


def interleave(
    calls: Mapping[str, Call], backend: Backend, seconds: float
) -> dict[str, tuple[float, float]]:
    """Each call's median in microseconds, and its interquartile range as a fraction of that.

    Every round takes the calls in a new order. A short call is repeated, after one untimed run.
    A long one sits out the later rounds once it has had its share of `seconds`.
    """
    sample, order = _gpu_sampler() if backend == CUDA else _cpu_sample, random.Random(0)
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

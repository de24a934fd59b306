"""Check candidates, then time them. It runs in a child process and never imports TVM."""

from __future__ import annotations

import ctypes
import functools
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core import targets
from ..core.backends import CPU, CUDA, Backend
from ..core.machine import busy_seconds
from ..core.presets import Model
from ..core.spec import Spec
from ..verify.cases import Case, edge_cases
from ..verify.check import Subject, changed_bits, check
from ..verify.devices import Device, device_of
from ..verify.inputs import make_arguments
from ..verify.placement import call_values, place
from .workloads import size_classes

_SAMPLE_SECONDS = 1e-3
# A GPU's calls rotate through this much memory, which no L2 cache holds.
_ROTATION_BYTES = 256 << 20
# The workloads have a device object of their own, as a check frees all that the shared one holds.
_device = functools.cache(device_of.__wrapped__)


@dataclass(frozen=True)
class Candidate:
    library: Path
    knobs: dict[str, int]
    # What the assembler said of a GPU library, on the machine that compiled it.
    log: Path | None = None


@dataclass(frozen=True)
class Timing:
    """One candidate in one size class."""

    # The median on each of the class's calls, for each number of threads.
    each_us: list[float]
    # Two standard errors of `us`, as a share of it.
    noise: float = 0.0
    # The share of the cores that other programs took meanwhile.
    other_load: float = 0.0

    @property
    def us(self) -> float:
        return statistics.geometric_mean(self.each_us)


def describe(target: targets.Target) -> dict[str, Any]:
    """What a record says of the machine that measured it."""
    targets.require_runnable(target)
    backend = target.backend
    threads = {"threads": backend.thread_counts()} if backend == CPU else {}
    return {"device": backend.device_name(), **threads}


def rejection(
    spec: Spec,
    target: targets.Target,
    candidate: Candidate,
    default: Candidate,
    emulated: bool = False,
) -> str | None:
    """Why the candidate is wrong, or gives other bits than the default schedule, if it does."""
    subject = Subject(spec, candidate.library, target.backend, emulated)
    standard = replace(subject, library=default.library)
    for case in filter(subject.takes, edge_cases(spec, candidate.knobs)):
        if (worst := check(subject, case)).error_to_bound > 1:
            return f"{case}: {worst}"
        if standard != subject and (worst := changed_bits(subject, standard, case)).error_to_bound:
            return f"{case}: {worst}, the bits of the default schedule"
    return None


@functools.lru_cache(maxsize=1)
def _workloads(spec: Spec, backend: Backend, model: Model | None) -> list[list[list[list[Any]]]]:
    """For each size class and case, one or more copies of the kernel's arguments."""
    device = _device(backend)
    device.release()

    def copies(case: Case) -> list[list[Any]]:
        arguments = make_arguments(spec, case)
        size = sum(getattr(value, "nbytes", 0) for value in arguments.values())
        count = min(-(-_ROTATION_BYTES // size), 64) if backend == CUDA else 1
        return [
            call_values(spec, arguments, place(spec, case, arguments, device)) for _ in range(count)
        ]

    return [[copies(case) for case in size.cases] for size in size_classes(spec, backend, model)]


def times(
    spec: Spec,
    target: targets.Target,
    model: Model | None,
    candidates: Sequence[Candidate],
    rounds: int,
) -> list[list[Timing]]:
    """For each candidate and size class. Rounds are interleaved, on one thread and on all."""
    backend = target.backend
    runs = [Subject(spec, candidate.library, backend).open()[0] for candidate in candidates]
    classes = _workloads(spec, backend, model)
    began, others_before = time.monotonic(), busy_seconds() - time.process_time()
    # By size class, call, candidate and round.
    samples: list[list[list[list[float]]]] = [[] for _ in classes]
    for calls, found in zip(classes, samples, strict=True):
        for threads in backend.thread_counts():
            if backend == CPU:
                ctypes.CDLL("libgomp.so.1").omp_set_num_threads(threads)
            found += [_interleave(spec, _device(backend), runs, call, rounds) for call in calls]
    others = busy_seconds() - time.process_time() - others_before
    # The kernel counts in hundredths of a second, which a short run would take for a load.
    available = max(time.monotonic() - began, 0.5) * backend.thread_counts()[-1]
    load = max(others / available, 0.0) if backend == CPU else 0.0
    return [
        [_timing([call[number] for call in found], load) for found in samples]
        for number in range(len(runs))
    ]


def _timing(samples: Sequence[Sequence[float]], load: float) -> Timing:
    """`samples` has the microseconds of each round, for each call."""
    by_round = [statistics.mean(map(math.log, calls)) for calls in zip(*samples, strict=True)]
    # The median deviation, scaled to a standard one, is not swayed by one interrupted round.
    middle = statistics.median(by_round)
    deviation = 1.48 * statistics.median(abs(value - middle) for value in by_round)
    noise = 2 * deviation / math.sqrt(len(by_round))
    return Timing([statistics.median(rounds) for rounds in samples], noise, load)


def _interleave(
    spec: Spec, device: Device, runs: list[Any], copies: list[list[Any]], rounds: int
) -> list[list[float]]:
    batches = [[device.prepare(spec, run, values) for values in copies] for run in runs]
    repeats = int(_SAMPLE_SECONDS / device.seconds(batches[0])) + 1
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for i in random.sample(range(len(runs)), len(runs)):
            batches[i][0]()
            samples[i].append(device.seconds(batches[i] * repeats) / (len(copies) * repeats))
    return [[each * 1e6 for each in seconds] for seconds in samples]

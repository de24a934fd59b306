"""Check candidates, then time them. It runs in a child process and never imports TVM."""

from __future__ import annotations

import ctypes
import functools
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core import targets
from ..core.backends import CPU, CUDA, Backend
from ..core.spec import Spec
from ..verify.cases import edge_cases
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
def _workloads(spec: Spec, backend: Backend) -> list[list[list[list[Any]]]]:
    """For each size class and case, one or more copies of the kernel's arguments."""
    device = _device(backend)
    device.release()

    def copies(case: Any) -> list[list[Any]]:
        arguments = make_arguments(spec, case)
        size = sum(getattr(value, "nbytes", 0) for value in arguments.values())
        count = min(-(-_ROTATION_BYTES // size), 64) if backend == CUDA else 1
        return [
            call_values(spec, arguments, place(spec, case, arguments, device)) for _ in range(count)
        ]

    return [[copies(case) for case in size.cases] for size in size_classes(spec, backend)]


def times(
    spec: Spec, target: targets.Target, candidates: Sequence[Candidate], rounds: int
) -> list[list[float]]:
    """Each candidate's microseconds in each size class: the geometric mean, over the class's cases
    on one thread and on all, of medians from interleaved rounds."""
    backend = target.backend
    runs = [Subject(spec, candidate.library, backend).open()[0] for candidate in candidates]
    by_class = []
    for cases in _workloads(spec, backend):
        medians = []
        for threads in backend.thread_counts():
            if backend == CPU:
                ctypes.CDLL("libgomp.so.1").omp_set_num_threads(threads)
            medians += [
                _interleave(spec, _device(backend), runs, copies, rounds) for copies in cases
            ]
        by_class.append(
            [statistics.geometric_mean(column) for column in zip(*medians, strict=True)]
        )
    return [list(row) for row in zip(*by_class, strict=True)]


def _interleave(
    spec: Spec, device: Device, runs: list[Any], copies: list[list[Any]], rounds: int
) -> list[float]:
    batches = [[device.prepare(spec, run, values) for values in copies] for run in runs]
    repeats = int(_SAMPLE_SECONDS / device.seconds(batches[0])) + 1
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for i in random.sample(range(len(runs)), len(runs)):
            batches[i][0]()
            samples[i].append(device.seconds(batches[i] * repeats) / (len(copies) * repeats))
    return [statistics.median(seconds) * 1e6 for seconds in samples]

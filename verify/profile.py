"""What a call makes a GPU do, counted by running some of its blocks in the emulator."""

from __future__ import annotations

import ctypes
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..core.backends import CUDA
from ..core.spec import Spec
from .cases import Case
from .check import Subject
from .devices import Gpu
from .emulation import activate
from .inputs import make_arguments
from .placement import call_values, place

_SAMPLED_BLOCKS = 48
# The calls have a device object of their own, as a check frees all that the shared one holds.
_device = functools.cache(Gpu)


class Executed(NamedTuple):
    """One PTX instruction, and how many times a warp issued it."""

    name: str
    operands: int
    line: int
    # Its place in an order in which only a loop jumps back; and a branch's target in that order.
    rank: int
    target: int
    times: int


@dataclass(frozen=True)
class Launch:
    """The counts are sums over the `sampled` blocks."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    sampled: int
    executed: list[Executed]
    # Of global memory: what the warps' requests ask for, and the 32-byte sectors that they touch.
    bytes: int
    sectors: int
    # One for each request to shared memory, and more where its addresses share a bank.
    shared_passes: int
    # The round trips to global memory that a block makes one after another.
    waits: int


@dataclass(frozen=True)
class Profile:
    launches: list[Launch]
    # The size of the result that the work is counted against, and of all the tensors.
    elements: int
    tensor_bytes: int


@functools.lru_cache(maxsize=1)
def _calls(spec: Spec, cases: tuple[Case, ...]) -> list[tuple[list[Any], int, int]]:
    device, calls = _device(), []
    device.release()
    for case in cases:
        arguments = make_arguments(spec, case)
        placed = place(spec, case, arguments, device)
        elements = max(arguments[n].size for n in ("out", "dout") if n in placed)
        size = sum(arguments[name].nbytes for name in placed)
        calls.append((call_values(spec, arguments, placed), elements, size))
    return calls


def profile(spec: Spec, library: Path, cases: tuple[Case, ...]) -> list[Profile]:
    """It loads the stand-in driver, so it belongs in a child process."""
    run, _ = Subject(spec, library, CUDA, emulated=True).open()
    taken = activate().emulator_profiles
    taken.restype = ctypes.c_char_p
    profiles = []
    for values, elements, size in _calls(spec, cases):
        activate(sample=_SAMPLED_BLOCKS)
        try:
            _device().prepare(spec, run, values)
        finally:
            activate(sample=0)
            lines = taken().splitlines()
        launches = [
            Launch(**data | {"executed": [Executed(*row) for row in data["executed"]]})
            for data in map(json.loads, lines)
        ]
        profiles.append(Profile(launches, elements, size))
    return profiles

"""What a call makes a GPU do, counted by running some of its blocks in the emulator."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .driver import activate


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


def profile(call: Callable[[], object], sampled_blocks: int = 48) -> list[Launch]:
    """The launches that `call` makes. It loads the stand-in driver: use a child process."""
    taken = activate(sample=sampled_blocks).emulator_profiles
    taken.restype = ctypes.c_char_p
    try:
        call()
    finally:
        activate(sample=0)
        lines = taken().splitlines()
    return [
        Launch(**data | {"executed": [Executed(*row) for row in data["executed"]]})
        for data in map(json.loads, lines)
    ]

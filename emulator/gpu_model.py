"""How long a launch would take on a GPU, estimated from what it executes. Nothing here is timed."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..core.targets import nearest_first
from . import instructions
from .profile import Launch

WARP = 32
SECTOR_BYTES = 32
_REGISTERS_PER_SM, _SCHEDULERS = 1 << 16, 4
_LAUNCH_US, _MEMORY_LATENCY_US = 1.5, 0.6
# Between a warp's instructions, when nothing else runs.
_CYCLES_PER_INSTRUCTION = 3
# How sharply the tightest limit hides the others. With 1 they would add up.
_OVERLAP = 4


@dataclass(frozen=True)
class Gpu:
    """The GPU that stands for a compute capability. The limits are those of one of its SMs."""

    name: str
    sms: int
    ghz: float
    # What a plain copy reaches, counting reads and writes.
    gb_per_second: int
    max_warps: int
    max_blocks: int
    shared_kb: int
    cycles_per_hmma: float


_GPUS = {
    75: Gpu("T4", 40, 1.59, 250, 32, 16, 64, 2),
    80: Gpu("A100", 108, 1.41, 1750, 64, 32, 164, 2),
    86: Gpu("A10", 72, 1.70, 500, 48, 16, 100, 4),
    89: Gpu("L40S", 142, 2.52, 700, 48, 24, 100, 4),
    90: Gpu("H100", 132, 1.98, 3000, 64, 32, 228, 1.6),
    100: Gpu("B200", 148, 1.96, 6600, 64, 32, 228, 1.6),
    120: Gpu("RTX 5090", 170, 2.41, 1550, 48, 24, 100, 8),
}


def gpu_for(sm: int) -> Gpu:
    return _GPUS[nearest_first(sm, _GPUS)[0]]


def warps_of(launch: Launch) -> int:
    return math.ceil(launch.threads / WARP)


def resident_blocks(gpu: Gpu, launch: Launch, registers: int) -> int:
    """How many blocks fit on an SM at once."""
    # Each scheduler has its own registers, given out eight a thread at a time. The driver keeps a
    # kilobyte of shared memory for each block.
    per_warp = math.ceil(registers / 8) * 8 * WARP
    warps = min(_REGISTERS_PER_SM // _SCHEDULERS // per_warp * _SCHEDULERS, gpu.max_warps)
    by_shared = gpu.shared_kb * 1024 // (launch.shared_bytes + 1024)
    return max(min(warps // warps_of(launch), by_shared, gpu.max_blocks), 1)


def copy_microseconds(gpu: Gpu, moved_bytes: int) -> float:
    return _LAUNCH_US + moved_bytes / gpu.gb_per_second / 1e3


def microseconds(
    gpu: Gpu, launch: Launch, registers: int, spill_bytes: int, tensor_bytes: int
) -> float:
    """The launch is as slow as its tightest limit, and somewhat slower where others come close."""
    spills = spill_bytes / 4 * warps_of(launch) * launch.sampled
    issued = instructions.issued(launch.executed) + spills
    # What the sampled blocks ask of each unit of an SM.
    cycles = (
        issued / _SCHEDULERS,
        instructions.special(launch.executed) * 2,
        instructions.hmma(launch.executed) * gpu.cycles_per_hmma,
        launch.sectors / 2 + launch.shared_passes + 2 * spills,
    )
    cycle_us, blocks_per_sm = 1e-3 / gpu.ghz, math.ceil(launch.blocks / gpu.sms)
    limits = [unit / launch.sampled * blocks_per_sm * cycle_us for unit in cycles]
    # What is touched again comes from the cache.
    moved = min(launch.sectors * SECTOR_BYTES * launch.blocks / launch.sampled, tensor_bytes)
    limits.append(moved / gpu.gb_per_second / 1e3)
    alone = launch.waits * _MEMORY_LATENCY_US
    alone += issued / warps_of(launch) * _CYCLES_PER_INSTRUCTION * cycle_us
    waves = math.ceil(blocks_per_sm / resident_blocks(gpu, launch, registers))
    limits.append(alone / launch.sampled * waves)
    return _LAUNCH_US + math.pow(sum(limit**_OVERLAP for limit in limits), 1 / _OVERLAP)

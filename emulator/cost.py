"""What a call costs a GPU, by counting: `inspect --show cost`. No GPU takes part."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from . import gpu_model, instructions
from .profile import Launch

_RESOURCES = re.compile(
    r"properties for (\w+).*?(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) reg",
    re.DOTALL,
)


@dataclass(frozen=True)
class Cost:
    """`estimated_us` is for the whole call. The counts are those of its longest launch."""

    workload: str
    launches: int
    launch: str
    registers: int
    spill_bytes: int
    warps_per_sm: int
    instructions_per_element: float
    instructions_per_hmma: float | None
    sector_efficiency: float
    memory_waits: float
    estimated_us: float
    estimated_for: str
    # Over the time of one launch that only moves the tensors' bytes.
    over_copy: float
    # `template` or `generic`.
    schedule: str


@dataclass(frozen=True)
class Profile:
    """One call, as the emulator saw it."""

    workload: str
    launches: Sequence[Launch]
    # The size of the result that the work is counted against, and of all the tensors.
    elements: int
    tensor_bytes: int


def cost_of(call: Profile, log: str, gpu: gpu_model.Gpu) -> Cost:
    """`log` is what the assembler said of the library's kernels."""
    resources = {
        name: (int(registers), int(stores) + int(loads))
        for name, stores, loads, registers in _RESOURCES.findall(log)
    }

    def microseconds(launch: Launch) -> float:
        return gpu_model.microseconds(gpu, launch, *resources[launch.kernel], call.tensor_bytes)

    main = max(call.launches, key=microseconds)
    registers, spill_bytes = resources[main.kernel]
    lanes = gpu_model.WARP * main.blocks / main.sampled
    loop = instructions.main_loop(main.executed)
    products = instructions.hmma(loop)
    total = sum(map(microseconds, call.launches))
    return Cost(
        workload=call.workload,
        launches=len(call.launches),
        launch=main.kernel,
        registers=registers,
        spill_bytes=spill_bytes,
        warps_per_sm=gpu_model.resident_blocks(gpu, main, registers) * gpu_model.warps_of(main),
        instructions_per_element=round(
            instructions.issued(main.executed) * lanes / call.elements, 1
        ),
        instructions_per_hmma=round(instructions.issued(loop) / products, 1) if products else None,
        sector_efficiency=round(main.bytes / (gpu_model.SECTOR_BYTES * max(main.sectors, 1)), 3),
        memory_waits=round(main.waits / main.sampled, 1),
        estimated_us=round(total, 2),
        estimated_for=gpu.name,
        over_copy=round(total / gpu_model.copy_microseconds(gpu, call.tensor_bytes), 2),
        schedule="generic" if main.kernel.startswith("cs_generic_") else "template",
    )

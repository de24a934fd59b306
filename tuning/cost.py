"""What a call costs a GPU, by counting: `inspect --show cost`. No GPU takes part."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..artifacts.manifest import Artifact, Entry
from ..core.backends import CUDA
from ..core.child import Child, LightChild
from ..core.errors import InvalidValueError
from ..core.spec import Spec
from ..core.targets import Target, require_cpu
from ..verify.cases import Case
from ..verify.profile import Launch, Profile, profile
from . import gpu_model, instructions

_CHANNELS = 5376
_MAX_ELEMENTS = 1 << 28
_RESOURCES = re.compile(
    r"properties for (\w+).*?(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) reg",
    re.DOTALL,
)


@dataclass(frozen=True)
class Cost:
    """`estimated_us` is for the whole call. The counts are those of its longest launch."""

    workload: str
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


def workload(spec: Spec, length: int | None = None) -> Case:
    """A call that fills a GPU. `length` is that of each sequence, or an image's side."""
    options = frozenset(["silu", "bias"])
    if geometry := spec.geometry:
        image = len(geometry.kernel) == 2
        reach = max((k - 1) * d for k, d in zip(geometry.kernel, geometry.dilation, strict=True))
        length = length or reach + (56 if image else 4096)
        case = Case(32, geometry.in_channels, length, rows=length if image else 1)
    elif spec.op == "update":
        case = Case(128, _CHANNELS, length or 1, options)
    elif spec.op == "serving":
        requests = {"ragged", "slots", "all_live", "transposed", "shortest"}
        case = Case(8, _CHANNELS, length or 256, options | requests)
    else:
        case = Case(1, _CHANNELS, length or 2048, options)
    if case.batch * case.channels * case.rows * case.length > _MAX_ELEMENTS:
        raise InvalidValueError(
            f"length is {case.length}, which gives {spec.name} the workload {case}; expected at "
            f"most {_MAX_ELEMENTS} elements."
        )
    return case.for_spec(spec)


def _cost(case: Case, call: Profile, log: str, gpu: gpu_model.Gpu) -> Cost:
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
    return Cost(
        workload=str(case),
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
        estimated_us=round(sum(map(microseconds, call.launches)), 2),
        estimated_for=gpu.name,
    )


def count(
    spec: Spec, target: Target, library: Path, log: Path, cases: tuple[Case, ...]
) -> list[Cost]:
    """It runs in a child process. `log` is what the assembler said of the library's kernels."""
    calls, gpu = profile(spec, library, cases), gpu_model.gpu_for(target.sm)
    return [
        _cost(case, call, log.read_text(), gpu) for case, call in zip(cases, calls, strict=True)
    ]


def costs(
    artifact: Artifact, entry: Entry, cases: Sequence[Case], child: Child | None = None
) -> list[Cost]:
    """`child` is a process to use, and to leave running."""
    target = artifact.target
    if target.backend != CUDA:
        raise InvalidValueError(f"--show cost is for GPU kernels; these are for {target.name}.")
    require_cpu(target)
    files = artifact.path(entry), artifact.path(entry, "log")
    with LightChild() as own:
        return list(
            (child or own).call("tuning.cost:count", entry.spec, target, *files, tuple(cases))
        )

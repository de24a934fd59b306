"""Counting a GPU kernel's calls in the emulator, for `inspect --show cost` and `--estimate`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..artifacts.manifest import Artifact, Entry
from ..core.backends import CUDA
from ..core.child import Child
from ..core.errors import InvalidValueError
from ..core.spec import LAST, Spec
from ..core.targets import require_cpu
from ..emulator.cost import Cost, Profile, cost_of
from ..emulator.gpu_model import gpu_for
from ..emulator.profile import profile
from ..verify.cases import Case, named_case
from ..verify.check import Subject
from ..verify.devices import Gpu
from ..verify.inputs import make_arguments
from ..verify.placement import call_values, place

_CHANNELS = 5376
_MAX_ELEMENTS = 1 << 28
# The calls have a device object of their own, as a check frees all that the shared one holds.
_device = functools.cache(Gpu)


def workload(
    spec: Spec,
    length: int | None = None,
    call: str | None = None,
    shape: Sequence[int] | None = None,
    heads: int | None = None,
) -> Case:
    """By default a call that fills a GPU. `length` is that of each sequence, or an image's side."""
    options = frozenset(["silu", "bias"])
    if call:
        case = named_case(call)
        case = replace(case, length=length or case.length)
        if spec.layout != LAST:
            case = replace(case, pitch=None)
    elif geometry := spec.geometry:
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
    case = case.for_spec(spec)
    if shape:
        case = replace(case, batch=shape[0], channels=shape[1], length=shape[2], pitch=None)
        if case.length == 1 and not call:
            case = replace(case, options=case.options - {"ragged"})
        case = replace(case, heads=max(case.channels // math.gcd(case.channels, 128), 1))
    case = replace(case, heads=heads or case.heads)
    _require_fit(spec, case)
    rows = 1 if "one_long" in case.options else case.batch
    if rows * case.channels * case.rows * case.length > _MAX_ELEMENTS:
        raise InvalidValueError(
            f"The length or shape gives {spec.name} the workload {case}; expected at "
            f"most {_MAX_ELEMENTS} elements."
        )
    return case


def _require_fit(spec: Spec, case: Case) -> None:
    formula, channels = spec.formula, case.channels
    fixed = spec.geometry.in_channels if spec.geometry else formula.channels
    if channels != (fixed or channels) or channels % formula.channel_multiple:
        expected = fixed or f"a multiple of {formula.channel_multiple}"
        raise InvalidValueError(
            f"shape has {channels} channels; expected {expected} for {spec.title}."
        )
    if formula.with_heads and channels % case.heads:
        raise InvalidValueError(
            f"heads is {case.heads}; expected a divisor of {channels} channels."
        )


@functools.lru_cache(maxsize=1)
def _calls(spec: Spec, cases: tuple[Case, ...]) -> list[tuple[list[Any], int, int]]:
    """For each case: the library's arguments, the elements of x and the bytes of all tensors."""
    device = _device()
    device.release()
    calls = []
    for case in cases:
        arguments = make_arguments(spec, case)
        placed = place(spec, case, arguments, device)
        counted = ("out", "dout") if spec.geometry else ("x",)
        elements = max(arguments[name].size for name in counted if name in placed)
        size = sum(arguments[name].nbytes for name in placed)
        calls.append((call_values(spec, arguments, placed), elements, size))
    return calls


def profiles(spec: Spec, library: Path, cases: tuple[Case, ...]) -> list[Profile]:
    """It loads the stand-in driver, so it belongs in a child process."""
    run, _ = Subject(spec, library, CUDA, emulated=True).open()
    found = []
    for case, (values, elements, size) in zip(cases, _calls(spec, cases), strict=True):
        call = functools.partial(_device().prepare, spec, run, values)
        # A mixed batch has blocks of several kinds, and a small sample misjudges their shares.
        launches = profile(call, 480) if "one_long" in case.options else profile(call)
        found.append(Profile(str(case), launches, elements, size))
    return found


def costs(artifact: Artifact, entry: Entry, cases: Sequence[Case], child: Child) -> list[Cost]:
    target = artifact.target
    if target.backend != CUDA:
        raise InvalidValueError(f"--show cost is for GPU kernels; these are for {target.name}.")
    require_cpu(target)
    log = artifact.path(entry, "log").read_text()
    calls = child.call(profiles, entry.spec, artifact.path(entry), tuple(cases))
    return [cost_of(call, log, gpu_for(target.sm)) for call in calls]

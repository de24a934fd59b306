"""What `stock.py` asks of the compiler's process. Neither has the other's imports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.spec import Spec
from ..core.targets import Target

# A launch's kernel, its buffers, and its extents by thread axis.
Launch = tuple[str, list[str], dict[str, int]]


@dataclass(frozen=True)
class FixedCall:
    """A call with these tensors and numbers alone."""

    spec: Spec
    target: Target
    shapes: Mapping[str, Sequence[int]]
    numbers: Mapping[str, int]


def for_cpu(
    call: FixedCall, threads: int, trials: int, library: Path
) -> tuple[list[str], list[str]]:
    """Search, and write the best schedules. Returns their functions, and the tensors they take."""
    from . import stock_schedules

    definition = stock_schedules.fixed(call.spec, call.shapes, call.numbers)
    return stock_schedules.for_cpu(definition, call.target, threads, trials, library)


def for_gpu(call: FixedCall, rules: Sequence[str]) -> tuple[bytes, list[Launch], dict[str, int]]:
    """Returns the PTX, the launches, and the bytes of each buffer that is not an argument."""
    from . import stock_schedules

    definition = stock_schedules.fixed(call.spec, call.shapes, call.numbers)
    return stock_schedules.for_gpu(definition, call.target, rules)

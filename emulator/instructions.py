"""From executed PTX to the machine instructions (SASS) that NVIDIA's assembler makes of it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from .profile import Executed

# Machine instructions for each PTX instruction, on average; the first match counts, and the rest
# are one. A name ends in its number of operands. The figures come from the line tables of sm_90
# kernels: the assembler folds moves, parameters and predicate logic into their users, and spends
# several instructions on 64-bit integers and on the subnormal inputs of an approximation.
_EXPANSIONS = {
    # The profile's name for an addition to a `mul.wide`, which becomes part of that.
    r"add_to_product": 0.05,
    r"mad\.wide": 3,
    # Two registers as one operand, or the reverse.
    r"mov\.b64/3": 0.05,
    r"mov.*/2|ld\.param|cvta|neg\.f|abs\.f|cvt\.[us](16|32)\.[us]|.*\.pred|bra\.uni": 0.05,
    r"cvt\.rn\.b?f16\.f32": 0.2,
    r"(ex2|lg2)\.approx\.f32": 4,
    r"(div|rcp|r?sqrt)\.approx\.f32": 5,
    r"div\.approx": 2,
    r"(div|rcp|sqrt)\.(rn|full)": 14,
    r"(div|rem)\.[us]32": 18,
    r"(div|rem)\.[us]64": 70,
    r"(min|max)\.[us]64|mul\.hi\.[us]64": 4.5,
    r"(add|sub|selp|mad\.lo)\.[usb]64": 2.9,
    r"setp.*[usb]64|shr\.s64|(ld|st)\.global|bra": 1.6,
    r"(shl|shr|and)\.[ub]64": 0.4,
    r"(add|sub|and|or|xor|shl|shr|setp.*|mul\.lo)\.[usb]32": 0.8,
    r"wmma\.mma": 2,
    r"wmma": 4,
}
_SPECIAL = re.compile(r"(ex2|lg2|rcp|div|r?sqrt|tanh)\.|cvt\..*f64")


@functools.cache
def _expansion(name: str, operands: int) -> float:
    return next((n for form, n in _EXPANSIONS.items() if re.match(form, f"{name}/{operands}")), 1)


def issued(executed: Sequence[Executed]) -> float:
    return sum(e.times * _expansion(e.name, e.operands) for e in executed)


def special(executed: Sequence[Executed]) -> int:
    """Those for the special function unit, which is a quarter as wide as the others."""
    return sum(e.times for e in executed if _SPECIAL.match(e.name))


def hmma(executed: Sequence[Executed]) -> int:
    """Tensor-core instructions."""
    return sum(
        e.times * (1 if e.name.startswith("mma") else 2 * e.name.startswith("wmma.mma"))
        for e in executed
    )


def main_loop(executed: Sequence[Executed]) -> list[Executed]:
    """The outermost loops that use the tensor cores; or everything, if no loop does."""
    products = [e.rank for e in executed if hmma([e])]
    loops = [range(e.target, e.rank + 1) for e in executed if 0 <= e.target <= e.rank]
    loops = [loop for loop in loops if any(rank in loop for rank in products)]
    return [e for e in executed if any(e.rank in loop for loop in loops)] or list(executed)

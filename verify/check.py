"""Run a kernel on a case and judge all that it wrote. A bad kernel can crash the process."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..core.backends import CPU, Backend
from ..core.spec import SAME_BITS_OPS, Spec
from ..runtime.library import open_library, takes_later_arguments
from .accuracy import WRONG, Expected, Worst, judge
from .cases import Case
from .devices import Device, Gpu, device_of
from .inputs import make_arguments
from .placement import call_values, place
from .reference import expected

_LATER = {"lengths", "short", "tree", "windows"}


@dataclass(frozen=True)
class Subject:
    """A library to check. If `emulated`, its PTX runs on the host."""

    spec: Spec
    library: Path
    backend: Backend = CPU
    emulated: bool = False

    def takes(self, case: Case) -> bool:
        """The first release's libraries lack the options that came later."""
        if case.options & _LATER:
            return takes_later_arguments(self.library, self.spec, self.backend)
        return True

    def open(self, early: bool = False) -> tuple[Any, Device]:
        if self.emulated:
            from ..emulator.driver import activate

            activate()
        return _entry_point(self.library, early), device_of(self.backend)


_entry_point = functools.cache(open_library)


def outputs(
    subject: Subject, case: Case, arguments: Mapping[str, Any], names: list[str]
) -> tuple[dict[str, Any], Worst]:
    """The tensors `names` after a call, and the first change to any memory outside them."""
    # An early start asks more of a kernel, and a library that has one runs the same code without.
    run, device = subject.open(early=case.seed % 3 != 2)
    try:
        placed = place(subject.spec, case, arguments, device)
        values = call_values(subject.spec, arguments, placed)
        if "graph" in case.options and isinstance(device, Gpu):
            # A first call elsewhere loads the kernels and sizes the workspace.
            spare = place(subject.spec, case, arguments, device)
            needed = run(*call_values(subject.spec, arguments, spare))
            values = device.with_workspace(subject.spec, values, needed) if needed else values
            device.replay(device.capture([lambda: run(*values)]))
        else:
            device.prepare(subject.spec, run, values)
        images = {name: item.fetch() for name, item in placed.items()}
    finally:
        device.release()
    results = {name: placed[name].view(images[name]) for name in names}
    for name in names:
        placed[name].view(placed[name].image)[...] = results[name]
    for name, item in placed.items():
        if not np.array_equal(images[name], item.image):
            at = int(np.flatnonzero(images[name] != item.image)[0])
            stray = f"memory that is no output: byte of {name}"
            return results, Worst(WRONG, stray, (at,), images[name][at], item.image[at])
    return results, Worst()


def check(
    subject: Subject,
    case: Case,
    arguments: Mapping[str, Any] | None = None,
    against: Subject | None = None,
) -> Worst:
    """The worst element. With `against`, that kernel's results stand in for the reference's."""
    arguments = arguments or make_arguments(subject.spec, case)
    wanted = expected(subject.spec, arguments)
    if against:
        theirs, _ = outputs(against, case, arguments, list(wanted))
        wanted = {
            n: Expected(theirs[n].astype(np.float64), e.scale, e.factor) for n, e in wanted.items()
        }
    if "integers" in case.options:
        # Sums of small integers are exact. Adding 0 drops the sign of a zero, which is not.
        wanted = {name: Expected(e.want + 0.0) for name, e in wanted.items()}
    results, stray = outputs(subject, case, arguments, list(wanted))
    if "integers" in case.options:
        results = {name: result + result.dtype.type(0) for name, result in results.items()}
    found = [stray, *(judge(name, results[name], wanted[name]) for name in wanted)]
    return max(found, key=lambda worst: worst.error_to_bound)


def changed_bits(subject: Subject, standard: Subject, case: Case) -> Worst:
    """An output whose bits differ from those that `standard` gives, if there is one.

    Every kernel of a causal forward pass or step, on one device, must give the same.
    """
    if subject.spec.op not in SAME_BITS_OPS:
        return Worst()
    arguments = make_arguments(subject.spec, case)
    names = [result.name for result in subject.spec.formula.results]
    got, want = (outputs(each, case, arguments, names)[0] for each in (subject, standard))
    found = (judge(name, got[name], Expected(want[name].astype(np.float64))) for name in names)
    return max(found, key=lambda worst: worst.error_to_bound)

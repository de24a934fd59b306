"""What TVM's own schedulers need before they take a definition."""

from __future__ import annotations

import sys
import types
from collections.abc import Mapping, Sequence

from tvm import s_tir

from ..core.signatures import signature
from ..core.spec import Spec


def sizes_of(spec: Spec, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """What fixes a definition to one call: each named size, and 1 for each tensor that is given."""
    fixed = dict.fromkeys(shapes, 1)
    for argument in signature(spec):
        if argument.name in shapes:
            # A last axis that is left out has size 1.
            sizes = zip(argument.axes, (*shapes[argument.name], 1), strict=False)
            fixed |= {axis: size for axis, size in sizes if isinstance(axis, str)}
    return fixed


def skip_tensor_intrinsics() -> None:
    """A TuneContext would import them, which takes a minute and is of no use here."""
    stub = types.ModuleType("unused")
    s_tir.tensor_intrin = sys.modules.setdefault("tvm.s_tir.tensor_intrin", stub)

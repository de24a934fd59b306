"""A formula's kernels, on any DLPack tensors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..core.errors import InvalidTypeError
from ..core.formula import POSITIONS, parse
from .plans import operation
from .sources import Source

# A formula says these itself.
_IN_THE_FORMULA = ("activation", "residual")
# Arguments of the backward kernel that no caller names.
_GRADIENTS = ("dx", "dweight", "dbias", "dinitial_states")


class FusedGradients(NamedTuple):
    dx: Any
    dweight: Any
    dbias: Any
    dinitial_states: Any
    # By the operands' names. A `name[t]` has none.
    doperands: dict[str, Any]


def by_argument(
    formula: str, names: Mapping[str, str], given: Mapping[str, Any], options: Collection[str] = ()
) -> dict[str, Any]:
    """`given`, with each operand under the name that `names` has for it in the signature."""
    for key in given:
        if key not in names and key not in options:
            why = "The formula says it" if key in _IN_THE_FORMULA else "It is no operand or option"
            raise InvalidTypeError(
                f"{key} is given; expected the operands of {formula!r}: "
                f"{', '.join(names) or 'none'}. {why}."
            )
    for label in names:
        if given.get(label) is None:
            raise InvalidTypeError(f"{label} is missing; expected a tensor, for {formula!r}.")
    return {names.get(key, key): value for key, value in given.items()}


@functools.cache
def _keywords(op: str) -> set[str]:
    """What a formula's method for `op` takes by keyword, besides the operands."""
    plain = operation(op)
    names = {*(argument.name for argument in plain.tensors), *plain.options}
    return names - {*_IN_THE_FORMULA, *_GRADIENTS}


class FusedKernels:
    """What `Kernels.fuse` returns. Each method takes the keywords of its namesake there, but for
    `activation` and `residual`, and the operands."""

    def __init__(self, source: Source, formula: str) -> None:
        parsed = parse(formula)
        self.formula = parsed.text
        self._source = source
        self._names = {operand.label: operand.name for operand in parsed.operands}
        self._differentiable = [each.label for each in parsed.operands if each.axes != POSITIONS]

    def _run(self, op: str, keywords: dict[str, Any], *tensors: Any) -> Any:
        named = by_argument(self.formula, self._names, keywords, _keywords(op))
        return self._source.entry(op, self.formula)(*tensors, **named)

    def forward(self, x: Any, weight: Any, bias: Any = None, **keywords: Any) -> Any:
        return self._run("forward", keywords, x, weight, bias)

    def backward(
        self, x: Any, weight: Any, bias: Any, dout: Any, *, out: Any = None, **keywords: Any
    ) -> FusedGradients:
        dx, dweight, dbias, dinitial, *others = self._run(
            "backward", keywords, x, weight, bias, dout, out
        )
        doperands = dict(zip(self._differentiable, others, strict=True))
        return FusedGradients(dx, dweight, dbias, dinitial, doperands)

    def update(
        self, x: Any, conv_state: Any, weight: Any, bias: Any = None, **keywords: Any
    ) -> Any:
        return self._run("update", keywords, x, conv_state, weight, bias)

    def serving(
        self, x: Any, conv_states: Any, weight: Any, bias: Any = None, **keywords: Any
    ) -> Any:
        return self._run("serving", keywords, x, conv_states, weight, bias)

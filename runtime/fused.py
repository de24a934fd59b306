"""A formula's kernels, on any DLPack tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar, overload

from ..core.parser import parse
from .arrays import Array
from .operands import by_argument, keywords_of, spread
from .sources import Source

A = TypeVar("A")


class FusedGradients(NamedTuple):
    """What `FusedKernels.backward` returns. A gradient of something that was not given is None."""

    dx: Array
    dweight: Array
    dbias: Array
    dinitial_states: Array
    # By the operands' names.
    doperands: dict[str, Array]


class FusedKernels:
    """What `Kernels.fuse` returns.

    Each method takes the arguments of its namesake in `Kernels`, but for `activation` and
    `residual`, and the formula's operands by keyword. If the formula has several results, then the
    result, `out` and `dout` are tuples.

    Example:
        >>> gated = convsmith.load().fuse("c * conv(b * x)")
        >>> x, weight = numpy.ones((1, 8, 5), "float32"), numpy.ones((8, 3), "float32")
        >>> gated.forward(x, weight, b=x, c=x).shape
        (1, 8, 5)
    """

    def __init__(self, source: Source, formula: str) -> None:
        self._parsed = parse(formula)
        self._source = source
        self.formula = self._parsed.text

    def _run(self, op: str, x: Array, weight: Array, keywords: dict[str, Any], **more: Any) -> Any:
        arguments = {"x": x, "weight": weight, **more}
        named = by_argument(self._parsed, arguments, keywords, keywords_of(op))
        return self._source.entry(op, self.formula)(**named)

    @overload
    def forward(
        self,
        x: A,
        weight: Array,
        bias: Array = None,
        *,
        return_final_states: Literal[True],
        **keywords: object,
    ) -> tuple[A | tuple[A, ...], A]: ...

    @overload
    def forward(
        self, x: A, weight: Array, bias: Array = None, **keywords: object
    ) -> A | tuple[A, ...]: ...

    def forward(self, x: Array, weight: Array, bias: Array = None, **keywords: object) -> Any:
        """The formula on x (B, D, L), with weight (D, W) and bias (D,). See `Kernels.forward`."""
        return self._run("forward", x, weight, keywords, bias=bias)

    def backward(
        self,
        x: Array,
        weight: Array,
        bias: Array,
        dout: Array | Sequence[Array],
        *,
        out: Array = None,
        **keywords: object,
    ) -> FusedGradients:
        """The gradients of `forward`, given those of its results. See `Kernels.backward`.

        An operand `name[t]` gets one if it is floating-point, and has `requires_grad` or
        `position_gradients=True` is passed. That takes a kernel that was built for it.
        """
        labels = [operand.label for operand in self._parsed.operands]
        wanted = "position_gradients" not in labels and bool(keywords.pop("position_gradients", 0))
        for label in labels:
            operand = keywords.get(label)
            wanted |= getattr(operand, "ndim", 0) == 2 and getattr(operand, "requires_grad", False)
        douts = spread(self._parsed, "dout", dout)
        dx, dweight, dbias, dinitial, *others = self._run(
            "backward", x, weight, keywords, bias=bias, dx=out, position_gradients=wanted, **douts
        )
        found = zip(labels, others, strict=True)
        doperands = {label: gradient for label, gradient in found if gradient is not None}
        return FusedGradients(dx, dweight, dbias, dinitial, doperands)

    def update(
        self, x: A, conv_state: Array, weight: Array, bias: Array = None, **keywords: object
    ) -> A | tuple[A, ...]:
        """A step on x (B, D) or (B, D, L), from conv_state (slots, D, C). See `Kernels.update`."""
        results: A = self._run("update", x, weight, keywords, conv_state=conv_state, bias=bias)
        return results

    def serving(
        self, x: A, conv_states: Array, weight: Array, bias: Array = None, **keywords: object
    ) -> A | tuple[A, ...]:
        """An engine's batch, on the pool conv_states (slots, D, C). See `Kernels.serving`."""
        results: A = self._run("serving", x, weight, keywords, conv_states=conv_states, bias=bias)
        return results

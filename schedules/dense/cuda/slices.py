"""Backward-weight sums slices of the positions apart, and then adds the slices in a fixed order."""

from __future__ import annotations

from ....tracing.statements import when
from ....tracing.values import Int, Value, unravel
from ...cuda.partials import Partials
from ..layer import WeightGradient


class Slices:
    """The float32 sums of each slice, output channel and term.

    Terms count `pitch` channels for each tap. After them comes the bias gradient, which is the
    product with a row of ones.
    """

    def __init__(self, backward: WeightGradient, pitch: int) -> None:
        self.backward, self.program, self.pitch = backward, backward.program, pitch
        self.bias_term = pitch * backward.geometry.taps
        # Rows begin on a sector.
        self.terms = (self.bias_term // 8 + 1) * 8
        self.partials = Partials(self.program, lambda: backward.geometry.out_channels * self.terms)

    def term(self, number: Value) -> tuple[Value, Value, Value]:
        """Its channel and two taps."""
        c, kx, ky = unravel(number, self.pitch, self.backward.axes[1].kernel)
        return c, ky, kx

    def store(self, part: Value, output: Value, term: Int, value: Value) -> None:
        self.partials.store(part, output * self.terms + term, value)

    def _is_weight(self, term: Value) -> Value:
        return (term < self.bias_term) & (self.term(term)[0] < self.backward.inputs)

    def _is_bias(self, term: Value) -> Value:
        return term.eq(self.bias_term) & self.backward.dbias.given

    def add_up(self) -> None:
        def is_used(column: Value) -> Value:
            term, _ = unravel(column, self.terms)
            return self._is_weight(term) | self._is_bias(term)

        def store(column: Value, total: Value) -> None:
            term, output = unravel(column, self.terms)
            with when(self._is_weight(term)):
                self.backward.write_weight(total, output, *self.term(term))
            with when(self._is_bias(term)):
                self.backward.write_bias(total, output)

        self.partials.add_up(store, is_used)

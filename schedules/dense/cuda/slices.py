"""Backward-weight sums slices of the positions apart, and then adds the slices in a fixed order."""

from __future__ import annotations

from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Memory, loop, when
from ....tracing.values import Int, Value, ceil_div, minimum, unravel
from ...cuda.isa import WARP, barrier
from ..layer import Sum, WeightGradient

# Each warp of a block adds up every so many slices of the same elements.
_WARPS = 8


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
        self.size = backward.geometry.out_channels * self.terms

    def reserve(self, count: Value) -> None:
        self.program.share("slices", count)
        self.program.scratch("partials", "float32", count * self.size)

    def term(self, number: Value) -> tuple[Value, Value, Value]:
        """Its channel and two taps."""
        c, kx, ky = unravel(number, self.pitch, self.backward.axes[1].kernel)
        return c, ky, kx

    def store(self, part: Value, output: Value, term: Int, value: Value) -> None:
        offset = part * self.size + output * self.terms + term
        self.program.memory("partials", "float32").store(offset, value)

    def add_up(self) -> None:
        self.program.launch("totals", -(-self.size // WARP), _WARPS * WARP, self._kernel)

    def _kernel(self, block: Value, thread: Value) -> None:
        backward, (lane, warp) = self.backward, unravel(thread, WARP)
        number = (block * WARP + lane).let()
        term, output = unravel(minimum(number, self.size - 1), self.terms)
        c, ky, kx = self.term(term)
        is_weight = ((term < self.bias_term) & (c < backward.inputs) & (number < self.size)).let()
        is_bias = (term.eq(self.bias_term) & backward.dbias.given & (number < self.size)).let()
        own, partials = Sum(arithmetic().zero()), self.program.memory("partials", "float32")
        with when(is_weight | is_bias):
            for i in loop(ceil_div(self.program.field("slices") - warp, _WARPS)):
                own.add(partials.load((i * _WARPS + warp) * self.size + number))
        everyone = Memory.allocate("float64", _WARPS * WARP, "sums", "shared")
        everyone.store(thread, own.total.get())
        barrier()
        with when(warp.eq(0)):
            total = Sum(arithmetic().zero())
            for other in range(_WARPS):
                total.add(everyone.load(other * WARP + lane))
            with when(is_weight):
                backward.write_weight(total.get(), output, c, ky, kx)
            with when(is_bias):
                backward.write_bias(total.get(), output)

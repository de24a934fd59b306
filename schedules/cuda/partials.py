"""Adding up the partial sums that blocks leave, in a fixed order and in float64.

That takes no atomics, so every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable

from ...tracing.program import Program
from ...tracing.statements import Memory, Variable, loop, when
from ...tracing.values import Condition, Int, Value, ceil_div, constant, select, unravel
from .ptx import WARP, barrier

# So many warps share the partial sums of the same 32 totals.
_WARPS = 8


class Partials:
    """The scratch `partials`: a float32 matrix with a row for each part and `size()` columns."""

    def __init__(self, program: Program, size: Callable[[], Int]) -> None:
        self.program = program
        self.size = size

    def reserve(self, parts: Value) -> None:
        """On the host."""
        self.program.share("parts", parts)
        self.program.scratch("partials", "float32", parts * self.size())

    def store(self, part: Value, column: Int, value: Value) -> None:
        self.program.memory("partials", "float32").store(part * self.size() + column, value)

    def add_up(
        self,
        take: Callable[[Value, Value], None],
        is_used: Callable[[Value], Condition] = lambda column: True,
    ) -> None:
        """On the host: launch `take(column, total)` for each column that is used. A block takes 32
        columns, one to a lane. Warp w adds the parts w, w + _WARPS and so on, and the first warp
        adds up the warps' totals."""

        def kernel(block: Value, thread: Value) -> None:
            partials, size = self.program.memory("partials", "float32"), constant(self.size()).let()
            lane, warp = unravel(thread, WARP)
            column = (block * WARP + lane).let()
            is_wanted = ((column < size) & is_used(column)).let()
            total = Variable(constant(0.0, "float64"))
            own_parts = ceil_div(self.program.field("parts") - warp, _WARPS)
            for i in loop(select(is_wanted, own_parts, 0)):
                total.add(partials.load((i * _WARPS + warp) * size + column).cast("float64"))
            by_warp = Memory.allocate("float64", WARP * _WARPS, "sums", "shared")
            by_warp.store(thread, total.get())
            barrier()
            with when(warp.eq(0) & is_wanted):
                first, *others = (by_warp.load(lane + i * WARP) for i in range(_WARPS))
                take(column, sum(others, first).cast("float32"))

        self.program.launch("totals", ceil_div(self.size(), WARP), WARP * _WARPS, kernel)

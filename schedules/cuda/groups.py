"""Which channels a thread takes, and sums over groups of them.

A warp adds up a group by shuffles. Where a formula sums over whole rows, a block has just the
threads for one row, and its warps first exchange their sums through shared memory.
"""

from __future__ import annotations

import math

from ...core.spec import Spec
from ...tracing.arithmetic import arithmetic
from ...tracing.statements import Memory, Variable, choose, loop
from ...tracing.values import Condition, Int, Value, constant, maximum, minimum, select
from ..convolution import Convolution, summed_groups
from .isa import vector_sizes
from .ptx import WARP, barrier, from_lane, from_partner, word

# A block's threads share out other work too, such as the tokens of a draft.
_FEWEST_THREADS = 2 * WARP


def sums_whole_rows(spec: Spec) -> bool:
    return any(group.size is None for group in summed_groups(spec))


def most_row_threads(spec: Spec) -> int:
    """In a block that takes whole rows. The more there are, the fewer registers each may have."""
    if spec.history <= 1:
        return 640
    return 512 if spec.op != "backward" and spec.history <= 3 else 256


def obstacle_to_sums(spec: Spec) -> str | None:
    if spec.position_gradients:
        return "a GPU's templates do not give the gradient of an operand name[t]"
    group = math.lcm(*(group.size or 1 for group in summed_groups(spec)))
    warp_channels = WARP * vector_sizes(spec)[0]
    if group > warp_channels:
        return "one warp cannot hold a group of its channels"
    if sums_whole_rows(spec) and warp_channels % group:
        return "it sums over whole rows, and its other groups do not fill a warp"
    return None


class ChannelLayout:
    """Neighbouring threads take `size` channels each. Where a warp sums over groups, it takes only
    whole ones, and its last threads may have no channels."""

    def __init__(self, convolution: Convolution, size: int) -> None:
        self.convolution = convolution
        self.size = size
        spec = convolution.spec
        self._fixed_group = math.lcm(*(group.size or 1 for group in summed_groups(spec)))
        self._sums_heads = spec.op == "backward" and convolution.token_taps is not None
        self.whole_rows = sums_whole_rows(spec)
        self.has_sums = bool(summed_groups(spec)) or self._sums_heads

    @property
    def fits(self) -> Condition:
        """On the host: whether a call's channels can be laid out so."""
        return self._heads_fit & self._row_fits

    @property
    def _heads_fit(self) -> Condition:
        """Whether no thread's channels straddle two heads, and any sum over a head lies within a
        warp."""
        if not self.convolution.token_taps:
            return True
        head = self.convolution.head_size
        fits = (head % self.size).eq(0)
        if self._sums_heads:
            nests = (head % self._fixed_group).eq(0) | (constant(self._fixed_group) % head).eq(0)
            fits &= nests & (head <= WARP * self.size) & (self.convolution.program.field("D") > 0)
        return fits

    @property
    def _row_fits(self) -> Condition:
        """Whether a row is within one warp, or else fills some, so that all reach each barrier."""
        if not self.whole_rows:
            return True
        channels, per_warp = self.convolution.program.field("D"), WARP * self.size
        fills_warps = (channels % per_warp).eq(0) & constant(self.channels_of(WARP)).eq(per_warp)
        fills_warps &= channels <= most_row_threads(self.convolution.spec) * self.size
        return fills_warps | ((channels % self.size).eq(0) & (channels <= self.channels_of(WARP)))

    def running(self, threads: int) -> Int:
        """How many threads a block is launched with, if it is compiled for `threads`."""
        if not self.whole_rows:
            return threads
        return maximum(self.convolution.program.field("D") // self.size, _FEWEST_THREADS)

    def channels_of(self, threads: int) -> Int:
        """How many channels so many neighbouring threads take."""
        if not self.has_sums:
            return threads * self.size
        group: Int = self._fixed_group
        if self._sums_heads:
            group = maximum(self.convolution.head_size, group)
            return constant(WARP * self.size) // group * group * (threads // WARP)
        return WARP * self.size // self._fixed_group * self._fixed_group * (threads // WARP)

    def first_channel(self, block: Value, thread: Value, threads: int) -> Value:
        """Of the `thread` among `threads` that take the range of channels number `block`. It is D
        or more for a thread that has none."""
        per_warp = self.channels_of(WARP)
        if isinstance(per_warp, int) and per_warp == WARP * self.size:
            return ((block * threads + thread) * self.size).let("d")
        own = (thread & (WARP - 1)) * self.size
        first = block * self.channels_of(threads) + (thread >> 5) * per_warp + own
        return select(own < per_warp, first, self.convolution.program.field("D")).let("d")


class Warp:
    """The threads of a warp that have channels, for one of them. They are its first `active`."""

    def __init__(self, layout: ChannelLayout, thread: Value, first_channel: Value) -> None:
        self.layout = layout
        self.thread = thread
        self.lane = (thread & (WARP - 1)).cast("uint32").let()
        warp_first = first_channel - self.lane.cast("int64") * layout.size
        channels = layout.convolution.program.field("D") - warp_first
        self.active = (
            minimum(channels, layout.channels_of(WARP)).cast("uint32") // layout.size
        ).let()
        # A bit for each of them.
        self.lanes = (word(2**WARP - 1) >> (WARP - self.active)).let()


class WarpSums(Warp):
    """All of a block's threads that have channels must ask for each sum over a row, and all of a
    warp's for any other."""

    def __init__(self, layout: ChannelLayout, thread: Value, first_channel: Value) -> None:
        super().__init__(layout, thread, first_channel)
        self._exchange = None
        if layout.whole_rows:
            threads = most_row_threads(layout.convolution.spec)
            self._exchange = Memory.allocate("float32", threads, "row_sums", "shared")

    def is_first_in(self, size: Int) -> Value:
        """Whether this thread has the first channels of its group of `size`."""
        return (self.lane % self._threads(size)).eq(0)

    def _threads(self, size: Int) -> Value:
        return (constant(size) // self.layout.size).cast("uint32")

    def __call__(self, value: Value, size: Int) -> Value:
        """The sum over this thread's group, of a value with an item for each channel. `size` is the
        group's channels. Every thread of the group gets the sum."""
        total = arithmetic().zero()
        for item in value.spread(1, self.layout.size):
            total += item
        exchange, per_warp = self._exchange, WARP * self.layout.size
        if exchange is None or isinstance(size, int):
            return self._within_warp(total, size)
        return choose(
            size > per_warp,
            lambda: self._within_warp(
                self._across_warps(exchange, total, size // per_warp), per_warp
            ),
            lambda: self._within_warp(total, size),
        )

    def _across_warps(self, exchange: Memory, total: Value, warps: Value) -> Value:
        """The sum of the totals that this thread's lane has in each warp."""
        exchange.store(self.thread, total)
        barrier()
        found = Variable(arithmetic().zero())
        for warp in loop(warps):
            found.add(exchange.load(warp * WARP + self.lane.cast("int64")))
        # The next sum overwrites these.
        barrier()
        return found.get()

    def _within_warp(self, total: Value, size: Int) -> Value:
        # 16, 8, 4, 2 and 1 lanes.
        distances = [WARP >> bit for bit in range(1, 6)]
        # A fixed power of two of threads adds by a butterfly, which leaves the sum in all of them.
        if isinstance(size, int) and (size // self.layout.size).bit_count() == 1:
            for distance in distances:
                if distance < size // self.layout.size:
                    total += from_partner(total, distance, self.lanes)
            return total
        # Any other number folds towards the group's first thread, which then hands the sum out.
        threads = self._threads(size).let()
        lane_in_group = (self.lane % threads).let()
        for distance in distances:
            if not isinstance(size, int) or distance < size // self.layout.size:
                has_partner = (lane_in_group < distance) & (lane_in_group + distance < threads)
                other = from_lane(
                    total, select(has_partner, self.lane + distance, self.lane), self.lanes
                )
                total += select(has_partner, other, 0.0)
        return from_lane(total, self.lane - lane_in_group, self.lanes)

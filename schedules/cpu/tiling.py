"""How the causal templates cut a call into tiles on a CPU, and the knobs that choose the sizes.

A *channel tile* is the channels that a thread takes through all its tokens before the next ones.
A *register tile* is `rows` vectors of it that are computed together:

    channel-last    a vector has one token of `lanes` channels, and the rows are successive tokens
    channel-first   a vector has `lanes` tokens of one channel, and the rows follow one another

A *group* is adjacent channels that the formula sums over, and a *part* is a range of channels with
an output of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...core.spec import DTYPES, LAST, STEP_OPS, Spec
from ...core.targets import Target
from ...tracing.statements import loop
from ...tracing.tensors import Channels, Tensor
from ...tracing.values import Condition, Int, Value, all_of, ceil_div, constant, maximum, minimum
from ..convolution import Convolution, TapLoop, summed_groups, widest_vector
from ..space import Space, choices
from .isa import CACHE_LINE, native_lanes, summing_lanes
from .vectors import ChannelVector

# The longest window, in vectors, that stays in registers.
_MAX_WINDOW = 12
# The most stack that one channel tile's weights and windows may take.
_TILE_BYTES = 384 << 10
# A larger group of channels has its weights and windows on the heap.
_MAX_GROUP_ON_STACK = 1024
# With more parts, a loop for each would take too long to compile.
_MAX_SEPARATE_PARTS = 4
# A chunk's tokens are a multiple of this, which keeps its vectors aligned.
TOKEN_MULTIPLE = 32
# As a prefetch distance: the same channels in the next register tile's rows.
NEXT_ROWS = -1


def is_channel_last(spec: Spec) -> bool:
    """A step has few tokens, so its vectors lie along the channels in either layout."""
    return spec.layout == LAST or spec.op in STEP_OPS


def window_fits_in_registers(spec: Spec, target: Target) -> bool:
    tokens_per_register = 1 if is_channel_last(spec) else native_lanes(spec, target) // 4
    return spec.width <= _MAX_WINDOW and spec.history <= max(_MAX_WINDOW, 8 * tokens_per_register)


def obstacle(spec: Spec, target: Target) -> str | None:
    if is_channel_last(spec) and widest_vector(spec, 2) == 1:
        return "a part or a group has an odd number of channels"
    return None


def _lane_choices(spec: Spec, target: Target) -> tuple[int, ...]:
    """One register or two for a vector, the default first. Two are one load of 16-bit data."""
    native = native_lanes(spec, target)
    if not window_fits_in_registers(spec, target):
        wanted = [native]
    elif DTYPES[spec.dtype].itemsize == 2 and spec.op != "backward" and not spec.formula.taps:
        wanted = [2 * native, native]
    else:
        wanted = [native, 2 * native]
    if not is_channel_last(spec):
        return choices(*wanted)
    if summed_groups(spec) and spec.op != "backward":
        # The lanes are a sum's partial sums, so another number of them would give other bits.
        return (summing_lanes(spec, target),)
    return choices(*(widest_vector(spec, lanes) for lanes in wanted))


def space(spec: Spec, target: Target) -> Space:
    """Each knob's choices, the default first. `Settings` says what the knobs mean."""
    channel_last = is_channel_last(spec)
    found: Space = {"lanes": _lane_choices(spec, target)}
    if not window_fits_in_registers(spec, target):
        found["rows"] = (8, 4, 12, 16) if target.vector_bytes != 32 else (8, 4, 6)
        found |= {"taps": (4, 2, 8), "grain": (1 << 12,)}
        if channel_last:
            found |= {"strip": (32, 16, 64), "prefetch": (NEXT_ROWS, 0)}
        return found
    found |= {
        "rows": (4, 2, 3, 6, 8) if channel_last else (2, 1, 4, 8),
        "prefetch": (1024, 0, 256, 512, 2048, 4096),
        "prefetch_level": (1, 2),
        "prefetch_output": (0, 1),
        "stream": (0, 1),
        "grain": (1 << 14, 1 << 12, 1 << 16),
    }
    if spec.dtype == "bfloat16" and "avx512f" in target.requires:
        found["convert"] = (0, 1)
    if channel_last:
        found["strip"] = (2048, 256, 512, 1024, 4096, 8192)
        found["prefetch"] = (NEXT_ROWS, 0, 256, 512, 1024)
    return found


@dataclass(frozen=True)
class Settings:
    """A point of the space. Records keep the knobs under these names."""

    lanes: int
    rows: int
    # The most channels in a channel-last tile.
    strip: int = 0
    # How many taps a loop over them unrolls. With 0 there is no loop: the window is in registers.
    taps: int = 0
    # The fewest elements that are worth a thread.
    grain: int = 1
    # How many bytes ahead inputs are prefetched, or `NEXT_ROWS`; and into which level of the cache.
    prefetch: int = 0
    prefetch_level: int = 1
    prefetch_output: int = 0
    # How many vectors ahead a decode step prefetches its state.
    prefetch_state: int = 0
    # Whether outputs are stored past the cache.
    stream: int = 0
    # Whether AVX512_BF16 rounds the outputs, where the CPU has it.
    convert: int = 0
    # The longest channel-first rows that count as short.
    short: int = 0

    @property
    def window_is_in_memory(self) -> bool:
        return self.taps > 0


@dataclass(frozen=True)
class ChannelTile:
    """`count` channels from `first` on. A vector has `lanes` of them, which channel-first is 1."""

    first: Value
    count: Int
    lanes: int

    @property
    def vectors(self) -> Int:
        return self.count if self.lanes == 1 else ceil_div(self.count, self.lanes)

    @property
    def full_vectors(self) -> Int:
        return self.count // self.lanes

    def channels(self, vector: Int) -> Channels:
        if self.lanes == 1:
            return Channels(self.first + vector)
        skipped = vector * self.lanes
        count = minimum(self.count - skipped, self.lanes).let()
        return ChannelVector((self.first + skipped).let("d"), self.lanes, count)

    def numbers(self, start: Int = 0, stop: Int | None = None) -> Iterator[Int]:
        """A loop over its vectors."""
        is_single = isinstance(self.count, int) and self.count == 1
        yield from [0] if is_single else loop(start, self.vectors if stop is None else stop)


class Tiling:
    """`scratch_vectors` is how much scratch memory each vector of a channel tile needs.

    The run-time sizes here are traced anew wherever they are asked for, on the host or in a worker.
    """

    def __init__(
        self, convolution: Convolution, settings: Settings, channel_last: bool, scratch_vectors: int
    ) -> None:
        self.convolution = convolution
        self.program = convolution.program
        self.spec = spec = convolution.spec
        self.settings = settings
        self.channel_last = channel_last
        self.lanes = settings.lanes
        self.rows = settings.rows
        self.tokens_per_vector = 1 if channel_last else self.lanes
        self.channels_per_vector = self.lanes if channel_last else 1
        # The vectors that hold a history.
        self.window = -(-spec.history // self.tokens_per_vector)
        self.taps = TapLoop(spec, min(settings.taps or spec.width, spec.width))
        vector_bytes = self.lanes * DTYPES[spec.compute_dtype].itemsize
        vectors_that_fit = _TILE_BYTES // (scratch_vectors * vector_bytes)
        self._wanted_vectors = max(1, min(settings.strip // self.lanes, vectors_that_fit))
        groups = summed_groups(spec)
        self._group_sizes = [group.size for group in groups if group.size]
        # A group with no size is all channels. The gradient of an operand with one value for each
        # token (`position_gradients`) is a sum over all of them too.
        self.sums_whole_rows = len(self._group_sizes) < len(groups) or spec.position_gradients
        self.channels_share_sums_or_taps = bool(
            groups or spec.formula.taps or spec.position_gradients
        )

    @property
    def has_one_group_size(self) -> bool:
        """Whether the largest group is known to be the smallest too."""
        has_taps = self.convolution.token_taps is not None
        return len(set(self._group_sizes)) + self.sums_whole_rows + has_taps == 1

    @property
    def largest_group(self) -> Int:
        """So many adjacent channels go through each token together. Every group divides it."""
        has_taps = self.convolution.token_taps is not None
        if self.sums_whole_rows or (has_taps and self._group_sizes):
            return maximum(self.program.field("D"), 1)
        return self.convolution.head_size if has_taps else math.lcm(*self._group_sizes)

    @property
    def smallest_group(self) -> Int:
        """So many adjacent channels are alike in every group that they belong to."""
        fixed = math.gcd(*self._group_sizes)
        if self.convolution.token_taps:
            head = self.convolution.head_size
            return minimum(head, fixed) if fixed else head
        return fixed or self.largest_group

    @property
    def separate_parts(self) -> list[range]:
        """The ranges between the edges of parts, if each is worth a loop and cuts no group."""
        formula = self.spec.formula
        edges = sorted({0, formula.channels or 0, *formula.part_edges})
        group = self.largest_group if self.channels_share_sums_or_taps else 1
        cuts_group = not isinstance(group, int) or any(edge % group for edge in edges)
        is_one_channel = not (self.channel_last or self.channels_share_sums_or_taps)
        if cuts_group or is_one_channel or not 1 < len(edges) - 1 <= _MAX_SEPARATE_PARTS:
            return []
        return [range(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def heads_fit(self) -> Condition:
        """Whether the heads of this call are whole vectors, and nest with the other groups."""
        # With no channels, no loop would write the sums over them.
        has_channels = self.program.field("D") > 0
        if not self.convolution.token_taps:
            return has_channels if self.spec.position_gradients else True
        head, fixed = self.convolution.head_size, math.gcd(*self._group_sizes)
        nests = (head % fixed).eq(0) | (constant(fixed) % head).eq(0) if fixed else True
        return has_channels & (head % self.channels_per_vector).eq(0) & nests

    def vectors_in(self, channels: Int) -> Int:
        size = self.channels_per_vector
        return -(-channels // size) if isinstance(channels, int) else ceil_div(channels, size)

    @property
    def _group_vectors(self) -> Int:
        largest = self.largest_group
        is_large = isinstance(largest, int) and largest > _MAX_GROUP_ON_STACK
        return self.vectors_in(constant(largest) if is_large else largest)

    @property
    def most_vectors(self) -> Int:
        """In a channel tile. It is a run-time value where the tile is too large for the stack."""
        group = self._group_vectors
        if isinstance(group, int):
            return max(self._wanted_vectors // group, 1) * group
        return maximum(constant(self._wanted_vectors) // group, 1) * group

    @property
    def thread_channels(self) -> Int:
        """Threads take channels in multiples of this, so that they share no group and, where they
        can help it, no cache line."""
        line = max(self.lanes, CACHE_LINE // 2) if self.channel_last else 1
        group = self.largest_group
        return math.lcm(group, line) if isinstance(group, int) else group

    def channel_tiles(self, begin: Value, end: Value) -> Iterator[ChannelTile]:
        """A loop over even tiles of these channels."""
        if not (self.channel_last or self.channels_share_sums_or_taps):
            yield from (ChannelTile(d, 1, 1) for d in loop(begin, end, name="d"))
            return
        step = self._group_vectors * self.channels_per_vector
        steps = ceil_div(end - begin, step).let()
        count = ceil_div(steps, constant(self.most_vectors) // self._group_vectors).let()
        for i in loop(count):
            first = minimum(begin + steps * i // count * step, end).let()
            last = minimum(begin + steps * (i + 1) // count * step, end).let()
            yield ChannelTile(first, (last - first).let(), self.channels_per_vector)

    def is_dense(self, tensors: Sequence[Tensor]) -> Value:
        """Whether a vector's elements are adjacent in each of them."""
        if self.channel_last:
            return all_of(t.dense_along(t.channel_axis) for t in tensors if t.has_channels)
        return all_of(tensor.dense_along(tensor.axes.index("L")) for tensor in tensors)

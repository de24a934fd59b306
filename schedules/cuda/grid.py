"""How the tile templates divide channels and tokens among a GPU's threads.

A thread's *tile* is `rows` tokens of its channels. A block has `token_threads` threads along the
tokens, and the rest along the channels, and takes `repeat` tiles with each: one *chunk* of a row.
Neighbouring threads are neighbours in memory. The grid has one axis, of at most 2**31 - 1 blocks.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...core.spec import DTYPES, LAST, STEP_OPS, Spec
from ...core.targets import Target
from ...tracing.program import Program
from ...tracing.statements import first_of
from ...tracing.tensors import Tensor
from ...tracing.values import (
    Condition,
    Int,
    Value,
    all_of,
    ceil_div,
    clamp,
    constant,
    select,
    unravel,
)
from ..convolution import Convolution, summed_groups
from ..space import Knobs, Space, choices
from .access import aligned, has_short_steps
from .groups import ChannelLayout, most_row_threads, obstacle_to_sums, sums_whole_rows
from .isa import ACCESS_BYTES, MAX_ACCESS_ELEMENTS, channel_registers, gpu, vector_sizes

# Channel-first, most of a block would have no tokens in a shorter row.
_SHORTEST_ROW = 48
# With fewer, any launch is over at once, and the generic schedule takes several.
_MANY_ROWS = 1 << 14
_SHORT_HISTORY, _LONG_HISTORY = 7, 31
# Threads take fewer tiles each until there are about this many threads, which fill any GPU.
_ENOUGH_THREADS = 1 << 17
_REGISTERS_PER_SM = 1 << 16
# A thread can have no more than this, so it is no bound at all.
_ALL_REGISTERS = 256
# The bounds on a thread's registers that are worth setting.
_REGISTER_BOUNDS = (128, 168)
# The longest history for which a thread's registers are estimated.
_MAX_ESTIMATED_HISTORY = 3
_OPTIONS = ("seq_idx", "cu_seqlens", "lengths", "initial_states", "dfinal_states", "residual")


def sums_in_warps(spec: Spec) -> bool:
    return bool(summed_groups(spec)) or (spec.op == "backward" and bool(spec.formula.taps))


def _most_history(spec: Spec) -> int:
    if (
        spec.op in STEP_OPS
        or sums_in_warps(spec)
        or (spec.op == "backward" and spec.layout == LAST)
    ):
        return _LONG_HISTORY
    has_arithmetic = any(term.args for term in spec.formula.terms)
    return 64 if has_arithmetic else 128


def obstacle(spec: Spec, target: Target) -> str | None:
    if spec.history > (most := _most_history(spec)):
        return f"a history above {most} takes too many registers, or too long to compile"
    if sums_in_warps(spec) and spec.layout != LAST and spec.op in ("forward", "backward"):
        return "a GPU's templates sum over channels only if they are channel-last"
    return obstacle_to_sums(spec)


def tile_space(spec: Spec, channel_last: bool) -> Space:
    """Each knob's choices, the default first. `lanes` is a thread's channels, `rows` a tile's
    tokens, `threads` a block's, `team` those of them along the tokens, `repeat` the tiles that a
    thread aims to take, and `prefetch` how many tiles ahead it prefetches."""
    is_long = spec.history > _SHORT_HISTORY
    if channel_last:
        team = (4, 2, 8) if spec.op == "backward" else (4, 1, 2)
        space: dict[str, tuple[int, ...]] = {
            "lanes": vector_sizes(spec),
            "rows": (32, 16) if is_long else (8, 4, 12, 16),
            # A warp that sums must lie along the channels.
            "threads": (128, 256) if sums_in_warps(spec) else (128, 64, 256),
            "team": (4, 1, 2) if sums_in_warps(spec) else team,
            "repeat": (1, 2) if is_long else (4, 1, 2, 8),
            "prefetch": (1, 0, 2),
        }
        if sums_whole_rows(spec):
            space |= {"threads": (most_row_threads(spec),), "team": (1,)}
            if spec.history <= 4:
                space["rows"] = (4, 8)
        return space
    per_access = ACCESS_BYTES // DTYPES[spec.dtype].itemsize
    return {
        # A tile computes its halo's input again, so a long halo wants a long tile.
        "rows": choices(
            32 if spec.history > _LONG_HISTORY and spec.op == "forward" else 16, 16, 8, 32
        )
        if is_long
        else (per_access, 2 * per_access),
        # Backward keeps each thread's sums in shared memory.
        "threads": (64,) if spec.op == "backward" and spec.width > 64 else (128, 64, 256),
        "team": (8, 32, 16, 64) if is_long else (32, 8, 16, 64),
        "repeat": (4, 2, 1) if is_long else (8, 4, 2, 1),
        "prefetch": (2, 0, 1, 4),
    }


def layout_space(spec: Spec, target: Target) -> Space:
    return tile_space(spec, spec.layout == LAST)


class Alignment(enum.Enum):
    """What a kernel may assume of the tensors that are shaped like x."""

    # A tile starts on the boundary of a wide access, in all of them.
    WIDE = "wide"
    # It does so in the outputs. Inputs are loaded around it, and shifted in registers.
    SHIFTED = "shifted"
    # Nothing: each element is accessed by itself.
    ANY = "any"


def _row_offsets(tensor: Tensor) -> list[Value]:
    """In bytes: where a channel-first tensor's row for channel 0 begins, and its two strides."""
    strides = [tensor.stride(axis) * tensor.itemsize for axis in (0, 1)]
    return [tensor.address - strides[1] * (tensor.part.start if tensor.part else 0), *strides]


def _is_multiple_of_access(offsets: Sequence[Value]) -> Value:
    return (functools.reduce(operator.or_, offsets) & (ACCESS_BYTES - 1)).eq(0)


def alignments(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], channel_last: bool, size: int
) -> dict[Alignment, Value]:
    """On the host: whether a call has WIDE and SHIFTED, with `size` channels to a thread. Both need
    a stride of 1 along the inner axis, and no negative stride. An optional tensor that is not
    `given` passes."""
    inputs = [tensor for tensor in inputs if tensor.is_like_x]
    inner, outer = (1, 2) if channel_last else (2, 1)

    def is_dense(tensor: Tensor) -> Value:
        outer_stride_is_positive = (
            (tensor.stride(outer) > 0) | tensor.size(outer).eq(1) | ~tensor.given
        )
        is_forward = (tensor.stride(0) >= 0) & outer_stride_is_positive
        return tensor.dense_along(inner) & is_forward & has_short_steps(tensor, 2)

    def is_on_boundary(tensor: Tensor) -> Value:
        if channel_last:
            whole_vectors = (tensor.program.field("D") % size).eq(0)
            return aligned(tensor, 1, size) & whole_vectors
        # Channel-first tiles follow the first output's boundaries.
        pairs = zip(_row_offsets(tensor), _row_offsets(outputs[0]), strict=True)
        return ~tensor.given | _is_multiple_of_access([own - first for own, first in pairs])

    shifted = all_of([*map(is_dense, (*inputs, *outputs)), *map(is_on_boundary, outputs)]).let()
    wide = (shifted & all_of(map(is_on_boundary, inputs))).let()
    return {Alignment.WIDE: wide, Alignment.SHIFTED: shifted}


@dataclass(frozen=True)
class Grid:
    convolution: Convolution
    knobs: Knobs
    channel_last: bool
    alignment: Alignment
    # Channel-first tiles follow its boundaries.
    output: Tensor
    # Whether the call has none of `_OPTIONS`, whose code would take a third more registers.
    is_plain: bool = False

    @property
    def program(self) -> Program:
        return self.convolution.program

    @property
    def vector_size(self) -> int:
        """The channels of one thread."""
        return 1 if self.alignment is Alignment.ANY else self.knobs.get("lanes", 1)

    @property
    def layout(self) -> ChannelLayout:
        return ChannelLayout(self.convolution, self.vector_size)

    @property
    def accesses_tokens(self) -> bool:
        """Whether one access has several tokens."""
        return not self.channel_last and self.alignment is not Alignment.ANY

    @property
    def rows(self) -> int:
        return self.knobs["rows"]

    @property
    def threads(self) -> int:
        return self.knobs["threads"]

    @property
    def running_threads(self) -> Int:
        """Fewer than `threads`, where a block takes whole rows that are short."""
        return self.layout.running(self.threads)

    @property
    def token_threads(self) -> int:
        return self.knobs["team"]

    @property
    def channel_threads(self) -> int:
        return self.threads // self.token_threads

    @property
    def tiles_adjoin(self) -> bool:
        """Whether a thread's tiles follow one another. If not, the threads along the tokens take
        turns, as they must channel-first, and as suits requests that may be short."""
        return self.channel_last and self.program.spec.op == "backward"

    @property
    def chunk_tokens(self) -> Value:
        return self.program.field("repeat") * (self.token_threads * self.rows)

    @property
    def most_chunk_tokens(self) -> int:
        """`share_chunk_sizes` may give a thread nearly twice the tiles that it aims to take."""
        return 2 * self.knobs["repeat"] * self.token_threads * self.rows

    @property
    def name(self) -> str:
        return ("plain" if self.is_plain else self.alignment.value) + self.program.variant

    @property
    def resident_blocks(self) -> int:
        """How many should share a multiprocessor. That bounds a thread's registers to just above
        what it needs. Left alone, ptxas takes a third more."""
        spec = self.program.spec
        if not self.channel_last or spec.fuse or spec.history > _MAX_ESTIMATED_HISTORY:
            return max(_REGISTERS_PER_SM // (_ALL_REGISTERS * self.threads), 1)
        is_backward = spec.op == "backward"
        # Backward loads x with a halo on both sides, and dout with a halo on one.
        loaded_tokens = (
            2 * self.rows + 3 * spec.history if is_backward else self.rows + spec.history
        )
        # Estimates, in 4-byte registers. Options and unaligned accesses take more indices.
        for_loads = loaded_tokens * -(-self.vector_size * self.output.itemsize // 4)
        for_filter = self.vector_size * (spec.width + spec.history + 2) * (2 if is_backward else 1)
        for_indices = 12 if self.is_plain else 34 if self.alignment is Alignment.WIDE else 72
        if is_backward and not self.is_plain:
            for_indices *= 2
        needed = for_loads + for_filter + for_indices
        if gpu().sm >= 100:
            # The assembler takes about so many more for these GPUs.
            needed += 16
        registers = next((bound for bound in _REGISTER_BOUNDS if needed <= bound), _ALL_REGISTERS)
        return max(_REGISTERS_PER_SM // (registers * self.threads), 1)

    def share_chunk_sizes(self) -> Value:
        """On the host: cut each row into chunks, one for each block, and say how many."""
        program = self.program
        length = program.field("L")
        if self.accesses_tokens:
            # A row that starts off a boundary has a first tile that begins before it.
            length += select(
                _is_multiple_of_access(_row_offsets(self.output)), 0, MAX_ACCESS_ELEMENTS
            )
        channel_ranges = ceil_div(
            program.field("D"), self.layout.channels_of(self.channel_threads)
        ).let()
        # How many tiles each thread would take if one block had the whole row.
        tiles_along_row = ceil_div(length, self.token_threads * self.rows).let()
        # The most tiles to a thread that still leave the grid enough threads. Where tiles adjoin,
        # a thread holds so much that half as many fit.
        enough_threads = _ENOUGH_THREADS // (2 if self.tiles_adjoin else 1)
        affordable_repeat = (
            program.field("B")
            * channel_ranges
            * tiles_along_row
            // (constant(enough_threads) // self.running_threads)
        )
        wanted_repeat = clamp(affordable_repeat, 1, self.knobs["repeat"])
        # Round up only if the last chunk would be three quarters full. Otherwise the other chunks
        # share its tiles. An empty row has no chunks, and any other has at least one.
        chunks = clamp(
            (tiles_along_row + wanted_repeat // 4) // wanted_repeat,
            tiles_along_row.ne(0).cast("int64"),
            tiles_along_row,
        ).let()
        program.share("channel_ranges", channel_ranges)
        program.share("chunks_per_row", chunks)
        program.share("repeat", ceil_div(tiles_along_row, clamp(chunks, 1, tiles_along_row + 1)))
        return chunks

    @property
    def blocks(self) -> Value:
        """After `share_chunk_sizes`."""
        field = self.program.field
        return field("B") * field("channel_ranges") * field("chunks_per_row")

    def launch(self, name: str, blocks: Value, kernel: Callable[[Value, Value], None]) -> None:
        name = f"{name}_{self.name}"
        self.program.launch(
            name, blocks, self.threads, kernel, self.resident_blocks, self.running_threads
        )

    def place(self, block: Value, thread: Value) -> Place:
        # Dividing in 32 bits takes a fifth of the instructions.
        ranges = self.program.field("channel_ranges").cast("uint32")
        chunks = self.program.field("chunks_per_row").cast("uint32")
        if self.channel_last:
            channel_range, chunk, row = unravel(block.cast("uint32"), ranges, chunks)
        else:
            chunk, channel_range, row = unravel(block.cast("uint32"), chunks, ranges)
        return self.place_in(thread, *(i.cast("int64").let() for i in (row, chunk, channel_range)))

    def place_in(self, thread: Value, row: Value, chunk: Value, channel_range: Value) -> Place:
        if self.channel_last:
            along_channels, along_tokens = unravel(thread.cast("uint32"), self.channel_threads)
        else:
            along_tokens, along_channels = unravel(thread.cast("uint32"), self.token_threads)
        within = (index.cast("int64").let() for index in (along_channels, along_tokens))
        return Place(self, thread, row, chunk, channel_range, *within)


@dataclass(frozen=True)
class Place:
    """One thread's position in the grid."""

    grid: Grid
    thread: Value
    # Its block's.
    row: Value
    chunk: Value
    channel_range: Value
    # Its own, within the block.
    along_channels: Value
    along_tokens: Value


def each_grid(
    convolution: Convolution,
    knobs: Knobs,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    otherwise: Callable[[], None],
    suits: Condition,
) -> Iterator[Grid]:
    """On the host: a branch for each kind of call that has a kernel. `otherwise` takes the rest,
    and a call with sums that the caller says it does not `suit`."""
    program, spec = convolution.program, convolution.spec
    channel_last, size = spec.layout == LAST, knobs.get("lanes", 1)
    has_alignment = alignments(inputs, outputs, channel_last, size)
    fits = suits & ChannelLayout(convolution, size).fits
    options = [Tensor(program, name) for name in _OPTIONS if name in program.fields.arguments]
    has_no_options = all_of(~tensor.given for tensor in options)
    # By alignment, and whether the kernel is plain. The most specialised comes first.
    kinds: dict[tuple[Alignment, bool] | None, Condition] = {
        (Alignment.WIDE, True): has_alignment[Alignment.WIDE] & fits & has_no_options,
        (Alignment.WIDE, False): has_alignment[Alignment.WIDE] & fits,
        (Alignment.SHIFTED, False): has_alignment[Alignment.SHIFTED] & fits,
    }
    if spec.history > _SHORT_HISTORY:
        # A long filter is limited by arithmetic, not memory, so these two would gain little, and
        # each takes seconds to compile.
        del kinds[Alignment.WIDE, True], kinds[Alignment.SHIFTED, False]
    elif size * channel_registers(spec) >= _ALL_REGISTERS:
        # Its filter alone spills, and a plain kernel, which loads further ahead, would spill more.
        del kinds[Alignment.WIDE, True]
    if channel_last and (size == 1 or not sums_in_warps(spec)):
        # One channel is always aligned. And ANY, which gives a thread one, takes half the registers
        # that shifting several does, so it is estimated to be faster.
        kinds.pop((Alignment.SHIFTED, False), None)
    # ANY gives a thread one channel. Sums over channels would then be added in a different order,
    # and round differently, so such calls go to `otherwise`.
    # With a very long history, it would double the time to compile.
    fallback = (
        None if sums_in_warps(spec) or spec.history > _LONG_HISTORY else (Alignment.ANY, False)
    )
    if not channel_last and spec.history <= _SHORT_HISTORY:
        rows = program.field("B") * program.field("D")
        kinds = {None: (program.field("L") < _SHORTEST_ROW) & (rows >= _MANY_ROWS), **kinds}
    for kind in first_of(kinds, fallback):
        if kind:
            yield Grid(convolution, knobs, channel_last, kind[0], outputs[0], is_plain=kind[1])
        else:
            otherwise()

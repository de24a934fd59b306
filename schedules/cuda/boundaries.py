"""Where seq_idx changes in a block's chunk of tokens: one bit for each token, in shared memory.

The block's threads read the ids together, once. A tile with no change near it then reads none.
"""

from __future__ import annotations

from ...tracing.arithmetic import itemsize
from ...tracing.statements import Memory, Variable, branches, until, when
from ...tracing.tensors import Tensor
from ...tracing.values import Value, clamp, constant
from .access import load_integer
from .grid import Place
from .isa import MAX_ACCESS_ELEMENTS
from .ptx import WARP, barrier, each_item, held, lanes_where


class Boundaries:
    """A token is marked if it is padding, or if its id is not that of the token before it.

    The bits cover the chunk, and `margin` tokens on both sides. Every thread of the block must make
    this. Its positions count from the token `origin`.
    """

    def __init__(self, place: Place, seq_idx: Tensor, margin: int, origin: Value) -> None:
        grid = place.grid
        # A channel-first tile may begin up to an access early.
        margin += MAX_ACCESS_ELEMENTS
        first_token = (place.chunk * grid.chunk_tokens - margin).let()
        # One word to spare, since a thread reads two at a time.
        most_words = -(-(grid.most_chunk_tokens + 2 * margin) // WARP) + 1
        self._words = Memory.allocate("uint32", most_words, "boundaries", "shared")
        self._bit_of_origin = held((origin - first_token).cast("int32"))
        with when(seq_idx.given):
            for is_wide in branches(seq_idx.program.field("seq_idx_itemsize").eq(8)):
                self._mark(place, seq_idx, "int64" if is_wide else "int32", first_token, margin)
            barrier()

    def _mark(
        self, place: Place, seq_idx: Tensor, dtype: str, first_token: Value, margin: int
    ) -> None:
        """Each warp fills a word at a time. `bit` is a thread's token, counted from the first."""
        grid, size = place.grid, itemsize(dtype)
        bits = (grid.chunk_tokens + 2 * margin).cast("int32").let()
        # The bits of the row's first token, and of its end.
        start, end = (
            held(clamp(constant(token) - first_token, -1, bits.cast("int64") + WARP).cast("int32"))
            for token in (0, seq_idx.size(1))
        )
        pitch = held(seq_idx.stride(1) * size)
        first_id = seq_idx.address + seq_idx.offset(place.row, first_token + place.thread) * size
        address, bit = Variable(first_id), Variable(place.thread.cast("int32"))
        is_first_lane = (place.thread & (WARP - 1)).eq(0).let()
        with until(bit, (bits + (WARP - 1)) & -WARP) as own:
            is_inside = ((own >= start) & (own < end)).let()
            label = load_integer(dtype, address.get(), is_inside)
            before = load_integer(dtype, address.get() - pitch, is_inside & (own > start))
            differs = label.ne(before) & (own > start)
            marks = lanes_where(is_inside & ((label < 0) | differs))
            with when(is_first_lane):
                self._words.store((own >> 5).cast("int64"), marks)
            address.add(pitch * grid.running_threads)
            bit.add(constant(grid.running_threads).cast("int32"))

    def any_at(self, position: Value, offsets: range) -> Value:
        """Whether a token at one of these offsets from `position` is marked."""
        found = constant(0, "uint32")
        for offset in offsets[::WARP]:
            bit = (self._bit_of_origin + position + offset).cast("uint32").let()
            low, high = (self._words.load((bit >> 5).cast("int64") + i) for i in range(2))
            count = min(offsets.stop - offset, WARP)
            found |= each_item("shf.r.wrap.b32", "uint32", low, high, bit) & (2**count - 1)
        return found.ne(0).let()

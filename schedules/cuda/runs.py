"""A warp's loads and stores where each thread has more adjacent bytes than one access takes.

If each took its own, every access would touch only a part of each memory sector. So the lanes take
turns along the warp's whole *run* of bytes, and exchange the pieces through shared memory.
"""

from __future__ import annotations

from ...tracing.statements import Memory
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Value, bundle
from .access import Pending, access_bytes, fetch, load_words, store_words, unpack, write
from .groups import Warp
from .isa import gpu
from .ptx import WARP, advanced, ptx, shared_address

# With more bytes to a thread, a block would need too much shared memory.
_MAX_BYTES = 32


class Runs:
    """For a thread in a block of `threads`. In each call, the next lane's elements must follow its
    own at once, and all of the warp's active threads must take part."""

    def __init__(self, warp: Warp, threads: int) -> None:
        self.warp = warp
        self.memory = Memory.allocate("uint32x4", threads * _MAX_BYTES // 16, "runs", "shared")

    def _piece(self, tensor: Tensor, count: int) -> int | None:
        """The bytes of each access, if the lanes are to take turns."""
        piece = access_bytes(tensor, count)
        return piece if 4 <= piece < count * tensor.itemsize <= _MAX_BYTES else None

    def _staged(self, in_run: Value) -> Value:
        """Where shared memory has this byte of the warp's run."""
        warps_before = self.warp.thread.cast("uint32") // WARP
        return (shared_address(self.memory) + warps_before * (WARP * _MAX_BYTES) + in_run).let()

    def _turns(self, address: Value, size: int, piece: int) -> list[tuple[Value, Value]]:
        """The pieces that this lane moves: the address of each, and its place in the run. The
        lane's own `size` bytes are at `address`."""
        lane, active = self.warp.lane, self.warp.active
        places = [((lane + active * turn) * piece).let() for turn in range(size // piece)]
        return [(advanced(address, (at - lane * size).cast("int32"), 1), at) for at in places]

    def _own_pieces(self, size: int, piece: int) -> list[Value]:
        first = self._staged(self.warp.lane * size)
        return [first + i for i in range(0, size, piece)]

    def wait_for_lanes(self) -> None:
        ptx("bar.warp.sync", (), self.warp.lanes)

    def fetch(
        self, tensor: Tensor, address: Value, count: int, wanted: Condition = True
    ) -> Pending:
        size, piece = count * tensor.itemsize, self._piece(tensor, count)
        if piece is None:
            return fetch(tensor, address, count, wanted)
        started = [
            (load_words(at, piece // 4, wanted), to) for at, to in self._turns(address, size, piece)
        ]

        def finish() -> Value:
            # An earlier exchange may still be reading the shared memory.
            self.wait_for_lanes()
            for words, place in started:
                store_words(self._staged(place), words, space="shared")
            self.wait_for_lanes()
            own = (
                load_words(at, piece // 4, space="shared") for at in self._own_pieces(size, piece)
            )
            return bundle(unpack([word for words in own for word in words], tensor))

        return finish

    def write(self, tensor: Tensor, address: Value, value: Value) -> None:
        size, piece = len(value) * tensor.itemsize, self._piece(tensor, len(value))
        if piece is None:
            write(tensor, address, value)
            return
        words, count = gpu().pack(list(value), tensor.dtype), piece // 4
        self.wait_for_lanes()
        for number, to in enumerate(self._own_pieces(size, piece)):
            store_words(to, words[number * count : (number + 1) * count], space="shared")
        self.wait_for_lanes()
        for at, place in self._turns(address, size, piece):
            store_words(at, load_words(self._staged(place), count, space="shared"))

"""The filter of a thread's channels, and their other operands, in registers."""

from __future__ import annotations

from ...tracing.statements import Memory, when
from ...tracing.values import Value, bundle, minimum
from ..filter import Filter, Source, Tap, Taps
from .access import ChannelPack
from .grid import Place
from .isa import barrier

# A wider filter would take too much shared memory.
_MAX_SHARED_WIDTH = 8


def _load(filter_: Filter, channels: ChannelPack) -> list[Value]:
    operands = (channels.load(tensor, 0, 0) for tensor in filter_.per_channel)
    return [
        *channels.columns(filter_.weight, filter_.spec.width),
        filter_.bias_of(channels),
        *operands,
    ]


class Weights:
    """`values` are the taps, the bias, and then the formula's operands."""

    def __init__(
        self, filter_: Filter, channels: ChannelPack, values: list[Value] | None = None
    ) -> None:
        self.filter, self.channels, self.taps = filter_, channels, Taps.unrolled(filter_.spec)
        self.values, width = values or _load(filter_, channels), filter_.spec.width
        names = (tensor.name for tensor in filter_.per_channel)
        self.bias, self.operands = (
            self.values[width],
            dict(zip(names, self.values[width + 1 :], strict=True)),
        )

    @classmethod
    def of_block(cls, filter_: Filter, channels: ChannelPack, place: Place) -> Weights:
        """For every thread of a block, also those past the last channel.

        Packs would each read a few bytes of many sectors, and a team would do so many times over.
        So each channel is loaded once, by neighbouring threads, and passes through shared memory.
        """
        grid, count = place.grid, filter_.program.field("D")
        if grid.pack == 1 or filter_.spec.width > _MAX_SHARED_WIDTH:
            return cls(filter_, ChannelPack(minimum(channels.first, count - grid.pack), grid.pack))
        size, terms = grid.lanes * grid.pack, filter_.spec.width + 1 + len(filter_.per_channel)
        shared = Memory.allocate("float32", terms * size, "weights", "shared")
        for i in range(0, size, grid.threads):
            own = place.thread + i
            with when((own < size) & (place.group * size + own < count)):
                for k, value in enumerate(_load(filter_, ChannelPack(place.group * size + own, 1))):
                    shared.store(k * size + own, value)
        barrier()
        first, values = (
            minimum(place.lane, (count - place.group * size) // grid.pack - 1) * grid.pack,
            [],
        )
        for k in range(terms):
            values.append(bundle(shared.load(first + (k * size + j)) for j in range(grid.pack)))
        return cls(filter_, channels, values)

    def of(self, tap: Tap) -> Value:
        return self.values[tap.offset]

    def preactivation(self, sample: Source) -> Value:
        return self.filter.preactivation(self.taps, self.bias, self.of, sample)

"""Images as tensor cores need them: channel-last, with each group's channels in aligned packets.

A tap moves a channel-first row by one element, which no wide load can follow. So an image in any
other form is first copied into the workspace, with zeros to fill each group's last packet.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....core.errors import InvalidValueError
from ....core.spec import FIRST
from ....tracing.statements import choose, otherwise, when
from ....tracing.values import Condition, Int, Value, ceil_div, constant, minimum, select, unravel
from ...cuda.access import load_words, store_words
from ...cuda.isa import ACCESS_BYTES, join_halves
from ...cuda.ptx import WARP, each_item
from ..layer import Image
from .instructions import PACKET, PACKET_WORDS, pick_halves
from .product import MAX_COORDINATE, PacketAddress

_THREADS = 128


class PositionRange:
    """Up to `limit` of `image.positions(steps)` from `start` on, numbered row by row. Only the
    start takes real divisions."""

    def __init__(
        self, image: Image, start: Value, limit: Int, steps: Sequence[int] = (1, 1)
    ) -> None:
        # Columns, and then rows if there are any.
        extents = [ceil_div(image.extent(i), steps[i]) for i in (1, 0)[: len(image.axes) - 2]]
        self.count = minimum(image.positions(steps) - start, limit).cast("uint32").let()
        *place, self.image = unravel(start.let(), *extents)
        self.place = [index.cast("uint32").let() for index in place]
        self.extents = [extent.cast("uint32").let() for extent in extents]
        self.inverses = [(constant(2**32 - 1, "uint32") // e).let() for e in self.extents]

    def at(self, number: Value) -> tuple[Value, Value, Value]:
        """The image, row and column of the position that is `number` after the start."""
        found = [constant(0, "int32")] * 2
        for i, extent in enumerate(self.extents):
            # The product with the inverse gives the quotient, or one less.
            total = (self.place[i] + number).let()
            guess = each_item("mul.hi.u32", "uint32", total, self.inverses[i])
            rest = (total - guess * extent).let()
            number = (guess + (rest >= extent).cast("uint32")).let()
            found[i] = select(rest >= extent, rest - extent, rest).cast("int32").let()
        return self.image + number.cast("int64"), found[1], found[0]


def _aligned(image: Image, count: int, *strides: Value) -> Value:
    bits = image.address
    for stride in strides:
        bits |= stride * image.itemsize
    return (bits & (count * image.itemsize - 1)).eq(0)


def wide_along_channels(image: Image, channels: int, count: int) -> Condition:
    """Whether each `count` of a group's `channels` can be accessed together."""
    strides = image.stride(0), image.pitch(0), image.pitch(1)
    return channels % count == 0 and image.stride(1).eq(1) & _aligned(image, count, *strides)


def wide_along_positions(image: Image, count: int) -> Value:
    """Whether each `count` positions can be accessed together, even across the end of a row."""
    rows, columns = image.extent(0), image.extent(1)
    flat = image.pitch(1).eq(1) & (image.pitch(0).eq(columns) | rows.eq(1))
    return flat & _aligned(image, count, image.stride(0), image.stride(1), rows * columns)


def require_small(*images: Image) -> None:
    for image in images:
        for extent in (image.extent(0), image.extent(1)):
            image.program.require(
                extent <= MAX_COORDINATE,
                InvalidValueError,
                f"{image.name} has a spatial size of {{}}; expected at most {MAX_COORDINATE} for "
                "16-bit data on a GPU.",
                extent,
            )


class AlignedImage:
    """An image whose groups have `channels` each, where it lies or as its copy."""

    def __init__(self, image: Image, channels: int, groups: int) -> None:
        self.image, self.channels, self.groups = image, channels, groups
        self.program, self.name = image.program, f"aligned_{image.name}"
        self.packets = -(-channels // PACKET)
        # A warp copies up to four packets, and so 64 adjacent bytes, of each of its positions.
        self._together = min(1 << (groups * self.packets).bit_length() - 1, 4)
        self._span = WARP // self._together * PACKET
        self._sets = -(-groups * self.packets // self._together)

    def _in_place(self) -> Value:
        return constant(wide_along_channels(self.image, self.channels, PACKET), "bool")

    def reserve(self) -> None:
        count = self.image.positions() * (self.groups * self.packets * PACKET)
        self.program.scratch(self.name, "uint16", select(self._in_place(), 0, count))

    def prepare(self) -> None:
        """On the host, after every reservation."""
        warps = ceil_div(self.image.positions(), self._span) * self._sets
        with when(~self._in_place()):
            self.program.launch(self.name, ceil_div(warps * WARP, _THREADS), _THREADS, self._copy)

    def view(self, group: Value) -> ImageGroup:
        image, in_place = self.image, self._in_place().let()
        pixel = constant(self.groups * self.packets * ACCESS_BYTES)
        packed = pixel * image.extent(1) * image.extent(0), pixel * image.extent(1), pixel
        strides = zip((image.stride(0), image.pitch(0), image.pitch(1)), packed, strict=True)
        address = select(in_place, image.address, self.program.field(self.name))
        return ImageGroup(
            (address + group * (self.packets * ACCESS_BYTES)).let(),
            [select(in_place, own * image.itemsize, copy).let() for own, copy in strides],
            [image.extent(i).cast("uint32").let() for i in range(4 - len(image.axes), 2)],
        )

    def _copy(self, block: Value, thread: Value) -> None:
        """A thread copies one packet of eight positions. A warp takes a set of `_together` packets,
        over a span of `_span` positions. The copy is [position, group, packet]."""
        image, position_lanes = self.image, WARP // self._together
        packet_in_set, position_lane, packet_set, span = unravel(
            block * _THREADS + thread, self._together, position_lanes, self._sets
        )
        packet = (packet_set * self._together + packet_in_set).let()
        start = (span * self._span).let()
        channel_in_group = (packet % self.packets * PACKET).let()
        first_channel = (packet // self.packets * self.channels + channel_in_group).let()
        has_channel = [
            i < self.channels and channel_in_group + i < self.channels for i in range(PACKET)
        ]

        def locate(number: Value) -> Value:
            n, row, column = span_positions.at(number)
            return image.at(n, first_channel, row, column).let()

        def store(number: Value, words: Sequence[Value]) -> None:
            place = (start + number) * (self.groups * self.packets) + packet
            store_words(self.program.field(self.name) + place * ACCESS_BYTES, words)

        def load_row(offset: Value, i: int) -> list[Value]:
            address = image.address + (offset + image.stride(1) * i) * image.itemsize
            return load_words(address, PACKET_WORDS, has_channel[i])

        def load_element(offset: Value, i: int) -> Value:
            at, zero = offset + image.stride(1) * i, constant(0, "uint16")
            return choose(has_channel[i], lambda: image.memory.load(at), zero)

        def transpose() -> None:
            """Load eight adjacent positions of each channel, two to a word, and store by
            position."""
            number = position_lane * PACKET
            with when(number.cast("uint32") < span_positions.count):
                offset = locate(number.cast("uint32"))
                by_channel = [load_row(offset, i) for i in range(PACKET)]
                for j in range(PACKET):
                    words = [channel_words[j // 2] for channel_words in by_channel]
                    pairs = zip(words[::2], words[1::2], strict=True)
                    store(number + j, [pick_halves(*pair, j % 2) for pair in pairs])

        def gather() -> None:
            """Load element by element, which suits any strides."""
            # All loads come before the first store, so that they wait together.
            numbers, pixels = [position_lane + j * position_lanes for j in range(PACKET)], []
            for number in numbers:
                offset = locate(minimum(number.cast("uint32"), span_positions.count - 1))
                pixels.append([load_element(offset, i) for i in range(PACKET)])
            for number, halves in zip(numbers, pixels, strict=True):
                with when(number.cast("uint32") < span_positions.count):
                    store(number, join_halves(halves))

        with when((start < image.positions()) & (packet < self.groups * self.packets)):
            span_positions = PositionRange(image, start, self._span)
            # With one packet to a pixel, `gather` already gives adjacent lanes adjacent positions.
            if self.program.spec.layout == FIRST and self._together > 1:
                with when(wide_along_positions(image, PACKET)):
                    transpose()
                with otherwise():
                    gather()
            else:
                gather()


@dataclass(frozen=True)
class ImageGroup:
    """One group of an aligned image, inside a kernel. Strides count bytes."""

    address: Value
    strides: Sequence[Value]
    # Of the spatial axes that the image really has.
    extents: Sequence[Value]

    def _place(self, offset: Value, row: Value, column: Value, exists: Condition) -> PacketAddress:
        coordinates = [value.cast("int32").let() for value in (row, column)[-len(self.extents) :]]
        for coordinate, stride in zip(coordinates[::-1], self.strides[::-1], strict=False):
            offset += coordinate.cast("int64") * stride
        return PacketAddress(offset.let(), coordinates, exists)

    def position(
        self, n: Value, row: Value, column: Value, exists: Condition = True
    ) -> PacketAddress:
        return self._place(self.address + n * self.strides[0], row, column, exists)

    def tap(
        self, packet: Value, down: Value, across: Value, exists: Condition = True
    ) -> PacketAddress:
        """A packet of the pixel that lies so far from a position."""
        return self._place((packet * ACCESS_BYTES).cast("int64"), down, across, exists)

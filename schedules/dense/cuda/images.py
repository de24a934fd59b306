"""Images as tensor cores need them: channel-last, with each group's channels in aligned chunks.

A tap moves a channel-first row by one element, which no wide load can follow. So an image in any
other form is first copied into the workspace, with zeros to fill each group's last chunk.

A *chunk* is the 16 bytes of eight adjacent channels. `unravel` gives indices from the fastest to
the slowest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....core.errors import InvalidValueError
from ....core.spec import FIRST
from ....tracing.statements import choose, otherwise, when
from ....tracing.values import (
    Condition,
    Int,
    Value,
    ceil_div,
    constant,
    minimum,
    select,
    unravel,
)
from ...cuda.access import load_words, store_words
from ...cuda.isa import ACCESS_BYTES, join_halves
from ...cuda.ptx import WARP, each_item
from ..layer import Image
from . import instructions
from .instructions import CHUNK
from .product import MAX_COORDINATE, ChunkAddress

_THREADS = 128


@dataclass(frozen=True)
class Positions:
    """The positions of a batch of images, numbered row by row."""

    batch: Value
    # Columns, and then rows if there are any.
    extents: Sequence[Value]

    @classmethod
    def of(cls, image: Image, steps: Sequence[int] = (1, 1)) -> Positions:
        axes = (1, 0)[: len(image.axes) - 2]
        return cls(image.size(0), [ceil_div(image.extent(i), steps[i]) for i in axes])

    @property
    def count(self) -> Value:
        return math.prod(self.extents, start=self.batch)


class PositionRange:
    """Up to `limit` positions from `start` on. Only the start takes real divisions."""

    def __init__(self, grid: Positions, start: Value, limit: Int) -> None:
        self.count = minimum(grid.count - start, limit).cast("uint32").let()
        *place, self.image = unravel(start.let(), *grid.extents)
        self.place = [index.cast("uint32").let() for index in place]
        self.extents = [extent.cast("uint32").let() for extent in grid.extents]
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


class Chunked:
    """An image whose groups have `channels` each, where it lies or as its copy."""

    def __init__(self, image: Image, channels: int, groups: int) -> None:
        self.image, self.channels, self.groups = image, channels, groups
        self.program, self.name = image.program, f"chunked_{image.name}"
        self.chunks = -(-channels // CHUNK)
        # A warp copies up to four chunks, and so 64 adjacent bytes, of each of its positions.
        self._together = min(1 << (groups * self.chunks).bit_length() - 1, 4)
        self._span = WARP // self._together * CHUNK
        self._sets = -(-groups * self.chunks // self._together)

    def _in_place(self) -> Value:
        return constant(wide_along_channels(self.image, self.channels, CHUNK), "bool")

    def reserve(self) -> None:
        count = Positions.of(self.image).count * (self.groups * self.chunks * CHUNK)
        self.program.scratch(self.name, "uint16", select(self._in_place(), 0, count))

    def prepare(self) -> None:
        """On the host, after every reservation."""
        warps = ceil_div(Positions.of(self.image).count, self._span) * self._sets
        with when(~self._in_place()):
            self.program.launch(self.name, ceil_div(warps * WARP, _THREADS), _THREADS, self._copy)

    def view(self, group: Value) -> ImageGroup:
        image, in_place = self.image, self._in_place().let()
        pixel = constant(self.groups * self.chunks * ACCESS_BYTES)
        packed = pixel * image.extent(1) * image.extent(0), pixel * image.extent(1), pixel
        strides = zip((image.stride(0), image.pitch(0), image.pitch(1)), packed, strict=True)
        address = select(in_place, image.address, self.program.field(self.name))
        return ImageGroup(
            (address + group * (self.chunks * ACCESS_BYTES)).let(),
            [select(in_place, own * image.itemsize, copy).let() for own, copy in strides],
            [image.extent(i).cast("uint32").let() for i in range(4 - len(image.axes), 2)],
        )

    def _copy(self, block: Value, thread: Value) -> None:
        """A thread copies one chunk of eight positions. A warp takes a set of `_together` chunks,
        over a span of `_span` positions. The copy is [position, group, chunk]."""
        image, grid, position_lanes = self.image, Positions.of(self.image), WARP // self._together
        chunk_in_set, position_lane, chunk_set, span = unravel(
            block * _THREADS + thread, self._together, position_lanes, self._sets
        )
        chunk, start = (chunk_set * self._together + chunk_in_set).let(), (span * self._span).let()
        channel_in_group = (chunk % self.chunks * CHUNK).let()
        first_channel = (chunk // self.chunks * self.channels + channel_in_group).let()
        has_channel = [
            i < self.channels and channel_in_group + i < self.channels for i in range(CHUNK)
        ]

        def store(number: Value, words: Sequence[Value]) -> None:
            place = (start + number) * (self.groups * self.chunks) + chunk
            store_words(self.program.field(self.name) + place * ACCESS_BYTES, words)

        def transpose() -> None:
            """Load eight adjacent positions of each channel, two to a word, and store by
            position."""
            number = position_lane * CHUNK
            with when(number.cast("uint32") < span_positions.count):
                offset = locate(
                    image, first_channel, *span_positions.at(number.cast("uint32"))
                ).let()
                by_channel = [
                    self._load_row(offset + image.stride(1) * i, has_channel[i])
                    for i in range(CHUNK)
                ]
                for j in range(CHUNK):
                    words = [channel_words[j // 2] for channel_words in by_channel]
                    pairs = zip(words[::2], words[1::2], strict=True)
                    store(number + j, [instructions.pick_halves(*pair, j % 2) for pair in pairs])

        def gather() -> None:
            """Load element by element, which suits any strides."""
            # All loads come before the first store, so that they wait together.
            numbers, pixels = [position_lane + j * position_lanes for j in range(CHUNK)], []
            for number in numbers:
                place = span_positions.at(minimum(number.cast("uint32"), span_positions.count - 1))
                offset = locate(image, first_channel, *place).let()
                pixels.append(
                    [
                        choose(
                            has_channel[i],
                            lambda: image.memory.load(offset + image.stride(1) * i),
                            constant(0, "uint16"),
                        )
                        for i in range(CHUNK)
                    ]
                )
            for number, halves in zip(numbers, pixels, strict=True):
                with when(number.cast("uint32") < span_positions.count):
                    store(number, join_halves(halves))

        with when((start < grid.count) & (chunk < self.groups * self.chunks)):
            span_positions = PositionRange(grid, start, self._span)
            # With one chunk to a pixel, `gather` already gives adjacent lanes adjacent positions.
            if self.program.spec.layout == FIRST and self._together > 1:
                with when(wide_along_positions(image, CHUNK)):
                    transpose()
                with otherwise():
                    gather()
            else:
                gather()

    def _load_row(self, offset: Value, exists: Condition) -> list[Value]:
        address = self.image.address + offset * self.image.itemsize
        return load_words(address, instructions.CHUNK_WORDS, exists)


def locate(image: Image, channel: Int, n: Value, row: Value, column: Value) -> Value:
    return image.at(n, channel, row.cast("int64"), column.cast("int64"))


@dataclass(frozen=True)
class ImageGroup:
    """One group of a chunked image, inside a kernel. Strides count bytes."""

    address: Value
    strides: Sequence[Value]
    # Of the spatial axes that the image really has.
    extents: Sequence[Value]

    def _place(self, offset: Value, row: Value, column: Value, exists: Condition) -> ChunkAddress:
        coordinates = [value.cast("int32").let() for value in (row, column)[-len(self.extents) :]]
        for coordinate, stride in zip(coordinates[::-1], self.strides[::-1], strict=False):
            offset += coordinate.cast("int64") * stride
        return ChunkAddress(offset.let(), coordinates, exists)

    def position(
        self, n: Value, row: Value, column: Value, exists: Condition = True
    ) -> ChunkAddress:
        return self._place(self.address + n * self.strides[0], row, column, exists)

    def tap(
        self, chunk: Value, down: Value, across: Value, exists: Condition = True
    ) -> ChunkAddress:
        """A chunk of the pixel that lies so far from a position."""
        return self._place((chunk * ACCESS_BYTES).cast("int64"), down, across, exists)

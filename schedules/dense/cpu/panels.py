"""Tiles of an image, converted and laid out so that every tap is a plain offset.

A panel holds one cache-sized tile: per channel, a plane for each residue of the stride, with its
halo and padding. Rows of a plane follow each other at one pitch, so a vector may run across rows;
the lanes that fall in the gaps are discarded. Each input is held once, not once per tap. Only taps
that lie far apart get a plane each, since the halo between them would be mostly unused.

A panel of *pixels* has the same planes, with all channels side by side at each place.

`_vectors(begin, end)` steps through a range a vector at a time, and gives each start and how many
lanes are in range. `load_some` and `store_some` touch only so many lanes, and load zeros in the
rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ....core.spec import LAST
from ....tracing.arithmetic import arithmetic
from ....tracing.statements import Memory, choose, loop, when
from ....tracing.values import (
    Int,
    Value,
    bundle,
    ceil_div,
    clamp,
    constant,
    maximum,
    minimum,
    select,
    shuffle,
)
from ...cpu.isa import cpu
from ...cpu.vectors import first_lanes, load_some, store_some
from ..layer import Axis, Image

# By the number of spatial axes, the distance from which taps share too little to share a plane.
_FAR_APART = {1: 512, 2: 64}


@dataclass(frozen=True)
class PanelAxis:
    """On one axis, place p of a plane holds the image position `p * step + origin(plane)`. Taps
    read up to `halo` places past the tile, and tap k reads plane `k % planes`."""

    step: int
    planes: int
    halo: int
    origin: Callable[[Value], Int]

    @classmethod
    def of_input(cls, axis: Axis, rank: int) -> PanelAxis:
        step = axis.stride
        if axis.dilation >= _FAR_APART[rank] * step:
            return cls(step, axis.kernel, 0, lambda k: axis.source(0, k))
        places = [k * axis.dilation - axis.before for k in range(axis.kernel)]
        low, high = places[0] // step, places[-1] // step
        residues = len({place % step for place in places})
        return cls(
            step,
            residues,
            high - low,
            lambda k: (k * (axis.dilation % step) + places[0] % step) % step + low * step,
        )

    @classmethod
    def of_output(cls, axis: Axis, rank: int) -> PanelAxis:
        step = axis.stride
        low = (axis.before - axis.reach + 1) // step
        if axis.dilation >= _FAR_APART[rank] * step:
            return cls(
                1, axis.kernel, 0, lambda k: ceil_div(-low * step - axis.source(0, k), step) + low
            )
        return cls(1, 1, (axis.before + step - 1) // step - low, lambda _: low)

    def find(self, k: Value, position: Value) -> tuple[Value, Value]:
        """The plane and the place in it, for tap k of tile position 0, which reads `position`."""
        plane = k % self.planes
        return plane, (position - self.origin(plane)) // self.step


@dataclass(frozen=True)
class ImageTile:
    image: Value
    top: Value
    left: Value
    rows: Value
    columns: Value


class ImageTiling:
    """Cuts `extents` positions into even tiles of about `size`, in blocks of `block`, for a panel
    of `channels`."""

    def __init__(
        self,
        panel_axes: Sequence[PanelAxis],
        extents: Sequence[Value],
        size: int,
        block: int,
        channels: int,
        pixels: bool = False,
    ) -> None:
        """A tile has `height` by `width` positions, and its rows are `pitch` places apart. `plane`
        counts the places of a plane with its halo, and `flat` those with no rows of halo."""
        self.panel_axes, self.extents, self.channels, self.pixels = (
            panel_axes,
            extents,
            channels,
            pixels,
        )
        (down, across), (rows, columns), lanes = panel_axes, extents, cpu().lanes
        # From one place to the next.
        self.step = pixel_size(channels) if pixels else 1
        size = max(size // block, 1) * block
        even_width = ceil_div(columns, maximum(ceil_div(columns, size), 1))
        self.width = clamp(ceil_div(even_width, block) * block, 1, maximum(columns, 1)).let("width")
        self.pitch = (self.width + across.halo).let("pitch")
        max_height = maximum(constant(size + across.halo) // self.pitch, 1)
        self.height = maximum(ceil_div(rows, maximum(ceil_div(rows, max_height), 1)), 1).let(
            "height"
        )
        self.counts = ceil_div(rows, self.height).let(), ceil_div(columns, self.width).let()
        self.planes = down.planes * across.planes

        def padded(rows: Int) -> Value:
            # Spare room for whole blocks; an odd number of vectors spreads over the cache sets.
            return ((ceil_div(self.pitch * rows + block + lanes, lanes) | 1) * lanes).let()

        self.plane, self.flat = padded(self.height + down.halo), padded(self.height)

    @property
    def panel_size(self) -> Value:
        return self.planes * self.plane * (self.step if self.pixels else self.channels)

    @property
    def per_image(self) -> Value:
        return self.counts[0] * self.counts[1]

    def tile(self, number: Value) -> ImageTile:
        place = number % self.per_image
        top, left = place // self.counts[1] * self.height, place % self.counts[1] * self.width
        rows, columns = (
            minimum(self.extents[0] - top, self.height),
            minimum(self.extents[1] - left, self.width),
        )
        return ImageTile(
            *(value.let() for value in (number // self.per_image, top, left, rows, columns))
        )

    def length(self, tile: ImageTile) -> Value:
        return ((tile.rows - 1) * self.pitch + tile.columns).let()

    def list_places(self, tile: ImageTile, table: Memory) -> Value:
        """Write each position's distance in the panel from position 0, and return their count."""
        for row in loop(tile.rows):
            for column in loop(tile.columns):
                table.store(row * tile.columns + column, (row * self.pitch + column) * self.step)
        return (tile.rows * tile.columns).let()

    def offset(self, channel: Value, taps: Sequence[Value], positions: Sequence[Value]) -> Value:
        """Where in the panel a tap of tile position 0 finds its sample."""
        across = self.panel_axes[1]
        (row_plane, row), (column_plane, column) = map(
            PanelAxis.find, self.panel_axes, taps, positions
        )
        place = (row_plane * across.planes + column_plane) * self.plane + row * self.pitch + column
        return place * self.step + channel * (1 if self.pixels else self.planes * self.plane)

    def pack(self, image: Image, tile: ImageTile, first: Value, panel: Memory) -> None:
        """Copy what a tile's taps read into `panel`, for the channels from `first` on."""
        down, across = self.panel_axes
        for plane in loop(self.planes):
            column = (tile.left * across.step + across.origin(plane % across.planes)).let()
            for i in loop(tile.rows + down.halo):
                row = ((tile.top + i) * down.step + down.origin(plane // across.planes)).let()
                image_row = ImageRow(
                    image, tile.image, first, self.channels, row, column, across.step
                )
                start = ((plane * self.plane + i * self.pitch) * self.step).let()
                if self.pixels:
                    image_row.read_pixels(tile.columns + across.halo, panel, start, self.step)
                else:
                    image_row.read(
                        tile.columns + across.halo, panel, start, self.planes * self.plane
                    )


def pixel_size(channels: int) -> int:
    """An odd number of vectors spreads over the cache sets."""
    lanes = cpu().lanes
    return channels if channels < lanes else (-(-channels // lanes) | 1) * lanes


def transpose(vectors: Sequence[Value]) -> list[Value]:
    size, rows = len(vectors), list(vectors)
    zipped = [i // 2 + i % 2 * size for i in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = [bundle([rows[i], rows[i + size // 2]]) for i in range(size // 2)]
        rows = [shuffle(pair, half) for pair in pairs for half in (zipped[:size], zipped[size:])]
    return rows


def _transpose_in_place(square: Memory) -> None:
    lanes = cpu().lanes
    for j, vector in enumerate(transpose([square.load(i * lanes, lanes) for i in range(lanes)])):
        square.store(j * lanes, vector)


@dataclass(frozen=True)
class ImageRow:
    """Every `step`th column of one image row, from `column` on, for `channels` channels from
    `first` on. `image` is the batch index. Columns outside the image read as zeros."""

    tensor: Image
    image: Value
    first: Value
    channels: Int
    row: Value
    column: Value
    step: int

    def _at(self, channel: Int, i: Int) -> Value:
        return self.tensor.at(
            self.image, self.first + channel, self.row, self.column + i * self.step
        )

    def _valid(self, count: Value) -> tuple[Value, Value]:
        """The range of i that lies in the image."""
        begin = ceil_div(maximum(0 - self.column, 0), self.step)
        end = ceil_div(maximum(self.tensor.extent(1) - self.column, 0), self.step)
        end = minimum(end, count) * self.tensor.has(0, self.row).cast("int64")
        return minimum(begin, end).let(), end.let()

    def _split(self) -> tuple[Iterator[Value], Iterator[Value]]:
        """Blocks of channels that are transposed whole, and the channels left over."""
        lanes = cpu().lanes
        blocks = (
            constant(self.channels) // lanes * self.tensor.stride(1).eq(1).cast("int64")
        ).let()
        if self.tensor.program.spec.layout != LAST:
            return iter(()), loop(self.channels)
        return (i * lanes for i in loop(blocks)), loop(blocks * lanes, self.channels)

    def read(self, count: Value, panel: Memory, start: Value, spacing: Value) -> None:
        """Write `count` samples for each channel, then up to a vector of zeros. In the panel,
        channels are `spacing` apart."""
        lanes, tensor = cpu().lanes, self.tensor
        (begin, end), zero = self._valid(count), arithmetic().zero().spread(lanes)
        blocks, singles = self._split()
        for c in blocks:
            for v in loop(ceil_div(count, lanes)):
                pixels = [
                    choose(
                        (i >= begin) & (i < end), lambda: tensor.load(self._at(c, i), lanes), zero
                    )
                    for i in (v * lanes + j for j in range(lanes))
                ]
                for j, vector in enumerate(transpose(pixels)):
                    panel.store(start + (c + j) * spacing + v * lanes, vector)
        for c in singles:
            base = (start + c * spacing).let()
            for v in loop(ceil_div(begin, lanes)):
                panel.store(base + v * lanes, zero)
            for i, some in _vectors(begin, end):
                panel.store(base + i, self._columns(c, i, some))
            for i, _ in _vectors(end, count):
                panel.store(base + i, zero)

    def read_pixels(self, count: Value, panel: Memory, start: Value, spacing: int) -> None:
        """Write `count` pixels, `spacing` apart and in order, each with zeros up to a whole
        vector."""
        lanes, tensor, (begin, end) = cpu().lanes, self.tensor, self._valid(count)

        def clear(low: Int, high: Value) -> None:
            for i in loop(low, high):
                for c, _ in _vectors(0, constant(self.channels)):
                    panel.store(start + i * spacing + c, arithmetic().zero().spread(lanes))

        clear(0, begin)
        if tensor.program.spec.layout == LAST:
            for i in loop(begin, end):
                for c, some in _vectors(0, constant(self.channels)):
                    pixel = load_some(tensor, self._at(c, i), tensor.stride(1), some, lanes)
                    panel.store(start + i * spacing + c, pixel)
        else:
            for c, channel_count in _vectors(0, constant(self.channels)):
                for i, some in _vectors(begin, end):
                    # A lane past the last channel loads no columns, and so is zeros.
                    columns_by_channel = [
                        select(channel_count > j, some, 0).let() for j in range(lanes)
                    ]
                    rows = [self._columns(c + j, i, n) for j, n in enumerate(columns_by_channel)]
                    for j, pixel in enumerate(transpose(rows)):
                        with when(some > j):
                            panel.store(start + (i + j) * spacing + c, pixel)
        clear(end, count)

    def write_pixels(self, count: Value, sample: Callable[[Value, Value, Value], Value]) -> None:
        """Store the first `count` pixels; `sample(i, channel, some)` gives a vector of one."""
        lanes, tensor, (_, end) = cpu().lanes, self.tensor, self._valid(count)
        if tensor.program.spec.layout == LAST:
            for i in loop(end):
                for c, some in _vectors(0, constant(self.channels)):
                    store_some(tensor, self._at(c, i), tensor.stride(1), some, sample(i, c, some))
            return
        # Channel-first: transpose squares of pixels by channels.
        staging = Memory.allocate(arithmetic().dtype, lanes * lanes)
        for c, channel_count in _vectors(0, constant(self.channels)):
            for i, some in _vectors(0, end):
                for j in loop(some):
                    staging.store(j * lanes, sample(i + j, c, channel_count))
                _transpose_in_place(staging)
                for j in loop(channel_count):
                    row = staging.load(j * lanes, lanes)
                    store_some(tensor, self._at(c + j, i), self._stride(), some, row)

    def _columns(self, channel: Value, i: Value, some: Value) -> Value:
        lanes, tensor, at = cpu().lanes, self.tensor, self._at(channel, i).let()
        if self.step != 2:
            return load_some(tensor, at, self._stride(), some, lanes)
        # Two loads and a shuffle take a fraction of a gather's time.
        pitch, counts = tensor.pitch(1), (clamp(2 * some - 1 - j, 0, lanes) for j in (0, lanes))
        halves = (
            load_some(tensor, at + j * lanes * pitch, pitch, count.let(), lanes)
            for j, count in enumerate(counts)
        )
        return shuffle(bundle(halves), range(0, 2 * lanes, 2))

    def write(self, count: Value, sample: Callable[[Int, Value], Value]) -> None:
        """Store the first `count` samples; `sample(channel, i)` gives a vector of them."""
        lanes, tensor = cpu().lanes, self.tensor
        _, end = self._valid(count)
        blocks, singles = self._split()
        for c in blocks:
            for i, some in _vectors(0, end):
                for j, pixel in enumerate(transpose([sample(c + j, i) for j in range(lanes)])):
                    with when(some > j):
                        tensor.store(self._at(c, i + j), pixel)
        for c in singles:
            for i, some in _vectors(0, end):
                store_some(tensor, self._at(c, i), self._stride(), some, sample(c, i))

    def _stride(self) -> Value:
        return self.tensor.pitch(1) * self.step


def _vectors(begin: Int, end: Value) -> Iterator[tuple[Value, Value]]:
    lanes = cpu().lanes
    for v in loop(ceil_div(end - begin, lanes)):
        i = (v * lanes + begin).let()
        yield i, minimum(end - i, lanes).let()


def mark_positions(tiling: ImageTiling, tile: ImageTile, mask: Memory) -> None:
    """1 at the tile's positions, and 0 in the gaps between its rows and after its end."""
    lanes = cpu().lanes
    for row in loop(tile.rows):
        for i, _ in _vectors(0, tiling.pitch + lanes):
            flags = first_lanes(lanes, clamp(tile.columns - i, 0, lanes))
            mask.store(row * tiling.pitch + i, select(flags, constant(1.0, mask.dtype), 0.0))

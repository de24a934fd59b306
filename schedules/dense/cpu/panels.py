"""Tiles of an image, converted and laid out so that every tap is a plain offset.

A *panel* holds one cache-sized tile: per channel, a plane for each residue of the stride, with its
halo and padding. Rows of a plane follow each other at one pitch, so a vector may run across rows;
the lanes that fall in the gaps are discarded. Each input is held once, not once per tap. Only taps
that lie far apart get a plane each, since the halo between them would be mostly unused.

A panel of *pixels* has the same planes, with all channels side by side at each place.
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
from ...cpu.vectors import first_lanes, load_some, store_registers, store_some
from ..layer import Axis, Dense, Image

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
    def of_input(cls, axis: Axis, far_apart: int) -> PanelAxis:
        step = axis.stride
        if axis.dilation >= far_apart * step:
            return cls(step, axis.kernel, 0, lambda k: axis.source(0, k))
        places = [k * axis.dilation - axis.before for k in range(axis.kernel)]
        low, high = places[0] // step, places[-1] // step

        def origin(k: Value) -> Value:
            return (k * (axis.dilation % step) + places[0] % step) % step + low * step

        return cls(step, len({place % step for place in places}), high - low, origin)

    @classmethod
    def of_output(cls, axis: Axis, far_apart: int) -> PanelAxis:
        step = axis.stride
        low = (axis.before - axis.reach + 1) // step
        if axis.dilation >= far_apart * step:
            return cls(
                1, axis.kernel, 0, lambda k: ceil_div(-low * step - axis.source(0, k), step) + low
            )
        return cls(1, 1, (axis.before + step - 1) // step - low, lambda _: low)

    def find(self, k: Value, position: Value) -> tuple[Value, Value]:
        """The plane and the place in it, for tap k of tile position 0, which reads `position`."""
        plane = k % self.planes
        return plane, (position - self.origin(plane)) // self.step


def panel_axes(layer: Dense) -> list[PanelAxis]:
    panel_axis = PanelAxis.of_input if layer.gathers_x else PanelAxis.of_output
    return [panel_axis(axis, _FAR_APART[len(layer.geometry.kernel)]) for axis in layer.axes]


class ImageTiling:
    """Cuts the positions of a phase into even tiles of about `size`, in blocks of `block`, for a
    panel of `channels`."""

    def __init__(self, layer: Dense, size: int, block: int, channels: int, pixels: bool) -> None:
        """A tile has `height` by `width` positions, and its rows are `pitch` places apart. `plane`
        counts the places of a plane with its halo, and `flat` those with no rows of halo."""
        self.layer, self.channels, self.pixels = layer, channels, pixels
        self.panel_axes = down, across = panel_axes(layer)
        self.extents = [ceil_div(layer.produced.extent(i), layer.phases[i]) for i in range(2)]
        (rows, columns), lanes = self.extents, cpu().lanes
        # From one place to the next.
        self.step = _pixel_size(channels) if pixels else 1
        size = max(size // block, 1) * block
        even_width = ceil_div(columns, maximum(ceil_div(columns, size), 1))
        self.width = clamp(ceil_div(even_width, block) * block, 1, maximum(columns, 1)).let("width")
        self.pitch = (self.width + across.halo).let("pitch")
        max_height = maximum(constant(size + across.halo) // self.pitch, 1)
        even_height = ceil_div(rows, maximum(ceil_div(rows, max_height), 1))
        self.height = maximum(even_height, 1).let("height")
        self.counts = ceil_div(rows, self.height).let(), ceil_div(columns, self.width).let()
        self.per_image = self.counts[0] * self.counts[1]
        self.count = layer.produced.size(0) * self.per_image
        self.planes = down.planes * across.planes

        def padded(rows: Int) -> Value:
            # Spare room for whole blocks; an odd number of vectors spreads over the cache sets.
            return ((ceil_div(self.pitch * rows + block + lanes, lanes) | 1) * lanes).let()

        self.plane, self.flat = padded(self.height + down.halo), padded(self.height)
        self.panel_size = self.planes * self.plane * (self.step if pixels else channels)

    def offset(self, channel: Value, taps: Sequence[Value], positions: Sequence[Value]) -> Value:
        """Where in the panel a tap of tile position 0 finds its sample."""
        across = self.panel_axes[1]
        (row_plane, row), (column_plane, column) = map(
            PanelAxis.find, self.panel_axes, taps, positions
        )
        place = (row_plane * across.planes + column_plane) * self.plane + row * self.pitch + column
        return place * self.step + channel * (1 if self.pixels else self.planes * self.plane)


class ImageTile:
    """`rows` by `columns` positions from `top` and `left` on. `image` is the batch index."""

    def __init__(self, tiling: ImageTiling, number: Value) -> None:
        self.tiling, place = tiling, number % tiling.per_image
        self.image = (number // tiling.per_image).let()
        self.top = (place // tiling.counts[1] * tiling.height).let()
        self.left = (place % tiling.counts[1] * tiling.width).let()
        self.rows = minimum(tiling.extents[0] - self.top, tiling.height).let()
        self.columns = minimum(tiling.extents[1] - self.left, tiling.width).let()

    def length(self) -> Value:
        return ((self.rows - 1) * self.tiling.pitch + self.columns).let()

    def list_places(self, table: Memory) -> Value:
        """Write each position's distance in the panel from position 0, and return their count."""
        pitch, step = self.tiling.pitch, self.tiling.step
        for row in loop(self.rows):
            for column in loop(self.columns):
                table.store(row * self.columns + column, (row * pitch + column) * step)
        return (self.rows * self.columns).let()

    def mark_positions(self, mask: Memory) -> None:
        """1 at the tile's positions, and 0 in the gaps between its rows and after its end."""
        lanes, pitch = cpu().lanes, self.tiling.pitch
        for row in loop(self.rows):
            for i, _ in _vectors(0, pitch + lanes):
                flags = first_lanes(lanes, clamp(self.columns - i, 0, lanes))
                mask.store(row * pitch + i, select(flags, constant(1.0, mask.dtype), 0.0))

    def pack(self, group: Value, panel: Memory) -> None:
        """Copy what the tile's taps read of one group into `panel`."""
        tiling, gathered = self.tiling, self.tiling.layer.gathered
        (down, across), channels = tiling.panel_axes, tiling.channels
        first, count = group * channels, self.columns + across.halo
        for plane in loop(tiling.planes):
            column = (self.left * across.step + across.origin(plane % across.planes)).let()
            for i in loop(self.rows + down.halo):
                y = ((self.top + i) * down.step + down.origin(plane // across.planes)).let()
                row = ImageRow(gathered, self.image, first, channels, y, column, across.step, count)
                start = ((plane * tiling.plane + i * tiling.pitch) * tiling.step).let()
                if tiling.pixels:
                    row.read_pixels(panel, start, tiling.step)
                else:
                    row.read(panel, start, tiling.planes * tiling.plane)

    def produced_rows(
        self, first: Value, channels: Int, phase: Int = 0
    ) -> Iterator[tuple[Value, ImageRow]]:
        """The tile's rows in the produced image, for `channels` channels from `first` on."""
        produced, (down, across) = self.tiling.layer.produced, self.tiling.layer.phases
        for i in loop(self.rows):
            y = ((self.top + i) * down + phase // across).let()
            x = (self.left * across + phase % across).let()
            yield i, ImageRow(produced, self.image, first, channels, y, x, across, self.columns)


def _pixel_size(channels: int) -> int:
    """An odd number of vectors spreads over the cache sets."""
    lanes = cpu().lanes
    return channels if channels < lanes else (-(-channels // lanes) | 1) * lanes


def _transpose(vectors: Sequence[Value]) -> list[Value]:
    size, rows = len(vectors), list(vectors)
    zipped = [i // 2 + i % 2 * size for i in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = [bundle([rows[i], rows[i + size // 2]]) for i in range(size // 2)]
        rows = [shuffle(pair, half) for pair in pairs for half in (zipped[:size], zipped[size:])]
    return rows


@dataclass(frozen=True)
class ImageRow:
    """`count` columns of one image row, `step` apart from `column` on, for `channels` channels from
    `first` on. `image` is the batch index. Columns outside the image read as zeros."""

    tensor: Image
    image: Value
    first: Value
    channels: Int
    row: Value
    column: Value
    step: int
    count: Value

    def _at(self, channel: Int, i: Int) -> Value:
        column = self.column + i * self.step
        return self.tensor.at(self.image, self.first + channel, self.row, column)

    def _valid(self) -> tuple[Value, Value]:
        """The range of i that lies in the image."""
        begin = ceil_div(maximum(0 - self.column, 0), self.step)
        end = ceil_div(maximum(self.tensor.extent(1) - self.column, 0), self.step)
        end = minimum(end, self.count) * self.tensor.has(0, self.row).cast("int64")
        return minimum(begin, end).let(), end.let()

    def _split(self) -> tuple[Iterator[Value], Iterator[Value]]:
        """Blocks of channels that are transposed whole, and the channels left over."""
        lanes, adjacent = cpu().lanes, self.tensor.stride(1).eq(1)
        blocks = (constant(self.channels) // lanes * adjacent.cast("int64")).let()
        if self.tensor.program.spec.layout != LAST:
            return iter(()), loop(self.channels)
        return (i * lanes for i in loop(blocks)), loop(blocks * lanes, self.channels)

    def read(self, panel: Memory, start: Value, spacing: Value) -> None:
        """Write each channel's samples, then up to a vector of zeros. In the panel, channels are
        `spacing` apart."""
        lanes, load = cpu().lanes, self.tensor.load
        (begin, end), zero = self._valid(), arithmetic().zero().spread(lanes)
        blocks, singles = self._split()
        for c in blocks:
            for v in loop(ceil_div(self.count, lanes)):
                pixels = [
                    choose((i >= begin) & (i < end), lambda: load(self._at(c, i), lanes), zero)
                    for i in (v * lanes + j for j in range(lanes))
                ]
                for j, vector in enumerate(_transpose(pixels)):
                    panel.store(start + (c + j) * spacing + v * lanes, vector)
        for c in singles:
            base = (start + c * spacing).let()
            for v in loop(ceil_div(begin, lanes)):
                panel.store(base + v * lanes, zero)
            for i, some in _vectors(begin, end):
                panel.store(base + i, self._columns(c, i, some))
            for i, _ in _vectors(end, self.count):
                panel.store(base + i, zero)

    def read_pixels(self, panel: Memory, start: Value, spacing: int) -> None:
        """Write the pixels, `spacing` apart and in order, each with zeros up to a whole vector."""
        lanes, tensor, (begin, end) = cpu().lanes, self.tensor, self._valid()

        def clear(low: Int, high: Value) -> None:
            for i in loop(low, high):
                for c, _ in _vectors(0, self.channels):
                    panel.store(start + i * spacing + c, arithmetic().zero().spread(lanes))

        clear(0, begin)
        if tensor.program.spec.layout == LAST:
            for i in loop(begin, end):
                for c, some in _vectors(0, self.channels):
                    pixel = load_some(tensor, self._at(c, i), tensor.stride(1), some, lanes)
                    panel.store(start + i * spacing + c, pixel)
        else:
            for c, channel_count in _vectors(0, self.channels):
                for i, some in _vectors(begin, end):
                    # A lane past the last channel loads no columns, and so is zeros.
                    counts = [select(channel_count > j, some, 0).let() for j in range(lanes)]
                    rows = [self._columns(c + j, i, count) for j, count in enumerate(counts)]
                    for j, pixel in enumerate(_transpose(rows)):
                        with when(some > j):
                            panel.store(start + (i + j) * spacing + c, pixel)
        clear(end, self.count)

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

    def write(self, sample: Callable[[Int, Value], Value]) -> None:
        """Store the samples; `sample(channel, i)` gives a vector of them."""
        lanes, tensor, (_, end) = cpu().lanes, self.tensor, self._valid()
        blocks, singles = self._split()
        for c in blocks:
            for i, some in _vectors(0, end):
                for j, pixel in enumerate(_transpose([sample(c + j, i) for j in range(lanes)])):
                    with when(some > j):
                        tensor.store(self._at(c, i + j), pixel)
        for c in singles:
            for i, some in _vectors(0, end):
                store_some(tensor, self._at(c, i), self._stride(), some, sample(c, i))

    def write_pixels(self, sample: Callable[[Value, Value, Value], Value]) -> None:
        """Store the pixels; `sample(i, channel, some)` gives a vector of one."""
        lanes, tensor, (_, end) = cpu().lanes, self.tensor, self._valid()
        if tensor.program.spec.layout == LAST:
            for i in loop(end):
                for c, some in _vectors(0, self.channels):
                    store_some(tensor, self._at(c, i), tensor.stride(1), some, sample(i, c, some))
            return
        # Channel-first: transpose squares of pixels by channels.
        square = Memory.allocate(arithmetic().dtype, lanes * lanes)
        for c, channel_count in _vectors(0, self.channels):
            for i, some in _vectors(0, end):
                for j in loop(some):
                    square.store(j * lanes, sample(i + j, c, channel_count))
                pixels = [square.load(j * lanes, lanes) for j in range(lanes)]
                store_registers(square, constant(0), bundle(_transpose(pixels)))
                for j in loop(channel_count):
                    row = square.load(j * lanes, lanes)
                    store_some(tensor, self._at(c + j, i), self._stride(), some, row)

    def _stride(self) -> Value:
        return self.tensor.pitch(1) * self.step


def _vectors(begin: Int, end: Int) -> Iterator[tuple[Value, Value]]:
    """Step through a range a vector at a time: each start, and how many lanes are in range."""
    lanes = cpu().lanes
    for v in loop(ceil_div(constant(end) - begin, lanes)):
        i = (v * lanes + begin).let()
        yield i, minimum(end - i, lanes).let()

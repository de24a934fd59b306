"""A tensor's tokens around a tile, in registers. Each is loaded early and converted once."""

from __future__ import annotations

from collections.abc import Mapping

from ...core.formula import TOKENS
from ...tracing.reader import Load
from ...tracing.statements import Variable, choose, when
from ...tracing.tensors import Tensor
from ...tracing.values import Value, bundle, constant, select
from .access import ACCESS_BYTES, Later, access_bytes, fetch, load_words, realign, unpack
from .grid import Form
from .tiles import Tile

# How many rows are on their way from memory, where registers are short.
_LEAD = {Form.BARE: 16, Form.WIDE: 8, Form.SHIFTED: 4, Form.ANY: 16}


class Window:
    """Tokens that are not the sequence's are zeros, or in a chunked tile anything."""

    def __init__(self, tile: Tile, tensor: Tensor, offsets: range) -> None:
        self.tile, self.tensor, self.offsets = tile, tensor, offsets
        self.form = tile.grid.form if tensor.axes == TOKENS else Form.ANY
        self.count = tile.grid.pack if tensor.axes == TOKENS else 1
        self.chunked = tile.grid.chunked and self.form is not Form.ANY
        self.origin, self.pitch = tile.thread.address(tensor, tile.t), tile.thread.pitch(tensor)
        self.started: dict[int, Later] = {}
        self.ready: dict[int, Value] = {}
        if self.chunked:
            self.chunks = self._fetch_chunks()
        else:
            self._start(offsets[0])

    def _address(self, offset: int) -> Value:
        return self.origin + self.pitch * offset

    def _elements(self, offset: int) -> Value:
        at, wanted, size = self._address(offset), self.tile.has(offset), self.tensor.itemsize
        loads = [fetch(self.tensor, at + i * size, 1, wanted) for i in range(self.count)]
        return bundle(load() for load in loads)

    def _fetch_row(self, offset: int) -> Later:
        tensor, at, wanted = self.tensor, self._address(offset).let(), self.tile.has(offset)
        if self.form is not Form.SHIFTED:
            return fetch(tensor, at, self.count, wanted)
        size = access_bytes(tensor, self.count)
        skipped, base = at.cast("int32") & (size - 1), (at & -size).let()
        words = [
            w
            for i in (0, size)
            for w in load_words(tensor, base + i, size, wanted & self.tile.safe)
        ]
        return lambda: choose(
            self.tile.safe,
            lambda: bundle(unpack(realign(words, skipped, tensor, size)[: size // 4], tensor)),
            lambda: self._elements(offset),
        )

    def _fetch_chunks(self) -> Later:
        tile, tensor, offsets = self.tile, self.tensor, self.offsets
        unit, shifted = ACCESS_BYTES // tensor.itemsize, self.form is Form.SHIFTED
        # The offset at which the words begin, once they are shifted.
        first = offsets[0] if shifted else offsets[0] // unit * unit
        at = self._address(first).let()
        skipped = (at.cast("int32") & (ACCESS_BYTES - 1) if shifted else constant(0, "int32")).let()
        start, words = (first - (skipped >> (tensor.itemsize // 2))).let(), []
        for i in range(0, offsets.stop - first + shifted * (unit - 1), unit):
            wanted = self.tile.safe & (start + i < tile.high) & (start + (i + unit) > tile.low)
            if shifted:
                wanted &= start + i < offsets.stop
            chunk = at - skipped.cast("int64") + i * tensor.itemsize
            words += load_words(tensor, chunk, ACCESS_BYTES, wanted)

        def convert() -> Value:
            found = unpack(
                realign(words, skipped, tensor, ACCESS_BYTES) if shifted else words, tensor
            )
            return bundle(found[i - first] for i in offsets)

        return lambda: choose(self.tile.safe, convert, lambda: bundle(map(self._elements, offsets)))

    def _start(self, needed: int) -> None:
        for i in self.offsets:
            if i <= needed + _LEAD[self.form] and i not in self.started:
                self.started[i] = self._fetch_row(i)

    def at(self, span: range) -> Value:
        if self.chunked and not self.ready:
            self.ready = dict(zip(self.offsets, self.chunks(), strict=True))
        for i in span:
            if i not in self.ready:
                self._start(i)
                self.ready[i] = self.started[i]()
        return bundle(self.ready[i] for i in span)


class Windows:
    """A tile's windows on all that it reads, and the convolution's input `u` that they make."""

    def __init__(self, tile: Tile, offsets: range, others: Mapping[Tensor, range]) -> None:
        """`offsets` are those of `u`."""
        self.tile, self.offsets, self.filter = tile, offsets, tile.thread.filter
        wanted = {t.name: (t, span) for t, span in others.items()}
        wanted |= {t.name: (t, offsets) for t in self.filter.inputs}
        self._windows = {name: Window(tile, *what) for name, what in reversed(wanted.items())}
        self._u: dict[int, Value] = {}
        self._begin()

    def loader(self, span: range) -> Load:
        """What has no window yet is loaded where it is needed."""
        tile, operands = self.tile, self.tile.thread.weights.operands
        # Converted out here, since a branch that asks for them first could not share them.
        ready = {n: w.at(span) for n, w in self._windows.items() if span[0] in w.offsets} | operands
        return lambda t: ready[t.name] if t.name in ready else Window(tile, t, span).at(span)

    def _input(self, span: range) -> Value:
        operands = self.tile.thread.weights.operands
        return self.filter.input(
            lambda t: operands[t.name] if t.name in operands else self._windows[t.name].at(span)
        )

    def _begin(self) -> None:
        """Trace `u` as far as the initial state can reach."""
        tile, initial = self.tile, self.tile.batch.initial
        early = self.offsets if tile.grid.chunked else range(self.offsets[0], 0)
        if not early:
            return
        values = self._input(early) if tile.grid.chunked else map(self._masked, early)
        cells = {i: Variable(value) for i, value in zip(early, values, strict=True)}
        with when(~tile.complete):
            for i in early if tile.grid.chunked else ():
                cells[i].set(select(tile.has(i), cells[i].get(), 0.0))
            if not tile.grid.bare:
                with when(initial.given & (tile.low > -tile.history)):
                    before = [i for i in early if i < tile.grid.rows - 1]
                    for i, value in tile.state(initial, before, final=False):
                        cells[i].set(value)
        self._u = {i: cell.get() for i, cell in cells.items()}

    def _masked(self, offset: int) -> Value:
        value = self._input(range(offset, offset + 1))
        # Loads give zeros outside the sequence, but a formula may make something else of them.
        plain = self.filter.spec.formula.before.op == "operand"
        return value if plain else select(self.tile.has(offset), value, 0.0)

    def u(self, span: range, back: int = 0) -> Value:
        for i in span:
            if i - back not in self._u:
                self._u[i - back] = self._masked(i - back)
        return bundle(self._u[i - back] for i in span)

    def z(self, span: range) -> Value:
        return self.tile.thread.weights.preactivation(lambda tap: self.u(span, tap.fixed_delay))

"""Delay lines: the recent past of a signal, so that each sample is loaded and converted once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...core.spec import Spec
from ...tracing.arithmetic import arithmetic
from ...tracing.reader import Load
from ...tracing.statements import Memory, Variable, loop, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, bundle
from ..filter import Filter, Source, Tap
from .isa import cpu
from .vectors import Bank, aligned
from .walk import Strip, Walk

Put = Callable[[Int, Value], None]


def cell_vectors(spec: Spec) -> int:
    """At most how many vectors of scratch the weights and one line take for a cell."""
    return spec.width + 1 + len(spec.formula.operands) + spec.history + min(spec.history, 256)


class Line(ABC):
    def __init__(self, walk: Walk) -> None:
        self.walk, self.history = walk, walk.spec.history
        # Tokens kept: the history, rounded up to whole vectors.
        self.span = walk.window * walk.unit

    @abstractmethod
    def clear(self, cell: Int) -> None: ...

    @abstractmethod
    @contextmanager
    def seeding(self, cell: Int) -> Iterator[Put]:
        """Start from a history, whose column j the body gives with `put(j, value)`."""

    @abstractmethod
    def push(self, cell: Int, fresh: Value, ahead: bool = False) -> Source:
        """Append a block. The result gives the block as each tap sees it: delayed or, with
        `ahead`, advanced from the position `span` tokens back."""


class _RegisterLine(Line):
    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self.bank = Bank(arithmetic().dtype, walk.cells, walk.window, walk.lanes)

    def clear(self, cell: Int) -> None:
        self.bank.clear(cell)

    @contextmanager
    def seeding(self, cell: Int) -> Iterator[Put]:
        walk = self.walk
        if walk.across_channels:
            yield lambda j, value: self.bank.set(cell, j, value)
            return
        staging = Bank(arithmetic().dtype, 1, walk.window, walk.lanes)
        staging.clear(0)
        yield lambda j, value: staging.memory.store(j + (self.span - self.history), value)
        for i in range(walk.window):
            self.bank.set(cell, i, cpu().parted(staging.get(0, i)))

    def push(self, cell: Int, fresh: Value, ahead: bool = False) -> Source:
        window = self.walk.window
        vectors = [*(self.bank.get(cell, i) for i in range(window)), *fresh]
        for i in range(window):
            self.bank.set(cell, i, vectors[len(fresh) + i])

        def seen_by(tap: Tap) -> Value:
            delay = tap.fixed_delay
            first, lane = divmod(delay if ahead else self.span - delay, self.walk.unit)
            starts = range(first, first + len(fresh))
            if lane == 0:
                return bundle(vectors[i] for i in starts)
            return bundle(cpu().align(vectors[i], vectors[i + 1], lane) for i in starts)

        return seen_by


class _MemoryLine(Line):
    """Appends until its buffer is full, then moves the newest `span` tokens to the front."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self.capacity = walk.window + max(min(walk.window, 256), 4 * walk.rows)
        self.memory = aligned(arithmetic().dtype, walk.cells * self.capacity * walk.lanes, "line")
        # The vector of each cell at which its `span` tokens begin.
        self.oldest = Memory.allocate("int64", walk.cells)

    def _offset(self, cell: Int, vector: Int) -> Int:
        return (cell * self.capacity + vector) * self.walk.lanes

    def clear(self, cell: Int) -> None:
        self.oldest.store(cell, 0)
        for i in loop(self.walk.window):
            self.memory.store(self._offset(cell, i), arithmetic().zero().spread(self.walk.lanes))

    @contextmanager
    def seeding(self, cell: Int) -> Iterator[Put]:
        self.clear(cell)
        width, skipped = self.walk.channel_lanes, self.span - self.history
        yield lambda j, value: self.memory.store(
            self._offset(cell, 0) + (j + skipped) * width, value.spread(width)
        )

    def push(self, cell: Int, fresh: Value, ahead: bool = False) -> Source:
        walk, memory, spec = self.walk, self.memory, self.walk.spec
        oldest = Variable(self.oldest.load(cell))
        with when(oldest.get() + (walk.window + len(fresh)) > self.capacity):
            for i in loop(walk.window):
                moved = memory.load(self._offset(cell, oldest.get() + i), walk.lanes)
                memory.store(self._offset(cell, i), moved)
            oldest.set(0)
        origin = oldest.get()
        self.oldest.store(cell, origin + len(fresh))
        for place, item in enumerate(fresh, walk.window):
            memory.store(self._offset(cell, origin + place), item)
        # Taps of one loop body overlap in what they read. The base is kept so that its id is.
        loaded: dict[tuple[int, int], tuple[Int, Value]] = {}

        def seen_by(tap: Tap) -> Value:
            step = -spec.dilation if ahead else spec.dilation
            fixed = tap.offset * step + (self.history if ahead else self.span - self.history)
            start = self._offset(cell, origin) + tap.base * (step * walk.channel_lanes)
            tokens = [fixed + i * walk.unit for i in range(len(fresh))]
            for token in tokens:
                if (id(tap.base), token) not in loaded or isinstance(tap.base, int):
                    value = memory.load(start + token * walk.channel_lanes, walk.lanes)
                    loaded[id(tap.base), token] = tap.base, value
            return bundle(loaded[id(tap.base), token][1] for token in tokens)

        return seen_by


def new_line(walk: Walk) -> Line:
    return _RegisterLine(walk) if walk.narrow else _MemoryLine(walk)


class Convolver:
    """A strip's weights, converted and laid out for its vectors, and its line of inputs."""

    def __init__(self, walk: Walk, filter_: Filter) -> None:
        self.walk, self.filter, self.width = walk, filter_, walk.spec.width
        # After the taps and the bias.
        self.places = {t.name: self.width + 1 + i for i, t in enumerate(filter_.per_channel)}
        count = self.width + 1 + len(self.places)
        self.bank = Bank(arithmetic().dtype, walk.cells, count, walk.channel_lanes)
        self.line = new_line(walk)

    def load_weights(self, strip: Strip) -> None:
        for cell, channels in strip.cells():
            if self.walk.narrow and not self.walk.across_channels:
                for tap in self.walk.taps:
                    self.bank.set(cell, tap.index, self.filter.weights_of(channels)(tap))
            else:
                channels.load_columns(self.filter.weight, 0, self.width, self._setter(cell))
            self.bank.set(cell, self.width, self.filter.bias_of(channels))
            for tensor in self.filter.per_channel:
                self.bank.set(cell, self.places[tensor.name], channels.load(tensor, 0, 0))

    def _setter(self, cell: Int) -> Put:
        return lambda k, value: self.bank.set(cell, k, value)

    def held(self, cell: Int, index: Int) -> Value:
        return self.bank.get(cell, index)

    def push(self, cell: Int, fresh: Value) -> Source:
        return self.line.push(cell, fresh)

    def weights(self, cell: Int) -> Source:
        return lambda tap: self.held(cell, tap.index)

    def loader(self, cell: Int, load: Load, early: Sequence[Tensor]) -> Load:
        """Per-channel operands come from the bank. `early` tensors are loaded here, once."""
        loaded = {tensor.name: load(tensor) for tensor in early}

        def operand(tensor: Tensor) -> Value:
            if tensor.name in self.places:
                return self.held(cell, self.places[tensor.name])
            return loaded[tensor.name] if tensor.name in loaded else load(tensor)

        return operand

    def preactivation(self, cell: Int, like: Value, sample: Source) -> Value:
        bias = self.held(cell, self.width).like(like)
        return self.filter.preactivation(self.walk.taps, bias, self.weights(cell), sample)

    def convolve(self, cell: Int, load: Load, audible: Condition = True) -> Value:
        """The output for the next tokens, which `load` gives."""
        load = self.loader(cell, load, self.filter.per_token)
        u = self.filter.input(load)
        z = self.preactivation(cell, u, self.push(cell, u))
        return self.filter.output(z, load, audible)

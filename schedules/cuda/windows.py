"""A tensor's tokens around a tile, in registers. Each is loaded early and converted once.

With SHIFTED alignment, tokens start anywhere in an access, and `realign` drops the bytes before.
"""

from __future__ import annotations

from collections.abc import Mapping

from ...tracing.statements import Variable, choose, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Int, Value, bundle, constant, select
from ..convolution import Elements, Tap
from .access import Pending, access_bytes, fetch, load_words, realign, unpack
from .grid import Alignment
from .isa import ACCESS_BYTES
from .tiles import Tile

# How many tokens are on their way from memory, where registers are short.
_TOKENS_IN_FLIGHT = {Alignment.WIDE: 8, Alignment.SHIFTED: 4, Alignment.ANY: 16}
# The same in a plain kernel, which has no code for optional tensors and so more registers to spare.
_PLAIN_TOKENS_IN_FLIGHT = 16


class Window:
    """The tensor at some `offsets` of a tile, and `skipped` elements on.

    Tokens that are not the sequence's are zeros or, where one access has several, anything.
    """

    def __init__(self, tile: Tile, tensor: Tensor, offsets: range, skipped: Int = 0) -> None:
        self.tile = tile
        self.tensor = tensor
        self.offsets = offsets
        self.alignment = tile.grid.alignment if tensor.is_like_x else Alignment.ANY
        self.channels = tile.grid.vector_size if tensor.is_like_x else 1
        self.skipped_bytes = skipped * tensor.itemsize
        # False where the tensor is a part of a split, and the thread's channels are not in it.
        self.covered = tile.thread.covered_by(tensor)
        self.in_flight = (
            _PLAIN_TOKENS_IN_FLIGHT if tile.grid.is_plain else _TOKENS_IN_FLIGHT[self.alignment]
        )
        self.started: dict[int, Pending] = {}
        self.ready: dict[int, Value] = {}
        self.all_at_once: Pending | None = None
        if tile.grid.accesses_tokens and tensor.is_like_x:
            self.all_at_once = self._fetch_all()
        else:
            self._start_up_to(offsets[0])

    def _address(self, offset: int) -> Value:
        return self.tile.address(self.tensor, offset) + self.skipped_bytes

    def _is_wanted(self, offset: int) -> Condition:
        return self.tile.has(offset) & self.covered

    def _element_by_element(self, offset: int) -> Value:
        at, size = self._address(offset), self.tensor.itemsize
        wanted = self._is_wanted(offset)
        started = [fetch(self.tensor, at + i * size, 1, wanted) for i in range(self.channels)]
        return bundle(pending() for pending in started)

    def _fetch_token(self, offset: int) -> Pending:
        tensor, at, wanted = self.tensor, self._address(offset).let(), self._is_wanted(offset)
        if self.alignment is not Alignment.SHIFTED:
            return fetch(tensor, at, self.channels, wanted)
        # The aligned accesses that the channels lie in, which are one more than they fill.
        size = access_bytes(tensor, self.channels)
        skipped_bytes = at.cast("int32") & (size - 1)
        boundary = (at & -size).let()
        token_bytes = self.channels * tensor.itemsize
        words = []
        for i in range(0, token_bytes + size, size):
            words += load_words(boundary + i, size // 4, self.tile.is_safe & wanted)
        return lambda: choose(
            self.tile.is_safe,
            lambda: bundle(
                unpack(realign(words, skipped_bytes, tensor, size)[: token_bytes // 4], tensor)
            ),
            lambda: self._element_by_element(offset),
        )

    def _fetch_all(self) -> Pending:
        """All offsets of a channel-first row, by the aligned accesses that they lie in."""
        tile, tensor, offsets = self.tile, self.tensor, self.offsets
        per_access = ACCESS_BYTES // tensor.itemsize
        is_shifted = self.alignment is Alignment.SHIFTED
        # The offset at which the words begin, once they are shifted.
        first = offsets[0] if is_shifted else offsets[0] // per_access * per_access
        at = self._address(first).let()
        skipped_bytes = (
            (at.cast("int32") & (ACCESS_BYTES - 1)).let() if is_shifted else constant(0, "int32")
        )
        # The offset at which they begin as loaded.
        loaded_from = (first - (skipped_bytes >> (tensor.itemsize.bit_length() - 1))).let()
        words = []
        # A shift can be up to one element short of an access. Only accesses that overlap the
        # sequence are loaded.
        for i in range(0, offsets.stop - first + (per_access - 1 if is_shifted else 0), per_access):
            wanted = (
                tile.is_safe
                & (loaded_from + i < tile.high)
                & (loaded_from + (i + per_access) > tile.low)
            )
            if is_shifted:
                wanted &= loaded_from + i < offsets.stop
            address = at - skipped_bytes.cast("int64") + i * tensor.itemsize
            words += load_words(address, ACCESS_BYTES // 4, wanted & self.covered)

        def convert() -> Value:
            shifted = realign(words, skipped_bytes, tensor, ACCESS_BYTES) if is_shifted else words
            elements = unpack(shifted, tensor)
            return bundle(elements[offset - first] for offset in offsets)

        return lambda: choose(
            tile.is_safe, convert, lambda: bundle(map(self._element_by_element, offsets))
        )

    def _start_up_to(self, needed: int) -> None:
        for offset in self.offsets:
            if offset <= needed + self.in_flight and offset not in self.started:
                self.started[offset] = self._fetch_token(offset)

    def at(self, span: range) -> Value:
        if self.all_at_once and not self.ready:
            self.ready = dict(zip(self.offsets, self.all_at_once(), strict=True))
        for offset in span:
            if offset not in self.ready:
                self._start_up_to(offset)
                self.ready[offset] = self.started[offset]()
        return bundle(self.ready[offset] for offset in span)


class Windows:
    """A tile's windows on all that it reads, and the convolution's input u, which they make.

    z is there at `outputs`, where `others` are read too. u is there at `samples`, or else at all of
    `tile.offsets`. An earlier step may have left it at other offsets, as `u`.
    """

    def __init__(
        self,
        tile: Tile,
        outputs: range,
        others: list[Tensor],
        samples: range | None = None,
        u: Mapping[int, Value] | None = None,
    ) -> None:
        self.tile = tile
        self.convolution = convolution = tile.grid.convolution
        wanted: Mapping[str, tuple[Tensor, range]] = {
            **{tensor.name: (tensor, outputs) for tensor in others},
            **{tensor.name: (tensor, samples or tile.offsets) for tensor in convolution.inputs},
        }
        self._windows = {name: Window(tile, *what) for name, what in reversed([*wanted.items()])}
        self._token_taps = []
        if taps := convolution.token_taps:
            for tap in tile.visits.weights.taps:
                skipped = convolution.tap_offset(taps, tile.thread.channels.first, tap)
                # The gradient at a sample needs those of earlier outputs too.
                viewers = range(outputs.start - len(u or ()), outputs.stop)
                self._token_taps.append(Window(tile, taps, viewers, skipped))
        self._u = self._early_u() if u is None else dict(u)

    def _elements(self, ready: Mapping[str, Value], span: range) -> Elements:
        """What is not `ready` is loaded where it is needed."""
        tile, thread = self.tile, self.tile.thread
        known = {**ready, **tile.visits.weights.operands}

        def load(tensor: Tensor) -> Value:
            return (
                known[tensor.name] if tensor.name in known else Window(tile, tensor, span).at(span)
            )

        if thread.group_sum:
            return Elements(load, thread.channels.first, thread.group_sum)
        return Elements(load, thread.channels.first)

    def elements(self, span: range) -> Elements:
        # Converted out here, since a branch that asks for them first could not share them.
        windows = self._windows.items()
        return self._elements({n: w.at(span) for n, w in windows if span[0] in w.offsets}, span)

    def token_tap(self, tap: Tap, span: range) -> Value:
        return self._token_taps[tap.offset].at(span)

    def _input(self, span: range) -> Value:
        ready = {t.name: self._windows[t.name].at(span) for t in self.convolution.inputs}
        return self.convolution.input(self._elements(ready, span))

    def _early_u(self) -> dict[int, Value]:
        """Compute u early at the offsets that may need mending: those before the tile or, where one
        access has several tokens, all of them. Other sequences' tokens become zeros, and the
        initial state supplies those just before this sequence. `seen_by` computes the rest on
        demand."""
        tile, batch = self.tile, self.tile.thread.batch
        if tile.grid.accesses_tokens:
            early = tile.offsets
            values = list(self._input(early))
        else:
            early = range(tile.offsets.start, 0)
            values = [self._masked_input(offset) for offset in early]
        u = {offset: Variable(value) for offset, value in zip(early, values, strict=True)}
        with when(~tile.has_all):
            for offset in early if tile.grid.accesses_tokens else ():
                u[offset].set(select(tile.has(offset), u[offset].get(), 0.0))
            if batch and not self.convolution.spec.lookahead:
                with when(batch.initial.given & (tile.low > -batch.history)):
                    # The state lies before the sequence's first token, which is at most the tile's
                    # last.
                    reached = [offset for offset in early if offset < tile.grid.rows - 1]
                    for offset, value in tile.state(batch, batch.initial, reached, is_final=False):
                        u[offset].set(value)
        return {offset: variable.get() for offset, variable in u.items()}

    def _masked_input(self, offset: int) -> Value:
        value = self._input(range(offset, offset + 1))
        # Loads give zeros outside the sequence, but a formula may make something else of them.
        return value if self.convolution.input_is_x else select(self.tile.has(offset), value, 0.0)

    def seen_by(self, tap: Tap, span: range) -> Value:
        """The samples of u that this tap multiplies, for the outputs of `span`."""
        return bundle(self.u(offset - tap.fixed_delay) for offset in span)

    def u(self, offset: int) -> Value:
        if offset not in self._u:
            self._u[offset] = self._masked_input(offset)
        return self._u[offset]

    def z(self, span: range) -> Value:
        return self.tile.visits.weights.preactivation(
            lambda tap: self.seen_by(tap, span), lambda tap: self.token_tap(tap, span)
        )

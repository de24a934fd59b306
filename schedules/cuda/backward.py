"""The backward pass on a GPU.

    each thread holds its channels' weights, and their sums
    for each visit to one of its tiles:
        compute z and g for its first `history` tokens, unless the visit before has left them
        for each further token, up to the end of the halo after the tile:
            compute z and g, and add to the sums
            compute du for the token `history` earlier, and store the gradients there
    the block adds up its threads' sums, and leaves them
    a second launch adds up the blocks' sums, and a third gives dinitial_states

Special cases:
    no options, or unaligned tensors               kernels of their own, see `grid.each_grid`
    sums over channels of unaligned tensors        the generic schedule
    sums over rows that do not fit a block         the generic schedule
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...tracing.statements import Memory, Variable, branches, when
from ...tracing.tensors import Channels, Stage, Tensor
from ...tracing.values import Value, all_of, bundle, constant, select, unravel
from ..backward import Backward
from ..convolution import Tap
from ..space import Knobs
from .access import write
from .grid import Grid, Place, each_grid, layout_space
from .partials import Partials
from .ptx import barrier
from .stages import run_stage
from .tiles import Halo, Thread, Tile, Tokens, Visits
from .windows import Windows

space = layout_space


def schedule(backward: Backward, knobs: Knobs) -> None:
    inputs = [*backward.convolution.per_token, *backward.douts]
    # A thread that writes dinitial_states would add up every sum over channels by itself.
    suits = ~(backward.dinitial.given & bool(backward.program.definition.group_sums))
    for grid in each_grid(
        backward.convolution, knobs, inputs, backward.token_gradients, backward.decline, suits
    ):
        _launch(backward, grid, inputs)


def _launch(backward: Backward, grid: Grid, inputs: list[Tensor]) -> None:
    """On the host: all the launches for one grid. `partials` has a row of sums for each chunk."""
    program, history, field = backward.program, backward.spec.history, backward.program.field
    partials = Partials(program, lambda: backward.sum_count * field("D"))

    def kernel(block: Value, number: Value) -> None:
        place = grid.place(block, number)
        batch = None if grid.is_plain else backward.batch
        # The whole row may be read, from `start`, and is to be computed, from `begin`.
        thread = Thread(place, Tokens(start=0, begin=0, end=field("L")), batch)
        sums = [Variable(thread.channels.zero()) for _ in range(backward.sum_count)]
        carried = _Carried() if grid.tiles_adjoin and 0 < history <= grid.rows else None
        for tile in Visits(thread, inputs, backward.token_gradients, Halo(history, history)):
            _Gradients(backward, tile, sums, carried).compute()
        _leave_sums(place, sums, partials)

    def store_total(column: Value, total: Value) -> None:
        channel, number = unravel(column, field("D"))
        backward.store_sum(Channels(channel), number, total)

    def dinitial(n: Value, channels: Channels, j: Value) -> None:
        backward.batch.reader().write("dinitial_states", n, channels.first, j)

    def zero_taps(row: Value, head: Channels, column: Value) -> None:
        assert backward.dtaps
        k, t = unravel(column, backward.spec.width)
        backward.dtaps.store(backward.dtaps.offset(row, t, head.first, k), head.zero())

    chunks_per_row = grid.share_chunk_sizes()
    partials.reserve(field("B") * chunks_per_row)
    if backward.dtaps and not grid.is_plain:
        # Visits skip padding, so its dtaps are zeroed beforehand.
        size = backward.spec.width
        run_stage(
            program,
            Stage("dtaps", lambda: (field("B"), field("heads"), field("L") * size), zero_taps),
        )
    grid.launch("backward", grid.blocks, kernel)
    partials.add_up(store_total)
    states = Stage(
        "dinitial",
        extents=lambda: (backward.batch.count, field("D"), history),
        body=dinitial,
        wanted=lambda: backward.dinitial.given,
    )
    if not program.definition.group_sums:
        run_stage(program, states)


def _by_offset(span: range, value: Value) -> dict[int, Value]:
    """A span of one token has an item for each channel, and a longer one an item for each token."""
    return {span[0]: value} if len(span) == 1 else dict(zip(span, value, strict=True))


class _Carried:
    """What a visit leaves to the next one, if that `continues` the same sequence: u, g and z at the
    offsets that they share, by the next one's count."""

    def __init__(self) -> None:
        self.continues = Variable(constant(False, "bool"))
        self.u: dict[int, Variable] = defaultdict(Variable)
        self.g: dict[int, Variable] = defaultdict(Variable)
        self.z: dict[int, Variable] = defaultdict(Variable)


class _Gradients:
    """One visit to a tile. Its tokens need g in its halo. Without `carried`, the next tile computes
    that again."""

    def __init__(
        self, backward: Backward, tile: Tile, sums: list[Variable], carried: _Carried | None
    ) -> None:
        self.backward = backward
        self.tile = tile
        self.sums = sums
        self.carried = carried
        self.weights = tile.visits.weights
        self.history = history = backward.spec.history
        lookahead = backward.spec.lookahead
        # The tokens whose g reaches the tile's du.
        self.viewers = range(-lookahead, tile.grid.rows + history - lookahead)
        self.tensors = [*backward.douts, *backward.convolution.per_token]
        self.g: dict[int, Value] = {}
        self.z: dict[range, Value] = {}
        ends_within_reach = tile.high < tile.grid.rows + history
        self.reaches_final = (backward.dfinal.given & ends_within_reach).let()

    def compute(self) -> None:
        tile, rows, carried = self.tile, self.tile.grid.rows, self.carried
        if carried:
            self._resume(carried)
        else:
            self.windows = Windows(tile, self.viewers, self.tensors)
        waiting = tile.spans(0, rows)
        for span in [*tile.spans(self.viewers.start, 0), *tile.spans(0, self.viewers.stop)]:
            if span[0] in self.g:
                continue
            self._compute_g(span)
            if span[0] >= 0 and (carried or span[0] < rows):
                self._add_to_filter(span)
            while waiting and waiting[0][-1] + (self.viewers.stop - rows) <= span[-1]:
                self._compute_du(waiting.pop(0))
        if carried:
            self._leave(carried, rows)
            carried.continues.set(self._goes_on_to(rows))

    def _resume(self, carried: _Carried) -> None:
        """Take the first viewers from the visit before, or else compute them."""
        tile, history = self.tile, self.history
        first, others = self.viewers[:history], self.viewers[history:]
        with when(~carried.continues.get()):
            self.windows = Windows(tile, first, self.tensors, samples=range(-history, history))
            for span in tile.spans(first.start, first.stop):
                self._compute_g(span)
                if span[0] >= 0:
                    self._add_to_filter(span)
            self._leave(carried, 0)
        self.g = {offset: g.get() for offset, g in carried.g.items()}
        self.z = {range(offset, offset + 1): z.get() for offset, z in carried.z.items()}
        u = {offset: u.get() for offset, u in carried.u.items()}
        self.windows = Windows(tile, others, self.tensors, tile.offsets[2 * history :], u)

    def _leave(self, carried: _Carried, start: int) -> None:
        """For a visit that begins at the offset `start`."""
        for offset in range(self.history):
            carried.u[offset].set(self.windows.u(start + offset))
        for offset in self.viewers[: self.history]:
            carried.g[offset].set(self.g[start + offset])
            if self.backward.operands_need_z:
                carried.z[offset].set(self.z[range(start + offset, start + offset + 1)])

    def _goes_on_to(self, offset: int) -> Value:
        """Whether the thread's next visit begins where this tile ends, in the same sequence, and
        owns the token at `offset`."""
        tile, rows = self.tile, self.tile.grid.rows
        is_same = all_of(tile.has(each) for each in range(rows, offset + 1))
        return tile.owns_all & is_same & (tile.t + offset < tile.visits.stop)

    def _compute_g(self, span: range) -> None:
        """Put the span's g in `self.g`, as zeros for tokens of other sequences."""
        backward, tile, windows = self.backward, self.tile, self.windows
        # The sums need u too, so it is traced outside the branch that needs z.
        for tap in self.weights.taps:
            windows.seen_by(tap, span)
        if backward.operands_need_z:
            self.z[span] = windows.z(span)
        g = backward.g(self.z.get(span, lambda: windows.z(span)), windows.elements(span))
        # Broadcast to the shape of the span's samples.
        g = g.like(windows.seen_by(Tap(backward.spec, 0, 0), span))
        masked = {offset: Variable(value) for offset, value in _by_offset(span, g).items()}
        # A visit that has all of the span leaves it as it is.
        with when(~tile.has_all if len(span) > 1 else ~constant(tile.has(span[0]), "bool")):
            for offset, variable in masked.items():
                variable.set(select(tile.has(offset), variable.get(), 0.0))
        self.g |= {offset: variable.get() for offset, variable in masked.items()}

    def _owned(self, span: range) -> Iterator[int]:
        """Each offset, in a branch for where the visit owns it. A whole tile needs only one. A
        visit also adds up the tokens whose g it leaves to the next."""
        if span[0] >= self.tile.grid.rows:
            with when(self._goes_on_to(span[0])):
                yield span[0]
            return
        for owns_all in branches(len(span) > 1 and self.tile.owns_all):
            for offset in span:
                with when(owns_all or self.tile.owns(offset)):
                    yield offset

    def _add_to_filter(self, span: range) -> None:
        backward, bias = self.backward, self.sums[self.backward.spec.width]
        for offset in self._owned(span):
            for tap, total in zip(self.weights.taps, self.sums, strict=False):
                u = self.windows.seen_by(tap, range(offset, offset + 1))
                total.set(backward.add_to_weight(total.get(), self.g[offset], u))
                if backward.dtaps:
                    self._store_token_tap(backward.dtaps, tap, offset, self.g[offset] * u)
            bias.set(backward.add_to_bias(bias.get(), self.g[offset]))

    def _store_token_tap(self, dtaps: Tensor, tap: Tap, offset: int, products: Value) -> None:
        thread, convolution = self.tile.thread, self.backward.convolution
        assert thread.group_sum
        head_size = convolution.head_size
        total = thread.group_sum(products, head_size)
        within = convolution.tap_offset(dtaps, thread.channels.first, tap) * dtaps.itemsize
        address = self.tile.address(dtaps, offset) + within
        write(dtaps, address, total, thread.group_sum.is_first_in(head_size))

    def _compute_du(self, span: range) -> None:
        """Compute the span's du, and from it the gradients of x and of the operands. A tap's
        *viewers* are the tokens that see the span through it, and du is the sum of their g times
        the taps."""
        backward, tile, weights = self.backward, self.tile, self.weights

        def viewers(tap: Tap) -> range:
            return range(span.start + tap.fixed_delay, span.stop + tap.fixed_delay)

        total = backward.du(
            weights.taps,
            like=bundle(self.g[offset] for offset in span),
            weight=weights.of,
            viewer_g=lambda tap: bundle(self.g[offset] for offset in viewers(tap)),
            viewer_tap=lambda tap: self.windows.token_tap(tap, viewers(tap)),
        )
        du = {offset: Variable(value) for offset, value in _by_offset(span, total).items()}
        # A sequence's last samples are also its final state, so they take that gradient too.
        if batch := tile.thread.batch:
            with when(self.reaches_final):
                for offset, value in tile.state(batch, backward.dfinal, span, is_final=True):
                    du[offset].add(value)
        total = bundle(variable.get() for variable in du.values())
        found = backward.operand_gradients(total, self.z.get(span), self.windows.elements(span))
        for tensor in backward.token_gradients:
            tile.store(tensor, span, found[tensor.name])
        # Both lists leave out the bias, which `_add_to_filter` sums with the taps.
        operand_sums = self.sums[backward.spec.width + 1 :]
        for tensor, sum_ in zip(backward.channel_gradients[1:], operand_sums, strict=True):
            terms = _by_offset(span, found[tensor.name])
            for offset in self._owned(span):
                sum_.set(backward.add_to_operand(tensor, sum_.get(), terms[offset]))


def _leave_sums(place: Place, sums: list[Variable], partials: Partials) -> None:
    """Add up the sums of the threads along the tokens, in their order, through shared memory. The
    block's totals go to its chunk's row of `partials`."""
    grid, field = place.grid, place.grid.program.field
    chunk = place.row * field("chunks_per_row") + place.chunk
    if grid.token_threads == 1:
        own = grid.layout.first_channel(place.channel_range, place.along_channels, grid.threads)
        with when(own < field("D")):
            for number, total in enumerate(sums):
                for j, item in enumerate(total.get()):
                    partials.store(chunk, number * field("D") + own + j, item)
        return
    # Each thread along the tokens has a row, with the block's channels for each of the sums.
    block_channels = grid.channel_threads * grid.vector_size
    row_size = len(sums) * block_channels
    # An odd pitch spreads the rows over the banks.
    pitch = row_size | 1
    shared = Memory.allocate("float32", grid.token_threads * pitch, "sums", "shared")
    own_start = place.along_tokens * pitch + place.along_channels * grid.vector_size
    for number, total in enumerate(sums):
        for j, item in enumerate(total.get()):
            shared.store(own_start + (number * block_channels + j), item)
    barrier()
    for first_entry in range(0, row_size, grid.threads):
        entry = (place.thread + first_entry).cast("uint32").let()
        channel_in_thread, owner, sum_number = (
            i.cast("int64") for i in unravel(entry, grid.vector_size, grid.channel_threads)
        )
        channel = (
            grid.layout.first_channel(place.channel_range, owner, grid.channel_threads)
            + channel_in_thread
        )
        with when((entry < row_size) & (channel < field("D"))):
            first, *others = (
                shared.load(entry.cast("int64") + row * pitch) for row in range(grid.token_threads)
            )
            partials.store(chunk, sum_number * field("D") + channel, sum(others, first))

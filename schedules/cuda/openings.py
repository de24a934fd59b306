"""A request's opening on a GPU: its states, and the outputs of its first tokens or of all.

    a block takes one request, and a thread some of its channels
    look the request up, once for the block
    load the history from its state
    write the states that need samples from elsewhere
    for each few tokens:
        start their loads
        for each: store its sample in the new state; sum the taps, finish, store

With drafts, a token's window is not the tokens before it, and is loaded for each one.

A token's *window* is its own sample and the `history` before it, or for a draft, its ancestors'.
Positions count from the request's first token, so the negative ones are in the old state, with -1
the newest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...tracing.reader import Known
from ...tracing.statements import Variable, branches, loop, otherwise, until, when
from ...tracing.tensors import Channels, Tensor
from ...tracing.values import (
    Condition,
    Int,
    Value,
    all_of,
    bundle,
    ceil_div,
    constant,
    minimum,
    select,
    unravel,
)
from ..convolution import AtToken, Elements, Tap
from ..serving import Serving
from ..steps import Request, Step, Write
from .access import (
    ChannelVector,
    Pending,
    address_of,
    aligned,
    fetch,
    has_short_steps,
    join_columns,
    packed,
    split_columns,
    write,
)
from .decode import has_aligned_operands
from .groups import ChannelLayout, WarpSums
from .ptx import advanced
from .requests import Facts, look_up, preloading_reader
from .runs import Runs
from .trees import Tree
from .weights import Weights, fetch_weights

# Aligned openings count channels, tokens and columns in 32 bits, up to this.
_MAX_INDEX = 1 << 30
_MAX_PACKED_COLUMNS = 4


@dataclass(frozen=True)
class Openings:
    """The blocks that serve every request's opening."""

    step: Step
    # The channels of one thread, and whether one access takes them in every tensor but the states.
    size: int
    is_aligned: bool
    threads: int
    # The tokens whose loads start together.
    rows: int
    has_drafts: bool = False
    # How many tokens an opening has, if other blocks take the rest.
    limit: Callable[[Request], Value] | None = None

    @property
    def layout(self) -> ChannelLayout:
        return ChannelLayout(self.step.convolution, self.size)

    @property
    def _channel_ranges(self) -> Value:
        return ceil_div(self.step.program.field("D"), self.layout.channels_of(self.threads))

    @property
    def blocks(self) -> Value:
        return self.step.count * self._channel_ranges

    @property
    def known(self) -> dict[str, Known]:
        if isinstance(self.step, Serving) and not self.has_drafts:
            drafts = self.step.drafts
            return self.step.absent([t.name for t in (*drafts.tensors, drafts.window_slots)])
        return {}

    @property
    def index_type(self) -> str:
        return "int32" if self.is_aligned else "int64"

    @property
    def is_packed(self) -> bool:
        """Whether a state has just the history, with each channel's columns adjacent. SGLang, whose
        calls have drafts, keeps them so. Other aligned openings need the channels adjacent."""
        return self.is_aligned and self.has_drafts and 0 < self.step.history <= _MAX_PACKED_COLUMNS

    @property
    def suits_call(self) -> Value:
        """On the host, for aligned openings."""
        step, field = self.step, self.step.program.field

        def suits(pool: Tensor) -> Value:
            if self.is_packed:
                return packed(pool, step.history, self.size) & field("C").eq(step.history)
            return aligned(pool, 1, self.size) & has_short_steps(pool, 2)

        return all_of(
            [
                *map(suits, step.pools),
                # No engine's GPU call has one, and its address would take a register too many.
                *(~residual.given for residual in step.convolution.residual),
                has_aligned_operands(step, self.size),
                self.layout.fits,
                *(field(size) < _MAX_INDEX for size in ("D", "L", "C")),
                *(has_short_steps(t, t.axes.index("L")) for t in step.per_token),
            ]
        )

    def run(self, block: Value, thread: Value) -> None:
        """One thread of a block, which takes one range of channels of one request. `look_up` has
        the first warp compute `_facts`, and shares them with the block."""

        def place() -> tuple[Value, Value]:
            """The range of channels, and the request."""
            part, number = unravel(block.cast("uint32"), self._channel_ranges.cast("uint32"))
            return part.cast("int64").let(), number.cast("int64").let()

        tree = None
        if isinstance(self.step, Serving) and self.has_drafts:
            tree = Tree(self.step, place()[1], thread, self.layout.running(self.threads))
        facts = look_up(
            self.step, thread, lambda known: self._facts(*place(), known, tree), self.is_aligned
        )
        channel_range = facts("channel_range").cast("int64")
        if tree:
            tokens = select(facts("live"), facts("tokens"), 0).cast("int64").let()
            tree.find_ancestors(tokens, writes_parents=channel_range.eq(0))
        first = self.layout.first_channel(channel_range, thread, self.threads)
        with when(first < self.step.program.field("D")):
            _Opening(self, facts, ChannelVector(first, self.size), thread, tree).serve()

    def _facts(
        self, channel_range: Value, number: Value, known: dict[str, Known], tree: Tree | None
    ) -> Facts:
        """What a block needs of its request. `source` is the address of the old state, which counts
        if `has_state`, and `column{j}` has its jth oldest sample of the history. The first
        `leading_zeros` outputs are zeroed. The positions from `first_kept` to before `upto` are
        stored in the new state as they pass, unless the request `writes_apart`. One that is not
        `live` is skipped. A tensor's name gives its address at the first token, or new state.

        `number` is the request's, and `known` has the values that have been loaded already."""
        step = self.step
        reader = preloading_reader(step, number, self.known | known, tree.tables if tree else None)
        request = step.request(number, reader)
        tokens = minimum(request.length, self.limit(request)) if self.limit else request.length
        # The first new state: the `count` samples before the position `upto` go to the columns
        # before `stop`. `ring` is negative unless the columns are a ring buffer.
        state = Write(request, number=0)
        # Whether there is one new state, and all its samples pass through this thread's registers
        # and fit in the pool's C columns.
        is_at_hand = request.writes.eq(1) & (request.ring < 0) & (state.upto <= tokens)
        is_at_hand &= (state.upto - state.count >= -step.history) & (
            state.count <= step.program.field("C")
        )
        if self.is_packed:
            is_at_hand &= state.count.eq(step.history) & state.stop.eq(step.history) & state.wanted
        indices = {
            "channel_range": channel_range,
            "tokens": tokens,
            "leading_zeros": minimum(request.leading_zeros, tokens),
            "first_kept": select(is_at_hand & state.wanted, state.upto - state.count, state.upto),
            "upto": state.upto,
        }
        for j in range(step.history):
            indices[f"column{j}"] = request.read("column", request.past + (j - step.history))
        facts = {name: index.cast(self.index_type) for name, index in indices.items()}
        facts |= {"number": number, "row": request.row, "start": request.start}
        facts |= {"live": request.live, "has_state": ~request.empty, "writes_apart": ~is_at_hand}
        facts["refused"] = constant(request.refused, "bool")
        facts["source"] = address_of(step.pool, step.pool.offset(request.source))
        # The column that position 0 would have. A packed state is written whole, from its start.
        first_column = 0 if self.is_packed else state.stop - state.upto
        for pool in step.pools:
            facts[pool.name] = address_of(pool, pool.offset(state.target, 0, first_column))
        for tensor in step.per_token:
            facts[tensor.name] = address_of(tensor, tensor.locate(request.row, 0, request.start))
        if tree:
            windows = tree.drafts.windows
            if self.is_packed:
                facts["windows_are_packed"] = packed(windows, step.history, self.size)
            facts[windows.name] = address_of(
                windows, windows.offset(tree.drafts.window_slot(request))
            )
        return facts


def _picked(index: Value, choices: list[Value], first: int) -> Value:
    """The choices have the indices from `first` on. The last one serves any other index too."""
    found = choices[-1]
    for number, choice in enumerate(choices[:-1], first):
        found = select(index.eq(number), choice, found)
    return found


class _Columns:
    """A thread's channels in one row of a tensor, by their index on its last axis: a token's
    position, or a state's column. `row` is the address of channel 0 there."""

    def __init__(
        self, tensor: Tensor, row: Value, channels: ChannelVector, is_aligned: bool
    ) -> None:
        self.tensor = tensor
        self.count = channels.count if tensor.has_channels else 1
        self.is_aligned = is_aligned
        self.first = row
        if tensor.has_channels:
            self.channel_bytes = tensor.stride(tensor.channel_axis) * tensor.itemsize
            self.first = (
                advanced(row, channels.first, tensor.itemsize)
                if is_aligned
                else (row + channels.first * self.channel_bytes).let()
            )

    def _accesses(self, index: Int) -> list[tuple[Value, int]]:
        """The address of each, and how many channels it takes."""
        pitch = self.tensor.stride(len(self.tensor.axes) - 1) * self.tensor.itemsize
        if self.is_aligned:
            return [(advanced(self.first, index, pitch), self.count)]
        at = (self.first + constant(index).cast("int64") * pitch).let()
        return [(at + self.channel_bytes * i if i else at, 1) for i in range(self.count)]

    def fetch(self, index: Int, wanted: Condition = True) -> Pending:
        started = [fetch(self.tensor, at, count, wanted) for at, count in self._accesses(index)]
        return lambda: bundle(pending() for pending in started)

    def write(self, index: Int, value: Value, wanted: Condition = True) -> None:
        items = list(value.spread(1, self.count))
        for number, (at, count) in enumerate(self._accesses(index)):
            write(self.tensor, at, bundle(items[number * count : (number + 1) * count]), wanted)


class _Opening:
    """One thread's part of an opening."""

    def __init__(
        self,
        openings: Openings,
        facts: Callable[[str], Value],
        channels: ChannelVector,
        thread: Value,
        tree: Tree | None,
    ) -> None:
        self.openings = openings
        self.step = openings.step
        self.convolution = openings.step.convolution
        self.facts = facts
        self.channels = channels
        self.tree = tree
        self.warp = WarpSums(openings.layout, thread, channels.first)
        self.runs = Runs(self.warp, openings.threads)
        self.tokens = facts("tokens")

    def serve(self) -> None:
        with when(self.facts("live")):
            self._serve_live()
        with otherwise():
            for t in loop(self.tokens.cast("int64")):
                token = self.facts("start") + t
                self.step.skip(self.facts("row"), self.channels, token, self.facts("refused"))

    def _tokens_of(self, tensor: Tensor) -> _Columns:
        return _Columns(tensor, self.facts(tensor.name), self.channels, self.openings.is_aligned)

    def _state(self, pool: Tensor, fact: str) -> _Columns:
        return _Columns(pool, self.facts(fact), self.channels, self.openings.is_aligned)

    def _packed_address(self, tensor: Tensor, row: Value) -> Value:
        return advanced(row, self.channels.first, self.step.history * tensor.itemsize)

    def _elements(self, load: Callable[[Tensor], Value]) -> Elements:
        return Elements(load, self.channels.first, self.warp)

    def _serve_live(self) -> None:
        """Load the history, store what the new state keeps of it, and go through the tokens."""
        facts, history, openings = self.facts, self.step.history, self.openings
        started_state = self._start_recall()
        # This may overwrite the old state, so it comes after the loads of the history.
        with when(facts("writes_apart")):
            self._write_states_apart()
        started_weights = fetch_weights(
            self.convolution, self.channels, openings.is_aligned, self.runs
        )
        if openings.is_packed:
            last = [(facts("upto") + (j - history)).let() for j in range(history)]
            started_last = self._start_samples(last, ~facts("writes_apart"))
        remembered = started_state()
        oldest = constant(-history, openings.index_type)
        self._keep([(oldest + j, sample) for j, sample in enumerate(remembered)])
        weights = started_weights()
        if openings.is_packed:
            # In one piece, and before the outputs, which may overwrite x.
            with when(~facts("writes_apart")):
                pool = self.step.pool
                state = join_columns(started_last(weights, remembered))
                self.runs.write(pool, self._packed_address(pool, facts(pool.name)), state)
        window = list(map(Variable, remembered))
        position = Variable(constant(0, openings.index_type))
        with until(position, self.tokens) as first:
            positions = [(first + i).let() for i in range(openings.rows)]
            if self.tree:
                self._draft_tokens(self.tree, weights, remembered, positions)
            else:
                self._tokens(weights, window, positions)
            position.add(openings.rows)

    def _start_recall(self) -> Callable[[], list[Value]]:
        """Start loading the old state's history. If there is none, it is zeros."""
        facts, pool, history = self.facts, self.step.pool, self.step.history
        columns, has_state = [facts(f"column{j}") for j in range(history)], facts("has_state")
        if not self.openings.is_packed:
            state = self._state(pool, "source")
            started = [state.fetch(column, has_state) for column in columns]
            return lambda: [pending() for pending in started]
        address = self._packed_address(pool, facts("source"))
        block = self.runs.fetch(pool, address, self.openings.size * history, has_state)
        # This thread loads other lanes' channels, which they must not overwrite before it has.
        self.runs.wait_for_lanes()

        def finish() -> list[Value]:
            stored = split_columns(block(), history)
            return [_picked(column, stored, 0) for column in columns]

        return finish

    def _start_samples(
        self, positions: list[Value], wanted: Condition
    ) -> Callable[[Weights, list[Value]], list[Value]]:
        """Start loading u at `positions`, which rise from -history or later. A negative one is not
        loaded: `remembered` has it. Entry i can only be remembered[i] or a later one."""
        convolution, history = self.convolution, self.step.history
        loads = [self._start_loads(convolution.inputs, p, (p >= 0) & wanted) for p in positions]

        def finish(weights: Weights, remembered: list[Value]) -> list[Value]:
            samples = []
            for i, (position, started) in enumerate(zip(positions, loads, strict=True)):
                u = convolution.input(self._finish_loads(started, weights, position))
                samples.append(_picked(position, [*remembered[i:], u], i - history))
            return samples

        return finish

    def _write_states_apart(self) -> None:
        """Snapshots, rings and long states. The request has been found to keep the rules."""
        step, channels = self.step, self.channels

        def each_vector(body: Callable[[Channels, AtToken], None]) -> None:
            body(channels, lambda row, token: self._elements(channels.at(row, token)))

        request = Request(
            step.reader(self.openings.known), self.facts("number"), step.shared_blocks
        )
        step.write_states(request, each_vector)

    def _keep(self, samples: list[tuple[Value, Value]]) -> None:
        """Store those that the new state has. Each is a position and u there."""
        if self.openings.is_packed:
            return
        first, upto = self.facts("first_kept"), self.facts("upto")
        for pool in self.step.destinations():
            state = self._state(pool, pool.name)
            for position, u in samples:
                state.write(position, u, (position >= first) & (position < upto))

    def _start_loads(
        self, tensors: list[Tensor], position: Value, wanted: Condition
    ) -> dict[str, Pending]:
        return {t.name: self._tokens_of(t).fetch(position, wanted) for t in tensors}

    def _finish_loads(
        self, started: dict[str, Pending], weights: Weights, position: Value
    ) -> Elements:
        """What has not been started is loaded where it is needed."""
        ready = {name: pending() for name, pending in started.items()} | weights.operands

        def load(tensor: Tensor) -> Value:
            if tensor.name in ready:
                return ready[tensor.name]
            return self._tokens_of(tensor).fetch(position)()

        return self._elements(load)

    def _tokens(self, weights: Weights, window: list[Variable], positions: list[Value]) -> None:
        per_token = self.convolution.per_token
        started = [self._start_loads(per_token, t, t < self.tokens) for t in positions]
        for t, loads in zip(positions, started, strict=True):
            with when(t < self.tokens):
                at = self._finish_loads(loads, weights, t)
                samples = [*(each.get() for each in window), self.convolution.input(at)]
                self._output(weights, samples, at, t)
                for variable, sample in zip(window, samples[1:], strict=True):
                    variable.set(sample)

    def _draft_tokens(
        self, tree: Tree, weights: Weights, remembered: list[Value], positions: list[Value]
    ) -> None:
        """Compute the outputs at `positions`, each from its ancestors. `remembered` is the history
        from the old state, oldest first, which is the positions -history to -1."""
        history, windows = self.step.history, []
        for t in positions:
            exists = (t < self.tokens).let()
            path = [tree.ancestor(select(exists, t, 0), history - j) for j in range(history + 1)]
            windows.append(self._start_samples(path, exists))
        for t, window in zip(positions, windows, strict=True):
            with when(t < self.tokens):
                samples = window(weights, remembered)
                self._output(weights, samples, self._finish_loads({}, weights, t), t)
                self._save_window(tree.drafts.windows, t, samples[1:])

    def _save_window(self, windows: Tensor, t: Value, samples: list[Value]) -> None:
        """If the caller gives `windows`, they get the state that would follow each token."""
        if not samples:
            return
        with when(windows.given):
            token_bytes = windows.stride(1) * windows.itemsize
            row = (self.facts(windows.name) + t.cast("int64") * token_bytes).let()
            are_packed = self.openings.is_packed and self.facts("windows_are_packed")
            for is_packed in branches(are_packed):
                if is_packed:
                    self.runs.write(
                        windows, self._packed_address(windows, row), join_columns(samples)
                    )
                else:
                    columns = _Columns(windows, row, self.channels, is_aligned=False)
                    for j, sample in enumerate(samples):
                        columns.write(j, sample)

    def _output(self, weights: Weights, samples: list[Value], at: Elements, t: Value) -> None:
        """`samples` are the token's window, with its own as the last. Keep that one in the new
        state, sum the taps into z, and store each result. An output may `cover` only some
        channels."""
        convolution = self.convolution

        def token_tap(tap: Tap) -> Value:
            taps = convolution.token_taps
            assert taps
            offset = taps.offset(self.facts("row"), self.facts("start") + t.cast("int64"))
            offset += convolution.tap_offset(taps, self.channels.first, tap)
            return fetch(taps, address_of(taps, offset), 1)()

        self._keep([(t, samples[-1])])
        z = weights.preactivation(lambda tap: samples[-1 - tap.fixed_delay], token_tap)
        known: dict[str, Known] = {"unmasked": t >= self.facts("leading_zeros")}
        if self.openings.is_aligned:
            known["has_residual"] = False
        for output, value in convolution.results(z, at, **known):
            self._tokens_of(output).write(t, value, output.covers(self.channels.first))

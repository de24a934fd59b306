"""A request's *head* on a GPU: its states, and the outputs of its first tokens, or of all of them.

    a block takes one request, and a thread some of its channels
    look the request up, once for the block
    load the history from its state
    write the states that need samples from elsewhere
    for each few tokens:
        start their loads
        for each: store its sample in the new state; sum the taps, finish, store

With drafts, a token's window is not the tokens before it, and is loaded for each one.

A *request* is a run of new tokens of one sequence. Its *state* is a slot of a pool, whose columns
hold its earlier *samples*: values of u, the convolution's input. A token's *window* is its own
sample and the `history` before it. Positions count from the request's first token, so the negative
ones are in the old state, with -1 the newest. *Drafts* are speculative tokens that form a tree, and
the window of one is its ancestors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...tracing.reader import Known
from ...tracing.statements import Memory, Variable, loop, otherwise, when
from ...tracing.tensors import Channels, Tensor
from ...tracing.values import Condition, Value, ceil_div, constant, minimum, select, unravel
from ..convolution import AtToken, Elements, Tap
from ..serving import Serving
from ..steps import Request, Step, Write
from .access import ChannelVector, Pending, address_of, fetch
from .groups import ChannelLayout, WarpSums
from .ptx import barrier
from .requests import Indexed, checked_request, fetch_index, look_up
from .weights import Weights, fetch_weights

# The most tokens of a draft that a block has room for.
MAX_DRAFT = 64


@dataclass(frozen=True)
class Heads:
    """The blocks that serve every request's head."""

    step: Step
    # The channels of one thread, and whether one access takes them in every tensor.
    size: int
    is_aligned: bool
    threads: int
    # The tokens whose loads start together.
    rows: int
    has_drafts: bool = False
    # How many tokens a head has, if other blocks take the rest.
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
            return self.step.absent([tensor.name for tensor in self.step.drafts.tensors])
        return {}

    def run(self, block: Value, thread: Value) -> None:
        """One thread of a block, which takes one range of channels of one request. `look_up` has
        the first warp compute `_facts`, and shares them with the block."""
        ranges = self._channel_ranges.cast("uint32")
        channel_range, number = (
            i.cast("int64").let() for i in unravel(block.cast("uint32"), ranges)
        )
        tree = (
            _Tree(self.step, number, thread, self.threads)
            if isinstance(self.step, Serving) and self.has_drafts
            else None
        )
        facts = look_up(thread, "request", lambda: self._facts(number, tree))
        if tree:
            tree.find_ancestors(facts, writes_parents=channel_range.eq(0))
        first = self.layout.first_channel(channel_range, thread, self.threads)
        with when(first < self.step.program.field("D")):
            _Head(self, number, facts, ChannelVector(first, self.size), thread, tree).serve()

    def _facts(self, number: Value, tree: _Tree | None) -> dict[str, Value]:
        """What a block needs of its request. `source` is the slot of the old state, which reads as
        zeros if `empty`, and `column{j}` has its jth oldest sample of the history. The first
        `leading_zeros` outputs are zeroed. The positions from `first_kept` to before `upto` are
        stored in the slot `target` as they pass, unless the request `writes_apart`. One that is not
        `live` is skipped."""
        step = self.step
        request = checked_request(step, number, self.known, tree.tables if tree else None)
        tokens = minimum(request.length, self.limit(request)) if self.limit else request.length
        facts = {"row": request.row, "start": request.start, "tokens": tokens, "live": request.live}
        facts |= {"source": request.source, "empty": request.empty}
        facts["leading_zeros"] = request.leading_zeros
        for j in range(step.history):
            facts[f"column{j}"] = request.read("column", request.past + (j - step.history))
        # The first new state: the `count` samples before the position `upto` go to the columns
        # before `stop`. `ring` is negative unless the columns are a ring buffer.
        state = Write(request, number=0)
        # Whether there is one new state, and all its samples pass through this thread's registers
        # and fit in the pool's C columns.
        is_at_hand = request.writes.eq(1) & (request.ring < 0) & (state.upto <= tokens)
        is_at_hand &= (state.upto - state.count >= -step.history) & (
            state.count <= step.program.field("C")
        )
        facts["writes_apart"] = ~is_at_hand
        facts["target"] = state.target
        facts["first_kept"] = select(
            is_at_hand & state.wanted, state.upto - state.count, state.upto
        )
        facts["upto"] = state.upto
        facts["column_of_first_token"] = state.stop - state.upto
        if tree:
            facts["window_slot"] = tree.drafts.window_slot(request)
        return facts


class _Tree:
    """A request's tree of drafts, in shared memory."""

    def __init__(self, step: Serving, number: Value, thread: Value, threads: int) -> None:
        self.step = step
        self.drafts = step.drafts
        self.number = number
        self.thread = thread
        self.threads = threads
        self.tables: Indexed = {
            table.name: self._stage(table) for table in (step.drafts.children, step.drafts.siblings)
        }
        barrier()
        self.ancestors = Memory.allocate("int32", MAX_DRAFT * (step.history + 1), "path", "shared")

    def _stage(self, table: Tensor) -> Callable[..., Value]:
        shared = Memory.allocate("int64", MAX_DRAFT, "table", "shared")
        with when(self.thread < MAX_DRAFT):
            shared.store(self.thread, fetch_index(table, [self.number, self.thread])())
        return lambda number, t: shared.load(t)

    def find_ancestors(self, facts: Callable[[str], Value], writes_parents: Value) -> None:
        """Fill `ancestors` with the position 0 to `history` steps above each token. Above the root,
        positions go on into the old state: -1, -2 and so on. A thread finds each token's parent,
        and then the threads share the entries. The block that `writes_parents` also stores the
        parents in the caller's tensor."""
        step, thread, depth = self.step, self.thread, self.step.history + 1
        tokens = select(facts("live").ne(0), facts("tokens"), 0).let()
        parents = Memory.allocate("int64", MAX_DRAFT, "parents", "shared")
        with when(thread < tokens):
            parents.store(
                thread, step.reader(indexed=self.tables).read("parent", self.number, thread)
            )
        barrier()
        indexed = {"parent": lambda number, t: parents.load(t)}
        for round_number in loop(ceil_div(tokens * depth - thread, self.threads)):
            entry = (round_number * self.threads + thread).let()
            back, t = unravel(entry, depth)
            ancestor = step.reader(indexed=indexed).read("ancestor", self.number, t, back)
            self.ancestors.store(entry, ancestor.cast("int32"))
        with when(writes_parents & self.drafts.parents.given & (thread < tokens)):
            reader = step.reader({"live": True, "length": tokens}, indexed)
            reader.write(self.drafts.parents.name, self.number, thread)
        barrier()

    def ancestor(self, t: Value, back: int) -> Value:
        return self.ancestors.load(t * (self.step.history + 1) + back).cast("int64")


class _Head:
    """One thread's part of a head. Positions count from the request's first token."""

    def __init__(
        self,
        heads: Heads,
        number: Value,
        facts: Callable[[str], Value],
        channels: ChannelVector,
        thread: Value,
        tree: _Tree | None,
    ) -> None:
        self.heads = heads
        self.step = heads.step
        self.convolution = heads.step.convolution
        self.number = number
        self.facts = facts
        self.channels = channels
        self.tree = tree
        layout = heads.layout
        self.group_sum = WarpSums(layout, thread, channels.first) if layout.has_sums else None
        self.row = facts("row")
        self.start = facts("start")
        self.tokens = facts("tokens")

    def serve(self) -> None:
        with when(self.facts("live").ne(0)):
            self._serve_live()
        with otherwise():
            for t in loop(self.tokens):
                self.step.skip(self.row, self.channels, self.start + t)

    def _fetch(self, tensor: Tensor, row: Value, column: Value, wanted: Condition) -> Pending:
        return self.channels.fetch(tensor, row, column, self.heads.is_aligned, wanted)

    def _elements(self, load: Callable[[Tensor], Value]) -> Elements:
        if self.group_sum:
            return Elements(load, self.channels.first, self.group_sum)
        return Elements(load, self.channels.first)

    def _serve_live(self) -> None:
        """Load the history, store what the new state keeps of it, and go through the tokens. A load
        returns a function that waits for its value, so several are in flight at once."""
        step, facts, history = self.step, self.facts, self.step.history
        source, has_state = facts("source"), facts("empty").eq(0).let()
        remembered = [
            self._fetch(step.pool, source, facts(f"column{j}"), has_state) for j in range(history)
        ]
        # This may overwrite the old state, so it comes after the loads of the history.
        with when(facts("writes_apart").ne(0)):
            self._write_states_apart()
        started_weights = fetch_weights(self.convolution, self.channels, self.heads.is_aligned)
        window = [Variable(pending()) for pending in remembered]
        weights = started_weights()
        for j, sample in enumerate(window):
            self._keep(constant(j - history), sample.get())
        for token_group in loop(ceil_div(self.tokens, self.heads.rows)):
            positions = [(token_group * self.heads.rows + i).let() for i in range(self.heads.rows)]
            if self.tree:
                self._draft_tokens(self.tree, weights, [each.get() for each in window], positions)
            else:
                self._tokens(weights, window, positions)

    def _write_states_apart(self) -> None:
        """Snapshots, rings and long states. The request has been found to keep the rules."""
        step, channels = self.step, self.channels

        def each_vector(body: Callable[[Channels, AtToken], None]) -> None:
            body(channels, lambda row, token: self._elements(channels.at(row, token)))

        request = Request(step.reader(self.heads.known), self.number, step.shared_blocks)
        step.write_states(request, each_vector)

    def _keep(self, position: Value, u: Value) -> None:
        """Store a sample in the new state, if that has it."""
        facts = self.facts
        is_kept = (position >= facts("first_kept")) & (position < facts("upto"))
        column = position + facts("column_of_first_token")
        for pool in self.step.destinations():
            self.channels.write(pool, facts("target"), column, u, self.heads.is_aligned, is_kept)

    def _start_loads(
        self, tensors: list[Tensor], position: Value, wanted: Condition
    ) -> dict[str, Pending]:
        return {t.name: self._fetch(t, self.row, self.start + position, wanted) for t in tensors}

    def _finish_loads(
        self, started: dict[str, Pending], weights: Weights, position: Value
    ) -> Elements:
        """What has not been started is loaded where it is needed."""
        ready = {name: pending() for name, pending in started.items()} | weights.operands

        def load(tensor: Tensor) -> Value:
            if tensor.name in ready:
                return ready[tensor.name]
            return self._fetch(tensor, self.row, self.start + position, True)()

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
        self, tree: _Tree, weights: Weights, remembered: list[Value], positions: list[Value]
    ) -> None:
        """Compute the outputs at `positions`, each from its ancestors. `remembered` is the history
        from the old state, oldest first, which is the positions -history to -1."""
        convolution, history = self.convolution, self.step.history
        # For each token, the positions of its window from the oldest on, and their loads.
        paths = []
        for t in positions:
            exists = (t < self.tokens).let()
            path = [tree.ancestor(select(exists, t, 0), history - j) for j in range(history + 1)]
            loads = [self._start_loads(convolution.inputs, p, exists & (p >= 0)) for p in path]
            paths.append((path, loads))
        for t, (path, loads) in zip(positions, paths, strict=True):
            with when(t < self.tokens):
                samples: list[Value] = []
                for position, started in zip(path, loads, strict=True):
                    u = convolution.input(self._finish_loads(started, weights, position))
                    # A negative position was not loaded, and takes its sample from the state. Each
                    # step up lowers a negative position by one, so entry i of the path can only be
                    # remembered[i] or a later one.
                    for j in range(len(samples), history):
                        u = select(position.eq(j - history), remembered[j], u)
                    samples.append(u)
                self._output(weights, samples, self._finish_loads({}, weights, t), t)
                # If the caller gives this tensor, it gets the state that would follow each token:
                # the token's window without its oldest sample.
                saved_states, slot = tree.drafts.windows, self.facts("window_slot")
                for j, sample in enumerate(samples[1:]):
                    self.channels.write(
                        saved_states,
                        (slot, t),
                        j,
                        sample,
                        self.heads.is_aligned,
                        saved_states.given,
                    )

    def _output(self, weights: Weights, samples: list[Value], at: Elements, t: Value) -> None:
        """`samples` are the token's window, with its own as the last. Keep that one in the new
        state, sum the taps into z, and store each result. An output may `cover` only some
        channels."""
        convolution, token = self.convolution, self.start + t

        def token_tap(tap: Tap) -> Value:
            taps = convolution.token_taps
            assert taps
            offset = taps.offset(self.row, token) + convolution.tap_offset(
                taps, self.channels.first, tap
            )
            return fetch(taps, address_of(taps, offset), 1)()

        self._keep(t, samples[-1])
        z = weights.preactivation(lambda tap: samples[-1 - tap.fixed_delay], token_tap)
        for output, value in convolution.results(z, at, unmasked=t >= self.facts("leading_zeros")):
            covered = output.covers(self.channels.first)
            self.channels.write(output, self.row, token, value, self.heads.is_aligned, covered)

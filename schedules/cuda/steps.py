"""`update` and `serving` on a GPU. The host picks one of these, and makes one launch:

    the usual decode step          `decode.py`
    short requests, or drafts      `openings.py`: a block takes all the tokens of a request
    any others                     three kinds of block in one grid:
        a request's opening: its states, and the few tokens that see the old one
        its first chunk of later tokens, by the forward pass's tiles
        its further chunks, each found from a range of the row that it begins in

Special cases:
    long requests in place         x is first copied, since a tile would read what another wrote
    sums on unaligned tensors      all requests count as short
    very large drafts              the generic schedule
    sums whose channels do not fit the threads       the generic schedule
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...core.spec import DTYPES, Spec
from ...core.targets import Target
from ...tracing.reader import Known
from ...tracing.statements import Variable, branches, first_of, otherwise, when
from ...tracing.tensors import Channels, Stage
from ...tracing.values import Condition, Value, all_of, ceil_div, constant, maximum, select, unravel
from ..convolution import summed_groups
from ..serving import Serving
from ..space import Knobs, Space, choices, settle
from ..steps import Request, Step
from .decode import Decode
from .forward import convolve_tiles
from .grid import Alignment, Grid, alignments, tile_space
from .groups import most_row_threads, sums_whole_rows
from .isa import ACCESS_BYTES, MAX_ACCESS_ELEMENTS, gpu, vector_sizes
from .openings import Openings
from .ptx import wait_for_earlier_kernels
from .requests import Facts, look_up, offsets_passed_in_warp, preloading_reader
from .stages import run_stage
from .tiles import Thread, Tokens
from .trees import MAX_DRAFT

# Requests are short if they have at most so many tokens, or on average if they are in place.
_SHORT = 16
# The threads that share one look at a request, and the blocks that then fill half a multiprocessor.
_OPENING_THREADS = 256
_OPENING_BLOCKS = 4
# With more channels to a thread, an opening's filter would take too many registers for that.
_OPENING_CHANNELS = 4


def space(spec: Spec, target: Target) -> Space:
    lanes = vector_sizes(spec)
    if not summed_groups(spec):
        # With more channels than this, the state that `update` shifts is more than one access.
        most = 4 // DTYPES[spec.state_dtype].itemsize if spec.op == "update" else _OPENING_CHANNELS
        lanes = choices(min(lanes[0], most), *lanes)
    rows = (2, 4, 8) if spec.op == "serving" else (2,)
    return {"lanes": lanes, "threads": (128, 32, 64, 256), "rows": rows}


def schedule(step: Step, knobs: Knobs) -> None:
    """On the host: launch the first of `cases` whose condition holds, or else the kernel for short
    requests. `wide` takes a thread's channels in one access, and `narrow` takes any alignment."""
    if isinstance(step, Serving) and gpu().sm >= 90:
        step.program.wait_for_earlier_kernels = wait_for_earlier_kernels
    has_sums = bool(summed_groups(step.spec))
    size = knobs["lanes"] if has_sums else min(vector_sizes(step.spec)[0], _OPENING_CHANNELS)
    threads = most_row_threads(step.spec) if sums_whole_rows(step.spec) else _OPENING_THREADS
    wide = Openings(step, size, True, threads, knobs["rows"])
    # With one channel to a thread, sums over channels would be added in a different order and round
    # differently, so a formula with sums keeps its size.
    narrow = replace(wide, size=size if has_sums else 1, is_aligned=False)
    cases: list[tuple[Condition, Callable[[], None]]] = []
    if has_sums and isinstance(fits := wide.layout.fits, Value):
        cases.append((~fits, step.decline))
    if isinstance(step, Serving):
        cases.append((step.drafts.given, partial(_launch_drafts, step, wide, narrow)))
    for decode in Decode.each(step, knobs["lanes"], knobs["threads"]):
        cases.append((decode.fits, decode.launch))
    is_long = ~_is_short(step)
    for grid, suits in _tile_grids(step):
        cases.append((is_long & suits, _Long(step, grid, wide, narrow).launch))
    conditions = {number: condition for number, (condition, _) in enumerate(cases)}
    for number in first_of(conditions, len(cases)):
        if number < len(cases):
            cases[number][1]()
        else:
            _launch_openings("step", wide, narrow)


def _launch_openings(name: str, wide: Openings, narrow: Openings) -> None:
    program, spec = wide.step.program, wide.step.spec
    # The engines' usual call fits in the registers that this leaves. Any other would spill.
    is_usual = spec.op == "serving" and spec.dtypes == {"bfloat16"} and not wide.has_drafts
    is_small = spec.history <= 3 and wide.rows <= 2 and not spec.fuse
    resident = _OPENING_BLOCKS if is_usual and is_small else 1
    for is_aligned in branches(wide.size > 1 and wide.suits_call):
        openings = wide if is_aligned else narrow
        kernel = f"{name}_{'wide' if is_aligned else 'any'}{program.variant}"
        program.launch(
            kernel,
            openings.blocks,
            openings.threads,
            openings.run,
            # Accesses of any alignment take a few more registers.
            resident if is_aligned else max(resident - 1, 1),
            openings.layout.running(openings.threads),
        )


def _launch_drafts(step: Serving, wide: Openings, narrow: Openings) -> None:
    field = step.program.field
    with when(maximum(field("T"), field("window_tokens")) <= MAX_DRAFT):
        rows = 2 if step.history <= 3 else 1
        _launch_openings(
            "drafts", *(replace(each, has_drafts=True, rows=rows) for each in (wide, narrow))
        )
    with otherwise():
        step.decline()


def _is_in_place(step: Step) -> Value:
    return step.outputs[0].address.eq(step.x.address)


def _is_short(step: Step) -> Value:
    """On the host, which cannot see the offsets. If a guess is wrong, that costs only time."""
    field = step.program.field
    tokens = field("B") * field("L")
    is_short = (field("L") <= _SHORT) | (_is_in_place(step) & (tokens <= step.count * _SHORT))
    if isinstance(step, Serving):
        is_short |= (tokens <= step.count) | ~step.lacks("num_accepted_tokens")
    return is_short


def _tile_grids(step: Step) -> list[tuple[Grid, Condition]]:
    """Each way to take long requests' tokens, and whether it suits the call. The first that suits
    it is used. Tiles take their default knobs. Sums need aligned channel-last tiles."""
    convolution, spec = step.convolution, step.spec
    inputs = [*convolution.per_token, *convolution.residual]

    def grid(channel_last: bool, alignment: Alignment) -> tuple[Grid, Condition]:
        knobs = settle(tile_space(spec, channel_last), {})
        found = Grid(convolution, knobs, channel_last, alignment, step.outputs[0])
        if alignment is Alignment.ANY:
            return found, True
        has = alignments(inputs, step.outputs, channel_last, found.vector_size)
        return found, has[alignment] & found.layout.fits

    if summed_groups(spec):
        return [grid(True, Alignment.WIDE)]
    # Long inputs are not `update`'s job, and each kernel takes seconds to compile.
    fast = (
        [grid(True, Alignment.WIDE), grid(False, Alignment.SHIFTED)] if spec.op == "serving" else []
    )
    return [*fast, grid(True, Alignment.ANY)]


@dataclass(frozen=True)
class _Long:
    """One launch for requests of any length."""

    step: Step
    grid: Grid
    wide: Openings
    narrow: Openings

    @property
    def _fewest_opening_tokens(self) -> int:
        """Tiles see no state, and a channel-first one may begin up to an access early."""
        return max(self.step.history, MAX_ACCESS_ELEMENTS)

    def _opening_tokens(self, request: Request) -> Value:
        return maximum(request.leading_zeros, self._fewest_opening_tokens)

    def _openings(self, is_aligned: bool) -> Openings:
        openings = self.wide if is_aligned else self.narrow
        return replace(openings, threads=self.grid.threads, rows=2, limit=self._opening_tokens)

    def launch(self) -> None:
        """On the host. For each range of channels, the grid has a block for each request's opening,
        one for its first chunk, and one for each chunk-sized range of each row."""
        program, field, grid = self.step.program, self.step.program.field, self.grid
        with when(_is_in_place(self.step)):
            self._read_a_copy_of_x()
        grid.share_chunk_sizes()
        may_align = grid.alignment is Alignment.WIDE and self.wide.size > 1
        is_aligned = all_of([may_align and self.wide.suits_call]).let()
        program.share("openings_are_aligned", is_aligned.cast("int64"))
        opening_blocks = select(
            is_aligned, self._openings(True).blocks, self._openings(False).blocks
        )
        # This counts the ranges of a chunk's size in a row.
        program.share("chunks_per_row", ceil_div(field("L"), grid.chunk_tokens))
        chunks = self.step.count + field("B") * field("chunks_per_row")
        program.share("chunk_blocks", chunks * field("channel_ranges"))
        blocks = field("chunk_blocks") + opening_blocks
        order = "channels" if grid.channel_last else "tokens"
        grid.launch(f"long_{order}", blocks, self._block)

    def _read_a_copy_of_x(self) -> None:
        """On the host. The copy has the strides of x, so it is aligned as that is."""
        program, x = self.step.program, self.step.x
        # Strides may be negative, so x can extend to both sides of its address.
        reaches = [x.stride(axis) * (x.size(axis) - 1) for axis in range(3)]
        bytes_before = sum((maximum(0 - reach, 0) for reach in reaches), start=0) * x.itemsize
        bytes_from_start = sum((maximum(reach, 0) for reach in reaches), start=1) * x.itemsize
        # The field x is about to point at the copy. `out` still has the original's address.
        original = self.step.outputs[0]
        program.scratch("copy", "uint8", bytes_before + bytes_from_start + ACCESS_BYTES)
        unaligned_start = program.field("copy") + bytes_before
        program.share(
            "x", unaligned_start + ((original.address - unaligned_start) & (ACCESS_BYTES - 1))
        )

        def copy(row: Value, channels: Channels, t: Value) -> None:
            at = x.locate(row, channels.first, t)
            x.memory.store(at, original.memory.load(at))

        field = program.field
        run_stage(program, Stage("copy_x", lambda: (field("B"), field("D"), field("L")), copy))

    def _block(self, block: Value, thread: Value) -> None:
        field = self.step.program.field
        # The chunks come first, so that the short blocks fill the end of the launch.
        with when(block < field("chunk_blocks")):
            self._chunk(block, thread)
        with otherwise():
            may_align = self.grid.alignment is Alignment.WIDE and self.wide.size > 1
            for is_aligned in branches(may_align and field("openings_are_aligned").ne(0)):
                self._openings(is_aligned).run((block - field("chunk_blocks")).let(), thread)

    def _chunk(self, block: Value, thread: Value) -> None:
        step, is_hot = self.step, self.grid.alignment is Alignment.WIDE
        facts = look_up(step, thread, partial(self._find_chunk, block, thread), is_hot)
        with when(facts("exists")):
            place = self.grid.place_in(thread, *map(facts, ("row", "chunk", "channel_range")))
            worker = Thread(place, Tokens(facts("start"), facts("begin"), facts("end")), None)
            with when(facts("live")):
                convolve_tiles(worker, step.outputs, unmasked=True)
            with otherwise():
                is_written, value = step.skipped(facts("refused"))
                with when(is_written):
                    worker.fill(step.outputs, value)

    def _find_chunk(self, block: Value, lane: Value, known: dict[str, Known]) -> Facts:
        """The chunk that a block takes, if it `exists`. The first items are the requests' first
        chunks. Each of the others is a range of a row as long as a chunk, in which only the request
        of its first token can begin a further one. Chunks cover the request from `begin`, where its
        opening ends, to `end`. A whole warp runs this."""
        step, field, chunk_tokens = self.step, self.step.program.field, self.grid.chunk_tokens.let()
        ranges = field("channel_ranges").cast("uint32")
        channel_range, item = (i.cast("int64").let() for i in unravel(block.cast("uint32"), ranges))
        is_first = (item < step.count).let()
        number, token = Variable(item), Variable(0)
        with when(~is_first):
            range_in_row, row = unravel(
                (item - step.count).cast("uint32"), field("chunks_per_row").cast("uint32")
            )
            token.set(range_in_row.cast("int64") * chunk_tokens)
            indexed = {}
            if isinstance(step, Serving):
                # The warp searches the requests' offsets together, in place of one thread's
                # bisection.
                indexed["passed"] = lambda t: offsets_passed_in_warp(step.offsets, t, lane)
            number.set(step.reader(indexed=indexed).read("request", row.cast("int64"), token.get()))
        known = self.wide.known | known
        own = number.get()
        reader = preloading_reader(step, own, known)
        facts = {name: Variable(0) for name in ("row", "start", "begin", "end", "chunk")}
        facts |= {name: Variable(constant(False, "bool")) for name in ("exists", "live", "refused")}
        # Most requests of a mixed batch are all opening, which their offsets alone show.
        with when(reader.read("length", own) > self._fewest_opening_tokens):
            request = step.request(own, reader)
            further = ceil_div(maximum(token.get() - request.start, 0), chunk_tokens)
            chunk = select(is_first, 0, further).let()
            begin = request.start + self._opening_tokens(request)
            end = request.start + request.length
            # A channel-first chunk moves back to the boundary of an access.
            most_tokens_early = MAX_ACCESS_ELEMENTS if self.grid.accesses_tokens else 0
            # Chunk 0 belongs to the request's own item, so a range must not take it again.
            exists = (is_first | (chunk > 0)) & (begin < end)
            exists &= begin + chunk * chunk_tokens - most_tokens_early < end
            found = (
                request.row,
                request.start,
                begin,
                end,
                chunk,
                exists,
                request.live,
                request.refused,
            )
            for variable, value in zip(facts.values(), found, strict=True):
                variable.set(value)
        return {name: fact.get() for name, fact in facts.items()} | {"channel_range": channel_range}

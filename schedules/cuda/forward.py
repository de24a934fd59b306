"""The forward pass on a GPU.

    each thread holds its channels' weights
    for each visit to one of its tiles:
        start the loads of the tile and its halo
        for each token: sum the taps, finish, store
    further blocks of the same launch write the final states

Special cases:
    no options, or unaligned tensors               kernels of their own, see `grid.each_grid`
    final states in place of the initial ones      a second launch writes them
    sums on unaligned tensors                      the generic schedule
    sums over rows that do not fit a block         the generic schedule
"""

from __future__ import annotations

from collections.abc import Sequence

from ...tracing.reader import Known
from ...tracing.statements import branches, when
from ...tracing.tensors import Tensor
from ...tracing.values import Value, ceil_div, select
from ..forward import Forward
from ..space import Knobs
from .grid import Grid, each_grid, layout_space
from .stages import points, run_point, run_stage
from .tiles import Halo, Thread, Tokens, Visits
from .windows import Windows

space = layout_space


def convolve_tiles(thread: Thread, outputs: Sequence[Tensor], **known: Known) -> None:
    """`known` is what the thread knows of all its tokens, for the definition's `result`."""
    convolution, rows = thread.grid.convolution, thread.grid.rows
    spec = convolution.spec
    halo = Halo(before=spec.history - spec.lookahead, after=spec.lookahead)
    for tile in Visits(thread, [*convolution.per_token, *convolution.residual], outputs, halo):
        windows = Windows(tile, range(rows), convolution.per_token)
        for span in tile.spans(0, rows):
            z = windows.z(span)
            for output, value in convolution.results(z, windows.elements(span), **known):
                tile.store(output, span, value)


def schedule(forward: Forward, knobs: Knobs) -> None:
    convolution = forward.convolution
    inputs = [*convolution.per_token, *convolution.residual]
    # A thread that writes a final state would add up an inner sum again for each outer term.
    needed = forward.program.definition.needed(["u"])
    has_nested_sums = len(forward.program.definition.group_sums.keys() & needed) > 1
    grids = each_grid(
        convolution,
        knobs,
        inputs,
        convolution.outputs,
        forward.decline,
        ~(forward.final.given & has_nested_sums),
    )
    for grid in grids:
        _launch(forward, grid)


def _launch(forward: Forward, grid: Grid) -> None:
    """The first `grid.blocks` blocks take tiles, and any others write the final states, one point
    to a thread."""
    program, final, initial = forward.program, forward.final, forward.batch.initial

    def kernel(block: Value, thread: Value) -> None:
        for is_tile in branches(block < grid.blocks):
            if is_tile:
                tokens = Tokens(start=0, begin=0, end=program.field("L"))
                batch = None if grid.is_plain else forward.batch
                known = {"has_residual": False} if grid.is_plain else {}
                worker = Thread(grid.place(block, thread), tokens, batch)
                convolve_tiles(worker, forward.convolution.outputs, **known)
            else:
                number = ((block - grid.blocks) * grid.running_threads + thread).let()
                run_point(program, forward.final_states, number)

    grid.share_chunk_sizes()
    # Tiles read the initial states until the launch ends.
    overwrites = final.given & final.address.eq(initial.address)
    state_blocks = select(
        final.given & ~overwrites, ceil_div(points(forward.final_states), grid.running_threads), 0
    )
    grid.launch("forward", grid.blocks + state_blocks, kernel)
    with when(overwrites):
        run_stage(program, forward.final_states)

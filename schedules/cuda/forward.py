"""The forward pass on a GPU: all of a tile's loads start before its first store."""

from __future__ import annotations

from ...core.spec import Spec
from ...core.targets import Target
from ...tracing.program import Program
from ..forward import Forward
from ..space import Knobs, Space
from .grid import Grid, Place, in_registers, tile_space
from .stages import run_stage, run_unscheduled
from .tiles import Thread
from .windows import Windows


def space(spec: Spec, target: Target) -> Space:
    return tile_space(spec, copies=1)


def schedule(program: Program, forward: Forward, knobs: Knobs) -> None:
    if not in_registers(program.spec):
        run_unscheduled(program)
        return
    filter_, rows = forward.filter, range(knobs["rows"])
    inputs = [*filter_.per_token, filter_.residual]

    def kernel(place: Place) -> None:
        known = {"has_residual": False} if place.grid.bare else {}
        for tile in Thread(place, forward.batch, filter_).tiles(inputs, [forward.out]):
            offsets = range(-tile.history, rows.stop)
            windows = Windows(tile, offsets, dict.fromkeys(filter_.per_token, rows))
            for span in tile.spans(0, rows.stop):
                tile.store(
                    forward.out,
                    span,
                    filter_.output(windows.z(span), windows.loader(span), **known),
                )

    for grid in Grid.each(program, knobs, inputs, [forward.out]):
        grid.plan()
        grid.launch("forward", kernel)
    run_stage(program, forward.final_states)

"""The forward pass on a GPU: all of a tile's loads start before its first store."""

from __future__ import annotations

from ...core.spec import Spec
from ...core.targets import Target
from ...definitions.forward import Forward
from ...tracing.program import Program
from ..space import Knobs, Space
from .stages import run_stage
from .tiles import Grid, Place, Window, in_registers, tile_space


def space(spec: Spec, target: Target) -> Space:
    return tile_space(spec, copies=1)


def schedule(program: Program, forward: Forward, knobs: Knobs) -> None:
    definition = forward.filter

    def kernel(place: Place) -> None:
        rows = place.grid.rows
        for tile in place.tiles(forward.batch, definition):
            u = Window(tile, definition.x, range(-tile.history, rows), lead=rows)
            u.recall_state()
            for span in tile.spans(0, rows):
                u.reach(span[-1])
                z = tile.weights.apply(tile.weights.bias, lambda tap: u.at(span, -tap.fixed_delay))
                tile.store(forward.out, span, definition.output(z, lambda t: tile.read(t, span)))

    if in_registers(program.spec):
        for grid in Grid.both(program, knobs, [definition.x, forward.out, definition.residual]):
            grid.launch("forward", kernel)
    else:
        run_stage(program, forward.outputs)
    run_stage(program, forward.final_states)

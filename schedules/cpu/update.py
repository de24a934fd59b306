"""`update` and `serving` on a CPU.

A short request goes whole to one thread, because threads that share its rows also prefetch each
other's cache lines. A long one would unbalance them, so they share its channels.
"""

from __future__ import annotations

from dataclasses import replace

from ...core.spec import Spec
from ...core.targets import Target
from ...tracing.arithmetic import arithmetic
from ...tracing.program import Program
from ...tracing.statements import Variable, loop, otherwise, when
from ...tracing.tensors import Tensor
from ...tracing.values import Int, Value, bundle, select
from ..requests import Request, Step, Write
from ..space import Knobs, Space
from .isa import cpu
from .lines import Convolver, cell_vectors
from .stages import run_stage, share
from .vectors import load_registers, permute, registers, split_columns, store_registers
from .walk import Block, Span, Strip, Walk, walk_space

# How far ahead a single-token step asks for the state, in cells.
_STATE_AHEAD = 4


def space(spec: Spec, target: Target) -> Space:
    found = walk_space(spec, target, across_channels=True)
    if spec.op == "update":
        # These only matter for long inputs, which are forward's job.
        for name in ("rows", "prefetch", "prefetch_level", "prefetch_output", "stream", "convert"):
            if name in found:
                found[name] = found[name][:1]
    if "taps" not in found:
        found["prefetch_state"] = (0, _STATE_AHEAD, 4 * _STATE_AHEAD)
    return found


def schedule(program: Program, step: Step, knobs: Knobs) -> None:
    walk = Walk(program.spec, knobs, True, cell_vectors(program.spec))

    def worker(part: Value, parts: Value) -> None:
        convolver = Convolver(walk, step.filter)
        length = program.field("L")
        tokens = (program.field("B") * length).let()
        low, high = share(tokens + 1, part, parts)
        for turn in loop(select(parts > 1, 2, 1)):
            whole = turn.eq(1).let()
            sharing = select(whole, 0, part), select(whole, 1, parts)
            for strip in walk.strips(*share(program.field("D"), *sharing, walk.quantum)):
                convolver.load_weights(strip)
                for number in loop(step.count):
                    request = step.request(number)
                    short = (parts > 1) & (request.length * parts * 4 <= tokens)
                    first = request.row * length + request.start
                    mine = short & (first >= low) & (first < high)
                    with when((whole & mine) | (~whole & ~short)):
                        _serve(step, convolver, strip, request)
        walk.finish()

    work = program.field("B") * program.field("D") * program.field("L")
    with when(step.drafts.wanted() if step.drafts else False):
        if step.drafts:
            run_stage(program, step.drafts, cpu().lanes)
    with otherwise():
        program.parallel(f"step{program.variant}", work // knobs["grain"], worker)


def _tensors(step: Step) -> list[Tensor]:
    return [*step.filter.per_token, step.out, step.filter.residual]


def _serve(step: Step, convolver: Convolver, strip: Strip, request: Request) -> None:
    walk, history = convolver.walk, step.history

    def march(block: Block) -> None:
        audible = block.t >= request.start + request.muted if block.edge else True
        block.store(step.out, convolver.convolve(block.cell, block.load, audible))

    with when(request.live):
        done = _one_token(step, convolver, strip, request) if walk.narrow and history else 0
        with when(strip.count > done * walk.lanes):
            for cell, channels in strip.cells(done):
                with convolver.line.seeding(cell) as put:
                    for j in loop(history):
                        put(j, step.remembered(request, channels, j - history))
            step.write_states(request, lambda: (channels for _, channels in strip.cells(done)))
            span = Span(request.row, request.start, request.start + request.length)
            span = replace(span, guarded_until=request.start + request.muted)
            walk.march(strip, span, _tensors(step), march, from_cell=done)
    with otherwise():
        for t in loop(request.length):
            for _, channels in strip.cells():
                step.skip(request, channels, t)


def _one_token(step: Step, convolver: Convolver, strip: Strip, request: Request) -> Int:
    """The usual decode step, fused: the state moves by one column. Returns the cells it did."""
    done, write = Variable(0), Write(request, 0)
    usual = step.shifts_by_one(request, write)
    for tensor in _tensors(step):
        usual &= tensor.dense_along(1) if "D" in tensor.axes else True
    with when(usual):
        for columns in (step.history, step.history + 1):
            for packed in (True, False)[columns == 1 :]:
                fits = request.past.eq(columns)
                for pool in step.pools:
                    fits &= ~pool.given | (pool.packed(columns) if packed else pool.stride(1).eq(1))
                with when(fits):
                    for cell in loop(strip.whole_cells):
                        _shift(step, convolver, request, write.target, strip, cell, columns, packed)
                    done.set(strip.whole_cells)
    return done.get()


def _shift(
    step: Step,
    convolver: Convolver,
    request: Request,
    target: Value,
    strip: Strip,
    cell: Value,
    columns: int,
    packed: bool,
) -> None:
    maths, pool, lanes = arithmetic(), step.pool, strip.lanes
    first = (strip.first + cell * lanes).let("d")

    def at_token(tensor: Tensor) -> Value:
        return tensor.locate(request.row, 0, request.start) + (first if "D" in tensor.axes else 0)

    def at_state(tensor: Tensor, slot: Value) -> list[Value]:
        if packed:
            return [tensor.locate(slot, 0, 0) + first * columns]
        return [tensor.locate(slot, 0, j) + first for j in range(columns)]

    sources, size = at_state(pool, request.source), lanes * columns if packed else lanes
    if ahead := convolver.walk.knobs["prefetch_state"]:
        for offset in sources:
            cpu().prefetch(pool.memory, offset + ahead * size, size)
    load = convolver.loader(
        cell, lambda t: t.load(at_token(t), lanes if "D" in t.axes else 1), step.filter.per_token
    )
    x = step.filter.input(load)
    # Where the input is x itself, its bits are the state's already.
    unchanged = pool.dtype == step.x.dtype and step.spec.formula.before.op == "operand"
    newest = (
        step.x.memory.load(at_token(step.x), lanes) if unchanged else maths.narrow(x, pool.dtype)
    )
    if packed:
        old = load_registers(pool.memory, sources[0], columns, lanes)
        past = split_columns(old, columns)
        picks = (size + i // columns if (i + 1) % columns == 0 else i + 1 for i in range(size))
        new = [permute(bundle([old, registers(newest, lanes)]), picks)]
    else:
        past = [pool.memory.load(offset, lanes) for offset in sources]
        new = [*past[1:], newest]
    window = [*(maths.widen(column, pool.dtype) for column in past), x]
    for destination in step.destinations():
        for offset, value in zip(at_state(destination, target), new, strict=True):
            store_registers(destination.memory, offset, value)
    z = convolver.preactivation(cell, x, lambda tap: window[columns - tap.fixed_delay])
    step.out.store(at_token(step.out), step.filter.output(z, load))

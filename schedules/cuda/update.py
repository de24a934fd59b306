"""`update` and `serving` on a GPU, in one launch.

A request's head thread owns its states: it reads the history, writes every new state, and computes
the outputs that depend on the history. Later tokens need only x, and go to other threads, `span`
tokens each. In place, those would read what others overwrite, so the head does everything.
"""

from __future__ import annotations

from ...core.spec import Spec
from ...core.targets import Target
from ...definitions.requests import Request, Step
from ...tracing.program import Program
from ...tracing.statements import Variable, choose, loop, otherwise, until, when
from ...tracing.values import Value, ceil_div, maximum, minimum, select
from ..space import Knobs, Space
from .access import ChannelPack, aligned_along, fetch
from .stages import run_stage, unravel
from .tiles import Weights, in_registers, pack_sizes


def space(spec: Spec, target: Target) -> Space:
    if not in_registers(spec):
        return {}
    found = {"lanes": pack_sizes(spec, copies=2), "threads": (128, 32, 64, 256), "rows": (2,)}
    if spec.op == "serving":
        found |= {"rows": (4, 2), "span": (32, 16, 64)}
    return found


def schedule(program: Program, step: Step, knobs: Knobs) -> None:
    if not in_registers(program.spec):
        run_stage(program, *step.stages())
        return
    pack = knobs["lanes"]
    with when(aligned_along([step.x], 1, pack) & (program.field("D") % pack).eq(0)):
        _Kernel(step, knobs, pack).launch("step_wide")
    with otherwise():
        _Kernel(step, knobs, 1).launch("step_any")


class _Kernel:
    def __init__(self, step: Step, knobs: Knobs, pack: int) -> None:
        self.step, self.program, self.pack = step, step.program, pack
        self.rows, self.threads, self.span = knobs["rows"], knobs["threads"], knobs.get("span", 16)

    @property
    def in_place(self) -> Value:
        return self.step.out.address.eq(self.step.x.address)

    @property
    def spans_per_row(self) -> Value:
        length = self.program.field("L")
        return select(self.in_place | (length <= self.span), 0, ceil_div(length, self.span))

    @property
    def tasks(self) -> Value:
        items = self.step.count + self.program.field("B") * self.spans_per_row
        return items * (self.program.field("D") // self.pack)

    def launch(self, name: str) -> None:
        blocks = ceil_div(self.tasks, self.threads)
        self.program.launch(name + self.program.variant, blocks, self.threads, self._thread)

    def _thread(self, block: Value, thread: Value) -> None:
        step, task = self.step, (block * self.threads + thread).let()
        with when(task < self.tasks):
            group, item = unravel(task, self.program.field("D") // self.pack)
            weights = Weights(step.filter, ChannelPack((group * self.pack).let("d"), self.pack))
            head = (item < step.count).let("head")
            span, row = unravel(maximum(item - step.count, 0), maximum(self.spans_per_row, 1))
            position = Variable(span * self.span)
            end = select(head, 1, minimum((span + 1) * self.span, self.program.field("L"))).let()
            with until(position, end) as t:
                request = step.request(choose(head, lambda: item, lambda: step.number_at(row, t)))
                own = select(self.in_place, request.length, minimum(request.length, self.span))
                begin = select(head, 0, maximum(t - request.start, own)).let("begin")
                stop = select(head, own, minimum(end - request.start, request.length)).let("stop")
                with when(request.live):
                    self._serve(request, weights, head, begin, stop)
                with otherwise():
                    for i in loop(stop, begin):
                        step.skip(request, weights.channels, i)
                position.set(maximum(t + 1, request.start + request.length))

    def _serve(
        self, request: Request, weights: Weights, head: Value, begin: Value, stop: Value
    ) -> None:
        step, channels, history = self.step, weights.channels, self.step.history
        window = [Variable(channels.zero()) for _ in range(history)]
        write, done = request.write(0), Variable(0)
        # The usual decode step: the state is read once and written once, in wide accesses.
        for columns in (history, history + 1) if history else ():
            with when(head & step.shifts_by_one(request, write) & request.past.eq(columns)):
                x = channels.load(step.x, request.row, request.start)
                samples = [*channels.columns(step.pool, request.source, columns), x]
                for destination in step.destinations():
                    channels.put_columns(destination, write.slot, samples[1:])
                z = weights.apply(weights.bias, lambda tap: samples[columns - tap.fixed_delay])
                step.output(request, channels, begin, z)
                done.set(1)
        with when(done.get().eq(0) & (head | (begin < stop))):
            for j in loop(history):
                sample = step.sample(request, channels, (begin - history + j).let())
                for older, newer in zip(
                    window, [*(w.get() for w in window[1:]), sample], strict=True
                ):
                    older.set(newer)
            with when(head):
                step.write_states(request, lambda: [channels])
            for block in loop(ceil_div(stop - begin, self.rows)):
                self._block(request, weights, window, (begin + block * self.rows).let(), stop)

    def _block(
        self, request: Request, weights: Weights, window: list[Variable], t: Value, stop: Value
    ) -> None:
        step, channels = self.step, weights.channels
        places = (
            step.x.locate(request.row, channels.first, request.start + t + i)
            for i in range(self.rows)
        )
        loads = [fetch(step.x, at, None, self.pack, t + i < stop) for i, at in enumerate(places)]
        samples = [column.get() for column in window]
        for i, load in enumerate(loads):
            samples.append(load())
            with when(t + i < stop):
                z = weights.apply(weights.bias, lambda tap: samples[-1 - tap.fixed_delay])
                step.output(request, channels, t + i, z)
        for column, sample in zip(window, samples[self.rows :], strict=True):
            column.set(sample)

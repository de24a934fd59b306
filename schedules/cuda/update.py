"""`update` and `serving` on a GPU.

A request's head thread owns its states: it reads the history, writes every new state, and computes
the first `span` outputs. Later tokens need only x, and go to other threads, `span` tokens each.

In place, those would read what others overwrite. Short requests then go whole to their heads. Long
ones take two launches: the first writes the states and saves each thread's window, and the second
computes the outputs. Any other call is one launch.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator

from ...core.formula import TOKENS
from ...core.spec import DTYPES, Spec
from ...core.targets import Target
from ...tracing.program import Program
from ...tracing.statements import Variable, choose, first_of, loop, otherwise, when
from ...tracing.tensors import Tensor
from ...tracing.values import Condition, Value, bundle, ceil_div, maximum, minimum, select, unravel
from ..requests import Request, Step
from ..space import Knobs, Space, choices
from .access import ChannelPack, address_of, aligned, fetch, prefetch
from .decode import Decode
from .grid import in_registers, pack_sizes
from .stages import run_stage, run_unscheduled
from .weights import Weights


class _Phase(enum.IntEnum):
    BOTH, STATES, OUTPUTS = 0, 1, 2


def space(spec: Spec, target: Target) -> Space:
    if not in_registers(spec):
        return {}
    lanes = pack_sizes(spec, copies=1)
    if spec.op == "update":
        # With more channels than this, a thread's state is more than one access.
        lanes = choices(min(lanes[0], 4 // DTYPES[spec.state_dtype].itemsize), *lanes)
    found = {"lanes": lanes, "threads": (128, 32, 64, 256)}
    if spec.op == "serving":
        # A head's span must reach past the tokens that see the state.
        return found | {
            "rows": (4, 8, 2),
            "span": choices(*(n for n in (32, 16, 64) if n > spec.history)),
        }
    return found | {"rows": (2,)}


def schedule(program: Program, step: Step, knobs: Knobs) -> None:
    if not in_registers(program.spec):
        run_unscheduled(program, step.instead)
        return
    pack, launches = knobs["lanes"], dict[Callable[[], None], Condition]()
    if drafts := step.drafts:
        launches[lambda: run_stage(program, drafts, across_channels=True)] = drafts.wanted()
    launches |= {kernel.launch: kernel.fits for kernel in Decode.each(step, pack, knobs["threads"])}
    if pack > 1:
        wide = (program.field("D") % pack).eq(0)
        for tensor in step.filter.inputs:
            wide &= aligned(tensor, 1, pack) if tensor.axes == TOKENS else True
        launches[_Kernel(step, knobs, pack).launch] = wide
    for launch in first_of(launches, _Kernel(step, knobs, 1).launch):
        launch()


class _Kernel:
    def __init__(self, step: Step, knobs: Knobs, pack: int) -> None:
        self.step, self.program, self.pack, self.history = step, step.program, pack, step.history
        self.rows, self.threads, self.span = knobs["rows"], knobs["threads"], knobs.get("span", 32)

    @property
    def tasks(self) -> Value:
        field = self.program.field
        return (self.step.count + field("B") * field("spans")) * (field("D") // self.pack)

    def launch(self) -> None:
        program, step, length = self.program, self.step, self.program.field("L")
        in_place = step.out.address.eq(step.x.address)
        long = program.field("B") * length > step.count * self.span
        split = ((length > self.span) & (~in_place | long)).let()
        program.share("spans", select(split, ceil_div(length, self.span), 0))
        twice = (split & in_place & (self.history > 0)).let()
        with when(twice):
            program.scratch("windows", "float32", self.tasks * (self.pack * self.history))
        for i in loop(select(twice, 2, 1)):
            program.share("phase", select(twice, i + int(_Phase.STATES), int(_Phase.BOTH)))
            name = f"step_{'wide' if self.pack > 1 else 'any'}{program.variant}"
            program.launch(name, ceil_div(self.tasks, self.threads), self.threads, self._thread)

    def _thread(self, block: Value, thread: Value) -> None:
        step, field = self.step, self.program.field
        task = (block * self.threads + thread).let()
        with when(task < self.tasks):
            group, item = unravel(task, field("D") // self.pack)
            channels, head = ChannelPack((group * self.pack).let("d"), self.pack), item < step.count
            span, row = unravel(maximum(item - step.count, 0), maximum(field("spans"), 1))
            first = (span * self.span).let("first")
            # A request that starts later in the span has that part of it for its head.
            number = choose(head, lambda: item, lambda: step.reader().read("request", row, first))
            request = step.request(number)
            own = select(field("spans") > 0, minimum(request.length, self.span), request.length)
            begin = select(head, 0, maximum(first - request.start, own)).let("begin")
            end = minimum(first + self.span - request.start, request.length)
            stop = select(head, own, end).let("stop")
            with when(request.live & (head | (begin < stop))):
                self._serve(request, channels, task, head, begin, stop)
            with when(~request.live & field("phase").ne(int(_Phase.STATES))):
                for t in loop(stop, begin):
                    step.skip(request, channels, t)

    def _serve(
        self,
        request: Request,
        channels: ChannelPack,
        task: Value,
        head: Value,
        begin: Value,
        stop: Value,
    ) -> None:
        step, phase = self.step, self.program.field("phase")
        window = [Variable(channels.zero()) for _ in range(self.history)]

        def saved(j: int) -> Iterator[Value]:
            return ((j * self.pack + i) * self.tasks + task for i in range(self.pack))

        self._prefetch(request, channels, begin, stop)
        with when(phase.ne(int(_Phase.OUTPUTS))):
            self._recall(request, channels, window, begin)
            with when(head):
                step.write_states(request, lambda: [channels])
        with otherwise():
            for j, column in enumerate(window):
                column.set(bundle(map(self.program.memory("windows", "float32").load, saved(j))))
        with when(phase.eq(int(_Phase.STATES))):
            for j, column in enumerate(window):
                for offset, item in zip(saved(j), column.get(), strict=True):
                    self.program.memory("windows", "float32").store(offset, item)
        with otherwise():
            weights = Weights(step.filter, channels)
            for block in loop(ceil_div(stop - begin, self.rows)):
                t = (begin + block * self.rows).let()
                self._prefetch(request, channels, t + self.rows, stop)
                self._block(request, weights, window, t, stop)

    def _recall(
        self, request: Request, channels: ChannelPack, window: list[Variable], begin: Value
    ) -> None:
        """Fill the window with the samples before `begin`."""
        for j in loop(self.history):
            sample = self.step.sample(request, channels, (begin - self.history + j).let())
            for older, newer in zip(window, [*(w.get() for w in window[1:]), sample], strict=True):
                older.set(newer)

    def _address(self, tensor: Tensor, request: Request, channels: ChannelPack, t: Value) -> Value:
        return address_of(tensor, tensor.locate(request.row, channels.first, request.start + t))

    def _prefetch(self, request: Request, channels: ChannelPack, t: Value, stop: Value) -> None:
        for tensor in self.step.filter.inputs if self.pack > 1 else ():
            for i in range(self.rows):
                prefetch(self._address(tensor, request, channels, t + i), t + i < stop)

    def _block(
        self, request: Request, weights: Weights, window: list[Variable], t: Value, stop: Value
    ) -> None:
        step, channels = self.step, weights.channels
        loads = [
            {
                tensor.name: fetch(
                    tensor,
                    self._address(tensor, request, channels, t + i),
                    self.pack if tensor.axes == TOKENS else 1,
                    t + i < stop,
                )
                for tensor in step.filter.inputs
            }
            for i in range(self.rows)
        ]
        samples = [column.get() for column in window]
        for i, row in enumerate(loads):
            ready = weights.operands | {name: load() for name, load in row.items()}
            samples.append(step.filter.input(lambda tensor: ready[tensor.name]))
            with when(t + i < stop):
                z = weights.preactivation(lambda tap: samples[-1 - tap.fixed_delay])
                step.output(request, channels, t + i, z, ready)
        for column, sample in zip(window, samples[self.rows :], strict=True):
            column.set(sample)

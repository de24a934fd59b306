"""Draft trees and saved windows: the conditions on them, and their loops on any device.

A draft has a few tokens, so one thread takes them all, and reads each sample where it lies.
"""

from __future__ import annotations

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.statements import Memory, loop, otherwise, when
from ..tracing.tensors import Channels, Stage, Tensor
from ..tracing.values import Value, select
from .filter import Taps
from .requests import Request, Rules, Step


class Drafts:
    def __init__(self, step: Step) -> None:
        self.step, self.program = step, step.program
        self.children, self.siblings, self.parents = (
            Tensor(step.program, f"retrieve_{name}")
            for name in ("next_token", "next_sibling", "parent_token")
        )
        self.windows = Tensor(step.program, "intermediate_conv_window")
        self.window_slots = Tensor(step.program, "intermediate_state_indices")
        self.stage = Stage(
            "drafts",
            lambda: (step.count, step.program.field("D"), 1),
            self._serve,
            lambda: self.children.given | self.parents.given | self.windows.given,
            cost=16 * step.spec.width,
        )

    def check(self) -> None:
        step = self.step
        self.program.require(
            ~self.stage.wanted() | step.out.address.ne(step.x.address) | step.x.address.eq(0),
            InvalidValueError,
            "out is x; expected separate memory, because drafts read their ancestors from x.",
        )
        slides = self.windows.stride(1).eq(self.windows.stride(3)) & self.windows.stride(1).ne(0)
        self.program.require(
            ~(self.children.given & slides),
            InvalidValueError,
            "intermediate_conv_window overlaps itself; expected separate memory for each window "
            "of a tree, whose tokens do not follow one another.",
        )

    def expect(self, request: Request, rules: Rules) -> None:
        number, length, field = request.number, request.length, self.program.field
        for tensor in (self.children, self.parents, self.windows):
            rules.expect(
                ~tensor.given | (length <= tensor.size(1)),
                InvalidValueError,
                f"{tensor.name} has room for {{}} tokens; expected at least {{}}, for row {{}}.",
                *(tensor.size(1), length, number),
            )
        slot = self.window_slots.index_or(number, number)
        rules.expect(
            ~self.windows.given | ((slot >= 0) & (slot < field("window_slots"))),
            OutOfRangeError,
            "intermediate_state_indices gives row {} the slot {}; expected a slot below {}.",
            *(number, slot, field("window_slots")),
        )
        for t in loop(select(self.children.given & rules.kept, length, 0)):
            for tensor in (self.children, self.siblings):
                named = tensor.index(number, t)
                rules.expect(
                    named.eq(-1) | ((named > t) & (named < length)),
                    OutOfRangeError,
                    f"{tensor.name}[{{}}, {{}}] is {{}}; expected -1, or a later token below {{}}.",
                    *(number, t, named, length),
                )

    def _serve(self, number: Value, channels: Channels, _: Value) -> None:
        step, history = self.step, self.step.history
        request = step.request(number)
        with when(request.live):
            for t in loop(request.length):
                # The token's own sample, and then its ancestors'.
                lanes = channels.zero().lanes
                path = Memory.allocate(step.spec.compute_dtype, (history + 1) * lanes, "path")
                for back in loop(history + 1):
                    sample = step.sample(request, channels, request.read("ancestor", t, back))
                    path.store(back * lanes, sample)
                    with when(self.windows.given & (back < history)):
                        slot = self.window_slots.index_or(number, number)
                        channels.store(self.windows, (slot, t), history - 1 - back, sample)
                z = step.filter.preactivation(
                    Taps(step.spec),
                    step.filter.bias_of(channels),
                    step.filter.weights_of(channels),
                    lambda tap: path.load(tap.delay * lanes, lanes),
                )
                step.output(request, channels, t, z)
                with when(self.parents.given & channels.first.eq(0)):
                    step.reader({"live": True}).write(self.parents.name, number, t)
            step.write_states(request, lambda: [channels])
        with otherwise():
            for t in loop(request.length):
                step.skip(request, channels, t)

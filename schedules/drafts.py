"""Draft trees and saved windows: their tensors, and the conditions on them.

Drafts are a request's speculative tokens. In a tree, each names its first child and its next
sibling, or -1. A token's saved window is the state that the request would have if it ended
there; the windows are (slots, tokens, channels, columns).
"""

from __future__ import annotations

from ..core.errors import InvalidValueError, OutOfRangeError
from ..tracing.program import Program
from ..tracing.statements import choose, loop, when
from ..tracing.tensors import Tensor
from ..tracing.values import Value, constant, select
from .steps import Request, Rules

# Of the windows. A tree's tables have their tokens on the same axis.
_TOKEN_AXIS, _COLUMN_AXIS = 1, 3


class Drafts:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.children = Tensor(program, "retrieve_next_token")
        self.siblings = Tensor(program, "retrieve_next_sibling")
        self.parents = Tensor(program, "retrieve_parent_token")
        self.windows = Tensor(program, "intermediate_conv_window")
        self.window_slots = Tensor(program, "intermediate_state_indices")
        # With any of these, a call has drafts.
        self.tensors = (self.children, self.parents, self.windows)

    @property
    def given(self) -> Value:
        return self.children.given | self.parents.given | self.windows.given

    def window_slot(self, request: Request) -> Value:
        name = self.window_slots.name
        return choose(request.reader.given(name), lambda: request.read(name), request.number)

    def check(self) -> None:
        x, out = Tensor(self.program, "x"), Tensor(self.program, "out")
        self.program.require(
            # Empty tensors may both have a null address.
            ~self.given | out.address.ne(x.address) | x.address.eq(0),
            InvalidValueError,
            "out is x; expected separate memory, because drafts read their ancestors from x.",
        )
        # Equal strides for tokens and columns make each window a shifted view of the one before.
        by_token, by_column = self.windows.stride(_TOKEN_AXIS), self.windows.stride(_COLUMN_AXIS)
        slides = by_token.eq(by_column) & by_token.ne(0)
        self.program.require(
            ~(self.children.given & slides),
            InvalidValueError,
            "intermediate_conv_window overlaps itself; expected separate memory for each window "
            "of a tree, whose tokens do not follow one another.",
        )

    def expect(self, request: Request, rules: Rules) -> None:
        number, length, given = request.number, request.length, request.reader.given
        for tensor in self.tensors:
            with when(given(tensor.name)):
                rules.expect(
                    length <= tensor.size(_TOKEN_AXIS),
                    InvalidValueError,
                    f"{tensor.name} has room for {{}} tokens; expected at least {{}}, "
                    "for row {}.",
                    *(tensor.size(_TOKEN_AXIS), length, number),
                )
        with when(given(self.windows.name)):
            slot, slots = self.window_slot(request), self.program.field("window_slots")
            rules.expect(
                (slot >= 0) & (slot < slots),
                OutOfRangeError,
                "intermediate_state_indices gives row {} the slot {}; expected a slot below {}.",
                *(number, slot, slots),
            )
        is_tree = constant(given(self.children.name), "bool")
        # The links are read only if the tables have proved large enough.
        for t in loop(select(is_tree & rules.all_hold, length, 0)):
            for tensor in (self.children, self.siblings):
                linked_token = request.read(tensor.name, t)
                rules.expect(
                    linked_token.eq(-1) | ((linked_token > t) & (linked_token < length)),
                    OutOfRangeError,
                    f"{tensor.name}[{{}}, {{}}] is {{}}; expected -1, or a later token below {{}}.",
                    *(number, t, linked_token, length),
                )

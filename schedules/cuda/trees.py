"""A request's tree of drafts, in a block's shared memory. Positions are those of `openings.py`."""

from __future__ import annotations

from collections.abc import Callable

from ...tracing.statements import Memory, loop, when
from ...tracing.tensors import Tensor
from ...tracing.values import Int, Value, ceil_div, unravel
from ..serving import Serving
from .ptx import barrier
from .requests import Indexed, fetch_index

# The most tokens of a draft that a block has room for.
MAX_DRAFT = 64


class Tree:
    """Every thread of the block must make it, and then call `find_ancestors`."""

    def __init__(self, step: Serving, number: Value, thread: Value, threads: Int) -> None:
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

    def find_ancestors(self, tokens: Value, writes_parents: Value) -> None:
        """Fill `ancestors` with the position 0 to `history` steps above each token. Above the root,
        positions go on into the old state: -1, -2 and so on. A thread finds each token's parent,
        and then the threads share the entries. The block that `writes_parents` also stores the
        parents in the caller's tensor. A request that is skipped has no `tokens`."""
        step, thread, depth = self.step, self.thread, self.step.history + 1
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
        return self.ancestors.load((t * (self.step.history + 1) + back).cast("int64")).cast(t.dtype)

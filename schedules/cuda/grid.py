"""How forward and backward divide channels and tokens among threads.

A block is `lanes` packs of channels by a `team` of threads along time. Each thread takes up to
`repeat` tiles of `rows` tokens. Neighbouring threads are neighbours in memory. The grid has one
axis, whose limit is 2**31 - 1 blocks.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...core.formula import TOKENS
from ...core.spec import DTYPES, LAST, Spec
from ...tracing.program import Program
from ...tracing.statements import first_of
from ...tracing.tensors import Tensor
from ...tracing.values import Value, ceil_div, clamp, constant, select, unravel
from ..space import Knobs, Space, choices
from .access import ACCESS_BYTES, aligned

# A longer window does not fit in registers, and runs unscheduled.
_MAX_HISTORY = 31
_SHORT_HISTORY = 7
# Threads take fewer tiles each until there are about this many threads, which fill any GPU.
_ENOUGH_THREADS = 1 << 17
_OPTIONS = ("seq_idx", "cu_seqlens", "lengths", "initial_states", "dfinal_states", "residual")


def in_registers(spec: Spec) -> bool:
    return spec.history <= _MAX_HISTORY


def pack_sizes(spec: Spec, copies: int) -> tuple[int, ...]:
    """Channels per thread, widest first, when each needs `copies` of its weights and window."""
    unit = ACCESS_BYTES // DTYPES[spec.dtype].itemsize
    each = copies * (spec.width + spec.history + 2 + 2 * len(spec.formula.operands))
    return (*(n for n in (8, 4, 2) if n <= unit and n * each <= 72), 1)[:2]


def tile_space(spec: Spec, copies: int) -> Space:
    if not in_registers(spec):
        return {}
    long = spec.history > _SHORT_HISTORY
    if spec.layout == LAST:
        return {
            "lanes": pack_sizes(spec, copies),
            "rows": (32, 16) if long else (8, 4, 12, 16),
            "threads": (128, 64, 256),
            "team": (4, 1, 2) if copies == 1 else (4, 2, 8),
            "repeat": (1, 2) if long else (4, 1, 2, 8),
            "prefetch": (1, 0, 2),
        }
    unit = ACCESS_BYTES // DTYPES[spec.dtype].itemsize
    return {
        "rows": choices(16, 8) if long else (unit, 2 * unit),
        "threads": (128, 64, 256),
        "team": (32, 8, 16, 64),
        "repeat": (4, 2, 1) if long else (8, 4, 2, 1),
        "prefetch": (2, 0, 1, 4),
    }


class Form(enum.Enum):
    """What a kernel may assume of the tensors that are shaped like x."""

    # A tile starts on the boundary of a wide access, in all of them.
    WIDE = "wide"
    # That, and the call has none of `_OPTIONS`, whose code would take a third more registers.
    BARE = "bare"
    # It does so in the outputs. Inputs are loaded around it, and shifted in registers.
    SHIFTED = "shifted"
    # Nothing: each element is accessed by itself.
    ANY = "any"


def _every(conditions: Iterator[Value]) -> Value:
    return functools.reduce(operator.and_, conditions)


def _offset_bits(tensor: Tensor, other: Tensor | None = None) -> Value:
    """Nonzero if any row of `tensor` is off a boundary, or lies otherwise than that of `other`."""
    parts = [
        [t.address, t.stride(0) * t.itemsize, t.stride(1) * t.itemsize] if t else [constant(0)] * 3
        for t in (tensor, other)
    ]
    bits: Value = functools.reduce(operator.or_, map(operator.sub, *parts))
    return bits & (ACCESS_BYTES - 1)


@dataclass(frozen=True)
class Grid:
    """`pack` channels go to a thread. Channel-first tiles follow the alignment of `output`."""

    program: Program
    form: Form
    pack: int
    knobs: Knobs
    output: Tensor

    @classmethod
    def each(
        cls, program: Program, knobs: Knobs, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Grid]:
        """On the host: a branch for each form."""
        inputs = [tensor for tensor in inputs if tensor.axes == TOKENS]
        pack, axis = knobs.get("lanes", 1), 1 if program.spec.layout == LAST else 2

        def on_boundary(tensor: Tensor) -> Value:
            if axis == 1:
                return aligned(tensor, 1, pack) & (program.field("D") % pack).eq(0)
            return ~tensor.given | _offset_bits(tensor, outputs[0]).eq(0)

        dense = _every(
            t.dense_along(axis)
            & (t.stride(0) >= 0)
            & ((t.stride(3 - axis) > 0) | t.size(3 - axis).eq(1) | ~t.given)
            for t in (*inputs, *outputs)
        )
        writable = (dense & _every(map(on_boundary, outputs))).let()
        wide = (writable & _every(map(on_boundary, inputs))).let()
        options = [Tensor(program, name) for name in _OPTIONS if name in program.fields.arguments]
        forms = {
            Form.BARE: wide & _every(~tensor.given for tensor in options),
            Form.WIDE: wide,
            Form.SHIFTED: writable,
        }
        if program.spec.history > _SHORT_HISTORY:
            # Arithmetic bounds such a kernel, and each form takes seconds to compile.
            forms = {Form.WIDE: wide} if axis == 2 or pack > 1 else {}
        elif axis == 1 and pack == 1:
            del forms[Form.SHIFTED]
        for form in first_of(forms, Form.ANY):
            yield cls(program, form, 1 if form is Form.ANY else pack, knobs, outputs[0])

    @property
    def across_channels(self) -> bool:
        return self.program.spec.layout == LAST

    @property
    def chunked(self) -> bool:
        """Whether one access has several tokens."""
        return not self.across_channels and self.form is not Form.ANY

    @property
    def bare(self) -> bool:
        return self.form is Form.BARE

    @property
    def rows(self) -> int:
        return self.knobs["rows"]

    @property
    def threads(self) -> int:
        return self.knobs["threads"]

    @property
    def team(self) -> int:
        return self.knobs["team"]

    @property
    def lanes(self) -> int:
        return self.threads // self.team

    @property
    def _registers(self) -> int:
        """A bound just above what a thread needs. Left alone, ptxas takes a third more."""
        spec, backward = self.program.spec, self.program.spec.op == "backward"
        if not self.across_channels or spec.fuse or spec.history > 3:
            return 256
        rows = 2 * self.rows + 3 * spec.history if backward else self.rows + spec.history
        loaded = rows * -(-self.pack * self.output.itemsize // 4)
        held = self.pack * (1 + backward) * (spec.width + spec.history + 2)
        needed = loaded + held + {Form.BARE: 12, Form.WIDE: 34}.get(self.form, 72)
        return next((bound for bound in (128, 168) if needed <= bound), 256)

    def plan(self) -> Value:
        """On the host: cut each row into chunks, one for each block, and say how many."""
        program, length = self.program, self.program.field("L")
        if self.chunked:
            # A row that starts off a boundary has a first tile that begins before it.
            length += select(_offset_bits(self.output).eq(0), 0, ACCESS_BYTES // 2)
        groups = ceil_div(program.field("D"), self.lanes * self.pack).let()
        turns = ceil_div(length, self.team * self.rows).let()
        spare = program.field("B") * groups * turns // (_ENOUGH_THREADS // self.threads)
        most = clamp(spare, 1, self.knobs["repeat"])
        # Rounding down to even chunks saves a last one that is nearly empty.
        chunks = clamp((turns + most // 4) // most, turns.ne(0).cast("int64"), turns).let()
        program.share("groups", groups)
        program.share("chunks_per_row", chunks)
        program.share("repeat", ceil_div(turns, clamp(chunks, 1, turns + 1)))
        return chunks

    def launch(self, name: str, body: Callable[[Place], None]) -> None:
        """After `plan`."""
        field = self.program.field

        def kernel(block: Value, thread: Value) -> None:
            # Dividing in 32 bits takes a fifth of the instructions.
            block, member, groups, chunks = (
                value.cast("uint32")
                for value in (block, thread, field("groups"), field("chunks_per_row"))
            )
            if self.across_channels:
                lane, member = unravel(member, self.lanes)
                group, chunk, row = unravel(block, groups, chunks)
            else:
                member, lane = unravel(member, self.team)
                chunk, group, row = unravel(block, chunks, groups)
            indices = (index.cast("int64").let() for index in (row, chunk, group, lane, member))
            body(Place(self, thread, *indices))

        name = f"{name}_{self.form.value}{self.program.variant}"
        blocks = field("B") * field("groups") * field("chunks_per_row")
        resident = max((1 << 16) // (self._registers * self.threads), 1)
        self.program.launch(name, blocks, self.threads, kernel, resident)


@dataclass(frozen=True)
class Place:
    """One thread's position in the grid."""

    grid: Grid
    thread: Value
    row: Value
    chunk: Value
    group: Value
    lane: Value
    member: Value

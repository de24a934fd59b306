"""A case's arguments: seeded random values, valid indices, and outputs full of NaN."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..core.formula import CHANNELS, HEADS, POSITIONS, ROWS, TAPS, TOKENS
from ..core.signatures import signature
from ..core.spec import MASK_DTYPES, Spec
from ..runtime.dense import result_shape
from .accuracy import Array
from .cases import Case

_BLOCK = 4
# The tokens of each sequence, where they are packed at regular intervals.
_DOCUMENT = 300


class _Maker:
    def __init__(self, spec: Spec, case: Case) -> None:
        self.spec, self.case, self.options = spec, case, case.options
        self.random = np.random.default_rng(case.seed)
        self.dtypes = {argument.name: argument.kind for argument in signature(spec)}
        self.axes = {argument.name: argument.axes for argument in signature(spec)}
        self.arguments: dict[str, Any] = {}

    def floats(self, name: str, *shape: int, option: str = "") -> None:
        if name in self.dtypes and (not option or option in self.options):
            values: Array = self.random.standard_normal(shape, np.float32)
            if "integers" in self.options:
                values = np.rint(values) + 0.0
            elif "extremes" in self.options and name == "x":
                large = 1e3 if "float16" in self.spec.dtypes else 1e30
                values *= self.random.choice(np.array([1, 30, 100, large], np.float32), shape)
            elif "level" in self.options and not name.startswith("d"):
                # Every channel is alike, so a norm sees a mean and no spread.
                axes = self.axes[name]
                for axis in (axes.index(each) for each in ("D", "heads") if each in axes):
                    values[...] = values.take([0], axis)
            elif self.dtypes[name] == "float64":
                values = values + self.random.standard_normal(shape) * 1e-7
            self.arguments[name] = values.astype(self.dtypes[name])

    def blank(self, name: str, *shape: int, option: str = "") -> None:
        if name in self.dtypes and (not option or option in self.options):
            self.arguments[name] = np.full(shape, np.nan, self.dtypes[name])

    def integers(self, name: str, values: Any) -> None:
        self.arguments[name] = np.asarray(values, np.int32 if self.case.seed % 2 else np.int64)

    def offsets(self, count: int, total: int) -> Array:
        cuts = np.sort(self.random.integers(0, total + 1, max(count - 1, 0)))
        return np.concatenate([[0], cuts, [total] * (count > 0)]).astype(np.int64)

    def results(self, *tokens: int) -> dict[str, tuple[int, ...]]:
        """The shape of each result, for an x of this one."""
        rows, channels, *length = tokens
        return {
            result.name: (rows, len(result.channels or range(channels)), *length)
            for result in self.spec.formula.results
        }

    def filter(self, *tokens: int) -> None:
        self.floats("x", *tokens)
        self.floats("weight", self.case.channels, self.spec.width)
        self.floats("bias", self.case.channels, option="bias")
        self.floats("residual", *tokens, option="residual")
        for name, shape in self.results(*tokens).items():
            self.blank(name, *shape)
        self.arguments["silu"] = "silu" in self.options
        heads = tokens[0], (*tokens, 1)[2], self.case.heads
        shapes = {CHANNELS: tokens[1:2], POSITIONS: tokens[::2], ROWS: tokens[:2], HEADS: heads}
        shapes[TAPS] = (*heads, self.spec.width)
        for operand in self.spec.formula.operands:
            name, shape = operand.name, shapes.get(operand.axes, tokens)
            if self.dtypes[name] in MASK_DTYPES:
                self.arguments[name] = (self.random.random(shape) < 0.8).astype(self.dtypes[name])
            else:
                self.floats(name, *shape)
            self.blank(f"d{name}", *shape)

    def whole(self) -> None:
        case, options = self.case, self.options
        rows, states, length = case.batch, case.batch, case.length
        if "cu_seqlens" in options:
            rows, states = 1, case.batch + 2
            used = length * 2 // 3 if "short" in options else length
            self.integers("cu_seqlens", self.offsets(states, used))
        tokens, state = (rows, case.channels, length), (states, case.channels, self.spec.history)
        self.filter(*tokens)
        if "seq_idx" in options:
            ids = (self.random.random((rows, length)) < min(3 / max(length, 1), 0.5)).cumsum(1)
            if "regular" in options:
                ids = np.tile(np.arange(length) // _DOCUMENT, (rows, 1))
            if "irregular" in options:
                ids = self.random.integers(0, 3, (rows, length))
            if "padding" in options:
                ids = np.where(ids % 3 == case.seed % 3, -1, ids)
            self.integers("seq_idx", ids)
        if "lengths" in options:
            self.integers("lengths", self.random.integers(0, length + 1, rows))
        # Padding may hold anything.
        ends = self.arguments.get("lengths", self.arguments.get("cu_seqlens", [])[-1:])
        operands = (o.name for o in self.spec.formula.operands if o.axes == TOKENS)
        for name, (row, end) in itertools.product(("x", *operands), enumerate(ends)):
            self.arguments[name][row, :, end:] = np.nan
        for operand, (row, end) in itertools.product(self.spec.formula.with_heads, enumerate(ends)):
            self.arguments[operand.name][row, end:] = np.nan
        if "nan" in options and all(tokens):
            self.arguments["x"][0, 0, length // 2] = np.nan
            self.arguments["x"][-1, -1, -1] = np.nan if self.spec.fuse else np.inf
        self.floats("initial_states", *state, option="initial")
        self.blank("final_states_out", *state, option="final")
        for name, shape in self.results(*tokens).items():
            self.floats(f"d{name}", *shape)
        self.floats("dfinal_states", *state, option="final")
        self.blank("dx", *tokens)
        self.blank("dweight", case.channels, self.spec.width)
        self.blank("dbias", case.channels, option="bias")
        self.blank("dinitial_states", *state, option="initial")
        if self.spec.op == "forward" and self.spec.state_dtype == self.spec.final_dtype:
            self.alias("final_states_out", "initial_states")

    def alias(self, output: str, source: str) -> None:
        if "in_place" in self.options and source in self.arguments:
            self.arguments[output] = self.arguments[source]

    def columns(self) -> int:
        spare = 0 if "shortest" in self.options else 4 if "long" in self.options else 1
        return self.spec.history + spare

    def step(self, *tokens: int) -> None:
        self.filter(*tokens)
        if "keep" in self.options:
            for name, shape in self.results(*tokens).items():
                self.floats(name, *shape)
            self.arguments["keep_skipped"] = True
        if len(self.spec.formula.results) == 1 and not self.spec.formula.results[0].channels:
            self.alias("out", "x")

    def update(self) -> None:
        case, slots = self.case, self.case.batch
        self.step(case.batch, case.channels, *[case.length][: case.length != 1 or case.seed % 2])
        if "slots" in self.options:
            slots += 2
            picks = self.random.permutation(slots)[: case.batch]
            self.integers("conv_state_indices", np.where(np.arange(case.batch) % 8 == 1, -1, picks))
        if "ring" in self.options:
            self.integers("cache_seqlens", self.random.integers(0, 50, case.batch))
        self.floats("conv_state", slots, case.channels, self.columns())
        self.floats("final_state_out", slots, case.channels, self.columns(), option="final")

    def serving(self) -> None:
        case, options, random, history = self.case, self.options, self.random, self.spec.history
        count, lengths = case.batch, np.full(case.batch, case.length)
        if "ragged" in options:
            count += 0 if "all_live" in options else 2
            offsets = self.offsets(count, case.batch * case.length)
            if "even" in options:
                offsets = np.arange(count + 1) * case.length
            elif "one_long" in options:
                offsets = np.append(np.arange(count), count - 1 + case.length)
            lengths = np.diff(offsets)
            self.integers("query_start_loc", offsets)
            self.step(1, case.channels, offsets[-1] + 3 * (case.seed % 2))
        else:
            self.step(count, case.channels, case.length)
        columns = self.columns()
        computed = random.integers(0, 3, count) * random.integers(1, 6, count)
        if "drafts" in options:
            columns = history + (2 if "right" in options else max(lengths, default=0))
            self.integers("num_accepted_tokens", random.integers(1, columns - history + 2, count))
        if options & {"right", "prefix"}:
            self.integers("num_computed_tokens", computed)
        if "resumes" in options:
            self.arguments["has_initial_state"] = random.random(count) < 0.7
        blocks = 1
        if "prefix" in options:
            last = np.maximum(computed + lengths - 1, 0) // _BLOCK
            blocks = max((computed + lengths) // _BLOCK, default=0) + 1
            self.integers("block_idx_first_scheduled_token", computed // _BLOCK)
            self.integers("block_idx_last_scheduled_token", last)
            self.integers("initial_state_idx", np.maximum(computed - 1, 0) // _BLOCK)
        if options & {"slots", "prefix"}:
            table = 1 + random.permutation(count * blocks).reshape(count, blocks)
            if "all_live" not in options:
                table[1::8] = -1
            self.integers("cache_indices", table if "prefix" in options else table[:, 0])
        self.floats("conv_states", count * blocks + 1, case.channels, columns)
        self.drafts(count, case.length)
        right, pangu = "right" in options, "pangu" in options
        self.arguments |= {"block_size": _BLOCK, "pad_slot_id": -1, "null_block_id": 0}
        self.arguments |= {"right_aligned": right, "zero_first": pangu}

    def drafts(self, count: int, length: int) -> None:
        if "tree" in self.options:
            children, siblings = np.full((2, count, length), -1)
            for row, t in itertools.product(range(count), range(length - 1, 0, -1)):
                parent = self.random.integers(max(t - 3, 0), t)
                siblings[row, t], children[row, parent] = children[row, parent], t
            self.integers("retrieve_next_token", children)
            self.integers("retrieve_next_sibling", siblings)
            self.integers("retrieve_parent_token", np.full((count, length), -7))
        if "windows" in self.options:
            shape = count + 1, length + 1, self.case.channels, self.spec.history
            self.floats("intermediate_conv_window", *shape)
            self.integers("intermediate_state_indices", self.random.permutation(count + 1)[:count])

    def dense(self) -> None:
        geometry, case = self.spec.geometry, self.case
        assert geometry
        source = (case.batch, case.channels, *(case.rows, case.length)[-len(geometry.kernel) :])
        result = result_shape(source, geometry)
        self.floats("x", *source)
        self.floats("weight", *geometry.weight_shape)
        self.floats("bias", geometry.out_channels, option="bias")
        self.floats("dout", *result)
        self.blank("out", *result)
        self.blank("dx", *source)
        self.blank("dweight", *geometry.weight_shape)
        self.blank("dbias", geometry.out_channels, option="bias")


def make_arguments(spec: Spec, case: Case) -> dict[str, Any]:
    """NumPy arrays and numbers by argument name. Two names for one array mean in-place."""
    maker = _Maker(spec, case)
    steps = {"update": maker.update, "serving": maker.serving}
    (maker.dense if spec.geometry else steps.get(spec.op, maker.whole))()
    return maker.arguments

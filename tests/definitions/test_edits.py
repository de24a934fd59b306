"""After any edit to a definition, the fast kernels follow it, or the build names the block.

Every block gets each kind of edit that fits it. Those that no template refuses go into one
definition, each for calls of its own size, so that one fast kernel and one unscheduled one show
whether all are followed.
"""

import numpy as np
import pytest
import tvm_ffi
from support import CHECKER
from tvm import ir, tirx

import convsmith
from convsmith.codegen.library import build_library
from convsmith.core import targets
from convsmith.core.backends import CUDA
from convsmith.core.spec import DENSE_OPS, OPS, Geometry, Spec
from convsmith.schedules import catalog
from convsmith.tracing.blocks import Blocks, as_expr, loads_in, where
from convsmith.verify.cases import Case
from convsmith.verify.check import Subject, outputs
from convsmith.verify.inputs import make_arguments
from convsmith.verify.reference import expected

GEOMETRY = Geometry.of(4, 6, 3, padding=1)
OPTIONS = {
    "forward": ["silu bias residual initial final", "silu bias lengths"],
    "backward": ["silu bias initial final", "silu bias lengths"],
    "update": ["silu bias residual slots", "silu ring"],
    "serving": [
        "silu bias residual ragged slots all_live drafts",
        "slots all_live tree windows",
        "ragged prefix resumes all_live",
        "right drafts prefix all_live",
        "right ragged slots pangu long all_live",
        "right prefix pangu all_live",
    ],
}
ADD_BLOCK = Blocks.add_block


def another_constant(store, when):
    """A real number gets a term more. An integer or a flag becomes 0, which is a valid index."""
    value = store.value
    is_real = "float" in str(value.ty.dtype)
    return where(when, value + as_expr(0.5, value) if is_real else as_expr(0, value), value)


def another_index(store, when):
    """Other buffers are read at the first place of their last axis."""

    def moved(load):
        if load.source.same_as(store.buffer) or not len(load.indices):
            return load
        return load.source[(*load.indices[:-1], where(when, 0, load.indices[-1]))]

    return tvm_ffi.structural_map(store.value, (ir.TensorLoad, moved))


def another_condition(store, when):
    """A choice always goes the second way, which is the one that reads nothing unguarded."""

    def chosen(call):
        if not getattr(call.op, "name", "").endswith("if_then_else"):
            return call
        condition, yes, no = call.args
        return (
            call if loads_in(no) else where(tirx.all(condition, tirx.Not(as_expr(when))), yes, no)
        )

    return tvm_ffi.structural_map(store.value, (ir.Call, chosen))


def edited(body, edit, when):
    if isinstance(body, tirx.IfThenElse):
        if edit is another_condition:
            return tirx.IfThenElse(
                tirx.all(body.condition, tirx.Not(as_expr(when))), body.then_case, None
            )
        return tirx.IfThenElse(body.condition, edited(body.then_case, edit, when), None)
    return tirx.BufferStore(body.buffer, edit(body, when), list(body.indices))


def size_for(number, spec):
    """The axis whose size turns the edit of this number on, and that size."""
    return ("B", number + 1) if spec.geometry else ("D", 8 * (number + 1))


def apply(monkeypatch, edits):
    def add_block(self, name, axes, body, init=None, materialized=False):
        for number, (block, edit) in enumerate(edits):
            if block == name:
                axis, size = size_for(number, self.spec)
                body = edited(body, edit, self.number(axis) == size)
        ADD_BLOCK(self, name, axes, body, init, materialized)

    monkeypatch.setattr(Blocks, "add_block", add_block)


def all_edits(spec):
    definition = catalog.definition(spec)
    used = definition.needed([name for name in definition.blocks if name in definition.arguments])
    for name, block in definition.blocks.items():
        for edit in (another_constant, another_index, another_condition) if name in used else ():
            changed = edited(block.body, edit, definition.number("B") == 1)
            # A state that ends before column 0 lies outside the pool, so that edit has no meaning.
            is_valid = name not in ("past", "stop") or edit is not another_constant
            if is_valid and not tvm_ffi.structural_equal(changed, block.body):
                yield name, edit


def built(spec, target, variants, folder):
    folder.mkdir()
    assert build_library(spec, target, variants, folder)[1] is None
    return Subject(spec, folder / "kernel.so", target.backend, target.backend == CUDA)


def outcome(kernel, case, arguments, names):
    """An edit may make the kernel refuse the call."""
    try:
        return CHECKER.call(outputs, kernel, case, arguments, names)[0]
    except convsmith.Error as error:
        return str(error)


@pytest.mark.parametrize("target", ["cpu", "h100"])
@pytest.mark.parametrize("op", OPS)
def test_each_edit_is_followed_or_named(op, target, monkeypatch, tmp_path):
    spec = Spec.of(op, "float32", 3, "last", geometry=GEOMETRY if op in DENSE_OPS else None)
    found, edits, accepted = targets.resolve(target), list(all_edits(spec)), []
    assert len(edits) >= 6
    for block, edit in edits:
        apply(monkeypatch, [(block, edit)])
        if reason := catalog.mismatch(spec, found):
            assert f"the block {block} " in reason
        else:
            accepted.append((block, edit))
    assert len(accepted) < len(edits)

    apply(monkeypatch, accepted)
    fast = built(spec, found, [(0, {})], tmp_path / "fast")
    plain = built(spec, targets.host_cpu(), [], tmp_path / "plain")
    changed = set()
    for number, (block, edit) in enumerate(accepted):
        _, size = size_for(number, spec)
        for options in OPTIONS.get(op, ["bias"]):
            if block == "upto" and "right" in options and "drafts" in options:
                # After a rollback, so many samples before position 0 begin outside the pool.
                continue
            if block == "target" and "prefix" in options:
                # A request's snapshots would share a slot, which leaves it unspecified.
                continue
            length = 37 if op in ("forward", "backward") else 3
            # A step has one request: edits can make several share a slot, which is unspecified.
            rows = 3 if op in ("forward", "backward") else 1
            sizes = (size, 4, 9) if spec.geometry else (rows, size, length)
            case = Case(*sizes, frozenset(options.split()))
            arguments = make_arguments(spec, case)
            unedited = expected(spec, arguments)
            got, want = (outcome(kernel, case, arguments, [*unedited]) for kernel in (fast, plain))
            if isinstance(want, str):
                # A GPU cannot refuse a bad index, and skips the request.
                assert found.backend == CUDA or got == want
                changed.add((block, edit))
                continue
            for name in unedited:
                message = f"{edit.__name__} in {block}, with {options}: {name}"
                np.testing.assert_allclose(got[name], want[name], 1e-3, 1e-3, err_msg=message)
                if not np.allclose(want[name], unedited[name].want, 1e-3, 1e-3, equal_nan=True):
                    changed.add((block, edit))
    # Otherwise the comparison would prove nothing.
    assert 2 * len(changed) >= len(accepted)

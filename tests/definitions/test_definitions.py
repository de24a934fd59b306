"""The definitions are real TensorIR, and every kernel follows from them."""

import pytest
from support import assert_correct, cli
from tvm import ir, s_tir, tirx

from convsmith.artifacts import builder
from convsmith.codegen.library import build_library, listing
from convsmith.core import targets
from convsmith.core.backends import CUDA
from convsmith.core.child import LightChild
from convsmith.core.functions import FUNCTIONS
from convsmith.core.spec import DENSE_OPS, OPS, Geometry, Spec
from convsmith.definitions import convolution
from convsmith.schedules import catalog
from convsmith.verify.accuracy import judge
from convsmith.verify.cases import Case
from convsmith.verify.check import Subject, outputs
from convsmith.verify.compare import compare
from convsmith.verify.inputs import make_arguments
from convsmith.verify.reference import expected

GEOMETRY = Geometry.of(4, 6, (2, 3), stride=2, padding=1, groups=2)


def spec_of(op):
    return Spec.of(op, width=3, geometry=GEOMETRY if op in DENSE_OPS else None)


@pytest.mark.parametrize("op", OPS)
def test_a_definition_has_shaped_buffers_symbolic_sizes_and_reductions(op):
    function = catalog.definition(spec_of(op)).function()
    batch = function.params[0].shape[0]
    assert isinstance(batch, ir.Var)
    assert batch.name == "B"
    schedule = s_tir.Schedule(function)
    blocks = [schedule.get(b) for b in schedule.get_child_blocks(schedule.get_sblock("root"))]
    kinds = {axis.iter_type for block in blocks for axis in block.iter_vars}
    assert {tirx.IterVar.DataPar, tirx.IterVar.CommReduce} <= kinds
    assert all(block.writes for block in blocks)


def test_inspect_prints_the_definition(artifact):
    report = cli("inspect", artifact, "--op", "forward", "--layout", "last", "--show", "definition")
    (kernel,) = report["kernels"]
    assert "def forward(x: T.Buffer((" in kernel["listing"]
    assert "z[b, d, t] = z[b, d, t] + weight[d, k] * window[b, d, t, k]" in kernel["listing"]


@pytest.mark.parametrize(
    ("op", "target"), [*((op, "cpu") for op in OPS), ("backward", "h100"), ("serving", "h100")]
)
@pytest.mark.exhaustive
def test_a_scalar_kernel_is_right_with_every_option(op, target):
    found = targets.resolve(target)
    artifact = builder.kernel(spec_of(op), found, ())
    results = compare(artifact, artifact.kernels, emulate=found.backend == CUDA)
    assert len(results) > 5
    assert [f"{r.case}: {r.detail}" for r in results if not r.ok] == []


def test_scalar_compares_a_template_with_its_definition():
    assert_correct(
        Spec.of("update"), scalar=lambda spec: builder.kernel(spec, targets.host_cpu(), ())
    )


def errors(spec, target, folder, case, *meanings):
    """The worst error of the fast kernel that this process generates, against the reference of
    each `(spec, changed arguments)`."""
    found = targets.resolve(target)
    build_library(spec, found, [(0, {})], folder)
    subject = Subject(spec, folder / "kernel.so", found.backend, found.backend == CUDA)
    arguments = make_arguments(spec, case)
    wanted = [expected(other, arguments | change(arguments)) for other, change in meanings]
    with LightChild() as child:
        results, stray = child.call(outputs, subject, case, arguments, [*wanted[0]])
    assert stray.error_to_bound == 0
    return [{n: judge(n, results[n], e).error_to_bound for n, e in each.items()} for each in wanted]


@pytest.mark.parametrize("target", ["cpu", "h100"])
@pytest.mark.parametrize(
    ("op", "layout"), [("forward", "first"), ("backward", "last"), ("update", "last")]
)
def test_fast_kernels_and_gradients_follow_one_changed_row(
    op, layout, target, monkeypatch, tmp_path
):
    spec = Spec.of(op, "float32", 2, layout)
    changed = Spec.of(op, "float32", 2, layout, fuse="tanh(conv(x) * 0.5) + 1")
    monkeypatch.setitem(FUNCTIONS, "silu", lambda v: FUNCTIONS["tanh"](v * 0.5) + 1)
    case = Case(2, 64, 1 if op == "update" else 150, frozenset(["silu", "bias"]))
    new, old = errors(
        spec, target, tmp_path, case, (changed, lambda _: {"silu": False}), (spec, lambda _: {})
    )
    assert max(new.values()) <= 1
    assert min(error for name, error in old.items() if name != "conv_state") > 100


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_fast_kernels_follow_a_changed_sum(target, monkeypatch, tmp_path):
    def doubled(f, seen, materialized=False):
        load = f.load
        monkeypatch.setattr(f, "load", lambda n, *at: load(n, *at) * (2 if n == "weight" else 1))
        return convolution.convolve(f, seen, materialized)

    monkeypatch.setattr("convsmith.definitions.forward.convolve", doubled)
    spec, case = Spec.of("forward", width=2), Case(1, 64, 150, frozenset(["bias"]))
    new, old = errors(
        spec,
        target,
        tmp_path,
        case,
        (spec, lambda a: {"weight": 2 * a["weight"]}),
        (spec, lambda _: {}),
    )
    assert new["out"] <= 1 < old["out"]


@pytest.mark.parametrize(
    ("edit", "missing"),
    [
        (lambda f, b, d, t: f.load("x", b, d, t - 1), "x at another place"),
        (lambda f, b, d, t: f.load("x", b, d, t) * f.real(t), "the index t"),
        (lambda f, b, d, t: f.load("x", b, d, t) * f.real(f["lengths"][b]), "elements of lengths"),
    ],
)
def test_a_template_refuses_what_it_does_not_supply(edit, missing, monkeypatch):
    def signal(f, *_):
        f.compute("u", f.shape("x"), lambda b, d, t: edit(f, b, d, t))

    monkeypatch.setattr("convsmith.definitions.forward.signal", signal)
    with pytest.raises(AssertionError, match=missing):
        listing(Spec.of("forward"), targets.host_cpu(), [(0, {})], "tir")

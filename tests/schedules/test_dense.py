from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import assert_correct, assert_meets_rule, close, sample_space

import convsmith
from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.backends import CUDA
from convsmith.core.child import LightChild
from convsmith.core.spec import DENSE_OPS, Geometry, Spec
from convsmith.runtime.kernels import kernels
from convsmith.verify.cases import Case
from convsmith.verify.check import Subject, check, outputs
from convsmith.verify.inputs import make_arguments
from convsmith.verify.reference import expected

AWKWARD = Geometry.of(
    36, 34, (3, 2), stride=(2, 3), padding=((1, 2), 1), dilation=(1, 2), groups=2, flip=True
)
CAUSAL = Geometry.of(70, 5, 3, padding="causal", dilation=8)
FAR_APART = Geometry.of(2, 3, (2, 3), stride=(1, 3), padding=(40, (300, 7)), dilation=(64, 200))
DEPTHWISE = Geometry.of(300, 300, 5, stride=2, padding=2, groups=300)
EVEN = Geometry.of(32, 72, (3, 3), padding=1)


def subject(spec, target, schedules=None):
    artifact = builder.kernel(spec, targets.resolve(target), schedules)
    (entry,), backend = artifact.kernels, artifact.target.backend
    return Subject(spec, artifact.path(entry), backend, emulated=backend == CUDA)


@pytest.mark.parametrize("op", DENSE_OPS)
@pytest.mark.parametrize(
    ("target", "dtype", "layout", "geometry"),
    [
        ("cpu", "float32", "last", AWKWARD),
        ("cpu", "bfloat16", "first", AWKWARD),
        ("cpu", "float16", "last", CAUSAL),
        ("cpu", "float32", "first", FAR_APART),
        ("h100", "bfloat16", "last", AWKWARD),
        ("h100", "bfloat16", "first", Geometry.of(8, 8, 3, groups=2)),
        ("t4", "float16", "first", CAUSAL),
        ("t4", "float32", "first", CAUSAL),
    ],
)
@pytest.mark.exhaustive
def test_a_sample_of_each_search_space(op, target, dtype, layout, geometry):
    spec = Spec.of(op, dtype, layout=layout, geometry=geometry)
    assert_correct(spec, target, *sample_space(spec, target, 1))


@pytest.mark.parametrize("op", DENSE_OPS)
@pytest.mark.parametrize(
    ("target", "dtype", "layout", "geometry"),
    [
        ("cpu", "bfloat16", "last", AWKWARD),
        ("cpu", "float32", "first", AWKWARD),
        ("cpu", "float32", "last", DEPTHWISE),
        ("x86-64-v3", "float32", "last", Geometry.of(3, 70, (3, 3), stride=2, padding=1)),
    ],
)
def test_vectors_across_the_channels(op, target, dtype, layout, geometry):
    if targets.lacks(targets.resolve(target)):
        pytest.skip(f"this machine cannot run {target}")
    assert_correct(Spec.of(op, dtype, layout=layout, geometry=geometry), target, {"tile": 256})


@pytest.mark.parametrize("op", DENSE_OPS)
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.exhaustive
def test_tensor_cores_take_aligned_images_by_wide_accesses_and_others_too(op, layout):
    tested = subject(Spec.of(op, "float16", layout=layout, geometry=EVEN), "h100")
    # Several tiles and slices. Rows of 20 keep a channel-first image aligned only as a whole.
    cases = [
        Case(3, 32, length, frozenset(options.split()), memory, rows=6)
        for length, options, memory in [
            (20, "bias integers", "tight"),
            (20, "", "sliced"),
            (20, "bias", "odd"),
            (19, "", "tight"),
        ]
    ]
    with LightChild() as child:
        for case in cases:
            worst = child.call(check, tested, case)
            assert worst.error_to_bound <= 1, f"{case}: {worst}"


def test_long_sums_on_tensor_cores_meet_the_rule():
    """They truncate. Where a sum climbs and then cancels, that error is all that is left."""
    spec = Spec.of("conv", "float16", layout="last", geometry=Geometry.of(16384, 8, 1))
    x, weight = np.full((1, 16384, 2), 0.7, np.float16), np.full((8, 16384, 1), 0.3, np.float16)
    weight[:, 8192:] *= -1
    arguments = {"x": x, "weight": weight, "out": np.ones((1, 8, 2), np.float16)}
    with LightChild() as child:
        worst = child.call(check, subject(spec, "h100"), Case(*x.shape), arguments)
    assert worst.error_to_bound <= 1, str(worst)


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_all_ones_give_8_7_6(target):
    spec = Spec.of(
        "conv-backward-weight", "float16", geometry=Geometry.of(16, 16, 3, padding=(0, 2))
    )
    ones, tested = np.ones((1, 16, 8), np.float16), subject(spec, target)
    arguments = {
        "x": ones,
        "dout": ones.copy(),
        "dweight": np.full((16, 16, 3), np.nan, np.float16),
    }
    with LightChild() as child:
        results, stray = child.call(outputs, tested, Case(1, 16, 8), arguments, ["dweight"])
    assert (results["dweight"] == [8, 7, 6]).all()
    assert stray.error_to_bound == 0
    if target != "cpu":
        assert (
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
            in next(tested.library.parent.glob("*.ptx")).read_text()
        )


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", "float32"), ("cpu", "float64"), ("h100", "float32")]
)
def test_backward_data_agrees_with_the_scalar_kernel_and_the_reference(target, dtype, flip):
    spec = Spec.of(
        "conv-backward-data", dtype, layout="first", geometry=Geometry.of(3, 9, (5, 5), flip=flip)
    )
    tested, scalar, case = (
        subject(spec, target),
        subject(spec, target, ()),
        Case(5, 3, 50, rows=50),
    )
    with LightChild() as child:
        # The output starts full of NaN.
        for against in (None, scalar):
            assert child.call(check, tested, case, None, against).error_to_bound <= 1


@pytest.mark.parametrize("target", ["cpu", "h100"])
@pytest.mark.parametrize("op", DENSE_OPS)
def test_the_fast_kernels_follow_a_changed_definition(op, target, tmp_path, monkeypatch):
    """The taps are mirrored, and the gathered sums get a ReLU."""
    from tvm import tirx

    from convsmith.codegen.library import build_library
    from convsmith.definitions.dense import _Layer

    def with_relu(layer, produced, window, factor, finish):
        gather(layer, produced, window, factor, lambda *a: tirx.max(finish(*a), layer.f.real(0)))

    gather = _Layer.gather
    monkeypatch.setattr(_Layer, "gather", with_relu)
    monkeypatch.setattr(_Layer, "tap", lambda _, o, c, ky, kx: (o, c, 2 - kx))
    spec, found = Spec.of(op, "float16", geometry=Geometry.of(8, 8, 3)), targets.resolve(target)
    build_library(spec, found, [(0, {})], tmp_path)
    tested = Subject(spec, tmp_path / "kernel.so", found.backend, found.backend == CUDA)
    arguments = make_arguments(spec, case := Case(2, 8, 21, frozenset({"integers"})))
    mirrored = replace(spec, geometry=replace(spec.geometry, flip=True))
    ((name, wanted),) = expected(mirrored, arguments).items()
    with LightChild() as child:
        results, _ = child.call(outputs, tested, case, arguments, [name])
    assert (wanted.want < 0).any()
    assert (results[name] == (wanted.want if name == "dweight" else wanted.want.clip(0))).all()


def torch_conv(x, weight, bias, stride, padding, dilation, groups, flip):
    weight = weight.flip(*range(2, weight.dim())) if flip else weight
    padded = F.pad(x, [side for sides in reversed(padding) for side in sides])
    return (F.conv1d if x.dim() == 3 else F.conv2d)(
        padded, weight, bias, stride, 0, dilation, groups
    )


@st.composite
def layers(draw):
    axes, groups = draw(st.integers(1, 2)), draw(st.integers(1, 3))

    def per_axis(strategy):
        return draw(st.tuples(*[strategy] * axes))

    options = {
        "stride": per_axis(st.integers(1, 4)),
        "padding": per_axis(st.tuples(st.integers(0, 5), st.integers(0, 3))),
        "dilation": per_axis(st.integers(1, 3)),
        "groups": groups,
        "flip": draw(st.booleans()),
    }
    weight = groups * draw(st.integers(1, 9)), draw(st.integers(1, 9)), *per_axis(st.integers(1, 4))
    return weight, options, per_axis(st.integers(10, 40)), draw(st.booleans())


@settings(max_examples=10)
@given(layers())
@example(
    (
        (2, 3, 2),
        {"stride": (4,), "padding": ((0, 0),), "dilation": (1,), "groups": 1, "flip": False},
        (13,),
        False,
    )
)
@pytest.mark.exhaustive
def test_any_geometry_agrees_with_pytorch(layer):
    shape, options, size, channel_last = layer
    x = torch.randn(2, shape[1] * options["groups"], *size, dtype=torch.float64)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channel_last else x
    leaves = [
        t.requires_grad_() for t in (x, torch.randn(shape).double(), torch.randn(shape[0]).double())
    ]
    y, want = convsmith.conv(*leaves, **options), torch_conv(*leaves, **options)
    dout = torch.randn_like(y)
    ours, theirs = (torch.autograd.grad(output, leaves, dout) for output in (y, want))
    torch.testing.assert_close((y, *ours), (want, *theirs), rtol=1e-11, atol=1e-11)
    assert (ours[0][theirs[0] == 0] == 0).all()
    with torch.no_grad():
        assert torch.equal(
            convsmith.conv_backward_data(dout, leaves[1], x.shape, **options), ours[0]
        )
        assert torch.equal(convsmith.conv_backward_weight(x, dout, shape, **options), ours[1])


@settings(max_examples=60)
@given(
    layers(),
    st.sampled_from(DENSE_OPS),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.sampled_from(["x86-64-v3", "x86-64-v4", "h100", "t4"]),
)
def test_any_geometry_is_traced_for_any_target(layer, op, dtype, target):
    """Compiling takes far longer, and is left to the tests above."""
    from convsmith.schedules import catalog
    from convsmith.schedules.space import settle

    (outputs, inputs, *kernel), options, _, channel_last = layer
    geometry = Geometry.of(inputs * options["groups"], outputs, kernel, **options)
    spec = Spec.of(op, dtype, layout="last" if channel_last else "first", geometry=geometry)
    found = targets.resolve(target)
    program, _ = catalog.trace(spec, found, [(0, settle(catalog.space(spec, found), {}))])
    assert program.workers


def test_a_spec_takes_the_paddings_that_conv_takes():
    geometry = {"in_channels": 2, "out_channels": 2, "kernel": 4, "padding": "same"}
    assert Spec.from_json({"op": "conv", "geometry": geometry}).geometry.padding == ((1, 2),)


def test_a_huge_dilation_needs_no_memory_for_the_gaps():
    """The span of these taps would not fit in the address space. Only the last one meets x."""
    leaves = [torch.randn(shape).requires_grad_() for shape in ((1, 16, 2, 5), (16, 16, 2, 3))]
    y = convsmith.conv(*leaves, padding="causal", dilation=2**23)
    want, dout = F.conv2d(leaves[0], leaves[1][..., 1:, 2:]), torch.randn_like(y)
    ours, theirs = (torch.autograd.grad(output, leaves, dout) for output in (y, want))
    torch.testing.assert_close((y, *ours), (want, *theirs))


@pytest.mark.parametrize("outputs", [5, 20])
def test_gradients_keep_their_bits_and_the_rule_on_any_number_of_threads(outputs):
    x, weight, dout = (
        torch.full((3, 70, 9000), 0.1),
        torch.full((outputs, 70, 3), 0.1),
        torch.rand(3, outputs, 9000),
    )
    x[0, 0, -1] = torch.inf
    options, usual, runs = {"padding": "causal", "dilation": 8}, torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        runs.append(
            (
                kernels.conv_backward_data(dout, weight, x.shape, **options),
                kernels.conv_backward_weight(x, dout, weight.shape, **options),
            )
        )
    torch.set_num_threads(usual)
    assert all(map(torch.equal, *runs))
    spec = Spec.of("conv-backward-weight", geometry=replace(CAUSAL, out_channels=outputs))
    assert_meets_rule(spec, {"dweight": runs[0][1]}, x=x, dout=dout)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, w: convsmith.conv(x, w, dilation=3),
            r"spatial size \(6,\), which is \(6,\) when padded; expected at least \(7,\)",
        ),
        (
            lambda x, w: convsmith.conv(x[:, :3], w),
            r"shape \(1, 3, 6\); expected 3 dimensions and 4 channels",
        ),
        (lambda x, w: convsmith.conv(x, w, groups=3), "groups is 3"),
        (lambda x, w: convsmith.conv(x, w, stride=0), "stride is 0"),
        (lambda x, w: convsmith.conv(x, w, padding=(1, 2, 3)), r"padding is \(1, 2, 3\)"),
        (lambda x, w: convsmith.conv(x, w, padding="full"), "padding is 'full'"),
        (lambda x, w: convsmith.conv(x, w, strides=1), "strides is not an option"),
        (
            lambda x, w: convsmith.conv_backward_data(x[:, :2], w, x.shape),
            r"dout has shape \(1, 2, 6\); expected \(1, 2, 4\)",
        ),
        (lambda x, w: convsmith.conv_backward_weight(x, x, (2, 4)), r"weight has shape \(2, 4\)"),
    ],
)
def test_impossible_geometry_shows_the_sizes(call, message):
    with pytest.raises(convsmith.Error, match=message):
        call(torch.ones(1, 4, 6), torch.ones(2, 4, 3))


def test_a_dilated_causal_network_trains_to_pytorchs_losses():
    x = torch.randn(4, 8, 64)
    start, target = (
        [torch.randn(shape) * 0.2 for _ in range(2) for shape in ((8, 8, 3), 8)],
        x.roll(3, -1),
    )

    def train(conv):
        parameters = [p.clone().requires_grad_() for p in start]
        optimizer = torch.optim.SGD(parameters, lr=0.5)
        for _ in range(40):
            loss = F.mse_loss(conv(conv(x, *parameters[:2], 1).tanh(), *parameters[2:], 2), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.detach()

    ours = torch.stack(
        [*train(lambda x, w, b, d: convsmith.conv(x, w, b, padding="causal", dilation=d))]
    )
    close(
        ours,
        torch.stack([*train(lambda x, w, b, d: F.conv1d(F.pad(x, (2 * d, 0)), w, b, dilation=d))]),
    )
    assert ours[-1] < ours[0] / 3

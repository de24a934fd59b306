"""Bad input is named, comes with the built-in that fits, and changes nothing."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import python, refused

import convsmith
from convsmith.runtime.kernels import kernels

ones, ints = torch.ones, torch.tensor


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": ones(8, 5)}, ValueError, r"x has shape \(8, 5\); expected 3 dim"),
        ({"x": [1.0]}, TypeError, "x is list; expected a torch.Tensor"),
        ({"x": ones(2, 8, 5).int()}, TypeError, "x has dtype int32; expected one of float32"),
        ({"weight": ones(8, 1, 4)}, ValueError, r"weight has shape \(8, 1, 4\); expected 2 dim"),
        (
            {"weight": ones(7, 4)},
            ValueError,
            r"weight has shape \(7, 4\); expected size 8 on axis 0, to match x",
        ),
        ({"weight": ones(8, 129)}, ValueError, "weight has width 129; expected 1 to 128"),
        ({"weight": ones(8, 0)}, ValueError, "weight has width 0"),
        ({"bias": ones(9)}, ValueError, r"bias has shape \(9,\); expected size 8"),
        ({"bias": ones(8).to_sparse()}, TypeError, "bias is sparse"),
        ({"activation": "relu"}, NotImplementedError, "activation is 'relu'"),
        ({"dilation": 0}, ValueError, "dilation is 0; expected at least 1"),
        ({"dilation": 1.5}, TypeError, "dilation is 1.5; expected an integer"),
        ({"dilation": 2000}, ValueError, "dilation is 6000; expected 0 to 4096"),
        ({"seq_idx": ones(2, 5)}, TypeError, "seq_idx has dtype float32; expected int32 or int64"),
        ({"seq_idx": ones(2, 4).int()}, ValueError, r"seq_idx has shape \(2, 4\); expected size 5"),
        (
            {"cu_seqlens": ints([0, 5])},
            ValueError,
            "x has a batch of 2; expected 1 with cu_seqlens",
        ),
        (
            {"initial_states": ones(2, 8, 2)},
            ValueError,
            r"initial_states has shape \(2, 8, 2\); expected size 3",
        ),
        (
            {"initial_states": ones(3, 8, 3), "final_states_out": None},
            ValueError,
            "initial_states has 3 rows; expected 2",
        ),
        (
            {"final_states_out": ones(2, 8, 2)},
            ValueError,
            r"final_states_out has shape \(2, 8, 2\)",
        ),
        (
            {"final_states_out": ones(1, 8, 3).expand(2, 8, 3)},
            ValueError,
            "final_states_out overlaps itself",
        ),
        (
            {"residual": ones(2, 8, 5).half()},
            TypeError,
            "residual has dtype float16; expected float32",
        ),
    ],
)
def test_forward(change, kind, message, grad):
    arguments = {
        "x": torch.randn(2, 8, 5),
        "weight": ones(8, 4),
        "bias": ones(8, requires_grad=grad),
        "final_states_out": ones(2, 8, 3),
    }
    refused(convsmith.causal_conv1d_fn, arguments | change, kind, message)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 3, 5], r"cu_seqlens\[2\] is 3; expected 4 to 5"),
        ([0, 9], r"cu_seqlens\[1\] is 9"),
        ([1, 5], r"cu_seqlens\[0\] is 1; expected 0"),
        ([], "is empty"),
    ],
)
def test_offsets(offsets, message):
    arguments = {
        "x": ones(1, 8, 5),
        "weight": ones(8, 4),
        "cu_seqlens": ints(offsets, dtype=torch.int32),
    }
    refused(convsmith.causal_conv1d_fn, arguments, ValueError, message)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (
            {"conv_state": ones(3, 8, 2)},
            ValueError,
            "conv_state has 2 columns; width 4 and dilation 1 need at least 3",
        ),
        (
            {"conv_state": ones(3, 9, 4)},
            ValueError,
            r"conv_state has shape \(3, 9, 4\); expected size 8",
        ),
        ({"conv_state": None}, TypeError, "conv_state is NoneType"),
        ({"conv_state": ones(1, 8, 4).expand(3, 8, 4)}, ValueError, "conv_state overlaps itself"),
        ({"x": ones(8)}, ValueError, r"x has shape \(8,\); expected"),
        ({"weight": ones(8, 4, device="meta")}, ValueError, "weight is on meta"),
        ({"conv_state_indices": None}, ValueError, "conv_state has a batch of 3; expected 2"),
        (
            {"conv_state_indices": ints([0, 3])},
            IndexError,
            r"conv_state_indices\[1\] is 3; expected a slot below 3",
        ),
        ({"conv_state_indices": [0, 1]}, TypeError, "conv_state_indices is"),
        ({"cache_seqlens": ints([0, -1])}, IndexError, r"cache_seqlens\[1\] is -1"),
        ({"final_state_out": ones(3, 8, 4).half()}, TypeError, "final_state_out has dtype float16"),
        ({"activation": ["silu"]}, NotImplementedError, "activation is"),
    ],
)
def test_update(change, kind, message):
    arguments = {
        "x": torch.randn(2, 8),
        "conv_state": torch.randn(3, 8, 4),
        "weight": ones(8, 4),
        "conv_state_indices": ints([2, 0]),
    }
    # A good call first, so that the bad one takes the fast path.
    convsmith.causal_conv1d_update(**arguments)
    refused(convsmith.causal_conv1d_update, arguments | change, kind, message)


def test_outputs_that_overlap_inputs():
    buffer, weight = torch.randn(2, 9, 16), torch.randn(8, 4)
    x, beside = buffer[..., :8].mT, buffer[..., 8:].mT
    assert torch.equal(kernels.forward(x, weight, out=beside), kernels.forward(x, weight))
    for out in (x, buffer[..., 7:15].mT):
        refused(
            kernels.forward, {"x": x, "weight": weight, "out": out}, ValueError, "out overlaps x"
        )
    for grad in (False, True):
        arguments = {"x": x, "weight": weight.requires_grad_(grad), "final_states_out": x[..., :3]}
        refused(convsmith.causal_conv1d_fn, arguments, ValueError, "final_states_out overlaps x")
    refused(
        kernels.update,
        {"x": x[..., 0], "conv_state": x, "weight": weight},
        ValueError,
        "conv_state overlaps x",
    )


@settings(max_examples=300)
@given(st.data())
def test_overlap_is_decided_exactly(data):
    shape = data.draw(st.tuples(*[st.integers(1, 3)] * 3))
    numbers, buffer = torch.arange(200), torch.zeros(200)
    forms = [
        (shape, data.draw(st.tuples(*[st.integers(0, 14)] * 3)), data.draw(st.integers(0, 40)))
        for _ in range(2)
    ]
    read, written = (numbers.as_strided(*form).flatten().tolist() for form in forms)
    x, out = (buffer.as_strided(*form) for form in forms)
    try:
        kernels.forward(x, ones(shape[1], 4), out=out)
        accepted = True
    except convsmith.Error:
        accepted = False
    assert accepted == (len(set(written)) == len(written) and not set(read) & set(written))


def test_a_read_only_output():
    x, state = np.ones((1, 8), np.float32), np.broadcast_to(np.float32(0), (1, 8, 4))
    with pytest.raises(convsmith.Error, match="conv_state is read-only"):
        kernels.update(x, state, np.ones((8, 4), np.float32))


def test_a_fuzz_of_bad_arguments_never_crashes():
    """Good cases, with one or two arguments spoilt, straight into the libraries between guard pages."""
    program = """
        import random
        import numpy as np
        import convsmith
        from convsmith.artifacts import builder
        from convsmith.core import targets
        from convsmith.core.signatures import signature
        from convsmith.core.spec import Spec
        from convsmith.verify import cases, check, inputs

        rng, outcomes = random.Random(0), set()

        def spoil(value):
            if not isinstance(value, np.ndarray):
                return rng.choice([None, 0, 1, -1, 3, 2**31, 1.5, "text"])
            axis, kind = rng.randrange(value.ndim), rng.randrange(7)
            if kind < 3 and value.dtype.kind == "i" and value.size:
                value = value.copy()
                limits = np.iinfo(value.dtype)
                value.flat[rng.randrange(value.size)] = rng.choice([-2, -1, 0, 1, 2, 5, 99, limits.min, limits.max])
                return value
            shape = [rng.randrange(5) if i == axis else n for i, n in enumerate(value.shape)]
            return [np.resize(value, shape), value[None], value.astype(rng.choice("fdeil")), None][kind % 4]

        for spec in [Spec.of(op) for op in ("forward", "backward", "update", "serving")]:
            artifact = builder.kernel(spec, targets.host_cpu())
            subject = check.Subject(spec, artifact.path(artifact.kernels[0]))
            small = [case for case in cases.edge_cases(spec, {}) if case.channels * case.length < 2000]
            for _ in range(700):
                case = rng.choice(small)
                arguments = inputs.make_arguments(spec, case)
                for name in rng.sample([a.name for a in signature(spec)], rng.randint(1, 2)):
                    arguments[name] = spoil(arguments.get(name))
                try:
                    check.outputs(subject, case, arguments, [])
                    outcomes.add("ran")
                except convsmith.Error as error:
                    outcomes.add(type(error).__name__)
        print(*sorted(outcomes))
    """
    assert python(program).split() == [
        "InvalidTypeError",
        "InvalidValueError",
        "OutOfRangeError",
        "ran",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convsmith.fuse("x + conv(x)")(ones(2, 19, 32), ones(32, 4)), r"pass x\.mT"),
        (lambda: convsmith.causal_conv1d_fn(ones(1, 2, 3), ones(2, 1, 4)), r"squeeze\(1\)"),
        (
            lambda: convsmith.fuse("conv(x) * m[t]")(
                ones(1, 2, 3), ones(2, 4), m=ones(1, 3).byte()
            ),
            r"pass m\.bool\(\)",
        ),
        (lambda: convsmith.nn.CausalConv1d(2, 4).new_state(-1), "batch is -1; expected at least 0"),
    ],
)
def test_a_usual_slip_gets_its_cure_before_anything_compiles(call, message, monkeypatch):
    monkeypatch.setenv("CONVSMITH_JIT", "0")
    with pytest.raises(convsmith.Error, match=message):
        call()


def test_windows_that_overwrite_each_other_are_refused():
    windows = torch.zeros(16).as_strided((1, 2, 2, 3), (9, 1, 1, 3))
    arguments = {"x": ones(1, 2, 2), "conv_state": ones(1, 2, 3), "weight": ones(2, 4)}
    arguments |= {"intermediate_conv_window": windows, "intermediate_state_indices": ints([0])}
    refused(convsmith.compat.sglang.causal_conv1d_update, arguments, ValueError, "overlaps itself")

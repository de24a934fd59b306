"""A token's output has the same bits, whichever call and whichever kernel computes it."""

import itertools

import numpy as np
import pytest
import torch
from support import CHECKER, channel_last, sample_space

import convsmith
from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.backends import CUDA
from convsmith.core.spec import LAYOUTS, Spec
from convsmith.records.format import Schedule
from convsmith.verify.cases import Case, edge_cases
from convsmith.verify.check import Subject, changed_bits, outputs
from convsmith.verify.inputs import make_arguments

# Every primitive, products that could contract, and parts that are scalars in one layout.
FORMULA = "gelu(conv(x * sigmoid(a)) * exp(s[d]) + a * x) - tanh(m[t]) / softplus(a)"
NORMS = "l2norm(conv(g[d] * rms_norm(x)), 16)"


def subject(spec, target, knobs):
    """With no knobs at all, the scalar kernel."""
    found = targets.resolve(target)
    artifact = builder.kernel(spec, found, () if knobs is None else [Schedule(0, knobs)])
    return Subject(spec, artifact.path(artifact.kernels[0]), found.backend, found.backend == CUDA)


def runnable(target):
    try:
        targets.require_cpu(targets.resolve(target))
    except convsmith.Error:
        pytest.skip(f"needs a CPU that runs {target}")
    return target


def out(tested, case, **arguments):
    """With unset memory where the outputs go."""
    arguments["out"] = np.full_like(arguments["x"], np.nan)
    written = [name for name in ("out", "conv_state", "conv_states") if name in arguments]
    results, stray = CHECKER.call(outputs, tested, case, arguments, written)
    assert not stray.error_to_bound
    return results["out"]


@pytest.mark.parametrize(
    ("target", "dtype", "width", "dilation", "formula"),
    [
        ("cpu", "float32", 4, 1, None),
        ("cpu", "bfloat16", 4, 1, None),
        ("cpu", "float16", 3, 1, None),
        ("cpu", "float64", 2, 3, None),
        ("cpu", "float32", 1, 1, None),
        ("cpu", "float32", 67, 1, None),
        ("cpu", "float32", 3, 1, FORMULA),
        ("cpu", "bfloat16", 4, 1, NORMS),
        # A 16-bit result hides most differences in a sum's last bit.
        ("cpu", "float32", 4, 1, "l2norm(silu(conv(x)), 16) + layer_norm(x * exp(a), 48)"),
        ("h100", "float16", 4, 1, "l2norm(silu(conv(x)), 16)"),
        ("h100", "float32", 3, 1, NORMS),
        ("x86-64-v3", "float32", 17, 1, None),
        ("x86-64-v3", "float32", 2, 1, FORMULA),
        ("x86-64-v2", "float16", 2, 1, None),
        ("h100", "bfloat16", 4, 1, None),
        ("h100", "float32", 2, 1, FORMULA),
        ("a100", "float32", 33, 1, None),
    ],
)
@pytest.mark.exhaustive
def test_whole_packed_chunked_decoded_and_served(target, dtype, width, dilation, formula):
    def kernel(op, layout="last", knobs={}):  # noqa: B006
        spec = Spec.of(op, dtype, width, layout, dilation, fuse=formula)
        return subject(spec, runnable(target), knobs)

    # On a GPU, such a row is three warps.
    channels = 768 if formula == NORMS else 48
    case = Case(2, channels, 200, frozenset(["bias", *["silu"] * (not formula)]))
    whole = kernel("forward")
    given = make_arguments(whole.spec, case)
    inputs = {n: v for n, v in given.items() if n.startswith(("x", "w", "bias", "silu", "operand"))}
    per_token = [n for n, v in inputs.items() if np.shape(v)[-1:] == (200,)]

    def tokens(rows=slice(None), columns=slice(None)):
        return inputs | {n: inputs[n][rows][..., columns] for n in per_token}

    want = out(whole, case, **inputs)
    assert np.isfinite(want).all()
    found = {
        "scalar": out(kernel("forward", knobs=None), case, **inputs),
        "channel-first": out(kernel("forward", "first"), case, **inputs),
        "alone": np.concatenate([out(whole, case, **tokens(slice(b, b + 1))) for b in (0, 1)]),
    }
    packed = inputs | {n: np.concatenate([*inputs[n]], -1)[None] for n in per_token}
    for name, sequences in {
        "cu_seqlens": np.array([0, 200, 400]),
        "seq_idx": np.arange(400)[None] // 200,
    }.items():
        row = out(whole, case, **packed, **{name: sequences})
        found[name] = np.concatenate(np.split(row, 2, -1))

    def continued(tested, pool, cuts):
        """Each piece starts from the state that the forward pass has at its first token."""
        pieces = []
        for start, stop in itertools.pairwise(cuts):
            blank = np.zeros((2, channels, whole.spec.history), dtype)
            before = tokens(columns=slice(start)) | {"final_states_out": blank}
            before["out"] = np.zeros_like(before["x"])
            state, _ = CHECKER.call(outputs, whole, case, before, ["final_states_out"])
            pieces.append(
                out(
                    tested,
                    case,
                    **tokens(columns=slice(start, stop)),
                    **{pool: state["final_states_out"]},
                )
            )
        return np.concatenate(pieces, -1)

    cuts = [0, 1, 2, 70, 71, 72, 73, 76, 77, 200]
    found["chunked"] = continued(whole, "initial_states", cuts)
    found["decoded"] = continued(kernel("update"), "conv_state", cuts)
    if dilation == 1:
        found["served"] = continued(kernel("serving"), "conv_states", cuts)
    assert [name for name, got in found.items() if got.tobytes() != want.tobytes()] == []


@pytest.mark.parametrize(
    ("op", "dtype", "layout"),
    [*(("forward", "bfloat16", layout) for layout in LAYOUTS), ("serving", "float32", "last")],
)
@pytest.mark.exhaustive
def test_any_schedule_on_any_options_equals_the_scalar_kernel(op, dtype, layout):
    spec = Spec.of(op, dtype, 4, layout)
    (knobs,) = sample_space(spec, "cpu", 1)
    tested, plain = subject(spec, "cpu", knobs), subject(spec, "cpu", None)
    for case in edge_cases(spec, knobs):
        worst = CHECKER.call(changed_bits, tested, plain, case)
        assert not worst.error_to_bound, f"{case}: {worst}"


@pytest.mark.parametrize("layout", [torch.clone, channel_last])
def test_any_number_of_threads(layout):
    x, weight, usual = (
        layout(torch.randn(2, 300, 999)),
        torch.randn(300, 4),
        torch.get_num_threads(),
    )
    results = []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append(convsmith.causal_conv1d_fn(x, weight, activation="silu"))
    torch.set_num_threads(usual)
    assert all(torch.equal(result, results[0]) for result in results)

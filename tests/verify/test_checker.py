"""The checker must fail on wrong kernels, and the reference must agree with PyTorch."""

import ctypes
import functools

import numpy as np
import pytest
import torch
from support import plain_conv

from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.spec import Spec
from convsmith.verify import check as checking
from convsmith.verify.accuracy import Expected, judge, rounded, ulp
from convsmith.verify.cases import Case
from convsmith.verify.inputs import make_arguments
from convsmith.verify.reference import expected


def dropped_tap(run, x, weight, *others):
    changed = np.from_dlpack(weight).copy()
    changed[:, 0] = 0
    return run(x, changed, *others)


def unwritten_tail(run, x, weight, bias, out, *others):
    return run(
        torch.from_dlpack(x)[..., :-1],
        weight,
        bias,
        torch.from_dlpack(out)[..., :-1],
        *others,
    )


def stale_state(run, x, state, *others):
    return run(x, np.from_dlpack(state).copy(), *others)


def changed_input(run, x, *others):
    run(x, *others)
    ctypes.c_float.from_address(x.data_ptr()).value += 1


@pytest.mark.parametrize(
    ("op", "fault", "tensor"),
    [
        ("forward", dropped_tap, "out"),
        ("forward", unwritten_tail, "out"),
        ("update", stale_state, "conv_state"),
        ("forward", changed_input, "memory that is no output: byte of x"),
        ("backward", dropped_tap, "dx"),
    ],
)
def test_a_wrong_kernel_is_caught(op, fault, tensor, monkeypatch):
    artifact = builder.kernel(Spec.of(op), targets.host_cpu())
    subject, case = (
        checking.Subject(Spec.of(op), artifact.path(artifact.kernels[0])),
        Case(2, 20, 9),
    )
    assert checking.check(subject, case).error_to_bound <= 1
    faulty = functools.partial(fault, checking._entry_point(subject.library, False))
    monkeypatch.setattr(checking, "_entry_point", lambda path, early: faulty)
    worst = checking.check(subject, case)
    assert worst.error_to_bound > 1
    assert worst.tensor == tensor


@pytest.mark.parametrize(
    ("op", "formula", "off_by"),
    [
        ("forward", None, 4e-6),
        ("update", None, 4e-6),
        ("backward", None, 1e-5),
        ("forward", "c * conv(b * x)", 1e-5),
        ("backward", "c * conv(b * x)", 4e-5),
    ],
)
def test_each_result_is_held_to_a_few_roundings(op, formula, off_by):
    """With no term below zero, a result is as large as its scale."""
    spec = Spec.of(op, fuse=formula)
    arguments = make_arguments(spec, Case(2, 5, 9, frozenset({"bias"})))
    arguments = {n: abs(v) if isinstance(v, np.ndarray) else v for n, v in arguments.items()}
    for name, wanted in expected(spec, arguments).items():
        got = (wanted.want * (1 + off_by)).astype(np.float32)
        assert judge(name, got, wanted).error_to_bound > 1, name


def test_the_bound_is_one_ulp_plus_the_scaled_epsilon():
    want = Expected(np.ones(3), np.full(3, 4.0), 16)
    bound = 2.0**-23 + 16 * 2.0**-24 * 4
    worst = judge("y", np.array([1, 1 + 66 * 2.0**-23, 1], np.float32), want)
    assert (worst.index, worst.error_to_bound) == ((1,), 66 * 2.0**-23 / bound)
    assert (
        ulp(np.array([1.0, 1.99, 0.0, 1e-9]), "float16").tolist() == [2.0**-10] * 2 + [2.0**-24] * 2
    )


@pytest.mark.parametrize(
    ("got", "want", "ok"),
    [
        (np.nan, 1, False),
        (1, np.nan, False),
        (np.inf, np.nan, True),
        (np.inf, 1e6, True),
        (np.inf, 6e4, False),
    ],
)
def test_results_are_non_finite_where_the_reference_is(got, want, ok):
    worst = judge(
        "y", np.array([got], np.float16), Expected(np.array([float(want)]), np.ones(1), 16)
    )
    assert (worst.error_to_bound <= 1) == ok


def test_bfloat16_is_rounded_once():
    assert float(rounded(np.array([1 + 2.0**-8 + 2.0**-40]), "bfloat16")[0]) == 1 + 2.0**-7


def test_the_reference_agrees_with_autograd():
    spec = Spec.of("backward", "float64", 3, dilation=2)
    a = make_arguments(spec, Case(2, 5, 3, frozenset({"silu", "bias", "initial", "final"})))
    names = ("x", "weight", "bias", "initial_states")
    x, weight, bias, past = leaves = [torch.tensor(a[name], requires_grad=True) for name in names]
    outputs = plain_conv(x, weight, bias, True, past, 2), torch.cat([past, x], -1)[..., -4:]
    gradients = torch.autograd.grad(
        outputs, leaves, [torch.tensor(a[n]) for n in ("dout", "dfinal_states")]
    )
    found = expected(spec, a)
    for name, gradient in zip(names, gradients, strict=True):
        np.testing.assert_allclose(found[f"d{name}"].want, gradient, rtol=1e-12, atol=1e-14)

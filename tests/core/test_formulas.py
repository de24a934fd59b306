"""The formula language, the kernels that it gives, and the rule that judges them."""

import contextlib

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from support import assert_correct

import convsmith
from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.functions import FUNCTIONS
from convsmith.core.parser import parse
from convsmith.core.spec import Spec
from convsmith.records.format import Schedule
from convsmith.verify import reference_rules
from convsmith.verify.accuracy import judge, rounded
from convsmith.verify.cases import Case
from convsmith.verify.inputs import make_arguments
from convsmith.verify.reference import expected

LFM2 = "c * conv(b * x)"
CONFORMER = "silu(scale[d] * conv(x * sigmoid(g) * mask[t]) + shift[d])"
# Every function and operator, and each kind of operand on both sides.
EVERYTHING = (
    "gelu(conv(tanh(x) * a[d] - relu(b) * m[t])) * clamp(b, -1, a[d] + 2)"
    " + gelu_tanh(x) / (1 + softplus(b)) - exp(-sigmoid(x)) * silu(a[d]) * m[t]"
)
MORE_FUNCTIONS = (
    "log(abs(conv(x)) + 2) ** 1.5 + sin(x) * maximum(x, cos(rounded(x)))"
    " - minimum(sqrt(x * x + 1), swish(x)) * rsqrt(x ** 2 + 1)"
)
CHOICES = (
    "y = conv(where(m[t], x, 0)); where(y > x, elu(y), erf(y)) + sign(y) * detach(x) + (y <= 0)"
)
SWIGLU = "g, u, v = split(conv(x), 16, 16, 8); silu(g) * u * p[d], l2norm(u - g, 8), v"
BY_HEAD_AND_ROW = "silu(conv(x * a[t, h] + s[b, d])) * c[t, h] + s[b, d]"
SUMS = "x * sum(x, 8) + mean(x) * conv(g[d] * layer_norm(x, 24))"
DELTANET = "q, k, v = split(silu(conv(x)), 16, 16, 32); l2norm(q, 16), l2norm(k, 16), v"
INKLING = "(conv(x, delta[t, h, -k]) + x) / 3"
DFLASH = "s = r + conv(x, delta[t, h, -k]); s, g[d] * rms_norm(s)"
PARAKEET = "silu(s[d] * conv(x * sigmoid(a) * mask[t], ahead=2) + b[d])"


@pytest.mark.parametrize(
    ("op", "dtype", "width", "layout", "formula", "target"),
    [
        ("backward", "float32", 2, "last", MORE_FUNCTIONS, "cpu"),
        ("backward", "float32", 2, "last", SUMS, "cpu"),
        ("backward", "float32", 2, "last", CHOICES, "cpu"),
        ("update", "float32", 2, "last", CHOICES, "h100"),
        ("backward", "float32", 2, "first", SWIGLU, "cpu"),
        ("update", "bfloat16", 2, "last", SWIGLU, "cpu"),
        ("backward", "bfloat16", 2, "last", SWIGLU, "h100"),
        ("backward", "float32", 2, "last", BY_HEAD_AND_ROW, "cpu"),
        ("serving", "float32", 2, "last", BY_HEAD_AND_ROW, "cpu"),
        ("backward", "float32", 2, "first", BY_HEAD_AND_ROW, "h100"),
        ("forward", "bfloat16", 4, "last", DELTANET, "cpu"),
        ("backward", "bfloat16", 4, "first", DELTANET, "cpu"),
        ("serving", "float32", 4, "last", DELTANET, "cpu"),
        ("backward", "float32", 4, "last", DFLASH, "cpu"),
        # Its groups are narrower than a register.
        ("forward", "bfloat16", 2, "last", "l2norm(silu(conv(x)), 4)", "cpu"),
        ("update", "bfloat16", 4, "last", INKLING, "cpu"),
        ("backward", "float32", 4, "first", PARAKEET, "cpu"),
        ("backward", "float32", 2, "last", "a, b = split(conv(x), 5, 6); l2norm(a), b * x", "cpu"),
        ("forward", "float32", 2, "last", "conv(mean(x, 8))", "cpu"),
        ("forward", "float32", 2, "last", "conv(mean(x, 8))", "h100"),
        # Its sums nest, and its cases have initial states.
        ("backward", "float32", 2, "first", "layer_norm(conv(x))", "h100"),
        ("forward", "bfloat16", 4, "last", DELTANET, "h100"),
        ("backward", "bfloat16", 4, "last", DELTANET, "h100"),
        ("serving", "bfloat16", 4, "last", DELTANET, "h100"),
        ("backward", "bfloat16", 4, "last", INKLING, "h100"),
        ("forward", "float32", 4, "last", PARAKEET, "h100"),
        ("forward", "float32", 2, "last", DFLASH, "h100"),
        ("backward", "bfloat16", 2, "last", "x + conv(g[d] * rms_norm(x))", "h100"),
        ("forward", "float32", 4, "last", EVERYTHING, "cpu"),
        ("backward", "float32", 2, "first", EVERYTHING, "cpu"),
        ("backward", "float64", 2, "last", EVERYTHING, "cpu"),
        ("backward", "float16", 9, "last", CONFORMER, "cpu"),
        ("forward", "bfloat16", 9, "first", CONFORMER, "cpu"),
        ("serving", "bfloat16", 3, "last", LFM2, "cpu"),
        ("forward", "bfloat16", 3, "last", LFM2, "h100"),
        ("backward", "float32", 2, "first", EVERYTHING, "h100"),
        ("backward", "bfloat16", 3, "last", CONFORMER, "h100"),
        ("update", "float16", 3, "last", CONFORMER, "h100"),
    ],
    ids=lambda value: str(value)[:8],
)
@pytest.mark.exhaustive
def test_fused_kernels(op, dtype, width, layout, formula, target):
    assert_correct(Spec.of(op, dtype, width, layout, fuse=formula), target)


def test_those_formulas_have_every_function():
    tested = EVERYTHING + MORE_FUNCTIONS + SUMS + DELTANET + DFLASH + CHOICES
    assert [name for name in FUNCTIONS if f"{name}(" not in tested] == []


@pytest.mark.parametrize(("op", "target"), [("backward", "cpu"), ("forward", "h100")])
def test_dilation_and_operands_of_other_dtypes(op, target):
    formula, dtypes = "conv(x * m[t]) * s[d] + n[t]", ["int64", "float32", "float16"]
    assert_correct(Spec.of(op, "bf16", 3, "first", 2, fuse=formula, operand_dtypes=dtypes), target)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("op", "layout"), [("forward", "last"), ("backward", "first")])
def test_a_long_history_on_a_gpu(op, layout):
    assert_correct(Spec.of(op, "bf16", 3, layout, 20, fuse="silu(conv(x, ahead=1))"), "h100")


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", ["forward", "backward"])
def test_a_row_of_640_threads(op):
    spec = Spec.of(op, "bf16", 2, fuse="rms_norm(conv(x))")
    assert_correct(spec, "h100", channels=5120)


@pytest.mark.parametrize(("op", "target"), [("backward", "cpu"), ("update", "h100")])
def test_an_operand_that_is_wider_than_x(op, target):
    formula = "y = conv(x * a); r + y, silu(y)"
    spec = Spec.of(op, "bf16", 2, fuse=formula, operand_dtypes=["float32", "float32"])
    assert [spec.result_dtype(result) for result in spec.formula.results] == ["float32", "bfloat16"]
    assert_correct(spec, target)


def test_python_as_people_write_it():
    written = """
        n = 2 * 4  # channels = half
        x = x * b
        x = conv(x)  # the only one
        g, u = split(x, n, 16 - n)
        g * u
    """
    plain = parse("g, u = split(conv(x * b), 8, 8); g * u")
    assert parse(written).results == parse(parse(written).text).results == plain.results


OF_POSITIVES = ["log", "rsqrt", "sqrt"]
OF_ONE_VALUE = sorted(
    set(FUNCTIONS) - {"clamp", "exp", "maximum", "minimum", "where", *OF_POSITIVES}
)


def terms(*leaves):
    def grow(inner):
        return st.one_of(
            st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
            st.builds("({} / (2 + tanh({})))".format, inner, inner),
            st.builds("{}({})".format, st.sampled_from(OF_ONE_VALUE), inner),
            st.builds("{}(1 + {} ** 2)".format, st.sampled_from(OF_POSITIVES), inner),
            st.builds("{}({}, {})".format, st.sampled_from(["maximum", "minimum"]), inner, inner),
            st.builds("clamp({}, -0.5, 2)".format, inner),
            st.builds("where({} > 0.25, {}, 2)".format, inner, inner),
            st.builds("{}({}, 8)".format, st.sampled_from(["sum", "mean"]), inner),
        )

    return st.recursive(st.sampled_from(leaves), grow, max_leaves=3)


OPERANDS = terms("a", "b", "s[d]", "m[t]", "x", "1.5")
SIGNS = st.sampled_from("+-*")
FORMULAS = st.builds(
    "y = {} {} {}(conv({}({} {} x){})); {}".format,
    OPERANDS,
    SIGNS,
    st.sampled_from(["", "silu", "relu", "mean"]),
    st.sampled_from(["", "", "sum"]),
    OPERANDS,
    SIGNS,
    st.sampled_from(["", ", taps[t, h, k]", ", ahead=1"]),
    st.sampled_from(["y", "y, y * x", "l2norm(y, 8)", "p, q = split(y, 16, 8); rms_norm(p, 8), q"]),
)


# Shrinking would compile for minutes.
@settings(max_examples=10, phases=[Phase.generate])
@given(
    FORMULAS,
    st.sampled_from(["backward", "forward", "update"]),
    st.sampled_from(["float32", "bfloat16"]),
    st.sampled_from(["first", "last"]),
    st.sampled_from(["cpu", "cpu", "h100"]),
)
@pytest.mark.exhaustive
def test_random_formulas(formula, op, dtype, layout, target):
    op = "forward" if op == "update" and "ahead" in formula else op
    assume(is_formula(formula))
    assert_correct(Spec.of(op, dtype, 2, layout, fuse=formula), target)


def is_formula(text):
    """A random one may nest too deeply."""
    try:
        parse(text)
    except convsmith.Error:
        return False
    return True


def worst(spec, arguments, results):
    """How far `results`, rounded as a kernel would, are from the reference."""
    return {
        name: judge(name, rounded(results[name].want, spec.dtype), wanted).error_to_bound
        for name, wanted in expected(spec, arguments).items()
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_rule_catches_a_dropped_gate(dtype):
    spec = Spec.of("forward", dtype, fuse=CONFORMER)
    arguments = make_arguments(spec, Case(2, 8, 50))
    ungated = Spec.of("forward", dtype, fuse=CONFORMER.replace("sigmoid(g)", "(1 + 0 * g)"))
    assert worst(spec, arguments, expected(spec, arguments))["out"] <= 0.5
    assert worst(spec, arguments, expected(ungated, arguments))["out"] > 100


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_rule_catches_a_wrong_derivative(dtype, monkeypatch):
    spec = Spec.of("backward", dtype, fuse=CONFORMER)
    arguments, right = make_arguments(spec, Case(2, 8, 50)), reference_rules.RULES["sigmoid"]
    with monkeypatch.context() as patch:
        patch.setitem(reference_rules.RULES, "sigmoid", lambda v: (right(v)[0], right(v)[1] * 1.02))
        wrong = expected(spec, arguments)
    errors = worst(spec, arguments, wrong)
    assert [name for name, error in errors.items() if error > 1] == ["doperand1"]


def test_the_reference_agrees_with_pytorch_autograd():
    import torch
    import torch.nn.functional as F

    spec = Spec.of("backward", "float64", 3, fuse=EVERYTHING)
    arguments = make_arguments(spec, Case(2, 5, 9))
    names = ("x", "weight", "operand0", "operand1")
    x, weight, a, b = (torch.tensor(arguments[name], requires_grad=True) for name in names)
    m, column = torch.tensor(arguments["operand2"])[:, None], a[:, None]
    z = F.conv1d(F.pad(x.tanh() * column - b.relu() * m, (2, 0)), weight[:, None], groups=5)
    y = F.gelu(z) * b.clamp(torch.tensor(-1.0), column + 2)
    y += (
        F.gelu(x, approximate="tanh") / (1 + F.softplus(b))
        - (-x.sigmoid()).exp() * F.silu(column) * m
    )
    gradients = torch.autograd.grad(y, (x, weight, a, b), torch.tensor(arguments["dout"]))
    wanted = expected(spec, arguments)
    for name, gradient in zip(names, gradients, strict=True):
        np.testing.assert_allclose(wanted[f"d{name}"].want, gradient, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "column", "problem"),
    [
        ("c * x", 1, "no conv"),
        ("conv(x) + conv(x)", 11, "a second conv"),
        ("conv(conv(x))", 6, "a second conv"),
        ("x * conv(b)", 5, "without x"),
        ("y = conv(x); y - torch.mean(y, 1)", 18, "PyTorch's torch.mean"),
        ("F.layer_norm(conv(x), 64)", 1, "takes no axis"),
        ("conv(x) // 2", 1, "expected a number, a name"),
        ("conv(x) ** x", 12, "only a number"),
        ("conv(x) ** 100", 12, "exponent"),
        ("y = conv(x); y = x; y", 21, "no result that uses"),
        ("y = conv(x)", 1, "no result"),
        ("a, b = split(conv(x), 8, 4); a + b", 30, "combined"),
        ("a, b = split(conv(x), 8, 8); l2norm(a, 3)", 40, "groups of 3"),
        ("a, b = split(x, 8, 8); conv(a)", 24, "of a part"),
        ("split(conv(x), 8, 8) * 2", 1, "inside an expression"),
        ("conv(x, w[d])", 9, "unknown taps"),
        ("conv(x) * (a + ", 11, "syntax error"),
        ("", 1, "syntax error"),
        ("é * mish(conv(x))", 5, "the function 'mish'"),
        ("clamp(conv(x), 0)", 1, "3 positional"),
        ("conv(x, bias=b)", 1, "a bad call of conv"),
        ("conv(x) * s[b]", 11, "name[d] or name[t]"),
        ("s * conv(x) * s[d]", 15, "second shape"),
        ("conv(x[t])", 6, "second shape"),
        ("conv(x) * out", 11, "named out"),
        ("conv(x * weight[d])", 10, "named weight"),
        ("conv(x) * silu", 11, "without arguments"),
        ("conv(x) * True", 11, "'True'"),
        ("conv(x) * 1e39", 11, "beyond float32"),
        ("conv(x) * (x == 1)", 12, "< <= > >="),
        ("conv(x)\0", 8, "character"),
        ("conv(x) * __import__('os').getpid()", 11, "expected conv, silu"),
        ("tanh(" * 6 + "conv(x)" + ")" * 6, 31, "nesting"),
        ("conv(x)" + "+1" * 40, 1, "nesting"),
        ("conv(x)+a+b+c+d+e+f+g+h+i", 25, "too many operands"),
    ],
)
def test_a_bad_formula_is_pointed_at(text, column, problem):
    with pytest.raises(convsmith.Error) as caught:
        parse(text)
    message, _, caret = str(caught.value).split("\n")
    assert problem in message
    assert message.endswith(f"at column {column}:")
    assert caret == " " * (column + 1) + "^"


def test_formulas_as_papers_and_models_write_them():
    written = "F.silu(conv(x)) \N{MINUS SIGN} torch.sigmoid(a) \N{MULTIPLICATION SIGN} SiLU(x)"
    assert parse(written).text == "silu(conv(x)) - sigmoid(a) * silu(x)"
    long = parse("conv(x)" + "+(1e15*g+1e15*g+1e15*g+1e15*g)" * 7)
    assert parse(long.text) == long


@pytest.mark.parametrize("formula", ["x + 0.0 * conv(x)", "conv(x) / 0 + 1 / 0"])
def test_constants_are_not_folded_away(formula):
    assert_correct(Spec.of("backward", width=2, fuse=formula))


def test_spacing_does_not_matter():
    assert Spec.of("update", fuse=" c*conv(\n\tb  *\u00a0(x) )\r\n") == Spec.of("update", fuse=LFM2)


PIECES = [
    *[
        "x",
        "a",
        "s[d]",
        "m[t]",
        "conv(",
        "silu(",
        "clamp(",
        "(",
        ")",
        ")",
        ",",
        "+",
        "-",
        "*",
        "/",
        "**",
        "1",
        ".5",
        "1e999",
        "0x",
        "'é'",
        "[",
        "]",
        "=",
        "if",
    ],
    *["y = ", "y", "a, b = ", ";", "\n", "\n  ", "split(", "l2norm(", "8", "eps=", "ahead="],
    *[
        "w[t, h, -k]",
    ],
    " ",
]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=30) | FORMULAS
)
def test_any_text_is_a_formula_or_an_error(text):
    with contextlib.suppress(convsmith.Error):
        formula = parse(text)
        text = None
    if text is None:
        assert parse(formula.text) == formula


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_an_operands_name_never_becomes_code(target):
    named, plain = "int * conv(门 * x) + Größe[d]", "a * conv(b * x) + c[d]"
    specs = [Spec.of("update", width=2, fuse=formula) for formula in (named, plain)]
    first, second = (
        builder.listing(spec, targets.resolve(target), [Schedule(0, {})], "tir") for spec in specs
    )
    assert first == second
    assert specs[0].name.isascii()
    assert_correct(specs[0], target)

"""The API explains itself: by `dir`, by docstrings whose examples run, and by its types."""

import doctest
import inspect
import os
import re
import sys

import numpy
import pytest
import torch
from support import ROOT, run

import convsmith

CLASSES = [convsmith.Kernels, convsmith.Fused, convsmith.nn.CausalConv1d]
FUNCTIONS = [
    *filter(inspect.isfunction, (getattr(convsmith, name) for name in convsmith.__all__)),
    convsmith.Fused.__call__,
    *(
        f
        for kind in CLASSES[:2]
        for name, f in vars(kind).items()
        if inspect.isfunction(f) and name[0] != "_"
    ),
]


def test_dir_lists_it():
    assert {*convsmith.__all__, "nn"} <= set(dir(convsmith))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__qualname__)
def test_a_docstring_has_each_argument_and_an_example_that_runs(function):
    text = inspect.getdoc(function)
    names = set(inspect.signature(function).parameters) - {"self"}
    assert [name for name in names if not re.search(rf"^ +\**{name}:", text, re.M)] == []
    scope = {"convsmith": convsmith, "numpy": numpy, "torch": torch}
    examples = doctest.DocTestParser().get_doctest(text, scope, function.__name__, None, 0)
    failed, tried = doctest.DocTestRunner().run(examples)
    assert (failed, tried > 0) == (0, True)


USER = """
import numpy, torch, convsmith
x, a = torch.ones(1, 1, 1), numpy.ones((1, 1, 1))
y: torch.Tensor = convsmith.causal_conv1d_fn(x, x, activation="silu")
y, state = convsmith.causal_conv1d_fn(x, x, return_final_states=True)
convsmith.causal_conv1d_fn(x, x, activation="gelu")  # wrong
convsmith.causal_conv1d_update(x, x, x, activaton="silu")  # wrong
convsmith.conv(x, x, strides=2)  # wrong
convsmith.convolve(x)  # wrong
convsmith.load().forward(a, a, activation="gelu")  # wrong
text: str = convsmith.load().update(a, a, a)  # wrong
"""


@pytest.mark.exhaustive
def test_mypy_catches_a_users_mistakes(tmp_path, pytestconfig):
    (tmp_path / "user.py").write_text(USER)
    packages = pytestconfig.cache.mkdir("typed")
    if not os.path.lexists(packages / "convsmith"):
        (packages / "convsmith").symlink_to(ROOT)
    flags = ["--follow-imports=silent", "--cache-dir", packages / "cache", "user.py"]
    done = run(
        sys.executable,
        "-m",
        "mypy",
        *flags,
        cwd=tmp_path,
        env={"MYPYPATH": str(packages)},
        status=1,
    )
    wrong = {number for number, line in enumerate(USER.splitlines(), 1) if "# wrong" in line}
    assert set(map(int, re.findall(r"user.py:(\d+): error", done.stdout))) == wrong

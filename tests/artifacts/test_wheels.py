"""Which of several installed kernel wheels serves a call."""

import os
import platform
import zipfile

import pytest
from support import cli, python

from convsmith.core import targets

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or targets.host_cpu().name == "x86-64-v2", reason="needs AVX2"
)
PROGRAM = """
    import sys
    sys.modules["torch"] = None
    import convsmith, numpy as np
    from convsmith.runtime.sources import ENVIRONMENT

    kernels, random = convsmith.load(), np.random.default_rng(0).standard_normal
    x, weight = random((1, 4096, 1), "f"), random((4096, 4), "f")
    try:
        step = kernels.update(x, np.zeros((1, 4096, 3), "f"), weight, activation="silu")
        if sys.argv[1:]:
            print(np.array_equal(step, kernels.forward(x, weight, activation="silu")))
        print(*(kernel.path for kernel in ENVIRONMENT.found.values()))
    except convsmith.Error as error:
        print(error)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def unpacked(name, target, *flags):
        built, site = tmp_path / name, tmp_path / "site"
        cli(
            "build",
            "--op",
            "update",
            "--layout",
            "last",
            "--target",
            target,
            *flags,
            "--out",
            built,
        )
        zipfile.ZipFile(cli("wheel", built, "--name", name, "--out", tmp_path)["path"]).extractall(
            site
        )
        return next(site.glob(f"{name}*/**/update*.so"))

    paths = str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    return unpacked


def test_a_prefill_is_compiled_for_the_target_of_its_wheels_step(install):
    install("older", "x86-64-v2")
    assert python(PROGRAM, "prefill too").startswith("True")


def test_the_most_demanding_wheel_wins_and_a_damaged_one_matters_only_alone(install):
    basic, wide = install("basic", "x86-64-v2"), install("wide", "x86-64-v3")
    install("other", "x86-64-v3", "--width", 2).write_text("damaged")
    assert python(PROGRAM).strip() == str(wide)
    for library in (basic, wide):
        library.write_text("damaged")
    assert "The package wide cannot be used" in python(PROGRAM)

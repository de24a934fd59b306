"""The generic schedule's space comes from the definition, and the search works in it."""

import pytest
from support import assert_correct, cli, sample_space

from convsmith.core import targets
from convsmith.core.spec import Spec
from convsmith.schedules import catalog

BY_ROW = "conv(x) * s[b, d]"
COSTLY = "conv(tanh(x) * exp(x)) * s[b, d]"


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_two_definitions_have_two_spaces(target):
    def knobs(op, formula):
        return set(catalog.space(Spec.of(op, fuse=formula), targets.resolve(target)))

    assert "chunk" in knobs("backward", BY_ROW) - knobs("forward", BY_ROW)
    assert knobs("backward", COSTLY) != knobs("backward", BY_ROW)


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_another_point_of_the_space(target):
    spec = Spec.of("backward", width=2, fuse=COSTLY)
    assert_correct(spec, target, sample_space(spec, target, 1)[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--target", "h100", "--estimate"]])
def test_tune_searches_it(flags, tmp_path):
    selection = ["--op", "forward", "--layout", "last", "--width", 2, "--fuse", COSTLY]
    report = cli("tune", *selection, *flags, "--trials", 2, "--records", tmp_path / "records")
    (kernel,) = report["kernels"]
    assert (kernel["trials"], kernel["rejected"]) == (2, 0)
    assert "lanes" in kernel["schedules"][0]["knobs"]

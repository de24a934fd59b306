"""The benchmark's workloads and contenders. No test looks at a time."""

import math
from dataclasses import replace

import pytest
import torch

from convsmith.bench import contests, goals, measure, workloads
from convsmith.core.backends import CPU, CUDA
from convsmith.core.selection import Selection
from convsmith.core.spec import LAYOUTS, Spec

LFM2, CONFORMER = workloads.FORMULAS


@pytest.mark.parametrize(
    ("formula", "op"),
    [(LFM2, "forward"), (LFM2, "backward"), (LFM2, "serving"), (CONFORMER, "update")],
)
def test_all_contenders_compute_a_fused_formula(formula, op):
    model = replace(workloads.FORMULAS[formula], channels=40)
    workload = next(
        workloads.for_spec(Spec.of(op, "float32", model.width, "last", fuse=formula), model)
    )
    workload = replace(workload, size=(min(workload.size[0], 19),), compiled=False)
    found = contests.contest(workload, torch.device("cpu"), True)
    assert len(found.calls) > 2 or op == "serving"
    found.calls["negated"] = lambda: -found.calls["kernel"]()
    assert measure._wrong(workload, found) == ["negated"]


def test_a_verdict_comes_from_the_cases_that_have_its_contenders():
    times = {"kernel": 120, "convsmith": 160, "copy": 100, "compile": 150}
    case = {"width": 3, "shape": [1, 2048, 2048], "us": times}
    found = goals.verdicts([case, case | {"us": {"kernel": 1, "convsmith": 1}}], CPU)
    assert [(verdict["target"], verdict["met"], verdict["cases"]) for verdict in found] == [
        ("each ≥ 1", False, 1),
        ("each ≤ 1.25", True, 1),
    ]


def test_a_mistyped_contender_is_an_error():
    with pytest.raises(KeyError, match="kernal"):
        goals._ratio({"us": {"kernel": 1, "copy": 1}}, "kernal", "copy")


def test_a_gpu_gets_large_cases_at_an_odd_length_too():
    found = workloads.workloads("quick", Selection(), None, CUDA)
    large = {
        (w.spec.op, w.spec.layout, w.size[0] % 2)
        for w in found
        if w.compiled and math.prod((w.batch, w.model.channels, *w.size)) * 2 > 100e6
    }
    ops = "forward", "backward"
    assert large == {(op, layout, odd) for op in ops for layout in LAYOUTS for odd in (0, 1)}


def test_the_best_peer_is_never_slower_than_eager():
    times = {"convsmith": 10, "torch": 150, "onednn": 1200}
    assert goals.over_peers({"us": times}) is None
    assert goals.over_peers({"us": times | {"compile": 400}}) == 15
    assert goals.over_peers({"us": times | {"compile": 40}}) == 4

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


def test_fused_cases_have_goals_of_their_own():
    case = {"op": "forward", "dtype": "float32", "variant": "", "width": 3, "fuse": LFM2}
    times = {"kernel": 120, "convsmith": 125, "copy": 100, "compile": 150}
    found = goals.verdicts([case | {"shape": [1, 8, 2048], "us": times}], CPU)
    assert [(verdict["target"], verdict["met"]) for verdict in found] == [
        ("each ≤ 1.25", True),
        ("each ≥ 1.3", False),
    ]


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
    assert goals.over_peers({"us": times}) == 15
    assert goals.over_peers({"us": times | {"compile": 40}}) == 4

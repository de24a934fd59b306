"""The benchmark's workloads and contenders. No test looks at a time."""

import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map

from convsmith.bench import contests, goals, measure, peers, sweep, workloads
from convsmith.bench.tensors import Contest
from convsmith.commands import plots, tables
from convsmith.compat import vllm
from convsmith.core import targets
from convsmith.core.backends import CPU, CUDA
from convsmith.core.engine_calls import CALLS
from convsmith.core.errors import MissingKernelError
from convsmith.core.presets import Model
from convsmith.core.selection import Selection
from convsmith.core.spec import LAYOUTS, Spec

LFM2, CONFORMER, DELTANET, INKLING = workloads.FORMULAS


@pytest.mark.parametrize(
    ("formula", "op"),
    [
        (LFM2, "forward"),
        (LFM2, "backward"),
        (LFM2, "serving"),
        (CONFORMER, "update"),
        (DELTANET, "forward"),
        (DELTANET, "backward"),
        (INKLING, "backward"),
        (INKLING, "update"),
    ],
)
def test_all_contenders_compute_a_fused_formula(formula, op):
    model = replace(workloads.FORMULAS[formula], channels=40)
    workload = next(
        workloads.for_spec(Spec.of(op, "float32", model.width, "last", fuse=formula), model)
    )
    workload = replace(workload, size=(min(workload.size[0], 19),), compiled=False)
    found = contests.contest(workload, torch.device("cpu"))
    assert len(found.calls) > 2 or op == "serving"
    found.calls["negated"] = lambda: tree_map(torch.neg, found.calls["kernel"]())
    assert measure.wrong_contenders(workload, found) == ["negated"]


@pytest.mark.parametrize("op", ["forward", "backward"])
def test_a_formula_with_a_wider_operand_is_checked(op):
    spec = Spec.of(op, "bfloat16", layout="last", fuse="c * conv(x)", operand_dtypes=["float32"])
    workload = workloads.Workload(spec, Model("small", 40), 1, (19,))
    assert measure.wrong_contenders(workload, contests.contest(workload, torch.device("cpu"))) == []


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


@pytest.mark.parametrize("suite", ["quick", "headline", "goals", "full"])
def test_no_two_rows_share_a_label(suite):
    specs = [Spec.of("forward", "bf16", weight_dtype=dtype) for dtype in ("bfloat16", "float32")]
    specs += [Spec.of("update", fuse=formula) for formula in ("g * conv(x)", "conv(x * g)")]
    found = workloads.workloads(suite, Selection(), specs)
    assert len({workload.name for workload in found}) == len(set(found)) > 3


def test_the_sweep_times_each_size_and_draws_them(monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "CHANNELS", (32, 48))
    (workload,) = workloads.workloads(
        "sweep", Selection(ops=("update",), dtypes=("float32",)), None
    )[:1]
    series = sweep.series(workload, "channels", torch.get_num_threads(), targets.host_cpu())
    assert (series["ok"], series["sizes"], len(series["ns"])) == (True, [32, 48], 2)
    plots.bench({"sweep": [series], "device": "a chip"}, tmp_path / "sweep.svg")
    assert "ns an element" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.parametrize("variant", ["ragged", "decode"])
def test_vllms_functions_get_the_same_call(variant, monkeypatch):
    """Our adapter has their signatures, and stands in for them."""
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.mamba.ops.causal_conv1d", vllm)
    utils = SimpleNamespace(compute_causal_conv1d_metadata=lambda offsets, device: ({}, None, None))
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.utils", utils)
    monkeypatch.setattr(peers, "is_installed", lambda peer, on_gpu: peer == "vllm")
    size = (5 if variant == "ragged" else 1,)
    workload = workloads.Workload(
        Spec.of("serving", layout="last"), Model("small", 32), 4, size, variant
    )
    found = contests.contest(workload, torch.device("cpu"))
    assert "vllm" in found.calls
    assert measure.wrong_contenders(workload, found) == []
    assert peers.missing(on_gpu=True) == ["dao", "fla", "cudnn"]


@pytest.mark.parametrize("call", CALLS)
def test_a_named_call_is_checked(call, monkeypatch):
    monkeypatch.setitem(CALLS, call, replace(CALLS[call], channels=64))
    for op in CALLS[call].ops:
        (workload,) = workloads.named(Spec.of(op, layout="last"), [call])
        found = contests.contest(workload, torch.device("cpu"))
        right = found.calls["kernel"]
        found.calls["late"] = lambda right=right: right().roll(1, 1)
        assert measure.wrong_contenders(workload, found) == ["late"]


def test_a_peer_that_refuses_a_call_stops_no_other():
    found = Contest({"cudnn": lambda: 1 / 0, "dao": lambda: 1}, {})
    assert measure.drop_refusing_peers(found) == {"cudnn": "ZeroDivisionError: division by zero"}
    assert list(found.calls) == ["dao"]


def test_a_failure_of_unfused_shows(capsys):
    def missing():
        raise MissingKernelError("It is not in this kit.")

    found = Contest({"kernel": lambda: 1, "unfused": missing}, {})
    assert (measure.drop_refusing_peers(found), list(found.calls)) == ({}, ["kernel"])
    found.calls["unfused"] = lambda: 1 / 0
    case = {"name": "a layer", "threads": 1, "fuse": None, "us": {}, "wrong": []}
    case["refused"] = measure.drop_refusing_peers(found)
    tables.bench({"suite": "quick", "cases": [case], "device": "", "target": "", "torch": ""})
    assert "unfused FAILED, so not timed: a layer. ZeroDivisionError" in capsys.readouterr().out

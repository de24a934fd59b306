"""The definitions are ordinary TensorIR: TVM's own rules schedule them, with right results."""

import numpy as np
import pytest
import torch
from support import ROOT, assert_meets_rule, python

from convsmith.bench import goals, stock
from convsmith.bench.measure import measure
from convsmith.bench.workloads import Workload
from convsmith.core import targets
from convsmith.core.backends import CPU
from convsmith.core.presets import PRESETS, Model
from convsmith.core.spec import CAUSAL_OPS, DENSE_OPS, Geometry, Spec


def call_of(spec):
    """The inputs, and outputs full of NaN."""
    length, dtype = 1 if spec.op == "update" else 37, getattr(torch, spec.dtype)
    shapes = {"x": (2, 6, length), "weight": (6, 4), "bias": (6,)}
    shapes |= {"update": {"conv_state": (2, 6, 4)}, "backward": {"dout": (2, 6, length)}}.get(
        spec.op, {}
    )
    inputs = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    outputs = stock.OUTPUTS[spec.op].items()
    return inputs, {name: torch.full_like(inputs[like], np.nan) for name, like in outputs}


@pytest.mark.parametrize("op", CAUSAL_OPS)
@pytest.mark.exhaustive
def test_metaschedule_on_the_cpu(op):
    inputs, outputs = call_of(spec := Spec.of(op))
    calls = stock.on_cpu(spec, targets.host_cpu(), inputs | outputs, {"silu": 1}, 2, 3)
    assert len(calls) == 3
    for call in calls:
        for output in outputs.values():
            output.fill_(np.nan)
        call()
        assert_meets_rule(spec, outputs, **inputs, silu=True)


@pytest.mark.parametrize("op", ["update", *DENSE_OPS])
def test_bench_checks_and_times_it(op):
    if op == "update":
        workload = Workload(Spec.of(op), PRESETS["mamba-130m"], 2, (1,))
    else:
        spec = Spec.of(op, geometry=Geometry.of(4, 6, 3, stride=2, padding=1))
        workload = Workload(spec, Model("small", 4, silu=False, bias=False), 2, (21,))
    case = measure(workload, torch.get_num_threads(), targets.host_cpu(), tvm_trials=2)
    assert case["wrong"] == []
    assert "speed-up over stock TVM" in [verdict["goal"] for verdict in goals.verdicts([case], CPU)]


def emulate_dlight(op, rules):
    from convsmith.emulator.driver import activate
    from convsmith.verify.devices import Gpu

    activate()
    inputs, outputs = call_of(spec := Spec.of(op, "bfloat16"))
    device, tensors = Gpu(), inputs | outputs
    images = {name: tensor.view(torch.uint8).numpy() for name, tensor in tensors.items()}
    addresses = {name: device.place(image, True) for name, image in images.items()}

    def allocate(size):
        return device.place(np.full(size, 0xFF, np.uint8), True)

    stock.on_gpu(spec, targets.resolve("h100"), tensors, {"silu": 1}, rules, addresses, allocate)()
    for name in outputs:
        images[name].flat = device.fetch(addresses[name], images[name].size)
    assert_meets_rule(spec, outputs, **inputs, silu=True)


def test_dlight_on_the_emulated_gpu():
    """In a process of its own, because the stand-in driver stays once it is loaded."""
    program = """
        import sys, test_stock
        for op in sys.argv[1:]:
            for rules in test_stock.stock.RULES:
                test_stock.emulate_dlight(op, rules)
        print("tvm" in sys.modules)
    """
    assert (
        python(
            program,
            *CAUSAL_OPS,
            cwd=ROOT / "tests" / "bench",
            env={"PYTHONPATH": str(ROOT / "tests" / "helpers")},
        ).strip()
        == "False"
    )

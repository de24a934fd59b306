"""The default H100 kernels keep to counts that let them run at the speed of memory.

An H100 copies 3 TB/s. At perfect issue, 90% of that allows 50 instructions an element forward and
74 backward; issue is never perfect, so the budgets are lower. None of this depends on a clock.
"""

import functools
import importlib.metadata
import random
import re
from collections import Counter
from dataclasses import replace

import pytest
from support import cli, run

from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.child import LightChild
from convsmith.core.spec import DENSE_OPS, Geometry, Spec
from convsmith.core.toolchain import compile_cuda
from convsmith.records import lookup
from convsmith.records.format import Schedule
from convsmith.tuning.counting import costs, profiles, workload

H100 = targets.resolve("h100")
RESNET = Geometry.of(64, 64, (3, 3), padding=1)


@pytest.fixture(scope="module")
def child():
    with LightChild() as process:
        yield process


@functools.cache
def default(op, layout="last", shipped=False, target=H100):
    """With `shipped`, the schedule that the shipped records give to the largest calls."""
    spec = Spec.of(op, "bfloat16", 4, layout, geometry=RESNET if op in DENSE_OPS else None)
    knobs = lookup.schedules_for(spec, target, [lookup.shipped()])[-1].knobs if shipped else {}
    artifact = builder.kernel(spec, target, [Schedule(0, knobs)])
    return artifact, artifact.kernels[0]


def cost_of(child, op, layout="last", length=None, shipped=False, **changes):
    artifact, entry = default(op, layout, shipped)
    (cost,) = costs(artifact, entry, [replace(workload(entry.spec, length), **changes)], child)
    assert cost.spill_bytes == 0
    return cost


@pytest.mark.parametrize("shipped", [False, True])
@pytest.mark.parametrize(
    ("op", "layout", "length", "instructions", "warps"),
    [
        ("forward", "last", 2048, 18.5, 16),
        ("forward", "last", 2047, 18.5, 16),
        ("forward", "first", 2048, 21, 1),
        ("forward", "first", 2047, 25, 1),
        ("backward", "last", 2048, 35, 12),
        ("backward", "last", 2047, 35, 12),
        ("backward", "first", 2048, 45, 1),
        ("backward", "first", 2047, 55, 1),
    ],
)
@pytest.mark.exhaustive
def test_whole_sequences(child, op, layout, length, instructions, warps, shipped):
    cost = cost_of(child, op, layout, length, shipped)
    assert cost.instructions_per_element <= instructions
    assert cost.warps_per_sm >= warps
    assert cost.sector_efficiency >= 0.9


@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("memory", ["pitched", "odd"])
def test_an_odd_pitch_wastes_no_sectors(child, op, memory):
    assert cost_of(child, op, "first", memory=memory).sector_efficiency >= 0.9


@pytest.mark.parametrize(("op", "efficiency"), [("forward", 0.8), ("backward", 0.85)])
def test_an_odd_pitch_costs_little_channel_last(child, op, efficiency):
    """Its 2-byte accesses waste some of each sector, and still beat wide ones that are shifted."""
    cost = cost_of(child, op, memory="pitched")
    assert cost.sector_efficiency >= efficiency
    assert cost.over_copy <= 2


def test_a_step_waits_on_memory_once_after_its_slot(child):
    cost = cost_of(child, "update")
    assert cost.memory_waits <= 1
    assert cost.sector_efficiency >= 0.9
    assert cost_of(child, "update", options=frozenset(["silu", "bias", "slots"])).memory_waits <= 2


def cost_of_call(child, op, call, layout="last", target=H100):
    artifact, entry = default(op, layout, False, target)
    (cost,) = costs(artifact, entry, [workload(entry.spec, call=call)], child)
    assert cost.spill_bytes == 0
    assert ".local" not in ptx_of(artifact, cost.launch)
    return cost


def ptx_of(artifact, kernel):
    texts = artifact.path(artifact.kernels[0], "ptx").read_text().split(".entry ")
    return next(text for text in texts if text.startswith(f"{kernel}("))


@pytest.mark.parametrize(
    ("call", "instructions", "waits", "warps"),
    [
        ("decode", 85, 3, 32),
        ("ragged-decode", 110, 4, 32),
        ("speculative", 55, 4, 32),
        # This call has only 2048 warps, which is under 16 for each of an H100's 132 SMs.
        ("drafts", 110, 5, 16),
        ("prefill", 22, 8, 12),
        ("mixed", 35, 8, 12),
    ],
)
def test_an_engines_call(child, call, instructions, waits, warps):
    cost = cost_of_call(child, "serving", call)
    assert cost.launches == 1
    assert cost.instructions_per_element <= instructions
    assert cost.memory_waits <= waits
    assert cost.warps_per_sm >= warps
    assert cost.sector_efficiency >= 0.9


@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("call", ["packed", "states"])
def test_a_trainers_options_cost_little(child, op, call):
    cost, plain = (cost_of_call(child, op, name) for name in (call, "plain"))
    assert cost.instructions_per_element <= 1.3 * plain.instructions_per_element
    assert cost.sector_efficiency >= 0.9


@pytest.mark.parametrize(("op", "instructions"), [("forward", 15), ("backward", 26)])
@pytest.mark.exhaustive
def test_a_b200_computes_on_pairs(child, op, instructions):
    """At a copy's speed it allows 22 instructions forward, and 34 backward."""
    b200 = targets.resolve("b200")
    cost = cost_of_call(child, op, "plain", target=b200)
    assert "fma.rn.f32x2" in ptx_of(default(op, "last", False, b200)[0], cost.launch)
    assert cost.instructions_per_element <= instructions


def test_final_states_come_from_forwards_own_launch(tmp_path):
    flags = ["--op", "forward", "--layout", "last"]
    cli("build", *flags, "--target", "h100", "--out", tmp_path)
    (kernel,) = cli("inspect", tmp_path, "--show", "cost", "--call", "states")["kernels"]
    assert kernel["cost"]["launches"] == 1
    assert "serving" in cli("inspect", tmp_path, "--show", "cost", "--call", "mixed", status=2)


def test_gated_deltanets_front_end_is_one_lean_launch(child):
    formula = "q, k, v = split(silu(conv(x)), 2048, 2048, 4096); l2norm(q, 128), l2norm(k, 128), v"
    artifact = builder.kernel(Spec.of("forward", "bfloat16", 4, "last", fuse=formula), H100)
    (entry,) = artifact.kernels
    (cost,) = costs(artifact, entry, [workload(entry.spec)], child)
    assert (cost.launches, cost.spill_bytes) == (1, 0)
    assert cost.instructions_per_element <= 28


def test_a_norm_over_whole_rows_is_one_launch(child):
    formula = "s = r + conv(x, delta[t, h, -k]); s, g[d] * rms_norm(s)"
    artifact = builder.kernel(
        Spec.of("forward", "float32", 2, "last", fuse=formula), H100, [Schedule(0, {})]
    )
    (entry,) = artifact.kernels
    case = replace(workload(entry.spec, 256), channels=4096).for_spec(entry.spec)
    assert costs(artifact, entry, [case], child)[0].launches == 1


@pytest.mark.parametrize("op", DENSE_OPS)
def test_dense_layers_keep_the_tensor_cores_busy(child, op):
    cost = cost_of(child, op, batch=8)
    assert cost.instructions_per_hmma <= 15
    assert cost.sector_efficiency >= 0.9


def machine_code(artifact, entry, folder):
    source = artifact.path(entry, "source").read_text()
    code = compile_cuda(source, artifact.target.sm, "--ptxas-options=-lineinfo")
    assert code.ptx == artifact.path(entry, "ptx").read_bytes()
    (folder / "kernel.cubin").write_bytes(code.cubin)
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    program = next(file for file in files if file.name == "nvdisasm").locate()
    listing = run(program, "--print-code", "--print-line-info-ptx", folder / "kernel.cubin").stdout
    return listing.split("\n.text.")[1:]


def test_the_assembler_moves_no_load_before_the_wait(tmp_path):
    """The emulator sees only the PTX."""
    kernels = machine_code(*default("serving"), tmp_path)
    firsts = {re.search(r"\b(ACQBULK|LDG|STG|LD|ST|BRA)\b", kernel)[1] for kernel in kernels}
    assert firsts == {"ACQBULK"}


def machine_instructions(artifact, entry, folder):
    """How many the assembler made of each line of the PTX, by its own line table."""
    counts = Counter()
    for kernel in machine_code(artifact, entry, folder):
        # Subroutines follow the kernel's own code, and have no lines.
        for part in kernel.partition("\n$__internal")[0].split('ptx_txt", line ')[1:]:
            line = int(re.match(r"\d+", part)[0])
            counts[line] += len(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?!NOP)\S", part))
    return counts


@pytest.mark.parametrize(
    ("op", "layout", "length"),
    [
        ("forward", "last", None),
        ("backward", "first", 2047),
        ("update", "last", None),
        ("conv-backward-weight", "last", 28),
    ],
)
@pytest.mark.exhaustive
def test_the_counts_agree_with_the_machine_code(child, op, layout, length, tmp_path):
    artifact, entry = default(op, layout)
    cost, case = cost_of(child, op, layout, length), workload(entry.spec, length)
    (call,) = child.call(profiles, entry.spec, artifact.path(entry), (case,))
    launch = next(launch for launch in call.launches if launch.kernel == cost.launch)
    times = {executed.line: executed.times for executed in launch.executed}
    counts = machine_instructions(artifact, entry, tmp_path)
    issued = sum(counts[line] * times[line] for line in times) * launch.blocks / launch.sampled
    assert cost.instructions_per_element == pytest.approx(32 * issued / call.elements, rel=0.15)


INKLING = "(conv(x, delta[t, h, -k]) + x) / 3"
DFLASH = "s = r + conv(x, delta[t, h, -k]); s, g[d] * rms_norm(s)"
VIBEVOICE = "x + gamma[d] * conv(g[d] * rms_norm(x, eps=1e-5))"
SNAKE = "y = conv(x + sin(a[d] * x) ** 2 / a[d], ahead=3); y + sin(b[d] * y) ** 2 / b[d]"
GEMMA = "silu(g[d] * rms_norm(conv(x * sigmoid(a))))"
# The formula, width, dilation, layout, shape and heads; then the bounds, forward and backward.
LAYERS = {
    "Inkling 2": (INKLING, 4, 1, "last", (1, 1024, 8192), 8, 3, 4),
    "DFlash2": (DFLASH, 2, 1, "last", (64, 5120, 8), 320, 3, 5.5),
    "VibeVoice": (VIBEVOICE, 7, 1, "first", (8, 2048, 75), None, 9.5, 30),
    "Snake": (SNAKE, 7, 9, "first", (1, 96, 120_000), None, 6.5, 20),
    "Gemma 4": (GEMMA, 5, 1, "last", (8, 1024, 750), None, 3, 4.3),
    "Conformer": ("conv(x, ahead=15)", 31, 1, "first", (16, 1024, 375), None, 3, 4),
    "width 33": (None, 33, 1, "first", (16, 512, 750), None, 8, 8),
    "dilation 16": (None, 3, 16, "first", (16, 512, 750), None, 8, 8),
    "short rows": (None, 4, 1, "first", (4096, 1024, 16), None, 8, 8),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_over_a_copy(child, name, op):
    formula, width, dilation, layout, shape, heads, *bounds = LAYERS[name]
    spec = Spec.of(op, "bf16", width, layout, dilation, fuse=formula)
    knobs = lookup.schedules_for(spec, H100, [lookup.shipped()])[-1].knobs
    artifact = builder.kernel(spec, H100, [Schedule(0, knobs)])
    (entry,) = artifact.kernels
    (cost,) = costs(artifact, entry, [workload(entry.spec, shape=shape, heads=heads)], child)
    assert cost.over_copy <= bounds[op == "backward"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(4))
def test_a_drawn_call_over_a_copy(child, seed):
    draw = random.Random(seed)
    op, layout = ["forward", "backward"][seed % 2], draw.choice(["first", "last"])
    formula = draw.choice([None, "gelu(conv(x * a))", "conv(x, ahead=1) * g[d]"])
    width, dilation = draw.choice([2, 3, 5, 7]), draw.choice([1, 2, 5])
    spec = Spec.of(op, draw.choice(["bf16", "f32"]), width, layout, dilation, fuse=formula)
    shape = draw.choice([4, 16]), 8 * draw.randint(60, 200), draw.randint(300, 1500)
    artifact = builder.kernel(spec, H100, [Schedule(0, {})])
    (cost,) = costs(artifact, artifact.kernels[0], [workload(spec, shape=shape)], child)
    assert cost.over_copy <= 8, (spec.title, shape)


@pytest.mark.parametrize(
    ("call", "bound"),
    [
        *((call, 3) for call in ("decode", "speculative", "prefill", "mixed", "drafts")),
        *((call, 3) for call in ("sglang-decode", "sglang-chains", "kimi-drafts")),
        ("sglang-mixed", 4.5),
        ("sglang-prompts", 6.5),
    ],
)
def test_an_engines_call_over_a_copy(child, call, bound):
    artifact, entry = default("serving")
    (cost,) = costs(artifact, entry, [workload(entry.spec, call=call)], child)
    assert cost.over_copy <= bound

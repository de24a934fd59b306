"""The cost model of GPU kernels, and the searches and records that rest on it."""

from contextlib import closing
from dataclasses import replace

import pytest
from support import CLI, cli, run

from convsmith.core import targets
from convsmith.core.spec import Spec
from convsmith.emulator import gpu_model, instructions
from convsmith.emulator.profile import Executed, Launch
from convsmith.records import lookup
from convsmith.records.format import ESTIMATE, Record, read_records
from convsmith.schedules import catalog
from convsmith.schedules.space import settle
from convsmith.tuning import estimate
from convsmith.tuning.candidates import Compilers
from convsmith.tuning.runners import Job

H100 = targets.resolve("h100")
STEP = ["--op", "update", "--width", "2", "--layout", "last", "--target", "h100"]


def test_inspect_counts_the_workload_that_it_names(tmp_path, artifact):
    cli("build", *STEP, "--out", tmp_path)
    one, four = (
        cli("inspect", tmp_path, "--show", "cost", *length)["kernels"][0]["cost"]
        for length in ([], ["--length", 4])
    )
    assert [cost["workload"].split()[0] for cost in (one, four)] == ["128x5376x1", "128x5376x4"]
    assert f"Used {one['registers']} registers" in next(tmp_path.glob("*.log")).read_text()
    assert one["estimated_us"] < four["estimated_us"]
    assert "not measurements" in run(*CLI, "inspect", tmp_path, "--show", "cost").stdout
    assert "is for GPU kernels" in cli("inspect", artifact, "--show", "cost", status=2)
    assert "expected at most" in cli(
        "inspect", tmp_path, "--show", "cost", "--length", 10**9, status=2
    )


def launch(threads=128, shared_bytes=0, blocks=13200, fmas=100, sectors=64, waits=1):
    executed = [Executed("fma.rn.f32", 4, 0, 0, -1, fmas)]
    return Launch("k", blocks, threads, shared_bytes, 1, executed, 0, sectors, 0, waits)


@pytest.mark.parametrize(
    ("target", "threads", "registers", "shared_bytes", "blocks"),
    [
        (90, 128, 152, 0, 3),
        (90, 128, 84, 0, 5),
        (90, 256, 16, 0, 8),
        (90, 32, 16, 0, 32),
        (90, 128, 32, 48 << 10, 4),
        (86, 256, 16, 0, 6),
    ],
)
def test_occupancy(target, threads, registers, shared_bytes, blocks):
    gpu = gpu_model.gpu_for(target)
    assert gpu_model.resident_blocks(gpu, launch(threads, shared_bytes), registers) == blocks


def test_the_estimate_follows_the_tightest_limit():
    gpu = gpu_model.gpu_for(90)

    def us(**counts):
        return gpu_model.microseconds(gpu, launch(**counts), 32, 0, 10**12)

    # 3 GB at 3 TB/s; then 100 blocks of 80,000 instructions an SM, at four a cycle.
    assert us(blocks=93750, sectors=1000) == pytest.approx(1000, rel=0.15)
    assert us(fmas=80_000) == pytest.approx(1010, rel=0.3)
    assert us(waits=20) > 5 * us(waits=1)


def test_the_main_loop_is_the_outermost_around_the_products():
    names = ["ld", "cp.async", "mma.sync", "bra", "bra", "st", "bra"]
    jumps = {3: 2, 4: 1, 6: 5}
    executed = [Executed(name, 0, 0, i, jumps.get(i, -1), 1) for i, name in enumerate(names)]
    assert instructions.main_loop(executed) == executed[1:5]


def test_an_estimated_search_says_so_everywhere(tmp_path):
    path = tmp_path / "records.json"
    report = cli("tune", *STEP, "--estimate", "--trials", 2, "--records", path)
    (kernel,) = report["kernels"]
    assert (report["estimated"], kernel["estimated"], kernel["rejected"]) == (True, True, 0)
    assert "measured" not in path.read_text()
    assert [len(kept) for kept in vars(read_records(path)).values()] == [1, 2]
    printed = run(*CLI, "build", *STEP, "--records", path, "--out", tmp_path / "built").stdout
    assert "no: estimated" in printed
    (built,) = cli("inspect", tmp_path / "built")["kernels"]
    (schedule,) = built["schedules"]
    assert (built["tuned"], built["estimated"], schedule["measured_on"]) == (False, True, None)
    assert schedule["knobs"] == kernel["schedules"][0]["knobs"]
    assert schedule["estimated_by"]["device"] == "estimate for H100"


def test_the_estimate_shortlists_and_rejects(tmp_path):
    spec = Spec.of("update", "bfloat16", 2)
    with (
        closing(Compilers(H100, tmp_path)) as compilers,
        closing(estimate.Estimator(H100)) as estimator,
    ):
        default, chosen = estimate.shortlist(spec, compilers, 2)
        rivals = tuple(c for c in compilers._built.values() if c != default)
        (times,) = estimator.run([Job(spec, H100, rivals, 1, check=False)])
        (wrong,) = estimator.run([Job(spec, H100, (idle(tmp_path, default),), 1, check=True)])
    assert len(rivals) == 3
    assert default.knobs == settle(catalog.space(spec, H100), {})
    assert chosen == min(zip(rivals, times, strict=True), key=lambda pair: pair[1][0].us)[0]
    assert "is nan; expected" in wrong.reason


def idle(folder, candidate):
    (folder / "idle.c").write_text("int __tvm_ffi_run() { return 0; }")
    run("gcc", "-shared", "-fPIC", folder / "idle.c", "-o", folder / "idle.so")
    return replace(candidate, library=folder / "idle.so")


def record(target, dtype, rows, device=ESTIMATE + "H100"):
    return Record(Spec.of("forward", dtype), target, 0, {"rows": rows}, 1, 2, {"device": device})


@pytest.mark.parametrize(
    ("target", "dtype", "rows", "tuned", "estimated"),
    [
        ("sm_90", "bfloat16", 2, True, False),
        ("sm_90", "float16", 2, False, False),
        ("b200", "bfloat16", 2, False, False),
        ("sm_80", "bfloat16", 3, False, True),
        ("l4", "float16", 3, False, True),
        ("t4", "bfloat16", 3, False, True),
        ("sm_90", "float32", None, False, False),
        ("x86-64-v3", "bfloat16", None, False, False),
    ],
)
def test_a_measurement_beats_an_estimate_and_others_borrow(target, dtype, rows, tuned, estimated):
    own = [record("sm_90", "bfloat16", 1), record("sm_80", "bfloat16", 3)]
    shipped = [record("sm_90", "bfloat16", 2, "NVIDIA H100")]
    spec, found = Spec.of("forward", dtype), targets.resolve(target)
    (schedule,) = lookup.schedules_for(spec, found, [own, shipped])
    labels = bool(schedule.measured_on), bool(schedule.estimated_by)
    assert (schedule.knobs.get("rows"), *labels) == (rows, tuned, estimated)

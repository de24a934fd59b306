import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import psutil
import pytest
from support import CLI, cli, ignore_other_load, run, wait_for

from convsmith.artifacts.builder import tool_versions
from convsmith.core import targets
from convsmith.core.backends import CPU
from convsmith.core.machine import cpu_name
from convsmith.core.presets import PRESETS
from convsmith.core.spec import Geometry, Spec
from convsmith.records import lookup
from convsmith.records.format import (
    Record,
    Records,
    Schedule,
    Trial,
    add_records,
    read_records,
    shipped,
)
from convsmith.schedules import catalog
from convsmith.schedules.space import settle
from convsmith.tuning.candidates import Compilers
from convsmith.tuning.contest import Contest, trusted_records
from convsmith.tuning.measure import Candidate, Timing
from convsmith.tuning.runners import Failure, Runner
from convsmith.tuning.search import Search, workload
from convsmith.tuning.workloads import size_classes

# Tests run side by side, and a search on a busy machine writes no record.
PATIENT = [
    sys.executable,
    "-c",
    "from convsmith import cli; from convsmith.tuning import contest; "
    "contest._MAX_OTHER_LOAD = float('inf'); cli.main()",
]
UPDATE = ["--op", "update", "--width", "2", "--layout", "last"]


def test_tune_then_build_uses_the_winner(tmp_path, monkeypatch):
    monkeypatch.setattr("convsmith.tuning.contest._MAX_OTHER_LOAD", float("inf"))
    records, plot = tmp_path / "records.json", tmp_path / "tune.png"
    assert cli("build", *UPDATE)["kernels"][0]["tuned"] is False
    (kernel,) = cli("tune", *UPDATE, "--trials", 4, "--records", records, "--plot", plot)["kernels"]
    assert (kernel["op"], kernel["trials"], kernel["rejected"]) == ("update", 4, 0)
    kept = read_records(records)
    (record,), tried = kept.records, [trial.knobs for trial in kept.trials]
    assert (len({str(knobs) for knobs in tried}), record.knobs in tried) == (4, True)
    assert kernel["before_us"] * 1.0001 >= kernel["best_us"] == pytest.approx(record.best_us)
    assert plot.read_bytes().startswith(b"\x89PNG")
    (built,) = cli("build", *UPDATE, "--records", records)["kernels"]
    assert built["tuned"]
    assert built["schedules"][0]["knobs"] == kernel["schedules"][0]["knobs"]
    assert built["schedules"][0]["measured_on"]["device"] == cpu_name()


class Scripted(Runner):
    """A candidate's knobs say what it takes: `us` on each of two calls in a trial, and `again` and
    `other` when the finalists are timed."""

    def __init__(self, noise=0.0, load=0.0, final=None):
        self.noise, self.load, self.final = noise, load, final

    def run(self, jobs):
        return [self.outcome(job) for job in jobs]

    def outcome(self, job):
        if not job.check and self.final:
            return self.final
        found = []
        for knobs in (candidate.knobs for candidate in job.candidates):
            again = [knobs["again"], knobs.get("other", knobs["again"])]
            found.append([Timing([knobs["us"]] * 2 if job.check else again, self.noise, self.load)])
        return found


DEFAULT, IN_USE = {"us": 20, "again": 20}, {"us": 10, "again": 10}


def scripted(runner, *rivals):
    def compile_(knobs):
        return Candidate(None, knobs or DEFAULT)

    machine = {"device": "scripted", "generator": ""}
    in_use = [Schedule(0, IN_USE)]
    contest = Contest(Spec.of("update"), targets.host_cpu(), runner, compile_, in_use, machine)
    contest.try_out([*map(compile_, rivals)])
    return contest


@pytest.mark.parametrize(
    ("runner", "rivals", "winner"),
    [
        (Scripted(), [], None),
        (Scripted(), [{"us": 15, "again": 15}], None),
        (Scripted(), [{"us": 5, "again": 6}, {"us": 8, "again": 7}], 0),
        (Scripted(), [{"us": 5, "again": 9}, {"us": 8, "again": 7}], 1),
        (Scripted(), [{"us": 5, "again": 11}, {"us": 8, "again": 9.9}], None),
        (Scripted(noise=0.1), [{"us": 9, "again": 9}], None),
        (Scripted(noise=0.1), [{"us": 8, "again": 8}], 0),
        (Scripted(), [{"us": 5, "again": 3, "other": 12}], None),
        (Scripted(load=0.5), [{"us": 5, "again": 5}], None),
        (Scripted(final=Failure("crashed")), [{"us": 5, "again": 11}], 0),
        (Scripted(noise=0.1, final=Failure("crashed")), [{"us": 8, "again": 8}], None),
    ],
)
def test_the_schedule_in_use_stays_unless_it_is_clearly_beaten(runner, rivals, winner):
    (verdict,) = scripted(runner, *rivals).final()
    assert verdict.record.knobs == (IN_USE if winner is None else rivals[winner])
    assert (verdict.before_us, verdict.record.default_us) == (10, 20)
    assert (verdict.changed, verdict.busy) == (winner is not None, runner.load > 0)
    assert trusted_records([verdict]) == ([] if verdict.busy else [verdict.record])


def test_a_candidate_whose_workers_were_lost_leaves_no_trial():
    contest = scripted(runner := Scripted())
    runner.outcome = lambda job: Failure("lost", lasting=False)
    assert contest.try_out([Candidate(None, {"us": 1})]) == []
    assert len(contest.trials) == 2


def test_one_trial_keeps_the_schedules_in_use_and_a_short_budget_is_said(tmp_path):
    spec, path = Spec.of("update", width=2), tmp_path / "records.json"
    own = settle(catalog.space(spec, targets.host_cpu()), {"prefetch_state": 16})
    add_records(path, [Record(spec, targets.host_cpu().name, 0, own, 1, 2, {"device": cpu_name()})])
    done = run(*CLI, "tune", *UPDATE, "--trials", 1, "--budget", 1, "--records", path)
    assert done.stderr.startswith("Warning: The budget cannot be kept")
    assert "1x2048x1, 16x2048x1, 256x2048x1" in done.stdout
    (record,) = read_records(path).records
    # The default is the only rival, and may truly be faster.
    assert (record.knobs == own) == ("times as fast" not in done.stdout)


def test_a_model_is_timed_at_its_own_channels_and_pitch():
    model = PRESETS["nemotron-h"]
    for op in ("forward", "backward", "update", "serving"):
        cases = [case for size in size_classes(Spec.of(op), CPU, model) for case in size.cases]
        assert {(case.channels, case.pitch) for case in cases} == {(model.channels, model.row)}


@pytest.mark.parametrize("op", ["forward", "serving", "conv"])
def test_the_search_is_of_the_definition(op):
    spec = Spec.of(op, geometry=Geometry.of(4, 4, 3) if op == "conv" else None)
    text = workload(spec, targets.host_cpu()).script()
    assert re.search(r"\+ (weight|factor)\[.*\] \* window\[", text)


def contest_of(spec, runner, compilers):
    target = targets.host_cpu()
    machine = runner.describe(target) | tool_versions()
    return Contest(spec, target, runner, partial(compilers.one, spec), [Schedule(0, {})], machine)


def test_wrong_and_crashing_candidates_are_rejected(tmp_path):
    spec, target = Spec.of("forward", width=3), targets.host_cpu()
    (tmp_path / "crash.c").write_text("int __tvm_ffi_run() { return *(volatile int *)0; }")
    (tmp_path / "idle.c").write_text("int __tvm_ffi_run() { return 0; }")
    for name in ("crash", "idle"):
        run("gcc", "-shared", "-fPIC", tmp_path / f"{name}.c", "-o", tmp_path / f"{name}.so")
    with closing(Compilers(target, tmp_path)) as compilers, closing(Runner()) as runner:
        default = compilers.one(spec, {})
        contest = contest_of(spec, runner, compilers)
        # Doing nothing is the fastest kernel of all.
        planted = [
            Candidate(tmp_path / f"{name}.so", {"rows": rows})
            for name, rows in (("crash", 2), ("idle", 3))
        ]
        crashed, idle, good = contest.try_out([*planted, Candidate(default.library, default.knobs)])
    assert "Segmentation fault" in crashed.rejected
    assert "is nan; expected" in idle.rejected
    assert (crashed.us, idle.us, good.rejected) == ([], [], None)
    assert [verdict.record.knobs for verdict in contest.by_trials()] == [default.knobs] * 3


def test_an_accurate_candidate_with_other_bits_is_rejected(tmp_path):
    """Kernels for another instruction set stand in for schedules that round otherwise."""
    spec, target = Spec.of("update"), targets.host_cpu()
    if target.name not in ("x86-64-v3", "x86-64-v4"):
        pytest.skip("needs a CPU with fused multiply-add")
    with closing(Compilers(targets.resolve("x86-64-v2"), tmp_path)) as compilers:
        unfused = compilers.one(spec, {})
    with closing(Compilers(target, tmp_path)) as compilers, closing(Runner()) as runner:
        contest = contest_of(spec, runner, compilers)
        other, same = contest.try_out([unfused, compilers.one(spec, {"prefetch_state": 4})])
    assert other.rejected.endswith("the bits of the default schedule")
    assert same.rejected is None


def test_a_newer_record_replaces_the_older_one(tmp_path):
    for rows in (2, 8):
        record = Record(Spec.of("update"), "x86-64-v3", 0, {"rows": rows}, 1, 2, {"device": "d"})
        add_records(tmp_path / "records.json", [record])
    assert read_records(tmp_path / "records.json").records == [record]


def test_the_search_learns_and_never_repeats_itself():
    spec = Spec.of("forward")
    search, tried = Search(spec, targets.resolve("x86-64-v3"), batch=2), []
    best = {name: options[-1] for name, options in search.space.items()}

    def cost(knobs):
        return 1.15 ** sum(knobs[name] != best[name] for name in best)

    for _ in range(20):
        points = search.propose(2)
        tried += points
        search.learn([Trial(spec, "", "", "", knobs, [cost(knobs)]) for knobs in points])
    assert len({str(knobs) for knobs in tried}) == 40
    # About one point in 800 is this good.
    assert min(map(cost, tried)) <= 1.15


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_search_resumes(how, tmp_path):
    path = tmp_path / "records.json"
    with subprocess.Popen(
        [*PATIENT, "tune", *UPDATE, "--budget", "500", "--records", path],
        stderr=subprocess.DEVNULL,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for(lambda: path.exists() and len(read_records(path).trials) > 2)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
    wait_for(lambda: all(not c.is_running() or c.status() == "zombie" for c in children), 10)
    kept = read_records(path)
    assert len(kept.records) == (how == signal.SIGINT)
    (kernel,) = cli("tune", *UPDATE, "--trials", 2, "--records", path)["kernels"]
    assert (kernel["resumed"], kernel["trials"]) == (len(kept.trials), 2)
    assert len(read_records(path).trials) == len(kept.trials) + 2


def test_the_users_records_come_first_then_the_nearest_device(tmp_path):
    spec, target = Spec.of("forward"), targets.host_cpu()

    def record(device, rows):
        return Record(spec, target.name, 0, {"rows": rows}, 1, 2, {"device": device})

    here, far = record(cpu_name(), 2), record("another make", 3)
    assert lookup.schedules_for(spec, target, [[here, far]])[0].knobs == {"rows": 2}
    add_records(tmp_path / "own.json", [far])
    assert lookup.schedules_for(spec, target, lookup.sources(tmp_path / "own.json"))[0].knobs == {
        "rows": 3
    }
    (borrowed,) = lookup.schedules_for(Spec.of("forward", weight_dtype="float16"), target, [[here]])
    assert (borrowed.knobs, borrowed.measured_on) == ({"rows": 2}, None)
    assert lookup.schedules_for(spec, targets.resolve("h100"), [[here]])[0].measured_on is None


def test_shipped_streaming_stores_stay_on_their_own_chip(monkeypatch):
    record = next(r for r in shipped() if r.knobs.get("stream"))
    target, own = targets.resolve(record.target), replace(record, best_us=1.0)

    def streams(record, here):
        monkeypatch.setattr(lookup, "local_device", lambda target: here)
        (schedule,) = lookup.schedules_for(record.spec, target, [[record]])
        assert schedule.measured_on == record.measured_on
        return schedule.knobs["stream"]

    assert streams(record, record.measured_on["device"]) == streams(own, "another make") == 1
    assert streams(record, "another make") == 0


@pytest.mark.parametrize(("device", "others"), [(cpu_name(), []), ("Z80", ["Z80"])])
def test_inspect_names_the_other_chips_that_records_come_from(tmp_path, device, others):
    spec, out = Spec.of("update", width=2).tuned_as, tmp_path / "out"
    record = Record(spec, targets.host_cpu().name, 0, {}, 1, 2, {"device": device})
    add_records(tmp_path / "own.json", [record])
    cli("build", *UPDATE, "--records", tmp_path / "own.json", "--out", out)
    report = cli("inspect", out)
    assert (report["other_devices"], report["kernels"][0]["tuned"]) == (others, True)
    assert ("another chip: Z80" in run(*CLI, "inspect", out).stdout) == bool(others)


def test_fused_kernels_borrow_knobs_and_keep_records_of_their_own(tmp_path):
    fused, target, path = Spec.of("forward", fuse="c * conv(x)"), targets.host_cpu(), tmp_path / "r"
    own, plain = (
        Record(spec, target.name, 0, {"rows": rows}, 1, 2, {"device": "any"})
        for spec, rows in ((fused, 3), (fused.plain, 2))
    )
    trial = Trial(fused, target.name, "any", "", {"rows": 3}, [1])
    add_records(path, [own, plain], [trial])
    assert read_records(path) == Records([own, plain], [trial])
    for records, rows, tuned in (([plain], 2, False), ([plain, own], 3, True)):
        (schedule,) = lookup.schedules_for(fused, target, [records])
        assert (schedule.knobs, bool(schedule.measured_on)) == ({"rows": rows}, tuned)


def test_shipped_records_are_points_of_todays_spaces():
    gpus = {"sm_80", "sm_90", "sm_100", "sm_120"}
    assert {record.target for record in shipped()} >= {"x86-64-v3", "x86-64-v4", *gpus}
    for record in shipped():
        space = catalog.space(record.spec, targets.resolve(record.target))
        # A knob that is newer than the record takes its default.
        assert all(value in space.get(name, ()) for name, value in record.knobs.items())


@pytest.mark.exhaustive
def test_a_kit_round_trip(tmp_path):
    kit, records = tmp_path / "kit", tmp_path / "records.json"
    exported = cli("kit", "export", *UPDATE, "--candidates", 3, "--out", kit)
    assert exported["candidates"] == 3
    assert "results.json" in cli("kit", "import", kit, status=2)
    assert "not empty" in cli("kit", "export", *UPDATE, "--out", kit, status=2)
    ignore_other_load(kit)
    # The other machine has no compiler and no TVM.
    (tmp_path / "tvm.py").write_text("raise ImportError")
    bare = {
        "PATH": str(tmp_path),
        "PYTHONPATH": str(tmp_path),
        "CONVSMITH_CACHE": str(tmp_path / "cache"),
    }
    printed = run(sys.executable, kit / "run.py", env=bare).stdout
    assert all(line in printed for line in ("compare: ok", "sanitizer: skipped", "bench: ok"))
    assert cli("kit", "import", kit, "--records", records)["imported"] == 1
    assert len(read_records(records).trials) == 3
    assert cli("build", *UPDATE, "--records", records)["kernels"][0]["tuned"]
    next(kit.glob("candidates/*")).write_bytes(b"changed")
    assert "damaged" in cli("kit", "measure", kit, status=2)


def test_a_fleet_survives_the_loss_of_a_worker(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, path, started = f"127.0.0.1:{port}", tmp_path / "records.json", []

    def start(*command):
        started.append(
            subprocess.Popen(
                list(map(str, command)), stderr=subprocess.DEVNULL, start_new_session=True
            )
        )
        return started[-1]

    def workers():
        from tvm import rpc

        try:
            return rpc.connect_tracker("127.0.0.1", port).summary()["queue_info"]["convsmith-cpu"][
                "free"
            ]
        except (OSError, KeyError):
            return None

    try:
        start(
            sys.executable,
            "-m",
            "tvm.exec.rpc_tracker",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--port-end",
            port + 1,
        )
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        doomed, _ = (start(*CLI, "worker", "--rpc", address) for _ in range(2))
        wait_for(lambda: workers() == 2)
        tuner = start(*PATIENT, "tune", *UPDATE, "--trials", 7, "--records", path, "--rpc", address)
        wait_for(lambda: path.exists() and len(read_records(path).trials) > 2)
        assert workers() == 0
        os.killpg(doomed.pid, signal.SIGKILL)
        assert tuner.wait(200) == 0
    finally:
        for process in started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    kept = read_records(path)
    assert ([trial.rejected for trial in kept.trials], len(kept.records)) == ([None] * 7, 1)
    assert "No RPC tracker" in cli("tune", *UPDATE, "--rpc", address, "--records", path, status=3)

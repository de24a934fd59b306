"""Races, crashes, full disks and damaged files."""

import json
import resource
import subprocess
import sys
import textwrap

import psutil
import pytest
from support import CLI, cli, python, run, wait_for

import convsmith
from convsmith.artifacts.manifest import open_artifact

UPDATE = ["--op", "update", "--width", "2", "--layout", "last"]
FIRST_CALL = textwrap.dedent("""
    from concurrent.futures import ThreadPoolExecutor
    import torch, convsmith

    def step(value):
        state = torch.full((1, 8, 1), float(value))
        return convsmith.causal_conv1d_update(torch.ones(1, 8), state, torch.ones(8, 2))[0, 0].item()

    print(list(ThreadPoolExecutor(4).map(step, range(4))))
""")
ANSWER = "[1.0, 2.0, 3.0, 4.0]\n"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(cache):
    return list(cache.glob("kernels/[!.]*"))


def test_eight_processes_make_their_first_call_at_once(cache):
    processes = [
        subprocess.Popen([sys.executable, "-c", FIRST_CALL], stdout=subprocess.PIPE, text=True)
        for _ in range(8)
    ]

    def finished():
        for entry in entries(cache):
            open_artifact(entry)
        return all(process.poll() is not None for process in processes)

    wait_for(finished, 300)
    assert [process.communicate()[0] for process in processes] == [ANSWER] * 8
    assert len(entries(cache)) == 1


def test_a_fork_after_first_use(artifact, cache):
    program = """
        import os, signal, sys, numpy as np, convsmith
        from convsmith.runtime.kernels import kernels
        x, weight = np.ones((1, 512, 1024), "f"), np.ones((512, 4), "f")
        loaded = convsmith.load(sys.argv[1])
        total = loaded.forward(x, weight).sum() + kernels.update(x, x[..., :1].copy(), weight[:, :2]).sum()
        if os.fork() == 0:
            signal.alarm(100)
            # A library that has used its threads, one that has not, and one that is not built yet.
            loaded.backward(x, weight, None, x)
            kernels.update(x, x[..., :1].copy(), weight[:, :1])
            sys.exit(0 if loaded.forward(x, weight).sum() + 2 * x.size == total else 1)
        print(os.wait()[1], kernels.update(x, x[..., :2].copy(), weight[:, :3])[0, 0, 0])
    """
    assert python(program, artifact, env={"OMP_NUM_THREADS": "2"}) == "0 3.0\n"


def test_a_killed_build_leaves_no_process_and_no_damage(own_artifact, cache, tmp_path):
    slow = tmp_path / "slow-cc"
    slow.write_text("#!/bin/sh\nsleep 300\n")
    slow.chmod(0o755)
    before = open_artifact(own_artifact)
    with subprocess.Popen(
        ["env", f"CC={slow}", *CLI, "build", *UPDATE, "--add", "--out", own_artifact]
    ) as process:
        parent = psutil.Process(process.pid)
        children = wait_for(lambda: len(found := parent.children(recursive=True)) >= 3 and found)
        process.kill()
    wait_for(
        lambda: all(not child.is_running() or child.status() == "zombie" for child in children), 10
    )
    assert (open_artifact(own_artifact), entries(cache)) == (before, [])
    cli("build", *UPDATE)
    assert [path.name for path in cache.glob("kernels/.*staging*")] == []


def test_a_failed_write_keeps_the_earlier_artifact(own_artifact):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    cli("build", *UPDATE)
    before = sorted(own_artifact.iterdir()), open_artifact(own_artifact)
    assert "cannot be written" in cli(
        "build", *UPDATE, "--add", "--out", own_artifact, status=2, preexec_fn=limit
    )
    assert (sorted(own_artifact.iterdir()), open_artifact(own_artifact)) == before


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file, where a folder should be")
    done = run(sys.executable, "-c", FIRST_CALL)
    assert done.stdout == ANSWER
    assert "cannot be written" in done.stderr
    assert "cannot be written" in cli("build", *UPDATE, status=2)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def test_the_cache_heals_itself(cache):
    cli("build", *UPDATE)
    for pattern, damage in (("*-*.so", truncate), ("manifest.json", truncate)):
        damage(next(entries(cache)[0].glob(pattern)))
        (cache / "records.json").write_text("{")
        assert python(FIRST_CALL) == ANSWER
        open_artifact(*entries(cache))
    cli("tune", *UPDATE, "--trials", 1)
    assert next(cache.glob("*.damaged")).read_text() == "{"


def edit(change):
    def apply(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return apply


@pytest.mark.parametrize(
    ("damage", "status", "message"),
    [
        (lambda folder: truncate(next(folder.glob("*-*.so"))), 2, "has SHA-256"),
        (lambda folder: next(folder.glob("*-*.so")).unlink(), 2, "No such file"),
        (lambda folder: truncate(folder / "manifest.json"), 2, "damaged; expected JSON"),
        (edit(lambda m: m.pop("kernels")), 2, "it lacks 'kernels'"),
        (edit(lambda m: m["kernels"][0]["spec"].update(dilation=2)), 2, "is not a file of"),
        (edit(lambda m: m["kernels"][0]["files"].update(library="/bin/sh")), 2, "is not a file of"),
        (edit(lambda m: m["sha256"].update({"../outside.so": ""})), 2, "outside its folder"),
        (edit(lambda m: m.update(format_version=7)), 2, "needs a release that reads version 7"),
        (
            edit(lambda m: m["target"]["requires"].append("avx9000")),
            3,
            "needs avx9000, which this machine lacks",
        ),
    ],
)
def test_a_named_artifact_fails_clearly(own_artifact, damage, status, message):
    damage(own_artifact)
    assert message in cli("compare", own_artifact, status=status)
    with pytest.raises(convsmith.Error, match=message):
        convsmith.load(own_artifact)


def test_a_damaged_record_file_is_left_as_it_is(tmp_path):
    path = tmp_path / "records.json"
    for text, message in (
        ("{", "damaged"),
        ('{"kind": "convsmith record file", "format_version": 9}', "version 9"),
    ):
        path.write_text(text)
        assert all(
            message in cli(command, *UPDATE, "--records", path, status=2)
            for command in ("build", "tune")
        )
        assert path.read_text() == text


def test_build_deletes_only_what_it_wrote(own_artifact, tmp_path):
    edited, mine = next(own_artifact.glob("forward*.so")), own_artifact / "mine.so"
    for path in (edited, mine):
        path.write_text("not the build's")
    (kernel,) = cli("build", *UPDATE, "--replace", "--out", own_artifact)["kernels"]
    assert {path.name for path in own_artifact.iterdir()} == {
        "manifest.json",
        "convsmith.h",
        kernel["files"]["library"],
        *(path.name for path in own_artifact.glob("libconvsmith_cpu_update_float32_w2*.so")),
        edited.name,
        mine.name,
    }
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    assert "left alone" in cli("build", *UPDATE, "--out", tmp_path, status=2)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "a web app"}'

"""No command deletes or overwrites what it did not write, and several can write at once."""

import subprocess
import zipfile

import pytest
from support import CLI, cli

from convsmith.core.spec import Spec
from convsmith.records.format import Record, add_records, read_records

UPDATE = ["--op", "update", "--layout", "last"]
THEIRS = ["kernels/mine.cu", "emulator/notes.txt", "mine.so", "a.whl", "candidates/x", "out/notes"]


def test_every_command_that_writes_leaves_a_strangers_files(tmp_path):
    for name in THEIRS:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for status, *words in [
        (0, "build", *UPDATE, "--out", "out"),
        (0, "build", *UPDATE, "--width", 2, "--replace", "--out", "out"),
        (0, "wheel", "out", "--out", "."),
        (0, "snapshot", ".", *UPDATE, "--show", "tir"),
        (0, "tune", *UPDATE, "--trials", 1),
        (2, "tune", *UPDATE, "--trials", 1, "--records", "mine.so"),
        (0, "records", "remove", "--all"),
        (2, "kit", "export", *UPDATE, "--out", "."),
        (0, "cache", "clear"),
    ]:
        cli(*words, status=status, cwd=tmp_path, env={"CONVSMITH_CACHE": tmp_path})
        assert [(tmp_path / name).read_text() for name in THEIRS] == THEIRS, words
    assert cli("cache", "list", env={"CONVSMITH_CACHE": tmp_path})["kernels"] == []


def test_builds_that_add_to_one_folder_at_once_keep_all_kernels(tmp_path):
    builds = [
        subprocess.Popen([*CLI, "build", *UPDATE, "--width", width, "--add", "--out", tmp_path])
        for width in "234"
    ]
    assert [build.wait() for build in builds] == [0] * 3
    assert sorted(kernel["width"] for kernel in cli("inspect", tmp_path)["kernels"]) == [2, 3, 4]


def test_a_wheel_of_other_contents_has_a_later_version_and_a_file_of_its_own(tmp_path):
    from packaging.utils import parse_wheel_filename

    for width in (2, 4):
        cli("build", *UPDATE, "--width", width, "--replace", "--out", tmp_path / "built")
        cli("wheel", tmp_path / "built", "--out", tmp_path / "dist")
    wheels = sorted(
        (tmp_path / "dist").glob("*.whl"), key=lambda p: parse_wheel_filename(p.name)[1]
    )
    has_width_4 = [any("-w4-" in n for n in zipfile.ZipFile(each).namelist()) for each in wheels]
    assert has_width_4 == [False, True]


@pytest.fixture
def records(tmp_path):
    record = Record(Spec.of("forward"), "x86-64-v3", 0, {"rows": 2}, 1, 2, {"device": "any"})
    add_records(tmp_path / "records.json", [record])
    return tmp_path / "records.json"


def test_a_model_alone_removes_no_records(records):
    refusal = cli("records", "remove", "--model", "mamba-130m", "--records", records, status=2)
    assert "1 record" in refusal
    assert len(read_records(records).records) == 1


def test_a_linked_record_file_stays_a_link_and_keeps_its_mode(records, tmp_path):
    records.chmod(0o640)
    (link := tmp_path / "link").symlink_to(records)
    cli("records", "remove", "--all", "--records", link)
    assert (link.is_symlink(), records.stat().st_mode & 0o777) == (True, 0o640)
    assert read_records(records).records == []


def test_config_lists_the_sources_in_order(artifact, tmp_path):
    env = {"CONVSMITH_ARTIFACTS": f"{artifact}:{tmp_path}"}
    good, bad, *_, cache, compiler = cli("config", env=env)["sources"]
    assert (good["path"], len(good["kernels"])) == (str(artifact), 6)
    assert (bad["kernels"], "manifest" in bad["note"]) == ([], True)
    assert (cache["source"], compiler["note"]) == ("the cache", "ready")

"""Whatever nonsense a command is given, it refuses clearly and leaves nothing behind."""

import json
import resource

import click
import numpy as np
import pytest
from click.testing import CliRunner
from support import cli

from convsmith.cli import main
from convsmith.core.spec import Spec
from convsmith.verify.compare import _pieces

WORDS = [
    "",
    " ",
    "-1",
    "0",
    "1e999",
    "nan",
    "9" * 30,
    "é\n",
    "a" * 300,
    "~nouser/x",
    "/dev/null/x",
    "{}",
]
WORDS += [
    "[",
    "null",
    '{"op": 1}',
    '{"op": "conv", "geometry": {"kernel": 3}}',
    "conv(",
    "a:b",
    "file",
]
WORDS += [
    '{"op": "update", "fuse": 3}',
    '{"op": "update", "width": 1e9}',
    '{"op": "conv", "geometry": 4}',
]


def commands(group, path=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        elif command.params and not command.hidden and name not in ("list", "clear"):
            yield pytest.param((*path, name), command, id=" ".join((*path, name)))


def wrong_words(parameter):
    if parameter == "host":
        return [""]
    # Most of the words are good paths to write to, and some are good names.
    if parameter in ("out", "records"):
        return ["", "a" * 300, "/dev/null/x"]
    if parameter == "seed":
        return [word for word in WORDS if not word.isdecimal()]
    return [word for word in WORDS if parameter != "name" or not word.isalpha()]


@pytest.mark.parametrize(("path", "command"), list(commands(main)))
def test_commands(path, command, artifact, tmp_path, monkeypatch):
    """Every word is wrong for the flag that it is given to."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("not what was meant")
    # With no record file, as on a new machine.
    monkeypatch.setenv("CONVSMITH_CACHE", str(tmp_path.parent / f"{tmp_path.name}-cache"))
    valued = [p for p in command.params if not getattr(p, "is_flag", False)]
    needed = {
        "folder": [artifact],
        "source": ["file"],
        "out": ["--out", "kit"],
        "rpc": ["--rpc", "nowhere"],
    }
    for parameter in valued:
        words = [w for p in valued if p.required and p is not parameter for w in needed[p.name]]
        flag = parameter.opts[:1] if isinstance(parameter, click.Option) else ["--"]
        quick = ["--op", "update"] if path == ("build",) and parameter.name != "op" else []
        for word in wrong_words(parameter.name):
            arguments = [*path, *map(str, words), *quick, *flag, word]
            result = CliRunner().invoke(main, arguments)
            assert result.exit_code == 2, (arguments, result.output, result.exception)
            assert [entry.name for entry in tmp_path.iterdir()] == ["file"], arguments


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["kit", "export", "--out", "kit", "--candidates", 10**9], "candidates"),
        (["tune", "--trials", 10**12], "trials"),
        (["compare", "--model", "config.json"], "channels"),
        (["build", "--spec", {"padding": 10**20}], "padding"),
        (["compare", "--spec", {"in_channels": 10**7, "out_channels": 10**7}], "channels"),
        (["compare", "--spec", {"padding": 10**9}], "padding"),
    ],
)
def test_absurd_sizes_are_refused_within_4_gb(arguments, named, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba", "hidden_size": 100000000000}')
    if isinstance(arguments[-1], dict):
        geometry = {"in_channels": 4, "out_channels": 4, "kernel": 3} | arguments[-1]
        arguments = [*arguments[:-1], json.dumps({"op": "conv", "geometry": geometry})]

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))

    assert named in cli(*arguments, status=2, cwd=tmp_path, preexec_fn=cap)
    assert [entry.name for entry in tmp_path.iterdir()] == ["config.json"]


def test_the_rule_allows_for_underflow(artifact, tmp_path):
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, np.float32) for shape in ((1, 8, 90), (8, 4)))
    np.savez(tmp_path / "tiny.npz", x=x * np.float32(1e-40), weight=weight)
    assert cli("compare", artifact, "--input", tmp_path / "tiny.npz")["ok"]


def test_the_rule_allows_for_terms_that_overflow_and_cancel(artifact, tmp_path):
    np.savez(
        tmp_path / "a.npz", x=np.full((1, 1, 9), 2e38, "f"), weight=np.float32([[0, 0, 2, -1]])
    )
    assert cli("compare", artifact, "--op", "forward", "--input", tmp_path / "a.npz")["ok"]


def test_a_large_input_is_checked_in_pieces_that_cover_it():
    x, weight = np.broadcast_to(np.float32(0), (4, 6144, 4096)), np.zeros((6144, 4), "f")
    pieces = list(_pieces(Spec.of("forward"), {"x": x, "weight": weight}))
    assert sum(piece["x"].size for piece in pieces) == x.size
    assert max(piece["x"].size for piece in pieces) <= 1 << 22
    assert all(piece["x"].shape[1] == len(piece["weight"]) for piece in pieces)


@pytest.mark.parametrize("text", ["[" * 50_000, '{"op": "conv", "geometry": {"padding": "most"}}'])
def test_a_bad_spec_is_refused(text):
    assert CliRunner().invoke(main, ["build", "--spec", text]).exit_code == 2

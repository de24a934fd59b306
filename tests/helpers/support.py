"""What several test files need."""

import atexit
import contextlib
import json
import os
import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import convsmith
from convsmith.artifacts import builder
from convsmith.artifacts.assemble import assemble
from convsmith.cli import main
from convsmith.core import targets
from convsmith.core.backends import CUDA
from convsmith.core.child import LightChild
from convsmith.records.format import Schedule
from convsmith.verify.accuracy import judge
from convsmith.verify.cases import cases_for
from convsmith.verify.compare import compare
from convsmith.verify.reference import expected

ROOT = Path(__file__).parents[2]
CLI = [sys.executable, "-m", "convsmith"]
# One process checks all kernels. It starts again after one has crashed it.
CHECKER = LightChild()
atexit.register(CHECKER.close)


def run(*words, status=0, env=None, **options):
    done = subprocess.run(
        list(map(str, words)),
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=600,
        **options,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def command(*arguments, status=0, env=None, cwd=".", **options):
    """A command's `stdout` and `stderr`. It runs in this process, unless it needs one of its own:
    for `options` of subprocess.run, or for variables that a running compiler would not see."""
    env, arguments = env or {}, list(map(str, arguments))
    if options or env.keys() - {"CONVSMITH_CACHE", "CONVSMITH_ARTIFACTS", "CONVSMITH_JIT"}:
        done = run(*CLI, *arguments, status=status, env=env, cwd=cwd, **options)
        assert "Traceback" not in done.stderr
        return done
    with contextlib.chdir(cwd):
        variables = {name: str(value) for name, value in env.items()}
        done = CliRunner().invoke(main, arguments, env=variables, catch_exceptions=False)
    assert done.exit_code == status, done.output[-6000:]
    return done


def cli(*arguments, status=0, **options):
    """The JSON document, or the error message where the command is meant to be refused."""
    done = command(*arguments, "--json", status=status, **options)
    return json.loads(done.stdout) if status < 2 else done.stderr


def python(program, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(program), *arguments, **options).stdout


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def assert_correct(spec, target="cpu", knobs=None, **options):
    """All generated cases, between guard pages. A GPU target is emulated."""
    found = targets.resolve(target)
    artifact = builder.kernel(spec, found, [Schedule(0, knobs or {})])
    emulate = found.backend == CUDA
    results = compare(artifact, artifact.kernels, emulate, checker=CHECKER, **options)
    assert [f"{r.case}: {r.detail}" for r in results if not r.ok] == []
    cases = cases_for(spec, artifact.kernels[0].schedules, options.get("channels"))
    assert len(cases) >= (8 if spec.geometry else 30)
    assert [result.case for result in results][: len(cases)] == list(map(str, cases))
    return artifact


def build_defaults(folder, target, *specs):
    """An artifact with the default schedules, whose libraries many tests share."""
    found = targets.resolve(target)
    assemble([builder.kernel(spec, found, [Schedule(0, {})]) for spec in specs], folder)


def sample_space(spec, target, count):
    """Points that between them have as many different choices of each knob as they can."""
    from convsmith.schedules import catalog

    rng, space = random.Random(spec.name), catalog.space(spec, targets.resolve(target))
    orders = {
        name: [*rng.sample(options[1:], len(options) - 1), options[0]]
        for name, options in space.items()
    }
    return [{name: order[i % len(order)] for name, order in orders.items()} for i in range(count)]


def as_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    return (
        value.view(torch.int16).numpy().view("bfloat16")
        if value.dtype == torch.bfloat16
        else value.numpy()
    )


def assert_meets_rule(spec, results, **arguments):
    """`results` by the names of the signature, against the float64 reference on `arguments`."""
    results = {name: as_numpy(value) for name, value in results.items()}
    blanks = {name: np.zeros_like(value) for name, value in results.items()}
    wanted = expected(spec, blanks | {name: as_numpy(value) for name, value in arguments.items()})
    for name, got in results.items():
        worst = judge(name, got, wanted[name])
        assert worst.error_to_bound <= 1, str(worst)


def plain_conv(x, weight, bias=None, silu=False, past=None, dilation=1):
    """PyTorch's own convolution, in float64."""
    history = (weight.shape[1] - 1) * dilation
    u = (
        F.pad(x.double(), (history, 0))
        if past is None
        else torch.cat([past.double(), x.double()], -1)
    )
    bias = None if bias is None else bias.double()
    z = F.conv1d(u, weight.double()[:, None], bias, dilation=dilation, groups=len(weight))
    return F.silu(z) if silu else z


def close(got, want):
    torch.testing.assert_close(got, want.to(got.dtype))


def channel_last(x):
    return x.mT.contiguous().mT


def qwen_step():
    """x, weight and state, then the correctly rounded output and the new state."""
    channels = 6144

    def pattern(period, scale, *shape):
        return ((np.arange(np.prod(shape)) % period - period // 2) / scale).reshape(shape)

    x, weight = pattern(17, 32, 1, channels, 1), pattern(13, 64, channels, 4)
    state = pattern(11, 32, 1, channels, 4)
    after = np.concatenate([state[..., 1:], x], -1)
    z = (after * weight).sum(-1, keepdims=True)
    return [array.astype(np.float16) for array in (x, weight, state, z / (1 + np.exp(-z)), after)]


def refused(function, arguments, kind, message):
    dense = [t for t in arguments.values() if torch.is_tensor(t) and not (t.is_meta or t.is_sparse)]
    before = [tensor.clone() for tensor in dense]
    with pytest.raises(kind, match=message) as caught:
        function(**arguments)
    assert isinstance(caught.value, convsmith.Error)
    assert all(map(torch.equal, dense, before))


def ignore_other_load(kit):
    """Tests run side by side, and a search on a busy machine writes no record."""
    with (kit / "convsmith" / "tuning" / "contest.py").open("a") as file:
        file.write("\n_MAX_OTHER_LOAD = float('inf')\n")

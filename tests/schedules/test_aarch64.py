"""The aarch64 build, run under qemu-user."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_meets_rule, cli, run
from tvm_ffi import libinfo

from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.signatures import signature, workspace_position
from convsmith.core.spec import Spec
from convsmith.verify.cases import edge_cases
from convsmith.verify.inputs import make_arguments

pytestmark = pytest.mark.skipif(
    platform.machine() == "aarch64"
    or not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    path = tmp_path_factory.mktemp("aarch64") / "caller"
    includes = [
        f"-I{folder}"
        for folder in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    ]
    run(
        "aarch64-linux-gnu-gcc",
        "-rdynamic",
        *includes,
        Path(__file__).with_name("caller.c"),
        "-o",
        path,
    )
    return path


@pytest.mark.parametrize(
    "spec",
    [
        Spec.of("forward", "bfloat16", 4, "first"),
        Spec.of("backward", "float32"),
        Spec.of("update", "float16"),
    ],
    ids=lambda spec: spec.name,
)
def test_results_meet_the_rule(spec, caller, tmp_path):
    artifact = builder.kernel(spec, targets.resolve("aarch64"))
    (entry,) = artifact.kernels
    assert entry.schedules[0].knobs["lanes"] in (4, 8)
    for case in edge_cases(spec, entry.schedules[0].knobs)[:13]:
        arguments, words, results = make_arguments(spec, case), [], {}
        for argument in signature(spec)[: workspace_position(spec)]:
            value = arguments.get(argument.name)
            if not isinstance(value, np.ndarray):
                words.append("none" if value is None else int(value))
                continue
            order = (
                (0, 2, 1)
                if value.ndim == 3 and spec.layout == "channel-last"
                else range(value.ndim)
            )
            path = tmp_path / argument.name
            path.write_bytes(value.transpose(order).tobytes())
            stored = np.memmap(path, value.dtype, shape=value.transpose(order).shape).transpose(
                order
            )
            code = {"i": 0, "f": 2, "V": 4}[value.dtype.kind]
            sizes = (
                f"{n}/{s // value.itemsize}"
                for n, s in zip(stored.shape, stored.strides, strict=True)
            )
            words.append(":".join(map(str, [path, code, 8 * value.itemsize, *sizes])))
            if argument.written and not arguments.get(argument.spared_by, np.empty(0)).size:
                results[argument.name] = stored
        run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", caller, artifact.path(entry), *words)
        assert_meets_rule(spec, results, **arguments)


def test_it_is_refused_here_before_it_is_loaded(tmp_path):
    cli(
        "build",
        "--op",
        "update",
        "--dtype",
        "f16",
        "--layout",
        "last",
        "--target",
        "aarch64",
        "--out",
        tmp_path,
    )
    assert "needs the aarch64 architecture" in cli("compare", tmp_path, status=3)

"""Generated CPU kernels against the reference, over specs, instruction sets and search spaces."""

import platform
import re
import warnings

import pytest
from problems import KINDS, WHOLE
from support import assert_correct, python, run, sample_space

from convsmith.artifacts import builder
from convsmith.core import targets
from convsmith.core.spec import Spec
from convsmith.records.format import Schedule
from convsmith.schedules import catalog
from convsmith.verify.compare import compare

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


@pytest.mark.parametrize(("op", "layout"), KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "width": 1},
        {"dtype": "float16", "width": 5},
        {"dtype": "float32", "width": 8},
        {"dtype": "float64", "width": 3, "state_dtype": "bfloat16", "final_dtype": "float16"},
        {"dtype": "bfloat16", "width": 15, "weight_dtype": "float32", "state_dtype": "float32"},
        {"dtype": "float16", "width": 31, "bias_dtype": "float32", "state_dtype": "bfloat16"},
        {"dtype": "float32", "width": 128},
    ],
    ids=lambda options: f"{options['dtype']}-w{options['width']}",
)
@pytest.mark.exhaustive
def test_widths_and_dtypes(op, layout, options):
    assert_correct(Spec.of(op, layout=layout, **options))


@pytest.mark.parametrize(("op", "layout"), [*WHOLE, ("update", "first")])
@pytest.mark.parametrize("dilation", [2, 70])
@pytest.mark.exhaustive
def test_dilation(op, layout, dilation):
    assert_correct(Spec.of(op, "float32", 3, layout, dilation))


@pytest.mark.parametrize(("op", "layout"), KINDS)
@pytest.mark.parametrize(("dtype", "width", "count"), [("bfloat16", 4, 3), ("float32", 19, 1)])
@pytest.mark.exhaustive
def test_a_sample_of_each_search_space(op, layout, dtype, width, count):
    spec = Spec.of(op, dtype, width, layout)
    for knobs in sample_space(spec, "cpu", count):
        assert assert_correct(spec, knobs=knobs).kernels[0].schedules[0].knobs == knobs


@x86
@pytest.mark.parametrize(
    ("op", "layout"), [("forward", "first"), ("backward", "last"), ("update", "last")]
)
@pytest.mark.parametrize(("target", "dtype"), [("x86-64-v2", "float16"), ("x86-64-v3", "bfloat16")])
@pytest.mark.exhaustive
def test_older_instruction_sets(op, layout, target, dtype):
    assert_correct(Spec.of(op, dtype, 4, layout), target)


@pytest.mark.parametrize(("op", "layout"), KINDS)
def test_the_scalar_kernel(op, layout):
    artifact = builder.kernel(Spec.of(op, layout=layout), targets.host_cpu(), ())
    assert all(result.ok for result in compare(artifact, artifact.kernels))


def test_each_size_class_has_its_own_schedule():
    schedules = [Schedule(0, {}), Schedule(1 << 16, {"stream": 1})]
    artifact = builder.kernel(Spec.of("forward"), targets.host_cpu(), schedules)
    assert all(result.ok for result in compare(artifact, artifact.kernels))
    listing = builder.listing(Spec.of("forward"), targets.host_cpu(), schedules, "tir")
    cached, streaming = listing.split("def cs_forward")[1:]
    assert ["cs_stream" in text for text in (cached, streaming)].count(True) == 1


@x86
@pytest.mark.parametrize(
    ("target", "register", "absent"),
    [("x86-64-v4", "zmm", None), ("x86-64-v3", "ymm", "zmm"), ("x86-64-v2", "xmm", "ymm")],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_vectors_fill_the_registers_and_call_no_library(target, register, absent, dtype):
    assembly = builder.listing(
        Spec.of("forward", dtype), targets.resolve(target), [Schedule(0, {})], "asm"
    )
    assert re.search(rf"divps.*%{register}", assembly)
    assert not absent or f"%{absent}" not in assembly
    assert not re.search(r"call.*(exp|hfsf|sfhf|sfbf)", assembly)


def test_a_library_links_to_neither_pytorch_nor_tvm(artifact):
    for library in artifact.glob("*-*.so"):
        needed = re.findall(r"Shared library: \[(.*?)\.so", run("readelf", "-d", library).stdout)
        assert "libgomp" in needed
        assert set(needed) <= {"libgomp", "libc", "libm", "libpthread", "libgcc_s"}


def test_backward_keeps_64_threads_busy_with_the_same_bits():
    """A thread that writes its share of a fresh dx takes that share's page faults."""
    program = """
        import hashlib, mmap, pathlib, sys
        sys.modules["torch"] = None
        import convsmith, numpy as np

        def faults():
            tasks = pathlib.Path("/proc/self/task").iterdir()
            return {t: int((t / "stat").read_text().rpartition(")")[2].split()[7]) for t in tasks}

        random, kernels = np.random.default_rng(0), convsmith.load()
        x, weight = random.standard_normal((1, 65536, 256), "f").mT, np.ones((256, 4), "f")
        kernels.backward(x, weight, None, x)
        memory = mmap.mmap(-1, x.nbytes, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        before = faults()
        dx, dweight, *_ = kernels.backward(x, weight, None, x, out=np.frombuffer(memory, "f").reshape(1, -1, 256).mT)
        print(sum(count - before.get(task, 0) >= 64 for task, count in faults().items()))
        print(hashlib.sha256(dx.tobytes() + dweight.tobytes()).hexdigest())
    """
    one, many = (python(program, env={"OMP_NUM_THREADS": n}).split() for n in ("1", "64"))
    assert (one[0], many[0]) == ("1", "64")
    assert one[1] == many[1]


def test_a_formula_too_large_to_unroll_says_so_and_is_right():
    heavy = " + ".join(f"sin({n} * y) * tanh(y + {n})" for n in range(1, 13))
    spec = Spec.of("forward", width=2, fuse=f"y = conv(x); {heavy}")
    assert "too large" in catalog.why_generic(spec, targets.host_cpu())
    with warnings.catch_warnings(action="ignore"):
        assert_correct(spec)

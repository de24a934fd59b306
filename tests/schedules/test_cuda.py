"""CUDA kernels, with no GPU: their PTX under emulation, and what ptxas says."""

import ctypes.util
import json
import platform
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from problems import KINDS
from support import ROOT, assert_correct, build_defaults, cli, python, qwen_step, sample_space

import convsmith
from convsmith.artifacts import builder
from convsmith.artifacts.manifest import digest
from convsmith.core import targets
from convsmith.core.child import LightChild
from convsmith.core.spec import Spec
from convsmith.records.format import Schedule
from convsmith.verify.cases import Case
from convsmith.verify.check import Subject, check, outputs
from convsmith.verify.inputs import make_arguments

no_driver = pytest.mark.skipif(
    bool(ctypes.util.find_library("cuda")), reason="a driver is installed"
)


def assert_well_compiled(artifact, is_default=True):
    (entry,) = artifact.kernels
    ptx, log = (artifact.path(entry, role).read_text() for role in ("ptx", "log"))
    # At 255 registers there are no more to give. The search counts that against a schedule.
    usage = re.findall(r"(\d+) bytes spill stores.*?Used (\d+) reg", log, re.DOTALL)
    assert {spilled for spilled, used in usage if is_default or used != "255"} == {"0"}
    assert not re.search(r"\b(atom|red)\.", ptx)
    wide = next(text for text in ptx.split(".entry ") if re.match(r"cs_\w+_wide", text))
    assert ".local" not in wide
    return wide


@pytest.mark.parametrize(("op", "layout"), KINDS)
def test_default_schedules_move_a_threads_elements_in_one_access(op, layout):
    artifact = assert_correct(Spec.of(op, "bfloat16", 4, layout), "h100")
    wide = assert_well_compiled(artifact)
    lanes = artifact.kernels[0].schedules[0].knobs.get("lanes", 8)
    if op in ("update", "serving"):
        # The knob is the plain decode step's.
        ptx = artifact.path(artifact.kernels[0], "ptx").read_text()
        wide = "".join(text for text in ptx.split(".entry ") if text.startswith("cs_decode"))
    shape = {2: "b32", 4: r"v2\.b32", 8: r"v4\.b32"}[lanes]
    assert re.search(rf"ld\.global(\.nc)?\.{shape}", wide)
    assert re.search(rf"st\.global\.{shape}", wide)
    library = artifact.path(artifact.kernels[0]).read_bytes()
    assert library.count(b"\x7fELF") == 2
    assert b".target sm_90" in library


@pytest.mark.parametrize(("number", "op", "layout"), [(i, *kind) for i, kind in enumerate(KINDS)])
@pytest.mark.exhaustive
def test_a_sample_of_each_search_space(number, op, layout):
    point = (number + number // 2) % 2
    dtype, width, target = [("float32", 3, "sm_120"), ("float16", 4, "t4")][point]
    spec = Spec.of(op, dtype, width, layout)
    artifact = assert_correct(spec, target, sample_space(spec, target, 2)[point])
    assert_well_compiled(artifact, is_default=False)


@pytest.mark.parametrize(
    "spec",
    [
        Spec.of("forward", "bfloat16", 1),
        Spec.of("forward", "float16", 31, "first"),
        Spec.of("backward", "bfloat16", 8, weight_dtype="float32", state_dtype="float16"),
        Spec.of("backward", "float32", 3, "first", dilation=2),
        Spec.of("backward", "float32", 15),
        Spec.of("update", "bfloat16", 5, state_dtype="float32"),
        Spec.of("serving", "float32", 15),
    ],
    ids=lambda spec: spec.name,
)
@pytest.mark.exhaustive
def test_other_widths_and_mixed_dtypes(spec):
    assert_correct(spec, "a100")


def default_subject(op, layout, dtype="bfloat16"):
    spec, target = Spec.of(op, dtype, 4, layout), targets.resolve("h100")
    artifact = builder.kernel(spec, target, [Schedule(0, {})])
    return Subject(spec, artifact.path(artifact.kernels[0]), target.backend, emulated=True)


@pytest.mark.parametrize(
    ("op", "layout", "cases"),
    [
        ("forward", "first", [Case(1, 65536, 4), Case(65536, 2, 4)]),
        (
            "forward",
            "last",
            [Case(1, 2, 65536 * 32 + 1), Case(1, 64, 4099, frozenset(["seq_idx"]))],
        ),
        ("update", "last", [Case(65536 + 1, 2, 1)]),
    ],
)
def test_grids_stay_legal(op, layout, cases):
    tested = default_subject(op, layout)
    with LightChild() as child:
        assert all(child.call(check, tested, case).error_to_bound <= 1 for case in cases)


def test_the_qwen_step_is_correctly_rounded():
    x, weight, state, want, after = qwen_step()
    arguments = {
        "x": x,
        "weight": weight,
        "conv_state": state,
        "silu": True,
        "out": x * 0,
        "final_state_out": state * 0,
    }
    tested = default_subject("update", "last", "float16")
    with LightChild() as child:
        results, stray = child.call(
            outputs, tested, Case(1, 6144, 1), arguments, ["out", "final_state_out"]
        )
    assert (results["out"].tobytes(), results["final_state_out"].tobytes()) == (
        want.tobytes(),
        after.tobytes(),
    )
    assert stray.error_to_bound == 0


@pytest.mark.parametrize(
    ("op", "options", "names"),
    [
        ("update", "slots ring", ["conv_state_indices", "cache_seqlens"]),
        ("forward", "cu_seqlens initial final", ["cu_seqlens"]),
        ("backward", "cu_seqlens initial final", ["cu_seqlens"]),
        ("serving", "ragged prefix drafts right", None),
    ],
)
def test_bad_indices_touch_nothing_outside_the_tensors(op, options, names):
    tested, rng = default_subject(op, "last"), np.random.default_rng(0)
    with LightChild() as child:
        # Each trap costs a new process.
        for seed in range(12 if names == ["cu_seqlens"] else 40):
            case = Case(3, 16, 40, frozenset(options.split()), seed=seed)
            arguments = make_arguments(tested.spec, case)
            indices = names or [
                n
                for n, value in arguments.items()
                if getattr(value, "dtype", np.dtype("f")).kind == "i"
            ]
            spoilt = arguments[rng.choice(indices)]
            spoilt.flat[rng.integers(spoilt.size)] = rng.choice(
                [-(2**31), -7, 0, 45, 1000, 2**31 - 1]
            )
            written = [
                n
                for n in arguments
                if n.startswith(("out", "conv_state", "final", "dx", "dweight", "dinit"))
                and n not in indices
            ]
            offsets = arguments.get("cu_seqlens", np.zeros(1))
            if offsets[0] or (np.diff(offsets.astype(int)) < 0).any() or offsets[-1] > case.length:
                with pytest.raises(convsmith.Error, match="The kernel trapped"):
                    child.call(outputs, tested, case, arguments, written)
            else:
                assert child.call(outputs, tested, case, arguments, written)[1].error_to_bound == 0


@pytest.mark.parametrize(
    ("op", "options", "name", "value"),
    [("update", "slots", "conv_state_indices", 99), ("serving", "ragged", "query_start_loc", 99)],
)
def test_a_bad_request_gives_nan(op, options, name, value):
    tested, case = default_subject(op, "last"), Case(3, 16, 6, frozenset(options.split()), seed=1)
    arguments = make_arguments(tested.spec, case) | {"keep_skipped": False}
    arguments["out"][...] = 0
    if op == "serving":
        arguments[name][:] = np.arange(len(arguments[name]))
    arguments[name][-1] = value
    with LightChild() as child:
        results = child.call(outputs, tested, case, arguments, ["out"])[0]
    assert np.isnan(results["out"][-1, :, -1].astype("f")).all()
    assert not np.isnan(results["out"][0, :, 0].astype("f")).any()


def test_the_runtime_uses_the_callers_stream_and_device(tmp_path):
    cli(
        "build",
        "--op",
        "forward",
        "--layout",
        "last",
        "--target",
        "h100",
        "--out",
        tmp_path / "built",
    )
    program = """
        import ctypes, mmap, pathlib, sys
        import ml_dtypes, numpy as np, tvm_ffi, convsmith
        from convsmith.runtime.dlpack import describe
        from convsmith.emulator.driver import activate

        folder = pathlib.Path(sys.argv[1])
        driver = activate()
        kernels = convsmith.load(folder / "built")
        # Tokens 2**30 elements apart.
        x = np.ndarray((1, 8, 3), "bfloat16", mmap.mmap(-1, 2**32 + 16, mmap.MAP_PRIVATE), 0, (0, 2, 2**31))
        x[:], weight, out = [1, 2, 4], np.ones((8, 4), "bfloat16"), np.zeros((1, 3, 8), "bfloat16").mT

        def forward(*devices):
            tensors = [describe(array, gpu=gpu) for array, gpu in zip((x, weight, out), devices)]
            try:
                kernels.forward(*tensors[:2], out=tensors[2])
            except convsmith.Error as error:
                print(error.exit_status, error)

        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 1), 0x1234):
            forward(1, 1, 1)
        words = (ctypes.c_int.in_dll(driver, f"emulator_{n}").value for n in ("stream", "device", "launches"))
        print(out[0, 7].tolist(), *words)
        forward(1, 0, 1)
        forward(None, None, None)
        activate(sm=80)
        forward(0, 0, 0)
    """
    lines = python(program, tmp_path).splitlines()
    assert lines[:2] == [f"[1.0, 3.0, 7.0] {0x1234} 1 1", "2 weight is on cuda:0; expected cuda:1."]
    assert lines[2].startswith("2 x is on cpu; expected cuda")
    assert lines[3].startswith("3 GPU 0 is sm_80; kernels built for sm_90")


@pytest.fixture(scope="module")
def gpu_artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    report = cli(
        "build",
        "--model",
        "mamba2-2.7b",
        "--op",
        "forward",
        "--layout",
        "last",
        "--dtype",
        "bf16",
        "--target",
        "H100",
        "--out",
        folder,
    )
    assert (report["target"], report["kernels"][0]["tuned"]) == ("sm_90", False)
    assert report["kernels"][0]["estimated"]
    assert (
        "not been run or tuned on a GPU"
        in json.loads((folder / "manifest.json").read_text())["note"]
    )
    return folder


def test_compare_says_that_it_emulated(gpu_artifact):
    report = cli("compare", gpu_artifact, "--emulate", "--model", "mamba2-2.7b")
    assert (report["ok"], report["emulated"]) == (True, True)
    assert all(
        any(word in case["name"] for case in report["cases"])
        for word in ("x5376x", "graph", "lengths")
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU")
def test_released_libraries_still_run_under_emulation(tmp_path):
    """0.1.0 built these: a step, and two weight gradients that use wmma. Never build them again."""
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "v1" / "0.1.0-sm_80.tar.xz", tmp_path)
    report = cli("compare", tmp_path / "artifact", "--emulate")
    assert (report["ok"], len({case["kernel"] for case in report["cases"]})) == (True, 3)
    kernels = cli("inspect", tmp_path / "artifact", "--show", "cost")["kernels"]
    assert [bool(kernel["cost"]["instructions_per_hmma"]) for kernel in kernels] == [
        True,
        True,
        False,
    ]


def test_a_kernel_starts_early_only_when_asked_and_able(tmp_path):
    program = """
        import ctypes, sys
        import ml_dtypes, numpy as np, convsmith
        from convsmith.runtime.dlpack import describe
        from convsmith.emulator.driver import activate

        early = ctypes.c_int.in_dll(activate(), "emulator_early_launches")
        for folder, width in zip(sys.argv[1:], (2, 4)):
            for asked in (False, True):
                shapes = (1, 8, 1), (1, 8, width - 1), (8, width), (1, 8, 1)
                arrays = [np.ones(shape, "bfloat16") for shape in shapes]
                x, pool, weight, out = (describe(array, gpu=0) for array in arrays)
                convsmith.load(folder).serving(x, pool, weight, out=out, enable_pdl=asked)
                print(early.value, float(arrays[-1].sum()))
    """
    build_defaults(tmp_path / "a100", "a100", Spec.of("serving", "bfloat16", 2))
    build_defaults(tmp_path / "h100", "h100", Spec.of("serving", "bfloat16", 4))
    printed = python(program, tmp_path / "a100", tmp_path / "h100").splitlines()
    assert printed == ["0 16.0", "0 16.0", "0 32.0", "1 32.0"]
    planted = plant(tmp_path / "h100", tmp_path / "planted", r"griddepcontrol\.wait;", "")
    assert "before griddepcontrol.wait" in str(cli("compare", planted, "--emulate", status=1))


@pytest.mark.parametrize("op", ["forward", "backward"])
def test_pairs_of_float32_give_the_same_bits(op):
    spec, case = Spec.of(op, "bfloat16", 4, "last"), Case(2, 72, 45, frozenset(["silu", "bias"]))
    artifact = assert_correct(spec, "b200", {})
    usual = default_subject(op, "last")
    paired = replace(usual, library=artifact.path(artifact.kernels[0]))
    arguments, name = make_arguments(spec, case), "out" if op == "forward" else "dx"
    with LightChild() as child:
        results = [child.call(outputs, s, case, arguments, [name])[0] for s in (usual, paired)]
    assert results[0][name].tobytes() == results[1][name].tobytes()


@pytest.mark.parametrize(("op", "layout"), [k for k in KINDS if k[0] in ("forward", "backward")])
@pytest.mark.exhaustive
def test_threads_that_take_several_tiles(op, layout, tmp_path):
    """Only large calls do that, and the emulator is slow. So here any call counts as large."""
    program = f"""
        import sys
        from pathlib import Path
        from convsmith.codegen.library import build_library
        from convsmith.core import targets
        from convsmith.core.spec import Spec
        from convsmith.schedules.cuda import grid
        from convsmith.verify.cases import Case, _WHOLE
        from convsmith.verify.check import Subject, check

        grid._ENOUGH_THREADS = 512
        spec, target = Spec.of("{op}", "bfloat16", 4, "{layout}"), targets.resolve("h100")
        build_library(spec, target, [(0, {{}})], Path(sys.argv[1]))
        subject = Subject(spec, Path(sys.argv[1], "kernel.so"), target.backend, emulated=True)
        lengths = (301, 448) if "{layout}" == "last" else (1501, 2112)
        sets = [*_WHOLE, frozenset(["silu", "seq_idx", "regular"])]
        for seed, options in enumerate(sets * 2):
            case = Case(2, 16, lengths[seed // len(sets)], options, seed=seed)
            assert check(subject, case).error_to_bound <= 1, case
    """
    python(program, tmp_path)


def plant(artifact, folder, pattern, replacement):
    """A copy of the artifact in which the PTX inside the library, and nothing else, is changed."""
    shutil.copytree(artifact, folder)
    library, manifest = next(folder.glob("*-*.so")), folder / "manifest.json"
    before, ptx = library.read_bytes(), next(folder.glob("*.ptx")).read_text()
    changed, count = re.subn(pattern, replacement, ptx)
    assert count
    changed = re.sub(r"[ \t]+", " ", re.sub("//.*", "", changed)).ljust(len(ptx))
    library.write_bytes(before.replace(ptx.encode(), changed.encode()))
    manifest.write_text(manifest.read_text().replace(digest(before), digest(library.read_bytes())))
    return folder


@pytest.mark.parametrize(
    ("pattern", "replacement", "symptom"),
    [
        (r"(fma\.rn\.f32\s+%\w+,) %\w+", r"\1 0f3F800000", r"out\[.*expected"),
        (r"(ld\.global\S*v4.*\[%\w+).*?\]", r"\1+4096]", r"crashed.*outside every tensor"),
        (r"(st\.global\S*v4.*\[%\w+).*?\]", r"\1+2]", r"crashed.*misaligned, at line \d+"),
    ],
    ids=["wrong number", "out of bounds", "misaligned"],
)
def test_a_planted_fault_is_caught(gpu_artifact, tmp_path, pattern, replacement, symptom):
    folder = plant(gpu_artifact, tmp_path / "planted", pattern, replacement)
    report = cli("compare", folder, "--emulate", status=1)
    assert any(
        re.search(symptom, case["detail"], re.DOTALL) for case in report["cases"] if not case["ok"]
    )


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"\.maxntid \d+", ".maxntid 1", "Launching a kernel"),
        (r"\bfma\.rn", "fnord.rn", "does not know: this instruction (fnord.rn.f32, line"),
    ],
    ids=["too many threads", "unknown instruction"],
)
def test_what_cannot_run_is_refused(gpu_artifact, tmp_path, pattern, replacement, message):
    folder = plant(gpu_artifact, tmp_path / "planted", pattern, replacement)
    assert message in cli("compare", folder, "--emulate", status=3)


@no_driver
def test_without_a_driver(gpu_artifact):
    for arguments in (
        ["compare", gpu_artifact],
        ["bench", gpu_artifact],
        ["build", "--target", "cuda"],
        ["tune", "--target", "h100"],
    ):
        assert "No NVIDIA driver" in cli(*arguments, status=3)
    with pytest.raises(convsmith.Error, match="No NVIDIA driver"):
        convsmith.load(gpu_artifact)


def test_candidates_are_measured_through_the_driver():
    """The stand-in driver's times mean nothing; this runs the code that a real GPU would."""
    spec = Spec.of("update", "float16")
    tested = default_subject("update", "last", "float16")
    program = f"""
        from pathlib import Path
        from convsmith.core import targets
        from convsmith.core.spec import Spec
        from convsmith.tuning import measure
        from convsmith.emulator.driver import activate

        activate()
        measure._ROTATION_BYTES = 1 << 17
        spec, target = Spec.from_json({spec.to_json()}), targets.resolve("h100")
        candidate = measure.Candidate(Path("{tested.library}"), {{}})
        print(measure.describe(target), measure.rejection(spec, target, candidate, candidate))
        print(measure.times(spec, target, None, [candidate], 1)[0][0].us > 0)
    """
    assert python(program).splitlines() == ["{'device': 'emulated GPU'} None", "True"]


@pytest.mark.exhaustive
def test_every_target_compiles():
    from convsmith.core.toolchain import compile_cuda

    # A source differs only between the GPUs before sm_80 and the rest.
    spec = Spec.of("update", "bfloat16", 2)
    sources = [
        builder.listing(spec, targets.resolve(name), [Schedule(0, {})], "source")
        for name in ("t4", "a100")
    ]
    for sm in targets.SMS:
        code = compile_cuda(sources[sm >= 80], sm)
        assert all(
            text in code.ptx for text in (b".target sm_%d" % sm, b"fma.rn.f32", b"st.global")
        )
        assert b"Used " in code.log
    assert {targets.resolve(name).sm for name in targets.GPUS} <= set(targets.SMS)
    with pytest.raises(convsmith.Error, match="float64 runs on a CPU only"):
        builder.kernel(Spec.of("forward", "float64"), targets.resolve("h100"))

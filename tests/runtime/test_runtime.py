import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_meets_rule, cli, python

import convsmith
from convsmith.core.spec import Spec
from convsmith.runtime.kernels import kernels as any_kernels

random = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return random.standard_normal(shape).astype(dtype)


def test_loading_needs_neither_tvm_nor_torch(artifact):
    program = """
        import sys

        class Refuse:
            def find_spec(self, name, *_):
                if name.partition(".")[0] in ("tvm", "torch", "click", "rich", "filelock", "platformdirs"):
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Refuse())
        import convsmith, numpy as np

        kernels, x, weight = convsmith.load(sys.argv[1]), np.ones((1, 2, 5), "f"), np.ones((2, 4), "f")
        print(kernels.forward(x, weight)[0, 0], kernels.backward(x, weight, None, x).dweight[0])
        print(kernels.update(x, np.ones((1, 2, 3), "f"), weight)[0, 0])
    """
    assert python(program, artifact) == "[1. 2. 3. 4. 4.] [2. 3. 4. 5.]\n[4. 4. 4. 4. 4.]\n"


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_results_have_the_library_and_layout_of_x(artifact, convert):
    kernels, weight, bias = convsmith.load(artifact), convert(normal(8, 4)), convert(normal(8))
    for x in map(convert, (normal(2, 8, 5), normal(2, 5, 8).mT)):
        y, final = kernels.forward(x, weight, bias, activation="silu", return_final_states=True)
        gradients = kernels.backward(x, weight, bias, y, initial_states=final)
        assert {type(result) for result in (y, final, *gradients)} == {type(x)}
        assert np.asarray(y).strides == np.asarray(gradients.dx).strides == np.asarray(x).strides
        assert_meets_rule(Spec.of("forward"), {"out": y}, x=x, weight=weight, bias=bias, silu=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_read_only_reversed_and_broadcast_arrays(dtype):
    x, weight = (
        normal(2, 8, 50, dtype=dtype)[::-1, :, ::-2],
        np.broadcast_to(normal(4, dtype=dtype), (8, 4)),
    )
    x.flags.writeable = False
    y = any_kernels.forward(x, weight)
    assert y.dtype == dtype
    assert_meets_rule(Spec.of("forward", dtype), {"out": y}, x=x, weight=weight)


def test_any_dlpack_producer(artifact):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    Foreign.__dlpack__ = lambda self, **options: vars(self)["__dlpack__"](**options)
    kernels, x, weight = convsmith.load(artifact), normal(2, 8, 5), normal(8, 4)
    assert np.array_equal(kernels.forward(Foreign(x), Foreign(weight)), kernels.forward(x, weight))


def test_a_call_allocates_little_beyond_its_results(artifact):
    kernels, x, weight = (
        convsmith.load(artifact),
        normal(1, 2048, 600)[..., :256].mT,
        normal(256, 4),
    )
    kernels.backward(x, weight, None, x)
    tracemalloc.start()
    kernels.backward(x, weight, None, x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert x.nbytes < peak < 1.05 * x.nbytes


def test_a_missing_kernel_names_the_line_that_builds_it(artifact, tmp_path):
    with pytest.raises(
        convsmith.Error, match="build --op forward --dtype float16 --width 3 --layout channel-first"
    ):
        convsmith.load(artifact).forward(
            normal(1, 8, 5, dtype="float16"), normal(8, 3, dtype="float16")
        )
    program = """
        import convsmith, json, shlex, torch
        try:
            print(convsmith.causal_conv1d_fn(torch.ones(1, 2, 3).half(), torch.ones(2, 2)).tolist())
        except convsmith.Error as error:
            print(json.dumps(shlex.split(str(error).partition("with: ")[2])))
    """
    environment = {"CONVSMITH_JIT": "0", "CONVSMITH_CACHE": str(tmp_path)}
    line = json.loads(python(program, env=environment))
    assert not list(tmp_path.iterdir())
    cli(*line[1:], env=environment)
    assert json.loads(python(program, env=environment)) == [[[1, 2, 2], [1, 2, 2]]]


def test_loaded_kernels_pickle(artifact):
    kernels = pickle.loads(pickle.dumps(convsmith.load(artifact)))
    assert kernels.forward(np.ones((1, 2, 2), "f"), np.ones((2, 4), "f"))[0, 0].tolist() == [1, 2]


def test_without_pytorch_its_functions_are_absent():
    program = """
        import sys; sys.modules["torch"] = None
        import convsmith
        print(hasattr(convsmith, "patch"))
        try:
            convsmith.fuse
        except convsmith.Error as error:
            print("torch" in str(error).lower())
    """
    assert python(program) == "False\nTrue\n"


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_new_thread_keeps_pytorchs_thread_count(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    program = """
        import os, threading, torch, convsmith
        torch.set_num_threads(1)
        x, weight = torch.ones(1, 256, 4096), torch.ones(256, 1)

        def count():
            before = len(os.listdir("/proc/self/task"))
            convsmith.causal_conv1d_fn(x, weight)
            print(len(os.listdir("/proc/self/task")) - before, "libomp" in open("/proc/self/maps").read())

        convsmith.causal_conv1d_fn(x, weight)
        threading.Thread(target=count).start()
    """
    variables = {"CC": compiler, "CONVSMITH_CACHE": str(tmp_path), "OMP_NUM_THREADS": "4"}
    assert python(program, env=variables) == "0 False\n"

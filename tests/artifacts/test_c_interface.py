"""Programs that have an artifact's header and libraries, and nothing else."""

import numpy as np
import pytest
from support import ROOT, cli, qwen_step, run

from convsmith.core import c_interface
from convsmith.core.backends import CPU
from convsmith.core.spec import Geometry, Spec
from convsmith.emulator import driver

STRICT = ["-Wall", "-Wextra", "-Werror"]
# It prints the gradient of a weight of width 4, and what comes of the calls that must fail.
GRADIENT = """
#include <stdio.h>
#include "convsmith.h"

#if GPU
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(void **, size_t), cuStreamCreate(void **, unsigned), cuCtxSynchronize(void);
int cuStreamBeginCapture_v2(void *, int), cuStreamEndCapture(void *, void **);
int cuGraphInstantiateWithFlags(void **, void *, long), cuGraphLaunch(void *, void *);
#define BACKWARD convsmith_cuda_backward_float32_w4_channel_first
typedef convsmith_cuda_backward_float32_w4_channel_first_args Arguments;
#else
#include <stdlib.h>
#define cuMemAlloc_v2(at, size) (*(at) = malloc(size))
#define BACKWARD convsmith_cpu_backward_float32_w4_channel_first
typedef convsmith_cpu_backward_float32_w4_channel_first_args Arguments;
#endif

/* The emulated GPU's memory is the host's. */
static DLTensor ones(int rank, int64_t *shape) {
  DLTensor tensor = {0, {GPU ? kDLCUDA : kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, 0, 0};
  cuMemAlloc_v2(&tensor.data, 64);
  for (int i = 0; i < 16; i++) ((float *)tensor.data)[i] = 1;
  return tensor;
}

int main(void) {
  ConvsmithContext context = {0};
#if GPU
  void *device, *graph, *runnable;
  cuInit(0), cuDevicePrimaryCtxRetain(&device, 0), cuCtxSetCurrent(device);
  cuStreamCreate(&context.stream, 0);
#endif
  int64_t tokens[] = {1, 2, 6}, taps[] = {2, 4}, one[] = {1};
  DLTensor x = ones(3, tokens), dx = ones(3, tokens), w = ones(2, taps), dw = ones(2, taps);
  DLTensor lengths = ones(1, one);
  lengths.dtype.code = kDLInt, *(int32_t *)lengths.data = 5;
  Arguments arguments = {.x = &x, .weight = &w, .dout = &x, .dx = &dx, .lengths = &lengths};
  printf("%d %s\\n", BACKWARD(&arguments, &context), context.error);
  arguments.dweight = &dw;
#if GPU
  printf("%d\\n", BACKWARD(&arguments, &context));
  cuMemAlloc_v2(&context.workspace, context.workspace_bytes = context.workspace_needed);
  cuStreamBeginCapture_v2(context.stream, 0);
#endif
  printf("%d [%s]\\n", BACKWARD(&arguments, &context), context.error);
  float *result = dw.data;
#if GPU
  /* Had it gone to another stream, it would have run by now. */
  printf("%g\\n", result[0]);
  cuStreamEndCapture(context.stream, &graph), cuGraphInstantiateWithFlags(&runnable, graph, 0);
  cuGraphLaunch(runnable, context.stream), cuCtxSynchronize();
#endif
  printf("%g %g %g %g\\n", result[0], result[1], result[2], result[3]);
}
"""


def test_the_c_example(tmp_path):
    cli("build", "--op", "update", "--dtype", "fp16", "--layout", "last", "--out", tmp_path)
    source, (library,) = ROOT / "examples/decode_step.c", tmp_path.glob("update*.so")
    run(
        "gcc",
        *STRICT,
        f"-I{tmp_path}",
        f"-Wl,-rpath,{tmp_path}",
        source,
        library,
        "-o",
        tmp_path / "step",
    )
    assert "tvm" not in run("ldd", tmp_path / "step").stdout
    printed = np.array(run(tmp_path / "step", env={"LD_BIND_NOW": "1"}).stdout.split(), "float16")
    *_, out, state = qwen_step()
    assert np.array_equal(printed, np.concatenate([out.ravel(), state.ravel()]))


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_errors_a_workspace_and_a_stream(target, tmp_path):
    selection = ["--op", "backward", "--dtype", "float32", "--layout", "first"]
    cli("build", *selection, "--target", target, "--out", tmp_path)
    (tmp_path / "main.c").write_text(GRADIENT)
    gpu, env = target != "cpu", {}
    command = [
        "gcc",
        f"-DGPU={int(gpu)}",
        "main.c",
        f"-Wl,-rpath,{tmp_path}",
        *tmp_path.glob("*-*.so"),
    ]
    if gpu:
        env = driver.environment()
        command += [f"-L{env['LD_LIBRARY_PATH'].split(':')[0]}", "-l:libcuda.so.1"]
    run(*command, cwd=tmp_path)
    assert run(tmp_path / "a.out", env=env).stdout.splitlines() == [
        "2 dweight is None; expected a tensor.",
        *(["1", "0 []", "1"] if gpu else ["0 []"]),
        "2 3 4 5",
    ]


@pytest.mark.parametrize(
    "compiler", [["gcc", "-std=c99", "-xc"], ["g++", "-std=c++11", "-xc++"]], ids=["c", "c++"]
)
def test_the_header_names_like_kernels_apart_and_keeps_text_as_text(compiler, tmp_path):
    specs = [Spec.of("conv", geometry=Geometry.of(4, 4, 3, stride=stride)) for stride in (1, 2)]
    specs += [Spec.of("backward", fuse="int * conv(x / größe[d])")]
    text = c_interface.header(dict.fromkeys(specs, "*/ #error /*.so"), CPU)
    assert len({c_interface.symbol(spec, CPU) for spec in specs}) == 3
    assert "#define convsmith_cpu_conv" not in text
    run(*compiler, *STRICT, "-pedantic", "-fsyntax-only", "-", input=text + text)


def test_a_header_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / "convsmith.h").write_text("mine")
    assert "left alone" in cli("build", "--op", "update", "--out", tmp_path, status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_steps_two_layouts_share_one_library(artifact):
    contents = [path.read_bytes() for path in artifact.glob("*-*.so")]
    assert (len(contents), len(set(contents))) == (5, 5)
    assert len(cli("inspect", artifact)["kernels"]) == 6

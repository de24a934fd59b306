"""The PyTorch functions on a real device, in each way that PyTorch can run them.

`compare` judges a kernel's arithmetic. These checks are for what lies around it: streams, graph
capture, workspaces and tracing. Both a kit and the tests run them.
"""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat import vllm
from ..core.errors import MissingKernelError
from ..core.spec import LAST, Spec
from ..fusion.backend import backend
from ..ops.causal import causal_conv1d_fn
from ..ops.update import causal_conv1d_update
from ..runtime.kernels import kernels

Function = Callable[..., Any]
_BATCH, _CHANNELS, _LENGTH = 3, 264, 517
# The runtime's own calls, which take the arrays of any library.
_DIRECT: dict[str, Function] = {
    "forward": lambda *inputs: [kernels.forward(*inputs, activation="silu")],
    "backward": lambda dout, x, w, b: kernels.backward(x, w, b, dout, activation="silu")[:3],
}


@dataclass(frozen=True)
class _Problem:
    """`run` takes a function with the arguments of `ours`, then the inputs, and returns tensors.

    `plain` is that function in PyTorch's own operators.
    """

    op: str
    inputs: list[Tensor]
    ours: Function
    plain: Function
    run: Function


class _Skip(Exception):
    pass


def _convolved(u: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(u, weight[:, None], bias, groups=len(weight)))


def _problem(spec: Spec, device: str) -> _Problem:
    history = spec.history

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device).to(getattr(torch, spec.dtype))

    def tokens(batch: int, length: int) -> Tensor:
        x = random(batch, length, _CHANNELS).mT
        return x if spec.layout == LAST else x.contiguous()

    def whole(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return causal_conv1d_fn(x, weight, bias, activation="silu")

    def plain_whole(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _convolved(F.pad(x, (history, 0)), weight, bias)

    def gradients(function: Function, dout: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*leaves), leaves, dout)

    def step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return causal_conv1d_update(x, state, weight, bias, "silu")

    def plain_step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        u = torch.cat([state, x], -1)
        state.copy_(u[..., x.shape[-1] :])
        return _convolved(u, weight, bias)

    def with_state(function: Function, x: Tensor, state: Tensor, *rest: Tensor) -> list[Tensor]:
        state = state.clone()
        return [function(x, state, *rest), state]

    cuts, picks = [0, 1, 200, _LENGTH], [4, 1, 3]
    offsets, slots = (torch.tensor(t, dtype=torch.int32, device=device) for t in (cuts, picks))
    resumes = torch.ones(len(picks), dtype=torch.bool, device=device)

    def serve(x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """A prefill of three requests, then a step for each."""
        y = vllm.causal_conv1d_fn(x[0], weight, bias, pool, offsets, slots, resumes)
        following = x[0, :, : len(picks)].T.clone()
        z = vllm.causal_conv1d_update(following, pool, weight, bias, "silu", slots, enable_pdl=True)
        return torch.cat([y, z.T], -1)

    def plain_serve(x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        spans = [*itertools.pairwise(cuts), *((i, i + 1) for i in range(len(picks)))]
        pieces = [
            plain_step(x[..., start:end], pool[slot : slot + 1], weight, bias)
            for (start, end), slot in zip(spans, 2 * picks, strict=True)
        ]
        return torch.cat(pieces, -1)[0]

    x, taps = tokens(_BATCH, _LENGTH), [random(_CHANNELS, spec.width), random(_CHANNELS)]
    state, pool = random(_BATCH, _CHANNELS, history), random(5, history, _CHANNELS).mT
    parts: dict[str, tuple[list[Tensor], Function, Function, Function]] = {
        "forward": ([x, *taps], whole, plain_whole, lambda f, *inputs: [f(*inputs)]),
        "backward": ([torch.randn_like(x), x, *taps], whole, plain_whole, gradients),
        "update": ([tokens(_BATCH, 1), state, *taps], step, plain_step, with_state),
        "serving": ([tokens(1, _LENGTH), pool, *taps], serve, plain_serve, with_state),
    }
    return _Problem(spec.op, *parts[spec.op])


def _refill(problem: _Problem) -> None:
    """New values in the same memory, so that a result computed too early is wrong."""
    for tensor in problem.inputs:
        tensor.normal_()


def _refill_late(problem: _Problem, stream: Any) -> None:
    """Only work that is queued on `stream` sees the new values."""
    ballast = torch.zeros(1 << 26, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(500):
            ballast += 1
        _refill(problem)
    ballast.record_stream(stream)


def _eager(problem: _Problem) -> Any:
    return problem.run(problem.ours, *problem.inputs)


def _compiled(problem: _Problem, mode: str | None = None) -> Any:
    torch.compiler.reset()
    # On a CPU Inductor needs a C++ compiler, which a kit's machine may lack.
    compiler = "inductor" if problem.inputs[0].is_cuda else "aot_eager"
    function = torch.compile(problem.ours, fullgraph=True, backend=compiler, mode=mode)
    # A graph is captured on the second call, and replayed on the third.
    for _ in range(2 if mode else 0):
        torch.compiler.cudagraph_mark_step_begin()
        problem.run(function, *problem.inputs)
        _refill(problem)
    return problem.run(function, *problem.inputs)


def _through_the_back_end(problem: _Problem) -> Any:
    """PyTorch's own operators, in which it finds the plain kernel."""
    torch.compiler.reset()
    rest = "inductor" if problem.inputs[0].is_cuda else "eager"
    function = torch.compile(problem.plain, backend=backend, options={"rest": rest})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = problem.run(function, *problem.inputs)
    if not any("convsmith" in event.name for event in profile.events()):
        raise RuntimeError("The back end left the convolution to PyTorch.")
    return results


def _warm_stream(problem: _Problem) -> Any:
    """A side stream that has made the call once: loading a kernel would wait for all streams."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        _refill(problem)
        _eager(problem)
    torch.cuda.synchronize()
    return stream


def _on_a_side_stream(problem: _Problem) -> Any:
    stream = _warm_stream(problem)
    _refill_late(problem, stream)
    with torch.cuda.stream(stream):
        return _eager(problem)


def _replayed(problem: _Problem) -> Any:
    _warm_stream(problem)
    return _first_in_a_graph(problem)


def _first_in_a_graph(problem: _Problem) -> Any:
    """In a new process, the kernel is loaded during the capture."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = _eager(problem)
    for _ in range(2):
        _refill(problem)
        graph.replay()
    return results


def _through_cupy(problem: _Problem) -> Any:
    """The runtime must launch on CuPy's current stream, and return CuPy's arrays."""
    cupy, stream = importlib.import_module("cupy"), _warm_stream(problem)
    try:
        arrays = [cupy.from_dlpack(tensor) for tensor in problem.inputs]
    except (TypeError, BufferError, NotImplementedError) as error:
        raise _Skip(f"CuPy does not take these tensors: {error}") from None
    with cupy.cuda.ExternalStream(stream.cuda_stream):
        _DIRECT[problem.op](*arrays)
        _refill_late(problem, stream)
        results = _DIRECT[problem.op](*arrays)
    if not all(isinstance(result, cupy.ndarray) for result in results):
        raise TypeError(f"The results are {[*map(type, results)]}; expected CuPy arrays.")
    stream.synchronize()
    return [torch.from_dlpack(result) for result in results]  # type: ignore[attr-defined]


_ANYWHERE = {"eager": _eager, "compile": _compiled, "backend": _through_the_back_end}
_MODES = _ANYWHERE | {
    "reduce-overhead": lambda problem: _compiled(problem, "reduce-overhead"),
    "side-stream": _on_a_side_stream,
    "graph": _replayed,
    "first-in-graph": _first_in_a_graph,
    "cupy": _through_cupy,
}


def _obstacle(spec: Spec, mode: str, device: str) -> str | None:
    if spec.geometry or spec != spec.plain or spec.width < 2:
        return "it is for depthwise kernels with a history, one dtype, no dilation and no formula"
    if device == "cuda" and not torch.cuda.is_available():
        return "this PyTorch cannot use the GPU"
    if device != "cuda" and mode not in _ANYWHERE:
        return "it needs a GPU"
    if mode == "backend" and spec.op not in _DIRECT:
        return "it is for a forward or backward kernel"
    if mode == "cupy" and not (spec.op in _DIRECT and importlib.util.find_spec("cupy")):
        return "it needs CuPy, and a forward or backward kernel"
    return None


def attempt(spec: Spec, mode: str, device: str) -> dict[str, Any]:
    """Call the functions that use `spec` in one `mode`, and compare with PyTorch in float64."""
    if reason := _obstacle(spec, mode, device):
        return {"skipped": reason}
    torch.manual_seed(0)
    problem = _problem(spec, device)
    try:
        results = _MODES[mode](problem)
    except _Skip as error:
        return {"skipped": str(error)}
    except MissingKernelError as error:
        return {"ok": False, "error": str(error)}
    if device == "cuda":
        torch.cuda.synchronize()
    wanted = problem.run(problem.plain, *(tensor.cpu().double() for tensor in problem.inputs))
    for number, (got, want) in enumerate(zip(results, wanted, strict=True)):
        error_, bound = (got.cpu() - want).abs().max(), torch.finfo(got.dtype).eps + 1e-4
        if not error_ <= bound * want.abs().max():
            return {"ok": False, "error": f"Result {number} is off by up to {float(error_):.3g}."}
    return {"ok": True}

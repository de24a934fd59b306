"""Each workload's contenders. docs/performance.md says what their names mean.

A formula's backward workload is a forward and a backward pass, except for `kernel` and `copy`,
which are the backward pass alone.
"""

from __future__ import annotations

import functools
from functools import partial
from typing import Any

import numpy as np
import torch
import tvm_ffi
from torch import Tensor

from ..compat import vllm
from ..core.formula import POSITIONS
from ..core.spec import LAST, STEP_OPS
from ..ops.causal import causal_conv1d_fn
from ..ops.fused import fuse
from ..ops.update import causal_conv1d_update
from ..runtime.requests import Need
from ..runtime.sources import ENVIRONMENT
from . import cpu_peers, peers, torch_peers
from .dense import dense
from .tensors import Contest, Layer, listed
from .timing import Call
from .torch_formula import Form, with_formula
from .workloads import OPTIONS, Workload, baseline


def _forms(layer: Layer) -> dict[str, Form]:
    """The contenders that autograd can follow. With a state, they give the final one too."""
    spec, workload = layer.spec, layer.workload
    options = {n: t for n, t in layer.options.items() if n in ("seq_idx", "initial_states")}
    if "initial_states" in options:
        options["return_final_states"] = True
    plain: Any = partial(causal_conv1d_fn, dilation=spec.dilation)
    if spec.fuse:
        found: dict[str, Form] = {"convsmith": partial(fuse(spec.fuse), dilation=spec.dilation)}
    else:
        found = {"convsmith": partial(plain, activation=layer.activation, **options)}
    if spec == spec.plain or workload.call:
        found |= peers.whole_sequences(layer, **options)
    if len(spec.dtypes) == 1 and not workload.call:
        found |= torch_peers.whole_sequences(layer)
        if spec.fuse and workload.compiled:
            found["unfused"] = torch.compile(with_formula(spec, plain), dynamic=False)
    return found


def _forward(layer: Layer) -> dict[str, Call]:
    spec, workload, inputs = layer.spec, layer.workload, layer.inputs
    calls: dict[str, Call] = {
        name: partial(form, *inputs, **layer.operands) for name, form in _forms(layer).items()
    }
    if workload.call:
        return calls
    is_usual = spec == spec.plain and spec.layout == LAST
    if is_usual:
        calls |= cpu_peers.runtimes(layer)
    if is_usual and workload.compiled:
        x = layer.x.mT.contiguous().mT
        calls |= {name: partial(form, x) for name, form in cpu_peers.halide_forms(layer).items()}
    if spec.fuse and workload.compiled and spec.dilation == 1 and not spec.formula.ahead:
        # The best convolution of another project's, with the rest compiled around it.
        for name, form in cpu_peers.halide_forms(layer).items():
            whole = torch.compile(with_formula(spec, form), dynamic=False)
            calls[name] = partial(whole, *inputs, **layer.operands)
    if not spec.fuse and len(spec.dtypes) == 1 and layer.x.is_cpu:
        calls |= torch_peers.onednn(layer)
    return calls


def _backward(layer: Layer) -> dict[str, Call]:
    def leaf(tensor: Any) -> Any:
        return None if tensor is None else tensor.detach().requires_grad_()

    learned = (each.label for each in layer.spec.formula.operands if each.axes != POSITIONS)
    leaves = [leaf(tensor) for tensor in layer.inputs]
    operands = {name: leaf(layer.operands[name]) for name in learned}
    wanted = [tensor for tensor in (*leaves, *operands.values()) if tensor is not None]
    incoming = listed(layer.dout) + [t for n, t in layer.options.items() if n == "dfinal_states"]
    forward = functools.cache(lambda form: form(*leaves))

    def train(form: Form) -> Tensor:
        return torch.autograd.grad(form(*leaves, **layer.operands | operands), wanted, incoming)[0]

    def backward(form: Form) -> Tensor:
        return torch.autograd.grad(forward(form), wanted, incoming, retain_graph=True)[0]

    timed = train if layer.spec.fuse else backward
    return {name: partial(timed, form) for name, form in _forms(layer).items()}


def _update(layer: Layer) -> dict[str, Call]:
    spec = layer.spec
    ours: Any = fuse(spec.fuse).update if spec.fuse else causal_conv1d_update
    keywords = layer.operands if spec.fuse else {"activation": layer.activation}
    calls: dict[str, Call] = {
        "convsmith": partial(ours, *layer.inputs, dilation=spec.dilation, **keywords)
    }
    if spec.fuse or spec == spec.plain:
        calls |= torch_peers.steps(layer)
    if spec == spec.plain:
        calls |= cpu_peers.runtimes(layer)
        for name, step in peers.steps(layer.x.is_cuda).items():
            calls[name] = partial(step, *layer.inputs, layer.activation)
    return calls


def _serving(layer: Layer) -> dict[str, Call]:
    calls: dict[str, Call] = {"convsmith": layer.runtime()}
    if layer.spec.fuse:
        return calls
    if layer.workload.variant == "decode" and len(layer.spec.dtypes) == 1:
        calls["torch"] = torch_peers.pooled_step(layer)
    return calls | peers.engines(layer)


def _library(layer: Layer) -> Call:
    """The shared library's entry point alone."""
    spec, x, out = layer.spec, layer.x, torch.empty_like(layer.x)
    kernel = ENVIRONMENT.provide(
        Need("forward", x.device.index, spec.dtype, spec.width, spec.layout, 1, spec.dtype)
    )
    tensors = {"x": x, "weight": layer.weight, "bias": layer.bias, "out": out}
    arrays = {name: tvm_ffi.from_dlpack(v) for name, v in tensors.items() if v is not None}
    given = {**arrays, "silu": int(layer.arguments["silu"])}
    values = [given.get(argument.name) for argument in kernel.arguments[: kernel.workspace_at]]
    return lambda: kernel.run_brief(*values) or out


def _adapter(layer: Layer) -> Call:
    """Slot 0 is vLLM's null block, and its states hold only the history, channels innermost."""
    x, state, weight, bias = layer.inputs
    pool = state[..., 1:].repeat(2, 1, 1).mT.contiguous().mT
    token, slots = x[..., 0].clone(), torch.arange(len(x), 2 * len(x), dtype=torch.int32)
    return lambda: vllm.causal_conv1d_update(
        token, pool, weight, bias, layer.activation, conv_state_indices=slots
    )


def _copies(layer: Layer) -> dict[str, Call]:
    """Plain ways to move what the kernel does: `streams` times `size` bytes, with one written."""
    op, size, device = layer.spec.op, layer.x.nbytes, layer.x.device
    streams = layer.workload.streams * (2 if op == "backward" else 1) + 1
    if op in STEP_OPS:
        size += layer.workload.batch * layer.inputs[1][0].nbytes
    source = torch.ones(size * streams // 8, device=device)
    target = torch.ones_like(source)
    found: dict[str, Call] = {"copy/torch": lambda: target.copy_(source)}
    if device.type == "cpu":
        arrays = target.numpy(), source.numpy()
        found["copy/numpy"] = lambda: np.copyto(*arrays)
    if streams == 3:
        a, b, c = (torch.ones(size // 4, device=device) for _ in range(3))
        found["copy/add"] = lambda: torch.add(a, b, out=c)
    if streams == 4:
        a, b, c, d = (torch.ones(size // 4, device=device) for _ in range(4))
        found["copy/addcmul"] = lambda: torch.addcmul(a, b, c, out=d)
    return found


def contest(workload: Workload, device: torch.device) -> Contest:
    torch.manual_seed(0)
    spec, variant = workload.spec, workload.variant
    if spec.geometry:
        return dense(workload, device)
    layer, result = Layer(workload, device), "dx" if spec.op == "backward" else "out"
    found = Contest({"kernel": layer.kernel()}, layer.arguments, result, layer.reset)
    if variant in OPTIONS:
        added = sum(tensor.nbytes for tensor in layer.options.values())
        found.bytes_to_baseline += added / (2 * layer.x.nbytes)
    elif variant == "long":
        found.bytes_to_baseline = 10.0
    else:
        by_op = {"forward": _forward, "backward": _backward, "update": _update, "serving": _serving}
        found.calls |= by_op[spec.op](layer)
    if variant == "short":
        found.calls["library"] = _library(layer)
    elif variant == "engine":
        found.unchecked["adapter"] = _adapter(layer)
    if variant not in OPTIONS and not (spec.fuse and spec.op in STEP_OPS):
        found.unchecked |= _copies(layer)
    if simpler := baseline(workload, device.type == "cuda"):
        other = Layer(simpler, device)
        found.unchecked["baseline"] = _library(other) if variant == "short" else other.kernel()
    return found

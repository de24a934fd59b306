"""Each workload's tensors and contenders.

`convsmith` is the public call, allocation included; `kernel` is the runtime's, with `out=` given.
`baseline` is convsmith on the workload that this one is compared with.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.spec import LAST, Spec
from ..ops.causal import causal_conv1d_fn
from ..ops.dense import conv, conv_backward_data, conv_backward_weight
from ..ops.provider import kernels
from ..ops.update import causal_conv1d_update
from ..runtime.dense import result_shape
from . import peers
from .timing import Call
from .workloads import OPTIONS, Workload

# Tokens in each packed sequence, where an option divides the row.
_PIECE = 256


@dataclass
class Contest:
    """`arguments` are those of the reference, whose result `result` the calls must return."""

    calls: dict[str, Call]
    arguments: dict[str, Any]
    result: str = "out"
    # Run before each contender's checked call, so that all start from one state.
    reset: Call = lambda: None
    # The bytes that the workload moves, as a multiple of the baseline's.
    bytes_to_baseline: float = 1.0
    unchecked: dict[str, Call] = field(default_factory=dict)


class _Tensors:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.spec, self.model = spec, model = workload.spec, workload.model
        self.activation = "silu" if model.silu else None
        self.weight = self.random(spec.weight_dtype, model.channels, spec.width) * spec.width**-0.5
        self.bias = self.random(spec.bias_dtype, model.channels) if model.bias else None
        self.arguments = {"weight": self.weight, "bias": self.bias, "silu": model.silu}

    def random(self, dtype: str, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(getattr(torch, dtype))

    def tokens(self, sliced: bool = False, batch: int = 0, length: int = 0) -> Tensor:
        batch, length = batch or self.workload.batch, length or self.workload.size[0]
        channels = self.model.channels
        if self.spec.layout != LAST:
            return self.random(self.spec.dtype, channels, batch, length).transpose(0, 1)
        row = (sliced and self.model.row) or channels
        return self.random(self.spec.dtype, batch, length, row)[..., :channels].mT

    def forms(self) -> dict[str, peers.Form]:
        spec, on_gpu = self.spec, self.device.type == "cuda"
        forms = peers.torch_forms(self.model.silu, spec.dilation, spec.layout == LAST, on_gpu)
        if spec.width > 8:
            del forms["shifts"]
        found = {
            "torch-conv2d" if n == "conv2d" else f"torch/{n}": form for n, form in forms.items()
        }
        if self.workload.compiled:
            torch.compiler.reset()
            found |= {
                f"compile/{name}": torch.compile(form, dynamic=False)
                for name, form in forms.items()
                # On a GPU, a compiled conv1d would only call the eager kernel again.
                if name == "shifts" or (name == "conv1d" and not on_gpu)
            }
        if 2 <= spec.width <= 4 and spec == spec.plain:
            for name, module in peers.installed_kernels(on_gpu).items():
                found[name] = partial(module.causal_conv1d_fn, activation=self.activation)
        ours = partial(causal_conv1d_fn, activation=self.activation, dilation=spec.dilation)
        return {"convsmith": ours} | (found if len(spec.dtypes) == 1 else {})

    def forward(self, x: Tensor, **options: Any) -> Call:
        options |= {"activation": self.activation, "dilation": self.spec.dilation}
        return partial(
            kernels.forward, x, self.weight, self.bias, out=torch.empty_like(x), **options
        )


def _forward(t: _Tensors, may_build: bool) -> Contest:
    spec, x = t.spec, t.tokens(sliced=True)
    calls: dict[str, Call] = {
        name: partial(form, x, t.weight, t.bias) for name, form in t.forms().items()
    }
    calls["kernel"] = t.forward(x)
    if spec.dtypes == {"float32"} and spec.dilation == 1 and x.is_cpu:
        calls |= peers.onnxruntime(x, t.weight, t.bias, t.model.silu, spec.layout == LAST)
    if len(spec.dtypes) == 1 and x.is_cpu:
        calls |= peers.onednn(x, t.weight, t.bias, t.model.silu, spec.dilation)
    unchecked = peers.copies(x.numel() * x.itemsize, 2, t.device)
    if x.itemsize == 2 and t.model.silu and may_build and x.is_cpu:
        single = _Tensors(
            replace(t.workload, spec=Spec.of("forward", "float32", spec.width, spec.layout)),
            t.device,
        )
        unchecked["baseline"] = single.forward(single.tokens(sliced=True))
    return Contest(calls, t.arguments | {"x": x}, unchecked=unchecked)


def _with_option(t: _Tensors, may_build: bool) -> Contest:
    x, variant, (length,) = t.tokens(sliced=True), t.workload.variant, t.workload.size
    positions, state = (
        torch.arange(length + 1, device=t.device),
        (1, t.model.channels, t.spec.history),
    )
    choices: dict[str, Callable[[], dict[str, Tensor]]] = {
        "seq_idx": lambda: {"seq_idx": (positions[None, :-1] // _PIECE).int()},
        "cu_seqlens": lambda: {"cu_seqlens": positions[::_PIECE].int()},
        "states": lambda: {
            name: t.random(t.spec.dtype, *state) for name in ("initial_states", "final_states_out")
        },
        "residual": lambda: {"residual": t.tokens()},
        "long": dict,
    }
    options = choices[variant]()
    added = sum(tensor.numel() * tensor.itemsize for tensor in options.values()) / (
        2 * x.numel() * x.itemsize
    )
    baseline = t.forward(t.tokens(sliced=True, length=length // 10) if variant == "long" else x)
    unchecked = {"baseline": baseline} | (
        peers.copies(x.numel() * x.itemsize, 2, t.device) if variant == "long" else {}
    )
    ratio = 10.0 if variant == "long" else 1 + added
    return Contest(
        {"kernel": t.forward(x, **options)},
        t.arguments | options | {"x": x},
        bytes_to_baseline=ratio,
        unchecked=unchecked,
    )


def _backward(t: _Tensors, may_build: bool) -> Contest:
    x, dout = t.tokens(sliced=True), t.tokens()
    leaves: list[Any] = [
        None if leaf is None else leaf.detach().requires_grad_() for leaf in (x, t.weight, t.bias)
    ]
    wanted = [leaf for leaf in leaves if leaf is not None]

    def gradients(y: Tensor) -> Tensor:
        return torch.autograd.grad(y, wanted, dout, retain_graph=True)[0]

    forms = (
        t.forms()
        if may_build
        else {name: form for name, form in t.forms().items() if name != "convsmith"}
    )
    calls: dict[str, Call] = {
        name: partial(gradients, form(*leaves)) for name, form in forms.items()
    }
    options = {"activation": t.activation, "dilation": t.spec.dilation, "out": torch.empty_like(x)}
    calls["kernel"] = lambda: kernels.backward(x, t.weight, t.bias, dout, **options).dx  # type: ignore[arg-type]
    unchecked = peers.copies(x.numel() * x.itemsize, 3, t.device)
    return Contest(calls, t.arguments | {"x": x, "dout": dout}, "dx", unchecked=unchecked)


def _multiply_and_sum(t: _Tensors, window: Tensor) -> Tensor:
    z = (window * t.weight).sum(-1, keepdim=True)
    z = z if t.bias is None else z + t.bias[:, None]
    return F.silu(z) if t.model.silu else z


def _update(t: _Tensors, may_build: bool) -> Contest:
    x, spec = t.tokens(sliced=True), t.spec
    start = t.random(spec.state_dtype, len(x), t.model.channels, spec.history + 1)
    state, weight, bias, activation, dilation = (
        start.clone(),
        t.weight,
        t.bias,
        t.activation,
        spec.dilation,
    )

    def shifted() -> Tensor:
        window = torch.cat([state[..., 1:], x], dim=-1)
        state.copy_(window)
        return window

    def conv1d() -> Tensor:
        z = F.conv1d(shifted(), weight[:, None], bias, groups=len(weight))
        return F.silu(z) if activation else z

    calls: dict[str, Call] = {
        "convsmith": lambda: causal_conv1d_update(
            x, state, weight, bias, activation, dilation=dilation
        ),
        "kernel": partial(
            kernels.update,
            x,
            state,
            weight,
            bias,
            activation=activation,
            dilation=dilation,
            out=torch.empty_like(x),
        ),
    }
    if spec == spec.plain:
        calls |= {"torch": lambda: _multiply_and_sum(t, shifted()), "torch-conv1d": conv1d}
        for name, module in (
            peers.installed_kernels(x.is_cuda).items() if 2 <= spec.width <= 4 else ()
        ):
            calls[name] = partial(module.causal_conv1d_update, x, state, weight, bias, activation)
    unchecked = peers.copies(x.numel() * x.itemsize + state.nbytes, 2, t.device)
    return Contest(
        calls,
        t.arguments | {"x": x, "conv_state": start},
        reset=lambda: state.copy_(start),
        unchecked=unchecked,
    )


def _serving(t: _Tensors, may_build: bool) -> Contest:
    count, (length,), channels = t.workload.batch, t.workload.size, t.model.channels
    start = t.random(t.spec.state_dtype, 2 * count, t.spec.history, channels).mT
    pool, slots = start.clone(), torch.randperm(2 * count, device=t.device)[:count]
    options: dict[str, Any] = {"cache_indices": slots}
    x, unchecked = t.tokens(sliced=True), {}
    if t.workload.variant == "ragged":
        x = t.tokens(sliced=True, batch=1, length=count * length)
        cuts = torch.randint(0, count * length, (count - 1,)).sort().values.tolist()
        options["query_start_loc"] = torch.tensor([0, *cuts, count * length], device=t.device)
        unchecked = {"baseline": t.forward(x)} if may_build else {}
    call = partial(kernels.serving, x, pool, t.weight, t.bias, activation=t.activation, **options)
    calls: dict[str, Call] = {"convsmith": call, "kernel": partial(call, out=torch.empty_like(x))}

    def gather_and_scatter() -> Tensor:
        """With the channels innermost throughout, which is PyTorch's fastest form."""
        window = torch.cat([pool.mT[slots], x.mT], dim=1)
        pool.mT[slots] = window[:, 1:]
        z = (window * taps).sum(1, keepdim=True)
        z = z if t.bias is None else z + t.bias
        return (F.silu(z) if t.model.silu else z).mT

    taps = t.weight.T.contiguous()
    if t.workload.variant == "decode" and len(t.spec.dtypes) == 1:
        calls["torch"] = gather_and_scatter
    unchecked |= peers.copies(
        (x.numel() + count * channels * t.spec.history) * x.itemsize, 2, t.device
    )
    arguments = (
        t.arguments
        | options
        | {"x": x, "conv_states": start, "pad_slot_id": -1, "null_block_id": -1}
    )
    return Contest(calls, arguments, reset=lambda: pool.copy_(start), unchecked=unchecked)


def _dense(t: _Tensors, may_build: bool) -> Contest:
    spec, g = t.spec, t.spec.geometry
    assert g
    shape = (t.workload.batch, g.in_channels, *t.workload.size)
    x, dout = (t.random(spec.dtype, *size) for size in (shape, result_shape(shape, g)))
    weight = t.random(spec.weight_dtype, *g.weight_shape) * (g.taps * g.in_channels) ** -0.5
    if spec.layout == LAST:
        x, dout = (image.movedim(1, -1).contiguous().movedim(-1, 1) for image in (x, dout))
    options = {
        name: getattr(g, name) for name in ("stride", "padding", "dilation", "groups", "flip")
    }
    ours, result = {
        "conv": (partial(conv, x, weight), "out"),
        "conv-backward-data": (partial(conv_backward_data, dout, weight, shape), "dx"),
        "conv-backward-weight": (partial(conv_backward_weight, x, dout, weight.shape), "dweight"),
    }[spec.op]
    calls: dict[str, Call] = {"convsmith": partial(ours, **options)}
    if not g.flip and len(spec.dtypes) == 1:
        calls["torch"] = _torch_dense(spec, x, weight, dout)
    return Contest(calls, {"x": x, "weight": weight, "dout": dout}, result)


def _torch_dense(spec: Spec, x: Tensor, weight: Tensor, dout: Tensor) -> Call:
    """As a two-axis convolution, which keeps the layout. Uneven padding is added beforehand."""
    g, size = spec.geometry, x.shape[2:]
    assert g
    even = [min(sides) for sides in g.padding]
    extra = [
        side - both
        for sides, both in zip(g.padding[::-1], even[::-1], strict=True)
        for side in sides
    ]
    form = torch.channels_last if spec.layout == LAST else torch.contiguous_format
    x, weight, dout = (
        (tensor if tensor.dim() == 4 else tensor[:, :, None]).contiguous(memory_format=form)
        for tensor in (F.pad(x, extra), weight, dout)
    )
    geometry = [1, *g.stride][-2:], [0, *even][-2:], [1, *g.dilation][-2:]
    inner = [
        slice(a - both, a - both + n) for (a, _), both, n in zip(g.padding, even, size, strict=True)
    ]

    def run() -> Tensor:
        if spec.op == "conv":
            result = F.conv2d(x, weight, None, *geometry, g.groups)
        else:
            mask = [spec.op == "conv-backward-data", spec.op == "conv-backward-weight", False]
            both = torch.ops.aten.convolution_backward(
                dout, x, weight, None, *geometry, False, [0, 0], g.groups, mask
            )
            result = both[0][(..., *inner)] if mask[0] else both[1]
        return result if len(size) == 2 else result[:, :, 0]

    return run


def contest(workload: Workload, device: torch.device, may_build: bool) -> Contest:
    """Without `may_build`, only the workload's own kernel is used."""
    torch.manual_seed(0)
    by_op = {"forward": _forward, "backward": _backward, "update": _update, "serving": _serving}
    make = (
        _with_option
        if workload.variant in (*OPTIONS, "long")
        else by_op.get(workload.spec.op, _dense)
    )
    return make(_Tensors(workload, device), may_build)

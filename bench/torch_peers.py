"""PyTorch's own ways to compute a causal layer."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.spec import LAST
from .tensors import Layer
from .timing import Call
from .torch_formula import Form, with_formula


def whole_sequences(layer: Layer) -> dict[str, Form]:
    """Eager, and compiled where the workload has the time."""
    spec, silu, on_gpu = layer.spec, bool(layer.activation), layer.x.is_cuda
    dilation, history, channel_last = spec.dilation, spec.history, spec.layout == LAST

    def finish(z: Tensor) -> Tensor:
        return F.silu(z) if silu else z

    def conv1d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        z = F.conv1d(x, weight[:, None], bias, 1, history, dilation, len(weight))
        return finish(z[..., : x.shape[2]])

    def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Only the two-axis convolution keeps channel-last memory as it is. On a GPU this is the
        form that PyTorch always gives to cuDNN."""
        image = x[:, :, None].contiguous(memory_format=torch.channels_last)
        z = F.conv2d(
            image, weight[:, None, None], bias, 1, (0, history), (1, dilation), len(weight)
        )
        return finish(z[:, :, 0, : x.shape[2]])

    def shifts(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        width, length = weight.shape[1], x.shape[2]
        padded = F.pad(x.mT, (0, 0, history, 0)).mT if channel_last else F.pad(x, (history, 0))
        terms = [
            padded[..., k * dilation :][..., :length] * weight[:, k, None] for k in range(width)
        ]
        z = sum(terms[1:], terms[0])
        return finish(z if bias is None else z + bias[:, None])

    forms: dict[str, Form] = {"conv1d": conv1d}
    if spec.width <= 16:
        forms["shifts"] = shifts
    if channel_last or on_gpu:
        forms["conv2d"] = conv2d
    if spec.fuse:
        forms = {name: with_formula(spec, form) for name, form in forms.items()}
    found = {"torch-conv2d" if n == "conv2d" else f"torch/{n}": form for n, form in forms.items()}
    if layer.workload.compiled:
        torch.compiler.reset()
        # Compiling takes long, so forms that have no chance there are left out.
        names = ["shifts"] if on_gpu else forms if spec.fuse else ["shifts", "conv1d"]
        for name in (name for name in forms if name in names):
            found[f"compile/{name}"] = torch.compile(forms[name], dynamic=False)
    return found


def onednn(layer: Layer) -> dict[str, Call]:
    """With SiLU fused in, as torch.compile calls it for a frozen model: on channel-last memory, and
    with the weights reordered beforehand."""
    mkldnn, (x, weight, bias) = torch.ops.mkldnn, layer.inputs
    takes = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    if x.dtype != torch.float32 and not (x.dtype in takes and getattr(mkldnn, takes[x.dtype])()):
        return {}
    geometry = [0, layer.spec.history], [1, 1], [1, layer.spec.dilation], len(weight)
    image, after = x[:, :, None], "swish" if layer.activation else "none"
    packed = mkldnn._reorder_convolution_weight(weight[:, None, None], *geometry, image.shape)

    def run() -> Tensor:
        dense = image.contiguous(memory_format=torch.channels_last)
        y: Tensor = mkldnn._convolution_pointwise(dense, packed, bias, *geometry, after, [], "")
        return y[:, :, 0, : x.shape[2]]

    return {"onednn": run}


def steps(layer: Layer) -> dict[str, Call]:
    (x, state, weight, bias), silu, dilation = layer.inputs, layer.activation, layer.spec.dilation

    def shifted(u: Tensor) -> Tensor:
        """The samples that the taps see."""
        state.copy_(window := torch.cat([state[..., 1:], u], dim=-1))
        return window[..., ::dilation] if dilation > 1 else window

    def summed(u: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        z = (shifted(u) * weight).sum(-1, keepdim=True)
        z = z if bias is None else z + bias[:, None]
        return F.silu(z) if silu else z

    def conv1d() -> Tensor:
        z = F.conv1d(shifted(x), weight[:, None], bias, groups=len(weight))
        return F.silu(z) if silu else z

    if layer.spec.fuse:
        whole = with_formula(layer.spec, summed, state)
        return {"torch": partial(whole, x, weight, bias, **layer.operands)}
    calls: dict[str, Call] = {"torch": lambda: summed(x, weight, bias), "torch-conv1d": conv1d}
    if layer.workload.compiled:
        torch.compiler.reset()
        calls["compile"] = torch.compile(calls["torch"], dynamic=False)
    return calls


def pooled_step(layer: Layer) -> Call:
    """With the channels innermost throughout, which is PyTorch's fastest form."""
    (x, pool, weight, bias), slots = layer.inputs, layer.options["cache_indices"]
    taps = weight.T.contiguous()

    def run() -> Tensor:
        window = torch.cat([pool.mT[slots], x.mT], dim=1)
        pool.mT[slots] = window[:, 1:]
        z = (window * taps).sum(1, keepdim=True)
        z = z if bias is None else z + bias
        return (F.silu(z) if layer.activation else z).mT

    return run

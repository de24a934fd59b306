"""The contenders for a dense layer. PyTorch's is oneDNN on a CPU, and cuDNN on a GPU."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.spec import LAST, Spec
from ..ops.dense import conv, conv_backward_data, conv_backward_weight
from ..runtime.dense import result_shape
from .tensors import Contest, random
from .timing import Call
from .workloads import Workload


def dense(workload: Workload, device: torch.device) -> Contest:
    spec, g, shape = workload.spec, workload.spec.geometry, workload.shape
    assert g
    with device:
        x, dout = (random(spec.dtype, *size) for size in (shape, result_shape(shape, g)))
        weight = random(spec.weight_dtype, *g.weight_shape) * (g.taps * g.in_channels) ** -0.5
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
    if spec.op == "conv" and "torch" in calls and g.groups > 1 and len(g.kernel) == 1:
        padded = (
            F.pad(x.mT, (0, 0, *g.padding[0])).mT if spec.layout == LAST else F.pad(x, g.padding[0])
        )
        calls["torch-conv1d"] = partial(
            F.conv1d, padded, weight, None, g.stride, 0, g.dilation, g.groups
        )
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

"""The reference for dense convolution: one matrix product for each tap."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..core.spec import Spec
from .accuracy import Array, Expected


def _evaluate(spec: Spec, a: Mapping[str, Array]) -> dict[str, Array]:
    g = spec.geometry
    assert g
    source = a["x"] if "x" in a else np.zeros(a["dx"].shape)
    result = a["dout"] if "dout" in a else np.zeros(a["out"].shape)
    weight = a["weight"] if "weight" in a else np.zeros(g.weight_shape)
    padded: Any = np.pad(source, [(0, 0), (0, 0), *g.padding])

    def grouped(image: Array) -> Array:
        positions = int(np.prod(image.shape[2:]))
        return image.reshape(len(image), g.groups, image.shape[1] // g.groups, positions)

    for tap in np.ndindex(*g.kernel):
        steps = zip(tap, g.dilation, g.stride, result.shape[2:], strict=True)
        window = padded[(..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in steps))]
        stored = [size - 1 - k for k, size in zip(tap, g.kernel, strict=True)] if g.flip else tap
        matrix = weight[(..., *stored)]
        blocks = matrix.reshape(g.groups, g.out_channels // g.groups, -1)
        if spec.op == "conv":
            result += (blocks @ grouped(window)).reshape(result.shape)
        elif spec.op == "conv-backward-data":
            window += (blocks.swapaxes(1, 2) @ grouped(result)).reshape(window.shape)
        else:
            matrix += (
                (grouped(result) @ grouped(window).swapaxes(2, 3)).sum(0).reshape(matrix.shape)
            )
    if spec.op == "conv":
        return {"out": result + a.get("bias", np.zeros(1)).reshape(-1, *[1] * len(g.kernel))}
    if spec.op == "conv-backward-data":
        inner = (slice(p[0], p[0] + n) for p, n in zip(g.padding, source.shape[2:], strict=True))
        return {"dx": padded[(..., *inner)]}
    return {"dweight": weight, "dbias": result.sum((0, *range(2, result.ndim)))}


def dense(spec: Spec, arguments: Mapping[str, Any]) -> dict[str, Expected]:
    def run(fold: Callable[[Array], Array]) -> dict[str, Array]:
        return _evaluate(spec, {name: fold(value) for name, value in arguments.items()})

    values, scales = run(np.asarray), run(np.abs)
    return {name: Expected(values[name], scales[name], max(64, spec.width)) for name in values}

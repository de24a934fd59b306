"""Dense convolution and its gradients. On each spatial axis, output p and tap k meet the input

    i = p · stride + k · dilation - padding before

which is zero outside its bounds. One spatial axis is treated as two, the first of size 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ..tracing.blocks import Blocks, Expr, where

AXES = "row", "column"


class _Layer:
    """`source` is x or dx, and `result` is out or dout."""

    def __init__(self, f: Blocks, source: str, result: str) -> None:
        assert f.spec.geometry
        self.f, self.geometry = f, f.spec.geometry
        g = self.geometry
        self.inputs, self.outputs = g.in_channels // g.groups, g.out_channels // g.groups
        self.kernel, self.stride = (1, *g.kernel)[-2:], (1, *g.stride)[-2:]
        dilation, padding = (1, *g.dilation)[-2:], ((0, 0), *g.padding)[-2:]
        self.source, self.result = self.shape(source), self.shape(result)
        self.input = [
            f.compute(
                f"input_{name}",
                [self.result[2 + a], self.kernel[a]],
                lambda p, k: p * self.stride[a] + k * dilation[a] - padding[a][0],
            )
            for a, name in enumerate(AXES)
        ]

    def shape(self, name: str) -> list[Expr]:
        first, second, *rest = self.f.shape(name)
        return [first, second, *[1, *rest][-2:]]

    def index(self, first: Expr, second: Expr, row: Expr, column: Expr) -> tuple[Expr, ...]:
        return first, second, *(row, column)[-len(self.geometry.kernel) :]

    def tap(self, o: Expr, c: Expr, ky: Expr, kx: Expr) -> tuple[Expr, ...]:
        """Where the weight keeps a tap. `c` counts within the group of the output `o`."""
        if self.geometry.flip:
            ky, kx = self.kernel[0] - 1 - ky, self.kernel[1] - 1 - kx
        return self.index(o, c, ky, kx)

    def window(
        self, image: str, positions: Sequence[Expr], met: Sequence[Any], meets: Sequence[Any] = ()
    ) -> Any:
        """What each tap of a position sees of `image`. On each axis that is at `met[p, k]`, unless
        `meets[p, k]` is false."""
        batch, channels, rows, columns = self.shape(image)

        def seen(n: Expr, c: Expr, p: Expr, q: Expr, ky: Expr, kx: Expr) -> Expr:
            i, j = met[0][p, ky], met[1][q, kx]
            linked = [meets[0][p, ky], meets[1][q, kx]] if meets else []
            inside = tirx.all(*linked, i >= 0, i < rows, j >= 0, j < columns)
            return where(inside, self.f.load(image, *self.index(n, c, i, j)), 0)

        return self.f.compute("window", [batch, channels, *positions, *self.kernel], seen)

    def gather(self, produced: str, window: Any, factor: Any, finish: Callable[..., Expr]) -> None:
        """Each element of `produced` is a weighted sum over its group, so nothing is scattered."""
        shape, (_, own, gathered, *_) = self.shape(produced), factor.shape

        def term(n: Expr, m: Expr, p: Expr, q: Expr, ky: Expr, kx: Expr, c: Expr) -> Expr:
            group = m // own
            return factor[group, m % own, c, ky, kx] * window[n, group * gathered + c, p, q, ky, kx]

        total = self.f.sum("total", shape, [*self.kernel, gathered], term)
        result = self.f.compute("result", shape, lambda n, m, p, q: finish(total[n, m, p, q], m))
        self.f.scatter(
            produced, shape, lambda n, m, p, q: (True, self.index(n, m, p, q), result[n, m, p, q])
        )


def conv(f: Blocks) -> None:
    layer = _Layer(f, "x", "out")
    factor = f.compute(
        "factor",
        [layer.geometry.groups, layer.outputs, layer.inputs, *layer.kernel],
        lambda g, o, c, ky, kx: f.load("weight", *layer.tap(g * layer.outputs + o, c, ky, kx)),
    )
    window = layer.window("x", layer.result[2:], layer.input)
    layer.gather(
        "out", window, factor, lambda z, o: z + where(f.given("bias"), f.load("bias", o), 0)
    )


def conv_backward_data(f: Blocks) -> None:
    """Tap k brings input i the gradient of the output p that they meet, if there is one."""
    layer, output, meets = _Layer(f, "dx", "dout"), [], []
    for a, name in enumerate(AXES):
        shape = [layer.source[2 + a], layer.kernel[a]]
        first, stride = layer.input[a], layer.stride[a]
        output.append(f.compute(f"output_{name}", shape, lambda i, k: (i - first[0, k]) // stride))
        meets.append(
            f.compute(f"meets_{name}", shape, lambda i, k: (i - first[0, k]) % stride == 0)
        )
    factor = f.compute(
        "factor",
        [layer.geometry.groups, layer.inputs, layer.outputs, *layer.kernel],
        lambda g, c, o, ky, kx: f.load("weight", *layer.tap(g * layer.outputs + o, c, ky, kx)),
    )
    window = layer.window("dout", layer.source[2:], output, meets)
    layer.gather("dx", window, factor, lambda total, c: total)


def conv_backward_weight(f: Blocks) -> None:
    layer = _Layer(f, "x", "dout")
    shape, (batch, outputs, *positions) = layer.shape("dweight"), layer.result
    window = layer.window("x", positions, layer.input)
    g = f.compute("g", layer.result, lambda n, o, p, q: f.load("dout", *layer.index(n, o, p, q)))

    def term(o: Expr, c: Expr, ky: Expr, kx: Expr, n: Expr, p: Expr, q: Expr) -> Expr:
        return window[n, o // layer.outputs * layer.inputs + c, p, q, ky, kx] * g[n, o, p, q]

    total = f.sum("total", shape, [batch, *positions], term)
    f.scatter(
        "dweight", shape, lambda o, c, ky, kx: (True, layer.tap(o, c, ky, kx), total[o, c, ky, kx])
    )
    added = f.sum("bias_total", [outputs], [batch, *positions], lambda o, n, p, q: g[n, o, p, q])
    f.compute("dbias", [outputs], lambda o: added[o])

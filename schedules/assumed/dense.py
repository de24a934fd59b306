"""What the dense templates assume. They are matrix products over a padded image.

Nothing is built here. `f.compute`, `f.sum` and `f.scatter` each describe a block of the definition
as the templates take it to be, and raise unless it is just that. `f.traced` and `elementwise` leave
a block's arithmetic free, and check only what it reads. `f["name"]` is an argument or a block.

They follow the blocks that say where the weight keeps each factor and each gradient.

Indices are n (image), m or o (produced channel), c (channel within a group), p and q (row and
column), and ky and kx (tap). `input_row[p, ky]` is the input row that output row p meets through
a tap, and `window` is the element there, or 0 in the padding. A *factor* is a weight, indexed by
group, produced channel, summed channel and tap.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from ...tracing.assumptions import Assumptions
from ...tracing.blocks import Expr, where

_AXES = ("row", "column")


def _shape(f: Assumptions, name: str) -> list[Expr]:
    """One spatial axis counts as two, the first of size 1."""
    batch, channels, *spatial = f.shape(name)
    return [batch, channels, *[1, *spatial][-2:]]


def _index(f: Assumptions, n: Expr, c: Expr, row: Expr, column: Expr) -> tuple[Expr, ...]:
    assert f.spec.geometry
    return (n, c, row, column) if len(f.spec.geometry.kernel) == 2 else (n, c, column)


def _kernel(f: Assumptions) -> tuple[int, ...]:
    assert f.spec.geometry
    return (1, *f.spec.geometry.kernel)[-2:]


def _taps_meet_evenly_spaced_inputs(f: Assumptions, result: str) -> None:
    g = f.spec.geometry
    assert g
    stride, dilation = (1, *g.stride)[-2:], (1, *g.dilation)[-2:]
    before = (0, *(sides[0] for sides in g.padding))[-2:]
    for a, name in enumerate(_AXES):
        shape = [_shape(f, result)[2 + a], _kernel(f)[a]]
        f.compute(f"input_{name}", shape, lambda p, k: p * stride[a] + k * dilation[a] - before[a])


def _window_is_padded_with_zeros(
    f: Assumptions, image: str, positions: Sequence[Expr], met: str, is_strided: bool = False
) -> None:
    batch, channels, rows, columns = _shape(f, image)

    def seen(n: Expr, c: Expr, p: Expr, q: Expr, ky: Expr, kx: Expr) -> Expr:
        i, j = f[f"{met}_row"][p, ky], f[f"{met}_column"][q, kx]
        linked = [f["meets_row"][p, ky], f["meets_column"][q, kx]] if is_strided else []
        inside = tirx.all(*linked, i >= 0, i < rows, j >= 0, j < columns)
        return where(inside, f.load(image, *_index(f, n, c, i, j)), 0)

    f.compute("window", [batch, channels, *positions, *_kernel(f)], seen)


def assume_gather(f: Assumptions) -> None:
    """For `conv` and `conv-backward-data`: each element is a weighted sum of a window."""
    g = f.spec.geometry
    assert g
    inputs, outputs = g.in_channels // g.groups, g.out_channels // g.groups
    if f.spec.op == "conv":
        produced, produced_per_group, summed_per_group = "out", outputs, inputs
        _taps_meet_evenly_spaced_inputs(f, "out")
        _window_is_padded_with_zeros(f, "x", _shape(f, "out")[2:], "input")
    else:
        produced, produced_per_group, summed_per_group = "dx", inputs, outputs
        _taps_meet_evenly_spaced_inputs(f, "dout")
        for a, name in enumerate(_AXES):
            shape, stride = [_shape(f, "dx")[2 + a], _kernel(f)[a]], (1, *g.stride)[-2:][a]
            input_at = f[f"input_{name}"]
            # Invert i = p * stride + input_at[0, k]. Only an exact quotient is an output.
            f.compute(f"output_{name}", shape, lambda i, k: (i - input_at[0, k]) // stride)
            f.compute(f"meets_{name}", shape, lambda i, k: (i - input_at[0, k]) % stride == 0)
        _window_is_padded_with_zeros(f, "dout", _shape(f, "dx")[2:], "output", is_strided=True)
    shape = _shape(f, produced)

    def term(n: Expr, m: Expr, p: Expr, q: Expr, ky: Expr, kx: Expr, c: Expr) -> Expr:
        sample = f["window"][n, m // produced_per_group * summed_per_group + c, p, q, ky, kx]
        return f["factor"][m // produced_per_group, m % produced_per_group, c, ky, kx] * sample

    def result_reads(n: Expr, m: Expr, p: Expr, q: Expr) -> list[Expr]:
        return [f["total"][n, m, p, q], *([f["bias"][m]] if produced == "out" else [])]

    f.sum("total", shape, [*_kernel(f), summed_per_group], term)
    # Tensor cores take the factors in the weight's own type.
    f.copied("factor", "weight")
    f.traced("result", shape, result_reads)
    f.scatter(
        produced, shape, lambda n, m, p, q: (True, _index(f, n, m, p, q), f["result"][n, m, p, q])
    )


def assume_weight_gradient(f: Assumptions) -> None:
    g = f.spec.geometry
    assert g
    inputs, outputs = g.in_channels // g.groups, g.out_channels // g.groups
    batch, channels, *positions = result = _shape(f, "dout")
    _taps_meet_evenly_spaced_inputs(f, "dout")
    _window_is_padded_with_zeros(f, "x", positions, "input")

    def term(o: Expr, c: Expr, ky: Expr, kx: Expr, n: Expr, p: Expr, q: Expr) -> Expr:
        return f["window"][n, o // outputs * inputs + c, p, q, ky, kx] * f["g"][n, o, p, q]

    # g is dout, with two spatial axes.
    f.compute("g", result, lambda n, o, p, q: f.load("dout", *_index(f, n, o, p, q)))
    f.sum("total", _shape(f, "dweight"), [batch, *positions], term)
    f.sum("bias_total", [channels], [batch, *positions], lambda o, n, p, q: f["g"][n, o, p, q])
    # These may store at any index, but read only their own element of the sum.
    f.traced_store("dweight", _shape(f, "dweight"), "total")
    f.traced_store("dbias", [channels], "bias_total")

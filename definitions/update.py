"""The decode step: each row continues from its state, which shifts or turns as a ring."""

from __future__ import annotations

from tvm import tirx

from ..tracing.blocks import Blocks, where
from .step import Step


def update(f: Blocks) -> None:
    (rows, _, length), columns = f.shape("x"), f.number("C")
    each, write = [rows], [rows, 1]

    f.compute("request", [rows, length], lambda b, t: b)
    f.compute("row", each, lambda r: r)
    f.compute("start", each, lambda r: 0)
    f.compute("length", each, lambda r: length)
    source = f.compute("source", each, lambda r: f.optional("conv_state_indices", r, r))
    f.compute("live", each, lambda r: source[r] >= 0)
    f.compute("past", each, lambda r: columns)
    f.compute("empty", each, lambda r: False)
    f.compute("leading_zeros", each, lambda r: 0)
    ringed, size = f.given("cache_seqlens"), tirx.max(columns, 1)
    f.compute("ring", each, lambda r: where(ringed, f["cache_seqlens"][r] % size, -1))

    # The one write replaces the whole state.
    f.compute("writes", each, lambda r: 1)
    f.compute("wanted", write, lambda r, i: True)
    f.compute("target", write, lambda r, i: source[r])
    f.compute("stop", write, lambda r, i: columns)
    f.compute("count", write, lambda r, i: columns)
    f.compute("upto", write, lambda r, i: length)

    step, elsewhere = Step(f, "conv_state"), f.given("final_state_out")
    step.convolve(lambda r, position, back: position - back)
    step.write(("final_state_out", elsewhere), ("conv_state", tirx.Not(elsewhere)))

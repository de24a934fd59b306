"""The causal convolution of whole sequences, and their final states."""

from __future__ import annotations

from ..tracing.blocks import Blocks, where
from .convolution import convolve, finish, outputs, signal
from .elementwise import Elementwise, Primitives
from .sequences import Sequences


def forward(f: Blocks) -> None:
    s = Sequences(f)
    formula = Primitives(f)
    terms = Elementwise(f, formula.all)
    signal(f, terms, formula)
    convolve(f, s.seen)
    finish(f, terms, formula)
    for name, result in outputs(f).items():
        f.compute(
            name, f.shape(name), lambda b, d, t: where(s.label[b, t] >= 0, result(b, d, t), 0)
        )

    # Computed apart and written last, because the final states may overwrite the initial ones.
    states = f.shape("final_states_out")
    final = f.compute(
        "final",
        states,
        lambda n, d, j: s.sample(n, s.last[n], d, s.end[n] - f.spec.history + j),
        materialized=True,
    )
    f.compute("final_states_out", states, lambda n, d, j: final[n, d, j])

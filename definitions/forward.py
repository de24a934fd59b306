"""The causal convolution of whole sequences, and their final states."""

from __future__ import annotations

from ..tracing.blocks import Blocks, where
from .convolution import convolve, finish, signal
from .sequences import Sequences


def forward(f: Blocks) -> None:
    tokens, history = f.shape("x"), f.spec.history
    s = Sequences(f)
    signal(f)
    result = finish(f, convolve(f, s.seen))
    f.compute("out", tokens, lambda b, d, t: where(s.label[b, t] >= 0, result[b, d, t], 0))

    # Kept apart and written last, because the final states may overwrite the initial ones.
    states = f.shape("final_states_out")
    final = f.compute(
        "final",
        states,
        lambda n, d, j: s.sample(n, s.last[n], d, s.end[n] - history + j),
        kept=True,
    )
    f.compute("final_states_out", states, lambda n, d, j: final[n, d, j])

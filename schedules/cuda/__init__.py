"""CUDA schedules. Private. `grid.py` says what their tiles are, and `tiles.py` what a visit is.

A visit *has* its sequence's tokens, and *owns* those that it writes. A *span* is the offsets that
are computed together. A *plain* kernel serves calls with no optional tensors, in which each row is
one sequence. A `fetch` starts a load, and gives a function that waits for it.
"""

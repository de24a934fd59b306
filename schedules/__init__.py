"""Templates, which replace a definition's loops with fast ones, and their search spaces. Private.

TVM's schedule primitives cannot split a symbolic loop into guarded edges and an unguarded interior,
or carry a window in registers. So a template builds its own loops, and fills them with the
definition's expressions. `docs/architecture.md` has the few words that are ours.
"""

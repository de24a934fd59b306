"""Templates, which replace a definition's loops with fast ones, and their search spaces. Private.

TVM's schedule primitives cannot split a symbolic loop into guarded edges and an unguarded interior,
or carry a window in registers. So a template builds its own loops, and fills them with the
definition's expressions. `generic` schedules whatever no template takes.

x is (B, D, L), and a formula's other tensors are its *operands*. u is the convolution's input: x,
or an element-wise formula of it. z is the bias plus the sum over the taps. du and g are the
gradients at those two. The history is (width - 1) * dilation tokens. `docs/architecture.md` has the
other words that are ours.
"""

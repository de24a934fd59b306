"""What the forward and backward templates assume. They take each sequence's tokens in order.

Nothing is built here. `f.compute`, `f.sum` and `f.scatter` each describe a block of the definition
as the templates take it to be, and raise unless it is just that. `f.traced` and `elementwise` leave
a block's arithmetic free, and check only what it reads. `f["name"]` is an argument or a block.

`elementwise(f, name, held)` checks that a block reads only its own element, back as far as the
blocks `held`, which the template has in registers. `f.optional(name, default, i)` is `name[i]`,
or the default if that argument is not given.

Indices are b (row), d (channel), t (token), k (tap) and n (sequence). A state has `history`
columns, the samples before a sequence or at its end. The blocks are:

    row, start, end   where sequence n lies
    passed[t]         how many entries of cu_seqlens are at or before t
    label[b, t]       the token's id in seq_idx, or else 0; negative for padding
    u                 the convolution's input: x, or an element-wise formula of it
    window            the sample of u that tap k of token t sees, `delay(f, k)` tokens back
    token_tap         a per-token addition to the weight, shared by a *head* of adjacent channels
    z                 the bias, plus the sum over the taps
    result{i}         the formula's *tail* i: an expression of z, which one or more outputs take
    upstream{i}       the gradient at result{i}
    dz, g             the gradient at z, and the same with zeros in padding
    du, dpast         the gradient at u, and at the samples before a sequence's first token
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from ...core.formula import CHANNELS, POSITIONS, TAPS, TOKENS
from ...tracing.assumptions import Assumptions
from ...tracing.blocks import Expr, clamp, select, where
from .convolution import (
    assume_convolution,
    delay,
    elementwise,
    head_size,
    offsets_are_counted,
    results,
    tap_column,
)


def _id_at(f: Assumptions, b: Expr, position: Expr) -> Expr:
    length = f.number("L")
    labelled = tirx.all(f.given("seq_idx"), length > 0)
    return where(labelled, f["seq_idx"][b, clamp(position, 0, length)], 0)


def _sequences(f: Assumptions) -> None:
    """Sequences follow one another in a row, and what is left over is padding."""
    rows, _, length = f.shape("x")
    packed = f.given("cu_seqlens")
    count = select(packed, f.number("offsets") - 1, rows)
    start, end = f["start"], f["end"]

    def stop(n: Expr) -> Expr:
        return f.optional("cu_seqlens", f.optional("lengths", length, n), n + 1)

    def label(b: Expr, t: Expr) -> Expr:
        n = f["sequence"][b, t]
        inside = where(tirx.all(n >= 0, n < count), tirx.all(start[n] <= t, t < end[n]), False)
        return where(inside, _id_at(f, b, t), -1)

    offsets_are_counted(f, "cu_seqlens")
    f.compute("row", [count], lambda n: select(packed, 0, n))
    f.compute("start", [count], lambda n: clamp(f.optional("cu_seqlens", 0, n), 0, length))
    f.compute("end", [count], lambda n: clamp(stop(n), start[n], length))
    f.compute("sequence", [rows, length], lambda b, t: where(packed, f["passed"][t] - 1, b))
    f.compute("label", [rows, length], label)
    f.compute("first_label", [count], lambda n: _id_at(f, n, 0))
    f.compute("last_label", [count], lambda n: _id_at(f, n, length - 1))
    assume_convolution(
        f, lambda b, d, t, back: _sample(f, f["sequence"][b, t], f["label"][b, t], d, t - back)
    )


def _sample(f: Assumptions, n: Expr, label: Expr, d: Expr, position: Expr) -> Expr:
    """A window starts from the initial state or from zeros, and holds zeros for other labels."""
    row, start = f["row"][n], f["start"][n]
    initial = f.load("initial_states", n, d, position - start + f.spec.history)
    before_start = where(f.given("initial_states"), initial, 0)
    value = where(position >= start, f["u"][row, d, position], before_start)
    value = where(_id_at(f, row, position) == label, value, 0)
    if f.spec.lookahead:
        value = where(position < f["end"][n], value, 0)
    return where(label >= 0, value, 0)


def _zero_in_padding(f: Assumptions, name: str, value: Callable[..., Expr]) -> None:
    shape = f.shape(name if name in f.arguments else "x")
    f.compute(name, shape, lambda b, d, t: where(f["label"][b, t] >= 0, value(b, d, t), 0))


def assume_forward(f: Assumptions) -> None:
    _sequences(f)
    for number in range(len(f.spec.formula.tails)):
        elementwise(f, f"result{number}", held=("z",))
    for result, element in results(f):
        _zero_in_padding(f, result.name, element)
    # Written in place of the initial state, oldest column first.
    states, history = f.shape("final_states_out"), f.spec.history
    f.compute(
        "final",
        states,
        lambda n, d, j: _sample(f, n, f["last_label"][n], d, f["end"][n] - history + j),
    )
    f.compute("final_states_out", states, lambda n, d, j: f["final"][n, d, j])


def assume_backward(f: Assumptions) -> None:
    tokens, history = f.shape("x"), f.spec.history
    _sequences(f)
    upstream = tuple(_upstream(f, number) for number in range(len(f.spec.formula.tails)))
    elementwise(f, "dz", held=("z", *upstream))
    _zero_in_padding(f, "g", lambda b, d, t: f["dz"][b, d, t])
    _signal_gradient(f, "du", tokens, lambda b, t: (f["sequence"][b, t], f["label"][b, t], t))
    # The same loop goes on before a sequence's first token, and so gives dinitial_states.
    states = f.shape("dinitial_states")
    _signal_gradient(
        f, "dpast", states, lambda n, j: (n, f["first_label"][n], f["start"][n] - history + j)
    )
    f.compute("dinitial_states", states, lambda n, d, j: f["dpast"][n, d, j])
    _filter_gradients(f)
    # x and the formula's other tensors. `_filter_gradients` has covered the per-token taps.
    input_axes = {"x": TOKENS} | {o.name: o.axes for o in f.spec.formula.operands if o.axes != TAPS}
    for name, axes in input_axes.items():
        if f"d{name}" in f.arguments:
            elementwise(f, f"d{name}_each", held=("z", "du", *upstream))
            _zero_in_padding(f, f"d{name}_terms", lambda b, d, t: f[f"d{name}_each"][b, d, t])
            _summed(f, f"d{name}", f"d{name}_terms", axes)


def _upstream(f: Assumptions, number: int) -> str:
    """Each channel has the dout of the one result that covers it, or 0."""

    def gathered(b: Expr, d: Expr, t: Expr) -> Expr:
        found = f.real(0)
        for result in f.spec.formula.tails[number].results:
            if part := result.channels:
                own = f.load(f"d{result.name}", b, d - part.start, t)
                found = where(tirx.all(d >= part.start, d < part.stop), own, found)
            else:
                found = f.load(f"d{result.name}", b, d, t)
        return found

    f.compute(f"upstream{number}", f.shape("x"), gathered)
    return f"upstream{number}"


def _summed(f: Assumptions, name: str, terms: str, axes: tuple[str, ...]) -> None:
    """Threads add up partial sums, over masked tokens too, so each must be a plain sum."""
    rows, channels, length = f.shape("x")
    if axes == CHANNELS:
        f.sum(f"{name}_sum", [channels], [rows, length], lambda d, b, t: f[terms][b, d, t])
        f.compute(name, [channels], lambda d: f[f"{name}_sum"][d])
    elif axes == POSITIONS:
        f.sum(f"{name}_sum", [rows, length], [channels], lambda b, t, d: f[terms][b, d, t])
        f.compute(name, [rows, length], lambda b, t: f[f"{name}_sum"][b, t])
    else:
        f.compute(name, f.shape("x"), lambda b, d, t: f[terms][b, d, t])


def _filter_gradients(f: Assumptions) -> None:
    """The gradients of the weight, the bias and any per-token taps."""
    rows, channels, length = f.shape("x")
    g, window, weights = f["g"], f["window"], f.shape("dweight")
    f.sum(
        "dweight_sum", weights, [rows, length], lambda d, k, b, t: g[b, d, t] * window[b, d, t, k]
    )
    f.compute("dweight", weights, lambda d, k: f["dweight_sum"][d, k])
    _summed(f, "dbias", "g", CHANNELS)
    if taps := f.spec.formula.taps:
        shape, size = f.shape(taps.name), head_size(f)

        def term(b: Expr, t: Expr, h: Expr, k: Expr, j: Expr) -> Expr:
            d = h * size + j
            return where(d < channels, g[b, d, t] * window[b, d, t, k], 0)

        by_head = f.sum("dtoken_tap", shape, [size], term)
        # `tap_column` reverses the taps if the caller stores the newest first.
        f.compute(f"d{taps.name}", shape, lambda b, t, h, k: by_head[b, t, h, tap_column(f, k)])


def _signal_gradient(
    f: Assumptions, name: str, shape: list[Expr], at: Callable[..., tuple[Expr, Expr, Expr]]
) -> None:
    """The block `name` is the gradient at samples of u: weight times g, summed over the taps,
    plus dfinal_states for a sample that is in the final state.

    `at(i, j)` gives the sequence, the label and the position of the element (i, ·, j).
    """
    each_tap = [*shape, f.spec.width]

    def of_viewer(i: Expr, j: Expr, k: Expr, value: Callable[[Expr, Expr], Expr]) -> Expr:
        """`value(row, t)` of the token whose tap k sees this sample, or 0 if there is none."""
        n, label, position = at(i, j)
        row, t = f["row"][n], position + delay(f, k)
        inside = tirx.all(t >= f["start"][n], t < f["end"][n])
        return where(inside, where(_id_at(f, row, t) == label, value(row, t), 0), 0)

    def term(i: Expr, d: Expr, j: Expr, k: Expr) -> Expr:
        weight = f.load("weight", d, k)
        if f.spec.formula.taps:
            weight += f[f"{name}_tap"][i, d, j, k]
        return weight * f[f"{name}_window"][i, d, j, k]

    def with_final(i: Expr, d: Expr, j: Expr) -> Expr:
        n, label, position = at(i, j)
        column = position - f["end"][n] + f.spec.history
        in_final = tirx.all(f.given("dfinal_states"), column >= 0, label == f["last_label"][n])
        final = where(in_final, f.load("dfinal_states", n, d, column), 0)
        return where(label >= 0, f[f"{name}_sum"][i, d, j] + final, 0)

    f.compute(
        f"{name}_window",
        each_tap,
        lambda i, d, j, k: of_viewer(i, j, k, lambda row, t: f["g"][row, d, t]),
    )
    if f.spec.formula.taps:
        f.compute(
            f"{name}_tap",
            each_tap,
            lambda i, d, j, k: of_viewer(i, j, k, lambda row, t: f["token_tap"][row, d, t, k]),
        )
    f.sum(f"{name}_sum", shape, [f.spec.width], term)
    f.compute(name, shape, with_final)

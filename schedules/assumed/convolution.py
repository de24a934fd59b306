"""What the templates assume of the blocks that all causal operations share.

Nothing is built here. `f.compute`, `f.sum` and `f.scatter` each describe a block of the definition
as the templates take it to be, and raise unless it is just that. `f.traced` and `elementwise` leave
a block's arithmetic free, and check only what it reads. `f["name"]` is an argument or a block.

    u        what the formula convolves: x, or some function of it
    window   the sample of u that each tap of each token sees
    z        the bias, plus the sum over the taps

Indices are b (row), d (channel), t (token) and k (tap). The formula is the user's element-wise
arithmetic around the convolution. A *tail* is one expression of it after z. Each output takes a
tail on all channels, or on a range of them, which is a *part*.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tvm import tirx

from ...core.formula import Result
from ...tracing.assumptions import Assumptions, MismatchError
from ...tracing.blocks import Expr, GroupSum, loads_in, select, where


def delay(f: Assumptions, k: Expr) -> Expr:
    """Windows hold the oldest sample first, and the taps' samples are evenly spaced."""
    return (f.spec.width - 1 - f.spec.formula.ahead - k) * f.spec.dilation


def head_size(f: Assumptions) -> Expr:
    return tirx.max(f.number("D") // tirx.max(f.number("heads"), 1), 1)


def tap_column(f: Assumptions, k: Expr) -> Expr:
    return f.spec.width - 1 - k if f.spec.formula.newest_tap_first else k


def offsets_are_counted(f: Assumptions, name: str) -> None:
    """Templates search the offsets instead."""
    sizes = [f.number("L")], [f.number("offsets")]
    f.sum("passed", *sizes, lambda t, i: select(f[name][i] <= t, 1, 0))


def results(f: Assumptions) -> Iterator[tuple[Result, Callable[..., Expr]]]:
    """Each output, and what gives its element (b, c, t). A part counts c from its own start."""
    for number, tail in enumerate(f.spec.formula.tails):
        for result in tail.results:
            first = result.channels.start if result.channels else 0
            yield result, lambda b, c, t: f[f"result{number}"][b, c + first, t]


def _group_sum(f: Assumptions, name: str, each: GroupSum) -> None:
    """Groups are adjacent channels, from channel 0 on, and each channel gets its group's sum."""
    rows, channels, length = tokens = f.shape("x")
    size = each.group.size or tirx.max(channels, 1)

    def term(b: Expr, g: Expr, t: Expr, j: Expr) -> Expr:
        d = g * size + j
        return where(tirx.all(d >= 0, d < channels), f[each.summand][b, d, t], 0)

    f.sum(each.summed, [rows, (channels + size - 1) // size, length], [size], term)
    f.compute(name, tokens, lambda b, d, t: f[each.summed][b, d // size, t])


def elementwise(f: Assumptions, name: str, held: tuple[str, ...] = ()) -> None:
    """Check that the block `name` reads everything at its own element (b, d, t) alone.

    So must the blocks that it depends on. The check stops at the blocks `held`, whose values the
    template supplies from registers.
    """

    def index(source: str, axes: list[Expr]) -> list[Expr]:
        b, d, t = axes
        # By rank: a buffer has a value for each channel, for each token, or for both.
        return {1: [d], 2: [b, t], 3: axes}.get(len(f[source].shape), axes)

    sums = [each for each in f.needed([name], given=held) if each in f.group_sums]
    for block in (name, *(f.group_sums[each].summand for each in sums)):
        f.elementwise(block, (*held, *f.group_sums, *f.parts), index)


def assume_convolution(f: Assumptions, seen: Callable[..., Expr]) -> None:
    """Check every block up to z.

    `seen(b, d, t, back)` is the sample that a template gives token t, so many tokens back.
    """
    spec = f.spec
    each_tap = [*f.shape("x"), spec.width]
    for name, each in f.group_sums.items():
        _group_sum(f, name, each)
    # These blocks say whether a channel lies in any of some ranges.
    for name, parts in f.parts.items():
        f.compute(
            name,
            [f.number("D")],
            lambda d: tirx.any(*(tirx.all(d >= part.start, d < part.stop) for part in parts)),
        )
    if spec.formula.before.op == "operand":
        # The formula convolves x itself. Templates then take shortcuts that need u to be exactly
        # x: a step copies its bits into the state, and a GPU pads u by loading zeros for x.
        f.compute("u", f.shape("x"), lambda b, d, t: f.load("x", b, d, t))
    else:
        elementwise(f, "u")
    f.compute("window", each_tap, lambda b, d, t, k: seen(b, d, t, delay(f, k)))
    if taps := spec.formula.taps:
        f.compute(
            "token_tap",
            each_tap,
            lambda b, d, t, k: f.load(taps.name, b, t, d // head_size(f), tap_column(f, k)),
        )

    def z_reads(b: Expr, d: Expr, t: Expr, k: Expr) -> list[Expr]:
        token_tap = [f["token_tap"][b, d, t, k]] if taps else []
        return [f["weight"][d, k], f["window"][b, d, t, k], f["bias"][d], *token_tap]

    f.traced("z", each_tap, z_reads)
    # Templates compute the sum's start once for all tokens, and give the taps' terms no bias.
    for part, allowed in ((f.blocks["z"].init, True), (f.blocks["z"].body, False)):
        for load in loads_in(part):
            if (load.source.name == "bias") != allowed:
                raise MismatchError("z", f"a read of {load}", "the bias in its start alone")

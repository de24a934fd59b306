"""The convolution's blocks, as every causal template reads them.

A template holds samples, weights and operands in registers, and passes them in. The arithmetic on
them is traced from the definition.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..core.formula import CHANNELS, TAPS
from ..core.functions import expander
from ..core.spec import Spec
from ..core.terms import Group, in_order
from ..definitions.convolution import delay, stored_tap
from ..tracing.arithmetic import Precision, arithmetic
from ..tracing.program import Program
from ..tracing.reader import Known, Load, Reader
from ..tracing.statements import Variable, choose, loop
from ..tracing.tensors import Channels, Tensor
from ..tracing.values import Int, Value, maximum


@dataclass(frozen=True)
class Tap:
    """Tap number `base + offset`, where only `base` can be a run-time value."""

    spec: Spec
    base: Int
    offset: int

    @property
    def is_unrolled(self) -> bool:
        """Whether its number is known while tracing."""
        return isinstance(self.base, int)

    @property
    def index(self) -> Int:
        return self.base + self.offset

    @property
    def delay(self) -> Int:
        """How many tokens before the output's own its sample lies."""
        found: Int = delay(self.spec, self.index)
        return found

    @property
    def fixed_delay(self) -> int:
        """The delay of an unrolled tap."""
        assert isinstance(self.delay, int)
        return self.delay


@dataclass(frozen=True)
class TapLoop:
    """The taps, in a loop whose body holds `unroll` of them.

    They always come first to last, so that every kernel adds them up to the same bits.
    """

    spec: Spec
    unroll: int = 1

    @classmethod
    def unrolled(cls, spec: Spec) -> TapLoop:
        return cls(spec, spec.width)

    def __iter__(self) -> Iterator[Tap]:
        width, unroll = self.spec.width, self.unroll
        if unroll == width:
            yield from (Tap(self.spec, 0, k) for k in range(width))
            return
        for turn in loop(width // unroll):
            base = (turn * unroll).let("k")
            yield from (Tap(self.spec, base, j) for j in range(unroll))
        for k in loop(width - width % unroll, width):
            yield Tap(self.spec, k, 0)


# Gives what one tap multiplies: its weight, or the samples that it sees.
ByTap = Callable[[Tap], Value]


def _no_sums(value: Value, size: Int) -> Value:
    raise AssertionError("This part of a template is not for formulas with sums.")


@dataclass(frozen=True)
class Elements:
    """Some channels at some tokens, which are being computed together."""

    # Gives x, an operand or the residual there.
    load: Load
    first_channel: Value
    # Gives the sum of a value over each group of so many channels. The template does the adding.
    group_sum: Callable[[Value, Int], Value] = _no_sums
    # A range that holds these channels and that no part cuts, if one is known while tracing.
    among: range | None = None

    def may_be_in(self, tensor: Tensor) -> bool:
        return tensor.covers(self.first_channel, self.among) is not False


# Gives some channels' elements at a row and a token.
AtToken = Callable[[Value, Value], Elements]


def summed_groups(spec: Spec) -> set[Group]:
    """The groups of channels that the spec's formula sums over."""
    formula, expand = spec.formula, expander()
    terms = in_order(map(expand, [formula.before, *(tail.term for tail in formula.tails)]))
    return {term.value for term in terms if term.op == "sum"}


def widest_vector(spec: Spec, limit: int) -> int:
    """The most channels, a divisor of `limit`, that never straddle two parts or two groups."""
    sizes = (group.size for group in summed_groups(spec) if group.size)
    return math.gcd(limit, *sizes, *spec.formula.part_edges)


def has_ragged_groups(spec: Spec) -> bool:
    """Whether a part's groups, continued over all channels, would not tile them."""
    channels = spec.formula.channels or 0
    return any(g.offset or channels % (g.size or 1) for g in summed_groups(spec))


def precision_of(spec: Spec) -> Precision:
    """The cheapest exponential that keeps the accuracy rule, whatever is added afterwards.

    It is the same for forward, update and serving, whose outputs have the same bits.
    """
    if spec.fuse:
        return Precision.SINGLE
    if spec.op == "backward":
        return Precision.GRADIENT
    return Precision.EXACT if spec.dtype == "float16" else Precision.SINGLE


def is_rough_without_residual(spec: Spec) -> bool:
    """Whether the output then takes `Precision.HALF`. A residual can cancel the leading bits, which
    would expose so cheap an exponential."""
    is_plain = not spec.fuse and spec.op in ("forward", "update", "serving")
    return is_plain and spec.dtype == "bfloat16" and arithmetic().has_rough_exp


class Convolution:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.spec = spec = program.spec
        self.precision = precision_of(spec)
        self.x = Tensor(program, "x")
        self.weight = Tensor(program, "weight")
        self.bias = Tensor(program, "bias")
        taps = spec.formula.taps
        self.token_taps = Tensor(program, taps.name) if taps else None
        operands = [Tensor(program, o.name) for o in spec.formula.operands if o.axes != TAPS]
        self.per_channel = [tensor for tensor in operands if tensor.axes == CHANNELS]
        self.per_token = [self.x, *(tensor for tensor in operands if tensor.axes != CHANNELS)]
        # What u, the convolution's input, is made of.
        needed = program.definition.needed(["u"])
        self.inputs = [tensor for tensor in self.per_token if tensor.name in needed]
        self.input_has_sums = any(name in needed for name in program.definition.group_sums)
        self.input_is_x = spec.formula.before.op == "operand"

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self.program, result.name) for result in self.spec.formula.results]

    @property
    def residual(self) -> list[Tensor]:
        """A formula has none."""
        return [] if self.spec.fuse else [Tensor(self.program, "residual")]

    @property
    def head_size(self) -> Value:
        """How many adjacent channels share their per-token taps."""
        field = self.program.field
        return maximum(field("D") // maximum(field("heads"), 1), 1).let("head_size")

    def tap_offset(self, taps: Tensor, channel: Value, tap: Tap) -> Value:
        """Where per-token taps, or their gradient, have this one for row 0 and token 0."""
        return taps.offset(0, 0, channel // self.head_size, stored_tap(self.spec, tap.index))

    def reader(self, at: Elements, precision: Precision | None = None, **known: Known) -> Reader:
        """For the element-wise blocks."""
        definition = self.program.definition
        reader = Reader(self.program, known, at.load, precision or self.precision)

        def spread_sum(summand: str, group: Group) -> Value:
            return at.group_sum(reader.read(summand), group.size or self.program.field("D"))

        for name, each in definition.group_sums.items():
            reader.known[name] = functools.partial(spread_sum, each.summand, each.group)
        # The blocks that say whether a channel is within some parts.
        channel = at.among.start if at.among else at.first_channel
        for name in definition.parts:
            reader.known[name] = functools.partial(Reader(self.program).evaluate, name, channel)
        return reader

    def input(self, at: Elements) -> Value:
        u = self.reader(at).read("u")
        # A bare sum is one value for all the channels.
        return u.like(at.load(self.x)) if self.input_has_sums else u

    def start_of_z(self, load: Load) -> Value:
        """The bias, or zero."""
        return Reader(self.program, load=load, precision=self.precision).start("z")

    def bias_of(self, channels: Channels) -> Value:
        return self.start_of_z(channels.at(0, 0)).like(channels.zero())

    def add(self, block: str, total: Value, **factors: Value) -> Value:
        """A sum's next value, given all that its term reads."""
        return Reader(self.program, factors, precision=self.precision).add(block, total)

    def over_taps(self, block: str, taps: TapLoop, start: Value, **factors: ByTap) -> Value:
        """The sum `block`, with each buffer that it reads given tap by tap. `start` has the shape
        of the result."""

        def add_tap(total: Value, tap: Tap) -> Value:
            return self.add(block, total, **{name: of(tap) for name, of in factors.items()})

        if taps.unroll == self.spec.width:
            return functools.reduce(add_tap, taps, start)
        total = Variable(start)
        for tap in taps:
            total.set(add_tap(total.get(), tap))
        return total.get()

    def preactivation(
        self, taps: TapLoop, bias: Value, weight: ByTap, sample: ByTap, token_tap: ByTap | None
    ) -> Value:
        """z. `token_tap` is asked only if the formula has per-token taps."""
        more = {"token_tap": token_tap} if self.token_taps and token_tap else {}
        return self.over_taps("z", taps, bias, weight=weight, window=sample, **more)

    def results(self, z: Value, at: Elements, **known: Known) -> list[tuple[Tensor, Value]]:
        """Each output with its values, of which only those on its own channels count."""
        outputs = {
            number: [Tensor(self.program, result.name) for result in tail.results]
            for number, tail in enumerate(self.spec.formula.tails)
        }
        tails = [number for number in outputs if any(map(at.may_be_in, outputs[number]))]

        def read(precision: Precision, **more: Known) -> list[Value]:
            reader = self.reader(at, precision, z=z, **(known | more))
            return [reader.read(f"result{number}").like(z) for number in tails]

        if is_rough_without_residual(self.spec):
            # A plain kernel has one output.
            only = choose(
                self.residual[0].given,
                lambda: read(self.precision, has_residual=True)[0],
                lambda: read(Precision.HALF, has_residual=False)[0],
            )
            values = [only]
        else:
            values = read(self.precision)
        return [
            (output, value)
            for number, value in zip(tails, values, strict=True)
            for output in outputs[number]
            if at.may_be_in(output)
        ]

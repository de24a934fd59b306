"""The backward pass, as its templates see it.

An operand may have a value for each element, like x (`token_gradients`), or else for each token
(`position_gradients`) or each channel (`channel_gradients`). `dtaps` is the gradient of weights
that vary by token. The block `d{name}_each` is a gradient at each element, before any sum.
"""

from __future__ import annotations

import functools
import operator

from ..core.formula import POSITIONS
from ..tracing.arithmetic import arithmetic
from ..tracing.program import Program
from ..tracing.reader import Known, Reader
from ..tracing.statements import when
from ..tracing.tensors import Channels, Tensor
from ..tracing.values import Value
from .convolution import ByTap, Convolution, Elements, TapLoop
from .sequences import OnSequences


class Backward(OnSequences):
    """A channel has `sum_count` sums over its tokens: one for each tap, then one for each of
    `channel_gradients`, of which dbias is the first."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.convolution = convolution = Convolution(program)
        self.douts = [Tensor(program, f"d{result.name}") for result in self.spec.formula.results]
        self.dweight = Tensor(program, "dweight")
        self.dfinal = Tensor(program, "dfinal_states")
        self.dinitial = Tensor(program, "dinitial_states")

        def gradients_of(tensors: list[Tensor]) -> list[Tensor]:
            names = (f"d{tensor.name}" for tensor in tensors)
            return [Tensor(program, name) for name in names if name in program.fields.arguments]

        per_token = gradients_of(convolution.per_token)
        self.token_gradients = [tensor for tensor in per_token if tensor.is_like_x]
        self.position_gradients = [tensor for tensor in per_token if tensor.axes == POSITIONS]
        self.channel_gradients = gradients_of([convolution.bias, *convolution.per_channel])
        self.dtaps = gradients_of([convolution.token_taps])[0] if convolution.token_taps else None
        self.sum_count = self.spec.width + len(self.channel_gradients)
        # The gradients of x and of the operands, which follow from du.
        self._from_du = [*per_token, *self.channel_gradients[1:]]
        blocks = [f"{tensor.name}_each" for tensor in self._from_du]
        self.operands_need_z = "z" in program.definition.needed(blocks, given=["du"])

    def _reader(self, at: Elements, **known: Known) -> Reader:
        """`at.load` must give zeros for a part's dout on other channels."""

        def upstream(names: list[str]) -> Value:
            douts = filter(at.may_be_in, (Tensor(self.program, name) for name in names))
            loaded = [at.load(dout) for dout in douts]
            return functools.reduce(operator.add, loaded) if loaded else arithmetic().zero()

        for number, tail in enumerate(self.spec.formula.tails):
            names = [f"d{result.name}" for result in tail.results]
            known[f"upstream{number}"] = functools.partial(upstream, names)
        return self.convolution.reader(at, None, **known)

    def g(self, z: Known, at: Elements) -> Value:
        """For tokens that are not padding."""
        return self._reader(at, z=z).read("dz")

    def du(
        self, taps: TapLoop, like: Value, weight: ByTap, viewer_g: ByTap, viewer_tap: ByTap
    ) -> Value:
        """Without the gradient of the final states. A tap's *viewer* is the token that sees this
        sample through it. `viewer_tap` is asked only if the formula has per-token taps."""
        zero = arithmetic().zero().like(like)
        more = {"du_tap": viewer_tap} if self.dtaps else {}
        return self.convolution.over_taps(
            "du_sum", taps, zero, weight=weight, du_window=viewer_g, **more
        )

    def add_to_weight(self, total: Value, g: Value, u: Value) -> Value:
        return self.convolution.add("dweight_sum", total, g=g, window=u)

    def add_to_bias(self, total: Value, g: Value) -> Value:
        return self.convolution.add("dbias_sum", total, g=g)

    def add_to_operand(self, tensor: Tensor, total: Value, terms: Value) -> Value:
        return self.convolution.add(f"{tensor.name}_sum", total, **{f"{tensor.name}_terms": terms})

    def operand_gradients(self, du: Value, z: Value | None, at: Elements) -> dict[str, Value]:
        """By the name of the gradient: its value at each element, before any sum over them."""
        reader = self._reader(at, du=du) if z is None else self._reader(at, du=du, z=z)
        return {t.name: reader.read(f"{t.name}_each").like(du) for t in self._from_du}

    def store_sum(self, channels: Channels, number: Value, total: Value) -> None:
        """Store the finished sum `number` of these channels in the gradient that it belongs to."""
        total, width = total.cast(arithmetic().dtype), self.spec.width
        with when(number < width):
            channels.store(self.dweight, 0, number, total)
        for place, tensor in enumerate(self.channel_gradients, width):
            with when(number.eq(place) & tensor.given):
                channels.store(tensor, 0, 0, total)

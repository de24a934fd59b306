"""Reading a definition's blocks into traced code.

A template names a block, and says what it holds already. The rest comes from the definition.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from ..core.signatures import FLAGS, INDEX
from .arithmetic import Precision, add_halves, arithmetic
from .program import Program
from .statements import Memory, Variable, choose, loop, when
from .tensors import Channels, Tensor
from .values import Condition, Int, Trace, Value, ceil_div, constant, maximum, minimum, select

Load = Callable[[Tensor], Value]
# A block's index. Where it is the channel, several may be read together.
Index = Value | int | Channels
Known = Value | int | Callable[[], Value | int]
# The most terms that are summed in float32. A longer sum would break the accuracy rule.
_SHORT_SUM = 128


class NotSuppliedError(AssertionError):
    def __init__(self, what: str) -> None:
        super().__init__(f"The definition reads {what}, which the template does not supply.")


def _floor_divide(a: Value, b: Any) -> Value:
    return select(a % b < 0, a // b - 1, a // b)


# What each node does to plain numbers, and to traced values where that differs.
_BINARY: dict[type, tuple[Callable[..., Any], ...]] = {
    tirx.Add: (operator.add,),
    tirx.Sub: (operator.sub,),
    tirx.Mul: (operator.mul,),
    tirx.Div: (operator.truediv,),
    tirx.FloorDiv: (operator.floordiv, _floor_divide),
    tirx.FloorMod: (operator.mod, lambda a, b: select(a % b < 0, a % b + b, a % b)),
    tirx.Min: (min, minimum),
    tirx.Max: (max, maximum),
    tirx.LT: (operator.lt,),
    tirx.LE: (operator.le,),
    tirx.GT: (operator.gt,),
    tirx.GE: (operator.ge,),
    tirx.EQ: (operator.eq, Value.eq),
    tirx.NE: (operator.ne, Value.ne),
}


def _is_call(expr: Any, name: str) -> bool:
    return isinstance(expr, ir.Call) and expr.op.name.endswith(f".{name}")


def _is_real(expr: Any) -> bool:
    return "float" in str(expr.ty.dtype)


class Reader:
    """Evaluates blocks, by tracing their expressions and those of the blocks that they read.

    `known` has blocks, tensors and scalars that the caller holds already, whatever their indices:
    a value, or a function that traces one. `load` does the same for any other floating-point
    argument. `indexed` has functions of the indices instead. A block can be read without indices if
    it reads nothing else, and all at its own place.

    What a reader has traced once it uses again, so memory that it reads must not change meanwhile.
    """

    def __init__(
        self,
        program: Program,
        known: Mapping[str, Known] | None = None,
        load: Load | None = None,
        precision: Precision = Precision.SINGLE,
        indexed: Mapping[str, Callable[..., Value]] | None = None,
    ) -> None:
        self.program = program
        self.blocks = program.definition.blocks
        self.known = dict(known or {})
        self.load = load
        self.precision = precision
        self.indexed = indexed or {}
        # By key: what keeps the key's objects alive, the scope of its tracing, and the result.
        self._traced: dict[object, tuple[object, list[Any], Any]] = {}
        for name in (*self.known, *self.indexed):
            spellings = {name, name.removeprefix("has_")}
            if name not in self.blocks and spellings.isdisjoint(program.fields.names):
                raise KeyError(f"{program.spec.op} has no block, argument or size named {name}")

    def evaluate(self, name: str, *indices: Index) -> Value | int:
        """A plain number where the element is known while tracing."""
        found: Value | int = self._element(name, lambda: indices)
        return found

    def read(self, name: str, *indices: Index) -> Value:
        found = self.evaluate(name, *indices)
        return constant(found, "bool" if isinstance(found, bool) else "int64")

    def given(self, name: str) -> Condition:
        """Whether the call has the optional tensor `name`."""
        found: Condition = self._parameter(f"has_{name}")
        return found

    def start(self, name: str) -> Value:
        """What a sum starts from."""
        return constant(self._trace(self.blocks[name].init.value, {}))

    def add(self, name: str, total: Value) -> Value:
        """A sum's next value: `total` and one more term, whose factors are known."""
        return constant(self._trace(self.blocks[name].body.value, {name: total}))

    def extents(self, name: str) -> list[Value]:
        """The sizes of a block's spatial axes."""
        return [constant(self._trace(axis.dom.extent, {})) for axis in self._axes(name)[0]]

    def counts(self, name: str) -> list[Int]:
        """The sizes of a sum's reduction axes."""
        return [self._trace(axis.dom.extent, {}) for axis in self._axes(name)[1]]

    def term(self, name: str, *indices: Index) -> Value:
        """One term of a sum, at its spatial and then its reduction indices."""
        return constant(self._trace(self.blocks[name].body.value.b, self._bind(name, indices)))

    def writes(self, name: str, *indices: Index) -> Condition:
        """Whether the block that writes the argument `name` does so at this point."""
        statement = self.blocks[name].body
        is_guarded = isinstance(statement, tirx.IfThenElse)
        return self._trace(statement.condition, self._bind(name, indices)) if is_guarded else True

    def write(self, name: str, *indices: Int) -> None:
        """Run the block that writes the argument `name`, at one point."""
        statement, scope = self.blocks[name].body, self._bind(name, indices)
        with when(self.writes(name, *indices)):
            store = statement.then_case if isinstance(statement, tirx.IfThenElse) else statement
            # Storing rounds, so the cast is left to it.
            cast = isinstance(store.value, tirx.Cast)
            value = constant(self._trace(store.value.value if cast else store.value, scope))
            at = [self._trace(index, scope) for index in store.indices]
            self._put(Tensor(self.program, name), at, value)

    # The generic schedule's reader does these four for vectors of channels.

    def _get(self, tensor: Tensor, indices: Sequence[Any]) -> Value:
        return tensor.get(indices)

    def _put(self, tensor: Tensor, indices: Sequence[Any], value: Value) -> None:
        tensor.put(indices, value)

    def _turns(self, count: Int) -> Iterator[Int]:
        return loop(count)

    def _choose(
        self, condition: Value, yes: Callable[[], Value], no: Callable[[], Value], is_real: bool
    ) -> Value:
        return choose(condition, yes, no)

    def _nest(self, counts: Sequence[Int]) -> Iterator[list[Int]]:
        for i in self._turns(counts[0]):
            yield from ([i, *rest] for rest in (self._nest(counts[1:]) if counts[1:] else [[]]))

    def _axes(self, name: str) -> tuple[list[Any], list[Any]]:
        axes = list(self.blocks[name].iter_vars)
        spatial = sum(axis.iter_type == tirx.IterVar.DataPar for axis in axes)
        return axes[:spatial], axes[spatial:]

    def _bind(self, name: str, indices: Sequence[Index]) -> dict[Any, Any]:
        pairs = zip(self.blocks[name].iter_vars, indices, strict=False)
        return {axis.var.__chandle__(): index for axis, index in pairs}

    def _once(self, key: object, anchor: object, trace: Callable[[], Any]) -> Any:
        """`anchor` keeps alive whatever `key` has the identity of."""
        scopes = Trace.current().scopes
        if key not in self._traced or not any(s is self._traced[key][1] for s in scopes):
            self._traced[key] = anchor, scopes[-1], trace()
        return self._traced[key][2]

    def _element(self, name: str, indices: Callable[[], Sequence[Any]]) -> Any:
        if name in self.known:
            found = self.known[name]
            return self._once(name, None, found) if callable(found) else found
        argument = self.program.fields.arguments.get(name)
        if argument and self.load and argument.kind not in (INDEX, FLAGS):
            load = self.load
            return self._once(name, None, lambda: load(Tensor(self.program, name)))
        at = indices()
        if not at and (argument or name in self.indexed or self._axes(name)[1]):
            raise NotSuppliedError(f"the elements of {name}")

        def trace() -> Any:
            if name in self.indexed:
                return self.indexed[name](*at)
            if argument:
                return self._get(Tensor(self.program, name), at)
            return self._evaluate(name, at)

        return self._once((name, *(i if isinstance(i, int) else (id(i),) for i in at)), at, trace)

    def _evaluate(self, name: str, indices: Sequence[Index]) -> Any:
        block = self.blocks[name]
        _, reduced = self._axes(name)
        scope = self._bind(name, indices)
        if not reduced:
            found = self._trace(block.body.value, scope)
            is_named = not isinstance(found, Value) or "float" in found.dtype
            return found if is_named else found.let(name)
        counts = [self._trace(axis.dom.extent, scope) for axis in reduced]
        start = constant(self._trace(block.init.value, scope) if block.init else 0)
        for index in indices:
            if not isinstance(index, int) and _is_real(block.body.value):
                start = start.like(index.zero() if isinstance(index, Channels) else index)
        if any(each.summed == name for each in self.program.definition.group_sums.values()):
            return start + self._group_sum(name, indices, counts[0])
        is_short = len(counts) == 1 and isinstance(counts[0], int) and counts[0] <= _SHORT_SUM
        in_float64 = "float" in start.dtype and not is_short
        total = Variable(start.cast("float64") if in_float64 else start)
        for turns in self._nest(counts):
            if in_float64:
                total.add(self.term(name, *indices, *turns).cast("float64"))
            else:
                scope = self._bind(name, [*indices, *turns])
                total.set(self._trace(block.body.value, scope | {name: total.get()}))
        return total.get().cast(start.dtype)

    def _group_sum(self, name: str, indices: Sequence[Index], count: Int) -> Value:
        """In the order that the templates' vectors give it."""
        order, zero = arithmetic().sum_order, arithmetic().zero()
        partials = Memory.allocate(zero.dtype, order.partials, "partials")
        for number in range(order.partials):
            partials.store(number, zero)
        for run in loop(ceil_div(count, order.run)):
            total = Variable(zero)
            for j in loop(run * order.run, minimum((run + 1) * order.run, count)):
                total.add(self.term(name, *indices, j))
            own = (run % order.partials).let()
            partials.store(own, partials.load(own) + total.get())
        return add_halves([partials.load(number) for number in range(order.partials)])

    def _trace(self, expr: Any, scope: dict[Any, Any]) -> Any:
        """A Value, a Channels, or a plain number where that is known already."""
        key = expr.__chandle__(), id(scope)
        return self._once(key, (expr, scope), lambda: self._translate(expr, scope))

    def _translate(self, expr: Any, scope: dict[Any, Any]) -> Any:
        def traced(inner: Any) -> Any:
            found = self._trace(inner, scope)
            return found.first if isinstance(found, Channels) else found

        maths = arithmetic()
        if isinstance(expr, tirx.IntImm):
            return bool(expr.value) if str(expr.ty.dtype) == "bool" else int(expr.value)
        if isinstance(expr, tirx.FloatImm):
            return constant(float(expr.value), maths.dtype)
        if isinstance(expr, ir.Var):
            found = scope.get(expr.__chandle__())
            return self._parameter(expr.name) if found is None else found
        if isinstance(expr, ir.TensorLoad):
            return self._load(expr, scope)
        if isinstance(expr, tirx.Cast):
            return _converted(expr, traced(expr.value))
        if isinstance(expr, (tirx.And, tirx.Or)):
            # True decides an Or, and False an And.
            deciding = isinstance(expr, tirx.Or)
            a = traced(expr.a)
            if a is deciding or (b := traced(expr.b)) is deciding:
                return deciding
            return a | b if deciding else a & b
        if isinstance(expr, tirx.Not):
            return not a if isinstance(a := traced(expr.a), bool) else ~a
        if isinstance(expr, tirx.Select) or _is_call(expr, "if_then_else"):
            return self._conditional(expr, traced)
        if isinstance(expr, ir.Call):
            function = getattr(maths, expr.op.name.rpartition(".")[2])
            return maths.unfused(function(traced(expr.args[0]), self.precision))
        if _is_real(expr) and (fused := self._fused(expr, traced)) is not None:
            return fused
        a, b = traced(expr.a), traced(expr.b)
        if _is_real(expr) and isinstance(expr, tirx.Mul):
            return maths.unfused(constant(a) * b)
        ways = _BINARY[type(expr)]
        if not isinstance(a, Value) and not isinstance(b, Value):
            return ways[0](a, b)
        return ways[-1](constant(a), b)

    def _load(self, expr: Any, scope: dict[Any, Any]) -> Any:
        name = expr.source.name
        if name in scope:
            return scope[name]
        # A block that is read without indices reads others without them.
        if any(not isinstance(key, str) for key in scope):
            return self._element(name, lambda: [self._trace(i, scope) for i in expr.indices])
        is_factor = bool(scope) and name in self.known
        if not is_factor and not all(isinstance(index, ir.Var) for index in expr.indices):
            raise NotSuppliedError(f"{name} at another place")
        return self._element(name, lambda: ())

    def _parameter(self, name: str) -> Any:
        if name in self.known:
            return self.known[name]
        if name.removeprefix("has_") not in self.program.fields.names:
            raise NotSuppliedError(f"the index {name}")
        if name not in self.program.fields.names:
            return Tensor(self.program, name.removeprefix("has_")).given
        return self.program.field(name)

    def _conditional(self, expr: Any, traced: Callable[[Any], Any]) -> Any:
        eager = isinstance(expr, tirx.Select)
        test, yes, no = (expr.condition, expr.true_value, expr.false_value) if eager else expr.args
        if isinstance(condition := traced(test), bool):
            return traced(yes if condition else no)

        def side(inner: Any) -> Value:
            return constant(traced(inner), str(expr.ty.dtype))

        if eager:
            return select(condition, side(yes), side(no))
        return self._choose(condition, lambda: side(yes), lambda: side(no), _is_real(expr))

    def _fused(self, expr: Any, traced: Callable[[Any], Any]) -> Value | None:
        """Two operations that the hardware does as one."""
        maths, a, b = arithmetic(), expr.a, expr.b
        if isinstance(expr, tirx.Add) and tirx.Mul in (type(a), type(b)):
            product, rest = (b, a) if isinstance(b, tirx.Mul) else (a, b)
            return maths.fma(traced(product.a), traced(product.b), traced(rest))
        if isinstance(expr, tirx.Sub) and isinstance(b, tirx.Mul):
            return maths.fma(traced(b.a) * -1.0, traced(b.b), traced(a))
        if isinstance(expr, tirx.Mul) and _is_call(b, "sigmoid") and b.args[0].same_as(a):
            return maths.unfused(maths.sigmoid(traced(a), self.precision, times=traced(a)))
        return None


def _converted(cast: Any, value: Any) -> Any:
    maths, dtype = arithmetic(), str(cast.ty.dtype)
    if not _is_real(cast):
        return value.cast(dtype) if isinstance(value, Value) else int(value)
    # Traced values keep the type of the arithmetic, so a narrower one only rounds them.
    if _is_real(cast.value) and dtype != maths.dtype:
        return maths.rounded(value, dtype)
    return value.cast(maths.dtype)

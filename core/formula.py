"""The element-wise parts around a convolution, from a formula such as `c * conv(b * x)`.

A formula is parsed and never evaluated. `definitions/elementwise.py` turns it into TensorIR.
"""

from __future__ import annotations

import ast
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from .errors import InvalidTypeError, InvalidValueError

MAX_LENGTH, MAX_DEPTH, MAX_CALL_DEPTH, MAX_OPERANDS = 500, 32, 5, 8
MAX_RESULTS = 8
# What generated code and signatures call a formula's operands and its results.
OPERAND_NAMES = tuple(f"operand{number}" for number in range(MAX_OPERANDS))
RESULT_NAMES = ("out", *(f"out{number}" for number in range(1, MAX_RESULTS)))


def _at_least(m: Any, v: Any, low: Any) -> Any:
    """NaN if either is. Only a NaN fails `low <= low`, so a constant bound pays nothing for it."""
    return m.where(low <= low, m.where(v < low, low, v), low)


def _at_most(m: Any, v: Any, high: Any) -> Any:
    return m.where(high <= high, m.where(v > high, high, v), high)


# Each function, in terms of the primitives `m`. Kernels and their gradients follow from a row.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "silu": lambda m, v: v * m.sigmoid(v),
    "sigmoid": lambda m, v: m.sigmoid(v),
    "tanh": lambda m, v: m.tanh(v),
    "exp": lambda m, v: m.exp(v),
    "relu": lambda m, v: m.where(v <= 0, 0, v),
    "gelu": lambda m, v: v * (m.erf(v * 0.5**0.5) * 0.5 + 0.5),
    "gelu_tanh": lambda m, v: v * m.sigmoid(v * (v * v * 0.07135481627260025 + 1.5957691216057308)),
    "softplus": lambda m, v: m.where(v > 0, v, 0) + m.log1p(m.exp(m.where(v > 0, -v, v))),
    "clamp": lambda m, v, low, high: _at_most(m, _at_least(m, v, low), high),
}
# The derivative of each primitive but `where`, from its argument and its result.
SLOPES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "sigmoid": lambda m, v, y: y - y * y,
    "exp": lambda m, v, y: y,
    "tanh": lambda m, v, y: 1 - y * y,
    "erf": lambda m, v, y: m.exp(-v * v) * (2 / math.sqrt(math.pi)),
    "log1p": lambda m, v, y: 1 / (1 + v),
}

# An operand's axes, by its subscript.
TOKENS, CHANNELS, POSITIONS = ("B", "D", "L"), ("D",), ("B", "L")
_SUBSCRIPTS = {"d": CHANNELS, "t": POSITIONS}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
# As a paper or a word processor has them.
_TYPESET = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{MULTIPLICATION SIGN}\N{ASTERISK OPERATOR}\N{DOT OPERATOR}"
    "\N{CIRCLED DOT OPERATOR}\N{DIVISION SIGN}",
    "--****/",
)
# What may stand before a function's name, as it does in a PyTorch model.
_MODULES = ("", "torch", "F", "nn.functional", "torch.nn.functional")
_NUMBER = re.compile(r"(?<!\w)(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][+-]?\d+)?")
# Operands are passed by keyword, beside these arguments.
_TAKEN = """self weight bias out dout activation residual dilation seq_idx cu_seqlens lengths
initial_states return_final_states final_states_out dfinal_states conv_state cache_seqlens
conv_state_indices final_state_out conv_states query_start_loc cache_indices has_initial_state
num_accepted_tokens num_computed_tokens block_idx_first_scheduled_token initial_state_idx
block_idx_last_scheduled_token block_size pad_slot_id null_block_id right_aligned start_empty
zero_first retrieve_next_token retrieve_next_sibling retrieve_parent_token intermediate_conv_window
intermediate_state_indices"""


@dataclass(frozen=True)
class Term:
    """`op` is an operator, a function, `conv`, or `number` or `operand` with its `value`."""

    op: str
    args: tuple[Term, ...] = ()
    value: float | str = 0.0

    def walk(self) -> Iterator[Term]:
        yield self
        for arg in self.args:
            yield from arg.walk()


@dataclass(frozen=True)
class Operand:
    """`label` is the user's name for it. Generated code knows it only as `name`."""

    label: str
    name: str
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    """`before` is what the convolution takes. `after` has its result as the leaf `conv`."""

    text: str
    before: Term
    after: Term
    # All but x.
    operands: tuple[Operand, ...]


class _Parser:
    def __init__(self, text: str) -> None:
        # Spacing does not matter, so line breaks are spaces too.
        self.text = "".join(" " if c.isspace() else c for c in text).strip().translate(_TYPESET)
        self.operands = {"x": Operand("x", "x", TOKENS)}
        self.before: Term | None = None
        self.convolutions = 0

    def refuse(self, where: ast.expr | int, problem: str) -> NoReturn:
        if not isinstance(where, int):
            where = len(self.text.encode()[: where.col_offset].decode())
        shown = "".join(c if c.isprintable() else "?" for c in self.text)
        raise InvalidValueError(
            f"The formula has {problem}, at column {where + 1}:\n  {shown}\n  {' ' * where}^"
        ) from None

    def parse(self) -> Formula:
        for column, character in enumerate(self.text):
            if character in "#\\" or not character.isprintable():
                self.refuse(column, f"the character {character!r}; expected an expression")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(self.text, mode="eval").body
        except SyntaxError as error:
            column = min((error.offset or len(self.text) + 1) - 1, len(self.text))
            self.refuse(column, f"a syntax error ({error.msg}); expected a Python expression")
        except (RecursionError, MemoryError):
            self.refuse(0, f"too deep a nesting; expected at most {MAX_DEPTH} levels")
        after = self.term(tree, 0, 0)
        if self.before is None:
            self.refuse(0, "no conv(…); expected exactly one")
        return Formula(ast.unparse(tree), self.before, after, tuple(self.operands.values())[1:])

    def term(self, node: ast.expr, depth: int, calls: int) -> Term:
        if depth > MAX_DEPTH or calls > MAX_CALL_DEPTH:
            limits = f"{MAX_DEPTH} levels, and {MAX_CALL_DEPTH} of calls"
            self.refuse(node, f"too deep a nesting; expected at most {limits}")

        def inner(*nodes: ast.expr) -> tuple[Term, ...]:
            return tuple(self.term(n, depth + 1, calls + isinstance(node, ast.Call)) for n in nodes)

        match node:
            case ast.Constant(int() | float() as number) if not isinstance(number, bool):
                if number > 3.4e38:
                    self.refuse(node, "a number beyond float32; expected at most 3.4e38")
                return Term("number", value=float(number))
            case ast.Name(label):
                return self.operand(node, label, TOKENS)
            case ast.Subscript(ast.Name(label), ast.Name("d" | "t" as subscript)):
                return self.operand(node, label, _SUBSCRIPTS[subscript])
            case ast.Subscript():
                self.refuse(node, "an unknown subscript; expected name[d] or name[t]")
            case ast.UnaryOp(ast.UAdd(), value):
                return inner(value)[0]
            case ast.UnaryOp(ast.USub(), value):
                return Term("*", (Term("number", value=-1.0), *inner(value)))
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return Term(_OPERATORS[type(operator)], inner(left, right))
            case ast.Call(ast.Name() | ast.Attribute()):
                name = self.function(node)
                if name != "conv":
                    return Term(name, inner(*node.args))
                (self.before,) = inner(*node.args)
                if Term("operand", value="x") not in self.before.walk():
                    self.refuse(node, "a conv(…) without x; expected x in what it convolves")
                return Term("conv")
        found = ast.get_source_segment(self.text, node)
        self.refuse(node, f"{found!r}; expected a number, a name, + - * / or a function call")

    def function(self, node: ast.Call) -> str:
        """The name of the function that `node` calls. The tree gets it in this spelling."""
        written = ast.unparse(node.func)
        module, _, name = written.rpartition(".")
        name = name.lower()
        if module not in _MODULES or (name != "conv" and name not in FUNCTIONS):
            self.refuse(node, f"the function {written!r}; expected conv, {', '.join(FUNCTIONS)}")
        node.func = ast.Name(name)
        count = 1 if name == "conv" else FUNCTIONS[name].__code__.co_argcount - 1
        if node.keywords or len(node.args) != count:
            self.refuse(node, f"a bad call of {name}; expected {count} positional argument(s)")
        self.convolutions += name == "conv"
        if self.convolutions > 1:
            self.refuse(node, "a second conv(…); expected exactly one")
        return name

    def operand(self, node: ast.expr, label: str, axes: tuple[str, ...]) -> Term:
        if label == "conv" or label in FUNCTIONS:
            self.refuse(node, f"the function {label} without arguments; expected {label}(…)")
        if label in _TAKEN.split():
            self.refuse(node, f"an operand named {label}, as an argument is; expected another name")
        fresh = Operand(label, f"operand{len(self.operands) - 1}", axes)
        operand = self.operands.setdefault(label, fresh)
        if operand.axes != axes:
            self.refuse(node, f"{label} in a second shape; expected the shape {operand.axes}")
        if len(self.operands) > MAX_OPERANDS + 1:
            self.refuse(node, f"too many operands; expected at most {MAX_OPERANDS} beside x")
        return Term("operand", value=operand.name)


def _check_length(text: str) -> None:
    """A number counts as one character, since its canonical spelling may be longer."""
    if (length := len("".join(_NUMBER.sub("0", text).split()))) > MAX_LENGTH:
        raise InvalidValueError(
            f"The formula has {length} characters besides spaces, with each number as one; "
            f"expected at most {MAX_LENGTH}."
        )


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    _check_length(text)
    formula = _Parser(text).parse()
    # Every later call parses this text, in which Python may have spelt out a name's ligatures.
    _check_length(formula.text)
    return formula


def parse(text: object) -> Formula:
    if not isinstance(text, str):
        raise InvalidTypeError(f"The formula is {type(text).__name__}; expected a str.")
    return _parse(text)

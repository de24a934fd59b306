"""From a formula's text to its terms. The text is parsed as Python, and never evaluated."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import math
import operator
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from .errors import InvalidTypeError, InvalidValueError
from .formula import (
    CHANNELS,
    HEADS,
    MAX_OPERANDS,
    MAX_RESULTS,
    POSITIONS,
    RESULT_NAMES,
    ROWS,
    TAPS,
    TOKENS,
    Formula,
    Operand,
    Result,
)
from .functions import FUNCTIONS, RESERVED
from .terms import CONV, Group, Term, in_order, make, number, operand

MAX_LENGTH = 1000
MAX_DEPTH = 32
MAX_CALL_DEPTH = 5
MAX_EXPONENT = 64
MAX_CHANNELS = 1 << 24

_SUBSCRIPTS = {"d": CHANNELS, "t": POSITIONS, "t, h": HEADS, "b, d": ROWS}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_COMPARISONS = {ast.Lt: "less", ast.Gt: "less", ast.LtE: "at_most", ast.GtE: "at_most"}
_ON_NUMBERS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# As a paper or a word processor has them.
_TYPESET = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{MULTIPLICATION SIGN}\N{ASTERISK OPERATOR}\N{DOT OPERATOR}"
    "\N{CIRCLED DOT OPERATOR}\N{DIVISION SIGN}",
    "--****/",
)
# What may stand before a function's name, as it does in a PyTorch model.
_MODULES = ("", "torch", "F", "nn.functional", "torch.nn.functional")
# PyTorch's functions of these names take an axis or a shape, where ours take numbers of channels.
_UNLIKE_PYTORCH = ("sum", "mean", "rms_norm", "layer_norm", "split")
_NUMBER = re.compile(r"(?<!\w)(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][+-]?\d+)?")
# Operands are passed by keyword, beside these arguments.
_TAKEN = """self weight bias out dout activation residual dilation seq_idx cu_seqlens lengths
initial_states return_final_states final_states_out dfinal_states conv_state cache_seqlens
conv_state_indices final_state_out conv_states query_start_loc cache_indices has_initial_state
num_accepted_tokens num_computed_tokens block_idx_first_scheduled_token initial_state_idx
block_idx_last_scheduled_token block_size pad_slot_id null_block_id right_aligned start_empty
zero_first retrieve_next_token retrieve_next_sibling retrieve_parent_token intermediate_conv_window
intermediate_state_indices"""


def _has_assignment(text: str) -> bool:
    depth = 0
    for token in re.findall(r"[=<>!]=|[=()]", text):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == "=" and depth == 0:
            return True
    return False


def _length(text: str) -> int:
    """A number counts as one character, since its canonical spelling may be longer. So do the
    separators of statements, which it adds."""
    counted = "".join(_NUMBER.sub("0", text).replace(";", "").split())
    return len(counted) - len("detach()") * text.count("detach(")


class _Source:
    """The text, in lines, and errors that point into it."""

    def __init__(self, text: str) -> None:
        self.has_statements = _has_assignment(text)
        lines = text.splitlines() if self.has_statements else [text]
        spaced = ("".join(" " if c.isspace() else c for c in line) for line in lines)
        self.lines = [line.strip().translate(_TYPESET) for line in spaced]

    def refuse(self, node: ast.expr | ast.stmt | ast.keyword, problem: str) -> NoReturn:
        before = self.lines[node.lineno - 1].encode()[: node.col_offset]
        self.refuse_at(node.lineno - 1, len(before.decode()), problem)

    def refuse_at(self, line: int, column: int, problem: str) -> NoReturn:
        shown = "".join(c if c.isprintable() else "?" for c in self.lines[line])
        place = f"line {line + 1}, " if len(self.lines) > 1 else ""
        raise InvalidValueError(
            f"The formula has {problem}, at {place}column {column + 1}:\n"
            f"  {shown}\n  {' ' * column}^"
        ) from None

    def statements(self) -> list[ast.stmt]:
        for line, text in enumerate(self.lines):
            for column, character in enumerate(text):
                if character == "\\" or not character.isprintable():
                    problem = f"the character {character!r}; expected an expression"
                    self.refuse_at(line, column, problem)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if self.has_statements:
                    return ast.parse("\n".join(self.lines)).body
                body = ast.parse(self.lines[0], mode="eval").body
                return [ast.copy_location(ast.Expr(body), body)]
        except SyntaxError as error:
            line = min(max(error.lineno or 1, 1), len(self.lines)) - 1
            end = len(self.lines[line])
            column = min(max(error.offset or end + 1, 1) - 1, end)
            problem = f"a syntax error ({error.msg}); expected a Python expression"
            self.refuse_at(line, column, problem)
        except (RecursionError, MemoryError):
            self.refuse_at(0, 0, f"too deep a nesting; expected at most {MAX_DEPTH} levels")


@dataclass(frozen=True)
class _Value:
    """What an expression comes to. `channels` is None if it has all of them."""

    term: Term
    channels: range | None = None
    depth: int = 0


def _spelt(node: ast.expr) -> str:
    """Python versions differ in whether they put a tuple in parentheses."""
    if isinstance(node, ast.Tuple):
        return ", ".join(map(ast.unparse, node.elts)) + ("," if len(node.elts) == 1 else "")
    return ast.unparse(node)


@functools.lru_cache(maxsize=256)
def _constant(term: Term) -> float | None:
    if term.op == "number":
        return float(term.value)
    args = [_constant(arg) for arg in term.args]
    if term.op not in (*_ON_NUMBERS, "**") or args[0] is None or None in args:
        return None
    try:
        return math.pow(args[0], term.value) if term.op == "**" else _ON_NUMBERS[term.op](*args)
    except (ArithmeticError, ValueError):
        return math.nan


class _Parser:
    def __init__(self, text: str) -> None:
        self.source = _Source(text)
        self.refuse = self.source.refuse
        self.operands = {"x": Operand("x", "x", TOKENS)}
        self.names: dict[str, _Value] = {}
        self.has_conv = False
        self.before: Term | None = None
        self.taps: Operand | None = None
        self.newest_tap_first = False
        self.ahead = 0
        self.channels: int | None = None
        # Each size of a group of all the channels, and where it is written.
        self.group_sizes: dict[int, ast.expr] = {}

    def parse(self) -> Formula:
        *assignments, last = self.source.statements()
        spelt = [self.assign(statement) for statement in assignments]
        if not isinstance(last, ast.Expr):
            self.refuse(last, "no result; expected an expression as its last statement")
        values, is_tuple = self.values(last.value)
        if not 1 <= len(values) <= MAX_RESULTS:
            self.refuse(last, f"{len(values)} results; expected 1 to {MAX_RESULTS}")
        if self.before is None:
            self.source.refuse_at(0, 0, "no conv(…); expected exactly one")
        if CONV not in in_order(value.term for value in values):
            self.refuse(last, "no result that uses conv(…); expected at least one")
        for size, node in self.group_sizes.items():
            if self.channels and self.channels % size:
                self.refuse(node, f"groups of {size}; expected a divisor of {self.channels}")
        text = "; ".join([*spelt, _spelt(last.value)])
        named = zip(RESULT_NAMES, values, strict=False)
        return Formula(
            text=text,
            before=self.before,
            results=tuple(Result(name, value.term, value.channels) for name, value in named),
            operands=tuple(self.operands.values())[1:],
            is_tuple=is_tuple,
            taps=self.taps,
            newest_tap_first=self.newest_tap_first,
            ahead=self.ahead,
            channels=self.channels,
            channel_multiple=math.lcm(*self.group_sizes),
        )

    def assign(self, statement: ast.stmt) -> str:
        """Returns the statement's canonical text."""
        if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
            self.refuse(statement, "a statement that is no assignment; expected name = …")
        (target,) = statement.targets
        values, is_tuple = self.values(statement.value)
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        if len(names) != len(values) or is_tuple != isinstance(target, ast.Tuple):
            self.refuse(target, f"{len(names)} name(s); expected {len(values)}, one for each value")
        for name, value in zip(names, values, strict=True):
            if not isinstance(name, ast.Name) or name.id in RESERVED:
                self.refuse(name, f"an assignment to {ast.unparse(name)}; expected a name")
            self.names[name.id] = value
        return f"{_spelt(target)} = {_spelt(statement.value)}"

    def values(self, node: ast.expr) -> tuple[list[_Value], bool]:
        """A statement's right side, and whether it is a tuple."""
        if isinstance(node, ast.Tuple):
            return [self.value(element, 0, 0) for element in node.elts], True
        if isinstance(node, ast.Call) and self.function_name(node) == "split":
            return self.split(node), True
        return [self.value(node, 0, 0)], False

    def value(self, node: ast.expr, depth: int, calls: int) -> _Value:
        """`depth` counts the expressions around `node`, and `calls` those that are calls."""
        if depth > MAX_DEPTH or calls > MAX_CALL_DEPTH:
            limits = f"{MAX_DEPTH} levels, and {MAX_CALL_DEPTH} of calls"
            self.refuse(node, f"too deep a nesting; expected at most {limits}")
        match node:
            case ast.Constant(int() | float() as constant) if not isinstance(constant, bool):
                return _Value(number(self.number(node)))
            case ast.Name(label) if label in self.names:
                if depth + self.names[label].depth > MAX_DEPTH:
                    limit = f"{MAX_DEPTH} levels, with those of {label}"
                    self.refuse(node, f"too deep a nesting; expected at most {limit}")
                return self.names[label]
            case ast.Name(label):
                return _Value(operand(self.operand(node, label, TOKENS).name))
            case ast.Subscript(ast.Name(label), index) if _spelt(index) in _SUBSCRIPTS:
                return _Value(operand(self.operand(node, label, _SUBSCRIPTS[_spelt(index)]).name))
            case ast.Subscript():
                known = " or ".join(f"name[{subscript}]" for subscript in _SUBSCRIPTS)
                self.refuse(node, f"an unknown subscript; expected {known}")
            case ast.UnaryOp(ast.UAdd(), inner):
                return self.value(inner, depth + 1, calls)
            case ast.UnaryOp(ast.USub(), inner):
                negated = self.value(inner, depth + 1, calls)
                return self.combine(node, "*", [_Value(number(-1)), negated])
            case ast.BinOp(base, ast.Pow(), right):
                if abs(exponent := self.number(right)) > MAX_EXPONENT:
                    self.refuse(right, f"too large an exponent; expected at most {MAX_EXPONENT}")
                return self.combine(node, "**", [self.value(base, depth + 1, calls)], exponent)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                sides = [self.value(side, depth + 1, calls) for side in (left, right)]
                return self.combine(node, _OPERATORS[type(sign)], sides)
            case ast.Compare(left, [test], [right]) if type(test) in _COMPARISONS:
                sides = [self.value(side, depth + 1, calls) for side in (left, right)]
                is_reversed = isinstance(test, (ast.Gt, ast.GtE))
                return self.combine(node, _COMPARISONS[type(test)], sides, is_reversed=is_reversed)
            case ast.Call(ast.Name("detach")):
                # It is exempt from the limits, so that `detached` can add it to any formula.
                return self.call(node, depth, calls)
            case ast.Call(ast.Name() | ast.Attribute()):
                return self.call(node, depth + 1, calls + 1)
        found = ast.get_source_segment("\n".join(self.source.lines), node)
        self.refuse(node, f"{found!r}; expected a number, a name, + - * / **, < <= > >= or a call")

    def combine(
        self,
        node: ast.expr,
        op: str,
        args: Sequence[_Value],
        value: object = None,
        is_reversed: bool = False,
    ) -> _Value:
        """An operation. If an argument is a part, the result lies on the first one's channels."""
        channels = next((arg.channels for arg in args if arg.channels), None)

        def aligned(arg: _Value) -> Term:
            if not channels or arg.channels == channels or arg.term.op == "number":
                return arg.term
            if not arg.channels:
                return make("part", arg.term, value=(channels,))
            if len(arg.channels) != len(channels):
                sizes = f"{len(channels)} and {len(arg.channels)}"
                self.refuse(node, f"parts of {sizes} channels combined; expected one size")
            return make("shift", arg.term, value=arg.channels.start - channels.start)

        terms = [aligned(arg) for arg in (reversed(args) if is_reversed else args)]
        return _Value(make(op, *terms, value=value), channels, 1 + max(a.depth for a in args))

    def number(self, node: ast.expr) -> float:
        """A constant, which may be arithmetic on others."""
        match node:
            case ast.Constant(int() | float() as constant) if not isinstance(constant, bool):
                found: float | None = constant
            case _ if any(isinstance(inner, ast.Call) for inner in ast.walk(node)):
                found = None
            case _:
                found = _constant(self.value(node, 0, 0).term)
        if found is None:
            self.refuse(node, f"{ast.unparse(node)!r} where only a number can stand")
        if not abs(found) <= 3.4e38:
            self.refuse(node, "a number beyond float32; expected at most 3.4e38")
        return float(found)

    def count(self, node: ast.expr, least: int) -> int:
        found = self.number(node)
        if found != int(found) or not least <= found <= MAX_CHANNELS:
            self.refuse(node, f"{found:g}; expected a whole number, {least} to {MAX_CHANNELS}")
        return int(found)

    def function_name(self, node: ast.Call) -> str:
        """The name of the function that `node` calls. The tree gets it in this spelling."""
        written = ast.unparse(node.func)
        module, _, name = written.rpartition(".")
        name = name.lower()
        if module not in _MODULES or name not in ("conv", "split", *FUNCTIONS):
            known = ", ".join(FUNCTIONS)
            self.refuse(node, f"the function {written!r}; expected conv, {known} or split")
        if module and name in _UNLIKE_PYTORCH:
            expected = f"{name}(…) with no prefix, which is over channels and takes no axis"
            self.refuse(node, f"PyTorch's {written}; expected {expected}")
        node.func = ast.Name(name)
        return name

    def call(self, node: ast.Call, depth: int, calls: int) -> _Value:
        name = self.function_name(node)
        if name == "split":
            self.refuse(node, "split(…) inside an expression; expected a, b = split(…)")
        if name == "conv":
            return self.conv(node, depth, calls)
        parameters = inspect.signature(FUNCTIONS[name]).parameters
        options = [p for p in parameters if p in ("n", "eps")]
        inputs = len(parameters) - len(options)
        given = dict(zip(options, node.args[inputs:], strict=False))
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        fits = inputs <= len(node.args) <= len(parameters) and len(keywords) == len(node.keywords)
        if not fits or not keywords.keys() <= set(options) - given.keys():
            more = f", and perhaps {' and '.join(options)}" if options else ""
            self.refuse(
                node, f"a bad call of {name}; expected {inputs} positional argument(s){more}"
            )
        given |= {str(option): value for option, value in keywords.items()}
        args = [self.value(arg, depth, calls) for arg in node.args[:inputs]]
        settled: dict[str, Group | float] = {}
        if "n" in options:
            settled["n"] = self.group(args[0].channels, given.get("n"))
        if "eps" in given:
            settled["eps"] = self.number(given["eps"])
        return self.combine(node, name, args, settled)

    def group(self, channels: range | None, written: ast.expr | None) -> Group:
        """The groups of a sum over `channels`, whose size may be `written`."""
        size = self.count(written, 1) if written else None
        if channels is None:
            if written and size:
                self.group_sizes[size] = written
            return Group(size)
        if written and size and len(channels) % size:
            self.refuse(written, f"groups of {size}; expected a divisor of {len(channels)}")
        size = size or len(channels)
        return Group(size, channels.start % size)

    def conv(self, node: ast.Call, depth: int, calls: int) -> _Value:
        if self.has_conv:
            self.refuse(node, "a second conv(…); expected exactly one")
        self.has_conv = True
        if len(node.args) not in (1, 2) or [k.arg for k in node.keywords] not in ([], ["ahead"]):
            expected = "1 positional argument, and perhaps name[t, h, k] and ahead="
            self.refuse(node, f"a bad call of conv; expected {expected}")
        convolved = self.value(node.args[0], depth, calls)
        if operand("x") not in in_order([convolved.term]):
            self.refuse(node, "a conv(…) without x; expected x in what it convolves")
        if convolved.channels:
            self.refuse(node, "a conv(…) of a part; expected all channels, and split after it")
        self.before = convolved.term
        for taps in node.args[1:]:
            self.per_token_taps(taps)
        for keyword in node.keywords:
            self.ahead = self.count(keyword.value, 0)
        return _Value(CONV)

    def per_token_taps(self, node: ast.expr) -> None:
        match node:
            case ast.Subscript(ast.Name(label), ast.Tuple([ast.Name("t"), ast.Name("h"), last])):
                if ast.unparse(last) in ("k", "-k"):
                    self.taps = self.operand(node, label, TAPS)
                    self.newest_tap_first = ast.unparse(last) == "-k"
                    return
        self.refuse(node, "unknown taps; expected name[t, h, k] or name[t, h, -k]")

    def split(self, node: ast.Call) -> list[_Value]:
        if node.keywords or len(node.args) < 2:
            self.refuse(node, "a bad call of split; expected a value, and the size of each part")
        whole = self.value(node.args[0], 1, 1)
        sizes = [self.count(size, 1) for size in node.args[1:]]
        if not whole.channels:
            self.channels = self.channels or sum(sizes)
        channels = whole.channels or range(self.channels or 0)
        if sum(sizes) != len(channels):
            self.refuse(node, f"parts of {sum(sizes)} channels in all; expected {len(channels)}")
        edges = itertools.accumulate(sizes, initial=channels.start)
        parts = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        return [_Value(make("part", whole.term, value=(p,)), p, whole.depth + 1) for p in parts]

    def operand(self, node: ast.expr, label: str, axes: tuple[str, ...]) -> Operand:
        if label in RESERVED:
            self.refuse(node, f"the function {label} without arguments; expected {label}(…)")
        if label in _TAKEN.split():
            self.refuse(node, f"an operand named {label}, as an argument is; expected another name")
        if label in self.names:
            self.refuse(node, f"a subscript on {label}, which is assigned; expected an operand")
        fresh = Operand(label, f"operand{len(self.operands) - 1}", axes)
        found = self.operands.setdefault(label, fresh)
        if found.axes != axes:
            self.refuse(node, f"{label} in a second shape; expected the shape {found.axes}")
        if len(self.operands) > MAX_OPERANDS + 1:
            self.refuse(node, f"too many operands; expected at most {MAX_OPERANDS} beside x")
        return found


def _check_length(text: str) -> None:
    if (length := _length(text)) > MAX_LENGTH:
        raise InvalidValueError(
            f"The formula has {length} characters besides spaces, with each number as one; "
            f"expected at most {MAX_LENGTH}."
        )


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    text = "\n".join(line.partition("#")[0] for line in text.splitlines())
    _check_length(text)
    formula = _Parser(text).parse()
    # Every later call parses this text, in which Python may have spelt out a name's ligatures.
    _check_length(formula.text)
    return formula


def parse(text: object) -> Formula:
    if not isinstance(text, str):
        raise InvalidTypeError(f"The formula is {type(text).__name__}; expected a str.")
    return _parse(text)


@functools.lru_cache(maxsize=256)
def detached(text: str, results: tuple[int, ...], convolved: bool) -> str:
    """The formula with `detach` around these results, and perhaps around what it convolves."""

    def wrapped(node: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("detach"), [node], [])

    tree = ast.parse(text)
    last = tree.body[-1]
    assert isinstance(last, ast.Expr)
    for node in ast.walk(tree):
        if convolved and isinstance(node, ast.Call) and ast.unparse(node.func) == "conv":
            node.args[0] = wrapped(node.args[0])
    match last.value:
        case ast.Tuple(values):
            values[:] = [wrapped(v) if i in results else v for i, v in enumerate(values)]
        case ast.Call(ast.Name("split"), arguments):
            if len(results) == len(arguments) - 1:
                arguments[0] = wrapped(arguments[0])
        case value:
            last.value = wrapped(value)
    return parse(ast.unparse(tree)).text

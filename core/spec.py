"""Which kernel: everything that changes an inner loop, and nothing that is a run-time size."""

from __future__ import annotations

import json
import math
import operator
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from .errors import InvalidTypeError, InvalidValueError
from .formula import CHANNELS, POSITIONS, TOKENS, Formula, Operand, Result
from .parser import parse

MAX_WIDTH = 128
# A kernel keeps one history per channel group on its stack.
MAX_HISTORY = 4096
# For a dense layer's channels and dilation, and its padding. Their products fit in 64 bits.
MAX_EXTENT, MAX_PADDING = 1 << 24, 1 << 31

CAUSAL_OPS = ("forward", "update", "backward")
# These continue from a state that they change in place.
STEP_OPS = ("update", "serving")
# All kernels of these, on one device, give a token's output the same bits.
SAME_BITS_OPS = ("forward", *STEP_OPS)
DENSE_OPS = ("conv", "conv-backward-data", "conv-backward-weight")
OPS = (*CAUSAL_OPS, "serving", *DENSE_OPS)
FIRST, LAST = LAYOUTS = ("channel-first", "channel-last")


@dataclass(frozen=True)
class Format:
    """A floating-point format. `precision` counts the hidden bit."""

    itemsize: int
    precision: int
    min_exponent: int
    spellings: tuple[str, ...]


DTYPES = {
    "float32": Format(4, 24, -126, ("f32", "fp32", "float", "single")),
    "float16": Format(2, 11, -14, ("f16", "fp16", "half")),
    "bfloat16": Format(2, 8, -126, ("bf16",)),
    "float64": Format(8, 53, -1022, ("f64", "fp64", "double")),
}

# What else an operand `name[t]` may hold.
MASK_DTYPES = ("bool", "int32", "int64")

_SPELLINGS = {
    **{spelling: name for name, kind in DTYPES.items() for spelling in kind.spellings},
    **dict.fromkeys(("channels-first", "first", "cf"), FIRST),
    **dict.fromkeys(("channels-last", "last", "cl"), LAST),
    "fwd": "forward",
    "bwd": "backward",
}


def canonical(what: str, given: object, choices: tuple[str, ...]) -> str:
    """The member of `choices` that `given` spells."""
    text = str(given).strip().lower().replace("_", "-").removeprefix("torch.")
    name = _SPELLINGS.get(text, text)
    if name not in choices:
        raise InvalidValueError(f"{what} is {given!r}; expected one of {', '.join(choices)}.")
    return name


def whole(what: str, given: object, low: int = 1, high: int | None = None) -> int:
    """`given` as an int within the limits."""
    try:
        value = operator.index(None if isinstance(given, bool) else given)  # type: ignore[arg-type]
    except (TypeError, RuntimeError):
        raise InvalidTypeError(f"{what} is {given!r}; expected an integer.") from None
    if value < low or (high is not None and value > high):
        limits = f"at least {low}" if high is None else f"{low} to {high}"
        raise InvalidValueError(f"{what} is {value}; expected {limits}.")
    return value


def truth(what: str, given: object) -> bool:
    """`given` as Python's `if` takes it."""
    try:
        return bool(given)
    except (ValueError, RuntimeError):
        raise InvalidTypeError(f"{what} is {given!r}; expected True or False.") from None


def _per_axis(what: str, given: Any, axes: int) -> list[Any]:
    if not isinstance(given, (tuple, list)):
        return [given] * axes
    if len(given) != axes:
        raise InvalidValueError(f"{what} is {given!r}; expected one entry for each of {axes} axes.")
    return list(given)


def _padding(
    given: Any, spans: Sequence[int], stride: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """Before and after each axis. On each, the last tap is `spans` positions from the first."""
    if isinstance(given, str):
        name = canonical("padding", given, ("causal", "same", "valid"))
        if name == "same" and max(stride) > 1:
            raise InvalidValueError(f"stride is {stride}; expected 1 with padding='same'.")
        given = {
            "causal": [(span, 0) for span in spans],
            "same": [(span // 2, span - span // 2) for span in spans],
            "valid": 0,
        }[name]
    elif len(spans) == 1 and isinstance(given, (tuple, list)) and len(given) == 2:
        given = [given]
    sides = [_per_axis("padding", entry, 2) for entry in _per_axis("padding", given, len(spans))]
    return tuple(
        (whole("padding", before, 0, MAX_PADDING), whole("padding", after, 0, MAX_PADDING))
        for before, after in sides
    )


@dataclass(frozen=True)
class Geometry:
    """A dense convolution's channels and kernel, with one tuple entry per spatial axis."""

    in_channels: int
    out_channels: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int
    flip: bool

    @classmethod
    def of(
        cls,
        in_channels: int,
        out_channels: int,
        kernel: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
    ) -> Geometry:
        """A checked geometry from the forms that users write."""
        kernel = kernel if isinstance(kernel, (tuple, list)) else [kernel]
        axes = whole("the number of spatial axes", len(kernel), 1, 2)
        kernel = tuple(whole("kernel size", k, 1, MAX_WIDTH) for k in kernel)
        stride = tuple(whole("stride", s, 1, MAX_WIDTH) for s in _per_axis("stride", stride, axes))
        dilation = tuple(
            whole("dilation", d, 1, MAX_EXTENT) for d in _per_axis("dilation", dilation, axes)
        )
        spans = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
        padding = _padding(padding, spans, stride)
        groups = whole("groups", groups)
        channels = (
            whole("in_channels", in_channels, 1, MAX_EXTENT),
            whole("out_channels", out_channels, 1, MAX_EXTENT),
        )
        if channels[0] % groups or channels[1] % groups:
            raise InvalidValueError(
                f"groups is {groups}; expected a divisor of both {in_channels} input and "
                f"{out_channels} output channels."
            )
        return cls(*channels, kernel, stride, padding, dilation, groups, truth("flip", flip))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)


def dtypes_of(operand: Operand, dtype: str, weight_dtype: str) -> tuple[str, ...]:
    """Those that it may have, with the default first."""
    by_axes: dict[tuple[str, ...], tuple[str, ...]] = {
        TOKENS: (dtype, "float32") if DTYPES[dtype].itemsize == 2 else (dtype,),
        POSITIONS: (*MASK_DTYPES, *DTYPES),
        CHANNELS: (weight_dtype, *DTYPES),
    }
    return tuple(dict.fromkeys(by_axes.get(operand.axes, (dtype, *DTYPES))))


def _operand_dtypes(
    operands: Sequence[Operand], given: Sequence[str] | None, dtype: str, weight_dtype: str
) -> tuple[str, ...]:
    choices = [dtypes_of(operand, dtype, weight_dtype) for operand in operands]
    if given is None:
        return tuple(options[0] for options in choices)
    if not isinstance(given, (list, tuple)) or len(given) != len(operands):
        raise InvalidValueError(
            f"operand_dtypes is {given!r}; expected a list of {len(operands)}, one per operand."
        )
    return tuple(
        canonical(f"The dtype of {operand.label}", name, options)
        for operand, name, options in zip(operands, given, choices, strict=True)
    )


def _check_lookahead(ahead: int, op: str, width: int) -> None:
    if op in STEP_OPS:
        raise InvalidValueError(
            f"The formula has ahead={ahead}, for op {op}; expected none, since a step has no later "
            "tokens to see."
        )
    if ahead >= width:
        raise InvalidValueError(
            f"The formula has ahead={ahead}; expected at most {width - 1}, for width {width}."
        )


@dataclass(frozen=True)
class Spec:
    """One kernel. Construct it with `Spec.of`, which checks and fills in defaults."""

    op: str
    dtype: str
    width: int
    layout: str
    dilation: int
    weight_dtype: str
    bias_dtype: str
    state_dtype: str
    final_dtype: str
    geometry: Geometry | None
    # A fused formula's canonical text, and the dtype of each of its operands.
    fuse: str | None = None
    operand_dtypes: tuple[str, ...] = ()
    # Whether a backward pass also gives the gradients of floating-point operands `name[t]`.
    position_gradients: bool = False

    @classmethod
    def of(
        cls,
        op: str,
        dtype: str = "float32",
        width: int = 4,
        layout: str = LAST,
        dilation: int = 1,
        weight_dtype: str | None = None,
        bias_dtype: str | None = None,
        state_dtype: str | None = None,
        final_dtype: str | None = None,
        geometry: Geometry | Mapping[str, Any] | None = None,
        fuse: str | None = None,
        operand_dtypes: Sequence[str] | None = None,
        position_gradients: bool = False,
    ) -> Spec:
        def dtype_or(what: str, given: str | None, default: str) -> str:
            return default if given is None else canonical(what, given, tuple(DTYPES))

        op = canonical("op", op, OPS)
        dtype = canonical("dtype", dtype, tuple(DTYPES))
        weight_dtype = dtype_or("weight_dtype", weight_dtype, dtype)
        if isinstance(geometry, Mapping):
            geometry = Geometry.of(**geometry)
        if (op in DENSE_OPS) != isinstance(geometry, Geometry):
            need = "expected one" if op in DENSE_OPS else "only dense operations take one"
            raise InvalidValueError(f"geometry is {geometry!r} for op {op}; {need}.")
        width = whole("width", geometry.kernel[-1] if geometry else width, 1, MAX_WIDTH)
        dilation = whole("dilation", dilation)
        whole("(width - 1) * dilation", (width - 1) * dilation, 0, MAX_HISTORY)
        if dilation != 1 and op not in CAUSAL_OPS:
            raise InvalidValueError(f"dilation is {dilation}; expected 1 for op {op}.")
        if fuse is not None and op in DENSE_OPS:
            raise InvalidValueError(f"fuse is {fuse!r} for op {op}; only causal operations fuse.")
        formula = None if fuse is None else parse(fuse)
        operands = formula.operands if formula else ()
        if formula and formula.ahead:
            _check_lookahead(formula.ahead, op, width)
        dtypes = _operand_dtypes(operands, operand_dtypes, dtype, weight_dtype)
        kinds = zip(operands, dtypes, strict=True)
        has_positions = any(o.axes == POSITIONS and kind in DTYPES for o, kind in kinds)
        wanted = truth("position_gradients", position_gradients)
        return cls(
            op,
            dtype,
            width,
            canonical("layout", layout, LAYOUTS),
            dilation,
            weight_dtype,
            dtype_or("bias_dtype", bias_dtype, weight_dtype),
            dtype_or("state_dtype", state_dtype, dtype),
            dtype_or("final_dtype", final_dtype, dtype),
            geometry,
            formula.text if formula else None,
            dtypes,
            wanted and has_positions and op == "backward",
        )

    @classmethod
    def from_json(cls, data: object) -> Spec:
        try:
            return cls.of(**data)  # type: ignore[arg-type]
        except InvalidTypeError:
            raise
        except TypeError as error:
            names = ", ".join(field.name for field in fields(cls))
            raise InvalidValueError(
                f"spec is {json.dumps(data)}; expected an object with keys from {names} ({error})."
            ) from None

    def to_json(self) -> dict[str, Any]:
        """The four main fields, and the others where they differ from their defaults."""
        defaults = asdict(self.plain) | {"bias_dtype": self.weight_dtype, "geometry": None}
        operands = self.formula.operands
        defaults["operand_dtypes"] = _operand_dtypes(operands, None, self.dtype, self.weight_dtype)
        return {
            key: json.loads(json.dumps(value))
            for key, value in asdict(self).items()
            if key in ("op", "dtype", "width", "layout") or value != defaults[key]
        }

    @property
    def plain(self) -> Spec:
        """The same kernel with one dtype throughout, no dilation and no formula."""
        return Spec.of(self.op, self.dtype, self.width, self.layout, geometry=self.geometry)

    @property
    def formula(self) -> Formula:
        """Without `fuse`, the activation and the residual are run-time options around this."""
        return parse(self.fuse or "conv(x)")

    def result_dtype(self, result: Result) -> str:
        return self.formula.result_dtype(result, self.dtype, self.operand_dtypes)

    @property
    def tuned_as(self) -> Spec:
        """Steps take any strides, and their two layouts are one kernel."""
        return replace(self, layout=LAST) if self.op in STEP_OPS else self

    @property
    def history(self) -> int:
        return (self.width - 1) * self.dilation

    @property
    def lookahead(self) -> int:
        """How many of the `history` tokens lie after the output's own."""
        return self.formula.ahead * self.dilation

    @property
    def dtypes(self) -> set[str]:
        own = {self.dtype, self.weight_dtype, self.bias_dtype, self.state_dtype, self.final_dtype}
        return own | (set(self.operand_dtypes) & set(DTYPES))

    @property
    def compute_dtype(self) -> str:
        return "float64" if "float64" in self.dtypes else "float32"

    @property
    def formula_label(self) -> str:
        """What stands for the formula in a name. It is empty if there is none."""
        digest = zlib.crc32(repr((self.fuse, self.operand_dtypes)).encode())
        return f"fused-{digest:08x}" if self.fuse else ""

    @property
    def unusual_fields(self) -> list[str]:
        """Labels for its other dtypes and its dilation."""
        return [
            f"{key.removesuffix('_dtype')}-{value}"
            for key, value in self.to_json().items()
            if key.endswith(("_dtype", "dilation"))
        ]

    @property
    def name(self) -> str:
        """A readable label that is safe in a file name."""
        size = f"w{self.width}"
        if self.geometry:
            kernel = "x".join(map(str, self.geometry.kernel))
            size = f"{self.geometry.in_channels}to{self.geometry.out_channels}-k{kernel}"
        parts = [self.op, self.dtype, size, self.layout, *self.unusual_fields, self.formula_label]
        if self.position_gradients:
            parts.append("dpositions")
        return "-".join(filter(None, parts))

    @property
    def title(self) -> str:
        """The name, with the formula that its digest stands for."""
        return f"{self.name} ({self.fuse})" if self.fuse else self.name

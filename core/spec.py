"""Which kernel: everything that changes an inner loop, and nothing that is a run-time size."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from .errors import InvalidTypeError, InvalidValueError

MAX_WIDTH = 128
# A kernel keeps one history per channel group on its stack.
MAX_HISTORY = 4096

CAUSAL_OPS = ("forward", "update", "backward")
DENSE_OPS = ("conv", "conv-backward-data", "conv-backward-weight")
OPS = (*CAUSAL_OPS, "serving", *DENSE_OPS)
FIRST, LAST = LAYOUTS = ("channel-first", "channel-last")


@dataclass(frozen=True)
class Format:
    """A floating-point format. `precision` counts the hidden bit."""

    itemsize: int
    precision: int
    min_exponent: int
    dlpack_code: int
    spellings: tuple[str, ...]


DTYPES = {
    "float32": Format(4, 24, -126, 2, ("f32", "fp32", "float", "single")),
    "float16": Format(2, 11, -14, 2, ("f16", "fp16", "half")),
    "bfloat16": Format(2, 8, -126, 4, ("bf16",)),
    "float64": Format(8, 53, -1022, 2, ("f64", "fp64", "double")),
}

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
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise InvalidTypeError(f"{what} is {given!r}; expected an integer.")
    value: int = given.__index__()
    if value < low or (high is not None and value > high):
        limits = f"at least {low}" if high is None else f"{low} to {high}"
        raise InvalidValueError(f"{what} is {value}; expected {limits}.")
    return value


def _per_axis(what: str, given: Any, axes: int) -> list[Any]:
    if not isinstance(given, (tuple, list)):
        return [given] * axes
    if len(given) != axes:
        raise InvalidValueError(f"{what} is {given!r}; expected one entry for each of {axes} axes.")
    return list(given)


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
        dilation = tuple(whole("dilation", d) for d in _per_axis("dilation", dilation, axes))
        if isinstance(padding, str):
            canonical("padding", padding, ("causal",))
            padding = [((k - 1) * d, 0) for k, d in zip(kernel, dilation, strict=True)]
        elif axes == 1 and isinstance(padding, (tuple, list)) and len(padding) == 2:
            padding = [padding]
        sides = [_per_axis("padding", p, 2) for p in _per_axis("padding", padding, axes)]
        padding = tuple((whole("padding", a, 0), whole("padding", b, 0)) for a, b in sides)
        groups = whole("groups", groups)
        channels = whole("in_channels", in_channels), whole("out_channels", out_channels)
        if channels[0] % groups or channels[1] % groups:
            raise InvalidValueError(
                f"groups is {groups}; expected a divisor of both {in_channels} input and "
                f"{out_channels} output channels."
            )
        return cls(*channels, kernel, stride, padding, dilation, groups, bool(flip))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)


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
        return {
            key: json.loads(json.dumps(value))
            for key, value in asdict(self).items()
            if key in ("op", "dtype", "width", "layout") or value != defaults[key]
        }

    @property
    def plain(self) -> Spec:
        """The same kernel with one dtype throughout and no dilation."""
        same = self.dtype
        return replace(
            self, dilation=1, weight_dtype=same, bias_dtype=same, state_dtype=same, final_dtype=same
        )

    @property
    def tuned_as(self) -> Spec:
        """Steps take any strides, and their two layouts are one kernel."""
        return replace(self, layout=LAST) if self.op in ("update", "serving") else self

    @property
    def history(self) -> int:
        return (self.width - 1) * self.dilation

    @property
    def dtypes(self) -> set[str]:
        return {self.dtype, self.weight_dtype, self.bias_dtype, self.state_dtype, self.final_dtype}

    @property
    def compute_dtype(self) -> str:
        return "float64" if "float64" in self.dtypes else "float32"

    @property
    def name(self) -> str:
        """A readable label that is safe in a file name."""
        size = f"w{self.width}"
        if self.geometry:
            kernel = "x".join(map(str, self.geometry.kernel))
            size = f"{self.geometry.in_channels}to{self.geometry.out_channels}-k{kernel}"
        extras = [
            f"{key.removesuffix('_dtype')}-{value}"
            for key, value in self.to_json().items()
            if key.endswith(("_dtype", "dilation"))
        ]
        return "-".join([self.op, self.dtype, size, self.layout, *extras])

"""From a call's tensors to the kernel that it needs."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..core.backends import CPU, CUDA, Backend
from ..core.errors import ActivationError, InvalidTypeError, InvalidValueError
from ..core.spec import DTYPES, FIRST, LAST, Geometry, Spec
from .arrays import Array, Facts


@dataclass(frozen=True)
class Call:
    """A call without its data: the facts of each tensor that is given, and the other arguments."""

    tensors: Mapping[str, Facts]
    options: Mapping[str, Any]

    def __getitem__(self, name: str) -> Facts:
        if name not in self.tensors:
            raise InvalidTypeError(f"{name} is None; expected a tensor.")
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def float_dtype(self, name: str) -> str:
        dtype = self[name].dtype
        if dtype not in DTYPES:
            raise InvalidTypeError(
                f"{name} has dtype {dtype}; expected one of {', '.join(DTYPES)}."
            )
        return dtype

    def optional_dtype(self, name: str) -> str | None:
        return self.float_dtype(name) if name in self else None


class Need(NamedTuple):
    """What a call requires of a kernel. None means that anything will do."""

    op: str
    # A GPU's index. Here None means the CPU.
    device: int | None
    dtype: str
    width: int
    layout: str | None
    dilation: int
    weight_dtype: str
    bias_dtype: str | None = None
    state_dtype: str | None = None
    final_dtype: str | None = None
    geometry: Geometry | None = None
    # Here None means no formula.
    fuse: str | None = None
    operand_dtypes: tuple[str, ...] | None = None
    position_gradients: bool = False

    @property
    def backend(self) -> Backend:
        return CPU if self.device is None else CUDA

    def _fixed(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if v is not None and k != "device"}

    def spec(self) -> Spec:
        return Spec.of(**self._fixed())

    def with_position_gradients(self) -> Need:
        """The same, if it has no operand `name[t]` that can have a gradient."""
        wanted = self._replace(position_gradients=True)
        return wanted if wanted.spec().position_gradients else self

    def gradients(self) -> list[Need]:
        """The kernels that the backward pass of this call usually needs."""
        if self.op == "conv":
            data = self._replace(op="conv-backward-data", bias_dtype=None)
            return [data, self._replace(op="conv-backward-weight")]
        return [self._replace(op="backward", final_dtype=None)] if self.op == "forward" else []

    def met_by(self, spec: Spec) -> bool:
        same_formula = spec.fuse == self.fuse
        return same_formula and all(
            getattr(spec, key) == value for key, value in self._fixed().items()
        )

    def build_line(self, target: str | None = None, folder: object = None) -> str:
        """The command that builds it: into the cache, or into the artifact `folder`."""
        fields = self.spec().to_json()
        flags = [f"--{key} {value}" for key, value in fields.items()]
        if len(fields) > 4:
            flags = [f"--spec {shlex.quote(json.dumps(fields))}"]
        flags.append(f"--target {target or self.backend.name}")
        if folder:
            flags.append(f"--add --out {shlex.quote(str(folder))}")
        return f"convsmith build {' '.join(flags)}"


Activation = Literal["silu", "swish"] | None


def is_silu(activation: object) -> bool:
    if activation is None:
        return False
    if isinstance(activation, str) and activation in ("silu", "swish"):
        return True
    raise ActivationError(f"activation is {activation!r}; expected None, 'silu' or 'swish'.")


def shape_of(name: str, array: Array, ranks: Sequence[int], form: str) -> Sequence[int]:
    """`form` describes the shapes that have one of `ranks`."""
    shape = tuple(array.shape)
    if len(shape) not in ranks:
        raise InvalidValueError(f"{name} has shape {shape}; expected {form}.")
    return shape


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> str | None:
    """Which of the channel axis and the last one has unit stride, where only one of them does."""
    channels_adjacent = bool(shape[1] > 1 and strides[1] == 1)
    tokens_adjacent = bool(shape[-1] > 1 and strides[-1] == 1)
    if channels_adjacent == tokens_adjacent or 0 in shape:
        return None
    return LAST if channels_adjacent else FIRST

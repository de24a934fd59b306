"""`convsmith compare`: an artifact's kernels against the reference, each in a child process."""

from __future__ import annotations

import itertools
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..artifacts.manifest import Artifact, Entry
from ..core import targets
from ..core.backends import CUDA
from ..core.child import Child, LightChild
from ..core.errors import CrashError, FileError, InvalidValueError
from ..core.spec import Spec
from .accuracy import WRONG, Array, Worst
from .cases import Case, cases_for
from .check import Subject, check
from .inputs import make_arguments

_CASE_SECONDS = 300
_PIECE_ELEMENTS = 1 << 22
# What reading a damaged file raises. A header can claim any size, and any kind of compression.
_DAMAGE = (
    *(OSError, ValueError, KeyError, EOFError, MemoryError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


@dataclass(frozen=True)
class Result:
    spec: Spec
    case: str
    error_to_bound: float
    # Where the worst element is, or how the kernel crashed.
    detail: str
    worst: Worst | None = None

    @property
    def ok(self) -> bool:
        return self.error_to_bound <= 1

    def to_json(self) -> dict[str, Any]:
        return {
            "op": self.spec.op,
            "kernel": self.spec.name,
            "fuse": self.spec.fuse,
            "name": self.case,
            "ok": self.ok,
            "error_to_bound": self.error_to_bound,
            "worst": self.worst and {"tensor": self.worst.tensor, "index": self.worst.index},
            "detail": self.detail,
        }


def read_inputs(path: Path) -> dict[str, Array]:
    """The user's x, weight and bias."""
    from safetensors import SafetensorError, deserialize

    names = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
    try:
        if zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as file:
                found = {name: file[name] for name in ("x", "weight", "bias") if name in file}
            # NumPy saves bfloat16 as two anonymous bytes.
            found = {n: a.view("bfloat16") if a.dtype == "V2" else a for n, a in found.items()}
        else:
            found = {
                name: np.frombuffer(item["data"], names[item["dtype"]]).reshape(item["shape"])
                for name, item in deserialize(path.read_bytes())
                if name in ("x", "weight", "bias")
            }
    except (*_DAMAGE, SafetensorError) as error:
        raise FileError(
            f"The input {path} cannot be read; expected .safetensors or .npz of floats ({error})."
        ) from None
    if missing := [name for name in ("x", "weight") if name not in found]:
        raise InvalidValueError(
            f"The input {path} has no {missing[0]}; expected x, weight and optionally bias."
        )
    x, weight = found["x"], found["weight"]
    if weight.ndim == 3 and weight.shape[1] == 1:
        found["weight"] = weight = weight[:, 0]
    if (
        x.ndim != 3
        or weight.ndim != 2
        or {x.shape[1:2], found.get("bias", weight[:, :1].ravel()).shape} != {weight.shape[:1]}
    ):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in found.items())
        raise InvalidValueError(
            f"The input {path} has {shapes}; expected x (B, D, L), weight (D, W) and bias (D,)."
        )
    return found


def spec_for_inputs(spec: Spec, inputs: dict[str, Array]) -> Spec:
    """`spec`, with the dtypes and the width of the user's tensors."""
    x, weight = inputs["x"], inputs["weight"]
    dtypes = weight.dtype.name, inputs.get("bias", weight).dtype.name
    return Spec.of(
        spec.op, x.dtype.name, weight.shape[1], spec.layout, spec.dilation, *dtypes, fuse=spec.fuse
    )


def _pieces(spec: Spec, inputs: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """The user's tensors, some rows and channels at a time. The reference takes a hundred bytes
    for each element."""
    rows, channels, length = inputs["x"].shape
    channel_step = max(_PIECE_ELEMENTS // max(length, 1), 1)
    if spec.formula.mixes_channels:
        channel_step = max(channel_step, channels)
    row_step = max(channel_step // max(channels, 1), 1)
    for row in range(0, max(rows, 1), row_step):
        for first in range(0, max(channels, 1), channel_step):
            some = slice(first, first + channel_step)
            piece = {name: array[some] for name, array in inputs.items()}
            yield piece | {"x": inputs["x"][row : row + row_step, some]}


def _own_cases(spec: Spec, inputs: dict[str, Array]) -> Iterator[tuple[Case, dict[str, Any]]]:
    activations = [set()] if spec.fuse else [{"silu"}, set()]
    for activation, piece in itertools.product(activations, _pieces(spec, inputs)):
        batch, channels, length = piece["x"].shape
        case = Case(batch, channels, length, frozenset(activation | {"bias"} & set(inputs)))
        if spec.fuse and case.for_spec(spec).channels != channels and not spec.formula.with_heads:
            raise InvalidValueError(
                f"The input has {channels} channels; expected {case.for_spec(spec).channels}, or "
                f"another number that the formula {spec.fuse!r} takes."
            )
        arguments = make_arguments(spec, case)
        yield case, arguments | piece | {"x": piece["x"].reshape(arguments["x"].shape)}


def compare(
    artifact: Artifact,
    entries: Sequence[Entry],
    emulate: bool = False,
    channels: int | None = None,
    inputs: dict[str, Array] | None = None,
    scalar: Callable[[Spec], Artifact] | None = None,
    done: Callable[[Spec], None] = lambda spec: None,
    checker: Child | None = None,
) -> list[Result]:
    """`scalar` gives a scalar kernel, whose results then stand in for the reference's.

    `checker` is a child process to use, and to leave running.
    """
    target, results = artifact.target, []
    if emulate and target.backend != CUDA:
        raise InvalidValueError(f"--emulate is for GPU kernels; these are for {target.name}.")
    (targets.require_cpu if emulate else targets.require_runnable)(target)
    with nullcontext(checker) if checker else LightChild() as child:

        def subject(source: Artifact, entry: Entry) -> Subject:
            return Subject(entry.spec, source.path(entry), target.backend, emulate)

        for entry in entries:
            spec, tested, against = entry.spec, subject(artifact, entry), None
            if scalar:
                plain = scalar(spec)
                against = subject(plain, plain.kernels[0])
            cases: list[tuple[Case, Any]] = [
                (c, None) for c in cases_for(spec, entry.schedules, channels) if tested.takes(c)
            ]
            if target.backend == CUDA:
                cases.append((replace(cases[2][0], options=cases[2][0].options | {"graph"}), None))
            for case, given in _own_cases(spec, inputs) if inputs else cases:
                try:
                    worst = child.call(check, tested, case, given, against, timeout=_CASE_SECONDS)
                    results.append(Result(spec, str(case), worst.error_to_bound, str(worst), worst))
                except CrashError as error:
                    cause = f"The kernel crashed, as on an access out of bounds. {error}"
                    results.append(Result(spec, str(case), WRONG, cause))
                    break
            done(spec)
    return results

"""The kernels that a command's selection flags stand for."""

from __future__ import annotations

import itertools
import json
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .errors import InvalidValueError
from .parser import parse
from .presets import Layer, Model, ReadModel, find_model
from .spec import (
    CAUSAL_OPS,
    DENSE_OPS,
    DTYPES,
    LAYOUTS,
    MAX_WIDTH,
    OPS,
    STEP_OPS,
    Geometry,
    Spec,
    canonical,
    whole,
)
from .targets import Target

_MODEL_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Selection:
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()
    layouts: tuple[str, ...] = ()
    model: Model | None = None
    exact: tuple[Spec, ...] = ()
    # Each as its canonical text.
    formulas: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls,
        op: Sequence[str],
        dtype: Sequence[str],
        width: Sequence[int],
        layout: Sequence[str],
        model: str | None,
        spec: Sequence[str],
        fuse: Sequence[str] = (),
        read_model: ReadModel | None = None,
    ) -> Selection:
        found = find_model(model, read_model) if model else None
        widths = tuple(whole("width", w, 1, MAX_WIDTH) for w in width)
        if found and widths and found.width not in widths:
            raise InvalidValueError(
                f"width is {widths[0]}; expected {found.width}, that of {found.name}."
            )
        return cls(
            tuple(canonical("op", name, OPS) for name in op),
            tuple(canonical("dtype", name, tuple(DTYPES)) for name in dtype),
            tuple(each.width for each in found.layers or [Layer(found.width)]) if found else widths,
            tuple(canonical("layout", name, LAYOUTS) for name in layout),
            found,
            tuple(Spec.from_json(_json(text)) for text in spec),
            tuple(parse(text).text for text in fuse),
        )

    @property
    def flagged(self) -> bool:
        return bool(self.ops or self.dtypes or self.widths or self.layouts or self.formulas)

    def admits(self, spec: Spec) -> bool:
        if spec in self.exact or (self.exact and not self.flagged):
            return spec in self.exact
        given = (self.ops, self.dtypes, self.widths, self.layouts, self.formulas)
        found = (spec.op, spec.dtype, spec.width, spec.layout, spec.fuse)
        return all(
            not wanted or value in wanted for wanted, value in zip(given, found, strict=True)
        )

    def specs(self, target: Target) -> list[Spec]:
        """With defaults for what is left out."""
        is_whole_model = self.model is not None and not self.dtypes
        dtypes = _MODEL_DTYPES if is_whole_model else self.dtypes or (target.backend.default_dtype,)
        specs = list(self.exact)
        if self.flagged or not self.exact:
            ops = self.ops or ((*CAUSAL_OPS, "serving") if is_whole_model else CAUSAL_OPS)
            choices = itertools.product(self.widths or (4,), self.formulas or [None])
            layers = [Layer(width, 1, fuse) for width, fuse in choices]
            if self.model and self.model.layers and not self.formulas:
                layers = [*self.model.layers]
            axes = ops, dtypes, layers, self.layouts or LAYOUTS
            for op, dtype, (width, dilation, fuse), layout in itertools.product(*axes):
                is_models = fuse and not self.formulas
                has_no_step = fuse and (is_models or (not self.ops and parse(fuse).ahead))
                if (op in STEP_OPS and has_no_step) or (op not in CAUSAL_OPS and dilation > 1):
                    continue
                geometry = Geometry.of(64, 64, width, padding="causal") if op in DENSE_OPS else None
                variants: list[dict[str, Any]] = [{}]
                if is_models and fuse and parse(fuse).taps:
                    own = {"dtype": "float32", "operand_dtypes": [dtype]}
                    variants = [own, own | {"weight_dtype": dtype}]
                elif is_whole_model and not geometry:
                    variants += _mixed_dtypes(op, dtype)
                spec = partial(Spec.of, op, dtype=dtype, width=width, layout=layout, fuse=fuse)
                specs += [spec(dilation=dilation, geometry=geometry, **v) for v in variants]
        return list(dict.fromkeys(specs))


def _mixed_dtypes(op: str, dtype: str) -> Iterator[dict[str, Any]]:
    """What a model whose x has `dtype` may call with, besides that dtype throughout."""
    is_half = dtype != "float32"
    if is_half:
        # Under autocast the weights stay float32, and so does a cache that is made like them.
        yield {"weight_dtype": "float32"}
    if is_half and op in STEP_OPS:
        yield {"weight_dtype": "float32", "state_dtype": "float32"}
    if op == "serving":
        # SGLang's pool is bfloat16 for any model. vLLM's is the model's dtype, or an option's.
        yield from ({"state_dtype": pool} for pool in ("bfloat16", "float32"))


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        shown = reprlib.repr(text)
        raise InvalidValueError(f"spec is {shown}; expected a JSON object ({error}).") from None

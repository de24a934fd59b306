"""The kernels that a command's selection flags stand for."""

from __future__ import annotations

import itertools
import json
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import InvalidValueError
from .parser import parse
from .presets import Model, find_model
from .spec import (
    CAUSAL_OPS,
    DENSE_OPS,
    DTYPES,
    LAYOUTS,
    MAX_WIDTH,
    OPS,
    Geometry,
    Spec,
    canonical,
    whole,
)
from .targets import Target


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
    ) -> Selection:
        found = find_model(model) if model else None
        widths = tuple(whole("width", w, 1, MAX_WIDTH) for w in width)
        if found and widths and found.width not in widths:
            raise InvalidValueError(
                f"width is {widths[0]}; expected {found.width}, that of {found.name}."
            )
        return cls(
            tuple(canonical("op", name, OPS) for name in op),
            tuple(canonical("dtype", name, tuple(DTYPES)) for name in dtype),
            (found.width,) if found else widths,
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
        dtypes = self.dtypes or (target.backend.default_dtype,)
        if self.model and not self.dtypes:
            dtypes = ("float32", "bfloat16", *["float16"][: self.model.dtype == "float16"])
        specs = list(self.exact)
        if self.flagged or not self.exact:
            axes = self.ops or CAUSAL_OPS, dtypes, self.widths or (4,), self.layouts or LAYOUTS
            for op, dtype, width, layout, fuse in itertools.product(*axes, self.formulas or [None]):
                geometry = Geometry.of(64, 64, width, padding="causal") if op in DENSE_OPS else None
                specs.append(Spec.of(op, dtype, width, layout, geometry=geometry, fuse=fuse))
                if self.model and not self.dtypes and not geometry and DTYPES[dtype].itemsize == 2:
                    # Under autocast, a model's weights stay float32.
                    specs.append(
                        Spec.of(op, dtype, width, layout, weight_dtype="float32", fuse=fuse)
                    )
        return list(dict.fromkeys(specs))


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        shown = reprlib.repr(text)
        raise InvalidValueError(f"spec is {shown}; expected a JSON object ({error}).") from None

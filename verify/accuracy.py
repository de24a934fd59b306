"""The accuracy rule: |got - want| <= ulp(want) + c * epsilon * S + tiny, for every element."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

from ..core.spec import DTYPES

Array = NDArray[Any]
# Stands for an infinite ratio, which JSON cannot hold.
WRONG = 1e30


@dataclass(frozen=True)
class Expected:
    """`scale` is S, the same result on absolute values. Without it the result must be exact."""

    want: Array
    scale: Array | None = None
    factor: int = 0
    # Whether an element that depends on a NaN may be anything.
    lenient: bool = False


@dataclass(frozen=True)
class Worst:
    error_to_bound: float = 0.0
    tensor: str = ""
    index: tuple[int, ...] = ()
    got: float = 0.0
    want: float = 0.0

    def __str__(self) -> str:
        return f"{self.tensor}{list(self.index)} is {self.got:.9g}; expected {self.want:.9g}"


def ulp(values: Array, dtype: str) -> Array:
    kind = DTYPES[dtype]
    exponent = np.where(values == 0, kind.min_exponent, np.frexp(values)[1] - 1)
    return np.asarray(np.ldexp(1.0, np.maximum(exponent, kind.min_exponent) - (kind.precision - 1)))


def rounded(values: Array, dtype: str) -> Array:
    """Rounded once. NumPy's own conversion to bfloat16 goes through float32."""
    with np.errstate(all="ignore"):
        values = np.asarray(values, np.float64)
        if dtype == "bfloat16":
            step = ulp(values, dtype)
            values = np.where(np.isfinite(values), np.rint(values / step) * step, values)
        return values.astype(dtype)


def judge(name: str, got: Array, expected: Expected) -> Worst:
    """The element that is furthest past, or nearest to, its bound."""
    if got.size == 0:
        return Worst()
    dtype, want = got.dtype.name, expected.want
    with np.errstate(all="ignore"):
        found = got.astype(np.float64)
        if expected.scale is None:
            want = rounded(want, dtype).astype(np.float64)
            same = (found == want) & (np.signbit(found) == np.signbit(want))
            ratio = np.where(same | (np.isnan(found) & np.isnan(want)), 0.0, WRONG)
        else:
            epsilon = 2.0**-53 if dtype == "float64" else 2.0**-24
            # The least normal number: arithmetic below it underflows.
            tiny = 2.0 ** DTYPES["float64" if dtype == "float64" else "float32"].min_exponent
            bound = ulp(want, dtype) + expected.factor * epsilon * expected.scale + tiny
            ratio = np.abs(found - want) / bound
            if not np.isfinite(ratio).all():
                agree = np.isfinite(found) == np.isfinite(rounded(want, dtype).astype(np.float64))
                agree |= expected.lenient & np.isnan(expected.scale)
                # Terms that cancel can each be too large for the arithmetic.
                largest = np.finfo("float64" if dtype == "float64" else "float32").max
                agree |= np.isfinite(expected.scale) & (expected.scale > largest)
                ratio = np.where(agree, np.nan_to_num(ratio, nan=0.0, posinf=0.0), WRONG)
    index = tuple(map(int, np.unravel_index(np.argmax(ratio), ratio.shape)))
    return Worst(
        min(float(ratio[index]), WRONG), name, index, float(found[index]), float(want[index])
    )

"""Generated and tuned causal convolution kernels for CPU and CUDA.

The public API is `__all__`, `convsmith.nn`, and `vllm`, `sglang` and `npu` in `convsmith.compat`.
Every other module is private.
"""

from typing import TYPE_CHECKING

from .core.errors import Error
from .core.installation import import_lazily

__version__ = "0.3.0"
__all__ = [
    "Error",
    "Fused",
    "Kernels",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "conv",
    "conv_backward_data",
    "conv_backward_weight",
    "explain",
    "fuse",
    "load",
    "patch",
    "served",
    "unpatch",
    "warmup",
]

if TYPE_CHECKING:
    from . import compat as compat
    from . import nn as nn
    from .compat._patch import patch, served, unpatch
    from .fusion.backend import explain
    from .ops.causal import causal_conv1d_fn
    from .ops.dense import conv, conv_backward_data, conv_backward_weight
    from .ops.fused import Fused, fuse
    from .ops.update import causal_conv1d_update
    from .ops.warmup import warmup
    from .runtime.kernels import Kernels, load

# Imported on first use, so that `import convsmith` and `load` need neither PyTorch nor TVM.
_HOMES = {
    **dict.fromkeys(("load", "Kernels"), "runtime.kernels"),
    "causal_conv1d_fn": "ops.causal",
    "causal_conv1d_update": "ops.update",
    **dict.fromkeys(("fuse", "Fused"), "ops.fused"),
    "explain": "fusion.backend",
    "warmup": "ops.warmup",
    **dict.fromkeys(("conv", "conv_backward_data", "conv_backward_weight"), "ops.dense"),
    **dict.fromkeys(("patch", "served", "unpatch"), "compat._patch"),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__", "compat", "nn"]


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("nn", "compat"):
            return import_lazily(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_lazily(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

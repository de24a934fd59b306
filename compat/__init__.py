"""Other projects' signatures, as thin adapters: `vllm`, `sglang`, `npu` and `causal_conv1d`."""

from types import ModuleType

from ..core.installation import import_lazily


def __getattr__(name: str) -> ModuleType:
    if name not in ("causal_conv1d", "npu", "sglang", "vllm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_lazily(f"{__name__}.{name}")

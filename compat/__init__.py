"""Other projects' signatures, as thin adapters: `vllm`, `sglang` and `npu`."""

from types import ModuleType

from ..core.installation import import_lazily


def __getattr__(name: str) -> ModuleType:
    if name not in ("npu", "sglang", "vllm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_lazily(f"{__name__}.{name}")

"""Other projects' signatures, as thin adapters: `vllm`, `sglang` and `npu`."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("npu", "sglang", "vllm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")

"""The plugins that vLLM and SGLang load into each of their processes.

An engine imports this whenever convsmith is installed, so it does nothing, and imports neither
PyTorch nor the engine, unless CONVSMITH_ENGINES is set.
"""

from __future__ import annotations

import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

_VLLM = "vllm.model_executor.layers.mamba.ops"
_SGLANG = "sglang.kernels.ops.mamba.causal_conv1d_triton"


def _is_enabled() -> bool:
    return os.environ.get("CONVSMITH_ENGINES", "").lower() in ("1", "true", "yes", "on")


def _log(engine: str) -> logging.Logger:
    """A child of the engine's logger, so that its lines appear in the engine's log."""
    return logging.getLogger(f"{engine}.convsmith")


def _stand_in(
    engine: str, module: ModuleType, name: str, ours: Function, **defaults: Any
) -> Function | None:
    """`ours`, with the order of parameters that the engine's function `name` has.

    None, with a warning, if that has a parameter that ours lacks.
    """
    theirs = getattr(module, name, None)
    if theirs is None:
        _log(engine).warning("convsmith finds no %s in %s.", name, module.__name__)
        return None
    parameters = inspect.signature(theirs).parameters.values()
    names = [p.name for p in parameters if p.kind != p.VAR_KEYWORD]
    if unknown := [each for each in names if each not in inspect.signature(ours).parameters]:
        _log(engine).warning(
            "convsmith leaves %s to %s: it does not know the parameter %s.",
            *(name, engine, ", ".join(unknown)),
        )
        return None

    def routed(*values: Any, **keywords: Any) -> Any:
        return ours(**{**defaults, **dict(zip(names, values, strict=False)), **keywords})

    routed.__name__ = f"convsmith_{name}"
    return routed


def _announce(engine: str, names: list[str]) -> None:
    if names:
        _log(engine).info("convsmith serves %s's %s.", engine, ", ".join(names))


def _rebind(theirs: Function, ours: Function) -> None:
    """In every module of vLLM that has imported the function, by whatever name."""
    for module in [m for name, m in sys.modules.copy().items() if name.startswith("vllm.")]:
        for name in [name for name, value in vars(module).items() if value is theirs]:
            setattr(module, name, ours)


def vllm() -> None:
    if not _is_enabled():
        return
    from . import vllm as ours

    shared = importlib.import_module(f"{_VLLM}.causal_conv1d")
    routes: list[tuple[ModuleType, str, Function, dict[str, Any]]] = [
        (shared, name, getattr(ours, name), {}) for name in ours.__all__
    ]
    if importlib.import_module("vllm.platforms").current_platform.is_cpu():
        # LFM2 and Gated DeltaNet call these. Their prefill has no null block.
        cpu = importlib.import_module(f"{_VLLM}.cpu.causal_conv1d")
        routes += [
            (cpu, "causal_conv1d_fn_cpu", ours.causal_conv1d_fn, {"null_block_id": None}),
            (cpu, "causal_conv1d_update_cpu", ours.causal_conv1d_update, {}),
        ]
    served = []
    for module, name, function, defaults in routes:
        if routed := _stand_in("vllm", module, name, function, **defaults):
            _rebind(getattr(module, name), routed)
            served.append(name)
    _announce("vllm", served)


def sglang() -> None:
    if not _is_enabled():
        return
    from . import sglang as ours

    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    module = importlib.import_module(_SGLANG)
    served = []
    for name in ours.__all__:
        if routed := _stand_in("sglang", module, name, getattr(ours, name)):
            hooks.HookRegistry.register(f"{_SGLANG}.{name}", routed, hooks.HookType.REPLACE)
            served.append(name)
    if served == ours.__all__:
        # Otherwise this wrapper sends most calls to SGLang's CUDA kernels instead.
        wrapper = importlib.import_module("sglang.srt.layers.attention.mamba.causal_conv1d")
        vars(wrapper)["_HAS_CONV1D_KERNEL"] = False
    _announce("sglang", served)

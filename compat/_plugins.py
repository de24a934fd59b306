"""The plugins that vLLM and SGLang load into each of their processes.

An engine imports this whenever convsmith is installed, so it does nothing, and imports neither
PyTorch nor the engine, unless CONVSMITH_ENGINES is set.
"""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..core.errors import MissingKernelError

Function = Callable[..., Any]

_VLLM = "vllm.model_executor.layers.mamba.ops"
_SGLANG = "sglang.kernels.ops.mamba.causal_conv1d_triton"
# Our defaults for these mean something. An engine that lacks one gets this value instead.
_NEUTRAL = {"null_block_id": None, "activation": None}


def _is_enabled() -> bool:
    return os.environ.get("CONVSMITH_ENGINES", "").lower() in ("1", "true", "yes", "on")


def _say(text: str) -> None:
    """Not through `logging`, which an engine sets up only after it has loaded its plugins."""
    print(text, file=sys.stderr, flush=True)


def _kind_of_call(arguments: Mapping[str, Any]) -> Hashable:
    """What picks a serving kernel."""
    tensors = (arguments.get(name) for name in ("x", "weight", "bias", "conv_state", "conv_states"))
    kinds = [(each.dtype, each.device) for each in tensors if each is not None]
    return arguments["weight"].shape[-1], *kinds


class _StandIn:
    """Our adapter, with the order and the defaults of the engine's parameters.

    The engine's own function takes a call that has an unknown keyword, or no kernel.
    """

    def __init__(self, engine: str, theirs: Function, ours: Function) -> None:
        self.engine, self.theirs, self.ours = engine, theirs, ours
        self.__name__ = f"convsmith_{ours.__name__}"
        listed = inspect.signature(theirs).parameters.values()
        parameters = [each for each in listed if each.kind != each.VAR_KEYWORD]
        self.names = [each.name for each in parameters]
        self.known = frozenset(inspect.signature(ours).parameters)
        self.defaults = {name: value for name, value in _NEUTRAL.items() if name in self.known}
        self.defaults |= {p.name: p.default for p in parameters if p.default is not p.empty}
        self.left_to_engine: set[Hashable] = set()

    def __call__(self, *values: Any, **keywords: Any) -> Any:
        arguments = {**self.defaults, **dict(zip(self.names, values, strict=False)), **keywords}
        if len(values) > len(self.names) or not self.known.issuperset(keywords):
            unknown = ", ".join(sorted(keywords.keys() - self.known)) or "too many arguments"
            self._leave(unknown, f"that have {unknown}.")
        elif not (self.left_to_engine and _kind_of_call(arguments) in self.left_to_engine):
            try:
                return self.ours(**arguments)
            except MissingKernelError as error:
                self._leave(_kind_of_call(arguments), f"that it has no kernel for. {error}")
        return self.theirs(*values, **keywords)

    def _leave(self, kind: Hashable, description: str) -> None:
        if kind not in self.left_to_engine:
            self.left_to_engine.add(kind)
            _say(f"Warning: convsmith leaves to {self.engine} the calls {description}")


def _stand_ins(
    engine: str, routes: Mapping[str, tuple[Function | None, Function]]
) -> dict[str, _StandIn]:
    """By name, for those of the engine's functions whose parameters are all known to ours."""
    found, left = {}, []
    for name, (theirs, ours) in routes.items():
        if theirs is None:
            left.append(f" It finds no {name}.")
            continue
        stand_in = theirs if isinstance(theirs, _StandIn) else _StandIn(engine, theirs, ours)
        if unknown := [each for each in stand_in.names if each not in stand_in.known]:
            left.append(f" It leaves {name} alone, since it does not know {', '.join(unknown)}.")
        else:
            found[name] = stand_in
    served = f"{engine}'s {', '.join(found)}" if found else f"nothing of {engine}"
    _say(f"convsmith serves {served}.{''.join(left)}")
    return found


def vllm() -> None:
    if not _is_enabled():
        return
    from . import vllm as ours

    suffixes = {f"{_VLLM}.causal_conv1d": ""}
    if importlib.import_module("vllm.platforms").current_platform.is_cpu():
        # LFM2 and Gated DeltaNet call these. In some versions they are the first two again.
        suffixes[f"{_VLLM}.cpu.causal_conv1d"] = "_cpu"
    routes = {
        name + suffix: (
            getattr(importlib.import_module(path), name + suffix, None),
            getattr(ours, name),
        )
        for path, suffix in suffixes.items()
        for name in ours.__all__
    }
    by_original = {id(each.theirs): each for each in _stand_ins("vllm", routes).values()}
    # In every module that has imported one, by whatever name.
    for module in [m for name, m in sys.modules.copy().items() if name.startswith("vllm.")]:
        members = vars(module)
        members.update({n: by_original[id(v)] for n, v in members.items() if id(v) in by_original})


def sglang() -> None:
    if not _is_enabled():
        return
    from . import sglang as ours

    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    module = importlib.import_module(_SGLANG)
    routes = {name: (getattr(module, name, None), getattr(ours, name)) for name in ours.__all__}
    stand_ins = _stand_ins("sglang", routes)
    for name, stand_in in stand_ins.items():
        hooks.HookRegistry.register(f"{_SGLANG}.{name}", stand_in, hooks.HookType.REPLACE)
    if len(stand_ins) < len(routes):
        return
    # Otherwise this wrapper sends most calls to SGLang's CUDA kernels instead.
    wrapper = vars(importlib.import_module("sglang.srt.layers.attention.mamba.causal_conv1d"))
    wrapper["_HAS_CONV1D_KERNEL"] = False
    # It would then wait for the GPU to tell it the lengths, which only SGLang's own prefill needs.
    lengths, prefill = wrapper["_get_seq_lens_cpu"], stand_ins["causal_conv1d_fn"]
    theirs = prefill.theirs

    def with_lengths(x: Any, *values: Any, **keywords: Any) -> Any:
        if keywords.get("seq_lens_cpu", ()) is None:
            keywords["seq_lens_cpu"] = lengths(keywords["query_start_loc"], x)
        return theirs(x, *values, **keywords)

    wrapper["_get_seq_lens_cpu"], prefill.theirs = lambda offsets, x: None, with_lengths

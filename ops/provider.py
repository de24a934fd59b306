"""Where the PyTorch functions get their kernels: named artifacts, the cache, then the compiler."""

from __future__ import annotations

import functools
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..artifacts.manifest import Artifact, open_artifact
from ..core import targets
from ..core.errors import InvalidTypeError, MissingKernelError
from ..core.spec import LAYOUTS, whole
from ..runtime.arrays import Torch
from ..runtime.kernels import Kernels, find
from ..runtime.library import Kernel
from ..runtime.requests import Need
from . import internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# While one of these is true, PyTorch has to see each call as an operator.
WATCHERS = (
    torch.compiler.is_dynamo_compiling,
    internals.dispatch_modes,
    internals.transforms_active,
    internals.jit_tracing,
    internals.forward_mode,
)


@functools.lru_cache(64)
def _checked(folder: Path, stamps: object) -> Artifact:
    return open_artifact(folder)


def _named_artifact(folder: Path) -> Artifact:
    """Its files are hashed again only when one of them has changed."""
    try:
        stats = {path.name: path.stat() for path in folder.iterdir()}
    except OSError:
        return open_artifact(folder)
    stamps = frozenset((n, s.st_ino, s.st_size, s.st_ctime_ns) for n, s in stats.items())
    return _checked(folder.absolute(), stamps)


def _provide(need: Need) -> Kernel:
    spec, folders = need.spec(), os.environ.get("CONVSMITH_ARTIFACTS", "").split(os.pathsep)
    if found := find([_named_artifact(Path(folder)) for folder in folders if folder], need):
        return found
    from ..artifacts import builder

    target = targets.host_cpu() if need.device is None else targets.host_gpu(need.device)
    alike = (need._replace(layout=layout).spec() for layout in LAYOUTS if need.layout is None)
    artifact = next(filter(None, (builder.cached(each, target) for each in (spec, *alike))), None)
    if artifact is None:
        if os.environ.get("CONVSMITH_JIT", "").lower() in ("0", "false", "no", "off"):
            raise MissingKernelError(
                f"No kernel {spec.name} is built, and CONVSMITH_JIT=0 forbids compiling one. "
                f"Build it with: {need.build_line()}"
            )
        logging.getLogger("convsmith").warning("convsmith is compiling %s, once.", spec.name)
        artifact = builder.kernel(spec, target)
    return Kernel(artifact, artifact.kernels[0])


kernels = Kernels(_provide)


def require_tensors(required: dict[str, object], **optional: object) -> None:
    for name, value in (required | optional).items():
        if not isinstance(value, Tensor) and (value is not None or name in required):
            raise InvalidTypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor.")
        # A trace has no lazy negation, and Dynamo cannot ask for it.
        if value is not None and not torch.compiler.is_dynamo_compiling():
            Torch.require_plain(name, value)


def eager(*tensors: Tensor | None) -> bool:
    """Whether nothing is watching the call, so that it may skip PyTorch's dispatcher."""
    return (
        not any(watcher() for watcher in WATCHERS)
        and all(
            t is None or (type(t) in PLAIN_TYPES and not internals.is_batched(t)) for t in tensors
        )
        and not (tensors[0] is not None and tensors[0].is_meta)
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def whole_when_traced(name: str, value: Any, low: int = 1) -> Any:
    """`whole`, but a symbolic integer stays one. The operator checks its value when it runs."""
    return (
        value if isinstance(value, torch.SymInt) or type(value) is int else whole(name, value, low)
    )

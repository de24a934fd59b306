"""Where the PyTorch functions get their kernels: named artifacts, the cache, then the compiler."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import Tensor

from ..artifacts.manifest import open_artifact
from ..core import targets
from ..core.errors import InvalidTypeError, MissingKernelError
from ..core.spec import LAYOUTS
from ..runtime.kernels import Kernels, find
from ..runtime.library import Kernel
from ..runtime.requests import Need

PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def _provide(need: Need) -> Kernel:
    spec, folders = need.spec(), os.environ.get("CONVSMITH_ARTIFACTS", "").split(os.pathsep)
    if found := find([open_artifact(Path(folder)) for folder in folders if folder], need):
        return found
    from ..artifacts import builder

    target = targets.host_cpu() if need.device is None else targets.host_gpu(need.device)
    alike = (need._replace(layout=layout).spec() for layout in LAYOUTS if need.layout is None)
    artifact = next(filter(None, (builder.cached(each, target) for each in (spec, *alike))), None)
    if artifact is None and os.environ.get("CONVSMITH_JIT", "").lower() in (
        "0",
        "false",
        "no",
        "off",
    ):
        raise MissingKernelError(
            f"No kernel {spec.name} is built, and CONVSMITH_JIT=0 forbids compiling one. "
            f"Build it with: {need.build_line()}"
        )
    artifact = artifact or builder.kernel(spec, target)
    return Kernel(artifact, artifact.kernels[0])


kernels = Kernels(_provide)


def require_tensors(required: dict[str, object], **optional: object) -> None:
    for name, value in (required | optional).items():
        if not isinstance(value, Tensor) and (value is not None or name in required):
            raise InvalidTypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor.")


def eager(*tensors: Tensor | None) -> bool:
    """Whether nothing is watching the call, so that it may skip PyTorch's dispatcher."""
    return (
        not torch.compiler.is_compiling()
        and all(type(tensor) in PLAIN_TYPES for tensor in tensors)
        and not (tensors[0] is not None and tensors[0].is_meta)
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)

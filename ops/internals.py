"""PyTorch's private names. No other module uses any, so an upgrade is checked here.

Each has no public equal, or one that takes a good part of a decode step's few microseconds.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch._C
from torch.autograd import forward_ad

_functorch = torch._C._functorch

# How many modes, such as those of fake tensors and of export, intercept each operator.
dispatch_modes = torch._C._len_torch_dispatch_stack
transforms_active = torch._C._are_functorch_transforms_active
jit_tracing = torch._C._is_tracing
# False inside the `forward` of an autograd function, whose `jvp` sees to the tangents.
tangents_enabled = torch._C._is_fwd_grad_enabled
with_tangents = forward_ad._set_fwd_grad_enabled
# The gradients of `autograd.grad(is_grads_batched=True)` are such tensors.
is_batched = _functorch.is_legacy_batchedtensor
# Takes a tuple of tensors.
increment_versions = torch._C._increment_version
# Takes a shape, strides and a dtype. It is how Inductor's programs allocate.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# The method of nn.Conv1d that takes the input, the weight and the bias, and convolves.
CONVOLVING_METHOD = "_conv_forward"


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def transform_takes_gradients() -> bool:
    stack = _functorch.get_interpreter_stack()
    return any(transform.key() == _functorch.TransformType.Grad for transform in stack)


def constant_when_compiled(function: Callable[..., Any]) -> None:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True


constant_when_compiled(transform_takes_gradients)


def keep_saved_tensors() -> None:
    """Stop a compiled backward pass from reusing its inputs' memory, so that it can run again."""
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]

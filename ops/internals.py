"""PyTorch's private names. No other module uses any, so an upgrade is checked here.

Each has no public equal, or one that takes a good part of a decode step's few microseconds.
"""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch._C
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_Function = TypeVar("_Function", bound=Callable[..., object])
_functorch = torch._C._functorch

# How many modes, such as those of fake tensors and of export, intercept each operator.
dispatch_modes = torch._C._len_torch_dispatch_stack
transforms_active = torch._C._are_functorch_transforms_active
jit_tracing = torch._C._is_tracing
profiling = torch._C._autograd._profiler_enabled
# False inside the `forward` of an autograd function, whose `jvp` sees to the tangents.
tangents_enabled = torch._C._is_fwd_grad_enabled
with_tangents = forward_ad._set_fwd_grad_enabled
# The gradients of `autograd.grad(is_grads_batched=True)` are such tensors.
is_batched = _functorch.is_legacy_batchedtensor
# Autograd passes such a tensor, which has no memory, for a gradient that it knows to be 0.
is_zero = Tensor._is_zerotensor
# Takes a tuple of tensors.
increment_versions = torch._C._increment_version
# Takes a shape, strides and a dtype. It is how Inductor's programs allocate.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# No compiler removes it, nor what computes its argument.
assert_at_run_time = torch._assert_async
# The method of nn.Conv1d that takes the input, the weight and the bias, and convolves.
CONVOLVING_METHOD = "_conv_forward"
# Its attribute with the sizes that it pads by, in any mode but zeros.
PADDING_ATTRIBUTE = "_reversed_padding_repeated_twice"


def constant_when_compiled(function: Callable[..., object]) -> None:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True


def outside_dynamo(function: _Function) -> _Function:
    """After a graph break, Dynamo tries each function that the eager code calls."""
    if "torch._dynamo" not in sys.modules:
        return function
    disabled: _Function = torch.compiler.disable(function)
    return disabled


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def transform_takes_gradients() -> bool:
    stack = _functorch.get_interpreter_stack()
    return any(transform.key() == _functorch.TransformType.Grad for transform in stack)


def transform_hides_memory() -> bool:
    """Whether `vmap` or `functionalize` is on. Neither lets a custom operator write a tensor."""
    kinds = _functorch.TransformType.Vmap, _functorch.TransformType.Functionalize
    return any(transform.key() in kinds for transform in _functorch.get_interpreter_stack())


constant_when_compiled(transform_takes_gradients)
constant_when_compiled(transform_hides_memory)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and not is_zero(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def example_value(size: int | torch.SymInt) -> int | None:
    """A symbolic size's value in the call that is being traced, unless it depends on data. Unlike
    `int`, this leaves the size symbolic."""
    found: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return found


@contextmanager
def jit_tracing_paused() -> Iterator[None]:
    """While `torch.jit` traces, even a tensor's sizes are tensors."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def running_flop_tables() -> list[dict[object, object]]:
    """A FlopCounterMode copies the table of formulas when it is made. These are in use now."""
    counters = (getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack())
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]  # type: ignore[union-attr]


def keep_saved_tensors() -> None:
    """Stop a compiled backward pass from reusing its inputs' memory, so that it can run again."""
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]


def optimised_onnx_opset() -> int:
    """The opset that the running `torch.onnx.export` was asked for. 0 unless it will optimise."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "export_compat" and frame.f_locals.get("optimize"):
            return int(frame.f_locals["opset_version"])
    return 0


def when_optimising_onnx(operator: str, domain: str, replace: Callable[..., object]) -> None:
    folding = importlib.import_module("onnxscript.optimizer._constant_folding")
    folding.register(operator, domain)(replace)

"""PyTorch's private names. No other module uses any, so an upgrade is checked here.

Each has no public equal, or one that takes a good part of a decode step's few microseconds.
"""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch._C
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..core.errors import Error

_Function = TypeVar("_Function", bound=Callable[..., object])
_functorch = torch._C._functorch

# How many modes, such as those of fake tensors and of export, intercept each operator.
dispatch_modes = torch._C._len_torch_dispatch_stack
transforms_active = torch._C._are_functorch_transforms_active
jit_tracing = torch._C._is_tracing
profiling = torch._C._autograd._profiler_enabled
# A context that the profiler shows under a name.
profiled_as = torch._C._profiler._RecordFunctionFast
# False inside the `forward` of an autograd function, whose `jvp` sees to the tangents.
tangents_enabled = torch._C._is_fwd_grad_enabled
with_tangents = forward_ad._set_fwd_grad_enabled
# The gradients of `autograd.grad(is_grads_batched=True)` are such tensors.
is_batched = _functorch.is_legacy_batchedtensor
# By a transform of `torch.func`. What `vjp` saved stays so after the transform has ended.
is_wrapped = _functorch.is_functorch_wrapped_tensor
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


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def whole_in_graph(function: _Function) -> _Function:
    """Dynamo puts a call of it into its graph as it is, with no guards on what it reads.

    It then runs on fake tensors, as it does under `torch.export`.
    """
    untraced: list[Callable[..., object]] = []

    def node(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        try:
            return untraced[0](*arguments, **keywords)
        except Error as error:
            if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None:
                raise
            # On this one, Dynamo leaves the call to Python, which then raises the error itself.
            raise NotImplementedError(str(error)) from error

    @constant_when_compiled
    def allow() -> None:
        """Not before Dynamo runs, since importing it takes seconds."""
        untraced[:] = [torch.compiler.disable(function)]
        torch.compiler.allow_in_graph(node)

    def call(*arguments: Any, **keywords: Any) -> object:
        if not torch.compiler.is_dynamo_compiling():
            return function(*arguments, **keywords)
        allow()
        if differentiating():
            # This breaks the graph, whose compiler would not follow our derivatives.
            return untraced[0](*arguments, **keywords)
        # Dynamo gives a keyword `out` a meaning of its own.
        return node(arguments, keywords)

    return cast(_Function, call)


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


@constant_when_compiled
def _transform_takes_gradients() -> bool:
    stack = _functorch.get_interpreter_stack()
    return any(transform.key() == _functorch.TransformType.Grad for transform in stack)


def differentiating() -> bool:
    """Whether forward mode or `torch.func` is taking a derivative."""
    return forward_mode() or (transforms_active() and _transform_takes_gradients())


def transform_hides_memory() -> bool:
    """Whether `vmap` or `functionalize` is on. Neither lets a custom operator write a tensor."""
    kinds = _functorch.TransformType.Vmap, _functorch.TransformType.Functionalize
    return any(transform.key() in kinds for transform in _functorch.get_interpreter_stack())


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def has_known_place(tensor: Tensor) -> bool:
    """Whether Inductor will know where in its buffer a traced tensor lies. It misplaces a custom
    operator's write into a slice whose offset is symbolic, or that is detached from its base."""
    offset = tensor.storage_offset()
    is_base = getattr(torch, "_is_functional_tensor_base")  # noqa: B009  # It has no stub.
    is_whole = isinstance(tensor, FunctionalTensor) and is_base(tensor.elem)
    return type(offset) is int and (offset == 0 or is_view(tensor) or is_whole)


@functools.cache
def _register_copying(operator: object) -> None:
    matcher = importlib.import_module("torch._inductor.pattern_matcher")
    passes = importlib.import_module("torch._inductor.fx_passes.post_grad").pass_patterns
    storage_of = importlib.import_module("torch._inductor.fx_utils").get_node_storage

    def copy_outputs(match: Any, called: object, /, **arguments: Any) -> None:
        graph, (step,) = match.graph, match.nodes
        output = graph.output_node()
        for item in list(step.users) if called is operator else ():
            base = arguments["_all_bases"][item.args[1] - 1]
            # A result that the call has just allocated is nobody else's.
            is_fresh = "empty" in str(base.target) and base.op == "call_function"
            for node in () if is_fresh else output.all_input_nodes:
                if storage_of(node) == storage_of(item):
                    with graph.inserting_after(node), node.meta["val"].fake_mode:
                        copy = graph.call_function(torch.ops.aten.clone.default, (node,))
                        copy.meta["val"] = node.meta["val"].clone()
                    output.replace_input_with(node, copy)

    step = matcher.CallFunctionVarArgs(torch.ops.higher_order.auto_functionalized_v2)
    matcher.register_graph_pattern(step, pass_dict=passes[-1])(copy_outputs)


def keep_copies_of_what_it_writes(operator: object) -> None:
    """Inductor takes `state.clone()` for the state itself, and then updates that in place, so a
    program that returns the copy would return memory that changes. This puts the copy back."""
    if "torch._inductor.compile_fx" in sys.modules:
        _register_copying(operator)


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and not is_zero(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while is_wrapped(tensor):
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


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


def inductor(
    module: torch.fx.GraphModule, inputs: list[Any], mode: str | None, options: dict[str, Any]
) -> Callable[..., Any]:
    inductor = importlib.import_module("torch._inductor")
    patches = inductor.list_mode_options(mode or "default") | options
    compile_fx = importlib.import_module("torch._inductor.compile_fx").compile_fx
    return cast("Callable[..., Any]", compile_fx(module, inputs, config_patches=patches))


def zeros_in_place_of(examples: Any) -> Callable[..., Any]:
    """A function that gives real zeros in the shapes of some fake tensors."""

    def zeros(like: Tensor) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    return lambda *_, **__: torch.utils._pytree.tree_map_only(Tensor, zeros, examples)

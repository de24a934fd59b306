"""`convsmith.warmup`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import rich.console
import rich.progress
import torch

from ..core.errors import InvalidTypeError
from ..core.spec import LAYOUTS
from ..runtime import calls
from ..runtime.requests import Need
from ..runtime.sources import ENVIRONMENT


def _related(need: Need, gradients: bool) -> Iterator[Need]:
    """What a layer that made this call goes on to need.

    Both layouts are among it: a short prompt, a continuation or a gradient can have the other one.
    """
    if need.op not in ("forward", "conv"):
        return
    for layout in LAYOUTS:
        yield (alike := need._replace(layout=layout))
        for each in alike.gradients() if gradients else ():
            for final_dtype in (None, need.final_dtype):
                yield (gradient := each._replace(final_dtype=final_dtype))
                yield gradient.with_position_gradients()
    if need.op == "forward" and not need.spec().formula.ahead:
        # A cache holds what the layer computed, and `new_state` has the weight's dtype.
        for dtype in (need.state_dtype or need.dtype, need.final_dtype, need.weight_dtype):
            yield need._replace(
                op="update", layout=None, state_dtype=dtype or need.dtype, final_dtype=None
            )


def warmup(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Build ahead the kernels that a model needs, under the current autocast and gradient modes.

    That is both layouts, the gradients and the decode steps.

    Args:
        model: It is run once, on copies of its buffers.
        *args: Inputs of the dtypes and devices that it will get. Their sizes do not matter.
        **kwargs: The same, by keyword.

    Example:
        >>> convsmith.warmup(convsmith.nn.CausalConv1d(8, 4), torch.ones(1, 8, 5))
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"model is {type(model).__name__}; expected a torch.nn.Module.")
    # A call that has a plan asks for no kernel.
    calls.forget_plans()
    ENVIRONMENT.asked.clear()
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.random.fork_rng({p.device.index for p in model.parameters() if p.is_cuda}):
        torch.func.functional_call(model, buffers, args, kwargs)
    gradients = torch.is_grad_enabled()
    needs = {related: None for need in ENVIRONMENT.asked for related in _related(need, gradients)}
    with rich.progress.Progress(console=rich.console.Console(stderr=True)) as progress:
        task = progress.add_task("convsmith: warming up", total=len(needs))
        ENVIRONMENT.prepare(needs, lambda spec: progress.advance(task))
        for need in needs:
            ENVIRONMENT.provide(need)
        progress.update(task, completed=len(needs))

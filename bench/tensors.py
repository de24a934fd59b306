"""A workload's tensors, and the calls that compete on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.spec import LAST
from ..ops.causal import causal_conv1d_fn
from ..runtime.kernels import kernels
from ..runtime.requests import Activation
from . import peers
from .timing import Call
from .workloads import Workload


@dataclass
class Contest:
    """`arguments` are those of the reference, whose result `result` the calls must return."""

    calls: dict[str, Call]
    arguments: dict[str, Any]
    result: str = "out"
    # Run before each contender's checked call, so that all start from one state.
    reset: Call = lambda: None
    # The bytes that the workload moves, as a multiple of the baseline's.
    bytes_to_baseline: float = 1.0
    unchecked: dict[str, Call] = field(default_factory=dict)


class Tensors:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.spec, self.model = spec, model = workload.spec, workload.model
        self.activation: Activation = "silu" if model.silu else None
        self.weight = self.random(spec.weight_dtype, model.channels, spec.width) * spec.width**-0.5
        self.bias = self.random(spec.bias_dtype, model.channels) if model.bias else None
        self.arguments = {"weight": self.weight, "bias": self.bias, "silu": model.silu}

    def random(self, dtype: str, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(getattr(torch, dtype))

    def tokens(self, sliced: bool = False, batch: int = 0, length: int = 0) -> Tensor:
        batch, length = batch or self.workload.batch, length or self.workload.size[0]
        channels = self.model.channels
        if self.spec.layout != LAST:
            return self.random(self.spec.dtype, channels, batch, length).transpose(0, 1)
        row = (sliced and self.model.row) or channels
        return self.random(self.spec.dtype, batch, length, row)[..., :channels].mT

    def torch_forms(
        self, silu: bool, around: Callable[[peers.Form], Any] = lambda form: form
    ) -> dict[str, Any]:
        """PyTorch's ways to convolve, eager and compiled. `around` adds a formula to each."""
        spec, on_gpu = self.spec, self.device.type == "cuda"
        plain = peers.torch_forms(silu, spec.dilation, spec.layout == LAST, on_gpu)
        forms = {n: around(form) for n, form in plain.items() if n != "shifts" or spec.width <= 16}
        found = {
            "torch-conv2d" if n == "conv2d" else f"torch/{n}": form for n, form in forms.items()
        }
        if self.workload.compiled:
            torch.compiler.reset()
            # Compiling takes long, so forms that have no chance there are left out.
            names = ["shifts"] if on_gpu else forms if spec.fuse else ["shifts", "conv1d"]
            found |= {
                f"compile/{name}": torch.compile(form, dynamic=False)
                for name, form in forms.items()
                if name in names
            }
        return found

    def forms(self) -> dict[str, peers.Form]:
        spec, on_gpu = self.spec, self.device.type == "cuda"
        found = self.torch_forms(self.model.silu)
        if spec == spec.plain:
            found |= peers.whole_sequences(on_gpu, self.activation)
        ours = partial(causal_conv1d_fn, activation=self.activation, dilation=spec.dilation)
        return {"convsmith": ours} | (found if len(spec.dtypes) == 1 else {})

    def requests(self) -> tuple[Tensor, dict[str, Any]]:
        """A pool of states, and the arguments that give each request its slot and its tokens."""
        count, (length,) = self.workload.batch, self.workload.size
        pool = self.random(self.spec.state_dtype, 2 * count, self.spec.history, self.model.channels)
        options = {"cache_indices": torch.randperm(2 * count, device=self.device)[:count]}
        if self.workload.variant == "ragged":
            cuts = torch.randint(0, count * length, (count - 1,)).sort().values.tolist()
            offsets = [0, *cuts, count * length]
            options["query_start_loc"] = torch.tensor(offsets, device=self.device)
        return pool.mT, options

    def forward(self, x: Tensor, **options: Any) -> Call:
        options |= {"activation": self.activation, "dilation": self.spec.dilation}
        return partial(
            kernels.forward, x, self.weight, self.bias, out=torch.empty_like(x), **options
        )

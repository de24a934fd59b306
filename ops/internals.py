"""PyTorch's private names. No other module uses any, so an upgrade is checked here.

Each has no public equal, or one that takes a good part of a decode step's few microseconds.
"""

from __future__ import annotations

import torch._C

# How many modes, such as those of fake tensors and of export, intercept each operator.
dispatch_modes = torch._C._len_torch_dispatch_stack
transforms_active = torch._C._are_functorch_transforms_active
jit_tracing = torch._C._is_tracing
# Takes a tuple of tensors.
increment_versions = torch._C._increment_version
# Takes a shape, strides and a dtype. It is how Inductor's programs allocate.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

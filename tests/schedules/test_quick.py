"""The kernels of `make quick`: every operation's default schedule, and one emulated CUDA kernel."""

import pytest
from support import assert_correct

from convsmith.core.spec import DENSE_OPS, LAYOUTS, OPS, Geometry, Spec


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS)
def test_each_operation_on_the_cpu(op, layout):
    geometry = Geometry.of(5, 18, 3, padding="causal") if op in DENSE_OPS else None
    assert_correct(Spec.of(op, layout=layout, geometry=geometry))


def test_an_emulated_cuda_kernel():
    assert_correct(Spec.of("forward", "bfloat16"), "h100")

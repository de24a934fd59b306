import gc
import os
import shutil

import hypothesis
import pytest

pytest.register_assert_rewrite("support", "problems")
pytest_plugins = ["counting"]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Kept between runs: a kernel's key changes with the generator's source.
    os.environ["CONVSMITH_CACHE"] = str(config.cache.mkdir("kernels"))
    # After an edit to the generator, only the kernels whose code has changed are compiled again.
    os.environ.setdefault("CONVSMITH_CODE_CACHE", str(config.cache.mkdir("code")))
    # Tests run side by side, and an idle OpenMP thread would spin on the other's core.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # PyTorch and transformers leave many objects for each full collection to visit.
    gc.set_threshold(50_000)
    # Hundreds of child processes would each compile convsmith's modules again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in ("CONVSMITH_ARTIFACTS", "CONVSMITH_COMPILER", "CONVSMITH_JIT"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    """float32, width 4: forward, update and backward in both layouts. Do not change it."""
    from support import cli

    folder = tmp_path_factory.mktemp("artifact")
    cli("build", "--out", folder)
    return folder


@pytest.fixture
def own_artifact(artifact, tmp_path):
    return shutil.copytree(artifact, tmp_path / "artifact", symlinks=True)


def pytest_addoption(parser):
    parser.addoption(
        "--huge", action="store_true", help="also test a tensor of over 2**31 elements"
    )
    parser.addoption(
        "--accept-definitions", action="store_true", help="rewrite tests/definitions/printed"
    )


def pytest_collection_modifyitems(config, items):
    import torch

    for marker, can_run in (("gpu", torch.cuda.is_available()), ("huge", config.option.huge)):
        if not can_run:
            items[:] = [item for item in items if not item.get_closest_marker(marker)]

"""Imports go one way, and each workaround for TVM is still needed."""

import ast
import graphlib
import re

import pytest
from support import ROOT

SHARED = {"core", "__version__"}
MAY_IMPORT = {
    "core": set(),
    "tracing": {"tvm"},
    "definitions": {"tracing", "tvm"},
    "schedules": {"definitions", "tracing", "tvm"},
    "codegen": {"tracing", "schedules", "tvm"},
    "records": set(),
    "artifacts": {"codegen", "records"},
    "runtime": {"artifacts"},
    "ops": {"artifacts", "runtime", "torch"},
    "compat": {"ops", "runtime", "torch"},
    "fusion": {"ops", "runtime", "compat", "torch"},
    "emulator": {"artifacts"},
    "verify": {"artifacts", "records", "runtime", "emulator"},
    "bench": {"tracing", "schedules", "artifacts", "runtime", "ops", "compat", "verify"}
    | {"torch", "tvm"},
    "tuning": {"schedules", "records", "artifacts", "emulator", "verify", "tvm"},
    "kit": {"records", "artifacts", "ops", "compat", "verify", "bench", "tuning", "torch"}
    | {"fusion", "runtime"},
}


def imported(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from (
                [node.module.split(".")[0]] if node.module else (alias.name for alias in node.names)
            )
        elif isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            names = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [alias.name for alias in node.names]
            )
            yield from {name.split(".")[0] for name in names} & {"tvm", "torch"}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports(part):
    paths = [*(ROOT / part).rglob("*.py")]
    assert paths
    assert {name for path in paths for name in imported(path)} - SHARED <= MAY_IMPORT[part]


def modules_imported(path):
    """Within functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for found in (base, *(base / alias.name for alias in node.names)):
                if found.with_name(f"{found.name}.py").exists():
                    yield found.with_name(f"{found.name}.py")


def test_no_imports_go_in_a_circle():
    paths = [path for part in (*MAY_IMPORT, "commands") for path in (ROOT / part).rglob("*.py")]
    for graph in ({path: set(modules_imported(path)) for path in paths}, MAY_IMPORT):
        assert len([*graphlib.TopologicalSorter(graph).static_order()]) >= len(graph)


def test_the_reference_shares_no_code_with_the_kernels():
    found = {name for path in ROOT.glob("verify/reference*.py") for name in imported(path)}
    assert found == {"core"}


def test_definitions_know_nothing_of_loops():
    text = "".join(path.read_text() for path in ROOT.glob("definitions/*.py"))
    assert set(re.findall(r"from \.\.tracing(\S*) import", text)) == {".blocks"}


def test_the_root_shows_the_architecture():
    assert len(list(ROOT.glob("*.py"))) <= 6


def test_tvm_still_refuses_a_shuffle_wider_than_its_sources():
    from tvm import tirx

    with pytest.raises(Exception, match="total_lanes"):
        tirx.Shuffle([tirx.Var("v", "float32x2")], [tirx.const(0)] * 3)


def test_tvm_still_aligns_its_stack_to_less_than_a_cache_line():
    from convsmith.artifacts import builder
    from convsmith.artifacts.manifest import Schedule
    from convsmith.core import targets
    from convsmith.core.spec import Spec

    source = builder.listing(Spec.of("update"), targets.host_cpu(), [Schedule(0, {})], "source")
    assert any(
        "%own" in line and "alloca" in line and "align 16" in line for line in source.splitlines()
    )

"""Lower, compile and link one shared library. The builder calls this in a child process."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tvm_ffi import libinfo

from ..core.c_interface import soname
from ..core.spec import Spec
from ..core.targets import Target
from ..core.toolchain import compiler, run_compiler
from ..schedules import catalog
from ..schedules.space import Knobs, settle
from .backends import GENERATORS
from .header import header
from .reuse import compile_once

# Tracing a deep formula takes some frames for each of its terms.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))

Variants = Sequence[tuple[int, Knobs]]

_NATIVE = Path(__file__).parent / "native"


def _settled(spec: Spec, target: Target, variants: Variants) -> list[tuple[int, Knobs]]:
    space = catalog.space(spec, target)
    return [(size, settle(space, knobs)) for size, knobs in variants]


def _distinct(variants: Variants) -> Variants:
    return [v for i, v in enumerate(variants) if i == 0 or v[1] != variants[i - 1][1]]


def build_library(
    spec: Spec, target: Target, variants: Variants, folder: Path
) -> list[dict[str, int]]:
    """Write kernel.so into `folder`, and for a GPU kernel.cu, .ptx and .log too.

    Returns each variant's knobs, with the defaults filled in.
    """
    command = compiler(target.machine)
    variants = _settled(spec, target, variants)
    program, host = catalog.trace(spec, target, _distinct(variants))
    generator = GENERATORS[target.backend](program, host, target)
    tables = header(program, target, generator.declarations())

    def compile_() -> None:
        (folder / "generated.h").write_text(tables)
        (folder / "exports").write_text("{ global: __tvm_ffi_run*; convsmith_*; local: *; };")
        includes = (".", libinfo.find_include_path(), libinfo.find_dlpack_include_path())
        flags = ["-O2", "-fPIC", "-pthread", *(f"-I{path}" for path in includes)]
        with ThreadPoolExecutor(1) as beside:
            launcher = beside.submit(
                run_compiler, [*command, *flags, "-c", str(_NATIVE / "launcher.c")], folder
            )
            generator.host_module().write_to_file(str(folder / "kernel.o"))
            inputs = generator.link_inputs(folder)
            launcher.result()
        flags = ["-shared", "-pthread", "-Wl,--version-script=exports,-S"]
        flags += [f"-Wl,-soname,{soname(spec, target.backend)}", "launcher.o", "kernel.o"]
        run_compiler([*command, *flags, *inputs, "-o", "kernel.so"], folder)

    facts = target, variants, command, tables, getattr(program.arithmetic, "imports", None)
    compile_once([host, *generator.workers], facts, folder, compile_)
    return [dict(knobs) for _, knobs in variants]


def listing(spec: Spec, target: Target, variants: Variants, form: str) -> str:
    """A kernel's `definition`, `tir`, `source` (LLVM IR or CUDA) or `asm` (assembly or PTX)."""
    if form == "definition":
        return str(catalog.definition(spec).function().script())
    program, host = catalog.trace(spec, target, _distinct(_settled(spec, target, variants)))
    if form == "tir":
        functions = [host, *(worker.function for worker in program.workers.values())]
        return "\n\n".join(function.script() for function in functions)
    return GENERATORS[target.backend](program, host, target).listing(form)

"""For each kind of device: how a traced program becomes code, and what the launcher is told."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import ir, tirx

from ..core.backends import CPU, CUDA, Backend
from ..core.targets import Target
from ..core.toolchain import CUDA_RELEASE, compile_cuda
from ..schedules.convolution import summed_groups
from ..tracing.program import Program
from .header import braces

_EMBED = """
.section .rodata
.global cs_cubin, cs_ptx
.balign 16
cs_cubin: .incbin "kernel.cubin"
cs_ptx: .incbin "kernel.ptx"
.byte 0
.section .note.GNU-stack,"",%progbits
"""
# TVM includes this header in all CUDA. No kernel uses it, and NVRTC would read it for a second.
_TYPE_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s+namespace std \{[^}]*\}")
# TVM describes every variable for a debugger, which makes LLVM's last stage a third slower.
_DEBUG_INFO = re.compile(r"\n +#dbg_.*|,? !dbg !\d+|\n!llvm\.dbg\.cu.*")


def _module(functions: list[Any], target: Any) -> Any:
    # Schedules trace flat, vectorised TensorIR, which is what TVM's lowering passes would produce.
    return tvm.IRModule(
        {f.attrs["global_symbol"]: f.with_attr("target", target) for f in functions}
    )


class _Llvm:
    """The host function and its workers are all CPU code."""

    def __init__(self, program: Program, host: Any, target: Target) -> None:
        self.program, self.host, self.target = program, host, target
        self.workers = [worker.function for worker in program.workers.values()]

    @property
    def _level(self) -> int:
        """Schedules unroll and vectorise by themselves, so level 1 is as fast for whole sequences,
        and a third sooner to build. The other kernels have loops that gain up to a tenth at 3."""
        spec = self.program.spec
        is_simple = spec.op == "forward" or (spec.op == "backward" and not summed_groups(spec))
        return 1 if is_simple or self.target.backend == CUDA else 3

    def _llvm(self, functions: list[Any], **options: Any) -> Any:
        options |= {"kind": "llvm", "opt-level": self._level}
        options["mtriple"] = f"{self.target.machine}-linux-gnu"
        target = tvm.target.Target(options)
        module = tvm.get_global_func("target.build.llvm")(_module(functions, target), target)
        with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
            print(_DEBUG_INFO.sub("", module.inspect_source("ll")), file=file, flush=True)
            return tvm.get_global_func("ffi.Module.load_from_file.ll")(file.name, "ll")

    def host_module(self) -> Any:
        host = self.host
        if imports := getattr(self.program.arithmetic, "imports", None):
            text = ir.StringImm("\n".join(imports.values()))
            host = host.with_body(tirx.AttrStmt(0, "pragma_import_llvm", text, host.body))
        if self.target.machine == "aarch64":
            return self._llvm([host, *self.workers], mattr=["+neon"])
        # Otherwise LLVM splits every 512-bit vector in two.
        return self._llvm([host, *self.workers], mcpu=self.target.name, mattr=["-prefer-256-bit"])

    def declarations(self) -> list[str]:
        symbols = [f"cs_{name}" for name in self.program.workers]
        return [
            "typedef int32_t Worker(int64_t *fields, int64_t part, int64_t parts);",
            f"Worker {', '.join(symbols)};",
            f"static Worker *const WORKERS[] = {braces(*symbols)};",
        ]

    def link_inputs(self, folder: Path) -> list[str]:
        """What the linker needs besides the host's object. Files for it go into `folder`."""
        return ["-l:libgomp.so.1", "-lm"]

    def listing(self, form: str) -> str:
        text = self.host_module().inspect_source("ll" if form == "source" else "asm")
        noise = (".cfi_", "!", "; ModuleID")
        return "\n".join(line for line in text.splitlines() if not line.lstrip().startswith(noise))


class _Cuda(_Llvm):
    """The workers are GPU kernels, which the library holds as a cubin and as PTX."""

    def host_module(self) -> Any:
        return self._llvm([self.host])

    def _source(self) -> str:
        target = tvm.target.Target({"kind": "cuda", "arch": self.target.name})
        module = _module(self.workers, target)
        source = tvm.get_global_func("target.build.cuda")(module, target).inspect_source("cuda")
        return _TYPE_TRAITS.sub("", str(source))

    def declarations(self) -> list[str]:
        kernels = [
            braces(f'"cs_{name}"', len(w.parameters), braces(*w.parameters))
            for name, w in self.program.workers.items()
        ]
        return [
            f'#define TARGET "{self.target.name}"\n#define CUDA_RELEASE "{CUDA_RELEASE}"',
            f"#define KERNELS_WAIT {int(self.program.wait_for_earlier_kernels is not None)}",
            f"enum {{ KERNEL_COUNT = {len(kernels)} }};",
            "static const struct { const char *name; int count, fields[2 * FIELD_COUNT];",
            f"  }} KERNELS[] = {braces(*kernels)};",
        ]

    def link_inputs(self, folder: Path) -> list[str]:
        source = self._source()
        code = compile_cuda(source, self.target.sm)
        (folder / "kernel.cu").write_text(source)
        (folder / "kernel.cubin").write_bytes(code.cubin)
        (folder / "kernel.ptx").write_bytes(code.ptx)
        (folder / "kernel.log").write_bytes(code.log)
        (folder / "embed.s").write_text(_EMBED)
        return ["embed.s", "-ldl"]

    def listing(self, form: str) -> str:
        source = self._source()
        return source if form == "source" else compile_cuda(source, self.target.sm).ptx.decode()


GENERATORS: dict[Backend, type[_Llvm]] = {CPU: _Llvm, CUDA: _Cuda}

"""Single PTX instructions that TensorIR cannot ask for."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from ...tracing.statements import Memory
from ...tracing.values import Value, apply, emit

# Each type's name in CUDA C, and its constraint in inline assembly.
_KINDS = {
    "uint16": ("unsigned short", "h"),
    "uint32": ("unsigned", "r"),
    "int32": ("int", "r"),
    "int64": ("long long", "l"),
    "float32": ("float", "f"),
}


def _closed(text: str) -> str:
    return text if text.startswith("{") else f"{text};"


def _call(text: str, returns: str, parameters: list[str], body: str, *arguments: object) -> object:
    signature = f"({', '.join(parameters)}) {{ {body} }}\n"
    words = "".join(c if c.isalnum() else "_" for c in text.split()[0])
    name = f"ptx_{words}_{zlib.crc32(signature.encode()):08x}"
    kind = "void" if returns == "void" else _KINDS[returns][0]
    source = f"__device__ __forceinline__ {kind} {name}{signature}"
    return cuda_func_call(name, *arguments, source_code=source, return_type=returns)


def _inputs(operands: Sequence[Value]) -> tuple[list[str], str]:
    kinds = list(enumerate(_KINDS[operand.dtype] for operand in operands))
    return (
        [f"{name} a{i}" for i, (name, _) in kinds],
        ", ".join(f'"{letter}"(a{i})' for i, (_, letter) in kinds),
    )


def pure(text: str, dtype: str, *operands: Value) -> Value:
    """An instruction with no effect but its result, item by item. That is %0; operands follow."""
    (name, letter), (parameters, inputs) = _KINDS[dtype], _inputs(operands)
    body = f'{name} r; asm("{_closed(text)}" : "={letter}"(r) : {inputs}); return r;'
    return apply(lambda *a: _call(text, dtype, parameters, body, *a), *operands, dtype=dtype).let()


def ptx(text: str, results: Sequence[str | Value] = (), *operands: Value) -> list[Value]:
    """An instruction that runs here and once. Results are %0 and on, and the operands follow.

    A result is a dtype, or the value that its register holds beforehand.
    """
    cells, places, outputs = [], [], []
    for i, result in enumerate(results):
        fresh = isinstance(result, str)
        cells.append(Memory.allocate(result if isinstance(result, str) else result.dtype, 1))
        if isinstance(result, Value):
            cells[i].store(0, result)
        name, letter = _KINDS[cells[i].dtype]
        places.append(f"{name} *r{i}")
        outputs.append(f'"{"=" if fresh else "+"}{letter}"(*r{i})')
    parameters, inputs = _inputs(operands)
    body = f'asm volatile("{_closed(text)}" : {", ".join(outputs)} : {inputs} : "memory");'
    arguments = [cell.pointer() for cell in cells] + [operand.expr for operand in operands]
    emit(tirx.Evaluate(_call(text, "void", places + parameters, body, *arguments)))
    return [cell.load(0) for cell in cells]


def shared_address(memory: Memory) -> Value:
    """Where shared memory begins, as the 32-bit byte address that instructions take."""
    call = tirx.call_pure_extern("uint32", "__cvta_generic_to_shared", memory.pointer())
    return Value([tirx.Cast("uint32", call)], "uint32").let()

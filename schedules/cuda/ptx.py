"""Single PTX instructions, through TVM's typed `T.ptx`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda.codegen.registry import get_codegen
from tvm.backend.cuda.ptx import PTXNamespace

from ...tracing.statements import Memory
from ...tracing.values import Condition, Int, Value, bundle, constant, declare, emit, matched

WARP = 32
_INSTRUCTIONS = PTXNamespace()


@functools.cache
def _form(
    name: str, results: tuple[str, ...], operands: tuple[str | int, ...], is_guarded: bool
) -> Callable[[list[Any]], Any]:
    """A function from an instruction's registers to its call. An operand is a dtype or an
    immediate. TVM takes half a millisecond to check and render a form, so it does that once."""
    zero = [tirx.const(0, "int64")]
    places = [tirx.BufferLoad(declare(dtype, 1, "result", "local"), zero) for dtype in results]
    stand_ins = [each if isinstance(each, int) else tirx.Var("operand", each) for each in operands]
    guard = {"pred": tirx.Var("wanted", "bool"), "preserve_dst": bool(results)}
    call = _INSTRUCTIONS[name](*places, *stand_ins, **(guard if is_guarded else {}))
    rendered, _ = get_codegen(call.op.name)(call.args)
    helper, *parameters, source = rendered.args
    are_pointers = [isinstance(each.ty, ir.PointerType) for each in parameters]

    def apply(registers: list[Any]) -> Any:
        pairs = zip(registers, are_pointers, strict=True)
        arguments = (tirx.reinterpret("handle", r) if is_pointer else r for r, is_pointer in pairs)
        return ir.Call(rendered.op, [helper, *arguments, source], ret_ty=rendered.ty)

    return apply


def ptx(
    name: str, results: Sequence[str] = (), *operands: Value | int, wanted: Condition = True
) -> list[Value]:
    """Run one instruction, whose `results` have these dtypes. A Python int is an immediate.

    Unless `wanted`, it does nothing and its results are 0. That takes a predicate, and no branch.
    """
    registers = [Memory.allocate(dtype, 1, "result") for dtype in results]
    # An instruction takes an address as an unsigned number.
    given = [
        o.cast("uint64") if isinstance(o, Value) and o.dtype == "int64" else o for o in operands
    ]
    kinds = tuple(each.dtype if isinstance(each, Value) else each for each in given)
    inputs = [each.expr for each in given if isinstance(each, Value)]
    if wanted is not True:
        inputs.append(constant(wanted, "bool").expr)
        for register in registers:
            register.store(0, 0)
    places = [tirx.BufferLoad(each.buffer, [constant(0).expr]) for each in registers]
    emit(tirx.Evaluate(_form(name, tuple(results), kinds, wanted is not True)([*places, *inputs])))
    return [register.load(0) for register in registers]


def each_item(name: str, dtype: str, *operands: Value) -> Value:
    """An instruction of one result, for each item of the operands."""
    return bundle(ptx(name, [dtype], *items)[0] for items in zip(*matched(operands), strict=True))


def word(number: int) -> Value:
    return constant(number, "uint32")


def held(value: Value) -> Value:
    """The same integer, kept in a register. NVRTC would compute it again in each turn of a loop."""
    bits = 64 if value.dtype == "int64" else 32
    (copy,) = ptx(f"mov.b{bits}", [f"uint{bits}"], value.cast(f"uint{bits}"))
    return copy.cast(value.dtype).let()


def advanced(address: Value, count: Int, size: Int) -> Value:
    """`count` steps of `size` bytes on, in one instruction. Both must fit in 32 bits."""
    if isinstance(count, int) and (count == 0 or isinstance(size, int)):
        return address + count * size
    factors = (constant(factor, "int32").cast("int32") for factor in (count, size))
    # The assembler makes one instruction of these two, and three of a `mad.wide`.
    return (address + ptx("mul.wide.s32", ["int64"], *factors)[0]).let("at")


def from_lane(value: Value, lane: Value, lanes: Value) -> Value:
    """What another lane of the warp has. `lanes` has a bit for each one that takes part."""
    (found,) = ptx("shfl_sync.idx.b32", [value.dtype], value, lane, word(WARP - 1), lanes)
    return found


def from_partner(value: Value, distance: int, lanes: Value) -> Value:
    """What the lane has whose number differs in the bit `distance`."""
    (found,) = ptx(
        "shfl_sync.bfly.b32", [value.dtype], value, word(distance), word(WARP - 1), lanes
    )
    return found


def lanes_where(condition: Value) -> Value:
    """A bit for each lane of a whole warp."""
    return ptx("vote_sync.ballot.b32", ["uint32"], condition, word(2**WARP - 1))[0]


def count_lanes(condition: Value) -> Value:
    return ptx("popc.b32", ["uint32"], lanes_where(condition))[0].cast("int64")


def barrier() -> None:
    emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))


def wait_for_earlier_kernels() -> None:
    """Programmatic dependent launch, from sm_90 on. No global memory may be touched before this.

    The next kernel may then be started at once, since it too must wait for this one to end. After
    an ordinary launch both instructions do nothing.
    """
    ptx("griddepcontrol.wait")
    ptx("griddepcontrol.launch_dependents")


def shared_address(memory: Memory) -> Value:
    """Where shared memory begins, as the 32-bit byte address that instructions take."""
    call = tirx.call_pure_extern("uint32", "__cvta_generic_to_shared", memory.pointer())
    return Value([tirx.Cast("uint32", call)], "uint32").let()

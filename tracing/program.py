"""A kernel library as TensorIR: one host function, and the workers that it starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ..core.errors import Error
from ..core.signatures import Fields
from .arithmetic import Arithmetic, itemsize, storage
from .blocks import Blocks
from .statements import Memory, extern, loop, pointer_type, sequence, when
from .values import Condition, Int, Trace, Value, ceil_div, constant, emit

_THREADS = 128


@dataclass(frozen=True)
class Worker:
    """A traced function. A GPU kernel takes the fields `parameters`."""

    function: Any
    parameters: tuple[int, ...] = ()


@dataclass
class _Function:
    """What the function that is being traced has read of the fields so far."""

    trace: Trace
    # On a CPU, the array of all fields. A GPU kernel takes each one as a parameter instead.
    array: Memory | None = None
    parameters: list[tuple[int, Any]] = dataclasses.field(default_factory=list)
    values: dict[str, Value] = dataclasses.field(default_factory=dict)
    pointers: dict[str, Any] = dataclasses.field(default_factory=dict)
    memories: dict[tuple[str, str], Memory] = dataclasses.field(default_factory=dict)
    written: set[str] = dataclasses.field(default_factory=set)


class Program:
    """Traces a library: a host function, and the workers that it starts.

    They share no values, only the call's *fields*: one array of its addresses, strides, sizes and
    numbers, to which the host may add its own.
    """

    def __init__(self, definition: Blocks, arithmetic: Arithmetic, host_memory: bool) -> None:
        self.definition = definition
        self.spec = definition.spec
        # Whether the host function can read the tensors.
        self.host_memory = host_memory
        self.fields = Fields(self.spec)
        self.arithmetic = arithmetic
        self.workers: dict[str, Worker] = {}
        # Tells apart the workers of several schedules in one library.
        self.variant = ""
        # What every GPU kernel does first, if it may be started before the one ahead of it ends.
        self.wait_for_earlier_kernels: Callable[[], None] | None = None
        # The host function, and the worker that it is tracing, if any.
        self._open: list[_Function] = []

    def field(self, name: str) -> Value:
        function = self._open[-1]
        if function.array and name in function.written:
            # A load in the prologue would come too early.
            return function.array.load(self.fields[name])
        if name not in function.values:
            var = tirx.Var(name, "int64")
            if function.array:
                index = [tirx.const(self.fields[name], "int64")]
                load = tirx.BufferLoad(function.array.buffer, index)
                function.trace.prologue.append(tirx.Bind(var, load))
            else:
                function.parameters.append((self.fields[name], var))
            function.values[name] = Value([var], "int64")
        return function.values[name]

    def memory(self, name: str, dtype: str) -> Memory:
        """The memory whose address is in a field."""
        function = self._open[-1]
        if (name, dtype) not in function.memories:
            view = Memory.at(self._pointer(name), dtype, name, function.trace.prologue)
            function.memories[name, dtype] = view
        return function.memories[name, dtype]

    def _pointer(self, name: str) -> Any:
        function = self._open[-1]
        if function.array:
            return self.field(name).expr
        # As a pointer parameter, it is known to be in global memory.
        if name not in function.pointers:
            function.pointers[name] = tirx.Var(f"{name}_data", pointer_type("uint8"))
            function.parameters.append((self.fields[name], function.pointers[name]))
        return function.pointers[name]

    def share(self, name: str, value: Int) -> None:
        """On the host: give the workers a value, which they read with `field(name)`."""
        host = self._open[-1]
        assert host.array
        self.fields.claim(name)
        host.written.add(name)
        host.array.store(self.fields[name], value)

    def scratch(self, name: str, dtype: str, count: Int) -> None:
        """On the host: reserve memory for this call, which anyone reads with `memory(name)`."""
        address = self._service("int64", "cs_reserve", count * itemsize(dtype))
        with when(address.eq(0)):
            self.stop()
        self.share(name, address)
        self._open[-1].memories[name, dtype] = Memory.at(address.expr, storage(dtype), name)

    def require(self, holds: Condition, error: type[Error], message: str, *numbers: Int) -> None:
        """End the call with `error` unless `holds`. `{}` stands for a number. A GPU kernel can
        only trap, as one of PyTorch's does on a bad index."""
        with when(~constant(holds, "bool")):
            if not self._open[-1].array:
                extern("void", "__trap")
                return
            texts = map(ir.StringImm, (error.__name__, message.replace("{}", "%ld")))
            self._service("void", "cs_fail", *texts, *numbers, *[0] * (4 - len(numbers)))
            self.stop()

    def stop(self) -> None:
        emit(tirx.Return(tirx.const(0, "int32")))

    def threads(self) -> Value:
        """On the host: how many CPU threads a worker may be given."""
        return self._service("int64", "cs_threads")

    def parallel(
        self,
        name: str,
        parts: Int,
        body: Callable[[Value, Value], None],
        prepare: Callable[[Int], Int] = lambda parts: parts,
    ) -> None:
        """On the host: run `body(part, parts)` on at most `parts` CPU threads, and wait.

        `prepare` is traced after `body` and runs before it, so it can reserve what that needs. It
        gives `parts`, or fewer.
        """
        if name not in self.workers:
            part, count = tirx.Var("part", "int64"), tirx.Var("parts", "int64")
            with self._cpu_function(name, part, count):
                body(Value([part], "int64"), Value([count], "int64"))
        parts = prepare(parts)
        self._service("void", "cs_parallel", list(self.workers).index(name), parts)

    def launch(
        self,
        name: str,
        blocks: Int,
        threads: int,
        body: Callable[[Value, Value], None],
        resident: int = 1,
        running: Int | None = None,
    ) -> None:
        """On the host: queue `body(block, thread)` on the GPU, with few enough registers for
        `resident` blocks to share a multiprocessor. A block has `threads`, or only `running`."""
        if name not in self.workers:
            self._gpu_function(name, threads, body, resident)
        started = threads if running is None else running
        self._service("void", "cs_launch", list(self.workers).index(name), blocks, started)

    def for_each(self, name: str, count: str, body: Callable[[Value], None]) -> None:
        """On the host: `body` of each number below the field `count`, where the tensors are."""

        def kernel(block: Value, thread: Value) -> None:
            with when((number := (block * _THREADS + thread).let()) < self.field(count)):
                body(number)

        if self.host_memory:
            for number in loop(self.field(count)):
                body(number)
        else:
            self.launch(name, ceil_div(self.field(count), _THREADS), _THREADS, kernel)

    def trace_host(self, body: Callable[[], None]) -> Any:
        with self._cpu_function("host"):
            body()
        return self.workers.pop("host").function

    def _service(self, dtype: str, name: str, *arguments: Any) -> Value:
        """Call a function of the C launcher."""
        array = self._open[-1].array
        assert array
        return extern(dtype, name, array.pointer(), *arguments)

    @contextmanager
    def _cpu_function(self, name: str, *parameters: Any) -> Iterator[None]:
        trace = Trace(self.arithmetic, hides_values=True)
        fields = tirx.Var("fields", pointer_type("int64"))
        with trace.activate():
            array = Memory.at(fields, "int64", "fields", trace.prologue)
            self._open.append(_Function(trace, array))
            yield
            self.stop()
            self._open.pop()
        body = sequence(trace.prologue + trace.scopes[0])
        function = tirx.PrimFunc([fields, *parameters], body, ir.PrimType("int32"))
        self.workers[name] = Worker(function.with_attr("global_symbol", f"cs_{name}"))

    def _gpu_function(
        self, name: str, threads: int, body: Callable[[Value, Value], None], resident: int
    ) -> None:
        trace = Trace(self.arithmetic)
        extents = {"blockIdx.x": 2**31 - 1, "threadIdx.x": threads}
        indices = {tag: tirx.Var(tag.replace(".", "_"), "int32") for tag in extents}
        with trace.activate():
            self._open.append(_Function(trace))
            if self.wait_for_earlier_kernels:
                self.wait_for_earlier_kernels()
            body(*(Value([var], "int32").cast("int64").let() for var in indices.values()))
        statement = sequence(trace.prologue + trace.scopes[0])
        for tag, extent in reversed(extents.items()):
            axis = tirx.IterVar(ir.Range(0, extent), indices[tag], tirx.IterVar.ThreadIndex, tag)
            statement = tirx.AttrStmt(axis, "thread_extent", tirx.const(extent, "int32"), statement)
        fields, parameters = zip(*self._open.pop().parameters, strict=True)
        function = tirx.PrimFunc(parameters, statement).with_attr(
            {
                "global_symbol": f"cs_{name}",
                "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH),
                "tirx.is_global_func": True,
                # Without a bound, ptxas spills registers to fit more blocks on a multiprocessor.
                "tirx.launch_bounds_min_blocks_per_sm": resident,
                "tirx.kernel_launch_params": list(extents),
            }
        )
        self.workers[name] = Worker(function, fields)

"""A definition at fixed sizes, scheduled by TVM's own rules: the baseline for the templates.

`bench/stock.py` runs what is built here, with no TVM in its process.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.s_tir import meta_schedule as ms
from tvm.sym import Analyzer

from ..core.spec import Spec
from ..core.targets import Target
from ..core.toolchain import compile_cuda, compiler, run_compiler
from ..schedules import catalog
from ..schedules.meta import sizes_of, skip_tensor_intrinsics
from ..tracing.blocks import Blocks, Expr

# Candidates that are timed before the cost model learns from them, and those that are kept.
_BATCH = 32
_KEPT = 3


def fixed(spec: Spec, shapes: Mapping[str, Sequence[int]], numbers: Mapping[str, int]) -> Any:
    """The definition, for a call with these tensors and numbers alone."""
    definition = _FromZero(spec, sizes_of(spec, shapes) | dict(numbers))
    catalog.define(definition)
    _fold_indices(definition)
    return definition.function().with_attr("global_symbol", "main")


def _fold_indices(definition: Blocks) -> None:
    """With no index tensors, the blocks that find sequences and slots come to constants. TVM's
    rules would take them for tables, and could not tell what a block reads through them."""
    blocks = definition.blocks

    def inline(load: Any) -> Any:
        block = blocks.get(load.source.name)
        if "float" in str(load.ty.dtype) or not block or block.init is not None:
            return load
        at = {a.var.__chandle__(): i for a, i in zip(block.iter_vars, load.indices, strict=True)}
        return tvm_ffi.structural_map(
            block.body.value, (ir.Var, lambda var: at.get(var.__chandle__(), var))
        )

    def fold(expr: Any, block: Any) -> Any:
        analyzer = Analyzer()
        for axis in block.iter_vars:
            analyzer.bind(axis.var, axis.dom)
        return analyzer.simplify(tvm_ffi.structural_map(expr, (ir.TensorLoad, inline)))

    for name, block in [(name, block) for name, block in blocks.items() if block.init is None]:
        guarded = isinstance(block.body, tirx.IfThenElse)
        if guarded and not int(fold(block.body.condition, block)):
            del blocks[name]
            continue
        store = block.body.then_case if guarded else block.body
        # An axis of size 1 would fold to 0, and TVM's rules want it named.
        indices = [i if isinstance(i, ir.Var) else fold(i, block) for i in store.indices]
        body = tirx.BufferStore(store.buffer, fold(store.value, block), indices)
        blocks[name] = s_tir.SBlock(
            block.iter_vars, [], [], name, body, annotations=block.annotations
        )


class _FromZero(Blocks):
    """TVM shares a sum among threads only if it starts from 0, so a bias is added afterwards."""

    def sum(
        self,
        name: str,
        shape: Sequence[Expr],
        over: Sequence[Expr],
        term: Callable[..., Expr],
        start: Callable[..., Expr] | None = None,
        materialized: bool = False,
    ) -> Any:
        if start is None:
            return super().sum(name, shape, over, term)
        total = super().sum(f"{name}_sum", shape, over, term)
        return self.compute(name, shape, lambda b, d, t: total[b, d, t] + start(b, d, t))


def _seconds(function: Any, machine: Any, tensors: Sequence[Any]) -> float:
    library = tirx.build(tvm.IRModule({"main": function}), machine)
    timer = library.time_evaluator("main", tvm.cpu(), number=1, repeat=3, min_repeat_ms=2)
    return float(timer(*tensors).min)


def _search(function: Any, machine: Any, trials: int) -> list[Any]:
    """MetaSchedule's evolutionary search, with its default rules. The fastest come first."""
    skip_tensor_intrinsics()
    module = tvm.IRModule({"main": function})
    context = ms.TuneContext(
        module,
        target=machine,
        # The rules for x86 are these and one for int8 products, which needs the intrinsics.
        space_generator=ms.space_generator.PostOrderApply(
            sch_rules="llvm", postprocs="llvm", mutator_probs="llvm"
        ),
        search_strategy=ms.search_strategy.EvolutionarySearch(
            population_size=4 * _BATCH, init_min_unmeasured=min(trials, _BATCH), genetic_num_iters=2
        ),
        rand_state=1,
        num_threads=len(os.sched_getaffinity(0)),
        logger=logging.getLogger(__name__),
    )
    # One batch leaves a model nothing to guide.
    model = ms.cost_model.RandomModel()
    if trials > _BATCH:
        model = ms.cost_model.XGBModel(num_warmup_samples=_BATCH)
    database = ms.database.MemoryDatabase()
    workload = database.commit_workload(module)
    context.pre_tuning(trials, _BATCH, database=database, cost_model=model)
    tensors = [
        tvm.runtime.tensor(np.full([*map(int, buffer.shape)], 0.5, str(buffer.dtype)))
        for buffer in function.params
    ]
    timed = []
    while candidates := context.generate_measure_candidates():
        results = []
        for candidate in candidates:
            seconds = _seconds(candidate.sch.mod["main"], machine, tensors)
            timed.append((seconds, candidate.sch.mod["main"]))
            results.append(ms.runner.RunnerResult([seconds], None))
            record = ms.database.TuningRecord(candidate.sch.trace, workload, [seconds], machine, [])
            database.commit_tuning_record(record)
        context.notify_runner_results(candidates, results)
        model.update(context, candidates, results)
    return [scheduled for _, scheduled in sorted(timed, key=lambda pair: pair[0])]


def for_cpu(
    function: Any, target: Target, threads: int, trials: int, library: Path
) -> tuple[list[str], list[str]]:
    """Search, and write the best schedules. Returns their functions, and the tensors they take."""
    features: dict[str, Any] = {"mcpu": target.name, "mattr": ["-prefer-256-bit"]}
    if target.machine == "aarch64":
        features = {"mattr": ["+neon"]}
    machine = tvm.target.Target({"kind": "llvm", "num-cores": threads} | features)
    # The mode is TVM's own, for any cores.
    tvm.get_global_func("runtime.config_threadpool")(0, threads)
    found = {
        f"candidate{i}": scheduled.with_attr("global_symbol", f"candidate{i}")
        for i, scheduled in enumerate(_search(function, machine, trials)[:_KEPT])
    }
    tirx.build(tvm.IRModule(found), machine).write_to_file(str(code := library.with_suffix(".o")))
    inputs = str(Path(__file__).parent / "native" / "stock.c"), str(code), "-fopenmp", "-lm"
    command = [*compiler(target.machine), "-O2", "-shared", "-fPIC", *inputs, "-o", str(library)]
    run_compiler(command, library.parent)
    return [*found], [parameter.name for parameter in function.params]


def for_gpu(
    function: Any, target: Target, names: Sequence[str]
) -> tuple[bytes, list[tuple[str, list[str], dict[str, int]]], dict[str, int]]:
    """Schedule with the first of dlight's rules `names` that applies.

    Returns the PTX; each launch's kernel, buffers and extents by thread axis; and the bytes of each
    buffer that is not an argument.
    """
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
    machine = tvm.target.Target({"kind": "cuda", "arch": target.name} | limits, host="llvm")
    with machine:
        rules = dlight.ApplyDefaultSchedule(*(getattr(dlight.gpu, name)() for name in names))
        module = rules(tvm.IRModule({"main": function}))
    lower, _, finish = tirx.get_tir_pipeline("s_tir")
    module = lower(tirx.transform.BindTarget(machine)(module))
    launches, scratch = [], {}

    def note(node: Any) -> None:
        if isinstance(node, tirx.AllocBuffer):
            size = math.prod(map(int, node.buffer.shape))
            scratch[node.buffer.name] = size * tvm_ffi.dtype(str(node.buffer.dtype)).itemsize
        elif isinstance(node, ir.Call) and (axes := getattr(node.attrs, "launch_params", None)):
            kernel, *rest = node.args
            buffers = [pointer.args[0].name for pointer in rest[: -len(axes)]]
            extents = zip(map(str, axes), map(int, rest[-len(axes) :]), strict=True)
            launches.append((str(kernel.value), buffers, dict(extents)))

    tvm_ffi.structural_walk(module["main"].body, note)
    kernels = finish()(tirx.transform.Filter(lambda f: "tirx.is_global_func" in f.attrs)(module))
    source = tvm.get_global_func("target.build.cuda")(kernels, machine).inspect_source("cuda")
    return compile_cuda(str(source), target.sm).ptx, launches, scratch

"""MetaSchedule's evolutionary search over a schedule's knobs.

The workload is the unscheduled definition. A trace samples each knob and notes it on the root
block, and the schedule is generated from those notes.
"""

from __future__ import annotations

import logging
import random
import signal
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..core.spec import Spec
from ..core.targets import CPUS, Target
from ..records.format import Trial
from ..schedules import catalog
from ..schedules.space import Space, settle

_POPULATION = 48
_PREFIX = "knob."


def _workload(spec: Spec) -> Any:
    program, _ = catalog.trace(spec, CPUS[0], [])
    function = next(iter(program.workers.values())).function
    # MetaSchedule takes only buffers of fixed shape as parameters.
    slots = tirx.decl_buffer((program.fields.count,), "int64", "slots", layout=None)
    values = slots.data, tirx.const(0, "int64"), tirx.const(1, "int64")
    body = tirx.SeqStmt([*map(tirx.Bind, function.params, values), function.body])
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    attributes = {"global_symbol": "main", "s_tir": True}
    return tvm.IRModule({"main": tirx.PrimFunc([slots], root).with_attr(attributes)})


@contextmanager
def _interrupt_afterwards() -> Iterator[None]:
    """Within a callback, MetaSchedule would turn Ctrl-C into an error of its own."""
    pressed = []
    usual = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        signal.raise_signal(signal.SIGINT)


def _samples(trace: Any) -> list[Any]:
    return [step for step in trace.insts if step.kind.name == "SampleCategorical"]


def _knobs(space: Space, schedule: Any) -> dict[str, int]:
    notes = schedule.mod["main"].body.block.annotations
    return {name: int(notes[_PREFIX + name]) for name in space}


@derived_object
class _Mutator(ms.mutator.PyMutator):  # type: ignore[misc]
    """Draws one knob anew."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def _initialize_with_tune_context(self, context: Any) -> None:
        return

    def apply(self, trace: Any, _: Any = None) -> Any:
        step = self.random.choice(_samples(trace))
        return trace.with_decision(step, self.random.randrange(len(step.attrs[0])), False)

    def clone(self) -> Any:
        return _Mutator(self.random.getrandbits(31))


@derived_object
class _CostModel(ms.cost_model.PyCostModel):  # type: ignore[misc]
    """Ridge regression of log time on the knobs' choices, for each size class. A candidate scores
    by the class in which it looks best, on coefficients drawn from their uncertainty."""

    def __init__(self, space: Space, trials: list[Trial], seed: int) -> None:
        self.space, self.trials, self.random = space, trials, np.random.default_rng(seed)
        self.weights: Any = None

    def features(self, knobs: Sequence[dict[str, int]]) -> Any:
        pairs = [(name, choice) for name, options in self.space.items() for choice in options]
        return np.array(
            [[point.get(name) == choice for name, choice in pairs] for point in knobs], float
        )

    def refit(self) -> None:
        if passed := [trial for trial in self.trials if not trial.rejected]:
            x, y = (
                self.features([trial.knobs for trial in passed]),
                np.log([trial.us for trial in passed]),
            )
            inverse = np.linalg.inv(x.T @ x + 0.5 * np.eye(x.shape[1]))
            noise = np.linalg.cholesky(inverse) @ self.random.normal(
                0, 0.04, (len(inverse), y.shape[1])
            )
            self.weights = inverse @ x.T @ (np.minimum(y - np.median(y, 0), 0.3)) + noise

    def predict(self, context: Any, candidates: Sequence[Any]) -> Any:
        if self.weights is None:
            return self.random.random(len(candidates))
        logs = self.features([_knobs(self.space, c.sch) for c in candidates]) @ self.weights
        return np.exp(-(logs - logs.min(0)).min(1) - 0.1 * logs.mean(1))


class Search:
    """Proposes knobs that nobody has tried, guided by the trials that it is told of."""

    def __init__(self, spec: Spec, target: Target, batch: int, seed: int = 0) -> None:
        self.space = space = catalog.space(spec, target)
        self.default = settle(space, {})
        self._seen, self._trials = [self.default], list[Trial]()
        self._unused = int(np.prod([len(options) for options in space.values()])) - 1
        self._waiting: list[dict[str, int]] = []
        if not self._unused:
            return
        # TuneContext would import these intrinsics, which takes a minute and is of no use here.
        stub = sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("unused"))
        s_tir.tensor_intrin = stub
        self._module, self._database = _workload(spec), ms.database.MemoryDatabase()
        self._model = _CostModel(space, self._trials, seed)
        self._context = ms.TuneContext(
            self._module,
            target=tvm.target.Target({"kind": "llvm", "num-cores": 1}),
            space_generator=ms.space_generator.ScheduleFn(
                self._sample, [], [], {_Mutator(seed): 1.0}
            ),
            search_strategy=ms.search_strategy.EvolutionarySearch(
                population_size=_POPULATION,
                init_min_unmeasured=_POPULATION // 2,
                genetic_num_iters=3,
                eps_greedy=0.0,
            ),
            rand_state=seed + 1,
            num_threads=1,
            logger=logging.getLogger(__name__),
        )
        self._context.pre_tuning(1 << 30, batch, database=self._database, cost_model=self._model)

    def _sample(self, schedule: Any, knobs: dict[str, int] | None = None) -> None:
        root = schedule.get_sblock("root")
        for name, options in self.space.items():
            decision = options.index(knobs[name]) if knobs else None
            value = schedule.sample_categorical(
                options, [1 / len(options)] * len(options), decision
            )
            schedule.annotate(root, _PREFIX + name, value)

    def _take(self, knobs: dict[str, int]) -> bool:
        if knobs in self._seen:
            return False
        self._seen.append(knobs)
        self._unused -= 1
        return True

    @property
    def waiting(self) -> int:
        """How many suggestions have not been proposed yet."""
        return len(self._waiting)

    def suggest(self, knobs: dict[str, int]) -> None:
        """Try this point before any that the search finds."""
        if self._take(point := settle(self.space, knobs)):
            self._waiting.append(point)

    @_interrupt_afterwards()
    def propose(self, count: int) -> list[dict[str, int]]:
        """Fewer than `count` only when the space has run out."""
        for _ in range(20 * count):
            if len(self._waiting) >= count or self._unused <= 0:
                break
            self._model.refit()
            for candidate in self._context.generate_measure_candidates() or ():
                self.suggest(_knobs(self.space, candidate.sch))
        proposed, self._waiting = self._waiting[:count], self._waiting[count:]
        return proposed

    @_interrupt_afterwards()
    def learn(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            self._take(trial.knobs)
            self._trials.append(trial)
            if self._unused > 0 and not trial.rejected:
                schedule = s_tir.Schedule(self._module)
                self._sample(schedule, trial.knobs)
                workload = self._database.commit_workload(self._module)
                seconds = [float(np.exp(np.mean(np.log(trial.us)))) / 1e6]
                record = ms.database.TuningRecord(
                    schedule.trace, workload, seconds, self._context.target, []
                )
                self._database.commit_tuning_record(record)

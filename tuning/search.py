"""MetaSchedule's evolutionary search, with the definition as its workload.

The workload is the definition at the sizes of one timed call. The template is the one schedule
rule: it samples each knob and notes it on the root block. The kernel, whose sizes are symbolic, is
generated from those notes.
"""

from __future__ import annotations

import logging
import random
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Trial
from ..schedules import catalog
from ..schedules.meta import sizes_of, skip_tensor_intrinsics
from ..schedules.space import Space, settle
from ..verify.inputs import make_arguments
from .workloads import size_classes

_POPULATION = 48
_PREFIX = "knob."


def workload(spec: Spec, target: Target) -> tvm.IRModule:
    """MetaSchedule takes only buffers of fixed shape, so the sizes are those of one call."""
    arguments = make_arguments(spec, size_classes(spec, target.backend)[0].cases[0])
    shapes = {name: value.shape for name, value in arguments.items() if hasattr(value, "shape")}
    numbers = {name: value for name, value in arguments.items() if isinstance(value, int)}
    function = catalog.definition(spec, sizes_of(spec, shapes) | numbers).function()
    return tvm.IRModule({"main": function.with_attr("global_symbol", "main")})


def _apply_template(schedule: Any, space: Space, knobs: dict[str, int] | None = None) -> None:
    """Sample each knob, or with `knobs` decide it."""
    root = schedule.get_sblock("root")
    for name, options in space.items():
        decision = options.index(knobs[name]) if knobs else None
        value = schedule.sample_categorical(options, [1 / len(options)] * len(options), decision)
        schedule.annotate(root, _PREFIX + name, value)


@derived_object
class _TemplateRule(ms.schedule_rule.PyScheduleRule):  # type: ignore[misc]
    """A template replaces the whole function, so it is applied once, at the root block."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def _initialize_with_tune_context(self, context: Any) -> None:
        return

    def apply(self, schedule: Any, block: Any) -> list[Any]:
        if schedule.get(block).name_hint == "root":
            _apply_template(schedule, self.space)
        return [schedule]

    def clone(self) -> Any:
        return _TemplateRule(self.space)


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
        samples = [step for step in trace.insts if step.kind.name == "SampleCategorical"]
        step = self.random.choice(samples)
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
            x = self.features([trial.knobs for trial in passed])
            y = np.log([trial.us for trial in passed])
            inverse = np.linalg.inv(x.T @ x + 0.5 * np.eye(x.shape[1]))
            draws = self.random.normal(0, 0.04, (len(inverse), y.shape[1]))
            noise = np.linalg.cholesky(inverse) @ draws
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
        skip_tensor_intrinsics()
        self._module = workload(spec, target)
        self._database = ms.database.MemoryDatabase()
        self._model = _CostModel(space, self._trials, seed)
        self._context = ms.TuneContext(
            self._module,
            target=tvm.target.Target({"kind": "llvm", "num-cores": 1}),
            space_generator=ms.space_generator.PostOrderApply(
                f_block_filter=lambda block: block.name_hint == "root",
                sch_rules=[_TemplateRule(space)],
                postprocs=[],
                mutator_probs={_Mutator(seed): 1.0},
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

    def run(
        self, evaluate: Callable[[list[dict[str, int]]], list[Trial]], room: Callable[[], int]
    ) -> None:
        """Propose, evaluate and learn, for as long as there is `room` for another batch."""
        while (count := room()) > 0 and (points := self.propose(count)):
            self.learn(evaluate(points))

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
                _apply_template(schedule, self.space, trial.knobs)
                committed = self._database.commit_workload(self._module)
                seconds = [float(np.exp(np.mean(np.log(trial.us)))) / 1e6]
                record = ms.database.TuningRecord(
                    schedule.trace, committed, seconds, self._context.target, []
                )
                self._database.commit_tuning_record(record)

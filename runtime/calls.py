"""The one path that every call takes, from its arguments to its kernel.

A call's *key* holds every fact that Python looks at. The first call with a key is checked and
planned in full (`plans.py`). Later ones look the plan up, so both pass the same checks; the
library's own launcher does the rest each time.

A decode step takes a few microseconds, which is what one Python loop over its arguments would
cost. So the two functions on this path are written out from the signature, as `dataclasses` does
for `__init__`. For `update` on PyTorch tensors they come to this, in short:

    def call(x, conv_state, weight, bias=None, out=None, ..., activation=None, dilation=1):
        key = (x.dtype, x.shape, x.stride(), ..., None if bias is None else bias.dtype, ...)
        return plans[key](x, conv_state, weight, bias, out, ...)

    def launch(x, conv_state, weight, bias, out, ...):
        out = new_out()
        kernel.run(x, conv_state, weight, bias, out, 1)
        wrote((conv_state,))
        return out
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any

from ..core.signatures import NUMBER, Argument
from .arrays import Allocator, Arrays, library
from .library import Kernel
from .requests import Need

Function = Callable[..., Any]
Provider = Callable[[Need], Kernel]

# Keys hold shapes, so there is no end to them. Planning again takes about 0.1 ms.
_MAX_PLANS = 1024
# Optional, but given so often that they have a fixed place in the key.
_USUAL = ("bias", "activation")


@dataclass
class Plan:
    """How to serve the calls that have one key. It must keep none of their arrays alive."""

    kernel: Kernel
    # What the call returns: one argument, or a tuple of them.
    returns: str | tuple[str, ...]
    numbers: dict[str, int] = field(default_factory=dict)
    allocate: dict[str, Allocator] = field(default_factory=dict)
    # What to make of an argument before the kernel gets it.
    convert: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    # Whether the kernel takes only microseconds.
    brief: bool = False


@dataclass(frozen=True)
class Operation:
    """`plan` may read the options, which tensors are given and their dtypes, the shapes of those in
    `shaped`, and all about those in `placed`. Nothing else is in the key."""

    arguments: Sequence[Argument]
    plan: Callable[[Provider, Arrays, Any], Plan]
    # Parameters that are not tensors, with their defaults.
    options: Mapping[str, Any]
    placed: Sequence[str]
    shaped: Sequence[str]
    # Tensors that the kernel needs, and a call may leave to the plan.
    results: Sequence[str]

    @property
    def tensors(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.kind != NUMBER]

    def requires(self, argument: Argument) -> bool:
        return not argument.optional and argument.name not in self.results


class Caller:
    """Whose arrays a call gets. These are anybody's, and each may be of another library."""

    def __init__(self) -> None:
        # What the source from the methods below refers to.
        self.names: dict[str, Any] = {"_library": library}

    def library(self, name: str, array: Any) -> Arrays:
        return library(name, array)

    def facts(self, name: str, shaped: bool, placed: bool) -> list[str]:
        """Source for a tensor's part of the key."""
        return [f"_library(_{name}_label, {name}).facts(_{name}_label, {name})"]

    def preface(self, operation: Operation, named: str) -> list[str]:
        """Statements that come before the key. `named` passes all parameters on."""
        return []

    def declines(self, first: Any) -> Function | None:
        """What serves a call with this first tensor, where a kernel does not."""
        return None

    def wrote(self, names: Sequence[str]) -> list[str]:
        """Statements that tell the arrays' libraries about a write."""
        return [f"_library({name!r}, {name}).wrote({name})" for name in names]


class _Plans(dict[Hashable, Function]):
    """Unlike a plain dict, it can be referred to weakly."""


_ALL_PLANS: weakref.WeakValueDictionary[int, _Plans] = weakref.WeakValueDictionary()


def forget_plans() -> None:
    for plans in list(_ALL_PLANS.values()):
        plans.clear()


@functools.lru_cache(_MAX_PLANS)
def _compiled(source: str) -> CodeType:
    return compile(source, "<convsmith call>", "exec")


def _define(parameters: Iterable[str], body: Iterable[str], names: dict[str, Any]) -> Function:
    """Only names from the signatures reach this source. Its own begin with an underscore."""
    exec(_compiled("\n    ".join([f"def _call({', '.join(parameters)}):", *body])), names)
    function: Function = names.pop("_call")
    return function


def _listed(names: Iterable[str]) -> str:
    return "".join(f"{name}, " for name in names)


def _labels(arguments: Iterable[Argument]) -> dict[str, str]:
    """What messages call each argument. It can be a user's text, so it stays out of the source."""
    return {f"_{a.name}_label": a.label or a.name for a in arguments}


def _launcher(caller: Caller, plan: Plan, tensors: Mapping[str, Any]) -> Function:
    kernel, first = plan.kernel, next(iter(tensors))
    arrays = caller.library(first, tensors[first])
    present = {name: value for name, value in tensors.items() if value is not None}
    names: dict[str, Any] = {
        **caller.names,
        **_labels(kernel.arguments),
        "_kernel": kernel,
        "_arrays": arrays,
    }
    body, values, written = [], [], []
    for argument in kernel.arguments:
        name = value = argument.name
        writes = argument.written and argument.spared_by not in present
        if argument.kind == NUMBER or (name not in present and name not in plan.allocate):
            # To a library, an absent number is 0.
            values.append(str(int(plan.numbers.get(name, 0)) or None))
            continue
        if name in plan.allocate:
            names[f"_new_{name}"] = plan.allocate[name]
            body.append(f"{name} = _new_{name}()")
        elif writes:
            written.append(name)
        if name in plan.convert:
            names[f"_convert_{name}"], value = plan.convert[name], f"_convert_{name}({name})"
        if (caller.library(name, present[name]) if name in present else arrays).needs_export:
            value = f"_library({name!r}, {name}).export(_{name}_label, {value}, {writes})"
        if value != name:
            body.append(f"_value_{name} = {value}")
        values.append(name if value == name else f"_value_{name}")

    def run(workspace: str) -> str:
        given = [*values[: kernel.workspace_at], workspace, *values[kernel.workspace_at :]]
        while given[-1] == "None":
            given.pop()
        newer = len(given) > kernel.workspace_at + 1
        method = "run_newer" if newer else "run_brief" if plan.brief else "run"
        return f"_kernel.{method}({_listed(given)})"

    running = [f"if _bytes := {run('None')}:", f"    {run(f'_arrays.workspace({first}, _bytes)')}"]
    if arrays.stream:
        running = [f"with _arrays.stream({first}):", *(f"    {line}" for line in running)]
    adopted = [f"{name} = _arrays.adopt({name})" for name in plan.allocate if arrays.adopt]
    result = plan.returns if isinstance(plan.returns, str) else _listed(plan.returns)
    return _define(
        tensors, [*body, *running, *caller.wrote(written), *adopted, f"return {result}"], names
    )


def _key(operation: Operation, caller: Caller) -> list[str]:
    """Statements that build `_key`. What a call leaves out costs it next to nothing."""
    always, sometimes = [], []
    for argument in operation.tensors:
        name, placed = argument.name, argument.name in operation.placed
        facts = caller.facts(name, placed or name in operation.shaped, placed)
        if operation.requires(argument):
            always += facts
        elif name in _USUAL:
            always.append(f"None if {name} is None else ({', '.join(facts)})")
        else:
            sometimes.append(f"if {name} is not None: _key += ({name!r}, {_listed(facts)})")
    for name in operation.options:
        # Other values go by their text: they may not be hashable, and 1.0 and True equal 1.
        fact = f"{name} if type({name}) is str or type({name}) is int else (repr({name}),)"
        if name in _USUAL:
            always.append(f"None if {name} is None else {fact}")
        else:
            sometimes.append(f"if {name} is not _default_{name}: _key += ({name!r}, {fact})")
    return [f"_key = ({_listed(always)})", *sometimes]


def entry(operation: Operation, provide: Provider, caller: Caller) -> Function:
    """The function that runs `operation`. It takes the signature's tensors, then the options."""
    tensors = [argument.name for argument in operation.tensors]
    named = _listed(f"{name}={name}" for name in (*tensors, *operation.options))
    labels = _labels(operation.tensors)
    plans = _Plans()
    _ALL_PLANS[id(plans)] = plans

    def check(**given: Any) -> None:
        for name, label in zip(tensors, labels.values(), strict=True):
            if given[name] is not None:
                library(label, given[name]).facts(label, given[name])

    def planned(key: Hashable, /, **given: Any) -> Function:
        if otherwise := caller.declines(given[tensors[0]]):
            return lambda *_: otherwise(**given)
        check(**given)
        arrays = caller.library(tensors[0], given[tensors[0]])
        plan = operation.plan(provide, arrays, SimpleNamespace(**given))
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        launch = plans[key] = _launcher(caller, plan, {name: given[name] for name in tensors})
        return launch

    body = [
        *caller.preface(operation, named),
        "try:",
        *(f"    {line}" for line in _key(operation, caller)),
        f"    return (_known(_key) or _planned(_key, {named}))({_listed(tensors)})",
        # tvm-ffi and PyTorch fail on a tensor with no plain memory, and do not say which it was.
        "except RuntimeError:",
        f"    _check({named})",
        "    raise",
    ]
    defaults = {f"_default_{name}": value for name, value in operation.options.items()}
    return _define(
        [*(f"{name}=None" for name in tensors), *(f"{n}=_default_{n}" for n in operation.options)],
        body,
        {
            **caller.names,
            **defaults,
            **labels,
            "_known": plans.get,
            "_planned": planned,
            "_check": check,
        },
    )

"""The one path that every call takes, from its arguments to its kernel.

A call's *key* holds every fact that its plan depends on. The first call with a key is planned
(`plans.py`). Later ones look the plan up, and the library's own launcher checks the rest each time.

A decode step takes a few microseconds, which is what one Python loop over its arguments would
cost. So the two functions on this path are written out from the signature, as `dataclasses` does
for `__init__`. For `update` on PyTorch tensors they come to this, in short:

    def call(x, conv_state, weight, bias=None, out=None, ..., activation=None, dilation=1):
        key = (x.dtype, x.shape, x.stride(), ..., None if bias is None else bias.dtype, ...)
        return launches[key](x, conv_state, weight, bias, out, ...)

    def launch(x, conv_state, weight, bias, out, ...):
        out = new_out()
        kernel.run(x, conv_state, weight, bias, out, 1)
        wrote((conv_state,))
        return out

Only names from the signatures reach that source. Its own names begin with an underscore.
"""

from __future__ import annotations

import functools
import linecache
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

from ..core.signatures import NUMBER, Argument
from .arrays import Array, Library, Torch, library_of
from .library import Kernel
from .plans import LIKE_X, Operation, Plan, Returned
from .requests import Call, Need

# A generated function, whose parameters are those of a signature.
Generated = Callable[..., Any]
Provider = Callable[[Need], Kernel]

# Keys hold shapes, so there is no end to them.
_MAX_PLANS = 1024
# Optional, but given so often that they have a fixed place in the key.
_USUAL = ("bias", "activation")


class Caller:
    """Whose arrays a call gets. These are anybody's, and each may be of another library."""

    def __init__(self, by_name: bool = False) -> None:
        # Whether a call returns a dict of what it has made, in place of what its user expects.
        self.by_name = by_name
        # What the source from the methods below refers to.
        self.names: dict[str, object] = {"_library": library_of}

    def library(self, name: str, array: Array) -> Library:
        return library_of(name, array)

    def allocator_like(
        self, library: Library, like: Array, any_length: bool
    ) -> Callable[..., Array]:
        """With `any_length`, it takes the call's own x."""
        allocate = library.allocator_like(like)
        return (lambda x: allocate()) if any_length else allocate

    def key_source(self, operation: Operation, name: str) -> list[str]:
        """Expressions for a tensor's part of the key."""
        return [f"_library(_{name}_label, {name}).key(_{name}_label, {name})"]

    def preface_source(self, operation: Operation, keywords: str) -> list[str]:
        """Statements that come before the key. `keywords` passes all parameters on."""
        return []

    def launch_source(self, operation: Operation, launch: str) -> list[str]:
        """Statements that return the expression `launch`."""
        return [f"return {launch}"]

    def wrote_source(self, names: Sequence[str]) -> list[str]:
        """Statements that tell the arrays' libraries about a write."""
        return [f"_library({name!r}, {name}).wrote({name})" for name in names]


class _Launches(dict[Hashable, Generated]):
    """By key. Unlike a plain dict, it can be referred to weakly."""


_ALL_LAUNCHES: weakref.WeakValueDictionary[int, _Launches] = weakref.WeakValueDictionary()


def forget_plans() -> None:
    for launches in list(_ALL_LAUNCHES.values()):
        launches.clear()


@functools.lru_cache(_MAX_PLANS)
def _compiled(source: str) -> CodeType:
    filename = f"<convsmith call {zlib.crc32(source.encode()):08x}>"
    # So that a traceback shows the lines.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return compile(source, filename, "exec")


def _define(parameters: Iterable[str], body: Iterable[str], names: dict[str, Any]) -> Generated:
    """The function with these statements, which see `names`."""
    lines = [f"def _call({', '.join(parameters)}):", *_indented(body)]
    exec(_compiled("\n".join(lines) + "\n"), names)
    function: Generated = names.pop("_call")
    return function


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _listed(items: Iterable[str]) -> str:
    """With a last comma, so that even one item in parentheses is a tuple."""
    return "".join(f"{item}, " for item in items)


def _labels(arguments: Iterable[Argument]) -> dict[str, str]:
    """What messages call each argument. It can be a user's text, so it stays out of the source."""
    return {f"_{argument.name}_label": argument.shown_as for argument in arguments}


class _LaunchWriter:
    """Writes the functions that carry out plans which differ only in their sizes.

    `libraries` has that of each tensor that is given, and `converted` names those to convert.
    """

    def __init__(
        self,
        caller: Caller,
        plan: Plan,
        kernel: Kernel,
        libraries: Mapping[str, Library],
        converted: Sequence[str],
    ) -> None:
        self.caller, self.plan, self.kernel = caller, plan, kernel
        self.libraries, self.converted = libraries, converted
        # The first tensor's library makes the results.
        self.first, self.library = next(iter(libraries.items()))
        self.names: dict[str, Any] = {
            **caller.names,
            **_labels(kernel.arguments),
            "_kernel": kernel,
            "_results": self.library,
        }
        self.body: list[str] = []
        # The given tensors that the kernel writes.
        self.written: list[str] = []

    def define(self, parameters: Iterable[str]) -> Callable[..., Generated]:
        """A function that takes the allocators, then the converters, and gives a launch."""
        made = self.plan.allocate
        self._prepare_device()
        self._run([self._value(argument) for argument in self.kernel.arguments])
        self.body += self.caller.wrote_source(self.written)
        if self.library.adopt:
            self.body += [f"{name} = _results.adopt({name})" for name in made]
        named = f"{{{_listed(f'{name!r}: {name}' for name in made)}}}"
        self.body.append(
            f"return {named if self.caller.by_name else self._source_of(self.plan.returns)}"
        )
        launch = [f"def _launch({', '.join(parameters)}):", *_indented(self.body), "return _launch"]
        helpers = [*(f"_new_{name}" for name in made), *(f"_convert_{n}" for n in self.converted)]
        return _define(helpers, launch, self.names)

    def _source_of(self, returned: Returned) -> str:
        if isinstance(returned, str):
            return returned
        return f"({_listed(map(self._source_of, returned))})"

    def _prepare_device(self) -> None:
        gpu = self.plan.need.device
        self.names["_stream"] = None
        if gpu is None:
            if prepare := self.library.before_threads():
                self.names["_before_threads"] = prepare
                self.body.append("_before_threads()")
        elif any(library.needs_export for library in self.libraries.values()):
            # Given any PyTorch tensor, tvm-ffi runs the kernel on PyTorch's stream.
            torch = (each for each in self.libraries.values() if isinstance(each, Torch))
            self.names["_stream_of"] = next(torch, self.library).stream
            self.body.append(f"_stream = _stream_of({gpu})")

    def _value(self, argument: Argument) -> str:
        """The expression that the kernel gets for `argument`. It may add statements first."""
        name = argument.name
        if argument.kind == NUMBER:
            # To a library, an absent number is 0.
            return str(self.plan.numbers[name] or None)
        writes = argument.written and argument.spared_by not in self.libraries
        if name in self.plan.allocate:
            self.body.append(f"{name} = _new_{name}({self.first if self.plan.any_length else ''})")
        elif name not in self.libraries:
            return "None"
        elif writes:
            self.written.append(name)
        value = name
        if name in self.converted:
            value = f"_convert_{name}({name})"
        if self.libraries.get(name, self.library).needs_export:
            value = f"_library({name!r}, {name}).export(_{name}_label, {value}, {writes}, _stream)"
        if value == name:
            return name
        self.body.append(f"_value_{name} = {value}")
        return f"_value_{name}"

    def _run(self, values: Sequence[str]) -> None:
        """A kernel that needs a workspace does nothing without one, and returns the size."""
        at = self.kernel.workspace_at

        def run_with(workspace: str) -> str:
            passed = [*values[:at], workspace, *values[at:]]
            while passed[-1] == "None":
                passed.pop()
            return f"_kernel.{self.plan.method}({_listed(passed)})"

        lines = [
            f"if _bytes := {run_with('None')}:",
            f"    {run_with(f'_results.workspace({self.first}, _bytes)')}",
        ]
        if self.library.on_own_stream:
            lines = [f"with _results.on_own_stream({self.first}):", *_indented(lines)]
        self.body += lines


def _key_source(operation: Operation, caller: Caller) -> list[str]:
    """Statements that build `_key`. What a call leaves out costs it next to nothing."""
    always, sometimes = [], []
    for name, argument in operation.tensors.items():
        facts = caller.key_source(operation, name)
        if operation.requires(argument):
            always += facts
        elif name in _USUAL:
            always.append(f"None if {name} is None else ({', '.join(facts)})")
        else:
            sometimes.append(f"if {name} is not None: _key += ({name!r}, {_listed(facts)})")
    for name, option in operation.options.items():
        # Other values go by their text: they may not be hashable, and 1.0 and True equal 1.
        exact = f"type({name}) is {option.kind.__name__}" if option.kind is not list else "False"
        fact = f"{name} if {exact} else (repr({name}),)"
        if name in _USUAL:
            always.append(f"None if {name} is None else {fact}")
        else:
            sometimes.append(f"if {name} is not _default_{name}: _key += ({name!r}, {fact})")
    return [f"_key = ({_listed(always)})", *sometimes]


class _Planner:
    """Finds the launch for a key that is new."""

    def __init__(self, operation: Operation, provide: Provider, caller: Caller) -> None:
        self.operation, self.provide, self.caller = operation, provide, caller
        self.launches = _Launches()
        _ALL_LAUNCHES[id(self.launches)] = self.launches
        # By all that their source depends on.
        self.makers: dict[Hashable, Callable[..., Generated]] = {}
        self.checked: set[Hashable] = set()

    def given(self, arguments: Mapping[str, Any]) -> dict[str, Array]:
        return {
            name: arguments[name] for name in self.operation.tensors if arguments[name] is not None
        }

    def explain(self, arguments: Mapping[str, Any]) -> None:
        """Refuse a tensor that has no plain memory."""
        for name, array in self.given(arguments).items():
            label = self.operation.tensors[name].shown_as
            library_of(label, array).facts(label, array)

    def prepare(self, key: Hashable, /, **arguments: Any) -> Generated:
        operation, caller, given = self.operation, self.caller, self.given(arguments)
        labels = {name: operation.tensors[name].shown_as for name in given}
        libraries = {name: caller.library(labels[name], array) for name, array in given.items()}
        facts = {name: libraries[name].facts(labels[name], array) for name, array in given.items()}
        call = Call(facts, operation.parsed(arguments))
        converters = operation.conversions(call)
        for name, convert in converters.items():
            facts[name] = libraries[name].facts(labels[name], convert(given[name]))
        plan = operation.plan(call)
        # Before a kernel is compiled. Where only a length is new, its launcher's checks will do.
        if (sizes := (plan.need, *(each.shape[:2] for each in facts.values()))) not in self.checked:
            operation.check(call, plan.need)
            self.checked.add(sizes)
        kernel = self.provide(plan.need)

        first, library = next(iter(given.values())), next(iter(libraries.values()))
        for name, new in plan.relaid.items():
            if libraries[name] is library and isinstance(library, Torch):
                converters[name] = library.copier(first, new)
        form = kernel, plan.method, plan.returns, (*plan.allocate,), (*plan.numbers.values(),)
        if (whole := (form, *libraries.items(), *converters)) not in self.makers:
            kernel.require_arguments(given)
            writer = _LaunchWriter(caller, plan, kernel, libraries, [*converters])
            self.makers[whole] = writer.define(operation.tensors)
        allocators = [
            caller.allocator_like(library, first, plan.any_length)
            if new is LIKE_X
            else library.allocator(first, new)
            for new in plan.allocate.values()
        ]
        if len(self.launches) >= _MAX_PLANS:
            self.launches.clear()
            self.checked.clear()
        launch = self.launches[key] = self.makers[whole](*allocators, *converters.values())
        return launch


def entry(operation: Operation, provide: Provider, caller: Caller) -> Generated:
    """The function that runs `operation`. It takes the signature's tensors, then the options."""
    planner = _Planner(operation, provide, caller)
    tensors, options = operation.tensors, operation.options
    keywords = _listed(f"{name}={name}" for name in (*tensors, *options))
    launch = f"(_known(_key) or _prepare(_key, {keywords}))({_listed(tensors)})"
    body = [
        *caller.preface_source(operation, keywords),
        "try:",
        *_indented([*_key_source(operation, caller), *caller.launch_source(operation, launch)]),
        "except RuntimeError:",
        # tvm-ffi and PyTorch fail on a tensor with no plain memory, and do not say which it was.
        f"    _explain(dict({keywords}))",
        "    raise",
    ]
    parameters = [*(f"{name}=None" for name in tensors), *(f"{n}=_default_{n}" for n in options)]
    names = {
        **caller.names,
        **{f"_default_{name}": option.default for name, option in options.items()},
        **_labels(tensors.values()),
        "_known": planner.launches.get,
        "_prepare": planner.prepare,
        "_explain": planner.explain,
    }
    return _define(parameters, body, names)

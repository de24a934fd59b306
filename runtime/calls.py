"""The one path that every call takes, from its arguments to its kernel.

A call's *key* holds every fact that its plan depends on. The first call with a key is checked and
planned in full (`plans.py`). Later ones look the plan up, and the library's own launcher checks
the rest each time.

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
from .plans import LIKE_X, Conversions, Operation, Plan, Returned
from .requests import Call, Need

# A generated function, whose parameters are those of a signature.
Generated = Callable[..., Any]
Provider = Callable[[Need], Kernel]

# Keys hold shapes, so there is no end to them. Planning again takes about 0.2 ms.
_MAX_PLANS = 1024
# Optional, but given so often that they have a fixed place in the key.
_USUAL = ("bias", "activation")


class Caller:
    """Whose arrays a call gets. These are anybody's, and each may be of another library."""

    def __init__(self) -> None:
        # What the source from the methods below refers to.
        self.names: dict[str, object] = {"_library": library_of}

    def library(self, name: str, array: Array) -> Library:
        return library_of(name, array)

    def key_source(self, name: str, shaped: bool, placed: bool) -> list[str]:
        """Expressions for a tensor's part of the key."""
        return [f"_library(_{name}_label, {name}).key(_{name}_label, {name})"]

    def preface_source(self, operation: Operation, keywords: str) -> list[str]:
        """Statements that come before the key. `keywords` passes all parameters on."""
        return []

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


def _source_of(returned: Returned) -> str:
    return returned if isinstance(returned, str) else f"({_listed(map(_source_of, returned))})"


def _labels(arguments: Iterable[Argument]) -> dict[str, str]:
    """What messages call each argument. It can be a user's text, so it stays out of the source."""
    return {f"_{argument.name}_label": argument.shown_as for argument in arguments}


class _LaunchWriter:
    """Writes the function that carries out one plan. That keeps none of `given` alive."""

    def __init__(
        self,
        caller: Caller,
        plan: Plan,
        kernel: Kernel,
        given: Mapping[str, Array],
        conversions: Conversions,
    ) -> None:
        self.caller = caller
        self.plan = plan
        self.kernel = kernel
        self.given = given
        self.libraries = {name: caller.library(name, array) for name, array in given.items()}
        # The first tensor's library makes the results.
        self.first = next(iter(given))
        self.library = self.libraries[self.first]
        self.conversions = conversions | self._layout_copies()
        self.names: dict[str, Any] = {
            **caller.names,
            **_labels(kernel.arguments),
            "_kernel": kernel,
            "_results": self.library,
        }
        self.body: list[str] = []
        # The given tensors that the kernel writes.
        self.written: list[str] = []

    def _layout_copies(self) -> Conversions:
        names = [n for n in self.plan.copied_to_layout_of_x if self.libraries[n] is self.library]
        copy = self.library.copier(self.given[self.first]) if names else None
        return dict.fromkeys(names, copy) if copy else {}

    def define(self, parameters: Sequence[str]) -> Generated:
        self._prepare_device()
        self._run([self._value(argument) for argument in self.kernel.arguments])
        self.body += self.caller.wrote_source(self.written)
        if self.library.adopt:
            self.body += [f"{name} = _results.adopt({name})" for name in self.plan.allocate]
        self.body.append(f"return {_source_of(self.plan.returns)}")
        return _define(parameters, self.body, self.names)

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
            return str(int(self.plan.numbers.get(name, 0)) or None)
        writes = argument.written and argument.spared_by not in self.given
        if name in self.plan.allocate:
            self._allocate(name)
        elif name not in self.given:
            return "None"
        elif writes:
            self.written.append(name)
        value = name
        if name in self.conversions:
            self.names[f"_convert_{name}"] = self.conversions[name]
            value = f"_convert_{name}({name})"
        if self.libraries.get(name, self.library).needs_export:
            value = f"_library({name!r}, {name}).export(_{name}_label, {value}, {writes}, _stream)"
        if value == name:
            return name
        self.body.append(f"_value_{name} = {value}")
        return f"_value_{name}"

    def _allocate(self, name: str) -> None:
        new, like = self.plan.allocate[name], self.given[self.first]
        if new is LIKE_X:
            self.names[f"_new_{name}"] = self.library.allocator_like(like)
        else:
            self.names[f"_new_{name}"] = self.library.allocator(like, *new)
        self.body.append(f"{name} = _new_{name}()")

    def _run(self, values: Sequence[str]) -> None:
        """A kernel that needs a workspace does nothing without one, and returns the size."""
        at = self.kernel.workspace_at
        method = "run_early" if self.plan.early else "run_brief" if self.plan.brief else "run"

        def run_with(workspace: str) -> str:
            passed = [*values[:at], workspace, *values[at:]]
            while passed[-1] == "None":
                passed.pop()
            return f"_kernel.{method}({_listed(passed)})"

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
    for argument in operation.tensors:
        name = argument.name
        placed = name in operation.placed
        facts = caller.key_source(name, placed or name in operation.shaped, placed)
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


def entry(operation: Operation, provide: Provider, caller: Caller) -> Generated:
    """The function that runs `operation`. It takes the signature's tensors, then the options."""
    labels = {argument.name: argument.shown_as for argument in operation.tensors}
    launches = _Launches()
    _ALL_LAUNCHES[id(launches)] = launches

    def describe(arguments: Mapping[str, Any]) -> Call:
        """It refuses a tensor that has no plain memory."""
        tensors = {
            name: library_of(label, arguments[name]).facts(label, arguments[name])
            for name, label in labels.items()
            if arguments[name] is not None
        }
        return Call(tensors, {name: arguments[name] for name in operation.options})

    def prepare(key: Hashable, /, **arguments: Any) -> Generated:
        call = describe(arguments)
        conversions = operation.conversions(call)
        if conversions:
            converted = {name: convert(arguments[name]) for name, convert in conversions.items()}
            call = describe(arguments | converted)
        plan = operation.plan(call)
        kernel = provide(plan.need)
        kernel.require_arguments(call.tensors)
        if len(launches) >= _MAX_PLANS:
            launches.clear()
        given = {name: arguments[name] for name in call.tensors}
        launches[key] = _LaunchWriter(caller, plan, kernel, given, conversions).define([*labels])
        return launches[key]

    keywords = _listed(f"{name}={name}" for name in (*labels, *operation.options))
    body = [
        *caller.preface_source(operation, keywords),
        "try:",
        *_indented(_key_source(operation, caller)),
        f"    return (_known(_key) or _prepare(_key, {keywords}))({_listed(labels)})",
        "except RuntimeError:",
        # tvm-ffi and PyTorch fail on a tensor with no plain memory, and do not say which it was.
        f"    _explain(dict({keywords}))",
        "    raise",
    ]
    parameters = [f"{name}=None" for name in labels]
    parameters += [f"{name}=_default_{name}" for name in operation.options]
    names = {
        **caller.names,
        **{f"_default_{name}": value for name, value in operation.options.items()},
        **_labels(operation.tensors),
        "_known": launches.get,
        "_prepare": prepare,
        "_explain": describe,
    }
    return _define(parameters, body, names)

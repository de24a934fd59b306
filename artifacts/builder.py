"""Specs in, artifact out. `convsmith build` and a first call from PyTorch both use this."""

from __future__ import annotations

import atexit
import functools
import importlib.metadata
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from .. import __version__
from ..core import nvrtc, toolchain
from ..core.backends import CUDA
from ..core.child import Child
from ..core.documents import locked
from ..core.errors import FileError, InvalidTypeError, InvalidValueError, MachineError
from ..core.installation import cache_folder, has_compiler, require_compiler
from ..core.spec import Spec
from ..core.targets import Target, resolve
from ..records import lookup
from ..records.format import Schedule
from . import cache, compiler, outside
from .assemble import assemble, previous_artifact, without
from .manifest import Artifact, Entry, digest, open_artifact, stem

_GENERATOR = (
    *("definitions", "tracing", "schedules", "codegen"),
    *("core/backends.py", "core/signatures.py", "core/spec.py"),
    *("core/derive.py", "core/formula.py", "core/functions.py", "core/parser.py", "core/terms.py"),
    *("core/c_interface.py", "core/nvrtc.py", "core/targets.py", "core/toolchain.py"),
    # A search can only resume from trials that were timed on the same calls.
    "tuning/workloads.py",
)
# Kernels that differ in one of these tools may round differently, and never share an artifact.
_ARITHMETIC = ("generator", "cuda_driver")
_ROLES = {"library": ".so", "source": ".cu", "ptx": ".ptx", "log": ".log"}


def generator_sources() -> list[Path]:
    base = Path(__file__).parents[1]
    paths = (path for name in _GENERATOR for path in (base / name, *(base / name).rglob("*")))
    return sorted(path for path in paths if path.suffix in (".py", ".c", ".h") and path.is_file())


@functools.cache
def generator_digest() -> str:
    """Changes with any source that shapes a kernel, so that the cache never serves a stale one."""
    return digest(b"".join(path.read_bytes() for path in generator_sources()))[:16]


@functools.cache
def tool_versions() -> dict[str, str]:
    require_compiler()
    packages = {name: importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
    return {"convsmith": __version__, "generator": generator_digest(), **packages}


def _cuda_versions(target: Target) -> dict[str, str]:
    """`cuda_driver` is the oldest CUDA whose driver runs the kernels."""
    if target.backend != CUDA:
        return {}
    found = nvrtc.require()
    return {"nvrtc": found.release, "cuda_driver": f"{found.major}.0"}


def check_supported(spec: Spec, target: Target) -> None:
    if not spec.dtypes <= set(target.backend.dtypes):
        raise InvalidTypeError(
            f"dtype is float64 for the target {target.name}; expected float32, float16 or "
            "bfloat16. float64 runs on a CPU only."
        )


def compile_kernel(
    spec: Spec,
    target: Target,
    schedules: Sequence[Schedule],
    folder: Path,
    child: Child,
) -> Artifact:
    """Write an artifact of one kernel into an empty folder. With no schedules it is scalar."""
    check_supported(spec, target)
    work = folder / "work"
    work.mkdir()
    settled = child.call(compiler.build_library, spec, target, schedules, work)
    files, sha256 = {}, {}
    for role, suffix in _ROLES.items():
        if (path := work / f"kernel{suffix}").exists():
            checksum = digest(path.read_bytes())
            files[role] = f"{stem(spec)}-{checksum[:8]}{suffix}"
            sha256[files[role]] = checksum
            path.rename(folder / files[role])
    shutil.rmtree(work)
    schedules = [replace(s, knobs=knobs) for s, knobs in zip(schedules, settled, strict=True)]
    entry = Entry(spec, tuple(schedules), files)
    artifact = Artifact(folder, target, (entry,), sha256, tool_versions() | _cuda_versions(target))
    artifact.write_manifest()
    return artifact


def listing(spec: Spec, target: Target, schedules: Sequence[Schedule], form: str) -> str:
    with compiler.shared.borrow() as child:
        return child.call(compiler.listing, spec, target, schedules, form)


def _key(spec: Spec, target: Target, schedules: Sequence[Schedule], cuda: str | None) -> str:
    facts = [spec.to_json(), asdict(target), [asdict(s) for s in schedules], generator_digest()]
    return f"{spec.name}-{target.name}-{digest(json.dumps([*facts, cuda]).encode())[:16]}"


@functools.cache
def _spare_cache(error: str) -> Path:
    warnings.warn(f"{error} Kernels are built for this process only.", stacklevel=2)
    folder = Path(tempfile.mkdtemp(prefix="convsmith-"))
    owner = os.getpid()
    # Forked children inherit this hook.
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None)
    return folder


def _cuda_majors(target: Target) -> Sequence[str | None]:
    """With no compiler here, a kernel that another environment built with either will do."""
    if target.backend != CUDA:
        return [None]
    return [found.major] if has_compiler() and (found := nvrtc.find()) else nvrtc.majors()


def _lookup(spec: Spec, target: Target, schedules: Sequence[Schedule]) -> Artifact | None:
    keys = (_key(spec, target, schedules, major) for major in _cuda_majors(target))
    return next(filter(None, map(cache.lookup, keys)), None)


def cached(spec: Spec, target: Target) -> Artifact | None:
    """The kernel that `kernel` would return, if it needs no compiling."""
    return _lookup(spec, target, lookup.schedules_for(spec, target, lookup.sources()))


def kernel(spec: Spec, target: Target, schedules: Sequence[Schedule] | None = None) -> Artifact:
    """One kernel, from the cache or built into it. By default the records choose its schedules."""
    if schedules is None:
        schedules = lookup.schedules_for(spec, target, lookup.sources())
    if found := _lookup(spec, target, schedules):
        return found
    check_supported(spec, target)
    if not os.environ.get(outside.VARIABLE):
        require_compiler()
    try:
        base = cache.writable_root()
    except FileError:
        base = _spare_cache(f"The cache {cache_folder()} cannot be written.")
    if os.environ.get(outside.VARIABLE):
        request = {"generator": generator_digest(), "spec": spec.to_json(), "target": target.name}
        return outside.build(request | {"schedules": [asdict(s) for s in schedules]}, base)
    key = _key(spec, target, schedules, _cuda_majors(target)[0])

    def fill(folder: Path) -> None:
        with compiler.shared.borrow() as child:
            compile_kernel(spec, target, schedules, folder, child)

    try:
        return cache.store(key, fill, base)
    except FileError:
        # The disk may be full.
        return cache.store(
            key, fill, _spare_cache(f"The cache {cache_folder()} cannot be written.")
        )


class Order(NamedTuple):
    """The arguments of `kernel`."""

    spec: Spec
    target: Target
    schedules: Sequence[Schedule] | None = None


def kernels(
    orders: Sequence[Order], done: Callable[[Spec], None] = lambda spec: None
) -> list[Artifact]:
    """`kernel` for each order, on every core."""

    def build_one(number: int) -> tuple[int, Artifact]:
        artifact = kernel(*orders[number])
        done(orders[number].spec)
        return number, artifact

    # The gradients take longest, so they start first, and no core is left waiting for one.
    numbers = sorted(range(len(orders)), key=lambda i: "backward" not in orders[i].spec.op)
    built = dict(compiler.shared.in_threads(build_one, numbers))
    return [built[number] for number in range(len(orders))]


def serve_request(text: str) -> Path:
    """The other end of `outside.build`. Returns the kernel's folder in the cache."""
    try:
        request = json.loads(text)
        outside.require_same_generator(request["generator"], generator_digest())
        spec, target = Spec.from_json(request["spec"]), resolve(request["target"])
        schedules = [Schedule(**fields) for fields in request["schedules"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidValueError(f"The request is not one that convsmith wrote: {error}") from None
    cache.writable_root()
    return kernel(spec, target, schedules).folder


def obstacle(target: Target) -> str | None:
    """Why a call may not compile the kernel that it lacks, if it may not."""
    if os.environ.get("CONVSMITH_JIT", "").lower() in ("0", "false", "no", "off"):
        return "CONVSMITH_JIT=0 forbids compiling one."
    try:
        if not os.environ.get(outside.VARIABLE):
            require_compiler()
            toolchain.compiler(target.machine)
            _cuda_versions(target)
    except MachineError as error:
        return str(error)
    return None


# What `build` does with the other kernels that its folder has.
Others = Literal["refuse", "keep", "drop"]


def check_output(out: Path, specs: Sequence[Spec], target: Target, others: Others) -> list[Entry]:
    """Refuse a folder in which something would be lost. Returns its kernels besides `specs`."""
    if not (previous := previous_artifact(out, specs, target.backend)):
        return []
    if previous.target.name != target.name:
        if others == "drop":
            return list(previous.kernels)
        raise InvalidValueError(
            f"target is {target.name}; expected {previous.target.name}, that of {out}. --add "
            f"cannot mix targets: choose another folder, or give --replace to drop its "
            f"{len(previous.kernels)} kernel(s)."
        )
    rest = list(without(previous, specs).kernels)
    if rest and others == "refuse":
        raise InvalidValueError(
            f"{out} has {len(rest)} kernel(s) that this build lacks, such as {rest[0].spec.title}. "
            "Give --add to keep them, or --replace to drop them."
        )
    return rest


def _parts(
    wanted: Mapping[Spec, Sequence[Schedule]], target: Target, done: Callable[[Spec, bool], None]
) -> list[Artifact]:
    """An artifact for each spec. A step's two layouts are one kernel, and share a library."""
    library_of = {spec: spec.tuned_as if spec.tuned_as in wanted else spec for spec in wanted}
    libraries = list(dict.fromkeys(library_of.values()))
    were_cached = {spec for spec in libraries if _lookup(spec, target, wanted[spec])}

    def report(library: Spec) -> None:
        for spec in wanted:
            if library_of[spec] == library:
                done(spec, library in were_cached)

    orders = [Order(spec, target, wanted[spec]) for spec in libraries]
    built = dict(zip(libraries, kernels(orders, report), strict=True))
    return [
        replace(built[library], kernels=(replace(built[library].kernels[0], spec=spec),))
        for spec, library in library_of.items()
    ]


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    # The kernels that were compiled now, and those that the cache had. The rest were kept.
    was_cached: dict[Spec, bool]
    removed: int


def build(
    specs: Sequence[Spec],
    target: Target,
    out: Path | None = None,
    records: Path | None = None,
    done: Callable[[Spec, bool], None] = lambda spec, was_cached: None,
    others: Others = "refuse",
) -> Built:
    """An artifact of all `specs`, in `out` or else in the cache."""
    for spec in specs:
        check_supported(spec, target)
    if out:
        check_output(out, specs, target, others)
    sources, was_cached = lookup.sources(records), {}

    def note(spec: Spec, cached: bool) -> None:
        was_cached[spec] = cached
        done(spec, cached)

    parts = _parts({s: lookup.schedules_for(s, target, sources) for s in specs}, target, note)
    if not out:
        name = digest(" ".join(part.folder.name for part in parts).encode())[:16]
        out, others = parts[0].folder.parents[1] / "selections" / name, "drop"
    with locked(out):
        # Another build may have written there meanwhile.
        rest = check_output(out, specs, target, others)
        if rest and others == "keep":
            kept = without(open_artifact(out), specs)
            if all(kept.tools.get(key) == parts[0].tools.get(key) for key in _ARITHMETIC):
                parts.append(kept)
            else:
                parts += _parts({entry.spec: entry.schedules for entry in rest}, target, note)
        return Built(assemble(parts, out), was_cached, len(rest) if others == "drop" else 0)

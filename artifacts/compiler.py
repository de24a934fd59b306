"""The compiler's child processes. TVM is imported there, and never in the user's."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..core.child import Child, LightChild, Pool
from ..core.installation import require_compiler, require_linux
from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Schedule

_IDLE_SECONDS = 60
# What one child may hold while it compiles a large GPU kernel.
_CHILD_BYTES = 1 << 30


class Compiler(LightChild):
    """A child that builds kernels. It starts without the parts of TVM that are for graphs, searches
    or devices, which are a third of its time to import."""

    _UNUSED = ("tvm.relax", "tvm.s_tir.dlight", "tvm.s_tir.meta_schedule")
    PRELUDE = f"{LightChild.PRELUDE}sys.modules |= {{n: type(sys)(n) for n in {_UNUSED}}}; "

    def __init__(self) -> None:
        # Compilers make and free small objects by the million, and keeping more of them at hand
        # saves a twentieth of a build. NumPy's threads would only spin.
        malloc = "glibc.malloc.tcache_count=60000:glibc.malloc.top_pad=67108864"
        super().__init__(
            GLIBC_TUNABLES=malloc, OPENBLAS_NUM_THREADS="1", TVM_DEVICE_BACKEND_AUTOLOAD="0"
        )


def build_library(
    spec: Spec, target: Target, schedules: Sequence[Schedule], folder: Path
) -> list[dict[str, int]]:
    """In the child: `codegen.library.build_library`."""
    from ..codegen import library

    return library.build_library(spec, target, _variants(schedules), folder)


def listing(spec: Spec, target: Target, schedules: Sequence[Schedule], form: str) -> str:
    """In the child: `codegen.library.listing`."""
    from ..codegen import library

    return library.listing(spec, target, _variants(schedules), form)


def _variants(schedules: Sequence[Schedule]) -> list[tuple[int, Mapping[str, int]]]:
    return [(schedule.min_bytes, schedule.knobs) for schedule in schedules]


class _SharedPool(Pool):
    """The children that compile all of a process's kernels. They end when left idle."""

    def __init__(self) -> None:
        require_linux()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.close_idle)

    def _reset(self) -> None:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        super().__init__(max(1, memory // _CHILD_BYTES), Compiler)
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    @contextmanager
    def borrow(self) -> Iterator[Child]:
        require_compiler()
        try:
            with super().borrow() as child:
                yield child
        finally:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                self._timer = threading.Timer(_IDLE_SECONDS, self.close_idle)
                self._timer.daemon = True
                self._timer.start()


shared = _SharedPool()

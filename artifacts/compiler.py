"""The compiler's child process. TVM is imported there, and never in the user's."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..core.child import Child, LightChild
from ..core.installation import require_compiler
from ..core.spec import Spec
from ..core.targets import Target
from ..records.format import Schedule

_IDLE_SECONDS = 60


def build_library(
    spec: Spec, target: Target, schedules: Sequence[Schedule], folder: Path
) -> tuple[list[dict[str, int]], str | None]:
    """In the child: `codegen.library.build_library`."""
    from ..codegen import library

    return library.build_library(spec, target, _variants(schedules), folder)


def listing(spec: Spec, target: Target, schedules: Sequence[Schedule], form: str) -> str:
    """In the child: `codegen.library.listing`."""
    from ..codegen import library

    return library.listing(spec, target, _variants(schedules), form)


def _variants(schedules: Sequence[Schedule]) -> list[tuple[int, Mapping[str, int]]]:
    return [(schedule.min_bytes, schedule.knobs) for schedule in schedules]


class _SharedChild:
    """One child process for all kernels. It holds hundreds of MB, so it ends when left idle."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)
        atexit.register(lambda: self._child.close())

    def reset(self) -> None:
        self._child = LightChild()
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def _rest(self) -> None:
        with self._lock:
            self._child.close()

    @contextmanager
    def borrow(self) -> Iterator[Child]:
        require_compiler()
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(_IDLE_SECONDS, self._rest)
            self._timer.daemon = True
            try:
                yield self._child
            finally:
                self._timer.start()


shared = _SharedChild()

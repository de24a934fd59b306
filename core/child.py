"""Work in a child process, so that neither the compiler nor a crash is in the user's."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, TypeVar

from .errors import CrashError, MachineError
from .installation import explained

if TYPE_CHECKING:
    from typing_extensions import TypeVarTuple, Unpack

    Arguments = TypeVarTuple("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

_START = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    f"from {__name__} import _serve; _serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class Child:
    """Starts on the first call, and again after a crash or `close`."""

    PRELUDE = ""

    def __init__(self, **environment: str) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        handles = str(theirs.fileno()), str(os.getpid())
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-c", self.PRELUDE + _START, *handles, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | self._environment,
                start_new_session=True,
            )

    def call(
        self,
        function: Callable[[Unpack[Arguments]], Result],
        *arguments: Unpack[Arguments],
        timeout: float | None = None,
    ) -> Result:
        """`function` travels by its name, so it must stand at the top level of its module."""
        result: Result
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = self._start()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                raise CrashError(f"The child process gave no answer in {timeout} s.")
            succeeded, result = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            # No fault in a program sends it this signal. Linux does, when memory runs out.
            kind = MachineError if status == -signal.SIGKILL else CrashError
            raise kind(self._last_words(status)) from None
        except BaseException:
            self.close()
            raise
        if isinstance(result, CrashError):
            self.close()
        if not succeeded:
            raise result
        return result

    def _last_words(self, status: int) -> str:
        self._log.seek(0)
        output = self._log.read().decode(errors="replace").strip()[-500:]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"The child process died ({cause}). {output}".strip()

    def kill(self) -> None:
        """For another thread to use: the call that is waiting fails."""
        if (process := self._process) and process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process:
            process.wait()
            self._connection.close()
            self._log.close()


class LightChild(Child):
    """For work that needs no PyTorch, which tvm-ffi would otherwise spend seconds importing."""

    PRELUDE = "import sys; sys.modules['torch'] = None; "


class Pool:
    """One child process for each core, and at most `limit`. Each starts when it is first needed."""

    def __init__(self, limit: int, make: Callable[[], Child] = LightChild) -> None:
        self.size = min(len(os.sched_getaffinity(0)), limit)
        self._children = [make() for _ in range(self.size)]
        # Last in, first out, so that work which comes one piece at a time starts only one child.
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()
        for child in self._children:
            self._idle.put(child)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Child]:
        """A child that nothing else uses meanwhile."""
        child = self._idle.get()
        try:
            yield child
        finally:
            self._idle.put(child)

    def in_threads(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`work` on each item, with one thread for each child. `work` borrows the child itself."""
        items = list(items)
        if len(items) == 1:
            return [work(items[0])]
        with ThreadPoolExecutor(self.size) as threads:
            try:
                return list(threads.map(work, items))
            except KeyboardInterrupt:
                # The children have sessions of their own, so the terminal's signal missed them.
                for child in self._children:
                    child.kill()
                raise

    def map(self, work: Callable[[Child, Item], Result], items: Iterable[Item]) -> list[Result]:
        def with_child(item: Item) -> Result:
            with self.borrow() as child:
                return work(child, item)

        return self.in_threads(with_child, items)

    def close_idle(self) -> None:
        idle = []
        with contextlib.suppress(queue.Empty):
            while True:
                idle.append(self._idle.get_nowait())
        for child in idle:
            child.close()
            self._idle.put(child)

    def close(self) -> None:
        for child in self._children:
            child.close()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    # The whole group, so that a running C compiler ends too.
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: int, parent: int) -> None:
    threading.Thread(target=_watch, args=[parent], daemon=True).start()
    # At the default threshold, a tenth of the time that TVM takes to import goes to collecting.
    gc.set_threshold(1_000_000)
    connection = Connection(descriptor)
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            # This imports the function's module, which may fail too.
            function, arguments = pickle.loads(message)
            connection.send((True, function(*arguments)))
        except Exception as error:
            connection.send((False, explained(error) or RuntimeError(traceback.format_exc())))

"""Work in a child process, so that neither the compiler nor a crash is in the user's."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .errors import CrashError, Error, FileError
from .installation import explained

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

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        """`function` is `module:name` within convsmith."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = self._start()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                raise CrashError(f"The child process gave no answer in {timeout} s.")
            succeeded, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise CrashError(self._last_words(self._process.wait())) from None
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

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            self._connection.close()
            self._log.close()


class LightChild(Child):
    """For work that needs no PyTorch, which tvm-ffi would otherwise spend seconds importing."""

    PRELUDE = "import sys; sys.modules['torch'] = None; "


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    # The whole group, so that a running C compiler ends too.
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: int, parent: int) -> None:
    threading.Thread(target=_watch, args=[parent], daemon=True).start()
    connection = Connection(descriptor)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        module, name = function.split(":")
        try:
            work = getattr(importlib.import_module(f"convsmith.{module}"), name)
            connection.send((True, work(*arguments)))
        except Error as error:
            connection.send((False, error))
        except ModuleNotFoundError as error:
            connection.send((False, explained(error)))
        except OSError as error:
            connection.send((False, FileError(f"A file could not be read or written: {error}")))
        except Exception:
            connection.send((False, RuntimeError(traceback.format_exc())))

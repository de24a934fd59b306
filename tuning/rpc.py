"""Measuring on a fleet, through TVM's RPC tracker. It has no authentication: whoever can reach a
worker can run code on it."""

from __future__ import annotations

import base64
import functools
import importlib.util
import json
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..artifacts.manifest import digest
from ..core.errors import BY_NAME, Error, InvalidValueError, MachineError
from ..core.presets import Model
from ..core.spec import Spec
from ..core.targets import Target
from .measure import Candidate, Timing
from .runners import Failure, Job, Outcome, Runner

_FUNCTION = "convsmith.serve"
_WAIT_SECONDS = 20
_ATTEMPTS = 3


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InvalidValueError(f"rpc is {text!r}; expected HOST:PORT.")
    return host, int(port)


def _key(device: str) -> str:
    return f"convsmith-{device}"


def _connect(address: tuple[str, int]) -> Any:
    from tvm import rpc

    try:
        # TVM itself would retry a closed port for a minute.
        socket.create_connection(address, _WAIT_SECONDS).close()
        return rpc.connect_tracker(*address)
    except (OSError, RuntimeError) as error:
        raise MachineError(
            f"No RPC tracker answers at {address[0]}:{address[1]} ({error})."
        ) from None


class FleetRunner(Runner):
    """Holds a session with every free worker. A job whose worker dies goes to another."""

    def __init__(self, address: tuple[str, int], target: Target) -> None:
        self._tracker, self._key = _connect(address), _key(target.backend.name)
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock, self._sessions = threading.Lock(), 0
        self._recruit()
        self.capacity = self._sessions

    def _recruit(self) -> None:
        """Take on the workers that are free, and wait a little if that leaves none."""
        deadline = time.monotonic() + _WAIT_SECONDS
        with self._lock:
            while True:
                workers = self._tracker.summary()["queue_info"].get(self._key, {})
                for _ in range(workers.get("free", 0)):
                    self._idle.put(self._tracker.request(self._key, max_retry=1))
                    self._sessions += 1
                if self._sessions:
                    return
                if time.monotonic() > deadline:
                    raise MachineError(
                        f"The tracker has no free worker for {self._key}. Start `convsmith worker`."
                    )
                time.sleep(0.2)

    def _ask(self, session: Any, request: dict[str, Any]) -> Any:
        answer = json.loads(session.get_function(_FUNCTION)(json.dumps(request)))
        if "error" in answer:
            raise BY_NAME[answer["error"]](f"On an RPC worker: {answer['message']}")
        return answer["result"]

    def describe(self, target: Target) -> dict[str, Any]:
        sessions = [self._idle.get() for _ in range(self._sessions)]
        found: list[dict[str, Any]] = [
            self._ask(session, {"target": asdict(target)}) for session in sessions
        ]
        for session in sessions:
            self._idle.put(session)
        if len(devices := {machine["device"] for machine in found}) > 1:
            raise MachineError(
                f"The workers have the devices {sorted(devices)}; expected one kind."
            )
        self._device = found[0]["device"]
        return found[0]

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        with ThreadPoolExecutor(self.capacity) as pool:
            return list(pool.map(self._run_one, jobs))

    def _take(self) -> Any:
        while True:
            self._recruit()
            try:
                return self._idle.get(timeout=1)
            except queue.Empty:
                continue

    def _run_one(self, job: Job) -> Outcome:
        libraries = [
            [base64.b64encode(c.library.read_bytes()).decode(), c.knobs] for c in job.candidates
        ]
        request = {
            "target": asdict(job.target),
            "device": self._device,
            "spec": job.spec.to_json(),
            "model": job.model and asdict(job.model),
            "libraries": libraries,
            "rounds": job.rounds,
            "check": job.check,
        }
        for _ in range(_ATTEMPTS):
            session = self._take()
            try:
                answer = self._ask(session, request)
            except Error:
                raise
            except Exception:
                # TVM reports a lost connection under several types.
                with self._lock:
                    self._sessions -= 1
            else:
                self._idle.put(session)
                if isinstance(answer, str):
                    return Failure(answer)
                return [[Timing(**fields) for fields in row] for row in answer]
        return Failure(f"{_ATTEMPTS} workers were lost while measuring it.", lasting=False)

    def close(self) -> None:
        self._idle = queue.SimpleQueue()
        self._tracker.close()


def _answer(runner: Runner, folder: Path, request: dict[str, Any]) -> Any:
    target = Target(**request["target"] | {"requires": tuple(request["target"]["requires"])})
    machine = runner.describe(target)
    if "spec" not in request:
        return machine
    if machine["device"] != request["device"]:
        raise MachineError(
            f"The device is {machine['device']}; expected {request['device']}, as on the others."
        )
    candidates = []
    for encoded, knobs in request["libraries"]:
        path = folder / f"{digest(encoded.encode())}.so"
        if not path.exists():
            path.write_bytes(base64.b64decode(encoded))
        candidates.append(Candidate(path, knobs))
    job = Job(
        Spec.from_json(request["spec"]),
        target,
        tuple(candidates),
        request["rounds"],
        request["check"],
        request["model"] and Model(**request["model"]),
    )
    (outcome,) = runner.run([job])
    if isinstance(outcome, Failure):
        return outcome.reason
    return [[asdict(timing) for timing in row] for row in outcome]


def _register() -> None:
    """In the server's process, from which each session is forked."""
    import tvm_ffi

    # Made on first use, so that each session has its own.
    runner, folder = Runner(), functools.cache(tempfile.TemporaryDirectory[str])

    def serve(text: str) -> str:
        try:
            return json.dumps({"result": _answer(runner, Path(folder().name), json.loads(text))})
        except Error as error:
            return json.dumps({"error": type(error).__name__, "message": str(error)})

    tvm_ffi.register_global_func(_FUNCTION, serve, override=True)


def start_worker(address: tuple[str, int], host: str, target: Target) -> Any:
    """A server that listens on `host` and offers itself to the tracker, until it is terminated."""
    for name in ("cloudpickle", "psutil"):
        if not importlib.util.find_spec(name):
            raise MachineError(f"A worker needs the package {name}: pip install '.[rpc]'.")
    from tvm import rpc

    _connect(address).close()
    return rpc.Server(
        host,
        tracker_addr=address,
        key=_key(target.backend.name),
        server_init_callback=_register,
        silent=True,
    )

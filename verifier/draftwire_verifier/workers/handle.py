"""The verifier's handle on one worker process. Its methods block."""

import contextlib
import logging
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from draftwire.errors import Code, DraftwireError
from draftwire_verifier.workers.child import FORK, Reply

log = logging.getLogger(__name__)

_PROGRAM = "from draftwire_verifier.workers.child import main; main()"
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # a process with threads cannot fork
_MIN_POLL_SECONDS = 0.01  # the system counts CPU time no more finely
_LOWER_PRIORITY = 10


class WorkerEndedError(DraftwireError):
    """A job passed a limit, which ended its worker."""


class Worker:
    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection, self._process = connection, psutil.Process(pid)
        self._fork_lock = threading.Lock()
        self._refusal = ""
        self._cpu_seconds_before = 0.0
        self._reply: tuple[Reply, Any] | None = None

    @classmethod
    def spawn(cls) -> "Worker":
        """Start a new interpreter. It ends when its connection closes, however this process ends."""
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # so that Ctrl-C leaves it running for the drain
            )
        threading.Thread(target=process.wait, name="worker", daemon=True).start()
        return cls(ours, process.pid)

    def fork(self) -> "Worker":
        """Return a copy of this idle worker, which shares its memory until either writes. Any thread may call this."""
        ours, theirs = Pipe()
        with theirs, self._fork_lock:
            self._connection.send(FORK)
            send_handle(self._connection, theirs.fileno(), self._process.pid)
        return Worker(ours, ours.recv())

    @property
    def is_alive(self) -> bool:
        """Whether this idle worker still runs. It sends nothing, so anything to read is the end of its connection."""
        return not self._connection.poll()

    def start(self, job: Callable[..., object], *arguments: object) -> None:
        self._reply, self._refusal, self._cpu_seconds_before = None, "", self._cpu_seconds()
        with contextlib.suppress(OSError):  # `wait` finds that it has ended
            self._connection.send((job, arguments))

    def wait(self, cpu_seconds: float = math.inf) -> bool:
        """Return True once the job has ended, or False once it has taken so much CPU time."""
        while self._reply is None:
            left = cpu_seconds - (self._cpu_seconds() - self._cpu_seconds_before)
            if self._connection.poll(None if left == math.inf else max(left, _MIN_POLL_SECONDS) * (left > 0)):
                self._receive()
            elif left <= 0:
                return False
        return True

    def _receive(self) -> None:
        try:
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            kind = Reply.ERROR
            lost = DraftwireError("a worker process was lost; try again", Code.UNAVAILABLE)
            value = WorkerEndedError(self._refusal) if self._refusal else lost
        if kind is Reply.LIMIT:
            self._refusal = value
        else:
            self._reply = kind, value

    def result(self) -> Any:
        """Wait for the job, and return its result or raise its error."""
        self.wait()
        assert self._reply
        (kind, value), self._reply = self._reply, None
        if kind is Reply.FAULT:
            log.error("a worker failed", extra={"fields": {"traceback": value}})
            raise DraftwireError("internal error", Code.INTERNAL)
        if kind is Reply.ERROR:
            raise value
        return value

    def call(self, job: Callable[..., object], *arguments: object) -> Any:
        self.start(job, *arguments)
        return self.result()

    def _cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return float(sum(self._process.cpu_times()[:2]))
        return 0.0

    def lower_priority(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.nice(max(self._process.nice(), _LOWER_PRIORITY))

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()


class ForkServer:
    """Keeps a worker that has run a set-up job, so that a copy of it starts in milliseconds."""

    def __init__(self, new_worker: Callable[[], Worker], *setup: Any) -> None:
        self._new_worker, self._setup = new_worker, setup
        self._worker: Worker | None = None
        self._lock = threading.Lock()
        self.setup_result: Any = None

    def prepare(self) -> Worker:
        """Return the worker that is forked. It is set up again if it has died."""
        with self._lock:
            if self._worker is None or not self._worker.is_alive:
                worker = self._new_worker()
                self.setup_result = worker.call(*self._setup)
                self._worker = worker
            return self._worker

    def prepare_in_background(self) -> None:
        """Start `prepare` on a thread. If it fails, the first fork tries again and reports why."""
        threads = ThreadPoolExecutor(1, "worker")
        threads.submit(self.prepare)
        threads.shutdown(wait=False)

    def fork(self) -> Worker:
        try:
            return self.prepare().fork()
        except (EOFError, OSError, psutil.Error):
            raise DraftwireError("a worker process could not start; try again", Code.UNAVAILABLE) from None

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

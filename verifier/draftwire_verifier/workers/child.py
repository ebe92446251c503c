"""The inside of a worker process: it runs jobs under limits, and forks copies of itself."""

import contextlib
import gc
import os
import pickle
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from enum import Enum
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import psutil

from draftwire.errors import DraftwireError

FORK = "fork"
_STACK_BYTES = 2 << 20  # far less than a thread of the verifier has, so that what works here works there


class Reply(Enum):
    RESULT = 0
    ERROR = 1  # a DraftwireError
    FAULT = 2  # the traceback of any other error
    LIMIT = 3  # is sent on the way, and says what to report if the process now ends


def allocated_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(getattr(memory, "data", memory.rss))


def _set_soft_limit(kind: int, limit: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # the hard limit is lower already, or the system has no such limit
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


class WorkerContext:
    """What each job gets as its first argument. A forked worker starts with its parent's `state`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._refusal = ""
        self.state: Any = None

    @contextlib.contextmanager
    def limited(self, what: str, seconds: float, nbytes: int) -> Iterator[None]:
        """Run a block that may take so much more CPU time and memory. Past either, the process ends."""
        outer_refusal, outer_bytes = self._refusal, resource.getrlimit(resource.RLIMIT_DATA)[0]
        self._announce(
            f"{what} is too costly: it may take {seconds:g} s of CPU, {nbytes >> 20} MiB and a shallow stack"
        )
        _set_soft_limit(resource.RLIMIT_DATA, allocated_bytes() + nbytes)
        outer_seconds, _ = signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            yield
        except MemoryError:
            os._exit(1)
        finally:
            seconds_left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
            if outer_seconds:
                signal.setitimer(signal.ITIMER_PROF, max(outer_seconds - (seconds - seconds_left), 1e-3))
            _set_soft_limit(resource.RLIMIT_DATA, outer_bytes)
            self._announce(outer_refusal)

    def _announce(self, refusal: str) -> None:
        self._refusal = refusal
        self._connection.send((Reply.LIMIT, refusal))

    def serve(self) -> None:
        """Answer messages until the verifier closes the connection."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                if (message := self._connection.recv()) == FORK:
                    self._fork()
                else:
                    self._connection.send_bytes(self._run(*message))
                del message

    def _fork(self) -> None:
        descriptor = recv_handle(self._connection)
        gc.freeze()  # or a child's first collection would copy every page
        if os.fork():
            os.close(descriptor)
            return
        self._connection.close()
        self._connection = Connection(descriptor)
        self._connection.send(os.getpid())

    def _run(self, job: Callable[..., object], arguments: tuple[object, ...]) -> bytes:
        try:
            return pickle.dumps((Reply.RESULT, job(self, *arguments)))
        except DraftwireError as error:
            return pickle.dumps((Reply.ERROR, error))
        except RecursionError:
            return pickle.dumps((Reply.ERROR, DraftwireError("the request is nested too deeply")))
        except BaseException:  # a Rust library's panic is no Exception
            return pickle.dumps(
                (Reply.FAULT, "".join(traceback.format_tb(sys.exc_info()[2])) + repr(sys.exc_info()[0]))
            )


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended workers leave no zombies
    _set_soft_limit(resource.RLIMIT_CORE, 0)
    _set_soft_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    with contextlib.suppress(OSError):  # if memory runs out, Linux ends a worker before any other process
        Path("/proc/self/oom_score_adj").write_text("1000")
    WorkerContext(Connection(int(sys.argv[1]))).serve()
    os._exit(0)

"""A compute thread and its inbox. All model work and all engine state belong to that thread."""

import logging
import queue
import re
import threading
import time
from collections.abc import Callable

from draftwire.errors import DraftwireError, first_line

log = logging.getLogger(__name__)

Work = Callable[[], float | None]
"""Does a bounded amount of work and returns how long to wait for mail before the next: None is for ever."""


def out_of_memory(error: BaseException) -> bool:
    """torch raises a RuntimeError for it on any device, and mmap an OSError."""
    told = isinstance(error, RuntimeError | OSError) and re.search("out of memory|allocate memory", str(error))
    return isinstance(error, MemoryError) or bool(told) or type(error).__name__ == "OutOfMemoryError"


class ComputeQueue:
    def __init__(self, name: str, step: Work) -> None:
        self._name, self._step = name, step
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._stopped = False
        self._busy_since: float | None = None
        self._failure: str | None = None

    def start(self) -> None:
        self._thread.start()

    def post(self, message: Callable[[], None]) -> None:
        """Runs `message` on the compute thread, between two steps."""
        self._inbox.put(message)

    def turn(self, wait: float | None) -> float | None:
        """Reads the mail and takes one step. A queue that was never started is driven through this."""
        self._busy_since = None
        try:
            first = [self._inbox.get(timeout=wait)]
        except queue.Empty:
            first = []
        self._busy_since = time.monotonic()
        # Only the mail that is here now, so that a flood cannot starve the step.
        for message in first + [self._inbox.get() for _ in range(self._inbox.qsize())]:
            message()
        wait = self._step()
        self._busy_since = None
        return wait

    def _run(self) -> None:
        wait: float | None = 0
        try:
            while not self._stopped:
                wait = self.turn(wait)
        except DraftwireError as error:
            self._failure = error.message
        except BaseException as error:
            log.exception("the %s's engine failed", self._name)
            cause = "ran out of memory" if out_of_memory(error) else f"failed with {type(error).__name__}"
            self._failure = f"the {self._name}'s engine {cause}: {first_line(error)}"

    def busy_seconds(self) -> float:
        """How long the present step has lasted."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def problem(self, stall_seconds: float) -> str | None:
        """Why this queue will do no more work, if so."""
        if not self._failure and self.busy_seconds() > stall_seconds:
            return f"the {self._name}'s engine has been in one step for over {stall_seconds:g} s"
        return self._failure

    def stop(self, timeout: float = 5.0) -> None:
        """Stops after the mail that is already posted."""
        self.post(lambda: setattr(self, "_stopped", True))
        if self._thread.is_alive():
            self._thread.join(timeout)

"""A compute thread and its inbox. All model work and all engine state belong to that thread."""

import logging
import queue
import re
import threading
import time
from collections.abc import Callable

from draftwire.errors import DraftwireError, first_line

log = logging.getLogger(__name__)

Step = Callable[[], float | None]
"""Does a bounded amount of work, and returns how long to wait for a message before the next. None is for ever."""


def out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. torch raises a RuntimeError for that, and mmap an OSError."""
    says_so = isinstance(error, RuntimeError | OSError) and re.search("out of memory|allocate memory", str(error))
    return isinstance(error, MemoryError) or bool(says_so) or type(error).__name__ == "OutOfMemoryError"


class ComputeQueue:
    def __init__(self, name: str, step: Step) -> None:
        self._name, self._step = name, step
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._stopped = False
        self._busy_since: float | None = None
        self._failure: str | None = None

    def start(self) -> None:
        self._thread.start()

    def post(self, message: Callable[[], None]) -> None:
        """Run `message` on the compute thread, between two steps."""
        self._inbox.put(message)

    def run_once(self, wait: float | None) -> float | None:
        """Run the posted messages and one step. A queue that was never started is driven through this."""
        self._busy_since = None
        try:
            first = [self._inbox.get(timeout=wait)]
        except queue.Empty:
            first = []
        self._busy_since = time.monotonic()
        # Only the messages that are here now, so that a flood cannot starve the step.
        for message in first + [self._inbox.get() for _ in range(self._inbox.qsize())]:
            message()
        wait = self._step()
        self._busy_since = None
        return wait

    def _run(self) -> None:
        wait: float | None = 0
        try:
            while not self._stopped:
                wait = self.run_once(wait)
        except DraftwireError as error:
            self._failure = error.message
        except BaseException as error:
            log.exception("the %s's engine failed", self._name)
            cause = "ran out of memory" if out_of_memory(error) else f"failed with {type(error).__name__}"
            self._failure = f"the {self._name}'s engine {cause}: {first_line(error)}"

    def busy_seconds(self) -> float:
        """Return how long the present step has lasted."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def problem(self, stall_seconds: float) -> str | None:
        """Return why this queue will do no more work, or None."""
        if not self._failure and self.busy_seconds() > stall_seconds:
            return f"the {self._name}'s engine has been in one step for over {stall_seconds:g} s"
        return self._failure

    def stop(self, timeout: float = 5.0) -> None:
        """Stop after the messages that are already posted."""
        self.post(lambda: setattr(self, "_stopped", True))
        if self._thread.is_alive():
            self._thread.join(timeout)

"""Passes the progress of downloads and loads to whatever shows it. By default nothing does."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

_INTERVAL_SECONDS = 0.2  # between two reports, and before the first, so that a quick task shows nothing


class TaskProgress(NamedTuple):
    label: str
    fraction: float | None  # None once the task has ended


_listener: Callable[[TaskProgress], None] | None = None


def listen(listener: Callable[[TaskProgress], None]) -> None:
    global _listener
    _listener = listener


@contextlib.contextmanager
def task(label: str, total: int) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. Any thread may call it."""
    done, last_report = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, last_report
        done += amount
        if _listener and time.monotonic() - last_report >= _INTERVAL_SECONDS:
            last_report = time.monotonic()
            _listener(TaskProgress(label, min(done / max(total, 1), 1)))

    try:
        yield advance
    finally:
        if _listener:
            _listener(TaskProgress(label, None))

"""Calls the Hub with a deadline, and again if it is busy."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError

T = TypeVar("T")
log = logging.getLogger(__name__)

RETRIED_STATUSES = (429, 500, 502, 503, 504)
_MAX_RETRIES = 5
_MAX_WAIT_SECONDS = 300.0  # the Hub counts its rate limit over five minutes


def http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """Return the Hub's answer that led to an error, if it gave one."""
    if error is None or isinstance(error, HfHubHTTPError):
        return error
    return http_error(error.__cause__)


def _seconds_to_wait(error: Exception, attempt: int) -> float | None:
    """Return how long to wait before another try, or None if another would not help."""
    answer = http_error(error)
    if answer is None or answer.response.status_code not in RETRIED_STATUSES or attempt == _MAX_RETRIES:
        return None
    asked, seconds = answer.response.headers.get("Retry-After", ""), 2.0**attempt
    with contextlib.suppress(ValueError):
        seconds = int(asked) if asked.isdigit() else parsedate_to_datetime(asked).timestamp() - time.time()
    return max(seconds, 0) if seconds <= _MAX_WAIT_SECONDS else None


def with_retries(call: Callable[[], T]) -> T:
    attempt = 0
    while True:
        try:
            return call()
        except Exception as error:  # the Hub client raises its HTTP library's errors as well as its own
            if (seconds := _seconds_to_wait(error, attempt)) is None:
                raise
        log.warning("the Hub is busy; trying again in %.0f s", seconds)
        time.sleep(seconds)
        attempt += 1


def with_deadline(seconds: float, call: Callable[[], T]) -> T:
    """Run a call on a thread that is abandoned after so long, since most of the Hub client's have no timeout."""
    outcomes: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(call())
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    try:
        outcome = outcomes.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"it did not answer within {seconds:g} s") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome

"""Keeps one total of the memory that requests hold outside the KV cache: uploads, prompts and unread answers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from draftwire.errors import Code, DraftwireError

_BASE_BYTES = 32 << 10  # of any request: its connection, tasks and buffers


class Hold:
    """The bytes of one request. Its methods run on the event loop."""

    def __init__(self, total: "HeldBytes", timeout: asyncio.Timeout) -> None:
        self._total, self._timeout = total, timeout
        self.nbytes = 0
        self.error: DraftwireError | None = None

    def grow(self, nbytes: int) -> None:
        """Count more bytes, or fewer. If the total is then over its limit, the largest request ends."""
        if self in self._total.holds:
            self.nbytes += nbytes
            self._total.nbytes += nbytes
            self._total.enforce_limit()

    def end(self, error: DraftwireError) -> None:
        """Raise an error in the request's task, at whatever that is waiting for."""
        if self in self._total.holds:
            self.release()
            self.error = error
            self._timeout.reschedule(0)

    def release(self) -> None:
        if self in self._total.holds:
            self._total.holds.remove(self)
            self._total.nbytes -= self.nbytes


class HeldBytes:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.holds: set[Hold] = set()
        self.nbytes = 0

    @contextlib.asynccontextmanager
    async def hold(self) -> AsyncIterator[Hold]:
        """Count a request's bytes until the block ends."""
        timeout = asyncio.timeout(None)
        hold = Hold(self, timeout)
        try:
            async with timeout:
                self.holds.add(hold)
                hold.grow(_BASE_BYTES)
                yield hold
        except TimeoutError:
            if hold.error:
                raise hold.error from None
            raise
        finally:
            hold.release()

    def enforce_limit(self) -> None:
        while self.nbytes > self._limit:
            problem = f"requests hold over {self._limit >> 20} MiB in all, and this one holds the most"
            error = DraftwireError(f"{problem}; try again later, or ask for less at once", Code.RESOURCE_EXHAUSTED)
            max(self.holds, key=lambda hold: hold.nbytes).end(error)

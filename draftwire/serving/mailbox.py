"""Carries an engine's output to the event loop without ever blocking the engine."""

import asyncio
import contextlib
from typing import Generic, TypeVar

from draftwire.errors import DraftwireError

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A queue that any thread puts to and one task gets from. An error that is put is raised by `get`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[T | DraftwireError] = asyncio.Queue()

    def __len__(self) -> int:
        return self._queue.qsize()

    def put(self, item: T | DraftwireError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def get(self) -> T:
        if isinstance(item := await self._queue.get(), DraftwireError):
            raise item
        return item

"""Carries an engine's output to the event loop without ever blocking the engine."""

import asyncio
import contextlib
from collections import deque
from typing import Generic, TypeVar

from draftwire.errors import DraftwireError

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Any thread puts, and one task gets. An error is the last thing that it delivers."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._items: deque[T | DraftwireError] = deque()
        self._filled = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T | DraftwireError) -> None:
        self._items.append(item)
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._filled.set)

    async def get(self) -> T:
        while not self._items:
            self._filled.clear()
            await self._filled.wait()
        if isinstance(self._items[0], DraftwireError):
            raise self._items[0]
        item: T = self._items.popleft()  # type: ignore[assignment]
        return item

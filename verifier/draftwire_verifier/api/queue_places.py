"""Counts the places in the queue that each caller has taken."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from draftwire.errors import Code, require


class QueuePlaces:
    """When the queue is full, it still takes a caller who has less than an equal share of it."""

    def __init__(self, what: str, capacity: int) -> None:
        self._what, self._capacity = what, capacity
        self._taken: Counter[str] = Counter()

    def __len__(self) -> int:
        return self._taken.total()

    @contextlib.contextmanager
    def take(self, caller: str, count: int) -> Iterator[None]:
        share = self._capacity // len({caller, *self._taken})
        has_room = not count or len(self) + count <= self._capacity or self._taken[caller] + count <= share
        require(has_room, f"too many {self._what} are waiting; try again later", Code.RESOURCE_EXHAUSTED)
        self._taken += Counter({caller: count})
        try:
            yield
        finally:
            self._taken -= Counter({caller: count})

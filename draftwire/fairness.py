"""The order in which both services serve their clients' rows."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")


def round_robin(rows: Iterable[T], client_of: Callable[[T], Hashable]) -> list[T]:
    """Return every client's first row, then every client's second, and so on. Otherwise the order is kept."""
    turns: defaultdict[Hashable, itertools.count[int]] = defaultdict(itertools.count)
    return sorted(rows, key=lambda row: next(turns[client_of(row)]))

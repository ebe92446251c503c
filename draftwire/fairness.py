"""Keeps the clients of both services apart: the order of their rows, and their cache salts."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")


def round_robin(rows: Iterable[T], client_of: Callable[[T], Hashable]) -> list[T]:
    """Return every client's first row, then every client's second, and so on. Otherwise the order is kept."""
    turns: defaultdict[Hashable, itertools.count[int]] = defaultdict(itertools.count)
    return sorted(rows, key=lambda row: next(turns[client_of(row)]))


def scoped_salt(caller: str, salt: str) -> str:
    """Return a cache salt that no other caller can ask for. A caller with no name keeps its own, and so its files."""
    return f"\0{caller}\0{salt}" if caller or salt.startswith("\0") else salt

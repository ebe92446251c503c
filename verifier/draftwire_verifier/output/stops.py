"""Finds stop strings in streamed text."""

from collections.abc import Sequence
from typing import NamedTuple


class Scan(NamedTuple):
    released: str
    held: str  # the start of a stop string, perhaps
    stop: str = ""  # the one that was found


def scan(held: str, new: str, stops: Sequence[str], *, may_stop: bool = True) -> Scan:
    """Find the stop string that starts earliest among those that `new` completes."""
    text = held + new
    starts = [(text.find(stop, max(0, len(held) - len(stop) + 1)), stop) for stop in stops if may_stop]
    if found := [each for each in starts if each[0] >= 0]:
        start, stop = min(found)
        return Scan(text[:start], "", stop)
    longest = max(map(len, stops), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        tail = text[start:]
        if any(stop.startswith(tail) for stop in stops):
            return Scan(text[:start], tail)
    return Scan(text, "")

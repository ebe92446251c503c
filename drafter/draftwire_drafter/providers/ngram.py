"""Prompt lookup: what followed these tokens last time will follow them again."""

from collections.abc import Sequence

import numpy as np

from draftwire.provider import HistoryProvider

_LONGEST = 8


def lookup(tokens: Sequence[int], depth: int, shortest: int) -> list[int]:
    """Continues the latest of the longest earlier matches of the row's end, if it has `shortest` tokens."""
    history = np.asarray(tokens)
    ends = np.arange(len(history) - 1)  # where earlier matches end
    matched = 0
    while matched < min(_LONGEST, len(history)):
        longer = ends[ends >= matched]
        longer = longer[history[longer - matched] == history[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < shortest:
        return []
    cycle = tokens[ends[-1] + 1 :]  # a match that runs into the row's end is a repetition, so it wraps
    return [cycle[i % len(cycle)] for i in range(depth)]


class NgramProvider(HistoryProvider):
    def propose(self, tokens: Sequence[int], depth: int) -> Sequence[int]:
        return lookup(tokens, depth, shortest=2)

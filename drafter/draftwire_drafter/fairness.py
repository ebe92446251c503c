"""How a drafter shares its passes and its memory among verifiers."""

from collections import Counter
from collections.abc import Iterable, Sequence

from draftwire_drafter.groups import Peer, Row

MAX_GROUP_ROWS = 64


def next_group(asking: Sequence[Row]) -> list[Row]:
    """The rows to draft now. Verifiers take turns, so one with many rows holds up another for one pass at most."""
    taken: Counter[Peer] = Counter()
    turns = {}
    for row in sorted(asking, key=lambda row: row.asked_at):
        taken[row.peer] += 1
        turns[row] = taken[row.peer]
    return sorted(turns, key=turns.__getitem__)[:MAX_GROUP_ROWS]


def victim(peers: Iterable[Peer], asking: Peer, tokens: int) -> Row | None:
    """The row that gives way when memory is spent: the newest of the verifier that holds most.

    None does if the asking verifier would then hold more than that one does now, so two never take turns at evicting.
    """
    held = {peer: sum(len(row.tokens) for row in peer.rows.values()) for peer in peers}
    richest = max(held, key=held.__getitem__)
    return next(reversed(richest.rows.values())) if held[asking] + tokens < held[richest] else None

"""How a drafter shares its passes and its memory among verifiers."""

from collections import Counter
from collections.abc import Iterable, Sequence

from draftwire_drafter.groups import DrafterRow, Peer

MAX_GROUP_ROWS = 64


def next_group(waiting: Sequence[DrafterRow]) -> list[DrafterRow]:
    """The rows to draft now. Verifiers take turns, so one with many rows holds up another for one pass at most."""
    taken: Counter[Peer] = Counter()
    turns = {}
    for row in sorted(waiting, key=lambda row: row.requested_at):
        taken[row.peer] += 1
        turns[row] = taken[row.peer]
    return sorted(turns, key=turns.__getitem__)[:MAX_GROUP_ROWS]


def victim(peers: Iterable[Peer], needy: Peer, tokens: int) -> DrafterRow | None:
    """The row that gives way when memory is spent: the newest of the verifier that holds most.

    None does if the verifier in need would then hold more than that one does now, so two never take turns at evicting.
    """
    held = {peer: sum(len(row.tokens) for row in peer.rows.values()) for peer in peers}
    richest = max(held, key=held.__getitem__)
    return next(reversed(richest.rows.values())) if held[needy] + tokens < held[richest] else None

"""How deep each row drafts, and how long a draft is waited for. Pure functions of a snapshot."""

import itertools
import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from draftwire_verifier.speculation.estimates import PassCost, attended

SHORTEST_WAIT = 0.02  # below this, the scheduling of threads would decide what is late
_HORIZON = 256  # tokens that an answer is expected to have left, at most; `max_tokens` is seldom reached


class Prospect(NamedTuple):
    """What drafting could bring one row."""

    chances: Sequence[float] = ()  # that each draft token is right if those before it are
    context: int = 0
    at_hand: bool = False  # the draft takes no drafter's time
    read_seconds: float = 0.0  # that its drafter takes from the target to read the row, before any draft
    tokens_left: int = _HORIZON


class Snapshot(NamedTuple):
    rows: Sequence[Prospect]
    cost: PassCost
    prefill: int = 0  # tokens of prompts in the same pass
    handoff_seconds: float = 0.0  # what asking the drafters costs: this much, and so much for each token
    token_seconds: float = 0.0
    spent_seconds: float = 0.0  # that the round has cost already
    fixed: bool = False  # every row drafts all that it can


class Decision(NamedTuple):
    depths: list[int]
    patience: float  # the seconds that these drafts are worth waiting for: the plain rounds that they would save
    price: float  # one more draft token pays if its chance to count is above this
    pass_seconds: float


def expected_tokens(chances: Sequence[float]) -> float:
    return math.fsum(itertools.accumulate(chances, operator.mul))


def choose_depths(
    chances: Sequence[Sequence[float]], seconds: Callable[[int, int], float], at_hand: Container[int] = ()
) -> tuple[list[int], float]:
    """The depth for each row that commits the most tokens a second, and that rate.

    `seconds(drafts, deepest)` is the time of a round with so many drafts in all. Rows that are `at_hand` do not
    count toward `deepest`. Drafts are taken in order of their chance to count.
    """
    candidates = sorted(
        (-survival, depth, row)
        for row, each in enumerate(chances)
        for depth, survival in enumerate(itertools.accumulate(each, operator.mul), start=1)
    )
    tokens, deepest, best_count = float(len(chances)), 0, 0
    best_rate = tokens / seconds(0, 0)
    for count, (negated, depth, row) in enumerate(candidates, start=1):
        tokens, deepest = tokens - negated, deepest if row in at_hand else max(deepest, depth)
        if (rate := tokens / seconds(count, deepest)) > best_rate:
            best_rate, best_count = rate, count
    depths = [0] * len(chances)
    for _, depth, row in candidates[:best_count]:
        depths[row] = depth
    return depths, best_rate


def _round_seconds(snapshot: Snapshot) -> Callable[[int, int], float]:
    """The time that a round takes from decoding. Prefill in the same pass pays for its own arithmetic."""
    rows, cost, prefill, handoff, token, spent, _ = snapshot
    context = sum(row.context for row in rows) / len(rows)
    positions, pairs = len(rows) + prefill, len(rows) * attended(context, 1)
    spent -= prefill * cost.per_position
    return lambda drafts, deepest: (
        spent + cost.seconds(positions + drafts, pairs + drafts * context) + (deepest and handoff + deepest * token)
    )


def _repaid(rows: Sequence[Prospect], depths: Sequence[int], saving: float) -> bool:
    """Whether rows win back the time that reading them takes. Drafts save `saving` while every row gains a token."""
    unread = [row for row, depth in zip(rows, depths, strict=True) if depth and row.read_seconds]
    tokens = sum(min(row.tokens_left, _HORIZON) for row in unread)
    return not unread or saving * tokens / len(rows) > sum(row.read_seconds for row in unread)


def depths_for(snapshot: Snapshot) -> tuple[list[int], float]:
    """Each row's depth, and the tokens a second that the best depths are expected to give."""
    rows, seconds = snapshot.rows, _round_seconds(snapshot)
    at_hand = {index for index, row in enumerate(rows) if row.at_hand}
    depths, rate = choose_depths([row.chances for row in rows], seconds, at_hand)
    if snapshot.fixed:
        return [len(row.chances) for row in rows], rate
    if _repaid(rows, depths, seconds(0, 0) - len(rows) / rate):
        return depths, rate
    return choose_depths([() if row.read_seconds else row.chances for row in rows], seconds, at_hand)


def decide(snapshot: Snapshot) -> Decision:
    rows, seconds = snapshot.rows, _round_seconds(snapshot)
    depths, rate = depths_for(snapshot)
    asked = [(row, depth) for row, depth in zip(rows, depths, strict=True) if depth and not row.at_hand]
    saved = max((expected_tokens(row.chances[:depth]) for row, depth in asked), default=0.0)
    patience = max(SHORTEST_WAIT, max(1.0, saved) * _round_seconds(Snapshot(rows, snapshot.cost))(0, 0))
    # A further token costs its own verifying, and its share of one more pass of the drafter.
    total, deepest = sum(depths), max((depth for _, depth in asked), default=1)
    verify, draft = seconds(total + 1, deepest) - seconds(total, deepest), snapshot.token_seconds / max(len(asked), 1)
    return Decision(
        depths, patience, rate * (verify + draft), snapshot.cost.seconds(len(rows) + total + snapshot.prefill)
    )

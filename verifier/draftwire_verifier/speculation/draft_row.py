"""The verifier's side of one request's drafting: what was asked, what came, and what it was worth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from draftwire.draft import Advance, Path, Taps
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.speculation.drafter_state import DrafterState
from draftwire_verifier.speculation.policy import AdaptiveLookahead, Rate

_MAX_PATHS = 128


@dataclass
class Ask:
    command: Advance
    position: int  # where its answer starts
    sent: float
    timeout: float
    before_ready: bool  # its answer also waits for the drafter's prefill
    given_up: bool = False
    hidden: bool = False  # the round went ahead on an earlier path


class Received(NamedTuple):
    path: Path
    arrived: float
    transit: float | None  # None for a path that was sent ahead


class Offer(NamedTuple):
    """The part of a path that can be verified now."""

    tokens: Sequence[int]
    confidences: Sequence[float]
    first: Received  # the earliest path that matches, which is the one that the round waited for


@dataclass
class Binding:
    """A row on a drafter. It is a cache: when it is lost, another is opened from the committed tokens."""

    drafter: DrafterState
    id: int
    told: int  # committed tokens that the drafter has been sent
    observed: int = 0  # positions whose states it has been sent, or is hoped to have in a checkpoint
    ready: bool = False
    ask: Ask | None = None  # at most one is outstanding
    paths: list[Received] = field(default_factory=list)
    ahead_of: list[int] = field(default_factory=list)  # positions of lookaheads whose fate is open

    def keep(self, path: Path, arrived: float, transit: float | None) -> None:
        self.paths = [*self.paths[-_MAX_PATHS:], Received(path, arrived, transit)]


@dataclass(eq=False)
class DraftRow:
    row: Generation
    cap: int
    free_at: float  # when its last pass ended
    binding: Binding | None = None
    planned_at: int = -1  # the length at which this round's request was decided
    reason: str = "no_drafter"  # why this round is plain, should it be
    reopen_at: int = 0  # the length from which a row that its drafter refused may try again
    gaps: list[DrafterState] = field(default_factory=list)  # drafters that lack states which the row no longer has
    acceptance: Rate = field(default_factory=lambda: Rate(memory=30))
    lookahead: AdaptiveLookahead = field(default_factory=AdaptiveLookahead)
    verifying: Offer | None = None

    @property
    def room(self) -> int:
        """The most drafts that could be of use. The round's last token is always the target's own."""
        return min(self.cap, self.row.max_length - len(self.row.tokens) - 1)

    def can_feed(self, drafter: DrafterState) -> bool:
        wanted = drafter.session.info.target_tap_layers
        return set(wanted) <= set(self.row.cache.states.layers) and drafter not in self.gaps

    def next_states(self, max_bytes: int) -> Taps | None:
        """The states of committed positions that its drafter has not been sent: about so many bytes of them."""
        binding, log = self.binding, self.row.cache.states
        if not binding or not (layers := binding.drafter.session.info.target_tap_layers):
            return None
        start, end = max(binding.observed, log.start), min(binding.told - 1, log.end)
        if start >= end or max_bytes <= 0:
            return None
        binding.observed = min(end, start + 1 + max_bytes // log.position_bytes)
        states = log.read(start, binding.observed)
        if layers != log.layers:
            states = states[:, [log.layers.index(layer) for layer in layers]]
        return Taps(binding.id, start, states if binding.drafter.session.shares_queue else states.cpu().float().numpy())

    def offer(self) -> Offer | None:
        """The longest path that matches what has been committed since it was drafted. The rest are forgotten."""
        if not self.binding:
            return None
        rests = [(rest, each) for each in self.binding.paths if (rest := each.path.remainder(self.row.tokens))]
        self.binding.paths = [each for _, each in rests]
        if not rests:
            return None
        tokens, longest = max(rests, key=lambda pair: len(pair[0]))
        return Offer(tokens, longest.path.confidences[-len(tokens) :], self.binding.paths[0])


def fault_of(path: Path, ask: Ask | None, told: int, vocab_size: int, cap: int) -> str | None:
    """How a path breaks the protocol, if it does."""
    if path.ahead:
        stale, longest = path.position > told, 2 * cap + 1
    else:
        stale, longest = not ask or path.position != ask.position, ask.command.depth if ask else 0
    if stale:
        return "stale"
    if len(path.token_ids) > longest:
        return "too_long"
    return None if all(0 <= token < vocab_size for token in path.token_ids) else "out_of_range"


def believable(path: Path, round_trip: float = math.inf) -> Path:
    """Drops the confidences and trims the timings that cannot be true."""
    sound = len(path.confidences) == len(path.token_ids) and all(0 <= value <= 1 for value in path.confidences)
    compute = min(path.compute_seconds, round_trip) if path.compute_seconds > 0 else 0.0
    queue = min(path.queue_seconds, round_trip - compute) if path.queue_seconds > 0 else 0.0
    return replace(path, confidences=path.confidences if sound else (), compute_seconds=compute, queue_seconds=queue)

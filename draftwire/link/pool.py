"""The target's side of the Draft stream's row protocol. Nothing that a drafter says is trusted.

The verifier and the vLLM proposer share it. It has no clock and no lock, so its caller supplies both.
"""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from draftwire.draft import Advance, Close, Command, Failure, Open, Path, Ready, Reply
from draftwire.errors import Code
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS
from draftwire.link import Connected, Disconnected, Event, Replied, Session

log = logging.getLogger(__name__)

_RETRY_TOKENS = 32  # a refused row waits this long before it is opened again, to spare a full drafter
_MISSES_ALLOWED = 2  # a single late answer may be chance
_PROBE_SPACING = 50  # a drafter that keeps missing is waited for during at most 1/50 of the time
_MAX_PATHS = 128  # of one row: two rounds of the most branches that a drafter sends


@dataclass
class DraftRequest:
    """An `Advance` that has not been answered. A row has at most one."""

    position: int  # where its answer starts
    depth: int
    sent: float
    timeout: float
    includes_prefill: bool  # the drafter has a prompt to read first, so the answer's time says nothing about drafting
    abandoned: bool = False  # a round ran without a draft
    overlapped: bool = False  # a round ran with a path that was sent earlier


class Arrival(NamedTuple):
    path: Path
    time: float
    transit: float | None  # None for a path that was sent ahead


@dataclass(eq=False)
class PoolDrafter:
    """One connected drafter. A subclass collects statistics through the `on_` methods."""

    session: Session
    outbox: list[Command] = field(default_factory=list)
    num_rows: int = 0
    newest_row: int = 0
    misses: int = 0  # consecutive missed deadlines
    probe_at: float = -math.inf

    @property
    def late(self) -> bool:
        return self.misses >= _MISSES_ALLOWED

    def worth_waiting_for(self, since: float) -> bool:
        return not self.late or since >= self.probe_at

    def on_missed_deadline(self, now: float, waited: float) -> None:
        self.misses += 1
        self.probe_at = now + _PROBE_SPACING * waited

    def on_answer(self, request: DraftRequest, path: Path, round_trip: float, passes: int) -> None:
        """Note an answered request. `passes` is how many passes its whole group was drafted for."""
        if round_trip <= request.timeout:
            self.misses = 0

    def on_lookahead(self, seconds: float) -> None: ...

    def on_protocol_error(self, fault: str) -> None: ...

    def on_disconnect(self) -> None: ...


D = TypeVar("D", bound=PoolDrafter)


@dataclass(eq=False)
class Binding(Generic[D]):
    """A sequence's row on a drafter. That row is a cache: if it is lost, another opens from the committed tokens."""

    drafter: D | None = None
    id: int = 0
    num_sent_tokens: int = 0  # committed tokens that the drafter has been sent
    ready: bool = False
    request: DraftRequest | None = None
    arrivals: list[Arrival] = field(default_factory=list)
    last_reply_invalid: bool = False  # its last answer broke the protocol
    reopen_length: int = 0  # the length from which it may open again after a refusal
    drafters_lacking_states: list[D] = field(
        default_factory=list
    )  # they need hidden states that the sequence no longer has

    def longest_match(self, committed: Sequence[int] | NDArray[Any]) -> tuple[Sequence[int], Sequence[float]]:
        """Return the rest of the longest path that matches the tokens committed since, and its confidences.

        This one rule covers late drafts, lookahead and branches. Paths that no longer match are dropped.
        """
        rests = [(rest, each) for each in self.arrivals if (rest := each.path.remainder(committed))]
        self.arrivals = [each for _, each in rests]
        if not rests:
            return (), ()
        tokens, best = max(rests, key=lambda pair: len(pair[0]))
        return tokens, best.path.confidences[-len(tokens) :]


class DrafterPool(Generic[D]):
    """The connected drafters and the rows that are open on them. `admit` returns None to refuse a drafter."""

    def __init__(self, vocab_size: int, admit: Callable[[Session], D | None]) -> None:
        self._vocab_size, self._admit = vocab_size, admit
        self.connected: dict[Session, D] = {}
        self._open: dict[int, Binding[D]] = {}
        self._last_id = 0  # ids are never reused, so a reply for a closed row cannot reach another

    def open(self, binding: Binding[D], drafter: D, tokens: Sequence[int], *settings: Any) -> None:
        """Open a row on a drafter. `settings` are the later fields of `Open`."""
        self._last_id += 1
        binding.drafter, binding.id, binding.num_sent_tokens = drafter, self._last_id, len(tokens)
        self._open[binding.id], drafter.newest_row = binding, binding.id
        drafter.num_rows += 1
        drafter.outbox.append(Open(binding.id, tuple(tokens), *settings))

    def advance(
        self, binding: Binding[D], new: Sequence[int], depth: int = 0, now: float = 0, timeout: float = 0, **fields: Any
    ) -> None:
        """Commit tokens and, with a depth, request a draft. `fields` are the later fields of `Advance`."""
        assert binding.drafter
        depth = min(depth, binding.drafter.session.info.max_depth or depth)
        binding.drafter.outbox.append(Advance(binding.id, binding.num_sent_tokens, new, depth, **fields))
        binding.num_sent_tokens += len(new)
        if depth:
            includes_prefill = not binding.ready or len(new) > MAX_DRAFT_TOKENS
            binding.request = DraftRequest(binding.num_sent_tokens, depth, now, timeout, includes_prefill)

    def close(self, binding: Binding[D]) -> None:
        if binding.drafter:
            binding.drafter.outbox.append(Close(binding.id))
            self._forget(binding)

    def _forget(self, binding: Binding[D]) -> None:
        assert binding.drafter
        del self._open[binding.id]
        binding.drafter.num_rows -= 1
        binding.drafter, binding.request, binding.ready, binding.arrivals = None, None, False, []

    def flush(self) -> None:
        """Send each drafter its commands in one message, so that its rows are drafted as one group."""
        for session, drafter in self.connected.items():
            if drafter.outbox:
                commands, drafter.outbox = drafter.outbox, []
                session.send(commands)

    def handle(self, event: Event) -> None:
        match event:
            case Connected(session) if drafter := self._admit(session):
                self.connected[session] = drafter
            case Disconnected(session) if drafter := self.connected.pop(session, None):
                drafter.on_disconnect()
                for binding in [each for each in self._open.values() if each.drafter is drafter]:
                    self._forget(binding)
            case Replied(session, replies, arrived) if drafter := self.connected.get(session):
                # The rows of one message were drafted together, for as many passes as the longest has tokens.
                paths = [reply for reply in replies if isinstance(reply, Path)]
                passes = max((len(path.token_ids) for path in paths if not path.ahead), default=0)
                if (ahead := max((path.compute_seconds for path in paths if path.ahead), default=0.0)) > 0:
                    drafter.on_lookahead(ahead)
                for reply in replies:
                    self._receive(drafter, reply, arrived, passes)

    def _receive(self, drafter: D, reply: Reply, arrived: float, passes: int) -> None:
        binding = self._open.get(reply.row)
        if not binding or binding.drafter is not drafter:
            if binding or not 0 < reply.row <= self._last_id:  # otherwise it crossed with our closing the row
                drafter.on_protocol_error("unknown_row")
            return
        match reply:
            case Ready():
                binding.ready = True
            case Failure():
                log.debug("%s refused a row with %s", drafter.session.name, reply.error.code.name)
                self._forget(binding)
                if reply.error.code is Code.DATA_LOSS:
                    binding.drafters_lacking_states.append(drafter)
                else:
                    binding.reopen_length = binding.num_sent_tokens + _RETRY_TOKENS
            case Path():
                self._receive_path(drafter, binding, reply, arrived, passes)

    def _receive_path(self, drafter: D, binding: Binding[D], path: Path, arrived: float, passes: int) -> None:
        request, transit = None if path.ahead else binding.request, None
        round_trip = max(0.0, arrived - request.sent) if request else 0.0
        fault, path = _sanitize(path, binding, self._vocab_size, round_trip)
        if request:
            binding.request, binding.ready, binding.last_reply_invalid = None, True, bool(fault)
            transit = max(0.0, round_trip - path.queue_seconds - path.compute_seconds)
            drafter.on_answer(request, path, round_trip, passes)
        if fault:
            drafter.on_protocol_error(fault)
        if path.token_ids:
            binding.arrivals = [*binding.arrivals[-_MAX_PATHS:], Arrival(path, arrived, transit)]


def _sanitize(path: Path, binding: Binding[D], vocab_size: int, round_trip: float) -> tuple[str | None, Path]:
    """Return how a path breaks the protocol, if it does, and the part of it that is valid."""
    request, tokens = binding.request, path.token_ids
    if path.ahead:
        stale, longest = path.position > binding.num_sent_tokens, 2 * MAX_DRAFT_TOKENS + 1
    else:
        stale, longest = not request or path.position != request.position, request.depth if request else 0
    fault = "stale" if stale else "too_long" if len(tokens) > longest else None
    usable = () if fault else tuple(itertools.takewhile(lambda token: 0 <= token < vocab_size, tokens))
    valid_confidences = len(path.confidences) == len(usable) and all(0 <= value <= 1 for value in path.confidences)
    compute = min(path.compute_seconds, round_trip) if path.compute_seconds > 0 else 0.0
    queue = min(path.queue_seconds, round_trip - compute) if path.queue_seconds > 0 else 0.0
    confidences = path.confidences if valid_confidences else ()
    sanitized = replace(path, token_ids=usable, confidences=confidences, compute_seconds=compute, queue_seconds=queue)
    return fault or ("out_of_range" if len(usable) < len(tokens) else None), sanitized

"""Drafting for an engine that shows only token sequences: no request ids, no settings, no word when one ends."""

import itertools
import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire.draft import Advance, Close, Command, Failure, Open, Path, Ready
from draftwire.link import Connected, Disconnected, Event, Link, Replied, Session
from draftwire.provider import TargetView

log = logging.getLogger(__name__)

Tokens = NDArray[np.integer[Any]]

IDLE_SECONDS = 5.0
_IDLE_CALLS = 16
_RETRY_TOKENS = 32  # a row that a drafter refused goes without for this long
_MISSES_ALLOWED = 2
_PROBE_SPACING = 50  # a drafter that keeps missing is waited for during at most 1/50 of the time


@dataclass(eq=False)
class _Row:
    id: int
    tokens: Tokens  # as last seen
    session: Session | None = None
    told: int = 0
    ready: bool = False
    asked: bool = False  # at most one request is outstanding
    path: Path | None = None
    reopen_at: int = 0
    seen_at: float = 0.0
    seen_in: int = 0

    def leads_to(self, tokens: Tokens) -> bool:
        known = len(self.tokens)
        return known <= len(tokens) and self.tokens[-1] == tokens[known - 1] and (self.tokens == tokens[:known]).all()


class SequenceDrafter:
    """A sequence takes over any row whose tokens it starts with. Drafts are greedy, so any such row will do."""

    def __init__(self, link: Link, target: TargetView) -> None:
        self._link, self._vocab_size = link, target.vocab_size
        self._changed = threading.Condition()
        self._outboxes: dict[Session, list[Command]] = {}
        self._misses: dict[Session, tuple[int, float]] = {}  # in a row, and when it is next waited for
        self._rows: dict[int, _Row] = {}
        self._by_slot: dict[int, _Row] = {}
        self._ids, self._calls = itertools.count(1), 0
        self._closed = threading.Event()
        link.start(target, self._handle)
        threading.Thread(target=self._reap, name="draftwire-rows", daemon=True).start()

    def draft(self, sequences: Mapping[int, Tokens], depth: int, wait: float) -> dict[int, list[int]]:
        """Returns within `wait` seconds, and never waits for a drafter's prefill."""
        with self._changed:
            now = time.monotonic()
            self._calls += 1
            rows = self._by_slot = self._match(sequences)
            awaited = []
            for slot, row in rows.items():
                row.tokens, row.seen_at, row.seen_in = sequences[slot].copy(), now, self._calls
                if self._ask(row, depth) and row.ready and row.session:
                    misses, probe_at = self._misses.get(row.session, (0, 0.0))
                    awaited += [row] if misses < _MISSES_ALLOWED or now >= probe_at else []
            self._expire()
            self._changed.wait_for(lambda: not any(row.asked for row in awaited), now + wait - time.monotonic())
            for session in {row.session for row in awaited if row.session}:
                late = any(row.asked for row in awaited if row.session is session)
                self._misses[session] = (late * (self._misses.get(session, (0,))[0] + 1), now + _PROBE_SPACING * wait)
            return {slot: self._usable(row)[:depth] for slot, row in rows.items()}

    def _match(self, sequences: Mapping[int, Tokens]) -> dict[int, _Row]:
        rows = {
            slot: row
            for slot, row in self._by_slot.items()
            if slot in sequences and row.id in self._rows and row.leads_to(sequences[slot])
        }
        free = set(self._rows.values()) - set(rows.values())
        for slot, tokens in sequences.items():
            if slot not in rows:
                fitting = (row for row in free if row.leads_to(tokens))
                row = max(fitting, key=lambda row: len(row.tokens), default=None) or _Row(next(self._ids), tokens)
                rows[slot] = self._rows[row.id] = row
                free.discard(row)
        return rows

    def _ask(self, row: _Row, depth: int) -> bool:
        if row.asked or len(row.tokens) < row.reopen_at or not self._outboxes:
            return False
        if not row.session:
            loads = [each.session for each in self._rows.values()]
            row.session, row.told, row.ready = min(self._outboxes, key=loads.count), len(row.tokens), False
            self._outboxes[row.session].append(Open(row.id, row.tokens.tolist()))
        depth = min(depth, row.session.info.max_depth or depth)
        self._outboxes[row.session].append(Advance(row.id, row.told, row.tokens[row.told :].tolist(), depth))
        row.told, row.asked = len(row.tokens), True
        return True

    def _usable(self, row: _Row) -> list[int]:
        rest = row.path.remainder(row.tokens) if row.path else ()
        return list(itertools.takewhile(lambda token: token < self._vocab_size, rest))

    def _expire(self) -> None:
        """Closes the rows that no sequence has led to for a while, and sends what is due."""
        for row in list(self._rows.values()):
            if self._calls - row.seen_in > _IDLE_CALLS or time.monotonic() - row.seen_at > IDLE_SECONDS:
                if row.session:
                    self._outboxes[row.session].append(Close(row.id))
                del self._rows[row.id]
                row.session, row.asked = None, False
        for session, commands in self._outboxes.items():
            if commands:
                self._outboxes[session] = []
                session.send(commands)

    def _reap(self) -> None:
        while not self._closed.wait(IDLE_SECONDS / 5):
            with self._changed:
                self._expire()

    def _handle(self, event: Event) -> None:
        with self._changed:
            match event:
                case Connected(session) if session.info.target_tap_layers:
                    log.warning("%s needs hidden states, which this engine does not give", session.name)
                case Connected(session):
                    self._outboxes[session] = []
                case Disconnected(session):
                    self._outboxes.pop(session, None)
                    self._misses.pop(session, None)
                    for each in self._rows.values():
                        if each.session is session:
                            each.session, each.asked = None, False
                case Replied(session, replies):
                    for reply in replies:
                        if (row := self._rows.get(reply.row)) and row.session is session:
                            _receive(row, reply)
            self._changed.notify_all()

    def close(self) -> None:
        self._closed.set()
        self._link.close()


def _receive(row: _Row, reply: Ready | Path | Failure) -> None:
    match reply:
        case Ready():
            row.ready = True
        case Path(ahead=False):
            row.path, row.asked = reply, False
        case Failure():
            row.session, row.asked, row.reopen_at = None, False, len(row.tokens) + _RETRY_TOKENS

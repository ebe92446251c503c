"""Drafts for an engine that shows only token sequences, with no request ids, settings or notice when one ends."""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire.link import Event, Link, Session
from draftwire.link.pool import Binding, DrafterPool, PoolDrafter
from draftwire.provider import TargetView

log = logging.getLogger(__name__)

Tokens = NDArray[np.integer[Any]]

IDLE_SECONDS = 5.0
_IDLE_CALLS = 16


@dataclass(eq=False)
class _TrackedSequence:
    tokens: Tokens  # as last seen
    binding: Binding[PoolDrafter] = field(default_factory=Binding)
    seen_at: float = 0.0
    seen_in_call: int = 0

    def is_prefix_of(self, tokens: Tokens) -> bool:
        known = len(self.tokens)
        return known <= len(tokens) and self.tokens[-1] == tokens[known - 1] and (self.tokens == tokens[:known]).all()


def _admit(session: Session) -> PoolDrafter | None:
    if session.info.target_tap_layers:
        log.warning("%s needs hidden states, which this engine does not give", session.name)
        return None
    return PoolDrafter(session)


class SequenceDrafter:
    """Matches each batch slot to a drafter row whose tokens it starts with. Drafts are greedy, so any will do."""

    def __init__(self, link: Link, target: TargetView) -> None:
        self._link, self._pool = link, DrafterPool(target.vocab_size, _admit)
        self._changed = threading.Condition()
        self._known: set[_TrackedSequence] = set()
        self._by_slot: dict[int, _TrackedSequence] = {}
        self._calls = 0
        self._closed = threading.Event()
        link.start(target, self._handle)
        threading.Thread(target=self._expire_periodically, name="draftwire-rows", daemon=True).start()

    def draft(self, slots: Mapping[int, Tokens], depth: int, wait: float) -> dict[int, list[int]]:
        """Return a draft for each slot within `wait` seconds. It never waits for a drafter's prefill."""
        with self._changed:
            now = time.perf_counter()
            self._calls += 1
            self._by_slot, awaited = self._match(slots), []
            for slot, sequence in self._by_slot.items():
                sequence.tokens, sequence.seen_at, sequence.seen_in_call = slots[slot].copy(), now, self._calls
                drafter = self._request(sequence, depth, now, wait)
                if drafter and sequence.binding.ready and drafter.worth_waiting_for(now):
                    awaited.append(sequence.binding)
            self._expire()
            self._changed.wait_for(lambda: not any(each.request for each in awaited), now + wait - time.perf_counter())
            for drafter in {each.drafter for each in awaited if each.request and each.drafter}:
                drafter.on_missed_deadline(now, wait)
            return {
                slot: list(each.binding.longest_match(each.tokens)[0][:depth]) for slot, each in self._by_slot.items()
            }

    def _match(self, slots: Mapping[int, Tokens]) -> dict[int, _TrackedSequence]:
        found = {
            slot: each
            for slot, each in self._by_slot.items()
            if slot in slots and each in self._known and each.is_prefix_of(slots[slot])
        }
        free = self._known - set(found.values())
        for slot, tokens in slots.items():
            if slot not in found:
                fitting = (each for each in free if each.is_prefix_of(tokens))
                found[slot] = max(fitting, key=lambda each: len(each.tokens), default=None) or _TrackedSequence(tokens)
                free.discard(found[slot])
        self._known.update(found.values())
        return found

    def _request(self, sequence: _TrackedSequence, depth: int, now: float, wait: float) -> PoolDrafter | None:
        """Ask for a draft, and return the drafter that was asked, if any."""
        binding, tokens, pool = sequence.binding, sequence.tokens, self._pool
        if binding.request or len(tokens) < binding.reopen_length or not pool.connected:
            return None
        if not binding.drafter:
            pool.open(binding, min(pool.connected.values(), key=lambda each: each.num_rows), tokens.tolist())
        pool.advance(binding, tokens[binding.num_sent_tokens :].tolist(), depth, now, wait)
        return binding.drafter

    def _expire(self) -> None:
        """Close the rows that no slot has matched for a while, and send the pending commands."""
        for sequence in list(self._known):
            if (
                self._calls - sequence.seen_in_call > _IDLE_CALLS
                or time.perf_counter() - sequence.seen_at > IDLE_SECONDS
            ):
                self._pool.close(sequence.binding)
                self._known.remove(sequence)
        self._pool.flush()

    def _expire_periodically(self) -> None:
        while not self._closed.wait(IDLE_SECONDS / 5):
            with self._changed:
                self._expire()

    def _handle(self, event: Event) -> None:
        with self._changed:
            self._pool.handle(event)
            self._changed.notify_all()

    def close(self) -> None:
        self._closed.set()
        self._link.close()

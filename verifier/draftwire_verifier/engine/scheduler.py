"""Decides which rows run, within the KV budget, and how much of each."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from draftwire.runtime.cache.paged import PAGE_TOKENS, pages_for
from draftwire.runtime.cache.prefix_store import CacheCheckpoint, PrefixStore
from draftwire.runtime.cache.state import Footprint
from draftwire_verifier.engine.row import Row
from draftwire_verifier.metrics import VerifierMetrics

_MAX_WANTED = 1024  # positions with logits in one pass, beyond its first row


class Budget(NamedTuple):
    """The KV budget, counted in pages."""

    pages: int
    row_pages: int  # for the state that does not grow

    @classmethod
    def of(cls, nbytes: int, footprint: Footprint) -> "Budget":
        page_bytes = footprint.token_bytes * PAGE_TOKENS
        return cls(nbytes // page_bytes, math.ceil(footprint.row_bytes / page_bytes))

    @property
    def longest_row(self) -> int:
        return (self.pages - self.row_pages) * PAGE_TOKENS

    def cost(self, tokens: int) -> int:
        return tokens and self.row_pages + pages_for(tokens)


class Work(NamedTuple):
    """A row's share of a pass: so many of its tokens, of which the last `logits` are read back."""

    row: Row
    tokens: int
    logits: int


class Scheduler:
    """The oldest rows get memory first. A row that no longer fits gives its cache to the prefix store,
    and later recomputes what has not survived there. The context is capped so that any one row fits,
    so the oldest always finishes, and in turn every other."""

    def __init__(self, budget: Budget, slack: int, max_rows: int, store: PrefixStore, metrics: VerifierMetrics) -> None:
        self._budget, self._slack, self._max_rows = budget, slack, max_rows
        self._store, self._metrics = store, metrics
        self.rows: list[Row] = []  # oldest first
        self.waiting = 0

    def add(self, row: Row) -> None:
        self.rows.append(row)

    def remember(self, row: Row) -> None:
        self._store.put(row.prefix_key, CacheCheckpoint.capture(row.tokens[: row.cache.length], row.cache))

    def _evict(self, row: Row) -> None:
        self.remember(row)
        row.cache.truncate(0)

    def retire(self, release: Callable[[Row], None]) -> None:
        """Removes the rows that are done, each released while it still has its cache."""
        done = [row for row in self.rows if row.done]
        if done:
            self.rows = [row for row in self.rows if row not in done]
        for row in done:
            release(row)
            self._evict(row)

    def running(self) -> list[Row]:
        """The rows that have work and room for it."""
        running: list[Row] = []
        free, waiting = self._budget.pages, 0
        for row in sorted(self.rows, key=lambda row: not row.wanted):  # idle rows are the first to give way
            held = self._budget.cost(row.cache.length)
            need = self._budget.cost(len(row.tokens) + self._slack) if row.wanted else held
            # A newcomer does not overtake, and leaves the others a page each to grow into.
            welcome = need <= free if held else not waiting and need + len(running) <= free
            if row.wanted and welcome and len(running) < self._max_rows:
                running.append(row)
                free -= need
                continue
            waiting += bool(row.wanted)
            if held and need > free:
                self._evict(row)
                self._metrics.preemptions.inc()
            else:
                free -= held
        self.waiting = waiting
        return running

    def divide(self, rows: Sequence[Row], prefill: int) -> list[Work]:
        """Every row that is caught up runs. Those that are behind share `prefill` tokens, oldest first."""
        batch: list[Work] = []
        wanted = 0
        for row in rows:
            if row.unread and prefill and not row.cache.length:
                self._restore(row)
            count = min(row.unread, prefill)
            prefill -= count
            logits = row.wanted if count == row.unread and wanted < _MAX_WANTED else 0
            wanted += logits
            if count + logits:
                batch.append(Work(row, count + logits, logits))
        return batch

    def _restore(self, row: Row) -> None:
        found = self._store.get(row.prefix_key, row.tokens[: row.unread])
        if isinstance(found, CacheCheckpoint):
            row.cache = found.restore()
        if row.restored is None:
            row.restored = row.cache.length
            self._metrics.prefix["hit" if found else "miss"].inc()
            self._metrics.prefix_tokens.inc(row.restored)

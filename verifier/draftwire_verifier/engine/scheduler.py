"""Decides which rows run within the KV budget, and how many tokens of each."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from draftwire.fairness import round_robin
from draftwire.runtime.cache.state import CacheFootprint
from draftwire_verifier.engine.prefixes import PrefixCache
from draftwire_verifier.engine.row import Row
from draftwire_verifier.metrics import VerifierMetrics

CHUNK_TOKENS = (8, 512)  # the range of a prefill chunk: fewer would all but stop a prompt, and more gain nothing


class ScheduledRow(NamedTuple):
    """A row's tokens in a pass. The last `logits` are sampled from, and the `scored` before them give logprobs."""

    row: Row
    tokens: int
    logits: int
    scored: int


class Scheduler:
    """Gives batch slots and memory to the callers in turn, and a caller's to its clients in turn, oldest first.

    A client that was served goes to the back. A row that no longer fits is preempted: its cache goes to the prefix
    store, and it later recomputes what has not survived there. The context is capped so that any one row fits, so the
    first in line always finishes.
    """

    def __init__(
        self,
        footprint: CacheFootprint,
        budget: int,
        num_lookahead_slots: int,
        max_rows: int,
        prefixes: PrefixCache,
        metrics: VerifierMetrics,
    ) -> None:
        """Create a scheduler. A running row needs room for `num_lookahead_slots` draft tokens."""
        self._footprint, self._budget = footprint, budget
        self._num_lookahead_slots, self._max_rows = num_lookahead_slots, max_rows
        self._max_length = footprint.longest(budget)
        self.prefixes, self._metrics = prefixes, metrics
        self._active: dict[Row, None] = {}  # in line
        self._idle: dict[Row, int] = {}  # the bytes of each, longest idle first; no step visits them
        self._idle_bytes = 0
        self._row_limit, self._max_chunk_tokens = max_rows, CHUNK_TOKENS[1]  # lower for a while after memory ran out
        self.waiting = 0

    @property
    def rows(self) -> list[Row]:
        """The rows that have work or a cache. Any thread may read this."""
        return [*self._active, *self._idle]

    def add(self, row: Row) -> None:
        """Queue a new row, or an idle one that has work again or is done."""
        self._idle_bytes -= self._idle.pop(row, 0)
        if row not in self._active:
            self.prefixes.link_choices(row, next(reversed(self._active), None))
            self._active[row] = None

    def retire(self, release: Callable[[Row], None]) -> None:
        """Set idle rows aside, and remove those that are done. `release` gets each while it still has its cache."""
        finished = [row for row in self._active if row.done or not row.num_logits]
        if clients := {row.client for row in finished}:
            callers = {row.caller for row in finished}
            in_line = sorted(self._active, key=lambda row: (row.caller in callers, row.client in clients))
            self._active = dict.fromkeys(in_line)
        for row in finished:
            del self._active[row]
            if row.done:
                release(row)
                self.prefixes.evict(row)
                self._row_limit = min(self._row_limit + 1, self._max_rows)
            elif row.cache.length:
                self._idle[row] = self._footprint.nbytes(row.cache.length)
                self._idle_bytes += self._idle[row]

    def running(self) -> list[Row]:
        """Return the rows that have work and the memory for it, and preempt those that no longer fit."""
        running: list[Row] = []
        free, waiting = self._budget, 0
        by_client = round_robin(self._active, lambda row: row.client)
        for row in round_robin(by_client, lambda row: row.caller):
            held = self._footprint.nbytes(row.cache.length)
            if len(running) < self._row_limit and (held or not waiting):  # a newcomer does not overtake
                needed = self._footprint.nbytes(min(len(row.tokens) + self._num_lookahead_slots, self._max_length))
                growth = 0 if held else len(running) * self._footprint.page_bytes  # and leaves the others a page each
                if needed + growth <= free:
                    running.append(row)
                    free -= needed
                    continue
            waiting += 1
            if held > free:
                self._preempt(row)
            else:
                free -= held
        while self._idle_bytes > free:
            self._preempt(next(iter(self._idle)))
        self.waiting = waiting
        return running

    def _preempt(self, row: Row) -> None:
        self._idle_bytes -= self._idle.pop(row, 0)
        self.prefixes.evict(row)
        self._metrics.preemptions.inc()

    def schedule(self, rows: Sequence[Row], tokens: int, logits: int) -> list[ScheduledRow]:
        """Build a batch. Decoding rows all run, and the callers share `tokens` of prefill, and `logits`, equally."""
        tokens = min(tokens, self._max_chunk_tokens)
        self._max_chunk_tokens = min(self._max_chunk_tokens + 1, CHUNK_TOKENS[1])
        by_caller: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if row.num_uncomputed_tokens and not self.prefixes.is_waiting(row, rows):
                by_caller[row.caller].append(row)
        shares = dict.fromkeys(rows, 0)
        # Those who need least go first, so that the others get what they leave.
        groups = sorted(by_caller.values(), key=lambda group: sum(row.num_uncomputed_tokens for row in group))
        for index, group in enumerate(groups):
            num_left = len(groups) - index
            logits -= self._share_prefill(group, math.ceil(tokens / num_left), math.ceil(logits / num_left), shares)
            tokens -= sum(shares[row] for row in group)
        batch = []
        for row, share in shares.items():
            count = share + (share >= row.num_prefill_tokens_left and not row.pauses_for_followers)
            wanted = max(0, count - row.num_prefill_tokens_left)
            read = min(count, max(0, row.cache.length + count - row.first_logit_position))
            if count:
                batch.append(ScheduledRow(row, count, wanted, read - wanted))
        self._make_room(batch)
        return batch

    def _share_prefill(self, rows: Sequence[Row], tokens: int, max_logits: int, shares: dict[Row, int]) -> int:
        """Add one caller's prefill tokens to `shares`, and return how many of them have their logits read back.

        Half goes to the shortest, so that none waits for a long one, and the rest to the oldest, so that none starves.
        """
        logits = 0
        for order, reserved in ((sorted(rows, key=self.prefixes.num_uncomputed_tokens), tokens // 2), (rows, 0)):
            for row in order:
                if tokens <= reserved:
                    break
                if not (shares[row] or row.cache.length or row.disk_read):
                    self.prefixes.restore(row)
                if row.disk_read:
                    continue
                before_logits = max(0, row.first_logit_position - row.cache.length - shares[row])
                share = min(row.max_chunk_tokens - shares[row], tokens - reserved, before_logits + max_logits - logits)
                shares[row] += share
                tokens -= share
                logits += max(0, share - before_logits)
        return logits

    def _make_room(self, batch: Sequence[ScheduledRow]) -> None:
        """Evict cached prefixes, so that they fit beside the rows as those will be after this pass."""
        lengths = {row: len(row.tokens) if row.disk_read else row.cache.length for row in self._active}
        lengths |= {row: row.cache.length + count + self._num_lookahead_slots for row, count, _, _ in batch}
        row_bytes = self._idle_bytes + sum(map(self._footprint.nbytes, lengths.values()))
        self.prefixes.store.make_room(row_bytes, self._buffers)

    def _buffers(self) -> dict[int, int]:
        return {buffer: size for row in self.rows for buffer, size in row.cache.buffers().items()}

    def handle_out_of_memory(self, batch: Sequence[ScheduledRow]) -> bool:
        """Free memory or shrink the next batch. Return False if nothing is left to try for this one row."""
        held = {row for row in self.rows if row.cache.length} - {work.row for work in batch}
        if (memory := self.prefixes.store.memory).nbytes or held:
            for row in held:
                self._preempt(row)
            memory.shrink(0)
        elif (tokens := sum(work.tokens - 1 for work in batch)) > 2 * CHUNK_TOKENS[0]:
            self._max_chunk_tokens = tokens // 2
        elif len(batch) > 1:
            self._row_limit = len(batch) // 2
        else:
            return False
        return True

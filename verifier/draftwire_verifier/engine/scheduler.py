"""Decides which rows run, within the KV budget, and how much of each."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from draftwire.runtime.cache.state import Footprint
from draftwire_verifier.engine.prefixes import Prefixes
from draftwire_verifier.engine.row import Row
from draftwire_verifier.metrics import VerifierMetrics

SLICE_TOKENS = (8, 512)  # fewer would all but stop a prompt, and more make a pass no more efficient


class Work(NamedTuple):
    """A row's share of a pass: so many of its tokens. The last `logits` are wanted ones, and the `scored` before
    those are positions of a prompt whose logprobs are asked for."""

    row: Row
    tokens: int
    logits: int
    scored: int


class Scheduler:
    """Places and memory go to every client's first row, then to every client's second, and so on, oldest first.
    A client that has had a row served goes to the back with the rest, or its backlog would stand before any newcomer.

    A row that no longer fits gives its cache to the prefix store, and later recomputes what has not survived there.
    The context is capped so that any one row fits, so the first in line always finishes, and in turn every other.
    """

    def __init__(
        self, footprint: Footprint, budget: int, slack: int, max_rows: int, prefixes: Prefixes, metrics: VerifierMetrics
    ) -> None:
        """`slack` is the tokens of a draft, which a running row must have room for."""
        self._footprint, self._budget, self._slack, self._max_rows = footprint, budget, slack, max_rows
        self._longest = footprint.longest(budget)
        self.prefixes, self._metrics = prefixes, metrics
        self._active: dict[Row, None] = {}  # in line
        self._idle: dict[Row, int] = {}  # what each holds, longest idle first. No step looks at them.
        self._idle_bytes = 0
        self._row_cap, self._slice_cap = max_rows, SLICE_TOKENS[1]  # lower for a while after memory ran out
        self.waiting = 0

    @property
    def rows(self) -> list[Row]:
        """Those that have work or a cache. Any thread may ask."""
        return [*self._active, *self._idle]

    def add(self, row: Row) -> None:
        """For a new row, and for an idle one that has work again or is done."""
        self._idle_bytes -= self._idle.pop(row, 0)
        if row not in self._active:
            self.prefixes.pair(row, next(reversed(self._active), None))
            self._active[row] = None

    def retire(self, release: Callable[[Row], None]) -> None:
        """Sets idle rows aside, and removes those that are done, each released while it still has its cache."""
        self.prefixes.allowance = self._max_rows
        served = [row for row in self._active if row.done or not row.wanted]
        if clients := {row.group for row in served}:
            self._active = dict.fromkeys(sorted(self._active, key=lambda row: row.group in clients))
        for row in served:
            del self._active[row]
            if row.done:
                release(row)
                self.prefixes.release(row)
                self._row_cap = min(self._row_cap + 1, self._max_rows)
            elif row.cache.length:
                self._idle[row] = self._footprint.nbytes(row.cache.length)
                self._idle_bytes += self._idle[row]

    def running(self) -> list[Row]:
        """The rows that have work and room for it."""
        running: list[Row] = []
        free, waiting = self._budget, 0
        for row in _in_turn(self._active):
            held = self._footprint.nbytes(row.cache.length)
            if len(running) < self._row_cap and (held or not waiting):  # a newcomer does not overtake
                need = self._footprint.nbytes(min(len(row.tokens) + self._slack, self._longest))
                growth = 0 if held else len(running) * self._footprint.page_bytes  # and leaves the others a page each
                if need + growth <= free:
                    running.append(row)
                    free -= need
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

    def divide(self, rows: Sequence[Row], tokens: int, logits: int) -> list[Work]:
        """Every row that is caught up runs. The backlogs share `tokens`, of which at most `logits` are read back.

        Half goes to the shortest, so that none waits for a long one, and the rest to the oldest, so that none starves.
        """
        tokens, self._slice_cap = min(tokens, self._slice_cap), min(self._slice_cap + 1, SLICE_TOKENS[1])
        behind = [row for row in rows if row.backlog and not self.prefixes.waits(row, rows)]
        shares = dict.fromkeys(rows, 0)
        for order, kept in ((sorted(behind, key=self.prefixes.backlog), tokens // 2), (behind, 0)):
            for row in order:
                if tokens <= kept:
                    break
                if not (shares[row] or row.cache.length):
                    self.prefixes.restore(row)
                unseen = max(0, row.first_logits - row.cache.length - shares[row])
                share = min(self.prefixes.readable(row) - shares[row], tokens - kept, unseen + logits)
                shares[row], tokens, logits = shares[row] + share, tokens - share, logits - max(0, share - unseen)
        batch = []
        for row, share in shares.items():
            count = share + (share >= row.unread and not self.prefixes.leads(row))
            wanted = max(0, count - row.unread)
            read = min(count, max(0, row.cache.length + count - row.first_logits))
            if count:
                batch.append(Work(row, count, wanted, read - wanted))
        return batch

    def relieve(self, batch: Sequence[Work]) -> bool:
        """After a pass for which memory ran out. False if there is nothing left to try for its one row."""
        held = {row for row in self.rows if row.cache.length} - {work.row for work in batch}
        if self.prefixes.clear() or held:
            self.prefixes.allowance = 0
            for row in held:
                self._preempt(row)
        elif (tokens := sum(work.tokens - 1 for work in batch)) > 2 * SLICE_TOKENS[0]:
            self._slice_cap = tokens // 2
        elif len(batch) > 1:
            self._row_cap = len(batch) // 2
        else:
            return False
        return True


def _in_turn(rows: dict[Row, None]) -> list[Row]:
    taken: Counter[Hashable] = Counter()

    def turn(row: Row) -> int:
        taken[row.group] += 1
        return taken[row.group]

    return sorted(rows, key=turn)

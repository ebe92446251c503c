"""Where a row gets state that it need not compute: the prefix store, or another choice of the same request."""

from collections.abc import Container

from draftwire.runtime.cache.prefix_store import CacheCheckpoint, PrefixStore
from draftwire_verifier.engine.row import Row
from draftwire_verifier.metrics import VerifierMetrics

_WORTH_KEEPING = 64  # tokens that a checkpoint in the middle of a prompt must save


class Prefixes:
    def __init__(self, max_bytes: int, metrics: VerifierMetrics) -> None:
        self._max_bytes, self._metrics = max_bytes, metrics
        self.store = PrefixStore(max_bytes)
        self.allowance = 0
        """Checkpoints that this step may still store. Each costs a search, and thousands of rows can end at once."""
        self._leaders: dict[Row, Row] = {}  # of rows that have not run yet: who reads their prompt for them
        self._leading: set[Row] = set()
        self._stored: dict[Row, int] = {}  # how many tokens the store had for a row that waits to be read
        self._partings: dict[Row, int] = {}  # where a row leaves a stored one that could not go back so far

    def pair(self, row: Row, previous: Row | None) -> None:
        """The choices of a request come one after the other. The first reads the prompt for all."""
        if not previous or previous.group != row.group or not (_fresh(row) and _fresh(previous)):
            return
        if (previous.prefix_key, previous.tokens) == (row.prefix_key, row.tokens):
            self._leaders[row] = self._leaders.get(previous, previous)
            self._leading.add(self._leaders[row])

    def leads(self, row: Row) -> bool:
        """Such a row stops before the prompt's last token, since recurrent state can be shared only at its end."""
        if row.unread <= 0:
            self._leading.discard(row)
        return row in self._leading

    def waits(self, row: Row, running: Container[Row]) -> bool:
        leader = self._leaders.get(row)
        return leader is not None and leader.cache.length < row.unread and leader in running

    def backlog(self, row: Row) -> int:
        """What is left for it to compute, as far as is known."""
        if row.cache.length:
            return row.backlog
        if row in self._leaders:
            return max(0, row.backlog - self._leaders[row].cache.length)
        if row not in self._stored:
            found = self.store.get(row.prefix_key, row.tokens[: row.first_logits])
            self._stored[row] = len(found.tokens) if found else 0
        return row.backlog - self._stored[row]

    def restore(self, row: Row) -> None:
        """It comes as late as it can, so that a row gains from the prompts that were read while it waited."""
        leader, length = self._leaders.pop(row, None), row.first_logits
        self._stored.pop(row, None)
        if leader and (shared := leader.cache.fork(length)).length == length:
            row.cache, row.restored = shared, leader.restored
            return
        if isinstance(found := self.store.get(row.prefix_key, row.tokens[:length]), CacheCheckpoint):
            row.cache = found.restore()
        if row.cache.length + _WORTH_KEEPING <= (seen := self.store.seen(row.prefix_key, row.tokens[:length])) < length:
            self._partings[row] = seen
        if row.restored is None:
            row.restored = row.cache.length
            self._metrics.prefix["hit" if found else "miss"].inc()
            self._metrics.prefix_tokens.inc(row.restored)

    def readable(self, row: Row) -> int:
        """Its backlog, or the part up to a parting. There it leaves a checkpoint, as other prompts will share it."""
        if (left := self._partings.get(row, 0) - row.cache.length) > 0:
            return left
        if self._partings.pop(row, None) == row.cache.length:
            self.remember(row)
        return row.backlog

    def remember(self, row: Row) -> None:
        if row.cache.length and self.allowance > 0:
            self.allowance -= 1
            self.store.put(row.prefix_key, CacheCheckpoint.capture(row.tokens[: row.cache.length], row.cache))

    def evict(self, row: Row) -> None:
        self.remember(row)
        row.cache.truncate(0)

    def release(self, row: Row) -> None:
        self.evict(row)
        self._leaders.pop(row, None)
        self._stored.pop(row, None)
        self._partings.pop(row, None)
        self._leading.discard(row)

    def clear(self) -> bool:
        """Empties the store. False if it was empty."""
        held, self.store = self.store.nbytes, PrefixStore(self._max_bytes)
        return held > 0


def _fresh(row: Row) -> bool:
    return row.restored is None and row.wanted == 1 and row.unscored is None and row.unread > 0

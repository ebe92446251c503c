"""The verifier's prefix cache: a row's state comes from the prefix store, or from another choice of its request."""

from collections.abc import Container

from draftwire.runtime.cache.prefix_store import CacheCheckpoint, PrefixStore
from draftwire_verifier.engine.row import Row
from draftwire_verifier.metrics import VerifierMetrics

_MIN_SNAPSHOT_TOKENS = 64  # that a snapshot in the middle of a prompt must save


class PrefixCache:
    def __init__(self, max_bytes: int, metrics: VerifierMetrics) -> None:
        self._max_bytes, self._metrics = max_bytes, metrics
        self.store = PrefixStore(max_bytes)
        self.puts_left = 0
        """Checkpoints that this step may still store. Each costs a search, and thousands of rows can end at once."""
        self._leaders: dict[Row, Row] = {}  # the row that prefills the prompt for each choice that has not run
        self._leading: set[Row] = set()
        self._cached_lengths: dict[Row, int] = {}  # how many tokens the store had for each waiting row
        self._snapshot_positions: dict[
            Row, int
        ] = {}  # where a row parts from a stored one that cannot roll back so far

    def link_choices(self, row: Row, previous: Row | None) -> None:
        """Make a row follow the previous one if they are choices of one request, so that only the first prefills."""
        if not previous or previous.client != row.client or not (_is_new(row) and _is_new(previous)):
            return
        if (previous.prefix_key, previous.tokens) == (row.prefix_key, row.tokens):
            self._leaders[row] = self._leaders.get(previous, previous)
            self._leading.add(self._leaders[row])

    def is_leader(self, row: Row) -> bool:
        """Whether this row prefills for the request's other choices. It pauses before the last token, to be forked."""
        if row.num_prefill_tokens_left <= 0:
            self._leading.discard(row)
        return row in self._leading

    def waits_for_leader(self, row: Row, running: Container[Row]) -> bool:
        leader = self._leaders.get(row)
        return leader is not None and leader.cache.length < row.num_prefill_tokens_left and leader in running

    def num_uncomputed_tokens(self, row: Row) -> int:
        """Return the tokens that a row has left to compute, after what the cache is known to have."""
        if row.cache.length:
            return row.num_uncomputed_tokens
        if row in self._leaders:
            return max(0, row.num_uncomputed_tokens - self._leaders[row].cache.length)
        if row not in self._cached_lengths:
            found = self.store.get(row.prefix_key, row.tokens[: row.first_logit_position])
            self._cached_lengths[row] = len(found.tokens) if found else 0
        return row.num_uncomputed_tokens - self._cached_lengths[row]

    def restore(self, row: Row) -> None:
        """Restore the row's longest cached prefix. Call this just before its first pass, to reuse recent prompts."""
        leader, length = self._leaders.pop(row, None), row.first_logit_position
        self._cached_lengths.pop(row, None)
        if leader and (shared := leader.cache.fork(length)).length == length:
            row.cache, row.num_cached_tokens = shared, leader.num_cached_tokens
            return
        if isinstance(found := self.store.get(row.prefix_key, row.tokens[:length]), CacheCheckpoint):
            row.cache = found.restore()
        if (
            row.cache.length + _MIN_SNAPSHOT_TOKENS
            <= (seen := self.store.longest_shared(row.prefix_key, row.tokens[:length]))
            < length
        ):
            self._snapshot_positions[row] = seen
        if row.num_cached_tokens is None:
            row.num_cached_tokens = row.cache.length
            self._metrics.prefix["hit" if found else "miss"].inc()
            self._metrics.prefix_tokens.inc(row.num_cached_tokens)

    def max_chunk(self, row: Row) -> int:
        """Return the most tokens that a row may run now. At a snapshot position it stops, and its state is saved."""
        if (left := self._snapshot_positions.get(row, 0) - row.cache.length) > 0:
            return left
        if self._snapshot_positions.pop(row, None) == row.cache.length:
            self.save(row)
        return row.num_uncomputed_tokens

    def save(self, row: Row) -> None:
        if row.cache.length and self.puts_left > 0:
            self.puts_left -= 1
            self.store.put(row.prefix_key, CacheCheckpoint.capture(row.tokens[: row.cache.length], row.cache))

    def evict(self, row: Row) -> None:
        self.save(row)
        row.cache.truncate(0)

    def release(self, row: Row) -> None:
        self.evict(row)
        self._leaders.pop(row, None)
        self._cached_lengths.pop(row, None)
        self._snapshot_positions.pop(row, None)
        self._leading.discard(row)

    def clear(self) -> bool:
        """Empty the store, and return whether it held anything."""
        held, self.store = self.store.nbytes, PrefixStore(self._max_bytes)
        return held > 0


def _is_new(row: Row) -> bool:
    return (
        row.num_cached_tokens is None
        and row.num_logits == 1
        and row.next_scored_position is None
        and row.num_prefill_tokens_left > 0
    )

"""Gives rows the state of their prompts: from the prefix store, or from another choice of the same request."""

from collections.abc import Container

from draftwire.provider import Checkpoint
from draftwire.runtime.cache.state import CacheFootprint
from draftwire.runtime.prefix.checkpoint import CacheCheckpoint
from draftwire.runtime.prefix.disk_read import Post
from draftwire.runtime.prefix.store import PrefixStore
from draftwire_verifier.engine.row import Row
from draftwire_verifier.metrics import VerifierMetrics

_MIN_SNAPSHOT_TOKENS = 64  # that a snapshot in the middle of a prompt must save
_DISK_INTERVAL_TOKENS = 1024  # a long prompt is written while it is prefilled, and not while its answer is decoded


class PrefixCache:
    post: Post
    """The engine sets this."""

    def __init__(self, store: PrefixStore, footprint: CacheFootprint, metrics: VerifierMetrics) -> None:
        self.store, self._footprint, self._metrics = store, footprint, metrics
        self._max_whole_length = footprint.longest(store.memory.max_bytes)
        self._max_start_length = footprint.longest(store.memory.max_bytes // 2)

    def link_choices(self, row: Row, previous: Row | None) -> None:
        """Make a row follow the previous one if they are choices of one request, so that only the first prefills."""
        if not previous or previous.client != row.client or not (_is_new(row) and _is_new(previous)):
            return
        if (previous.prefix_key, previous.tokens) == (row.prefix_key, row.tokens):
            row.leader = previous.leader or previous
            row.leader.has_followers = True

    def is_waiting(self, row: Row, running: Container[Row]) -> bool:
        """Whether a row's state is still being read from disk, or prefilled by its leader."""
        if row.leader and row.leader in running:
            return row.leader.cache.length < row.num_prefill_tokens_left
        return row.disk_read is not None

    def num_uncomputed_tokens(self, row: Row) -> int:
        """Return the tokens that a row has left to compute, after what it can restore."""
        if row.cache.length or not row.num_uncomputed_tokens:
            return row.num_uncomputed_tokens
        if row.leader:
            return max(0, row.num_uncomputed_tokens - row.leader.cache.length)
        return row.num_uncomputed_tokens - self.store.longest(row.prefix_key, row.reusable_tokens)

    def restore(self, row: Row) -> None:
        """Restore the row's longest cached prefix. Call this just before its first pass, to reuse recent prompts."""
        leader, row.leader = row.leader, None
        if leader and (shared := leader.cache.fork(row.first_logit_position)).length == row.first_logit_position:
            row.cache, row.num_cached_tokens = shared, leader.num_cached_tokens
            return
        # The disk has no hidden states, and a drafter that resumes at the same token needs the last of them.
        found, row.disk_read = self.store.find(row.prefix_key, row.reusable_tokens, bool(row.cache.states.layers))
        if row.disk_read:
            row.disk_read.start(self.post, lambda stored: self._adopt(row, found, stored))
        else:
            self._adopt(row, found, None)

    def _adopt(self, row: Row, found: Checkpoint | None, stored: Checkpoint | None) -> None:
        """Give a row the checkpoint that was `stored` on disk, or else the one that was `found` in memory."""
        row.disk_read = None
        if isinstance(stored, CacheCheckpoint):
            states, row.cache = row.cache.states, stored.restore()
            states.start = states.end = row.cache.length
            row.cache.states = states
        elif isinstance(found, CacheCheckpoint):
            row.cache = found.restore()
        row.snapshot_positions = [] if self._footprint.croppable else self._snapshot_positions(row)
        if row.num_cached_tokens is None:
            row.num_cached_tokens = row.cache.length
            self._metrics.prefix["hit" if row.cache.length else "miss"].inc()
            self._metrics.prefix_tokens.inc(row.num_cached_tokens)
            self.store.count_reuse(len(found.tokens) if found else 0, row.cache.length)

    def _snapshot_positions(self, row: Row) -> list[int]:
        """Return where later prompts are likely to part from this one, for state that cannot roll back."""
        positions = {*row.turn_ends, self.store.memory.longest_shared(row.prefix_key, row.reusable_tokens)}
        if len(row.tokens) > self._max_whole_length:
            positions = {min(position, self._max_start_length) for position in (*positions, len(row.tokens))}
        first = row.cache.length + _MIN_SNAPSHOT_TOKENS
        return sorted(position for position in positions if first <= position < row.first_logit_position)

    def after_pass(self, row: Row, count: int, ended_prefill: bool) -> None:
        """Save what others can reuse of a row that has just run `count` tokens."""
        length = row.cache.length
        at_snapshot = length in row.snapshot_positions[:1]
        if at_snapshot:
            del row.snapshot_positions[0]
        if at_snapshot or ended_prefill:
            self.save(row)
        elif self.store.disk and self._footprint.croppable and length % _DISK_INTERVAL_TOKENS < min(count, length):
            self.store.disk.put(row.prefix_key, _capture(row))

    def save(self, row: Row) -> None:
        if row.cache.length:
            self.store.put(row.prefix_key, _capture(row))

    def evict(self, row: Row) -> None:
        """Move a row's state to the store."""
        if row.disk_read:
            row.disk_read.is_cancelled, row.disk_read = True, None
        self.save(row)
        row.cache.truncate(0)


def _capture(row: Row) -> CacheCheckpoint:
    return CacheCheckpoint.capture(row.tokens[: row.cache.length], row.cache)


def _is_new(row: Row) -> bool:
    return (
        row.num_cached_tokens is None
        and row.num_logits == 1
        and row.next_scored_position is None
        and row.num_prefill_tokens_left > 0
    )

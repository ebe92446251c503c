"""Moves rows through a provider's two groups: prefill in slices, then drafting."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from draftwire.draft import Advance, Reply, Taps
from draftwire.inputs.tokens import common_prefix
from draftwire.provider import (
    Checkpoint,
    Constraints,
    Draft,
    DraftGroup,
    DraftLimit,
    PrefillGroup,
    Provider,
    Sampling,
    TargetView,
)
from draftwire_drafter.providers.rows import Rows

if TYPE_CHECKING:
    from torch import Tensor

_SLICE_SECONDS = 0.04  # the longest that a prompt should hold up other rows' drafts
_SLICE_TOKENS = (16, 2048)
_MAX_CATCH_UP = 64  # a row that is further behind goes through prefill again


@dataclass(eq=False)
class Peer:
    """One verifier's stream."""

    target: TargetView
    deliver: Callable[[Sequence[Reply]], None]
    taps: int = 0  # layers
    rows: "dict[int, DrafterRow]" = field(default_factory=dict)
    outbox: list[Reply] = field(default_factory=list)
    submitted: int = 0  # messages
    applied: int = 0
    deferred: int = 0  # states that wait for a checkpoint to be read


@dataclass(eq=False)
class DrafterRow:
    peer: Peer
    id: int
    tokens: list[int]  # committed
    sampling: Sampling
    key: str  # of its checkpoints
    constraints: Constraints = field(default_factory=Constraints)
    given: int = 0  # how many of the tokens the provider has
    guessed: Sequence[int] = ()  # the provider's last draft, which follows the given tokens
    cached: int | None = None  # tokens from a checkpoint, until the verifier has been told
    request: Advance | None = None  # for a draft, until it is answered
    requested_at: float = 0.0
    unconfirmed: Sequence[int] = ()  # the part of the last answer that no commit has settled
    observed: int = 0  # positions whose tapped states have come, or are in its checkpoint
    states: "list[Tensor]" = field(default_factory=list)  # those that the provider has yet to get
    deferred: list[Taps] = field(default_factory=list)  # until its checkpoint is read, which may make them needless

    @property
    def readable(self) -> int:
        """How many of the tokens the provider can be given. A tapped one needs the state before each."""
        return min(len(self.tokens), self.observed + 1) if self.peer.taps else len(self.tokens)

    def give(self, group: PrefillGroup | DraftGroup, index: int, most: int) -> list[int]:
        """The next tokens for the provider, once it has observed their states."""
        tokens = self.tokens[self.given : min(self.given + most, self.readable)]
        if self.peer.taps and (count := len(tokens) - (self.given == 0)) > 0:
            from torch import cat  # the service binds its ports before torch loads

            states = cat(self.states) if len(self.states) > 1 else self.states[0]
            group.observe(index, states[:count] if isinstance(group, Rows) else states[:count].cpu().float().clone())
            self.states = [states[count:]] if count < len(states) else []
        self.given += len(tokens)
        return tokens


class Groups:
    """`prefilling` and `drafting` list the rows in the order of the provider's own groups."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._prefill = provider.open_prefill([], [])
        self._drafts = provider.open([], [], [], [])
        self._slice = _SLICE_TOKENS[0]
        self.prefilling: list[DrafterRow] = []
        self.drafting: list[DrafterRow] = []

    def add(self, row: DrafterRow, checkpoint: Checkpoint | None) -> None:
        self._prefill.append(checkpoint, row.peer.target)
        self.prefilling.append(row)
        row.given, row.guessed = len(checkpoint.tokens) if checkpoint else 0, ()
        row.observed = max(row.observed, row.given - 1)

    def reading(self) -> set[Peer]:
        """The verifiers with a prompt that can be read on now."""
        return {row.peer for row in self.prefilling if row.given < row.readable or row.given == len(row.tokens)}

    def remove(self, row: DrafterRow) -> Checkpoint:
        group, rows = (self._drafts, self.drafting) if row in self.drafting else (self._prefill, self.prefilling)
        index = rows.index(row)
        checkpoint = group.capture(index)
        group.drop(index)
        del rows[index]
        return checkpoint

    def commit(self, row: DrafterRow) -> bool:
        """Hands a drafting row's new tokens to the provider, if it can take them."""
        new = row.tokens[row.given : row.readable]
        foreseen = common_prefix(new, row.guessed) + 1 if row.guessed else 0
        if len(new) > max(foreseen, _MAX_CATCH_UP if self._provider.supports_external_tokens else 0):
            return False
        if new:
            index, row.guessed = self.drafting.index(row), ()
            self._drafts.commit(index, row.give(self._drafts, index, len(new)))
        return True

    def prefill(self) -> int:
        """Reads one slice, shared evenly among verifiers and oldest row first within each. Returns its size."""
        peers = self.reading()
        shares = dict.fromkeys(peers, max(1, self._slice // len(peers)))
        chunks = []
        for index, row in enumerate(self.prefilling):
            chunks.append(row.give(self._prefill, index, shares.get(row.peer, 0)))
            shares[row.peer] = shares.get(row.peer, 0) - len(chunks[-1])
        started = time.perf_counter()
        self._prefill.extend(chunks)
        size = sum(map(len, chunks))
        if size >= self._slice // 2:
            fitting = int(size * _SLICE_SECONDS / max(time.perf_counter() - started, 1e-6))
            self._slice = max(_SLICE_TOKENS[0], min(fitting, _SLICE_TOKENS[1]))
        return size

    def promote(self) -> list[tuple[DrafterRow, Checkpoint]]:
        """Moves the rows that have read all their tokens to the drafting group."""
        done = [(row, self.remove(row)) for row in list(self.prefilling) if row.given == len(row.tokens)]
        for row, checkpoint in done:
            self._drafts.append(checkpoint, row.sampling, row.constraints, row.peer.target)
            self.drafting.append(row)
        return done

    def draft(self, limits: dict[DrafterRow, DraftLimit]) -> dict[DrafterRow, Draft]:
        drafts = self._drafts.draft([limits.get(row, DraftLimit(0)) for row in self.drafting])
        results = {}
        for row, draft in zip(self.drafting, drafts, strict=True):
            if row in limits:
                results[row] = _usable(draft, limits[row].depth, row.peer.target.vocab_size)
                row.guessed = results[row].tokens
        return results

    def branch(self, rows: dict[DrafterRow, tuple[Draft, DraftLimit, int]]) -> dict[DrafterRow, list[Draft]]:
        drafts, limits, counts = zip(
            *(rows.get(row, (Draft(), DraftLimit(0), 0)) for row in self.drafting), strict=True
        )
        results = {}
        for row, limit, count, paths in zip(
            self.drafting, limits, counts, self._drafts.branch(drafts, limits, counts), strict=True
        ):
            usable = (_usable(path, 2 * limit.depth + 1, row.peer.target.vocab_size) for path in paths[:count])
            results[row] = [path for path in usable if len(path.tokens) > common_prefix(path.tokens, row.guessed) + 1]
        return results


def _usable(draft: Draft, depth: int, vocab_size: int) -> Draft:
    """The part of a provider's draft that the protocol allows."""
    tokens = [int(token) for token in draft.tokens[:depth]]
    count = next((i for i, token in enumerate(tokens) if not 0 <= token < vocab_size), len(tokens))
    confidences = [min(1.0, max(0.0, float(value))) for value in draft.confidences[:count]]
    return Draft(tokens[:count], confidences if len(confidences) == count else ())

"""Moves rows through a provider's two groups: chunked prefill, then drafting."""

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
    RowGroup,
    TargetView,
)
from draftwire.sampling import Sampling

if TYPE_CHECKING:
    from torch import Tensor

_CHUNK_SECONDS = 0.04  # the longest that a prompt should hold up other rows' drafts
_CHUNK_TOKENS = (16, 2048)
_MAX_CATCH_UP = 64  # a row that is further behind goes through prefill again


@dataclass(eq=False)
class VerifierStream:
    """One verifier's Draft stream and its rows."""

    target: TargetView
    deliver: Callable[[Sequence[Reply]], None]
    taps: int = 0  # layers
    caller: str = ""
    rows: "dict[int, DrafterRow]" = field(default_factory=dict)
    outbox: list[Reply] = field(default_factory=list)
    submitted: int = 0  # messages
    applied: int = 0
    deferred: int = 0  # states that wait for a checkpoint to be read


@dataclass(eq=False)
class DrafterRow:
    stream: VerifierStream
    id: int
    tokens: list[int]  # committed, without those that its window skips
    sampling: Sampling
    key: str  # of its checkpoints
    request_id: str = ""
    constraints: Constraints = field(default_factory=Constraints)
    num_given_tokens: int = 0  # how many of the tokens the provider has
    guessed: Sequence[int] = ()  # the provider's last draft, which follows the given tokens
    cached: int | None = None  # tokens from a checkpoint, until the verifier has been told
    request: Advance | None = None  # for a draft, until it is answered
    requested_at: float = 0.0
    unconfirmed: Sequence[int] = ()  # the part of the last draft that no commit has confirmed or rejected
    num_observed_states: int = 0  # positions whose tapped states have come, or are in its checkpoint
    states: "list[Tensor]" = field(default_factory=list)  # those that the provider has yet to get
    deferred: list[Taps] = field(default_factory=list)  # until its checkpoint is read, which may make them needless

    @property
    def length(self) -> int:
        """The number of committed tokens."""
        return self.constraints.num_skipped_tokens + len(self.tokens)

    @property
    def num_ready_tokens(self) -> int:
        """How many of the tokens the provider can be given. One that taps needs the hidden state before each."""
        return min(len(self.tokens), self.num_observed_states + 1) if self.stream.taps else len(self.tokens)

    @property
    def is_complete(self) -> bool:
        return self.num_given_tokens == len(self.tokens)

    def hand_over(self, group: PrefillGroup | DraftGroup, index: int, max_tokens: int) -> list[int]:
        """Return the next tokens for the provider, after giving it their hidden states."""
        tokens = self.tokens[self.num_given_tokens : min(self.num_given_tokens + max_tokens, self.num_ready_tokens)]
        if self.stream.taps and (count := len(tokens) - (self.num_given_tokens == 0)) > 0:
            from torch import cat  # the service binds its ports before torch loads

            states = cat(self.states) if len(self.states) > 1 else self.states[0]
            is_built_in = isinstance(group, RowGroup)  # a user's group is promised fp32 on the host
            group.observe(index, states[:count] if is_built_in else states[:count].cpu().float().clone())
            self.states = [states[count:]] if count < len(states) else []
        self.num_given_tokens += len(tokens)
        return tokens


class RowGroups:
    """A provider's two groups. `prefilling` and `drafting` list the rows in the provider's own order."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._prefill = provider.open_prefill([], [])
        self._drafts = provider.open([], [], [], [])
        self._chunk_tokens = _CHUNK_TOKENS[0]
        self.prefilling: list[DrafterRow] = []
        self.drafting: list[DrafterRow] = []

    def add(self, row: DrafterRow, checkpoint: Checkpoint | None) -> None:
        self._prefill.append(checkpoint, row.stream.target)
        self.prefilling.append(row)
        row.num_given_tokens, row.guessed = len(checkpoint.tokens) if checkpoint else 0, ()
        row.num_observed_states = max(row.num_observed_states, row.num_given_tokens - 1)

    def prefilling_streams(self) -> set[VerifierStream]:
        """Return the streams that have a row whose prefill can go on now."""
        return {row.stream for row in self.prefilling if row.num_given_tokens < row.num_ready_tokens or row.is_complete}

    def remove(self, row: DrafterRow) -> Checkpoint:
        group, rows = (self._drafts, self.drafting) if row in self.drafting else (self._prefill, self.prefilling)
        index = rows.index(row)
        checkpoint = group.capture(index)
        group.drop(index)
        del rows[index]
        return checkpoint

    def commit(self, row: DrafterRow) -> bool:
        """Give a drafting row's new tokens to the provider, and return whether it could take them."""
        new = row.tokens[row.num_given_tokens : row.num_ready_tokens]
        predicted = common_prefix(new, row.guessed) + 1 if row.guessed else 0
        if len(new) > max(predicted, _MAX_CATCH_UP if self._provider.supports_external_tokens else 0):
            return False
        if new:
            index, row.guessed = self.drafting.index(row), ()
            self._drafts.commit(index, row.hand_over(self._drafts, index, len(new)))
        return True

    def prefill(self) -> int:
        """Prefill one chunk, shared evenly among verifiers and oldest row first within each, and return its size."""
        streams = self.prefilling_streams()
        shares = dict.fromkeys(streams, max(1, self._chunk_tokens // len(streams)))
        chunks = []
        for index, row in enumerate(self.prefilling):
            chunks.append(row.hand_over(self._prefill, index, shares.get(row.stream, 0)))
            shares[row.stream] = shares.get(row.stream, 0) - len(chunks[-1])
        started = time.perf_counter()
        self._prefill.extend(chunks)
        size = sum(map(len, chunks))
        if size >= self._chunk_tokens // 2:
            fitting = int(size * _CHUNK_SECONDS / max(time.perf_counter() - started, 1e-6))
            self._chunk_tokens = max(_CHUNK_TOKENS[0], min(fitting, _CHUNK_TOKENS[1]))
        return size

    def promote(self) -> list[tuple[DrafterRow, Checkpoint]]:
        """Move the rows whose prefill is complete to the draft group."""
        done = [(row, self.remove(row)) for row in list(self.prefilling) if row.is_complete]
        for row, checkpoint in done:
            self._drafts.append(checkpoint, row.sampling, row.constraints, row.stream.target)
            self.drafting.append(row)
        return done

    def draft(self, limits: dict[DrafterRow, DraftLimit]) -> dict[DrafterRow, Draft]:
        drafts = self._drafts.draft([limits.get(row, DraftLimit(0)) for row in self.drafting])
        results = {}
        for row, draft in zip(self.drafting, drafts, strict=True):
            if row in limits:
                results[row] = _valid_part(draft, limits[row].depth, row.stream.target.vocab_size)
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
            usable = (_valid_part(path, 2 * limit.depth + 1, row.stream.target.vocab_size) for path in paths[:count])
            results[row] = [path for path in usable if len(path.tokens) > common_prefix(path.tokens, row.guessed) + 1]
        return results


def _valid_part(draft: Draft, depth: int, vocab_size: int) -> Draft:
    """Return the part of a provider's draft that the protocol allows."""
    tokens = [int(token) for token in draft.tokens[:depth]]
    count = next((i for i, token in enumerate(tokens) if not 0 <= token < vocab_size), len(tokens))
    confidences = [min(1.0, max(0.0, float(value))) for value in draft.confidences[:count]]
    return Draft(tokens[:count], confidences if len(confidences) == count else ())

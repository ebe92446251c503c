"""The autoregressive draft loop, which draft models and prediction heads share."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from torch import Tensor

from draftwire.provider import Draft, DraftLimit, TokenRow
from draftwire.runtime.backends.ops import NO_TOKEN, UNREAD_CONFIDENCE, Ops, PendingSamples, SampleRequest
from draftwire.runtime.cache.state import Cache


class Guess(NamedTuple):
    token: int
    confidence: float
    logits: Tensor | None = None  # that it was sampled from, in which alternatives can be found


@dataclass(eq=False)
class DraftRow(TokenRow):
    """A row's committed tokens, the guesses after them, and a cache that holds some prefix of both."""

    cache: Cache
    logit_ids: Tensor | None = field(default=None, kw_only=True)  # each logit's token, unless that is its column
    guesses: list[Guess] = field(default_factory=list, kw_only=True)

    @property
    def guessed(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    @property
    def position(self) -> int:
        """The position of the next guess in the target's row."""
        return self.constraints.num_skipped_tokens + len(self.tokens) + len(self.guesses)

    def as_draft(self, length: int) -> Draft:
        return Draft(self.guessed[:length], [guess.confidence for guess in self.guesses[:length]])

    def wants_more(self, limit: DraftLimit) -> bool:
        return limit.allows_more([guess.confidence for guess in self.guesses])

    def keep_guesses(self, count: int) -> None:
        del self.guesses[count:]
        self.cache.truncate(len(self.tokens) + len(self.guesses))


R = TypeVar("R", bound=DraftRow)


def run_draft_loop(
    ops: Ops, requests: Sequence[tuple[R, DraftLimit]], next_logits: Callable[[list[R]], Tensor], on_device: bool
) -> None:
    """Append guesses to the rows up to their limits, with one pass for each token, shared by all rows that want one.

    With `on_device`, sampled tokens stay on the device, and passes are queued until every row seems to have enough.
    """
    pending: list[tuple[PendingSamples, list[tuple[R, int]]]] = []  # with each sample's row and index in its guesses
    while (rows := [row for row, limit in requests if row.wants_more(limit)]) or pending:
        if rows:
            pending += _start_sampling(ops, rows, next_logits(rows))
        if rows and on_device:
            continue
        while pending:
            samples, places = pending.pop()  # the newest first, so that only one read waits
            for (row, index), token, confidence in zip(places, *samples.read(), strict=True):
                row.guesses[index] = Guess(token, confidence, row.guesses[index].logits)
                if token == NO_TOKEN:
                    row.keep_guesses(index)
                    requests = [each for each in requests if each[0] is not row]


def _start_sampling(ops: Ops, rows: list[R], logits: Tensor) -> list[tuple[PendingSamples, list[tuple[R, int]]]]:
    """Sample each row's next guess, in one call for each run of rows with the same `logit_ids`: usually one in all."""
    started, first = [], 0
    for _, same in itertools.groupby(rows, key=lambda row: id(row.logit_ids)):
        places = [(row, len(row.guesses)) for row in same]
        block = logits if len(places) == len(rows) else logits[first : first + len(places)]
        requests = [SampleRequest(row.sampling, row.position) for row, _ in places]
        samples = ops.start_sampling(block, requests, rows[first].logit_ids)
        for (row, _), cell, row_logits in zip(places, samples.cells, block.unbind(), strict=True):
            row.guesses.append(Guess(cell, UNREAD_CONFIDENCE, row_logits))
        started.append((samples, places))
        first += len(places)
    return started

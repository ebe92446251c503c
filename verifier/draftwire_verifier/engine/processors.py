"""The logits processors that run on the host. They are elementwise, so they are exact in any batch."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftwire.request import Request
from draftwire_verifier.engine.grammar import Grammar


class LogitsProcessors:
    """Applies penalties, then the bias, then the grammar. They see only committed tokens."""

    def __init__(self, request: Request, prompt: Sequence[int], grammar: Grammar | None) -> None:
        self._request, self.grammar = request, grammar
        self._seen = set(prompt) if request.repetition_penalty != 1 else None
        self._counts: Counter[int] | None = Counter() if request.presence_penalty or request.frequency_penalty else None
        self._biased = np.fromiter(request.logit_bias.keys(), np.int64)
        self._biases = np.fromiter(request.logit_bias.values(), np.float32)
        self.active = bool(self._seen is not None or self._counts is not None or request.logit_bias or grammar)

    def advance(self, token: int) -> None:
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        if self.grammar:
            self.grammar.advance(token)

    def apply(self, raw: NDArray[np.float32], banned: Sequence[int]) -> NDArray[np.float32]:
        request, logits = self._request, raw.copy()
        if self._seen:
            ids, penalty = np.fromiter(self._seen, np.int64), np.float32(request.repetition_penalty)
            logits[ids] = np.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
        if self._counts:
            ids, counts = np.fromiter(self._counts, np.int64), np.fromiter(self._counts.values(), np.float32)
            logits[ids] -= counts * np.float32(request.frequency_penalty) + np.float32(request.presence_penalty)
        logits[self._biased] += self._biases
        if self.grammar:
            logits[~self.grammar.allowed()] = -np.inf
        logits[list(banned)] = -np.inf
        return logits


def best_tokens(logits: NDArray[np.float32], count: int) -> list[int]:
    """Return the ids of the highest logits, best first. A tie goes to the lowest id."""
    count = min(count, len(logits))
    if not count:
        return []
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return [int(token) for token in contenders[np.argsort(-logits[contenders], kind="stable")[:count]]]

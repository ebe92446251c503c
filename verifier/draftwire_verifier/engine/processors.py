"""The logits processors that run on the host. They are elementwise, so they are exact in any batch."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftwire.request import Request
from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.output.detokenizer import Detokenizer, DetokenizerOptions
from draftwire_verifier.output.parsing.parser import Parser, Phase
from draftwire_verifier.output.text import TargetTokenizer


class ThinkingBudget:
    """Forces the tokens that close the reasoning, once that has had `limit` tokens."""

    def __init__(self, limit: int, closer: Sequence[int], tokenizer: TargetTokenizer, parser: Parser) -> None:
        self._limit, self._closer, self._parser = limit, closer, parser
        self._detokenizer = Detokenizer(tokenizer, DetokenizerOptions(), parser)
        self._num_forced = 0

    def may_force(self, positions: int) -> bool:
        """Whether it could force any of the next so many tokens."""
        return self._parser.may_reason and self._parser.reasoning_tokens + positions > self._limit

    def forced_token(self) -> int | None:
        is_over = self._parser.phase is Phase.REASONING and self._parser.reasoning_tokens >= self._limit
        return self._closer[self._num_forced % len(self._closer)] if is_over else None

    def advance(self, token: int) -> None:
        self._num_forced = self._num_forced + 1 if token == self.forced_token() else 0
        self._detokenizer.push(token)


class LogitsProcessors:
    """Applies penalties, the bias, the grammar and the thinking budget, in order. They see only committed tokens."""

    def __init__(
        self, request: Request, prompt: Sequence[int], grammar: Grammar | None, budget: ThinkingBudget | None = None
    ) -> None:
        self._request, self.grammar, self._budget = request, grammar, budget
        self._seen = set(prompt) if request.repetition_penalty != 1 else None
        self._counts: Counter[int] | None = Counter() if request.presence_penalty or request.frequency_penalty else None
        self._biased = np.fromiter(request.logit_bias.keys(), np.int64)
        self._biases = np.fromiter(request.logit_bias.values(), np.float32)

    def may_change(self, positions: int) -> bool:
        """Whether they could change the logits of any of the next so many positions."""
        always = self._seen is not None or self._counts is not None or self._request.logit_bias or self.grammar
        return bool(always or (self._budget and self._budget.may_force(positions)))

    def advance(self, token: int) -> None:
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        if self.grammar:
            self.grammar.advance(token)
        if self._budget:
            self._budget.advance(token)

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
        forced = self._budget.forced_token() if self._budget else None
        if forced is not None and logits[forced] > -np.inf:  # a grammar first lets a character end
            logits[np.arange(len(logits)) != forced] = -np.inf
        return logits


def best_tokens(logits: NDArray[np.float32], count: int) -> list[int]:
    """Return the ids of the highest logits, best first. A tie goes to the lowest id."""
    count = min(count, len(logits))
    if not count:
        return []
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return [int(token) for token in contenders[np.argsort(-logits[contenders], kind="stable")[:count]]]

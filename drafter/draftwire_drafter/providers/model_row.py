"""One row of a draft model: its committed tokens, and the guesses that it has made beyond them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from draftwire.inputs.tokens import common_prefix
from draftwire.provider import Constraints, Draft, DraftLimit, Sampling
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.model import Extension

_PRIOR = 4  # guesses' worth of trust that confidences start with


@dataclass(frozen=True)
class Guess:
    token: int
    confidence: float
    logits: Tensor | None = None  # that it was picked from, in which its rivals can be found


@dataclass(frozen=True)
class Record:
    """How a row's guesses have fared against their confidence. It is the row's own, so that its branches replay."""

    tried: int = 0
    right: int = 0
    expected: float = 0.0

    def chance(self, confidence: float) -> float:
        """A model is as sure as its own logits make it, which can be far from how often it matches the target."""
        if self.right < self.expected:
            return confidence * (self.right + _PRIOR) / (self.expected + _PRIOR)
        return 1 - (1 - confidence) * (self.tried - self.right + _PRIOR) / (self.tried - self.expected + _PRIOR)

    def after(self, tried: Sequence[Guess], right: int) -> "Record":
        expected = sum(guess.confidence for guess in tried)
        return Record(self.tried + len(tried), self.right + right, self.expected + expected)


@dataclass
class ModelRow:
    """The cache holds some prefix of the tokens and guesses. A guess that comes true is never computed twice."""

    tokens: list[int]
    cache: Cache
    sampling: Sampling = field(default_factory=Sampling)
    constraints: Constraints = field(default_factory=Constraints)
    guesses: list[Guess] = field(default_factory=list)
    record: Record = Record()
    premise: int = 0  # how many of the guesses a branch takes for granted
    branches: "list[ModelRow]" = field(default_factory=list)

    @property
    def guessed(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    def path(self, length: int) -> Draft:
        return Draft(self.guessed[:length], [guess.confidence for guess in self.guesses[:length]])

    def wants_more(self, limit: DraftLimit) -> bool:
        return limit.allows_more([guess.confidence for guess in self.guesses[self.premise :]])

    def _keep_guesses(self, count: int) -> None:
        del self.guesses[count:]
        self.cache.truncate(len(self.tokens) + len(self.guesses))

    def assume(self, start: int, tokens: Sequence[int], confidence: float) -> None:
        """Makes these tokens the guesses from `start` on."""
        if (same := common_prefix(self.guessed[start:], tokens)) < len(tokens):
            self._keep_guesses(start + same)
        self.guesses[start : start + len(tokens)] = [Guess(token, confidence) for token in tokens]

    def branch(self, accepted: int, guess: Guess) -> "ModelRow":
        """A twin that supposes so many guesses right, and then this one."""
        on_course = self.guesses[accepted].token == guess.token
        guesses = list(self.guesses) if on_course else [*self.guesses[:accepted], guess]
        cache = self.cache.fork(len(self.tokens) + (len(guesses) if on_course else accepted))
        self.branches.append(replace(self, cache=cache, guesses=guesses, premise=accepted + 1, branches=[]))
        return self.branches[-1]

    def commit(self, tokens: Sequence[int]) -> None:
        """Goes on from whichever line of guesses came nearest."""
        foreseen = common_prefix(self.guessed, tokens)
        self.record = self.record.after(self.guesses[: min(foreseen + 1, len(tokens))], foreseen)
        best = max([*self.branches, self], key=lambda each: common_prefix(each.guessed, tokens))
        self.cache, self.guesses, self.branches = best.cache, best.guesses, []
        if (right := common_prefix(self.guessed, tokens)) < len(tokens):
            self._keep_guesses(right)
        del self.guesses[:right]
        self.tokens += tokens

    def unread(self) -> Extension:
        """What the model must read to guess one more token."""
        known = len(self.tokens)
        self.cache.truncate(known + len(self.guesses) - 1)
        start = self.cache.length
        return Extension(self.cache, self.tokens[start:] + self.guessed[max(0, start - known) :], 1)

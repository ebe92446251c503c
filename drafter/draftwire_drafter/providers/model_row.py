"""One row of a draft model: its committed tokens, and the guesses that it has made beyond them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from torch import Tensor

from draftwire.inputs.tokens import common_prefix
from draftwire.provider import Constraints, Draft, DraftLimit, Sampling
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.model import RowInput

_PRIOR = 4  # guesses' worth of trust that confidences start with


class Guess(NamedTuple):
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


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A model's tokens under one target's ids."""

    ids: Tensor | None  # of each logit, unless that is its column
    own: Mapping[int, int] | None  # the model's id for each of those, unless they are the same
    size: int  # of the model's table
    stand_in: int  # is read in place of a token that the model lacks

    def to_model(self, tokens: list[int]) -> list[int]:
        if self.own is not None:
            return [self.own.get(token, self.stand_in) for token in tokens]
        return [token if token < self.size else self.stand_in for token in tokens]


@dataclass(eq=False)
class ModelRow:
    """The cache holds some prefix of the tokens and guesses. A guess that comes true is never computed twice."""

    tokens: list[int]
    cache: Cache
    vocabulary: Vocabulary
    sampling: Sampling = field(default_factory=Sampling)
    constraints: Constraints = field(default_factory=Constraints)
    guesses: list[Guess] = field(default_factory=list)
    record: Record = Record()
    premise: int = 0  # how many of the guesses a branch takes for granted
    branches: "list[ModelRow]" = field(default_factory=list)

    unsettled: ClassVar[int] = 1  # committed tokens that may be read again

    @property
    def guessed(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    @property
    def fits(self) -> bool:
        """Whether the model can read it. The engine sees to that, unless the row is longer than it looks."""
        return True

    @property
    def position(self) -> int:
        """Of the next guess in the target's row."""
        return len(self.tokens) + len(self.guesses)

    def path(self, length: int) -> Draft:
        return Draft(self.guessed[:length], [guess.confidence for guess in self.guesses[:length]])

    def wants_more(self, limit: DraftLimit) -> bool:
        return limit.allows_more([guess.confidence for guess in self.guesses[self.premise :]])

    def keep_guesses(self, count: int) -> None:
        del self.guesses[count:]
        self.cache.truncate(len(self.tokens) + len(self.guesses))

    def assume(self, start: int, tokens: Sequence[int], confidence: float) -> None:
        """Makes these tokens the guesses from `start` on."""
        if (same := common_prefix(self.guessed[start:], tokens)) < len(tokens):
            self.keep_guesses(start + same)
        self.guesses[start : start + len(tokens)] = [Guess(token, confidence) for token in tokens]

    def force(self, tokens: Sequence[int]) -> None:
        self.assume(0, tokens, 1.0)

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
            self.keep_guesses(right)
        del self.guesses[:right]
        self.tokens += tokens

    def unread(self, logits: int) -> RowInput:
        """What the model has yet to read. To guess another token it needs logits, and so at least the last one."""
        known = len(self.tokens)
        if self.cache.length > (most := known + len(self.guesses) - logits):
            self.cache.truncate(most)
        start = self.cache.length
        tokens = self.tokens[start:] + [guess.token for guess in self.guesses[max(0, start - known) :]]
        settled = max(0, known - self.unsettled) if logits else None  # a prefill keeps more, for the next turn
        return RowInput(self.cache, self.vocabulary.to_model(tokens), logits, None, settled)

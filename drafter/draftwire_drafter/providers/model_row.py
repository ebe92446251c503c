"""One row of a draft model: its committed tokens, its guesses and its branches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor

from draftwire.inputs.tokens import common_prefix
from draftwire.provider import DraftLimit
from draftwire.runtime.models.draft_loop import DraftRow, Guess
from draftwire.runtime.models.model import RowInput


@dataclass(frozen=True, eq=False)
class VocabularyMap:
    """Maps between a target's token ids and a draft model's."""

    ids: Tensor | None  # of each logit, unless that is its column
    model_ids: Mapping[int, int] | None  # the model's id for each of those, unless they are the same
    size: int  # of the model's table
    fallback_token: int  # is read in place of a token that the model lacks

    def to_model(self, tokens: list[int]) -> list[int]:
        if self.model_ids is not None:
            return [self.model_ids.get(token, self.fallback_token) for token in tokens]
        return [token if token < self.size else self.fallback_token for token in tokens]


@dataclass(eq=False)
class ModelRow(DraftRow):
    """A draft model's row. Its guesses stay in the cache, so one that is accepted is never computed twice."""

    vocabulary: VocabularyMap
    num_assumed: int = 0  # how many of the guesses a branch assumes to be accepted
    branches: "list[ModelRow]" = field(default_factory=list)

    max_recomputed_tokens: ClassVar[int] = 1  # committed tokens that may have to be run again

    def __post_init__(self) -> None:
        self.logit_ids = self.vocabulary.ids

    @property
    def fits(self) -> bool:
        """Whether the row is within the model's context. The engine checks that, except for a `TextRow`."""
        return True

    def wants_more(self, limit: DraftLimit) -> bool:
        return limit.allows_more([guess.confidence for guess in self.guesses[self.num_assumed :]])

    def assume(self, start: int, tokens: Sequence[int], confidence: float) -> None:
        """Replace the guesses from `start` on with these tokens."""
        if (same := common_prefix(self.guessed[start:], tokens)) < len(tokens):
            self.keep_guesses(start + same)
        self.guesses[start : start + len(tokens)] = [Guess(token, confidence) for token in tokens]

    def force(self, tokens: Sequence[int]) -> None:
        self.assume(0, tokens, 1.0)

    def branch(self, accepted: int, guess: Guess) -> "ModelRow":
        """Add a copy of this row that assumes `accepted` guesses and then `guess` to be right."""
        same_guess = self.guesses[accepted].token == guess.token
        guesses = list(self.guesses) if same_guess else [*self.guesses[:accepted], guess]
        cache = self.cache.fork(len(self.tokens) + (len(guesses) if same_guess else accepted))
        self.branches.append(replace(self, cache=cache, guesses=guesses, num_assumed=accepted + 1, branches=[]))
        return self.branches[-1]

    def commit(self, tokens: Sequence[int]) -> None:
        """Append committed tokens, and keep the cache of the branch that predicted most of them."""
        best = max([*self.branches, self], key=lambda each: common_prefix(each.guessed, tokens))
        self.cache, self.guesses, self.branches = best.cache, best.guesses, []
        if (num_accepted := common_prefix(self.guessed, tokens)) < len(tokens):
            self.keep_guesses(num_accepted)
        del self.guesses[:num_accepted]
        self.tokens += tokens

    def next_input(self, num_logits: int) -> RowInput:
        """Return the tokens that the cache lacks. If logits are wanted, that is at least the last one."""
        known = len(self.tokens)
        if self.cache.length > (max_length := known + len(self.guesses) - num_logits):
            self.cache.truncate(max_length)
        start = self.cache.length
        tokens = self.tokens[start:] + [guess.token for guess in self.guesses[max(0, start - known) :]]
        min_rollback_length = (
            max(0, known - self.max_recomputed_tokens) if num_logits else None
        )  # a prefill keeps more, for the next turn
        return RowInput(self.cache, self.vocabulary.to_model(tokens), num_logits, None, min_rollback_length)

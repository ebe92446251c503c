"""A row of a draft model that follows the target as text. Its `tokens` and guesses are the model's spelling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from draftwire.provider import Checkpoint, Draft, DraftLimit
from draftwire.runtime.cache.prefix_store import CacheCheckpoint
from draftwire_drafter.providers.model_row import ModelRow
from draftwire_drafter.providers.translation import MOST_RESPELLED, Translator

SPELLING = "spelling"

_MOST_PER_TOKEN = 4  # of the model's for one of the target's: an emoji in bytes. It bounds a row's memory and passes
_SLACK = 64


@dataclass(frozen=True, eq=False)
class TextCheckpoint(Checkpoint):
    spelled: CacheCheckpoint
    undone: tuple[int, ...] = ()  # the target's tokens that `spelled` holds beyond `tokens`

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.spelled.nbytes

    def cropped(self, length: int) -> "TextCheckpoint | None":
        shorter = replace(self, tokens=self.tokens[:length], undone=self.tokens[length:] + self.undone)
        return shorter if self.spelled.cache.croppable else None

    def tensors(self) -> Mapping[str, Tensor] | None:
        state = self.spelled.tensors() if self.spelled.cache.length and not self.undone else None
        return state and {**state, SPELLING: torch.tensor(self.spelled.tokens)}


@dataclass(eq=False, kw_only=True)
class TextRow(ModelRow):
    translator: Translator
    max_context: int
    followed: list[int] = field(default_factory=list)  # the target's tokens
    _translated: tuple[list[int], tuple[Draft, int]] = field(default_factory=lambda: ([], (Draft(), 0)))

    unsettled = MOST_RESPELLED + 1

    @property
    def fits(self) -> bool:
        room = min(self.max_context, _MOST_PER_TOKEN * len(self.followed) + _SLACK)
        return bool(self.tokens) and len(self.tokens) + len(self.guesses) < room

    @property
    def position(self) -> int:
        return len(self.followed) + len(self._draft()[0].tokens)

    def _draft(self) -> tuple[Draft, int]:
        if (guessed := self.guessed) != self._translated[0]:
            self._translated = guessed, self.translator.draft(guessed, [guess.confidence for guess in self.guesses])
        return self._translated[1]

    def path(self, length: int) -> Draft:
        draft, settled = self._draft()
        return Draft(draft.tokens[: min(length, settled)], draft.confidences[: min(length, settled)])

    def wants_more(self, limit: DraftLimit) -> bool:
        bounded = self.fits and len(self.guesses) < _MOST_PER_TOKEN * (limit.depth + 1)
        return bounded and limit.allows_more(self.path(limit.depth).confidences)

    def force(self, tokens: Sequence[int]) -> None:
        super().force(self.translator.spell(tokens))

    def commit(self, tokens: Sequence[int]) -> None:
        self.followed += tokens
        kept, new = self.translator.follow(self.tokens, tokens)
        if kept < len(self.tokens):
            del self.tokens[kept:]
            self.keep_guesses(0)
        super().commit(new)

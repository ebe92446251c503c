"""A draft model's row for a target with another tokenizer. Its `tokens` and guesses are the model's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from draftwire.provider import Draft, DraftLimit
from draftwire.runtime.prefix.checkpoint import CacheCheckpoint
from draftwire_drafter.providers.model_row import ModelRow
from draftwire_drafter.providers.translation import MAX_RETOKENIZED, Translator

MODEL_TOKENS_TENSOR = "spelling"

_MAX_TOKENS_PER_TARGET_TOKEN = 4  # enough for an emoji in bytes; it bounds a row's memory and passes
_EXTRA_TOKENS = 64


@dataclass(frozen=True, eq=False)
class TextCheckpoint(CacheCheckpoint):
    """A checkpoint of the target's `tokens`, whose cache holds the model's own tokens for that text."""

    model_tokens: tuple[int, ...]
    cropped_tokens: tuple[int, ...] = ()  # the target's tokens that the cache holds beyond `tokens`

    @property
    def min_length(self) -> int:
        return len(self.tokens) if self.cache.min_rollback_length else 1

    def cropped(self, length: int) -> "TextCheckpoint | None":
        shorter = replace(self, tokens=self.tokens[:length], cropped_tokens=self.tokens[length:] + self.cropped_tokens)
        return shorter if length >= self.min_length else None

    def tensors(self) -> Mapping[str, Tensor] | None:
        state = self.cache.tensors() if self.cache.length and not self.cropped_tokens else None
        return state and {**state, MODEL_TOKENS_TENSOR: torch.tensor(self.model_tokens)}


@dataclass(eq=False, kw_only=True)
class TextRow(ModelRow):
    translator: Translator
    max_context: int
    target_tokens: list[int] = field(default_factory=list)  # the target's tokens
    _translated: tuple[list[int], tuple[Draft, int]] = field(default_factory=lambda: ([], (Draft(), 0)))

    max_recomputed_tokens = MAX_RETOKENIZED + 1

    @property
    def fits(self) -> bool:
        room = min(self.max_context, _MAX_TOKENS_PER_TARGET_TOKEN * len(self.target_tokens) + _EXTRA_TOKENS)
        return bool(self.tokens) and len(self.tokens) + len(self.guesses) < room

    @property
    def position(self) -> int:
        return self.constraints.num_skipped_tokens + len(self.target_tokens) + len(self._draft()[0].tokens)

    def _draft(self) -> tuple[Draft, int]:
        if (guessed := self.guessed) != self._translated[0]:
            self._translated = guessed, self.translator.draft(guessed, [guess.confidence for guess in self.guesses])
        return self._translated[1]

    def as_draft(self, length: int) -> Draft:
        draft, num_final = self._draft()
        return Draft(draft.tokens[: min(length, num_final)], draft.confidences[: min(length, num_final)])

    def wants_more(self, limit: DraftLimit) -> bool:
        bounded = self.fits and len(self.guesses) < _MAX_TOKENS_PER_TARGET_TOKEN * (limit.depth + 1)
        return bounded and limit.allows_more(self.as_draft(limit.depth).confidences)

    def force(self, tokens: Sequence[int]) -> None:
        super().force(self.translator.to_model_tokens(tokens))

    def commit(self, tokens: Sequence[int]) -> None:
        self.target_tokens += tokens
        kept, new = self.translator.append_target_tokens(self.tokens, tokens)
        if kept < len(self.tokens):
            del self.tokens[kept:]
            self.keep_guesses(0)
        super().commit(new)

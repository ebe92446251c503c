"""Drafting with a small model that shares the target's tokenizer and its noise."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.provider import (
    Checkpoint,
    Constraints,
    Draft,
    DraftGroup,
    DraftLimit,
    PrefillGroup,
    Sampling,
    TargetView,
)
from draftwire.runtime.backends.ops import NO_TOKEN, Ops, Pick
from draftwire.runtime.cache.prefix_store import CacheCheckpoint
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.model import Extension, Model
from draftwire.runtime.weights.formats import FORMATS
from draftwire.runtime.weights.reading import digest_files
from draftwire.sources.files import ModelFiles
from draftwire_drafter.providers.grouping import AppendingProvider
from draftwire_drafter.providers.model_row import Guess, ModelRow
from draftwire_drafter.providers.ngram import lookup

# Combined with a model, lookup needs a longer match than alone: it has a better guess to beat.
_LOOKUP_MATCH = 4
_LOOKUP_CONFIDENCE = 0.8

_RIVALS = 4  # to each guess, that a branch may start from
_DOUBT = 0.1  # how far from certainty, either way, a confidence is moved when outcomes are ranked


class DraftModelProvider(AppendingProvider):
    supports_external_tokens = True
    supports_target_adapters = True

    def __init__(
        self,
        files: ModelFiles,
        ops: Ops,
        *,
        int8: bool = True,
        vocabulary: Sequence[int] | None = None,
        with_lookup: bool = False,
        progress: bool = False,
    ) -> None:
        self.model = model = load_model(
            files, ops, quantization=FORMATS["Q8_0"] if int8 else None, listed=vocabulary, progress=progress
        )
        require(not model.speculation_problem, str(model.speculation_problem), Code.FAILED_PRECONDITION)
        self.with_lookup = with_lookup
        self.listed = torch.tensor(vocabulary) if vocabulary else None
        self.tokenizer_fingerprint = files.tokenizer_fingerprint
        self.max_context = model.max_context
        self.bytes_per_token, self.bytes_per_row = model.footprint.token_bytes, model.footprint.row_bytes
        weights = digest_files(files.weight_files())
        identity = [files.config_digest, weights, model.stored_as, str(model.footprint.dtype)]
        self._namespace = f"draft-model-v1:{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"

    def checkpoint_namespace(self) -> str:
        return self._namespace

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: Mapping[str, Tensor]) -> Checkpoint:
        return CacheCheckpoint.capture(tokens, self.model.load_cache(tensors))

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        return None if self.listed is None else self.listed.tolist()

    def empty_prefill(self) -> PrefillGroup:
        return _Prefill(self.model)

    def empty_drafts(self) -> DraftGroup:
        return _Drafts(self)


class _Rows:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.rows: list[ModelRow] = []

    def _restore(self, checkpoint: Checkpoint | None) -> ModelRow:
        cache = checkpoint.restore() if isinstance(checkpoint, CacheCheckpoint) else self.model.new_cache()
        self.rows.append(ModelRow(list(checkpoint.tokens) if checkpoint else [], cache))
        return self.rows[-1]

    def capture(self, row: int) -> Checkpoint:
        state = self.rows[row]
        return CacheCheckpoint.capture(state.tokens[: state.cache.length], state.cache)

    def drop(self, row: int) -> None:
        del self.rows[row]


class _Prefill(_Rows, PrefillGroup):
    def append(self, checkpoint: Checkpoint | None, target: TargetView) -> None:
        self._restore(checkpoint)

    def extend(self, chunks: Sequence[Sequence[int]]) -> None:
        for row, chunk in zip(self.rows, chunks, strict=True):
            row.tokens += chunk
        behind = [row for row in self.rows if row.cache.length < len(row.tokens)]
        if behind:
            self.model.extend([Extension(row.cache, row.tokens[row.cache.length :], 0) for row in behind])


class _Drafts(_Rows, DraftGroup):
    def __init__(self, provider: DraftModelProvider) -> None:
        super().__init__(provider.model)
        self._provider = provider

    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        row = self._restore(checkpoint)
        row.sampling, row.constraints = sampling, constraints

    def commit(self, row: int, tokens: Sequence[int]) -> None:
        self.rows[row].commit(tokens)

    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        asked = [(row, limit) for row, limit in zip(self.rows, limits, strict=True) if limit.depth]
        for row, limit in asked:
            if row.constraints.forced:
                row.assume(0, row.constraints.forced[: limit.depth], 1.0)
            else:
                self._look_up(row, 0, limit.depth)
        self._guess(asked)
        return [row.path(limit.depth) for row, limit in zip(self.rows, limits, strict=True)]

    def branch(
        self, drafts: Sequence[Draft], limits: Sequence[DraftLimit], counts: Sequence[int]
    ) -> Sequence[Sequence[Draft]]:
        rows = [each for each in zip(self.rows, drafts, limits, counts, strict=True) if each[3]]
        for row, draft, _, _ in rows:
            self._look_up(row, len(draft.tokens), 1)
        self._guess([(row, DraftLimit(len(draft.tokens) + 1)) for row, draft, _, _ in rows])  # the bonus token
        asked = []
        for row, draft, limit, count in rows:
            row.branches = []
            asked += [(row.branch(*outcome), limit) for outcome in self._outcomes(row, len(draft.tokens), count)]
        for branch, limit in asked:
            self._look_up(branch, branch.premise, limit.depth)
        self._guess(asked)
        return [
            [branch.path(branch.premise + limit.depth) for branch in row.branches] if count else []
            for row, limit, count in zip(self.rows, limits, counts, strict=True)
        ]

    def _look_up(self, row: ModelRow, start: int, depth: int) -> None:
        if self._provider.with_lookup:
            row.assume(start, lookup(row.tokens + row.guessed[:start], depth, _LOOKUP_MATCH), _LOOKUP_CONFIDENCE)

    def _outcomes(self, row: ModelRow, drafted: int, count: int) -> list[tuple[int, Guess]]:
        """The likeliest (accepted count, next token), the first always being that every guess is right."""
        if len(row.guesses) <= drafted:
            return []
        chances = [_DOUBT + (1 - 2 * _DOUBT) * row.record.chance(guess.confidence) for guess in row.guesses]
        open_at = {at: guess.logits for at, guess in enumerate(row.guesses[: drafted + 1]) if guess.logits is not None}
        rivals: list[tuple[float, int, Guess]] = []
        if count > 1 and open_at:
            listed, logits = self._provider.listed, torch.stack(list(open_at.values()))
            picks = [Pick(replace(row.sampling, top_k=0, top_p=1, min_p=0), len(row.tokens) + at) for at in open_at]
            tokens = [row.guesses[at].token for at in open_at]
            left = [math.prod(chances[:at]) * (1 - chances[at]) for at in open_at]  # the chance not yet spoken for
            for _ in range(min(_RIVALS, logits.shape[1] - 1)):
                columns = torch.tensor(tokens) if listed is None else torch.searchsorted(listed, torch.tensor(tokens))
                logits[torch.arange(len(tokens)), columns] = -math.inf
                tokens, confidences = self.model.ops.sample(logits, picks, listed)
                for index, (at, token, confidence) in enumerate(zip(open_at, tokens, confidences, strict=True)):
                    share = left[index] * (1 - 2 * _DOUBT) * confidence
                    left[index] -= share
                    rivals += [(share, at, Guess(token, confidence))] if token != NO_TOKEN else []
        rivals.sort(key=lambda rival: -rival[0])
        return [(drafted, row.guesses[drafted]), *((at, guess) for _, at, guess in rivals[: count - 1])]

    def _guess(self, asked: Sequence[tuple[ModelRow, DraftLimit]]) -> None:
        """One pass for each token, shared by all the rows that still want one."""
        while asked := [(row, limit) for row, limit in asked if row.wants_more(limit)]:
            logits = self.model.extend([row.unread() for row, _ in asked])
            picks = [Pick(row.sampling, row.cache.length) for row, _ in asked]
            tokens, confidences = self.model.ops.sample(logits, picks, self._provider.listed)
            for (row, _), guess in zip(asked, map(Guess, tokens, confidences, logits), strict=True):
                if guess.token != NO_TOKEN:
                    row.guesses.append(guess)
            asked = [each for each, token in zip(asked, tokens, strict=True) if token != NO_TOKEN]

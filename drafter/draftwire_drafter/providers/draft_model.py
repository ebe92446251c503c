"""Drafts with a small model, which adds the target's noise to its own logits."""

import functools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.inputs.tokens import common_prefix
from draftwire.lookup import look_up
from draftwire.provider import Checkpoint, Draft, DraftLimit, RowDraftGroup, RowProvider, TargetView
from draftwire.runtime.backends.ops import NO_TOKEN, Ops, SampleRequest
from draftwire.runtime.models.draft_loop import Guess, run_draft_loop
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.prefix.checkpoint import CacheCheckpoint
from draftwire.runtime.weights.formats import WeightFormat
from draftwire.sources.files import ModelFiles
from draftwire_drafter.providers.model_row import ModelRow, VocabularyMap
from draftwire_drafter.providers.namespaces import draft_model_namespace
from draftwire_drafter.providers.pairing import TargetTokenizers, TokenMap
from draftwire_drafter.providers.text_row import MODEL_TOKENS_TENSOR, TextCheckpoint, TextRow
from draftwire_drafter.providers.translation import UNMATCHED

# Combined with a model, lookup needs a longer match than alone: it has a better guess to beat.
_LOOKUP_MATCH = 4
_LOOKUP_CONFIDENCE = 0.8

_MAX_ALTERNATIVES = 4  # to each guess, that a branch may start from
_CONFIDENCE_MARGIN = 0.1  # when outcomes are ranked, a confidence is kept this far from 0 and 1

_NEWLINES = ("\u010a", "\n", "<0x0A>")  # for an unknown token: it changes least what comes next


class DraftModelProvider(RowProvider[ModelRow]):
    def __init__(
        self,
        files: ModelFiles,
        ops: Ops,
        weights_digest: Future[str],
        *,
        quantization: WeightFormat | None,
        target: str | ModelFiles | None = None,
        vocabulary: Sequence[int] | None = None,
        with_lookup: bool = False,
    ) -> None:
        model = load_model(files, ops, kv_dtype="float16", quantization=quantization, draft_vocab=vocabulary)
        require(not model.speculation_problem, str(model.speculation_problem), Code.FAILED_PRECONDITION)
        self.model, self.ops = model, ops
        self._draft_vocab, self.with_lookup = vocabulary, with_lookup
        self._newline = next((files.vocabulary[each] for each in _NEWLINES if each in files.vocabulary), 0)
        self._vocabulary = functools.cache(self._new_vocabulary)
        self.target_tokenizers = TargetTokenizers(files, target)
        self.tokenizer_fingerprint = files.tokenizer_fingerprint
        self.max_context = model.max_context
        self.bytes_per_token, self.bytes_per_row = model.footprint.token_bytes, model.footprint.row_bytes
        kv_dtype = model.footprint.dtype
        self._namespace = draft_model_namespace(files, weights_digest.result(), ops, quantization, kv_dtype)

    def reserve(self, nbytes: int) -> None:
        self.model.reserve(nbytes)

    def checkpoint_namespace(self) -> str:
        return self._namespace

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: Mapping[str, Tensor]) -> Checkpoint:
        cache = self.model.load_cache({name: tensor for name, tensor in tensors.items() if name != MODEL_TOKENS_TENSOR})
        if MODEL_TOKENS_TENSOR in tensors:
            return TextCheckpoint(tokens, cache, tuple(tensors[MODEL_TOKENS_TENSOR].tolist()))
        return CacheCheckpoint.capture(tokens, cache)

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        ids = self._vocabulary(self._token_map(target)).ids  # made now, in the handshake, and not by the first row
        return sorted(ids[ids < UNMATCHED].tolist()) if self._draft_vocab and ids is not None else None

    def _token_map(self, target: TargetView) -> TokenMap:
        found = self.target_tokenizers.find(target.tokenizer_fingerprint)
        assert found, "the handshake refuses a target whose tokenizer is unknown"
        return found

    def _new_vocabulary(self, tokens: TokenMap) -> VocabularyMap:
        size = self.model.vocab_size
        if not tokens.ids:
            return VocabularyMap(
                torch.tensor(self._draft_vocab) if self._draft_vocab else None, None, size, self._newline
            )
        ids = torch.tensor(tokens.ids[:size])
        model_ids = {token: index for index, token in enumerate(tokens.ids[:size])}
        return VocabularyMap(ids[list(self._draft_vocab)] if self._draft_vocab else ids, model_ids, size, self._newline)

    def restore_row(self, checkpoint: Checkpoint | None, target: TargetView) -> ModelRow:
        token_map = self._token_map(target)
        vocabulary, translator = self._vocabulary(token_map), token_map.translator
        target_tokens = list(checkpoint.tokens) if checkpoint else []
        if translator is None:
            cache = checkpoint.restore() if isinstance(checkpoint, CacheCheckpoint) else self.model.new_cache()
            return ModelRow(target_tokens, cache, vocabulary)
        if isinstance(checkpoint, TextCheckpoint):
            tokens = translator.rewind(checkpoint.model_tokens, checkpoint.cropped_tokens)
            cache = checkpoint.cache.fork(common_prefix(checkpoint.model_tokens, tokens))
        else:
            tokens, cache = list(translator.start), self.model.new_cache()
        return TextRow(
            tokens, cache, vocabulary, translator=translator, max_context=self.max_context, target_tokens=target_tokens
        )

    def capture_row(self, row: ModelRow) -> Checkpoint:
        if isinstance(row, TextRow):
            return TextCheckpoint(tuple(row.target_tokens), row.cache.fork(len(row.tokens)), tuple(row.tokens))
        return CacheCheckpoint.capture(row.tokens[: row.cache.length], row.cache)

    def prefill_rows(self, rows: Sequence[ModelRow]) -> None:
        if behind := [row.next_input(0) for row in rows if row.cache.length < len(row.tokens) and row.fits]:
            self.model.extend(behind)

    def draft_rows(self, rows: Sequence[ModelRow], limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        requests = [(row, limit) for row, limit in zip(rows, limits, strict=True) if limit.depth]
        for row, limit in requests:
            if row.constraints.forced:
                row.force(row.constraints.forced[: limit.depth])
            else:
                self.apply_lookup(row, 0, limit.depth)
        self.guess(requests)
        return [row.as_draft(limit.depth) for row, limit in zip(rows, limits, strict=True)]

    def apply_lookup(self, row: ModelRow, start: int, depth: int) -> None:
        """For `ngram+MODEL`, take the row's guesses from `start` on from prompt lookup, if it has a match."""
        if self.with_lookup:
            row.assume(start, look_up(row.tokens + row.guessed[:start], depth, _LOOKUP_MATCH), _LOOKUP_CONFIDENCE)

    def guess(self, requests: Sequence[tuple[ModelRow, DraftLimit]]) -> None:
        model = self.model
        on_device = model.keeps_tokens_on_device and all(row.vocabulary.model_ids is None for row, _ in requests)
        run_draft_loop(self.ops, requests, lambda rows: model.extend([row.next_input(1) for row in rows]), on_device)

    def new_draft_group(self) -> RowDraftGroup[ModelRow]:
        return _BranchingGroup(self)


class _BranchingGroup(RowDraftGroup[ModelRow]):
    provider: DraftModelProvider

    def branch(
        self, drafts: Sequence[Draft], limits: Sequence[DraftLimit], counts: Sequence[int]
    ) -> Sequence[Sequence[Draft]]:
        # Through text, an outcome of the target's is no place in the model's guesses, so there is only lookahead.
        text_counts = [count * isinstance(row, TextRow) for row, count in zip(self.rows, counts, strict=True)]
        ahead = super().branch(drafts, limits, text_counts) if any(text_counts) else [()] * len(counts)
        counts = [0 if text else count for text, count in zip(text_counts, counts, strict=True)]
        rows = [each for each in zip(self.rows, drafts, limits, counts, strict=True) if each[3]]
        for row, draft, _, _ in rows:
            self.provider.apply_lookup(row, len(draft.tokens), 1)
        self.provider.guess([(row, DraftLimit(len(draft.tokens) + 1)) for row, draft, _, _ in rows])  # the bonus token
        requests = []
        for row, draft, limit, count in rows:
            row.branches = []
            requests += [
                (row.branch(*outcome), limit) for outcome in self._likeliest_outcomes(row, len(draft.tokens), count)
            ]
        for branch, limit in requests:
            self.provider.apply_lookup(branch, branch.num_assumed, limit.depth)
        self.provider.guess(requests)
        return [
            [branch.as_draft(branch.num_assumed + limit.depth) for branch in row.branches] if count else paths
            for row, limit, count, paths in zip(self.rows, limits, counts, ahead, strict=True)
        ]

    def _likeliest_outcomes(self, row: ModelRow, drafted: int, count: int) -> list[tuple[int, Guess]]:
        """Return the likeliest (accepted count, next token). The first is always that every guess is right."""
        if len(row.guesses) <= drafted:
            return []
        probabilities = [_CONFIDENCE_MARGIN + (1 - 2 * _CONFIDENCE_MARGIN) * guess.confidence for guess in row.guesses]
        logits_at = {
            at: guess.logits for at, guess in enumerate(row.guesses[: drafted + 1]) if guess.logits is not None
        }
        alternatives: list[tuple[float, int, Guess]] = []
        if count > 1 and logits_at:
            ids, logits = row.vocabulary.ids, torch.stack(list(logits_at.values()))
            columns = (torch.arange(logits.shape[1]) if ids is None else ids).to(logits.device)
            picks = [
                SampleRequest(replace(row.sampling, top_k=0, top_p=1, min_p=0), row.position - len(row.guesses) + at)
                for at in logits_at
            ]
            tokens = [row.guesses[at].token for at in logits_at]
            remaining = [
                math.prod(probabilities[:at]) * (1 - probabilities[at]) for at in logits_at
            ]  # the probability that is left
            for _ in range(min(_MAX_ALTERNATIVES, logits.shape[1] - 1)):
                logits.masked_fill_(columns == columns.new_tensor(tokens)[:, None], -math.inf)
                tokens, confidences = self.provider.ops.sample(logits, picks, ids)
                for index, (at, token, confidence) in enumerate(zip(logits_at, tokens, confidences, strict=True)):
                    share = remaining[index] * (1 - 2 * _CONFIDENCE_MARGIN) * confidence
                    remaining[index] -= share
                    alternatives += [(share, at, Guess(token, confidence))] if token != NO_TOKEN else []
        alternatives.sort(key=lambda alternative: -alternative[0])
        return [(drafted, row.guesses[drafted]), *((at, guess) for _, at, guess in alternatives[: count - 1])]

"""Drafting with a small model that adds the target's noise to its own logits."""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.inputs.tokens import common_prefix
from draftwire.provider import Checkpoint, Draft, DraftGroup, DraftLimit, TargetView
from draftwire.runtime.backends.ops import NO_TOKEN, UNREAD_CONFIDENCE, Ops, PendingSamples, SampleRequest
from draftwire.runtime.cache.prefix_store import CacheCheckpoint
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.weights.formats import WeightFormat
from draftwire.sources.files import ModelFiles
from draftwire_drafter.providers.model_row import Guess, ModelRow, Vocabulary
from draftwire_drafter.providers.ngram import lookup
from draftwire_drafter.providers.pairing import TargetTokenizers, TokenMap
from draftwire_drafter.providers.rows import Drafts, RowProvider
from draftwire_drafter.providers.text_row import SPELLING, TextCheckpoint, TextRow
from draftwire_drafter.providers.translation import UNMATCHED

# Combined with a model, lookup needs a longer match than alone: it has a better guess to beat.
_LOOKUP_MATCH = 4
_LOOKUP_CONFIDENCE = 0.8

_RIVALS = 4  # to each guess, that a branch may start from
_DOUBT = 0.1  # how far from certainty, either way, a confidence is moved when outcomes are ranked

_NEWLINES = ("\u010a", "\n", "<0x0A>")  # as vocabularies spell it. Of all tokens it changes least what comes next


def _held_as(files: ModelFiles, ops: Ops, quantization: WeightFormat | None) -> str:
    """How the weights are held, in the words that checkpoint folders of the first release were written under."""
    if quantization and quantization.name != "Q8_0":
        return quantization.name
    stored = f"torch.{files.config.get('dtype') or files.config.get('torch_dtype') or 'float32'}"
    if not ops.name.startswith("native"):
        return "torch.float32" if ops.device.type == "cpu" else stored
    if quantization:
        return "torch.int8"
    return "torch.uint8" if stored == "torch.bfloat16" and "avx512" in ops.name else stored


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
        progress: bool = False,
    ) -> None:
        self.model = model = load_model(
            files, ops, quantization=quantization, draft_vocab=vocabulary, progress=progress
        )
        require(not model.speculation_problem, str(model.speculation_problem), Code.FAILED_PRECONDITION)
        self.ops, self._listed, self._with_lookup = ops, vocabulary, with_lookup
        self._newline = next((files.vocabulary[each] for each in _NEWLINES if each in files.vocabulary), 0)
        self._vocabulary = functools.cache(self._new_vocabulary)
        self.target_tokenizers = TargetTokenizers(files, target)
        self.tokenizer_fingerprint = files.tokenizer_fingerprint
        self.max_context = model.max_context
        self.bytes_per_token, self.bytes_per_row = model.footprint.token_bytes, model.footprint.row_bytes
        held = _held_as(files, ops, quantization)
        identity = [files.config_digest, weights_digest.result(), held, str(model.footprint.dtype)]
        self._namespace = f"draft-model-v1:{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"

    def reserve(self, nbytes: int) -> None:
        self.model.reserve(nbytes)

    def checkpoint_namespace(self) -> str:
        return self._namespace

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: Mapping[str, Tensor]) -> Checkpoint:
        cache = self.model.load_cache({name: tensor for name, tensor in tensors.items() if name != SPELLING})
        if SPELLING in tensors:
            return TextCheckpoint(tokens, CacheCheckpoint.capture(tensors[SPELLING].tolist(), cache))
        return CacheCheckpoint.capture(tokens, cache)

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        ids = self._vocabulary(self._token_map(target)).ids  # made now, in the handshake, and not by the first row
        return sorted(ids[ids < UNMATCHED].tolist()) if self._listed and ids is not None else None

    def _token_map(self, target: TargetView) -> TokenMap:
        found = self.target_tokenizers.find(target.tokenizer_fingerprint)
        assert found, "the handshake refuses a target whose tokenizer is unknown"
        return found

    def _new_vocabulary(self, tokens: TokenMap) -> Vocabulary:
        size = self.model.vocab_size
        if not tokens.ids:
            return Vocabulary(torch.tensor(self._listed) if self._listed else None, None, size, self._newline)
        ids = torch.tensor(tokens.ids[:size])
        own = {token: index for index, token in enumerate(tokens.ids[:size])}
        return Vocabulary(ids[list(self._listed)] if self._listed else ids, own, size, self._newline)

    def restore(self, checkpoint: Checkpoint | None, target: TargetView) -> ModelRow:
        token_map = self._token_map(target)
        vocabulary, translator = self._vocabulary(token_map), token_map.translator
        followed = list(checkpoint.tokens) if checkpoint else []
        if translator is None:
            cache = checkpoint.restore() if isinstance(checkpoint, CacheCheckpoint) else self.model.new_cache()
            return ModelRow(followed, cache, vocabulary)
        if isinstance(checkpoint, TextCheckpoint):
            spelled = checkpoint.spelled
            tokens = translator.rewind(spelled.tokens, checkpoint.undone)
            cache = spelled.cache.fork(common_prefix(spelled.tokens, tokens))
        else:
            tokens, cache = list(translator.start), self.model.new_cache()
        return TextRow(
            tokens, cache, vocabulary, translator=translator, max_context=self.max_context, followed=followed
        )

    def capture(self, row: ModelRow) -> Checkpoint:
        if isinstance(row, TextRow):
            return TextCheckpoint(tuple(row.followed), CacheCheckpoint.capture(row.tokens, row.cache))
        return CacheCheckpoint.capture(row.tokens[: row.cache.length], row.cache)

    def prefill(self, rows: Sequence[ModelRow]) -> None:
        if behind := [row.unread(0) for row in rows if row.cache.length < len(row.tokens) and row.fits]:
            self.model.extend(behind)

    def new_drafts(self) -> DraftGroup:
        return _Drafts(self, self._with_lookup)


class _Drafts(Drafts[ModelRow]):
    def __init__(self, provider: DraftModelProvider, with_lookup: bool) -> None:
        super().__init__(provider)
        self.model, self._with_lookup = provider.model, with_lookup

    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        requests = [(row, limit) for row, limit in zip(self.rows, limits, strict=True) if limit.depth]
        for row, limit in requests:
            if row.constraints.forced:
                row.force(row.constraints.forced[: limit.depth])
            else:
                self._look_up(row, 0, limit.depth)
        self._guess(requests)
        return [row.path(limit.depth) for row, limit in zip(self.rows, limits, strict=True)]

    def branch(
        self, drafts: Sequence[Draft], limits: Sequence[DraftLimit], counts: Sequence[int]
    ) -> Sequence[Sequence[Draft]]:
        # Through text, an outcome of the target's is no place in the model's guesses, so there is only lookahead.
        straight = [count * isinstance(row, TextRow) for row, count in zip(self.rows, counts, strict=True)]
        ahead = super().branch(drafts, limits, straight) if any(straight) else [()] * len(counts)
        counts = [0 if text else count for text, count in zip(straight, counts, strict=True)]
        rows = [each for each in zip(self.rows, drafts, limits, counts, strict=True) if each[3]]
        for row, draft, _, _ in rows:
            self._look_up(row, len(draft.tokens), 1)
        self._guess([(row, DraftLimit(len(draft.tokens) + 1)) for row, draft, _, _ in rows])  # the bonus token
        requests = []
        for row, draft, limit, count in rows:
            row.branches = []
            requests += [(row.branch(*outcome), limit) for outcome in self._outcomes(row, len(draft.tokens), count)]
        for branch, limit in requests:
            self._look_up(branch, branch.premise, limit.depth)
        self._guess(requests)
        return [
            [branch.path(branch.premise + limit.depth) for branch in row.branches] if count else paths
            for row, limit, count, paths in zip(self.rows, limits, counts, ahead, strict=True)
        ]

    def _look_up(self, row: ModelRow, start: int, depth: int) -> None:
        if self._with_lookup:
            row.assume(start, lookup(row.tokens + row.guessed[:start], depth, _LOOKUP_MATCH), _LOOKUP_CONFIDENCE)

    def _outcomes(self, row: ModelRow, drafted: int, count: int) -> list[tuple[int, Guess]]:
        """The likeliest (accepted count, next token), the first always being that every guess is right."""
        if len(row.guesses) <= drafted:
            return []
        chances = [_DOUBT + (1 - 2 * _DOUBT) * row.record.chance(guess.confidence) for guess in row.guesses]
        open_at = {at: guess.logits for at, guess in enumerate(row.guesses[: drafted + 1]) if guess.logits is not None}
        rivals: list[tuple[float, int, Guess]] = []
        if count > 1 and open_at:
            ids, logits = row.vocabulary.ids, torch.stack(list(open_at.values()))
            columns = (torch.arange(logits.shape[1]) if ids is None else ids).to(logits.device)
            picks = [
                SampleRequest(replace(row.sampling, top_k=0, top_p=1, min_p=0), len(row.tokens) + at) for at in open_at
            ]
            tokens = [row.guesses[at].token for at in open_at]
            left = [math.prod(chances[:at]) * (1 - chances[at]) for at in open_at]  # the chance not yet spoken for
            for _ in range(min(_RIVALS, logits.shape[1] - 1)):
                logits.masked_fill_(columns == columns.new_tensor(tokens)[:, None], -math.inf)
                tokens, confidences = self.model.ops.sample(logits, picks, ids)
                for index, (at, token, confidence) in enumerate(zip(open_at, tokens, confidences, strict=True)):
                    share = left[index] * (1 - 2 * _DOUBT) * confidence
                    left[index] -= share
                    rivals += [(share, at, Guess(token, confidence))] if token != NO_TOKEN else []
        rivals.sort(key=lambda rival: -rival[0])
        return [(drafted, row.guesses[drafted]), *((at, guess) for _, at, guess in rivals[: count - 1])]

    def _guess(self, requests: Sequence[tuple[ModelRow, DraftLimit]]) -> None:
        """One pass for each token, shared by all the rows that still want one.

        Where tokens can stay on the device, passes are queued unread until every row seems to have enough.
        """
        fed = self.model.keeps_tokens_on_device and all(row.vocabulary.own is None for row, _ in requests)
        pending: list[_Picking] = []
        while (wanting := [row for row, limit in requests if row.wants_more(limit)]) or pending:
            pending += self._start(wanting) if wanting else ()
            if not (fed and wanting):
                stuck = [row for picking in reversed(pending) for row in picking.read()]  # only the last one waits
                pending.clear()
                if stuck:
                    requests = [each for each in requests if each[0] not in stuck]

    def _start(self, rows: Sequence[ModelRow]) -> "list[_Picking]":
        """One pass, and a pick for each run of rows whose targets have the same tokenizer: usually, one in all."""
        logits, started, first = self.model.extend([row.unread(1) for row in rows]), [], 0
        for vocabulary, same in itertools.groupby(rows, key=lambda row: row.vocabulary):
            places = [(row, len(row.guesses)) for row in same]
            block = logits if len(places) == len(rows) else logits[first : first + len(places)]
            picked = self.model.ops.start_sampling(
                block, [SampleRequest(row.sampling, row.position) for row, _ in places], vocabulary.ids
            )
            for (row, _), cell, own in zip(places, picked.cells, block.unbind(), strict=True):
                row.guesses.append(Guess(cell, UNREAD_CONFIDENCE, own))
            started.append(_Picking(picked, places))
            first += len(places)
        return started


class _Picking(NamedTuple):
    picked: PendingSamples
    places: list[tuple[ModelRow, int]]  # of the guesses that hold its cells

    def read(self) -> list[ModelRow]:
        """Puts the tokens in their places. Returns the rows whose logits were unusable."""
        stuck = []
        for (row, at), token, confidence in zip(self.places, *self.picked.read(), strict=True):
            row.guesses[at] = Guess(token, confidence, row.guesses[at].logits)
            if token == NO_TOKEN:
                row.keep_guesses(at)
                stuck.append(row)
        return stuck

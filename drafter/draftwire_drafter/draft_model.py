"""Drafting with a small model that shares the target's tokenizer and its noise."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftwire.model_files import ModelFiles
from draftwire.provider import (
    Checkpoint,
    Constraints,
    Draft,
    DraftGroup,
    DraftLimit,
    PrefillGroup,
    Provider,
    Sampling,
    TargetView,
)
from draftwire.runtime.decoder import Decoder, Extension
from draftwire.runtime.kv_cache import PAGE_TOKENS, KVCache
from draftwire.runtime.loading import load_decoder
from draftwire.runtime.ops import NO_TOKEN, Ops, Pick
from draftwire.runtime.prefix_store import KVCheckpoint
from draftwire.runtime.weights import digest_files
from draftwire.tokens import common_prefix
from draftwire_drafter.ngram import lookup

# Combined with a model, lookup needs a longer match than alone: it has a better guess to beat.
_LOOKUP_MATCH = 4
_LOOKUP_CONFIDENCE = 0.8


class DraftModelProvider(Provider):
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
        self.decoder = load_decoder(files, ops, int8=int8, listed=vocabulary, progress=progress)
        self.with_lookup = with_lookup
        self.listed = torch.tensor(vocabulary) if vocabulary else None
        self.tokenizer_fingerprint = files.tokenizer_fingerprint
        self.max_context = self.decoder.config.max_context
        self.bytes_per_token = self.decoder.layout.page_bytes // PAGE_TOKENS
        stored_as = str(self.decoder.layers[0].matrices["qkv"].data.dtype)
        identity = [files.config_digest, digest_files(files.weight_files()), stored_as, str(self.decoder.layout.dtype)]
        self._namespace = f"draft-model-v1:{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"

    def checkpoint_namespace(self) -> str:
        return self._namespace

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: Mapping[str, Tensor]) -> Checkpoint:
        return KVCheckpoint.capture(
            tokens, KVCache.from_tensors(self.decoder.layout, tensors["keys"], tensors["values"])
        )

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        return None if self.listed is None else self.listed.tolist()

    def open_prefill(self, checkpoints: Sequence[Checkpoint | None], target: Sequence[TargetView]) -> PrefillGroup:
        group = _Prefill(self.decoder)
        for row in zip(checkpoints, target, strict=True):
            group.append(*row)
        return group

    def open(
        self,
        checkpoints: Sequence[Checkpoint],
        sampling: Sequence[Sampling],
        constraints: Sequence[Constraints],
        target: Sequence[TargetView],
    ) -> DraftGroup:
        group = _Drafts(self)
        for row in zip(checkpoints, sampling, constraints, target, strict=True):
            group.append(*row)
        return group


@dataclass
class _Row:
    """The cache holds some prefix of `tokens + guesses`. Guesses that come true are never computed twice."""

    tokens: list[int]
    cache: KVCache
    sampling: Sampling = field(default_factory=Sampling)
    constraints: Constraints = field(default_factory=Constraints)
    guesses: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    def wants_more(self, limit: DraftLimit) -> bool:
        return len(self.guesses) < limit.depth and math.prod(self.confidences) >= limit.min_confidence

    def keep_guesses(self, count: int) -> None:
        del self.guesses[count:], self.confidences[count:]
        self.cache.truncate(len(self.tokens) + len(self.guesses))

    def assume(self, tokens: Sequence[int], confidence: float) -> None:
        """Makes the guesses start with these tokens."""
        if common_prefix(self.guesses, tokens) < len(tokens):
            self.keep_guesses(common_prefix(self.guesses, tokens))
            self.guesses = list(tokens)
        self.confidences[: len(tokens)] = [confidence] * len(tokens)

    def unread(self) -> Extension:
        """What the model must read to guess one more token."""
        known = len(self.tokens)
        self.cache.truncate(known + len(self.guesses) - 1)
        start = self.cache.length
        return Extension(self.cache, self.tokens[start:] + self.guesses[max(0, start - known) :], 1)


class _Rows:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.rows: list[_Row] = []

    def _restore(self, checkpoint: Checkpoint | None) -> _Row:
        cache = checkpoint.restore() if isinstance(checkpoint, KVCheckpoint) else self.decoder.new_cache()
        self.rows.append(_Row(list(checkpoint.tokens) if checkpoint else [], cache))
        return self.rows[-1]

    def capture(self, row: int) -> Checkpoint:
        state = self.rows[row]
        return KVCheckpoint.capture(state.tokens[: state.cache.length], state.cache)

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
            self.decoder.extend([Extension(row.cache, row.tokens[row.cache.length :], 0) for row in behind])


class _Drafts(_Rows, DraftGroup):
    def __init__(self, provider: DraftModelProvider) -> None:
        super().__init__(provider.decoder)
        self._provider = provider

    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        row = self._restore(checkpoint)
        row.sampling, row.constraints = sampling, constraints

    def commit(self, row: int, tokens: Sequence[int]) -> None:
        state = self.rows[row]
        right = common_prefix(state.guesses, tokens)
        if right < len(tokens):
            state.keep_guesses(right)
        del state.guesses[:right], state.confidences[:right]
        state.tokens += tokens

    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        asked = [(row, limit) for row, limit in zip(self.rows, limits, strict=True) if limit.depth]
        for row, limit in asked:
            if row.constraints.forced:
                row.assume(row.constraints.forced[: limit.depth], 1.0)
            elif self._provider.with_lookup:
                row.assume(lookup(row.tokens, limit.depth, _LOOKUP_MATCH), _LOOKUP_CONFIDENCE)
        self._guess(asked)
        return [
            Draft(row.guesses[: limit.depth], row.confidences[: limit.depth])
            for row, limit in zip(self.rows, limits, strict=True)
        ]

    def _guess(self, asked: Sequence[tuple[_Row, DraftLimit]]) -> None:
        """One pass for each token, shared by all the rows that still want one."""
        while asked := [(row, limit) for row, limit in asked if row.wants_more(limit)]:
            logits = self.decoder.extend([row.unread() for row, _ in asked])
            picks = [Pick(row.sampling, row.cache.length) for row, _ in asked]
            tokens, confidences = self.decoder.ops.sample(logits, picks, self._provider.listed)
            for (row, _), token, confidence in zip(asked, tokens, confidences, strict=True):
                if token != NO_TOKEN:
                    row.guesses.append(token)
                    row.confidences.append(confidence)
            asked = [each for each, token in zip(asked, tokens, strict=True) if token != NO_TOKEN]

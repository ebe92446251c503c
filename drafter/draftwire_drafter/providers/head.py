"""Drafting with a prediction head, which reads the target's hidden states."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.errors import Code, DraftwireError
from draftwire.provider import Checkpoint, Draft, DraftGroup, DraftLimit, PrefillGroup, TargetView
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.cache.prefix_store import CacheCheckpoint
from draftwire.runtime.heads import drafting
from draftwire.runtime.heads.drafting import HeadRow
from draftwire.runtime.heads.loading import load_head
from draftwire.runtime.models.model import Model
from draftwire.runtime.weights.formats import WeightFormat
from draftwire.sources.heads import HeadSource
from draftwire_drafter.providers.rows import Drafts, Prefill, RowProvider, Rows


@dataclass(frozen=True, eq=False)
class HeadCheckpoint(CacheCheckpoint):
    """The cache has one entry fewer than there are tokens. A row that lacks `output` reads a token before it drafts."""

    output: Tensor | None = None

    def reach(self, length: int) -> int:
        return length and self.cache.reach(length - 1) + 1

    def cropped(self, length: int) -> "HeadCheckpoint | None":
        whole = self.reach(length) == length
        return HeadCheckpoint(self.tokens[:length], self.cache.fork(max(0, length - 1))) if whole else None

    def tensors(self) -> Mapping[str, Tensor] | None:
        return self.cache.tensors() if self.cache.length else None


class HeadProvider(RowProvider[HeadRow]):
    """It drafts for an adapted target too: the states that it reads are that target's own."""

    def __init__(
        self,
        source: HeadSource,
        ops: Ops,
        *,
        quantization: WeightFormat | None,
        vocabulary: Sequence[int] | None,
        target: Model | None,
    ) -> None:
        self.head, digest = load_head(source, ops, quantization=quantization, draft_vocab=vocabulary, target=target)
        self.ops, self._source = ops, source
        self.tokenizer_fingerprint, self.max_context = source.tokenizer_fingerprint, self.head.max_context
        waiting_state = 4 * len(source.tap_layers) * source.target.as_target().hidden_size
        self.bytes_per_token = self.head.footprint.token_bytes + waiting_state
        self.bytes_per_row = self.head.footprint.row_bytes
        settings = {key: value for key, value in source.config.items() if key != "transformers_version"}
        held = quantization is not None and (
            quantization.name == "Q8_0" or quantization.name
        )  # as the first release wrote it
        identity = [settings | {"_name_or_path": ""}, digest, held, ops.device.type, str(self.head.footprint.dtype)]
        self._namespace = f"head-v1:{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()}"
        for count in (
            (1, min(70, self.max_context - 3)) if ops.needs_invariance_check else ()
        ):  # so that no request compiles a kernel
            states = torch.zeros(count, len(source.tap_layers), source.target.as_target().hidden_size)
            row = HeadRow([0] * (count + 1), self.head.new_cache(), states=[states])
            drafting.draft(self.head, [row], [DraftLimit(2).allows_more])

    def reserve(self, nbytes: int) -> None:
        self.head.body.reserve(nbytes * self.head.footprint.token_bytes // self.bytes_per_token)

    def checkpoint_namespace(self) -> str:
        return self._namespace

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: Mapping[str, Tensor]) -> Checkpoint:
        return HeadCheckpoint(tokens, self.head.load_cache(tensors))

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        return None if self.head.draft_vocab is None else self.head.draft_vocab.tolist()

    def target_tap_layers(self, target: TargetView) -> Sequence[int]:
        for problem in self._source.mismatches(target):
            raise DraftwireError(problem, Code.FAILED_PRECONDITION)
        return self._source.tap_layers

    def restore(self, checkpoint: Checkpoint | None, target: TargetView) -> HeadRow:
        if isinstance(checkpoint, HeadCheckpoint):
            return HeadRow(list(checkpoint.tokens), checkpoint.cache.fork(checkpoint.cache.length), checkpoint.output)
        return HeadRow([], self.head.new_cache())

    def capture(self, row: HeadRow) -> Checkpoint:
        self.prefill([row])
        return HeadCheckpoint(tuple(row.tokens), row.cache.fork(row.cache.length), row.output)

    def prefill(self, rows: Sequence[HeadRow]) -> None:
        drafting.catch_up(self.head, rows)
        self.head.ops.wait()  # a slice is timed

    def new_prefill(self) -> PrefillGroup:
        return _Prefill(self)

    def new_drafts(self) -> DraftGroup:
        return _Drafts(self)


class _Observing(Rows[HeadRow]):
    def observe(self, row: int, states: Tensor) -> None:
        self.rows[row].states.append(states)


class _Prefill(_Observing, Prefill[HeadRow]):
    pass


class _Drafts(_Observing, Drafts[HeadRow]):
    _provider: HeadProvider

    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        return drafting.draft(self._provider.head, self.rows, [limit.allows_more for limit in limits])

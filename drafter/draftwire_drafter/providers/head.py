"""Drafts with a prediction head, which reads the target's hidden states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.errors import Code, DraftwireError
from draftwire.provider import Checkpoint, Draft, DraftLimit, RowProvider, TargetView
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.heads import drafting
from draftwire.runtime.heads.drafting import HeadRow
from draftwire.runtime.heads.loading import load_head
from draftwire.runtime.models.model import Model
from draftwire.runtime.prefix.checkpoint import CacheCheckpoint
from draftwire.runtime.weights.formats import WeightFormat
from draftwire.sources.heads import HeadSource
from draftwire_drafter.providers.namespaces import head_namespace


@dataclass(frozen=True, eq=False)
class HeadCheckpoint(CacheCheckpoint):
    """A head's cache, which has one entry fewer than there are tokens. Without `output`, a row must run one more."""

    output: Tensor | None = None

    @property
    def min_length(self) -> int:
        return self.cache.min_rollback_length + 1

    def cropped(self, length: int) -> "HeadCheckpoint | None":
        return HeadCheckpoint(self.tokens[:length], self.cache.fork(length - 1)) if length >= self.min_length else None

    def tensors(self) -> Mapping[str, Tensor] | None:
        return self.cache.tensors() if self.cache.length else None


class HeadProvider(RowProvider[HeadRow]):
    """Drafts with an MTP or EAGLE-3 head. That works under a LoRA adapter too, since it reads the adapted states."""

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
        state_bytes = 4 * len(source.tap_layers) * source.target.as_target().hidden_size
        self.bytes_per_token = self.head.footprint.token_bytes + state_bytes
        self.bytes_per_row = self.head.footprint.row_bytes
        self._namespace = head_namespace(source, digest, ops, quantization, self.head.footprint.dtype)
        if ops.needs_invariance_check:  # on a GPU, compile the kernels now so that no request has to
            for count in (1, min(70, self.max_context - 3)):
                states = torch.zeros(count, len(source.tap_layers), source.target.as_target().hidden_size)
                row = HeadRow([0] * (count + 1), self.head.new_cache(), states=[states])
                drafting.draft(self.head, [row], [DraftLimit(2)])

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

    def restore_row(self, checkpoint: Checkpoint | None, target: TargetView) -> HeadRow:
        if isinstance(checkpoint, HeadCheckpoint):
            return HeadRow(list(checkpoint.tokens), checkpoint.cache.fork(checkpoint.cache.length), checkpoint.output)
        return HeadRow([], self.head.new_cache())

    def capture_row(self, row: HeadRow) -> Checkpoint:
        self.prefill_rows([row])
        return HeadCheckpoint(tuple(row.tokens), row.cache.fork(row.cache.length), row.output)

    def prefill_rows(self, rows: Sequence[HeadRow]) -> None:
        drafting.prefill(self.head, rows)
        self.ops.wait()  # the caller times each chunk

    def observe_row(self, row: HeadRow, states: Tensor) -> None:
        row.states.append(states)

    def draft_rows(self, rows: Sequence[HeadRow], limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        return drafting.draft(self.head, rows, limits)

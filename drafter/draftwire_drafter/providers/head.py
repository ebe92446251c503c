"""Drafting with a prediction head, which reads the target's hidden states."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from draftwire.errors import Code, DraftwireError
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
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.heads import drafting as head_rows
from draftwire.runtime.heads.drafting import HeadRequest, HeadRow
from draftwire.runtime.heads.head import Head
from draftwire.runtime.heads.loading import load_head
from draftwire.runtime.weights.formats import FORMATS
from draftwire.sources.heads import HeadSource
from draftwire_drafter.providers.grouping import AppendingProvider


@dataclass(frozen=True, eq=False)
class HeadCheckpoint(Checkpoint):
    """The cache has one entry fewer than there are tokens. A row that lacks `output` reads a token before it drafts."""

    cache: Cache
    output: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.cache.nbytes

    def cropped(self, length: int) -> "HeadCheckpoint":
        return HeadCheckpoint(self.tokens[:length], self.cache.fork(max(0, length - 1)))

    def tensors(self) -> Mapping[str, Tensor] | None:
        return self.cache.tensors() if self.cache.length else None


class HeadProvider(AppendingProvider):
    supports_external_tokens = True
    supports_target_adapters = True  # the states that it reads are the adapted target's own

    def __init__(self, source: HeadSource, ops: Ops, *, int8: bool, vocabulary: Sequence[int] | None) -> None:
        self.head, digest = load_head(source, ops, quantization=FORMATS["Q8_0"] if int8 else None, listed=vocabulary)
        self._source = source
        self.tokenizer_fingerprint, self.max_context = source.tokenizer_fingerprint, self.head.max_context
        waiting_state = 4 * len(source.tap_layers) * source.target.as_target().hidden_size
        self.bytes_per_token = self.head.footprint.token_bytes + waiting_state
        settings = {key: value for key, value in source.config.items() if key != "transformers_version"}
        identity = [settings | {"_name_or_path": ""}, digest, int8, ops.device.type, str(self.head.footprint.dtype)]
        self._namespace = f"head-v1:{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()}"

    def checkpoint_namespace(self) -> str:
        return self._namespace

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: Mapping[str, Tensor]) -> Checkpoint:
        return HeadCheckpoint(tokens, self.head.load_cache(tensors))

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        return None if self.head.listed is None else self.head.listed.tolist()

    def target_tap_layers(self, target: TargetView) -> Sequence[int]:
        for problem in self._source.mismatches(target):
            raise DraftwireError(problem, Code.FAILED_PRECONDITION)
        return self._source.tap_layers

    def empty_prefill(self) -> PrefillGroup:
        return _Prefill(self.head)

    def empty_drafts(self) -> DraftGroup:
        return _Drafts(self.head)


class _Rows:
    def __init__(self, head: Head) -> None:
        self.head = head
        self.rows: list[HeadRow] = []

    def _restore(self, checkpoint: Checkpoint | None) -> HeadRow:
        if isinstance(checkpoint, HeadCheckpoint):
            cache = checkpoint.cache.fork(checkpoint.cache.length)
            self.rows.append(HeadRow(list(checkpoint.tokens), cache, checkpoint.output))
        else:
            self.rows.append(HeadRow([], self.head.new_cache()))
        return self.rows[-1]

    def observe(self, row: int, states: Tensor) -> None:
        self.rows[row].states.append(states)

    def capture(self, row: int) -> Checkpoint:
        state = self.rows[row]
        head_rows.catch_up(self.head, [state])
        self.head.ops.wait()
        return HeadCheckpoint(tuple(state.tokens), state.cache.fork(state.cache.length), state.output)

    def drop(self, row: int) -> None:
        del self.rows[row]


class _Prefill(_Rows, PrefillGroup):
    def append(self, checkpoint: Checkpoint | None, target: TargetView) -> None:
        self._restore(checkpoint)

    def extend(self, chunks: Sequence[Sequence[int]]) -> None:
        for row, chunk in zip(self.rows, chunks, strict=True):
            row.tokens += chunk
        head_rows.catch_up(self.head, self.rows)
        self.head.ops.wait()  # the slice is timed


class _Drafts(_Rows, DraftGroup):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._constraints: list[Constraints] = []

    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        self._restore(checkpoint).sampling = sampling
        self._constraints.append(constraints)

    def commit(self, row: int, tokens: Sequence[int]) -> None:
        self.rows[row].tokens += tokens

    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        rows = zip(self.rows, limits, self._constraints, strict=True)
        return head_rows.draft(
            self.head, [HeadRequest(row, limit.allows_more, rules.forced) for row, limit, rules in rows]
        )

    def drop(self, row: int) -> None:
        super().drop(row)
        del self._constraints[row]

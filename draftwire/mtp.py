"""Speculation with a checkpoint's own prediction head, for programs that run their own loop.

examples/mtp_loop.py is a whole loop. Sequences are named by any integer; a call that names none means sequence 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torch import Tensor

from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS, check_token_ids
from draftwire.provider import DraftLimit
from draftwire.runtime.backends.devices import open_ops
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.cache.tap_log import TapLog
from draftwire.runtime.heads import drafting
from draftwire.runtime.heads.head import Head
from draftwire.runtime.heads.loading import load_head
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.model import Model, RowInput
from draftwire.runtime.weights.formats import FORMATS
from draftwire.sources.files import ModelFiles
from draftwire.sources.heads import find_mtp

__all__ = [
    "AcceptOutOfRange",
    "Batch",
    "Closed",
    "DraftPending",
    "InvalidParameters",
    "MtpError",
    "MtpSpeculative",
    "NoDraft",
    "OutOfOrder",
]


class MtpError(DraftwireError):
    """The base of this module's errors. A call that raises one has changed nothing."""

    def __init__(self, message: str) -> None:
        super().__init__(message, self._code)

    _code = Code.FAILED_PRECONDITION


class InvalidParameters(MtpError):
    _code = Code.INVALID_ARGUMENT


class AcceptOutOfRange(MtpError):
    _code = Code.OUT_OF_RANGE


class DraftPending(MtpError):
    """The last draft has not been through `accept`."""


class NoDraft(MtpError):
    """There is no draft to accept."""


class OutOfOrder(MtpError):
    """Any other call that does not fit its sequence's state."""


class Closed(MtpError):
    """The contexts have been freed."""


@dataclass(frozen=True, eq=False)
class Batch:
    """One pass of the target."""

    logits: Mapping[int, Tensor]
    """By sequence, [positions, vocabulary]: after the last token of a prompt, and after every token otherwise."""


class _PerTokenLimit(DraftLimit):
    def allows_more(self, confidences: Sequence[float]) -> bool:
        return len(confidences) < self.depth and min(confidences, default=1) >= self.min_confidence


@dataclass
class _Sequence:
    prompt: list[int]
    target: Cache
    head: drafting.HeadRow
    decoded: list[int] = field(default_factory=list)
    batch: Batch | None = None  # that has not been processed
    pending: list[int] | None = None  # id_last and its draft
    verified: bool = False


class MtpSpeculative:
    """Owns a target context and a draft context. Only one thread at a time may use it.

    A draft has at most `n_max` tokens, stops before one in which the head's confidence is under `p_min`, and is
    empty if that leaves fewer than `n_min`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        n_max: int = 3,
        n_min: int = 0,
        p_min: float = 0.0,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        if not (type(n_max) is type(n_min) is int and 0 <= n_min <= n_max and 1 <= n_max <= MAX_DRAFT_TOKENS):
            raise InvalidParameters(f"n_max must be from 1 to {MAX_DRAFT_TOKENS}, and n_min from 0 to n_max")
        if not (isinstance(p_min, int | float) and 0 <= p_min <= 1):
            raise InvalidParameters("p_min must be between 0 and 1")
        self._n_max, self._n_min, self._p_min = n_max, n_min, p_min
        source, ops = find_mtp(ModelFiles.open(model)), open_ops(device, threads)
        target = load_model(source.target, ops, kv_dtype="float16")
        require(not target.speculation_problem, str(target.speculation_problem), Code.FAILED_PRECONDITION)
        self._taps = source.tap_layers
        head, _ = load_head(source, ops, quantization=FORMATS["Q8_0"], target=target)
        self._models: tuple[Model, Head] | None = target, head
        self._sequences: dict[int, _Sequence] = {}

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._models, self._sequences = None, {}

    def _open(self) -> tuple[Model, Head]:
        if self._models is None:
            raise Closed("this MtpSpeculative is closed")
        return self._models

    def _sequence(self, seq: int, *, processed: bool = True) -> _Sequence:
        self._open()
        if seq not in self._sequences:
            raise OutOfOrder(f"sequence {seq} has not begun")
        if processed and self._sequences[seq].batch:
            raise OutOfOrder(f"the last batch of sequence {seq} has not been processed")
        return self._sequences[seq]

    def _tokens(self, name: str, tokens: Sequence[int], before: int) -> list[int]:
        target, ids = self._open()[0], [int(token) for token in tokens]
        try:
            require(ids, f"{name} is empty")
            require(before + len(ids) <= target.max_context, f"a sequence holds at most {target.max_context} tokens")
            check_token_ids(name, ids, target.vocab_size)
        except DraftwireError as error:
            raise InvalidParameters(error.message) from None
        return ids

    def begin(self, prompt: Sequence[int], seq: int = 0) -> None:
        """Start a sequence, or start it again. Its prompt is decoded next, whole or in chunks."""
        (target, head), tokens = self._open(), self._tokens("the prompt", prompt, 0)
        cache = target.new_cache()
        cache.states = TapLog(self._taps)
        self._sequences[seq] = _Sequence(tokens, cache, drafting.HeadRow(tokens[:1], head.new_cache()))

    def end(self, seq: int = 0) -> None:
        """Free one sequence."""
        self._sequence(seq, processed=False)
        del self._sequences[seq]

    def decode(self, tokens: Sequence[int] | Mapping[int, Sequence[int]]) -> Batch:
        """Run the target once, on tokens by sequence. After a draft they are `id_last` and then the draft."""
        (target, _), rows = self._open(), {}
        for seq, given in (tokens if isinstance(tokens, Mapping) else {0: tokens}).items():
            state = self._sequence(seq)
            ids, left = self._tokens("the batch", given, len(state.decoded)), state.prompt[len(state.decoded) :]
            if state.verified:
                raise DraftPending(f"the draft of sequence {seq} is verified; call accept")
            if ids != (state.pending or left[: len(ids)] or ids):
                raise OutOfOrder(f"sequence {seq} goes on with {'id_last and its draft' if not left else 'its prompt'}")
            rows[seq] = RowInput(state.target, ids, 1 if left else len(ids))
        if not rows:
            raise InvalidParameters("the batch is empty")
        logits = target.extend(list(rows.values())).split([row.num_logits for row in rows.values()])
        batch = Batch(dict(zip(rows, logits, strict=True)))
        for seq, row in rows.items():
            state = self._sequences[seq]
            state.decoded += row.tokens
            state.batch, state.verified = batch, state.pending is not None
        return batch

    def process(self, batch: Batch) -> None:
        """Give the hidden states of a batch to the head. Those of a draft wait for `accept`."""
        head, states = self._open()[1], [state for state in self._sequences.values() if state.batch is batch]
        if not states:
            raise OutOfOrder("this batch has been processed already")
        for state in states:
            state.batch = None
            if not state.verified:
                _sync_head(state, state.decoded)
        drafting.prefill(head, [state.head for state in states])

    def draft(self, n_past: int, id_last: int, seq: int = 0) -> list[int]:
        """Draft what follows `id_last`, the token sampled after the `n_past` that the target has kept.

        An empty draft needs no `accept`: decode `id_last` alone.
        """
        return self.draft_many({seq: (n_past, id_last)})[seq]

    def draft_many(self, asks: Mapping[int, tuple[int, int]]) -> dict[int, list[int]]:
        """Draft for several sequences in shared passes, from `(n_past, id_last)` by sequence."""
        (target, head), rows, limits = self._open(), [], []
        for seq, (n_past, id_last) in asks.items():
            state = self._sequence(seq)
            if state.pending:
                raise DraftPending(f"sequence {seq} has a draft that has not been through accept")
            if n_past != len(state.decoded) or n_past < len(state.prompt):
                raise OutOfOrder(f"n_past must be {len(state.decoded)} for sequence {seq}, and its prompt decoded")
            self._tokens("id_last", [id_last], n_past)
        for seq, (n_past, id_last) in asks.items():
            state = self._sequences[seq]
            _sync_head(state, [*state.decoded, int(id_last)])
            rows.append(state.head)
            limits.append(_PerTokenLimit(min(self._n_max, target.max_context - n_past - 1), self._p_min))
        drafts = {}
        for seq, guess in zip(asks, drafting.draft(head, rows, limits), strict=True):
            doubtful = (index for index, confidence in enumerate(guess.confidences) if confidence < self._p_min)
            sure = list(guess.tokens[: next(doubtful, None)])
            drafts[seq] = sure if len(sure) >= self._n_min else []
            state = self._sequences[seq]
            state.pending = [state.head.tokens[-1], *drafts[seq]] if drafts[seq] else None
        return drafts

    def accept(self, n: int, seq: int = 0) -> None:
        """Keep `id_last` and the first `n` tokens of the verified draft, and roll both caches back to them."""
        state = self._sequence(seq)
        if not state.pending:
            raise NoDraft(f"sequence {seq} has no draft to accept")
        if not 0 <= n < len(state.pending):
            raise AcceptOutOfRange(f"the draft of sequence {seq} has {len(state.pending) - 1} tokens, not {n}")
        if not state.verified:
            raise OutOfOrder(f"the draft of sequence {seq} has not been decoded")
        del state.decoded[len(state.decoded) - len(state.pending) + 1 + n :]
        state.target.truncate(len(state.decoded))
        state.pending, state.verified = None, False
        _sync_head(state, state.decoded)


def _sync_head(state: _Sequence, tokens: Sequence[int]) -> None:
    """Give the head the tokens that it lacks, each with the hidden state before it."""
    row, known = state.head, len(state.head.tokens)
    if row.tokens[-1] != tokens[known - 1]:  # after an empty draft the caller went on with another token
        row.tokens.pop()
        row.cache.truncate(known - 2)
        known -= 1
    if len(tokens) > known:
        row.states.append(state.target.states.read(known - 1, len(tokens) - 1))
        row.tokens += tokens[known:]

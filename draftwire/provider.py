"""The interface of a drafting method.

A row is one request's draft state. A group is the rows that are worked on together; its rows are
numbered from 0 like a list's, so dropping one moves the later ones down. One thread opens and
calls all groups; a provider's other methods may be called from any. Nothing that a provider returns
can change an answer.

A method that needs only a row's tokens subclasses `HistoryProvider` and writes one function.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from draftwire.sampling import Sampling

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "Checkpoint",
    "Constraints",
    "Draft",
    "DraftGroup",
    "DraftLimit",
    "HistoryProvider",
    "PrefillGroup",
    "Provider",
    "Sampling",
    "TargetView",
]


@dataclass(frozen=True)
class TargetView:
    """What a drafter may know about the model that it drafts for."""

    model: str
    identity: str
    tokenizer_fingerprint: str
    vocab_size: int
    num_layers: int
    hidden_size: int


@dataclass
class Constraints:
    """A row's grammar, as far as a drafter sees it. The drafter updates it before each draft."""

    forced: Sequence[int] = ()
    """The tokens that must come next. A draft should start with them."""
    num_skipped_tokens: int = 0
    """The committed tokens that a row was not given, since it reads a window. Only our draft models do."""


@dataclass(frozen=True)
class DraftLimit:
    """How far to draft one row."""

    depth: int
    """The most tokens. 0 leaves the row out of this pass."""
    min_confidence: float = 0.0
    """A hint: the verifier has no use for tokens once the product of confidences is below this."""

    def allows_more(self, confidences: Sequence[float]) -> bool:
        """Whether a draft with these confidences so far should get another token."""
        return len(confidences) < self.depth and math.prod(confidences) >= self.min_confidence


@dataclass(frozen=True)
class Draft:
    """The guessed tokens that follow a row's committed ones."""

    tokens: Sequence[int] = ()
    confidences: Sequence[float] = ()
    """For each token, the chance that it is right if those before it are. May be empty."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A row's immutable state after some committed tokens. Subclass it to hold more than the tokens."""

    tokens: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive."""
        return 8 * len(self.tokens)

    def cropped(self, length: int) -> "Checkpoint | None":
        """Return the state after fewer tokens, or None if this kind of state cannot be rolled back."""
        return Checkpoint(self.tokens[:length]) if type(self) is Checkpoint else None

    def tensors(self) -> "Mapping[str, Tensor] | None":
        """Return what `Provider.load_checkpoint` needs, or None to keep it off the disk. Another thread calls this."""
        return {}


class _Observer:
    def observe(self, row: int, states: "Tensor") -> None:
        """Take the hidden states that a tapping provider asked for: fp32 [positions, tapped layers, hidden size].

        They are on the host, come just before tokens are read or committed, and are the states at the position before
        each of those tokens. A row's first token has none.
        """
        raise NotImplementedError("a provider that taps layers must implement observe in both its groups")


class PrefillGroup(_Observer, ABC):
    """Rows that read their prompts. A finished row moves to a `DraftGroup` through its checkpoint."""

    @abstractmethod
    def append(self, checkpoint: Checkpoint | None, target: TargetView) -> None:
        """Add a row. Without a checkpoint it starts empty."""

    @abstractmethod
    def extend(self, chunks: Sequence[Sequence[int]]) -> None:
        """Prefill one chunk, possibly empty, for each row."""

    @abstractmethod
    def capture(self, row: int) -> Checkpoint:
        """Return the state after all tokens that the row has read."""

    @abstractmethod
    def drop(self, row: int) -> None:
        """Remove a row."""


class DraftGroup(_Observer, ABC):
    """Rows that draft together. Rows join and leave between passes."""

    @abstractmethod
    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        """Add a row."""

    @abstractmethod
    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        """Return one draft for each row. It commits nothing, and may be called again with a greater depth."""

    def branch(
        self, drafts: Sequence[Draft], limits: Sequence[DraftLimit], counts: Sequence[int]
    ) -> Sequence[Sequence[Draft]]:
        """Return for each row up to `count` paths that continue the likeliest outcomes of its last draft.

        A path is the accepted part of the draft, a guess at the target's own token, and a new block
        within `limit`. This default gives the one path on which the whole draft is accepted.
        """
        rows = zip(drafts, limits, counts, strict=True)
        further = [DraftLimit(len(draft.tokens) + 1 + limit.depth if count else 0) for draft, limit, count in rows]
        return [[path] for path in self.draft(further)]

    @abstractmethod
    def commit(self, row: int, tokens: Sequence[int]) -> None:
        """Append tokens that the target has committed."""

    @abstractmethod
    def capture(self, row: int) -> Checkpoint:
        """Return the state after the row's committed tokens, or as many as it has read, without any draft."""

    @abstractmethod
    def drop(self, row: int) -> None:
        """Remove a row."""


class Provider(ABC):
    """One drafting method. The drafter builds a user's class with no arguments."""

    supports_external_tokens: bool = False
    """`commit` takes any tokens. Without it, it gets only a prefix of the last draft and one more
    token, and a row that moves on in any other way is reopened through a prefill group."""
    supports_target_adapters: bool = False
    """Drafts stay useful when the target runs under a LoRA adapter. Without it such requests decode plainly."""
    tokenizer_fingerprint: str = ""
    """The one tokenizer that this provider's ids belong to. Empty if it works with any."""
    max_context: int = 0
    """The most tokens in a row. 0 is no limit."""
    bytes_per_token: int = 8
    bytes_per_row: int = 0
    """What a row's state costs, for the drafter's memory budget."""

    @abstractmethod
    def open_prefill(self, checkpoints: Sequence[Checkpoint | None], target: Sequence[TargetView]) -> PrefillGroup:
        """Return a prefill group with one row for each checkpoint. The arguments are per row, and may be empty."""

    @abstractmethod
    def open(
        self,
        checkpoints: Sequence[Checkpoint],
        sampling: Sequence[Sampling],
        constraints: Sequence[Constraints],
        target: Sequence[TargetView],
    ) -> DraftGroup:
        """Return a draft group with one row for each checkpoint. The arguments are per row, and may be empty."""

    def checkpoint_namespace(self) -> str:
        """Return the identity of saved state, as `<schema>-v1:<digest>`, or "" if none is worth keeping."""
        return ""

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: "Mapping[str, Tensor]") -> Checkpoint:
        """Rebuild a checkpoint of this namespace from its `tensors()`."""
        return Checkpoint(tokens)

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        """Return the ascending token ids that rows select over, or None for all."""
        return None

    def target_tap_layers(self, target: TargetView) -> Sequence[int]:
        """Return the target layers whose hidden states each row needs, in capture order.

        Layer i is what enters decoder layer i, and `target.num_layers` is the output of the final norm.
        Raise a `DraftwireError` for a target that does not fit.
        """
        return ()


@dataclass(eq=False)
class TokenRow:
    """A row's committed tokens and its settings. Not part of the public interface, like the four classes below."""

    tokens: list[int]
    sampling: Sampling = field(default_factory=Sampling, kw_only=True)
    constraints: Constraints = field(default_factory=Constraints, kw_only=True)

    def commit(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens


R = TypeVar("R", bound=TokenRow)


class RowProvider(Provider, Generic[R]):
    """A provider whose groups are lists of row objects. Every built-in provider is one."""

    supports_external_tokens = True
    supports_target_adapters = True

    @abstractmethod
    def restore_row(self, checkpoint: Checkpoint | None, target: TargetView) -> R: ...

    @abstractmethod
    def capture_row(self, row: R) -> Checkpoint: ...

    @abstractmethod
    def draft_rows(self, rows: Sequence[R], limits: Sequence[DraftLimit]) -> Sequence[Draft]: ...

    def prefill_rows(self, rows: Sequence[R]) -> None:
        """Compute the state of the committed tokens that the rows' caches lack."""

    def observe_row(self, row: R, states: "Tensor") -> None:
        raise NotImplementedError("a provider that taps layers must implement observe in both its groups")

    def new_draft_group(self) -> "RowDraftGroup[R]":
        return RowDraftGroup(self)

    def open_prefill(self, checkpoints: Sequence[Checkpoint | None], target: Sequence[TargetView]) -> PrefillGroup:
        group = _RowPrefillGroup(self)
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
        group = self.new_draft_group()
        for row in zip(checkpoints, sampling, constraints, target, strict=True):
            group.append(*row)
        return group


class RowGroup(Generic[R]):
    def __init__(self, provider: RowProvider[R]) -> None:
        self.provider = provider
        self.rows: list[R] = []

    def observe(self, row: int, states: "Tensor") -> None:
        self.provider.observe_row(self.rows[row], states)

    def capture(self, row: int) -> Checkpoint:
        return self.provider.capture_row(self.rows[row])

    def drop(self, row: int) -> None:
        del self.rows[row]


class _RowPrefillGroup(RowGroup[R], PrefillGroup):
    def append(self, checkpoint: Checkpoint | None, target: TargetView) -> None:
        self.rows.append(self.provider.restore_row(checkpoint, target))

    def extend(self, chunks: Sequence[Sequence[int]]) -> None:
        for row, chunk in zip(self.rows, chunks, strict=True):
            if chunk:
                row.commit(chunk)
        self.provider.prefill_rows(self.rows)


class RowDraftGroup(RowGroup[R], DraftGroup):
    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        self.rows.append(row := self.provider.restore_row(checkpoint, target))
        row.sampling, row.constraints = sampling, constraints

    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        return self.provider.draft_rows(self.rows, limits)

    def commit(self, row: int, tokens: Sequence[int]) -> None:
        self.rows[row].commit(tokens)


class HistoryProvider(RowProvider[TokenRow]):
    """A provider whose only state is a row's tokens."""

    @abstractmethod
    def propose(self, tokens: Sequence[int], depth: int) -> Sequence[int]:
        """Return up to `depth` guesses at what follows `tokens`."""

    def restore_row(self, checkpoint: Checkpoint | None, target: TargetView) -> TokenRow:
        return TokenRow(list(checkpoint.tokens) if checkpoint else [])

    def capture_row(self, row: TokenRow) -> Checkpoint:
        return Checkpoint(tuple(row.tokens))

    def draft_rows(self, rows: Sequence[TokenRow], limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        drafts = []
        for row, limit in zip(rows, limits, strict=True):
            guess = list(row.constraints.forced[: limit.depth])
            if len(guess) < limit.depth:
                guess += self.propose([*row.tokens, *guess], limit.depth - len(guess))
            drafts.append(Draft(guess))
        return drafts

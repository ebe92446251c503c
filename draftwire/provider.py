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
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
        """The state after fewer tokens, or None if this kind of state cannot be rolled back."""
        return Checkpoint(self.tokens[:length]) if type(self) is Checkpoint else None

    def tensors(self) -> "Mapping[str, Tensor] | None":
        """What `Provider.load_checkpoint` needs besides the tokens; None keeps it off the disk. On another thread."""
        return {}


class _Observer:
    def observe(self, row: int, states: "Tensor") -> None:
        """Only for a provider that taps the target: fp32 [positions, tapped layers, hidden size] on the host.

        They come just before tokens are read or committed, and are the states at the position before each
        of those tokens. A row's first token has none.
        """
        raise NotImplementedError("a provider that taps layers must implement observe in both its groups")


class PrefillGroup(_Observer, ABC):
    """Rows that read their prompts. A finished row moves to a `DraftGroup` through its checkpoint."""

    @abstractmethod
    def append(self, checkpoint: Checkpoint | None, target: TargetView) -> None:
        """Adds a row. Without a checkpoint it is cold."""

    @abstractmethod
    def extend(self, chunks: Sequence[Sequence[int]]) -> None:
        """Reads one chunk, possibly empty, for each row."""

    @abstractmethod
    def capture(self, row: int) -> Checkpoint:
        """The state after all tokens that the row has read."""

    @abstractmethod
    def drop(self, row: int) -> None:
        """Removes a row."""


class DraftGroup(_Observer, ABC):
    """Rows that draft together. Rows join and leave between passes."""

    @abstractmethod
    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        """Adds a row."""

    @abstractmethod
    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        """One draft for each row, and no commit: it may be called again with a greater depth."""

    def branch(
        self, drafts: Sequence[Draft], limits: Sequence[DraftLimit], counts: Sequence[int]
    ) -> Sequence[Sequence[Draft]]:
        """For each row, up to `count` paths that prepare for the likeliest outcomes of its last draft.

        A path is the accepted part of the draft, a guess at the target's own token, and a new block
        within `limit`. This default gives the one path on which the whole draft is accepted.
        """
        rows = zip(drafts, limits, counts, strict=True)
        further = [DraftLimit(len(draft.tokens) + 1 + limit.depth if count else 0) for draft, limit, count in rows]
        return [[path] for path in self.draft(further)]

    @abstractmethod
    def commit(self, row: int, tokens: Sequence[int]) -> None:
        """Appends tokens that the target has committed."""

    @abstractmethod
    def capture(self, row: int) -> Checkpoint:
        """The state after the row's committed tokens, or as many as it has read, with no trace of drafts."""

    @abstractmethod
    def drop(self, row: int) -> None:
        """Removes a row."""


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
        """A group with one row for each checkpoint. The arguments are per row, and may be empty."""

    @abstractmethod
    def open(
        self,
        checkpoints: Sequence[Checkpoint],
        sampling: Sequence[Sampling],
        constraints: Sequence[Constraints],
        target: Sequence[TargetView],
    ) -> DraftGroup:
        """A group with one row for each checkpoint. The arguments are per row, and may be empty."""

    def checkpoint_namespace(self) -> str:
        """The identity of saved state, as `<schema>-v1:<digest>`. Empty if none is worth keeping."""
        return ""

    def load_checkpoint(self, tokens: tuple[int, ...], tensors: "Mapping[str, Tensor]") -> Checkpoint:
        """Rebuilds a checkpoint of this namespace from its `tensors()`."""
        return Checkpoint(tokens)

    def draft_vocabulary(self, target: TargetView) -> Sequence[int] | None:
        """The ascending token ids that rows select over, or None for all."""
        return None

    def target_tap_layers(self, target: TargetView) -> Sequence[int]:
        """The target layers whose hidden states each row needs, in capture order.

        Layer i is what enters decoder layer i, and `target.num_layers` is the output of the final norm.
        Raise a `DraftwireError` for a target that does not fit.
        """
        return ()


class HistoryProvider(Provider):
    """A provider whose only state is a row's tokens."""

    supports_external_tokens = True
    supports_target_adapters = True

    @abstractmethod
    def propose(self, tokens: Sequence[int], depth: int) -> Sequence[int]:
        """Up to `depth` guesses at what follows `tokens`."""

    def open_prefill(self, checkpoints: Sequence[Checkpoint | None], target: Sequence[TargetView]) -> PrefillGroup:
        return _HistoryPrefill(checkpoints)

    def open(
        self,
        checkpoints: Sequence[Checkpoint],
        sampling: Sequence[Sampling],
        constraints: Sequence[Constraints],
        target: Sequence[TargetView],
    ) -> DraftGroup:
        return _HistoryDrafts(self, checkpoints, constraints)


class _HistoryRows:
    def __init__(self, checkpoints: Sequence[Checkpoint | None]) -> None:
        self.rows = [list(checkpoint.tokens) if checkpoint else [] for checkpoint in checkpoints]

    def capture(self, row: int) -> Checkpoint:
        return Checkpoint(tuple(self.rows[row]))

    def drop(self, row: int) -> None:
        del self.rows[row]


class _HistoryPrefill(_HistoryRows, PrefillGroup):
    def append(self, checkpoint: Checkpoint | None, target: TargetView) -> None:
        self.rows.append(list(checkpoint.tokens) if checkpoint else [])

    def extend(self, chunks: Sequence[Sequence[int]]) -> None:
        for tokens, chunk in zip(self.rows, chunks, strict=True):
            tokens.extend(chunk)


class _HistoryDrafts(_HistoryRows, DraftGroup):
    def __init__(
        self, provider: HistoryProvider, checkpoints: Sequence[Checkpoint], constraints: Sequence[Constraints]
    ) -> None:
        super().__init__(checkpoints)
        self._provider = provider
        self._constraints = list(constraints)

    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        self.rows.append(list(checkpoint.tokens))
        self._constraints.append(constraints)

    def draft(self, limits: Sequence[DraftLimit]) -> Sequence[Draft]:
        drafts = []
        for tokens, constraints, limit in zip(self.rows, self._constraints, limits, strict=True):
            guess = list(constraints.forced[: limit.depth])
            if len(guess) < limit.depth:
                guess += self._provider.propose([*tokens, *guess], limit.depth - len(guess))
            drafts.append(Draft(guess))
        return drafts

    def commit(self, row: int, tokens: Sequence[int]) -> None:
        self.rows[row].extend(tokens)

    def drop(self, row: int) -> None:
        super().drop(row)
        del self._constraints[row]

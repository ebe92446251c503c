"""The groups of the built-in providers: lists of rows, which come from checkpoints and go back to them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from draftwire.provider import Checkpoint, Constraints, DraftGroup, PrefillGroup, Provider, Sampling, TargetView

if TYPE_CHECKING:
    from draftwire.runtime.backends.ops import Ops


class _State(Protocol):
    sampling: Sampling
    constraints: Constraints

    def commit(self, tokens: Sequence[int]) -> None: ...


R = TypeVar("R", bound=_State)


class RowProvider(Provider, Generic[R]):
    supports_external_tokens = True
    supports_target_adapters = True
    ops: "Ops"

    @abstractmethod
    def reserve(self, nbytes: int) -> None:
        """Sets memory aside for this much state, on a device where that must be done in one piece."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint | None, target: TargetView) -> R: ...

    @abstractmethod
    def capture(self, row: R) -> Checkpoint: ...

    @abstractmethod
    def prefill(self, rows: Sequence[R]) -> None:
        """Reads the committed tokens that the rows' caches lack."""

    @abstractmethod
    def new_drafts(self) -> DraftGroup: ...

    def new_prefill(self) -> PrefillGroup:
        return Prefill(self)

    def open_prefill(self, checkpoints: Sequence[Checkpoint | None], target: Sequence[TargetView]) -> PrefillGroup:
        group = self.new_prefill()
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
        group = self.new_drafts()
        for row in zip(checkpoints, sampling, constraints, target, strict=True):
            group.append(*row)
        return group


class Rows(Generic[R]):
    """Unlike a user's group, one of these observes states on any device and in any dtype."""

    def __init__(self, provider: RowProvider[R]) -> None:
        self._provider = provider
        self.rows: list[R] = []

    def capture(self, row: int) -> Checkpoint:
        return self._provider.capture(self.rows[row])

    def drop(self, row: int) -> None:
        del self.rows[row]


class Prefill(Rows[R], PrefillGroup):
    def append(self, checkpoint: Checkpoint | None, target: TargetView) -> None:
        self.rows.append(self._provider.restore(checkpoint, target))

    def extend(self, chunks: Sequence[Sequence[int]]) -> None:
        for row, chunk in zip(self.rows, chunks, strict=True):
            if chunk:
                row.commit(chunk)
        self._provider.prefill(self.rows)


class Drafts(Rows[R], DraftGroup):
    def append(self, checkpoint: Checkpoint, sampling: Sampling, constraints: Constraints, target: TargetView) -> None:
        self.rows.append(row := self._provider.restore(checkpoint, target))
        row.sampling, row.constraints = sampling, constraints

    def commit(self, row: int, tokens: Sequence[int]) -> None:
        self.rows[row].commit(tokens)

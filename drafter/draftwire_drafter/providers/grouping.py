"""A base for the providers whose groups start empty and take their rows one by one."""

from abc import abstractmethod
from collections.abc import Sequence

from draftwire.provider import Checkpoint, Constraints, DraftGroup, PrefillGroup, Provider, Sampling, TargetView


class AppendingProvider(Provider):
    @abstractmethod
    def empty_prefill(self) -> PrefillGroup: ...

    @abstractmethod
    def empty_drafts(self) -> DraftGroup: ...

    def open_prefill(self, checkpoints: Sequence[Checkpoint | None], target: Sequence[TargetView]) -> PrefillGroup:
        group = self.empty_prefill()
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
        group = self.empty_drafts()
        for row in zip(checkpoints, sampling, constraints, target, strict=True):
            group.append(*row)
        return group

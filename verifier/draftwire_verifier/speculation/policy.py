"""The rules of speculation that go by tokens and counts alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass


def agree(draft: Sequence[int], picks: Iterable[int]) -> Iterator[tuple[int, bool]]:
    """The target's picks, each with whether the draft had it, up to the first that it did not have.

    That last one is the recovered token after a wrong guess, or the bonus token after a whole draft.
    """
    for index, token in enumerate(picks):
        accepted = index < len(draft) and token == draft[index]
        yield token, accepted
        if not accepted:
            return


@dataclass
class AdaptiveLookahead:
    """Pauses a request's lookahead after a run of discarded blocks, for twice as long each time."""

    discards: int = 0
    pause: int = 0  # rounds left
    next_pause: int = 4

    PATIENCE = 4
    LONGEST_PAUSE = 64

    def next_round(self) -> bool:
        """Whether this round looks ahead."""
        self.pause -= 1
        return self.pause < 0

    def observe(self, reused: bool) -> None:
        self.discards = 0 if reused else self.discards + 1
        if reused:
            self.next_pause = 4
        elif self.discards >= self.PATIENCE:
            self.discards, self.pause = 0, self.next_pause
            self.next_pause = min(2 * self.next_pause, self.LONGEST_PAUSE)

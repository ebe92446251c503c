"""The acceptance rule and adaptive lookahead, which depend only on tokens and counts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass


def agree(draft: Sequence[int], picks: Iterable[int]) -> Iterator[tuple[int, bool]]:
    """Yield the target's tokens, each with whether the draft had it, up to the first that it did not have.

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

    MAX_DISCARDS = 4
    MAX_PAUSE = 64

    def next_round(self) -> bool:
        """Start a round, and return whether it looks ahead."""
        self.pause -= 1
        return self.pause < 0

    def observe(self, reused: bool) -> None:
        self.discards = 0 if reused else self.discards + 1
        if reused:
            self.next_pause = 4
        elif self.discards >= self.MAX_DISCARDS:
            self.discards, self.pause = 0, self.next_pause
            self.next_pause = min(2 * self.next_pause, self.MAX_PAUSE)

"""The decisions of speculation as pure functions and small counters. No clocks, no tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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


def choose_depths(chances: Sequence[Sequence[float]], seconds: Callable[[int, int], float]) -> tuple[list[int], float]:
    """The depth for each row that commits the most tokens a second, and that rate.

    `chances[row][i]` is the chance that draft i is right if those before it are. `seconds(drafts, deepest)`
    is the time of a round with so many drafts in all. Drafts are taken in order of their chance to count.
    """
    candidates = []
    for row, each in enumerate(chances):
        survival = 1.0
        for depth, chance in enumerate(each, start=1):
            survival *= chance
            candidates.append((-survival, depth, row))
    candidates.sort()
    tokens, deepest = float(len(chances)), 0
    best_rate, best_count = tokens / seconds(0, 0), 0
    for count, (negated, depth, _) in enumerate(candidates, start=1):
        tokens, deepest = tokens - negated, max(deepest, depth)
        if (rate := tokens / seconds(count, deepest)) > best_rate:
            best_rate, best_count = rate, count
    depths = [0] * len(chances)
    for _, depth, row in candidates[:best_count]:
        depths[row] = depth
    return depths, best_rate


@dataclass
class Rate:
    """A success rate that leans on a prior while it has little evidence, and forgets old evidence."""

    memory: float
    hits: float = 0.0
    tries: float = 0.0

    def estimate(self, prior: float, weight: float = 4.0) -> float:
        return (self.hits + prior * weight) / (self.tries + weight)

    def fade(self, factor: float) -> None:
        self.hits *= factor
        self.tries *= factor

    def observe(self, hit: bool) -> None:
        self.fade(1 - 1 / self.memory)
        self.hits += hit
        self.tries += 1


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
